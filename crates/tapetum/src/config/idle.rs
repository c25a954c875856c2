//! Gathers the flags that have no effect here into one notice.

use indexmap::{IndexMap, IndexSet};

/// The flags as they were written, by the reason for which they have no effect.
#[derive(Default)]
pub struct IdleFlags(IndexMap<&'static str, IndexSet<String>>);

impl IdleFlags {
    pub fn add(&mut self, origin: &str, reason: &'static str) {
        self.0.entry(reason).or_default().insert(origin.to_owned());
    }

    pub fn notice(self) -> Option<String> {
        if self.0.is_empty() {
            return None;
        }
        let describe = |(reason, flags): (&str, IndexSet<String>)| {
            format!("{} ({reason})", Vec::from_iter(flags).join(", "))
        };
        let groups: Vec<String> = self.0.into_iter().map(describe).collect();
        Some(format!("these have no effect here: {}", groups.join("; ")))
    }
}
