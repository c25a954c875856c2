//! Turns pictures into features: decoded and resized on a few threads, then encoded slice by slice between steps.

mod cache;

use std::collections::VecDeque;
use std::hash::Hasher;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak, mpsc};

use blake3::Hash;
use tapetum_kernels::Backend;
use tapetum_media::Picture;
use tapetum_models::{Encoder, Features, Layout, Tile};

use self::cache::{Cached, FeatureCache};

/// Pictures that hold pixels at one time: the one being encoded, and the next. This bounds decoded pixels.
pub const PICTURES_AT_ONCE: usize = 2;

/// A claim on a picture's features. The work is dropped when nobody holds one.
#[derive(Default)]
pub struct Ticket {
    /// One entry a tile, or what is wrong with the picture.
    pub result: OnceLock<Result<Vec<Arc<Features>>, String>>,
    pub tiles_done: AtomicUsize,
}

struct KeyHasher(blake3::Hasher);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("keys use the whole hash")
    }
}

/// A cryptographic hash of `value` under a request's salt.
pub fn key(salt: Hash, value: impl std::hash::Hash) -> Hash {
    let mut hasher = KeyHasher(blake3::Hasher::new_keyed(salt.as_bytes()));
    value.hash(&mut hasher);
    hasher.0.finalize()
}

type Tiles = Result<Vec<(Hash, Tile)>, String>;

enum Stage {
    Waiting,
    Decoding(mpsc::Receiver<Tiles>),
    Encoding { tiles: VecDeque<(Hash, Tile)>, done: Vec<(Hash, Arc<Features>)> },
}

pub struct Order {
    pub picture: Picture,
    pub layout: Arc<Layout>,
    pub salt: Hash,
    /// Of the picture's bytes and its layout.
    pub key: Hash,
}

struct Job {
    order: Order,
    ticket: Weak<Ticket>,
    stage: Stage,
}

pub struct PictureQueue {
    backend: Arc<dyn Backend>,
    encoder: Box<dyn Encoder>,
    /// The tile that the encoder is in the middle of.
    current_tile: Option<Hash>,
    cache: FeatureCache,
    jobs: Vec<Job>,
    /// Called from another thread when pixels are ready.
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl PictureQueue {
    pub fn new(
        backend: Arc<dyn Backend>,
        encoder: Box<dyn Encoder>,
        cache_bytes: usize,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        Self { backend, encoder, current_tile: None, cache: FeatureCache::new(cache_bytes), jobs: Vec::new(), wake }
    }

    pub fn request(&mut self, order: Order) -> Arc<Ticket> {
        if let Some(ticket) =
            self.jobs.iter().filter(|job| job.order.key == order.key).find_map(|job| job.ticket.upgrade())
        {
            return ticket;
        }
        let ticket = Arc::new(Ticket::default());
        match self.cache.picture(order.key) {
            Some(tiles) => ticket.finish(Ok(tiles)),
            None => self.jobs.push(Job { order, ticket: Arc::downgrade(&ticket), stage: Stage::Waiting }),
        }
        ticket
    }

    /// Works until it has spent `budget` multiply-adds, or a picture is done. False if it can only wait.
    pub fn advance(&mut self, budget: usize) -> bool {
        // A decode cannot be interrupted, so it keeps its place in the count until it ends.
        self.jobs.retain(|job| matches!(job.stage, Stage::Decoding(_)) || job.is_wanted());
        let mut changed = false;
        for job in self.jobs.iter_mut().take(PICTURES_AT_ONCE) {
            changed |= job.prepare(&self.wake);
        }
        let Some(index) = self.jobs.iter().position(|job| matches!(job.stage, Stage::Encoding { .. })) else {
            return changed;
        };
        let mut spent = 0;
        while spent < budget && self.jobs[index].is_wanted() {
            spent += self.encode_slice(index);
        }
        true
    }

    fn encode_slice(&mut self, index: usize) -> usize {
        let job = &mut self.jobs[index];
        let (Stage::Encoding { tiles, done }, Some(ticket)) = (&mut job.stage, job.ticket.upgrade()) else { return 0 };
        let Some(&(key, ref tile)) = tiles.front() else {
            self.cache.insert(job.order.key, Cached::Picture(done.iter().map(|(key, _)| *key).collect()));
            ticket.finish(Ok(done.drain(..).map(|(_, features)| features).collect()));
            return 0;
        };
        let twin = done.iter().find(|(other, _)| *other == key).map(|(_, features)| Arc::clone(features));
        let (cost, features) = match twin.or_else(|| self.cache.tile(key)) {
            Some(features) => (0, Some(features)),
            None => {
                if self.current_tile.replace(key) != Some(key) {
                    self.encoder.start(&*self.backend, tile);
                }
                let (cost, features) = self.encoder.advance(&*self.backend);
                (cost, features.map(Arc::new))
            }
        };
        if let Some(features) = features {
            self.current_tile.take_if(|current| *current == key);
            self.cache.insert(key, Cached::Tile(Arc::clone(&features)));
            tiles.pop_front();
            done.push((key, features));
            ticket.tiles_done.store(done.len(), Relaxed);
        }
        cost
    }
}

impl Ticket {
    fn finish(&self, result: Result<Vec<Arc<Features>>, String>) {
        self.tiles_done.store(result.as_ref().map_or(0, Vec::len), Relaxed);
        self.result.get_or_init(|| result);
    }
}

impl Job {
    fn is_wanted(&self) -> bool {
        self.ticket.upgrade().is_some_and(|ticket| ticket.result.get().is_none())
    }

    /// Starts the decoding, or collects it. True if it was collected.
    fn prepare(&mut self, wake: &Arc<dyn Fn() + Send + Sync>) -> bool {
        let tiles = match &self.stage {
            Stage::Waiting => {
                let (Order { picture, layout, salt, .. }, (sender, receiver)) = (&self.order, mpsc::channel());
                let (picture, layout, salt, wake) = (picture.clone(), Arc::clone(layout), *salt, Arc::clone(wake));
                self.stage = Stage::Decoding(receiver);
                let thread = std::thread::Builder::new().name("pixels".to_owned()).spawn(move || {
                    let tiles = catch_unwind(AssertUnwindSafe(|| cut(&picture, &layout, salt)));
                    let _ = sender.send(tiles.unwrap_or_else(|_| Err("could not be decoded".to_owned())));
                    wake();
                });
                thread.err().map(|error| Err(format!("could not be decoded: {error}")))
            }
            Stage::Decoding(receiver) => receiver.try_recv().ok(),
            Stage::Encoding { .. } => None,
        };
        match tiles {
            None => return false,
            Some(Ok(tiles)) => self.stage = Stage::Encoding { tiles: tiles.into(), done: Vec::new() },
            Some(Err(problem)) => {
                self.stage = Stage::Waiting;
                self.ticket.upgrade().inspect(|ticket| ticket.finish(Err(problem)));
            }
        }
        true
    }
}

fn cut(picture: &Picture, layout: &Layout, salt: Hash) -> Tiles {
    let tiles = layout.cut(picture.decode().map_err(|error| error.to_string())?);
    Ok(tiles.into_iter().map(|tile| (key(salt, (tile.size(), tile.bytes())), tile)).collect())
}
