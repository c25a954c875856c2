//! One picture on its way from a file's bytes, through tiles of pixels, to features.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak, mpsc};

use blake3::Hash;
use tapetum_models::{Features, Tile};

use super::request::{FeatureHandle, FeatureRequest};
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
    Decoding(mpsc::Receiver<Result<Vec<KeyedTile>, String>>),
    Encoding(Vec<KeyedTile>),
}

pub struct QueuedPicture {
    pub request: FeatureRequest,
    pub handle: Weak<FeatureHandle>,
    stage: Stage,
}

impl QueuedPicture {
    pub fn new(request: FeatureRequest, handle: &Arc<FeatureHandle>) -> Self {
        Self {
            request,
            handle: Arc::downgrade(handle),
            stage: Stage::Waiting,
        }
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

    /// Starts to decode the picture, or takes its tiles if they are ready. Returns whether decoding
    /// has just ended, be it well or badly.
    pub fn poll_decoding(&mut self, wake: &Wake) -> bool {
        let outcome = match &self.stage {
            Stage::Waiting => match self.start_decoding(Arc::clone(wake)) {
                Ok(()) => return false,
                Err(error) => Err(format!("could not be decoded: {error}")),
            },
            Stage::Decoding(receiver) => match receiver.try_recv() {
                Ok(outcome) => outcome,
                Err(_) => return false,
            },
            Stage::Encoding(_) => return false,
        };
        match outcome {
            Ok(tiles) => self.stage = Stage::Encoding(tiles),
            Err(problem) => {
                // It is no longer wanted after this, so it leaves the queue before it is polled
                // again.
                self.stage = Stage::Waiting;
                if let Some(handle) = self.handle.upgrade() {
                    handle.fail(problem);
                }
            }
        }
        true
    }

    fn start_decoding(&mut self, wake: Wake) -> std::io::Result<()> {
        let request = self.request.clone();
        let (sender, receiver) = mpsc::channel();
        let work = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| decode_into_tiles(&request)));
            let outcome = outcome.unwrap_or_else(|_| Err("could not be decoded".to_owned()));
            // Sending fails only if the engine has stopped.
            let _ = sender.send(outcome);
            wake();
        };
        let thread = std::thread::Builder::new().name("pixels".to_owned());
        thread.spawn(work)?;
        self.stage = Stage::Decoding(receiver);
        Ok(())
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

fn decode_into_tiles(request: &FeatureRequest) -> Result<Vec<KeyedTile>, String> {
    let pixels = request
        .picture
        .decode()
        .map_err(|error| error.to_string())?;
    let with_key = |tile: Tile| KeyedTile {
        key: key(request.salt, (tile.size(), tile.bytes())),
        state: TileState::Pixels(tile),
    };
    let tiles = request.layout.cut(pixels);
    Ok(tiles.into_iter().map(with_key).collect())
}
