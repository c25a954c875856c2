//! A model's files as its publisher ships them, and the loading of their tensors.

mod catalog;
mod files;
mod hub;
mod loader;
mod names;
mod quantized;
mod settings;
mod sites;
mod stored;
mod tensor_files;
mod text_file;

pub(crate) use self::catalog::TensorCatalog;
pub use self::files::Checkpoint;
pub use self::hub::{CachedModel, DiskUse, HubOptions, Update};
pub(crate) use self::loader::{LoadPass, Loader};
pub(crate) use self::names::TensorNames;
pub use self::quantized::is_quantization;
pub(crate) use self::quantized::{Quantization, Scheme, StackEntry};
pub use self::settings::Settings;
pub(crate) use self::sites::{Origin, Site};
pub(crate) use self::stored::Stored;
pub(crate) use self::tensor_files::TensorFiles;
pub use self::text_file::read_text;
