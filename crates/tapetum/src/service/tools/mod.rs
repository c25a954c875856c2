//! The tools that a request offers, and how the model is shown them and its earlier calls.

mod ids;
mod offer;
mod prompting;

pub use self::ids::pair_results;
pub use self::offer::{Function, ToolChoice, Tools};
pub use self::prompting::show_to_model;
