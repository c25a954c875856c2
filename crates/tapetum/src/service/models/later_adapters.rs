//! Adapters that requests bring after start-up. They share a fixed room, from which the least
//! recently used idle one goes first.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tapetum_models::AdapterFiles;

use super::served::Served;
use crate::service::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// vLLM's `LoRARequest`. Only callers in this process may make one, since it names any folder.
#[derive(Clone)]
pub struct AdapterRequest {
    pub name: String,
    pub id: String,
    /// A hub name or a folder.
    pub source: String,
    /// If this is given and is not that of the loaded copy, the files are read again and replace it.
    pub version: Option<String>,
}

impl AdapterRequest {
    fn identity(&self) -> [&str; 3] {
        [&self.name, &self.id, &self.source]
    }
}

struct Entry {
    /// It is `None` once a newer version has replaced this one, which stays until its room is needed.
    request: Option<AdapterRequest>,
    served: Arc<Served>,
    bytes: usize,
}

/// The most recently used come last.
#[derive(Default)]
pub struct LaterAdapters(Mutex<Vec<Entry>>);

fn refusal(problem: impl std::fmt::Display) -> Error {
    Error::in_field("lora_request", format!("is refused: {problem:#}"))
}

/// Blocks until the entries take at most `bytes`. The requests that hold an entry all end by
/// themselves.
fn shrink(entries: &mut Vec<Entry>, bytes: usize) {
    let is_idle = |entry: &Entry| Arc::strong_count(&entry.served) == 1;
    while entries.iter().map(|entry| entry.bytes).sum::<usize>() > bytes {
        match entries.iter().position(is_idle) {
            Some(index) => drop(entries.remove(index)),
            None => std::thread::sleep(POLL_INTERVAL),
        }
    }
}

impl LaterAdapters {
    /// Blocks while the adapter loads, and before that until there is room. Meanwhile no request
    /// gets any other of these adapters, so that they become idle.
    pub fn get(&self, base: &Served, request: &AdapterRequest) -> Result<Arc<Served>> {
        let adapters = base.engine.adapters();
        if adapters.room() == 0 {
            return Err(refusal("the model was started without enable_lora=True"));
        }
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_same_adapter = |loaded: &AdapterRequest| loaded.identity() == request.identity();
        let is_current = |loaded: &AdapterRequest| {
            is_same_adapter(loaded)
                && (request.version.is_none() || request.version == loaded.version)
        };
        let can_answer = |entry: &Entry| entry.request.as_ref().is_some_and(is_current);
        if let Some(index) = entries.iter().position(can_answer) {
            let served = Arc::clone(&entries[index].served);
            entries[index..].rotate_left(1);
            return Ok(served);
        }

        let checkpoint = base.spec().checkpoint.open_another(&request.source, None);
        let files = AdapterFiles::read(Some(request.name.clone()), checkpoint.map_err(refusal)?);
        let files = Arc::new(files.map_err(refusal)?);
        let bytes = adapters.measure(&files).map_err(refusal)?;
        let Some(left) = adapters.room().checked_sub(bytes) else {
            return Err(refusal(format!(
                "the adapter {} takes {bytes} bytes, but {} are set aside; raise max_lora_rank",
                request.source,
                adapters.room()
            )));
        };
        shrink(&mut entries, left);
        let served = Arc::new(base.with_adapter(adapters.load(&files).map_err(refusal)?));
        for entry in entries.iter_mut() {
            entry.request.take_if(|loaded| is_same_adapter(loaded));
        }
        entries.push(Entry {
            request: Some(request.clone()),
            served: Arc::clone(&served),
            bytes,
        });
        Ok(served)
    }
}
