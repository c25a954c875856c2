//! LoRA adapters, as PEFT writes them.
//!
//! Loading a model records its [sites](crate::checkpoint::Site). An adapter is read against those alone, so no family
//! knows of adapters, and one can be loaded while the model runs.

mod config;
mod files;
mod frozen;
mod layers;
mod loaded;
mod tensors;

pub use self::files::AdapterFiles;
pub(crate) use self::layers::RankSites;
pub use self::layers::{AdaptableLayers, AdapterNeeds};
pub use self::loaded::Adapter;
