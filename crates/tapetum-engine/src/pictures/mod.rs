//! Turns pictures into features: decoded and resized on the host's cores, then encoded slice by slice between steps.

mod cache;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak, mpsc};

use blake3::Hash;
use tapetum_kernels::Backend;
use tapetum_media::Picture;
use tapetum_models::{Encoder, FeatureStore, Features, Layout, Tile};

use self::cache::{Cached, FeatureCache};
use crate::cache::key;

/// Of the largest pictures, this many hold pixels at one time: the one being encoded, and the next. Smaller ones share
/// the memory that is set aside for those.
const LARGEST_AT_ONCE: usize = 2;
/// The most bytes that a pixel takes in any decoder: four channels of 32 bits, and the decoder's own copy of them.
const MOST_BYTES_A_PIXEL: usize = 32;

/// The memory that decoded pictures may take, if each one's header declares at most this many pixels.
pub fn most_bytes(pixels: u64) -> usize {
    (Picture::most_bytes(pixels) as usize).saturating_mul(LARGEST_AT_ONCE)
}

/// A claim on a picture's features. The work is dropped when nobody holds one.
#[derive(Default)]
pub struct Ticket {
    /// One entry a tile, or what is wrong with the picture.
    pub result: OnceLock<Result<Vec<Arc<Features>>, String>>,
    pub tiles_done: AtomicUsize,
}

type Tiles = Result<Vec<(Hash, Tile)>, String>;

enum Stage {
    Waiting,
    Decoding(mpsc::Receiver<Tiles>),
    /// Each tile's features, or its pixels until it has them.
    Encoding(Vec<(Hash, Result<Arc<Features>, Tile>)>),
}

pub struct Order {
    pub picture: Picture,
    pub layout: Arc<Layout>,
    pub salt: Hash,
    /// Of the picture's bytes and its layout.
    pub key: Hash,
}

struct QueuedPicture {
    order: Order,
    ticket: Weak<Ticket>,
    stage: Stage,
}

/// One rank's encoder.
struct Lane {
    backend: Arc<dyn Backend>,
    encoder: Box<dyn Encoder>,
    /// The tiles of the pass that it is in the middle of.
    pass: Vec<Hash>,
}

#[derive(Clone, Copy)]
pub struct PictureLimits {
    /// Of the feature cache.
    pub cache_bytes: usize,
    /// The most that a picture's header may declare.
    pub max_pixels: u64,
    /// The multiply-adds that a step may spend on pictures.
    pub step_cost: usize,
}

