//! How each family writes reasoning and calls of tools.
//!
//! A format is a table of markers. Earlier calls are written from it, the engine makes its grammar from it, and a
//! [`Reader`] takes answers apart by it, so the three cannot disagree.

mod arguments;
mod calls;
mod detect;
mod output;
mod reader;
mod reasoning;
mod scan;
#[cfg(test)]
mod tests;
mod values;
mod writing;

pub use self::arguments::{ArgumentTypes, ValueTypes};
pub use self::calls::{CallFormat, GEMMA_QUOTE, Notation, Tags};
pub use self::detect::{ChatFormat, FormatOverrides};
pub use self::output::{Delta, Output, ToolCall};
pub use self::reader::{Offer, Reader, Signature};
pub use self::reasoning::{Reasoning, ReasoningFormat};
pub use self::values::is_bare_key;
