//! `tapetum pull`, `list` and `rm`, which look after the models in the hub's cache.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use indicatif::DecimalBytes;
use tapetum_models::checkpoint::{CachedModel, HubOptions, Update};
use tapetum_models::{ModelSummary, Readiness, Weights};
use tracing::level_filters::LevelFilter;

use super::files::display_name;
use super::logging::{self, note};
use super::streams::Stdout;
use crate::config::{FileFlags, with_suggestion};

/// A commit is shown by this many characters, as on the hub.
const SHORT_COMMIT_LENGTH: usize = 7;
const MAX_FAMILY_LENGTH: usize = 40;

#[derive(Args)]
pub struct PullArgs {
    /// Names on the hub
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    files: FileFlags,
}

#[derive(Args)]
pub struct ListArgs {
    /// Print only the names
    #[arg(long)]
    names: bool,
    #[command(flatten)]
    cache: CacheFlag,
}

#[derive(Args)]
pub struct RemoveArgs {
    /// Whole names, as `tapetum list` shows them
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    cache: CacheFlag,
}

#[derive(Args)]
struct CacheFlag {
    /// The hub's cache [default: HF_HUB_CACHE, or hub/ in HF_HOME]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
}

impl CacheFlag {
    fn root(&self) -> PathBuf {
        let options = HubOptions {
            cache: self.download_dir.clone(),
            ..HubOptions::default()
        };
        options.cache_root()
    }
}

pub fn pull(arguments: &PullArgs) -> Result<()> {
    logging::start(LevelFilter::WARN, false, &[]);
    let mut out = Stdout::open()?;
    for name in &arguments.models {
        let update = pull_model(name, &arguments.files)?;
        let outcome = match &update.old_commit {
            Some(old) if *old == update.commit => "is up to date, at".to_owned(),
            Some(old) => format!("has moved from {} to", short(old)),
            None => "is downloaded, at".to_owned(),
        };
        writeln!(out, "{name} {outcome} {}", short(&update.commit))?;
    }
    Ok(())
}

/// Fetches just the files that a start reads, and checks that they load before the cache moves to them.
fn pull_model(name: &str, files: &FileFlags) -> Result<Update> {
    ensure!(
        !Path::new(name).exists(),
        "{name} is on this machine, and needs no download; give a name on the hub"
    );
    let hub = files.hub_options();
    let update = Update::begin(name, &hub)
        .map_err(|error| with_suggestion(error, name, &hub.cache_root()))?;
    let spec = files.at_revision(&update.commit).read_spec(name)?;
    Weights::open(&spec, None)?.check()?;
    update.finish()?;
    Ok(update)
}

pub fn list(arguments: &ListArgs) -> Result<()> {
    let root = arguments.cache.root();
    let models = CachedModel::all(&root)?;
    let mut out = Stdout::open()?;
    if arguments.names {
        for model in &models {
            writeln!(out, "{}", model.name)?;
        }
        return Ok(());
    }
    let mut rows = vec![["NAME", "FAMILY", "SIZE", "COMMIT", "RUNS"].map(str::to_owned)];
    rows.extend(models.iter().map(describe));
    out.write_all(table(&rows).as_bytes())?;
    if models.is_empty() {
        note(format_args!(
            "{} holds no models; try: tapetum pull HuggingFaceTB/SmolVLM-256M-Instruct",
            root.display()
        ));
    }
    Ok(())
}

fn describe(model: &CachedModel) -> [String; 5] {
    let summary = ModelSummary::of(model);
    let disk = model.disk_use();
    let runs = match summary.readiness {
        Readiness::Ready => "yes",
        Readiness::Incomplete => "after a pull",
        Readiness::Adapter => "on its base model",
        Readiness::Unsupported => "no",
    };
    [
        model.name.clone(),
        cell(summary.family.as_deref().unwrap_or("-"), MAX_FAMILY_LENGTH),
        DecimalBytes(disk.own_bytes + disk.linked_bytes).to_string(),
        short(model.commit().as_deref().unwrap_or("-")),
        runs.to_owned(),
    ]
}

fn short(commit: &str) -> String {
    cell(commit, SHORT_COMMIT_LENGTH)
}

/// A stranger may have written the text, so it is cut and escaped.
fn cell(text: &str, length: usize) -> String {
    let start = text.chars().take(length);
    start.flat_map(char::escape_default).collect()
}

/// The cells are ASCII, so each byte takes one column.
fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut text = String::new();
    for row in rows {
        let padded = row.iter().zip(widths);
        let line: String = padded
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        text += line.trim_end();
        text.push('\n');
    }
    text
}

/// Nothing is removed unless every name is in the cache. No name becomes a path: it only chooses among the folders there.
pub fn remove(arguments: &RemoveArgs) -> Result<()> {
    let root = arguments.cache.root();
    let mut models = CachedModel::all(&root)?;
    let is_cached = |name: &&String| models.iter().any(|model| model.name == **name);
    if let Some(name) = arguments.models.iter().find(|name| !is_cached(name)) {
        let error = anyhow!(
            "{:?} is not in the cache at {}, so nothing was removed",
            display_name(Path::new(name)),
            root.display()
        );
        return Err(with_suggestion(error, name, &root));
    }
    models.retain(|model| arguments.models.contains(&model.name));
    let mut out = Stdout::open()?;
    for model in models {
        let outcome = remove_model(&model).with_context(|| format!("{} stays", model.name))?;
        writeln!(out, "{outcome}")?;
    }
    Ok(())
}

/// Returns a line that says what has become of its files.
fn remove_model(model: &CachedModel) -> Result<String> {
    let name = &model.name;
    let disk = model.disk_use();
    let freed = DecimalBytes(disk.own_bytes);
    let outcome = if model.is_link() {
        format!("removed the link to {name}; the folder that it led to stays")
    } else if disk.linked_bytes > 0 {
        let linked = DecimalBytes(disk.linked_bytes);
        format!(
            "removed {name}, which frees {freed}; {linked} in shared files stay until `hf cache prune`"
        )
    } else {
        format!("removed {name}, which frees {freed}")
    };
    model.remove()?;
    Ok(outcome)
}
