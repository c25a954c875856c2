//! Tells which server's launch this is, from the program's name, the flags and the variables.

use std::ffi::OsStr;
use std::path::Path;

use super::aliases;
use super::entry::Entry;
use super::environment::variable;

/// The name under which the program was started. It may be a link that stands in for another server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EntryPoint {
    Tgi,
    LocalAi,
    /// There is no program's name, since the flags come from a caller in this process.
    Library,
    Other,
}

impl EntryPoint {
    pub fn of(program: &OsStr) -> Self {
        match Path::new(program).file_name().and_then(OsStr::to_str) {
            Some("tgi-entrypoint.sh" | "text-generation-launcher") => Self::Tgi,
            Some("local-ai") => Self::LocalAi,
            _ => Self::Other,
        }
    }
}

/// Whether variables alone say what to serve, as they do in a container that is started with no arguments.
pub fn environment_names_a_model() -> bool {
    const NAMES: [&str; 5] = [
        "MODEL_ID",
        "MODELS_PATH",
        "LOCALAI_MODELS_PATH",
        "CONFIG_FILE",
        "LOCALAI_CONFIG_FILE",
    ];
    NAMES.iter().any(|name| variable(name).is_some())
}

/// Variables such as `PORT` and `API_KEY` are also set for other programs, so the launch decides which are read.
pub struct Launch {
    /// The launch is TGI's, whichever dialect it chooses.
    pub is_tgi: bool,
    /// The launch is LocalAI's, whichever dialect it chooses. With `--model-id` and model files it is both.
    pub is_localai: bool,
    pub has_tgi_dialect: bool,
    /// A single model is given by a flag, in the file of flags, or as a word on the command line.
    pub has_model: bool,
}

impl Launch {
    /// `entries` are those of the file and then those of the command line.
    pub fn detect(entry_point: EntryPoint, has_positional_model: bool, entries: &[&Entry]) -> Self {
        let sets = |flag: &str| {
            entries
                .iter()
                .any(|entry| aliases::our_name(&entry.name) == flag)
        };
        let has_model = has_positional_model || sets("model");
        let has_model_files = sets("models-path") || sets("config-file");
        let has_model_id_flag = entries.iter().any(|entry| entry.name == "model-id");
        let has_only_model_id_variable =
            !has_model && !has_model_files && variable("MODEL_ID").is_some();

        let is_tgi =
            entry_point == EntryPoint::Tgi || has_model_id_flag || has_only_model_id_variable;
        let has_tgi_dialect = match entries.iter().rfind(|entry| entry.name == "dialect") {
            Some(dialect) => dialect.values == ["tgi"],
            None => is_tgi,
        };
        // Without a single model, LocalAI's variables are all that is left to name one.
        let serves_single_model = has_model || has_tgi_dialect && has_only_model_id_variable;
        let is_localai =
            entry_point == EntryPoint::LocalAi || has_model_files || !serves_single_model;
        Self {
            is_tgi,
            is_localai,
            has_tgi_dialect,
            has_model,
        }
    }
}
