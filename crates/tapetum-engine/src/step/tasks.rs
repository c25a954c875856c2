//! The requests that are in the engine.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use tapetum_kernels::cpu::Threads;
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

    /// Calls `work(task, place)` for each place in `ids`, and returns the results in that order.
    ///
    /// Grammars' masks are what takes time here, so where several requests have one, they go to
    /// `threads`. One request's sequences stay together, since they share a lexer and its lock.
    pub fn map<T: Send>(
        &mut self,
        ids: &[SequenceId],
        threads: &Threads,
        work: impl Fn(&mut Task, usize) -> T + Sync,
    ) -> Vec<T> {
        let mut results: Vec<Option<T>> = ids.iter().map(|_| None).collect();
        let mut places: BTreeMap<RequestId, Vec<_>> = BTreeMap::new();
        for (place, (id, result)) in ids.iter().zip(&mut results).enumerate() {
            places.entry(id.request).or_default().push((place, result));
        }
        let requests = self.by_id.iter_mut();
        let requests = requests.filter_map(|(id, task)| Some((task, places.remove(id)?)));
        let (mut masked, mut plain): (Vec<_>, Vec<_>) =
            requests.partition(|(task, _)| task.has_grammar());

        let run = |(task, places): &mut (&mut Task, Vec<(usize, &mut Option<T>)>)| {
            for (place, result) in places {
                **result = Some(work(task, *place));
            }
        };
        if masked.len() > 1 {
            threads.for_each(&mut masked, run);
        } else {
            plain.append(&mut masked);
        }
        plain.iter_mut().for_each(run);
        let expect = |result: Option<T>| result.expect("the request has not been retired");
        results.into_iter().map(expect).collect()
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
