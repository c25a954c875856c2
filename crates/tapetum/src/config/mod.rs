//! Configuration: defaults, variables, a file and flags, merged into one typed [`Config`].
//!
//! Each source gives *entries*, which are names and words as the user wrote them. They are looked up among our flags
//! and the other servers' aliases, and parsed into a *layer*, which has a typed value for each flag that the source sets.
//! The command line overrides the file, which overrides variables, which override defaults.
//!
//! A flag of ours is one field in `flags.rs` or `serve.rs`. Another server's flag is a name in `vllm.rs` or
//! `aliases.rs`.

mod adapters;
mod aliases;
mod command_line;
mod entry;
mod environment;
mod file;
mod flags;
mod generation;
pub mod group;
mod idle;
mod launch;
mod layers;
mod localai_access;
mod meaning;
mod model_files;
mod names;
mod pooling;
mod serve;
mod settings;
mod sources;
mod suggestion;
mod usage;
pub mod values;
mod variables;
mod vllm;

pub use self::flags::{DeviceFlags, EngineFlags, FileFlags, PictureFlags};
pub use self::launch::{EntryPoint, environment_names_a_model};
pub use self::serve::Config;
pub use self::settings::own_pictures;
pub use self::sources::read;
pub use self::suggestion::with_suggestion;
