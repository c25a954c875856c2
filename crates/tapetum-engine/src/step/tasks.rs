//! The requests that are in the engine.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use tapetum_models::ModelSpec;

use crate::scheduler::{RequestId, Schedulable, SequenceId, Sequences};
use crate::tasks::{Submission, Task};

/// Indexing this with a sequence's id gives the task that owns the sequence.
#[derive(Default)]
pub struct Tasks {
    by_id: BTreeMap<RequestId, Task>,
    submitted: u64,
}

impl Tasks {
    /// Adds a request, and returns the id of its first sequence.
    pub fn add(
        &mut self,
        submission: Submission,
        spec: Arc<ModelSpec>,
        prefix_caching: bool,
    ) -> SequenceId {
        let id = RequestId(self.submitted);
        self.submitted += 1;
        let (task, first) = Task::new(id, submission, spec, prefix_caching);
        self.by_id.insert(id, task);
        first
    }

    /// Drops the sequences that have finished, and the requests that have finished, failed or been
    /// cancelled.
    pub fn retire(&mut self) {
        self.by_id.retain(|_, task| task.retire_sequences());
    }

    pub fn contains(&self, id: SequenceId) -> bool {
        self.by_id
            .get(&id.request)
            .is_some_and(|task| task.has_sequence(id))
    }

    pub fn any_is_closed(&self) -> bool {
        self.by_id.values().any(Task::is_closed)
    }
}

impl Index<SequenceId> for Tasks {
    type Output = Task;

    fn index(&self, id: SequenceId) -> &Task {
        &self.by_id[&id.request]
    }
}

impl IndexMut<SequenceId> for Tasks {
    fn index_mut(&mut self, id: SequenceId) -> &mut Task {
        self.by_id
            .get_mut(&id.request)
            .expect("the request has not been retired")
    }
}

impl Sequences for Tasks {
    fn get(&self, id: SequenceId) -> impl Schedulable {
        self[id].view(id)
    }
}