pub struct PictureQueue {
    lanes: Vec<Lane>,
    store: FeatureStore,
    cache: FeatureCache,
    queue: Vec<QueuedPicture>,
    /// The bytes that the pictures which hold pixels may take together, and how many of them there may be.
    pixel_bytes: usize,
    pictures_at_once: usize,
    step_cost: usize,
    /// Called from another thread when pixels are ready.
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl PictureQueue {
    pub fn new(
        encoders: Vec<(Arc<dyn Backend>, Box<dyn Encoder>)>,
        store: FeatureStore,
        limits: PictureLimits,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // An accelerator leaves the cores free, and its passes need tiles that are waiting. The CPU takes one at a time.
        let is_accelerated = encoders
            .iter()
            .any(|(backend, _)| backend.capabilities().is_asynchronous);
        Self {
            lanes: encoders
                .into_iter()
                .map(|(backend, encoder)| Lane {
                    backend,
                    encoder,
                    pass: Vec::new(),
                })
                .collect(),
            store,
            cache: FeatureCache::new(limits.cache_bytes),
            queue: Vec::new(),
            pixel_bytes: most_bytes(limits.max_pixels),
            step_cost: limits.step_cost,
            pictures_at_once: if is_accelerated {
                cores + LARGEST_AT_ONCE
            } else {
                LARGEST_AT_ONCE
            },
            wake,
        }
    }

    pub fn request(&mut self, order: Order) -> Arc<Ticket> {
        if let Some(ticket) = self
            .queue
            .iter()
            .filter(|queued| queued.order.key == order.key)
            .find_map(|queued| queued.ticket.upgrade())
        {
            return ticket;
        }
        let ticket = Arc::new(Ticket::default());
        match self.cache.picture(order.key) {
            Some(tiles) => ticket.finish(Ok(tiles)),
            None => self.queue.push(QueuedPicture {
                order,
                ticket: Arc::downgrade(&ticket),
                stage: Stage::Waiting,
            }),
        }
        ticket
    }

    /// Works until it has spent a step's multiply-adds, or a picture is done. False if it can only wait.
    pub fn advance(&mut self) -> bool {
        // A decode cannot be interrupted, so it keeps its place in the count until it ends.
        self.queue
            .retain(|queued| matches!(queued.stage, Stage::Decoding(_)) || queued.is_wanted());
        let mut changed = false;
        let mut room = self.pixel_bytes;
        for queued in self.queue.iter_mut().take(self.pictures_at_once) {
            let bytes = queued
                .order
                .layout
                .largest_canvas()
                .saturating_mul(MOST_BYTES_A_PIXEL);
            let Some(left) = room.checked_sub(bytes.min(self.pixel_bytes / LARGEST_AT_ONCE)) else {
                break;
            };
            room = left;
            if queued.prepare(&self.wake) {
                queued.fill(|key| self.cache.tile(key));
                changed = true;
            }
        }
        let mut spent = 0;
        while !self.finish_pictures() {
            let Some(cost) = self.encode_slice() else {
                return changed;
            };
            spent += cost;
            if spent >= self.step_cost {
                self.finish_pictures();
                break;
            }
        }
        true
    }

    /// True if any picture has all its features.
    fn finish_pictures(&mut self) -> bool {
        let mut finished = false;
        for queued in &self.queue {
            let (Stage::Encoding(tiles), Some(ticket)) = (&queued.stage, queued.ticket.upgrade())
            else {
                continue;
            };
            let done: Vec<Arc<Features>> = tiles
                .iter()
                .filter_map(|(_, tile)| tile.as_ref().ok().cloned())
                .collect();
            ticket.tiles_done.store(done.len(), Relaxed);
            if done.len() == tiles.len() && queued.is_wanted() {
                self.cache.insert(
                    queued.order.key,
                    Cached::Picture(tiles.iter().map(|(key, _)| *key).collect()),
                );
                ticket.finish(Ok(done));
                finished = true;
            }
        }
        finished
    }

    /// Starts a pass on each rank that has none, over the first tiles that are wanted and in no other pass.
    fn start_passes(&mut self) {
        let mut seen = HashSet::new();
        let wanted = self
            .queue
            .iter()
            .filter(|queued| queued.is_wanted())
            .flat_map(QueuedPicture::pending_tiles);
        let mut waiting: Vec<(Hash, &Tile)> = wanted.filter(|(key, _)| seen.insert(*key)).collect();
        for lane in &mut self.lanes {
            if !lane.pass.iter().any(|key| seen.contains(key)) {
                lane.pass.clear();
            }
            waiting.retain(|(key, _)| !lane.pass.contains(key));
        }
        let mut idle: Vec<&mut Lane> = self
            .lanes
            .iter_mut()
            .filter(|lane| lane.pass.is_empty())
            .rev()
            .collect();
        while !waiting.is_empty()
            && let Some(lane) = idle.pop()
        {
            // Each idle rank is offered an even share.
            let offered = &waiting[..waiting.len().div_ceil(idle.len() + 1)];
            let taken = lane.encoder.start(
                &*lane.backend,
                &offered.iter().map(|(_, tile)| *tile).collect::<Vec<_>>(),
            );
            lane.pass = waiting.drain(..taken).map(|(key, _)| key).collect();
        }
    }

    /// Does a slice of each rank's pass, and returns the largest cost. `None` if there is no pass.
    fn encode_slice(&mut self) -> Option<usize> {
        self.start_passes();
        let mut most = None;
        for lane in self.lanes.iter_mut().filter(|lane| !lane.pass.is_empty()) {
            let (cost, features) = lane.encoder.advance(&*lane.backend, &self.store);
            most = most.max(Some(cost));
            let Some(features) = features else { continue };
            for (key, features) in lane.pass.drain(..).zip(features.into_iter().map(Arc::new)) {
                self.queue.iter_mut().for_each(|queued| {
                    queued.fill(|tile| (tile == key).then(|| Arc::clone(&features)))
                });
                self.cache.insert(key, Cached::Tile(features));
            }
        }
        most
    }
}

impl Ticket {
    fn finish(&self, result: Result<Vec<Arc<Features>>, String>) {
        self.tiles_done
            .store(result.as_ref().map_or(0, Vec::len), Relaxed);
        self.result.get_or_init(|| result);
    }
}

impl QueuedPicture {
    fn is_wanted(&self) -> bool {
        self.ticket
            .upgrade()
            .is_some_and(|ticket| ticket.result.get().is_none())
    }

