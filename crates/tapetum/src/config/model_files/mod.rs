//! Finds and reads LocalAI's model files. Its routes are OpenAI's, so only the files are particular to it.

mod model;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;
use tapetum_models::checkpoint::read_text;

use crate::service::ModelConfig;

/// Reads every model in a folder's YAML files, and in one more file.
pub fn read_configs(folder: Option<&Path>, file: Option<&Path>) -> Result<Vec<ModelConfig>> {
    let mut configs = Vec::new();
    let mut files_by_name = HashMap::new();
    for path in find_files(folder, file)? {
        let folder = folder.or(path.parent()).unwrap_or(Path::new("."));
        let in_file = read_file(&path, folder).with_context(|| path.display().to_string())?;
        for name in in_file.iter().flat_map(|config| &config.names) {
            if let Some(first) = files_by_name.insert(name.clone(), path.clone()) {
                bail!(
                    "two models are named {name:?}, in {} and in {}",
                    first.display(),
                    path.display()
                );
            }
        }
        configs.extend(in_file);
    }
    if configs.is_empty()
        && let Some(searched) = file.or(folder)
    {
        bail!(
            "there is no model in {}; a model file ends in .yaml or .yml, and has `name` and `parameters`",
            searched.display()
        );
    }
    Ok(configs)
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

/// Each YAML document of the file is one model or a list of them.
fn read_file(path: &Path, folder: &Path) -> Result<Vec<ModelConfig>> {
    let text = read_text(path)?;
    let mut models = Vec::new();
    for document in serde_yaml_ng::Deserializer::from_str(&text) {
        // `<<` keys can be merged only in a tree, so the structs are read from that and not from the text.
        let mut document = serde_yaml_ng::Value::deserialize(document)?;
        document.apply_merge()?;
        match serde_json::to_value(document)? {
            Value::Array(list) => models.extend(list),
            Value::Null => {}
            single => models.push(single),
        }
    }
    models
        .iter()
        .map(|document| model::read(document, folder))
        .collect()
}
