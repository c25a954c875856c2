//! Suggests the cached model that a mistyped name may have meant.

use std::path::Path;

use anyhow::{Error, anyhow};
use tapetum_models::checkpoint::CachedModel;

/// Less of a name than this may be a part of any.
const MIN_PART_LENGTH: usize = 4;
/// Names that differ in more, such as in their size, are mostly those of other models.
const MAX_EDITS: usize = 2;

/// Adds a suggestion to the error about a model that could not be found. `root` is the hub's cache.
pub fn with_suggestion(error: Error, name: &str, root: &Path) -> Error {
    let cached = CachedModel::all(root).unwrap_or_default();
    if Path::new(name).exists() || cached.iter().any(|model| model.name == name) {
        return error;
    }
    let near = cached
        .iter()
        .filter_map(|model| Some((distance(name, &model.name)?, &model.name)));
    match near.min() {
        Some((_, nearest)) => anyhow!("{error:#}; did you mean {nearest}, which is in the cache?"),
        None => error,
    }
}

/// Returns `None` unless `typed` is a misspelling or a part of `known`. Case and the owner's name count for nothing.
fn distance(typed: &str, known: &str) -> Option<usize> {
    let without_owner = |name: &str| {
        let last = name.trim_end_matches('/').rsplit('/').next();
        last.unwrap_or(name).to_lowercase()
    };
    let typed = without_owner(typed);
    let known = without_owner(known);
    let edits = strsim::damerau_levenshtein(&typed, &known);
    let is_misspelled = edits <= MAX_EDITS && 2 * edits <= known.len();
    let is_part = typed.len() >= MIN_PART_LENGTH && known.contains(&typed);
    (is_misspelled || is_part).then_some(edits)
}
