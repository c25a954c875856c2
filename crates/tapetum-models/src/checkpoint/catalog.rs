//! Looks up a checkpoint's tensors by their canonical names, and records which were asked for.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::names::TensorNames;
use super::stored::Stored;
use super::tensor_files::TensorFiles;

pub struct TensorCatalog<'a> {
    files: &'a TensorFiles,
    names: &'a TensorNames,
    /// The checkpoint's own name for each canonical one.
    stored_names: BTreeMap<String, &'a str>,
    used: RefCell<BTreeSet<String>>,
}

impl<'a> TensorCatalog<'a> {
    pub fn new(files: &'a TensorFiles, names: &'a TensorNames) -> Self {
        Self {
            files,
            names,
            stored_names: files
                .names()
                .map(|name| (names.canonical(name), name))
                .collect(),
            used: RefCell::default(),
        }
    }

    pub(super) fn root(&self) -> TensorScope<'_> {
        TensorScope {
            catalog: self,
            prefix: String::new(),
        }
    }

    /// Returns false in a dry run.
    pub(super) fn has_values(&self) -> bool {
        self.files.has_values()
    }

    /// Fails if nothing has asked for some tensor, since the checkpoint then computes something that we do not.
    pub fn check_all_used(&self, also_ignored: &[&str]) -> Result<()> {
        let used = self.used.borrow();
        let is_ignored = |name: &str| {
            self.names.ignores(name) || also_ignored.iter().any(|part| name.contains(part))
        };
        let mut unused = Vec::new();
        for (canonical, stored) in &self.stored_names {
            if !used.contains(canonical) && !is_ignored(canonical) {
                unused.push(stored);
            }
        }
        match unused[..] {
            [] => Ok(()),
            [name] => bail!("the checkpoint has a tensor that this family does not use: {name}"),
            [name, ..] => bail!(
                "the checkpoint has {} tensors that this family does not use, such as {name}",
                unused.len()
            ),
        }
    }

    /// Spells a name that the checkpoint lacks as the checkpoint would, going by the most similar name that it has.
    fn guess_stored_name(&self, name: &str) -> String {
        let most_similar = self
            .stored_names
            .iter()
            .max_by_key(|(canonical, _)| common_prefix_bytes(canonical, name));
        let Some((canonical, stored)) = most_similar else {
            return name.to_owned();
        };
        let first_component_bytes = name.find('.').unwrap_or(0);
        if common_prefix_bytes(canonical, name) <= first_component_bytes {
            return name.to_owned();
        }
        let suffix_bytes = common_suffix_bytes(canonical, stored);
        let canonical_prefix = &canonical[..canonical.len() - suffix_bytes];
        let stored_prefix = &stored[..stored.len() - suffix_bytes];
        match name.strip_prefix(canonical_prefix) {
            Some(rest) => format!("{stored_prefix}{rest}"),
            None => name.to_owned(),
        }
    }
}

fn common_prefix_bytes(left: &str, right: &str) -> usize {
    let pairs = left.bytes().zip(right.bytes());
    pairs.take_while(|(a, b)| a == b).count()
}

/// Compares whole characters, so that both names can be cut there.
fn common_suffix_bytes(left: &str, right: &str) -> usize {
    let pairs = left.chars().rev().zip(right.chars().rev());
    pairs
        .take_while(|(a, b)| a == b)
        .map(|(a, _)| a.len_utf8())
        .sum()
}

/// The tensors whose canonical names share a prefix, such as those of one layer.
#[derive(Clone)]
pub struct TensorScope<'a> {
    catalog: &'a TensorCatalog<'a>,
    /// It is empty, or ends with a dot.
    prefix: String,
}

impl<'a> TensorScope<'a> {
    pub fn at(&self, component: impl std::fmt::Display) -> Self {
        Self {
            catalog: self.catalog,
            prefix: format!("{}{component}.", self.prefix),
        }
    }

    pub fn canonical(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn has(&self, name: &str) -> bool {
        self.catalog
            .stored_names
            .contains_key(&self.canonical(name))
    }

    /// Returns the scope's own name in the checkpoint's spelling, for messages.
    pub fn describe(&self) -> String {
        self.catalog
            .guess_stored_name(self.prefix.trim_end_matches('.'))
    }

    /// Returns a tensor's whole name in the checkpoint, or fails if it has none.
    pub fn stored_name(&self, name: &str) -> Result<&'a str> {
        let canonical = self.canonical(name);
        match self.catalog.stored_names.get(&canonical) {
            Some(stored) => Ok(stored),
            None => bail!(
                "the checkpoint has no tensor {}",
                self.catalog.guess_stored_name(&canonical)
            ),
        }
    }

    /// Marks a tensor as used. Returns `None` if only its name is known, from an index.
    pub fn get(&self, name: &str) -> Result<Option<&'a Stored>> {
        let stored_name = self.stored_name(name)?;
        self.catalog.used.borrow_mut().insert(self.canonical(name));
        Ok(self.catalog.files.get(stored_name))
    }

    /// Works like [`Self::get`], but also returns `None` if the checkpoint has no such tensor.
    pub fn get_optional(&self, name: &str) -> Result<Option<&'a Stored>> {
        if self.has(name) {
            self.get(name)
        } else {
            Ok(None)
        }
    }
}
