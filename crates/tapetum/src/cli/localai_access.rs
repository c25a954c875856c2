//! The access settings that a LocalAI deployment keeps in variables and files. Each is obeyed, or stops the start.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use tapetum_models::checkpoint::read_text;

use super::translate::{Variables, truth};

/// Each variable is also read without `LOCALAI_`, if it is not set with it.
const FLAGS: [(&str, &str); 4] = [
    ("API_KEY", "api-key"),
    ("CORS_ALLOW_ORIGINS", "allowed-origins"),
    ("DISABLE_WEBUI", "disable-webui"),
    ("DISABLE_METRICS_ENDPOINT", "disable-metrics-endpoint"),
];
/// These turn on users' accounts, or hide which routes there are.
const REFUSED: [&str; 4] = [
    "LOCALAI_AUTH",
    "GITHUB_CLIENT_ID",
    "LOCALAI_OIDC_CLIENT_ID",
    "LOCALAI_OPAQUE_ERRORS",
];
const FOLDER_VARIABLE: &str = "LOCALAI_CONFIG_DIR";

/// One of our flags, as a variable gives it.
pub struct Setting {
    pub flag: &'static str,
    pub variable: String,
    pub value: String,
}

#[derive(Default)]
pub struct LocalAiAccess {
    pub settings: Vec<Setting>,
    /// These two come from its configuration folder, and add to any others.
    pub keys: Vec<String>,
    pub origins: Vec<String>,
}

#[derive(Default, Deserialize)]
struct RuntimeSettings {
    api_keys: Option<Vec<String>>,
    cors_allow_origins: Option<String>,
}

fn is_about_access(line: &str) -> bool {
    let names = FLAGS
        .iter()
        .map(|(name, _)| *name)
        .chain(REFUSED)
        .chain([FOLDER_VARIABLE]);
    names.into_iter().any(|name| line.contains(name))
}

/// The variables in the files that LocalAI loads at its start. An earlier file wins.
fn read_variable_files(variables: Variables<'_>) -> Result<HashMap<String, String>> {
    let home = variables("HOME").map(PathBuf::from);
    let at_home = home
        .iter()
        .flat_map(|home| [home.join("localai.env"), home.join(".config/localai.env")]);
    let files = [".env", "localai.env"]
        .map(PathBuf::from)
        .into_iter()
        .chain(at_home)
        .chain(["/etc/localai.env".into()]);
    let mut found = HashMap::new();
    for file in files.filter(|file| file.is_file()) {
        for entry in dotenvy::from_read_iter(read_text(&file)?.as_bytes()) {
            match entry {
                Ok((name, value)) => drop(found.entry(name).or_insert(value)),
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
    Ok(found)
}

fn read_json<T: Default + for<'de> Deserialize<'de>>(file: &Path, form: &str) -> Result<T> {
    if !file
        .try_exists()
        .with_context(|| format!("could not read {}", file.display()))?
    {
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

impl LocalAiAccess {
    /// Outside a launch of LocalAI's, only the variables that have its name are read.
    pub fn read(variables: Variables<'_>, is_localai: bool) -> Result<Self> {
        let from_files = if is_localai {
            read_variable_files(variables)?
        } else {
            HashMap::new()
        };
        let lookup = |name: &str| {
            let value = variables(name).or_else(|| from_files.get(name).cloned());
            value.filter(|value| !value.is_empty() && (is_localai || name.starts_with("LOCALAI_")))
        };
        if let Some(name) = REFUSED
            .iter()
            .find(|name| lookup(name).is_some_and(|value| truth(&value) != Some(false)))
        {
            bail!(
                "{name} is not implemented, and the server would be more open without it; unset it, and give --api-key"
            );
        }
        let setting = |(name, flag): (&str, &'static str)| {
            let mut spellings = [format!("LOCALAI_{name}"), name.to_owned()].into_iter();
            spellings.find_map(|variable| {
                Some(Setting {
                    flag,
                    value: lookup(&variable)?,
                    variable,
                })
            })
        };
        let mut access = Self {
            settings: FLAGS.into_iter().filter_map(setting).collect(),
            ..Self::default()
        };
        if let Some(folder) =
            lookup(FOLDER_VARIABLE).or(is_localai.then(|| "configuration".to_owned()))
        {
            let folder = Path::new(&folder);
            access.keys = read_json(&folder.join("api_keys.json"), "a JSON list of strings")?;
            let runtime: RuntimeSettings =
                read_json(&folder.join("runtime_settings.json"), "LocalAI's JSON")?;
            access.keys.extend(runtime.api_keys.into_iter().flatten());
            access.origins.extend(
                runtime
                    .cors_allow_origins
                    .filter(|origins| !origins.is_empty()),
            );
        }
        Ok(access)
    }
}
