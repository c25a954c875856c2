//! Models that give an embedding or a score for a prompt, and generate nothing.
//!
//! What a model does is decided by the operator's flags, then by the files that sentence-transformers saves, and
//! otherwise by vLLM's defaults.

mod modules;
mod overrides;
mod pairs;
mod spec;

pub(crate) use self::modules::lists_modules;
pub use self::modules::{PoolingMode, PromptSettings};
pub use self::overrides::{Conversion, PoolingOverrides, Runner};
pub use self::pairs::PairTemplate;
pub(crate) use self::pairs::{PairFormat, Placeholders, writes_any_role};
pub use self::spec::PoolingSpec;
