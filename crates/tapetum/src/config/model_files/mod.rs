//! Finds and reads LocalAI's model files. Its routes are OpenAI's, so only the files are particular to it.

mod model;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;
use tapetum_models::checkpoint::read_text;

use crate::service::{Error, Kind, ModelConfig, Refusals};

/// What a name stands for.
enum Definition {
    Model(Box<ModelConfig>),
    /// It is another name for the model of this name.
    Alias(String),
    Disabled,
    /// Its file is bad, for this reason.
    Broken(String),
}

/// What the model files define. A bad file costs only its own models.
#[derive(Default)]
pub struct ModelFiles {
    pub configs: Vec<ModelConfig>,
    pub refusals: Refusals,
    /// What is wrong with each model that is left out, beginning with its file.
    pub problems: Vec<String>,
}

/// Reads every model in a folder's YAML files, and in one more file.
pub fn read(folder: Option<&Path>, file: Option<&Path>) -> Result<ModelFiles> {
    let mut files = ModelFiles::default();
    let mut definitions = IndexMap::new();
    for path in find_files(folder, file)? {
        let folder = folder.or(path.parent()).unwrap_or(Path::new("."));
        let documents = read_documents(&path).unwrap_or_else(|error| vec![Err(error)]);
        for document in documents {
            let name = document.as_ref().ok().and_then(model::name);
            match document.and_then(|document| define(&document, folder)) {
                Ok(defined) => add(&mut definitions, defined, &path),
                Err(error) => {
                    let problem = format!("{}: {error:#}", path.display());
                    files.problems.push(problem.clone());
                    // A file is mostly named after its model.
                    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
                    let name = name.unwrap_or_else(|| stem.into_owned());
                    definitions
                        .entry(name)
                        .or_insert(Definition::Broken(problem));
                }
            }
        }
    }
    files.resolve(definitions);
    Ok(files)
}

/// Gives the model's own name first, and then those in its `aliases`.
fn define(document: &Value, folder: &Path) -> Result<Vec<(String, Definition)>> {
    ensure!(
        document.is_object(),
        "a model must be a mapping with `name` and `parameters`"
    );
    let header = model::Header::read(document)?;
    let definition = if header.is_disabled {
        Definition::Disabled
    } else if let Some(target) = header.alias {
        Definition::Alias(target)
    } else {
        Definition::Model(Box::new(model::read(&header.name, document, folder)?))
    };
    let mut defined = vec![(header.name.clone(), definition)];
    for alias in header
        .other_names
        .into_iter()
        .filter(|alias| *alias != header.name)
    {
        defined.push((alias, Definition::Alias(header.name.clone())));
    }
    Ok(defined)
}

/// As in LocalAI, the later of two models with one name is served.
fn add(
    definitions: &mut IndexMap<String, Definition>,
    defined: Vec<(String, Definition)>,
    path: &Path,
) {
    for (name, definition) in defined {
        let earlier = definitions.insert(name.clone(), definition);
        if !matches!(earlier, None | Some(Definition::Broken(_))) {
            tracing::warn!(
                "two models are named {name:?}, and the later one, in {}, is used",
                path.display()
            );
        }
    }
}

impl ModelFiles {
    /// Sorts the names into those that are served and those that are refused.
    fn resolve(&mut self, definitions: IndexMap<String, Definition>) {
        let mut aliases = Vec::new();
        for (name, definition) in definitions {
            match definition {
                Definition::Model(config) => self.configs.push(*config),
                Definition::Alias(target) => aliases.push((name, target)),
                Definition::Disabled => {
                    let message = format!("{name} is disabled in its model file");
                    self.refusals
                        .insert(name, Error::new(Kind::Forbidden, message));
                }
                Definition::Broken(problem) => self.refuse_as_broken(name, &problem),
            }
        }
        for (name, target) in aliases {
            let mut configs = self.configs.iter_mut();
            if let Some(config) = configs.find(|config| config.names[0] == target) {
                config.names.push(name);
            } else if let Some(refusal) = self.refusals.get(&target).cloned() {
                self.refusals.insert(name, refusal);
            } else {
                let problem = format!(
                    "the `alias` of {name:?} is {target:?}, which is no model's own `name`"
                );
                self.refuse_as_broken(name, &problem);
                self.problems.push(problem);
            }
        }
    }

    fn refuse_as_broken(&mut self, name: String, problem: &str) {
        let message = format!("{name} could not be loaded: {problem}");
        self.refusals
            .insert(name, Error::new(Kind::Unavailable, message));
    }

    /// `searched` is the file or the folder that was given.
    pub fn check_has_model(&self, searched: &Path) -> Result<()> {
        let searched = searched.display();
        if !self.configs.is_empty() {
            Ok(())
        } else if !self.problems.is_empty() {
            bail!("{}", self.problems.join("; "))
        } else if !self.refusals.is_empty() {
            bail!("every model in {searched} is disabled")
        } else {
            bail!(
                "there is no model in {searched}; a model file ends in .yaml or .yml, and has `name` and `parameters`"
            )
        }
    }
}

/// The folder's model files in the order of their names, and then `file` unless it is one of them.
fn find_files(folder: Option<&Path>, file: Option<&Path>) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    if let Some(folder) = folder {
        let entries = folder
            .read_dir()
            .with_context(|| format!("could not open --models-path {}", folder.display()))?;
        paths.extend(entries.flatten().map(|entry| entry.path()));
        paths.retain(|path| is_model_file(path));
        paths.sort();
    }
    if let Some(file) = file {
        let real_file = file.canonicalize().ok();
        let is_listed = paths
            .iter()
            .any(|path| path.canonicalize().ok() == real_file);
        if !is_listed {
            paths.push(file.to_owned());
        }
    }
    Ok(paths)
}

fn is_model_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    let name = name.to_string_lossy().to_lowercase();
    let is_yaml = name.ends_with(".yaml") || name.ends_with(".yml");
    is_yaml && !name.starts_with('.') && path.is_file()
}

/// Gives each model in the file. Each of its YAML documents is one model or a list of them.
fn read_documents(path: &Path) -> Result<Vec<Result<Value>>> {
    let text = read_text(path)?;
    let mut models = Vec::new();
    for document in serde_yaml_ng::Deserializer::from_str(&text) {
        match to_json(document) {
            Ok(Value::Array(list)) => models.extend(list.into_iter().map(unwrap_gallery_entry)),
            Ok(Value::Null) => {}
            Ok(single) => models.push(unwrap_gallery_entry(single)),
            Err(error) => {
                // The parser cannot find the next document after an error.
                models.push(Err(error));
                break;
            }
        }
    }
    Ok(models)
}

fn to_json(document: serde_yaml_ng::Deserializer<'_>) -> Result<Value> {
    // `<<` keys can be merged only in a tree, so the structs are read from that and not from the text.
    let mut document = serde_yaml_ng::Value::deserialize(document)?;
    document.apply_merge()?;
    Ok(serde_json::to_value(document)?)
}

/// A file of LocalAI's gallery holds its model as YAML text, under `config_file`. The keys beside that override it.
fn unwrap_gallery_entry(mut document: Value) -> Result<Value> {
    let Some(outer) = document.as_object_mut() else {
        return Ok(document);
    };
    let Some(Value::String(text)) = outer.shift_remove("config_file") else {
        return Ok(document);
    };
    let inner = to_json(serde_yaml_ng::Deserializer::from_str(&text)).context("`config_file`")?;
    let Value::Object(mut model) = inner else {
        bail!("`config_file` must hold a mapping");
    };
    model.append(outer);
    Ok(model.into())
}
