//! One picture on its way from a file's bytes, through tiles of pixels, to features.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::TryRecvError;
use std::sync::{Arc, Weak, mpsc};

use blake3::Hash;
use tapetum_media::Error;
use tapetum_models::{Adapter, Features, Layout, Tile};

use super::request::{FeatureHandle, FeatureRequest};
use super::source::{self, Source};
use crate::cache::key;

/// This is called from another thread when a picture's pixels are ready.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

enum TileState {
    Pixels(Tile),
    Encoded(Arc<Features>),
}

struct KeyedTile {
    /// The key of the tile's pixels, under which its features are cached.
    key: Hash,
    state: TileState,
}

enum Stage {
    Waiting,
    /// A thread sends the tiles, or says what is wrong with the picture.
    Decoding(mpsc::Receiver<Result<Vec<KeyedTile>, Error>>),
    Encoding(Vec<KeyedTile>),
}

pub struct QueuedPicture {
    pub request: FeatureRequest,
    pub handle: Weak<FeatureHandle>,
    /// The queue is in the order of these.
    pub turn: u64,
    /// What it may take of the memory for pixels, once it is being decoded.
    pub reserved_bytes: usize,
    stage: Stage,
}

impl QueuedPicture {
    pub fn new(request: FeatureRequest, handle: &Arc<FeatureHandle>, turn: u64) -> Self {
        Self {
            request,
            handle: Arc::downgrade(handle),
            turn,
            reserved_bytes: 0,
            stage: Stage::Waiting,
        }
    }

    /// The adapter that its tiles are encoded with, if they need one.
    pub fn adapter(&self) -> Option<&Adapter> {
        let adapter = self.request.adapter.as_deref();
        adapter.filter(|adapter| adapter.changes_pictures)
    }

    /// Whether anyone still waits for its result.
    pub fn is_wanted(&self) -> bool {
        self.handle
            .upgrade()
            .is_some_and(|handle| handle.result.get().is_none())
    }

    pub fn is_decoding(&self) -> bool {
        matches!(self.stage, Stage::Decoding(_))
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Waiting) && self.is_wanted()
    }

    /// Whether it counts against the memory for pixels.
    pub fn holds_pixels(&self) -> bool {
        !matches!(self.stage, Stage::Waiting)
    }

    /// Takes its tiles if they are ready. Returns whether decoding has just ended, be it well or
    /// badly.
    pub fn poll_decoding(&mut self) -> bool {
        let Stage::Decoding(receiver) = &self.stage else {
            return false;
        };
        let outcome = match receiver.try_recv() {
            Ok(outcome) => outcome,
            Err(TryRecvError::Empty) => return false,
            Err(TryRecvError::Disconnected) => {
                Err(Error::Damaged("it could not be decoded".to_owned()))
            }
        };
        match outcome {
            Ok(tiles) => self.stage = Stage::Encoding(tiles),
            Err(problem) => self.fail(problem),
        }
        true
    }

    /// It is no longer wanted after this, so it leaves the queue.
    fn fail(&mut self, problem: Error) {
        self.stage = Stage::Waiting;
        if let Some(handle) = self.handle.upgrade() {
            handle.fail(problem);
        }
    }

    /// Has one thread decode one picture, or groups of frames each of which follows the one before.
    pub fn start_decoding(job: &mut [&mut Self], wake: &Wake) {
        let mut inputs = Vec::new();
        let mut outputs = VecDeque::new();
        for queued in job.iter_mut() {
            let (sender, receiver) = mpsc::channel();
            queued.stage = Stage::Decoding(receiver);
            let request = &queued.request;
            inputs.push((request.source.clone(), Arc::clone(&request.layout)));
            outputs.push_back(Output {
                sender,
                handle: queued.handle.clone(),
                salt: request.salt,
            });
        }
        let thread_wake = Arc::clone(wake);
        let work = move || {
            // A panic drops the senders, which the receivers take for a failure.
            let _ = catch_unwind(AssertUnwindSafe(|| decode(&inputs, outputs, &thread_wake)));
            thread_wake();
        };
        let thread = std::thread::Builder::new().name("pixels".to_owned());
        if let Err(error) = thread.spawn(work) {
            for queued in job {
                queued.fail(Error::NoChild(error.to_string()));
            }
            wake();
        }
    }

    /// A picture has no tiles until it is decoded.
    fn tiles(&self) -> &[KeyedTile] {
        match &self.stage {
            Stage::Encoding(tiles) => tiles,
            Stage::Waiting | Stage::Decoding(_) => &[],
        }
    }

    pub fn tile_keys(&self) -> impl Iterator<Item = Hash> {
        self.tiles().iter().map(|tile| tile.key)
    }

    /// The tiles that have no features yet, with their keys.
    pub fn pending_tiles(&self) -> impl Iterator<Item = (Hash, &Tile)> {
        self.tiles().iter().filter_map(|tile| match &tile.state {
            TileState::Pixels(pixels) => Some((tile.key, pixels)),
            TileState::Encoded(_) => None,
        })
    }

    /// Gives pending tiles the features that `find` has for their keys, and frees their pixels.
    pub fn fill(&mut self, mut find: impl FnMut(Hash) -> Option<Arc<Features>>) {
        let Stage::Encoding(tiles) = &mut self.stage else {
            return;
        };
        for tile in tiles {
            if let TileState::Pixels(_) = tile.state
                && let Some(features) = find(tile.key)
            {
                tile.state = TileState::Encoded(features);
            }
        }
    }

    /// Tells the handle how many tiles are done, and gives it the features once all are. Returns
    /// whether it has just done the latter.
    pub fn update_handle(&self) -> bool {
        let Stage::Encoding(tiles) = &self.stage else {
            return false;
        };
        let Some(handle) = self.handle.upgrade() else {
            return false;
        };
        let mut encoded = Vec::new();
        for tile in tiles {
            if let TileState::Encoded(features) = &tile.state {
                encoded.push(Arc::clone(features));
            }
        }
        handle.tiles_done.store(encoded.len(), Relaxed);
        if encoded.len() < tiles.len() || !self.is_wanted() {
            return false;
        }
        handle.finish(encoded);
        true
    }
}

/// Where the thread that decodes a picture sends it.
struct Output {
    sender: mpsc::Sender<Result<Vec<KeyedTile>, Error>>,
    handle: Weak<FeatureHandle>,
    salt: Hash,
}

/// Sends each input's tiles to its output, and stops once nobody waits for the rest. Sending fails
/// only if the engine has stopped.
fn decode(inputs: &[(Source, Arc<Layout>)], mut outputs: VecDeque<Output>, wake: &Wake) {
    let outcome = source::decode(inputs, |tiles| {
        let Some(output) = outputs.pop_front() else {
            return false;
        };
        let with_key = |tile: Tile| KeyedTile {
            key: key(output.salt, (tile.size(), tile.bytes())),
            state: TileState::Pixels(tile),
        };
        let _ = output
            .sender
            .send(Ok(tiles.into_iter().map(with_key).collect()));
        wake();
        outputs
            .iter()
            .any(|output| output.handle.strong_count() > 0)
    });
    if let Err(error) = outcome {
        for output in outputs {
            let _ = output.sender.send(Err(error.clone()));
        }
    }
}
