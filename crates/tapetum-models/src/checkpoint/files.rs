//! Finds a model's files by name, in a folder or on the hub.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use super::hub::{self, Hub, HubOptions};
use super::settings::Settings;
use super::text_file::read_text;

enum Source {
    Folder(PathBuf),
    Hub(Box<Hub>),
}

pub struct Checkpoint {
    name: String,
    source: Source,
    options: HubOptions,
    used: Mutex<BTreeMap<String, PathBuf>>,
}

impl Checkpoint {
    /// `name` is a folder if one exists, else a repository on the hub. Nothing is read or downloaded yet.
    pub fn open(name: &str, options: &HubOptions) -> Result<Self> {
        let source = if Path::new(name).is_dir() {
            Source::Folder(name.into())
        } else if Path::new(name).exists() {
            bail!(
                "{name} is a file; give the folder that holds the model's config.json and weights"
            );
        } else if hub::is_repository_name(name) {
            Source::Hub(Box::new(Hub::new(name, options)))
        } else if name.contains("://") {
            // It is not repeated, since it may be signed or hold a password.
            bail!(
                "the model is given as a URL; give a folder, or a hub name such as HuggingFaceTB/SmolVLM-256M-Instruct"
            );
        } else {
            bail!(
                "{name:?} is neither a folder nor a hub name such as HuggingFaceTB/SmolVLM-256M-Instruct"
            );
        };
        Ok(Self {
            name: name.to_owned(),
            source,
            options: options.clone(),
            used: Mutex::default(),
        })
    }

    /// Opens another checkpoint with this one's cache and token.
    pub fn open_another(&self, name: &str, revision: Option<String>) -> Result<Self> {
        let options = HubOptions {
            revision,
            ..self.options.clone()
        };
        Self::open(name, &options)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self.source, Source::Folder(_))
    }

    /// The name, with whatever else decides which files can be found.
    pub(crate) fn describe(&self) -> String {
        match &self.source {
            Source::Folder(_) => self.name.clone(),
            Source::Hub(hub) => hub.describe(),
        }
    }

    /// The hub commit that the files come from.
    pub fn commit(&self) -> Option<String> {
        match &self.source {
            Source::Folder(_) => None,
            Source::Hub(hub) => hub.commit(),
        }
    }

    /// The path of a file, downloaded if need be, or `None` if the checkpoint has no such file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = match &self.source {
            Source::Folder(folder) => file_in(folder, name)?,
            Source::Hub(hub) => hub.file(name)?,
        };
        if let Some(path) = &path {
            self.lock_used().insert(name.to_owned(), path.clone());
        }
        Ok(path)
    }

    /// The files that were asked for and found so far, by name. Once a model is loaded, they are all that it is made
    /// of.
    pub fn used_files(&self) -> BTreeMap<String, PathBuf> {
        self.lock_used().clone()
    }

    fn lock_used(&self) -> MutexGuard<'_, BTreeMap<String, PathBuf>> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.file(name)?.map(|path| read_text(&path)).transpose()
    }

    pub fn optional_settings(&self, name: &str) -> Result<Option<Settings>> {
        self.text(name)?
            .map(|text| Settings::parse(name, &text))
            .transpose()
    }

    /// An absent file reads as empty, so that every default applies.
    pub fn settings(&self, name: &str) -> Result<Settings> {
        Ok(self
            .optional_settings(name)?
            .unwrap_or_else(|| Settings::empty(name)))
    }

    /// Whether this is a folder with safetensors weights named `stem`, in one file or in shards that its index lists.
    pub(crate) fn holds_weights(&self, stem: &str) -> Result<bool> {
        // On the hub, a file that is found is downloaded.
        let Source::Folder(folder) = &self.source else {
            return Ok(false);
        };
        let Some(index) = self.optional_settings(&format!("{stem}.safetensors.index.json"))? else {
            return Ok(folder.join(format!("{stem}.safetensors")).exists());
        };
        let shards: BTreeMap<String, String> = index.get("weight_map")?;
        Ok(shards.values().any(|shard| folder.join(shard).exists()))
    }

    pub(crate) fn has_image_settings(&self) -> Result<bool> {
        let processor = self.settings("processor_config.json")?;
        Ok(processor.has("image_processor") || self.file("preprocessor_config.json")?.is_some())
    }

    /// The image processor's settings, which newer checkpoints nest in the processor's.
    pub fn image_settings(&self) -> Result<Settings> {
        let processor = self.settings("processor_config.json")?;
        if processor.has("image_processor") {
            return Ok(processor.section("image_processor"));
        }
        let settings = self.optional_settings("preprocessor_config.json")?;
        settings.with_context(|| {
            format!(
                "{} has no preprocessor_config.json, which says how to prepare pictures",
                self.name
            )
        })
    }
}

/// A file that is there but cannot be reached, such as a link to nothing, must not pass for an absent one.
fn file_in(folder: &Path, name: &str) -> Result<Option<PathBuf>> {
    let path = folder.join(name);
    let exists = path
        .try_exists()
        .with_context(|| format!("could not read {}", path.display()))?;
    if exists {
        return Ok(Some(path));
    }
    ensure!(
        !path.is_symlink(),
        "{} is a link to a file that does not exist",
        path.display()
    );
    Ok(None)
}
