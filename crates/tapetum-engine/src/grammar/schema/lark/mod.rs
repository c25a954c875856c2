//! Writes the grammar of a value in llguidance's dialect of Lark.

mod arguments;
mod writer;

pub use self::arguments::{Arguments, write_arguments};
pub use self::writer::{PREAMBLE, write};