    fn pending_tiles(&self) -> impl Iterator<Item = (Hash, &Tile)> {
        let tiles = if let Stage::Encoding(tiles) = &self.stage {
            &tiles[..]
        } else {
            &[]
        };
        tiles
            .iter()
            .filter_map(|(key, tile)| Some((*key, tile.as_ref().err()?)))
    }

    /// Gives pending tiles the features that `known` has for them.
    fn fill(&mut self, mut known: impl FnMut(Hash) -> Option<Arc<Features>>) {
        let Stage::Encoding(tiles) = &mut self.stage else {
            return;
        };
        for (key, tile) in tiles.iter_mut().filter(|(_, tile)| tile.is_err()) {
            if let Some(features) = known(*key) {
                *tile = Ok(features);
            }
        }
    }

    /// Starts the decoding, or collects it. True if it was collected.
    fn prepare(&mut self, wake: &Arc<dyn Fn() + Send + Sync>) -> bool {
        let tiles = match &self.stage {
            Stage::Waiting => {
                let (
                    Order {
                        picture,
                        layout,
                        salt,
                        ..
                    },
                    (sender, receiver),
                ) = (&self.order, mpsc::channel());
                let (picture, layout, salt, wake) =
                    (picture.clone(), Arc::clone(layout), *salt, Arc::clone(wake));
                self.stage = Stage::Decoding(receiver);
                let thread =
                    std::thread::Builder::new()
                        .name("pixels".to_owned())
                        .spawn(move || {
                            let tiles =
                                catch_unwind(AssertUnwindSafe(|| cut(&picture, &layout, salt)));
                            let _ =
                                sender
                                    .send(tiles.unwrap_or_else(|_| {
                                        Err("could not be decoded".to_owned())
                                    }));
                            wake();
                        });
                thread
                    .err()
                    .map(|error| Err(format!("could not be decoded: {error}")))
            }
            Stage::Decoding(receiver) => receiver.try_recv().ok(),
            Stage::Encoding(_) => None,
        };
        match tiles {
            None => return false,
            Some(Ok(tiles)) => {
                self.stage = Stage::Encoding(
                    tiles
                        .into_iter()
                        .map(|(key, tile)| (key, Err(tile)))
                        .collect(),
                )
            }
            Some(Err(problem)) => {
                self.stage = Stage::Waiting;
                self.ticket
                    .upgrade()
                    .inspect(|ticket| ticket.finish(Err(problem)));
            }
        }
        true
    }
}

fn cut(picture: &Picture, layout: &Layout, salt: Hash) -> Tiles {
    let tiles = layout.cut(picture.decode().map_err(|error| error.to_string())?);
    Ok(tiles
        .into_iter()
        .map(|tile| (key(salt, (tile.size(), tile.bytes())), tile))
        .collect())
}
