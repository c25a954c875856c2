//! The tools that a request offers: how the model is shown them, made to call them, and understood.

mod calls;
mod format;
mod offer;
mod prompting;

pub use self::calls::CallReader;
pub use self::format::ToolFormat;
pub use self::offer::{Function, ToolChoice, Tools};
pub use self::prompting::show_to_model;
