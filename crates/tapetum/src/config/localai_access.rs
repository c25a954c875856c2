//! The access settings that a LocalAI deployment keeps in variables and files. Each is obeyed, or stops the start.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tapetum_models::checkpoint::read_text;

use super::entry::Entry;
use super::environment::variable;
use super::values::truth;

/// Each variable and its flag. The variable is read with `LOCALAI_` in front, or else without.
const VARIABLES: [(&str, &str); 4] = [
    ("API_KEY", "api-keys"),
    ("CORS_ALLOW_ORIGINS", "allowed-origins"),
    ("DISABLE_WEBUI", "disable-webui"),
    ("DISABLE_METRICS_ENDPOINT", "disable-metrics-endpoint"),
];
/// These turn on users' accounts, or hide which routes there are.
const REFUSED_VARIABLES: [&str; 4] = [
    "LOCALAI_AUTH",
    "GITHUB_CLIENT_ID",
    "LOCALAI_OIDC_CLIENT_ID",
    "LOCALAI_OPAQUE_ERRORS",
];
const FOLDER_VARIABLE: &str = "LOCALAI_CONFIG_DIR";
const DEFAULT_FOLDER: &str = "configuration";

#[derive(Default)]
pub struct LocalAiAccess {
    /// What its variables say. Flags override these.
    pub entries: Vec<Entry>,
    /// The keys in its configuration folder, which add to any others.
    pub keys: Vec<String>,
    /// The origins in its configuration folder, which add to any others.
    pub origins: Vec<String>,
}

/// The part of runtime_settings.json that is about access.
#[derive(Default, Deserialize)]
struct RuntimeSettings {
    api_keys: Option<Vec<String>>,
    cors_allow_origins: Option<String>,
}

impl LocalAiAccess {
    /// In another server's launch, only the variables that begin with `LOCALAI_` are read.
    pub fn read(is_localai: bool) -> Result<Self> {
        let mut from_files = HashMap::new();
        if is_localai {
            from_files = read_variable_files()?;
            from_files.retain(|_, value| !value.is_empty());
        }
        let look_up = |name: &str| {
            if !is_localai && !name.starts_with("LOCALAI_") {
                return None;
            }
            variable(name).or_else(|| from_files.get(name).cloned())
        };

        for name in REFUSED_VARIABLES {
            if look_up(name).is_some_and(|value| truth(&value) != Some(false)) {
                bail!(
                    "{name} is not implemented, and the server would be more open without it; unset it, and give --api-key"
                );
            }
        }
        let mut access = Self::default();
        for (name, flag) in VARIABLES {
            let entry = |name: &str| Some(Entry::new(flag, name, look_up(name)?));
            let prefixed = entry(&format!("LOCALAI_{name}"));
            access.entries.extend(prefixed.or_else(|| entry(name)));
        }
        if let Some(folder) = look_up(FOLDER_VARIABLE) {
            access.read_folder(Path::new(&folder))?;
        } else if is_localai {
            access.read_folder(Path::new(DEFAULT_FOLDER))?;
        }
        Ok(access)
    }

    fn read_folder(&mut self, folder: &Path) -> Result<()> {
        self.keys = read_json(&folder.join("api_keys.json"), "a JSON list of strings")?;
        let runtime: RuntimeSettings =
            read_json(&folder.join("runtime_settings.json"), "LocalAI's JSON")?;
        self.keys.extend(runtime.api_keys.unwrap_or_default());
        if let Some(origins) = runtime.cors_allow_origins
            && !origins.is_empty()
        {
            self.origins.push(origins);
        }
        Ok(())
    }
}

/// The files of variables that LocalAI loads at its start. An earlier file wins.
fn variable_files() -> Vec<PathBuf> {
    let mut files = vec![PathBuf::from(".env"), PathBuf::from("localai.env")];
    if let Some(home) = variable("HOME").map(PathBuf::from) {
        files.push(home.join("localai.env"));
        files.push(home.join(".config/localai.env"));
    }
    files.push(PathBuf::from("/etc/localai.env"));
    files.retain(|file| file.is_file());
    files
}

fn read_variable_files() -> Result<HashMap<String, String>> {
    let mut variables = HashMap::new();
    for file in variable_files() {
        for line in dotenvy::from_read_iter(read_text(&file)?.as_bytes()) {
            match line {
                Ok((name, value)) => {
                    variables.entry(name).or_insert(value);
                }
                // LocalAI's parser takes more, such as JSON without quotes around it.
                Err(dotenvy::Error::LineParse(line, _)) if !is_about_access(&line) => {}
                // The parser's own message would show the key.
                Err(_) => bail!(
                    "{} has an access setting that is not of the form NAME='value'",
                    file.display()
                ),
            }
        }
    }
    Ok(variables)
}

fn is_about_access(line: &str) -> bool {
    VARIABLES.iter().any(|(name, _)| line.contains(name))
        || REFUSED_VARIABLES.iter().any(|name| line.contains(name))
        || line.contains(FOLDER_VARIABLE)
}

/// A file that is absent or empty gives the default. `form` says what the file must hold, for the error.
fn read_json<T: Default + DeserializeOwned>(file: &Path, form: &str) -> Result<T> {
    let exists = file
        .try_exists()
        .with_context(|| format!("could not read {}", file.display()))?;
    if !exists {
        return Ok(T::default());
    }
    let text = read_text(file)?;
    if text.trim().is_empty() {
        return Ok(T::default());
    }
    // The parser's own message would show a key.
    serde_json::from_str(&text)
        .ok()
        .with_context(|| format!("{} may hold keys, but is not {form}", file.display()))
}
