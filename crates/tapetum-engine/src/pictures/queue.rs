//! Holds the pictures that wait for features, and deals their tiles out to the ranks' vision encoders.

use std::collections::HashSet;
use std::sync::Arc;

use blake3::Hash;
use tapetum_kernels::Backend;
use tapetum_models::{Adapter, Encoder, FeatureStore, Tile};

use super::cache::{Cached, FeatureCache};
use super::decoding::{DecodingLimits, LARGEST_AT_ONCE};
use super::queued::{QueuedPicture, Wake};
use super::request::{FeatureHandle, FeatureRequest};
use crate::owner::Owner;

struct RankEncoder {
    backend: Arc<dyn Backend>,
    encoder: Box<dyn Encoder>,
    /// The keys of the tiles in its current forward pass. It is idle when there are none.
    pass: Vec<Hash>,
    /// The backend with the adapter of those tiles, if they have one.
    adapted: Option<Arc<dyn Backend>>,
}

struct WaitingTile<'a> {
    key: Hash,
    tile: &'a Tile,
    adapter: Option<&'a Adapter>,
}

impl RankEncoder {
    /// Starts a pass over the first of `waiting`, and as many of the next as fit and have the same adapter. Returns
    /// their number. `rank` is its own index.
    fn start_pass(&mut self, rank: usize, waiting: &[WaitingTile<'_>]) -> usize {
        let id_of = |waiting: &WaitingTile<'_>| waiting.adapter.map(|adapter| adapter.id);
        let first = &waiting[0];
        let alike = waiting
            .iter()
            .take_while(|other| id_of(other) == id_of(first));
        let offered: Vec<&Tile> = alike.map(|waiting| waiting.tile).collect();
        self.adapted = first
            .adapter
            .map(|adapter| adapter.apply_to(&*self.backend, rank));
        let backend = self.adapted.as_ref().unwrap_or(&self.backend);
        let taken = self.encoder.start(&**backend, &offered);
        self.pass = waiting[..taken].iter().map(|waiting| waiting.key).collect();
        taken
    }
}

#[derive(Clone, Copy)]
pub struct PictureLimits {
    /// The size of the feature cache.
    pub cache_bytes: usize,
    /// The most pixels that a picture's header may declare.
    pub max_pixels: u64,
    /// The multiply-adds that a step may spend on pictures.
    pub step_cost: usize,
}

pub struct PictureQueue {
    ranks: Vec<RankEncoder>,
    store: FeatureStore,
    cache: FeatureCache,
    queue: Vec<QueuedPicture>,
    /// The latest turn of any picture that has been finished.
    turn: u64,
    decoding: DecodingLimits,
    step_cost: usize,
    wake: Wake,
}

/// Requests take turns, a picture each, so that a short one does not wait for the whole of a document
/// or a clip. A key's requests share its turns, so each has them the more seldom.
fn next_turn(queued: impl Iterator<Item = (Owner, u64)>, owner: Owner, current: u64) -> u64 {
    let mut latest = current;
    let mut calls_of_key = HashSet::from([owner]);
    for (other, turn) in queued {
        if other == owner {
            latest = latest.max(turn);
        } else if other.key == owner.key {
            calls_of_key.insert(other);
        }
    }
    latest + calls_of_key.len() as u64
}

impl PictureQueue {
    pub fn new(
        encoders: Vec<(Arc<dyn Backend>, Box<dyn Encoder>)>,
        store: FeatureStore,
        limits: PictureLimits,
        wake: Wake,
    ) -> Self {
        let mut ranks = Vec::new();
        for (backend, encoder) in encoders {
            ranks.push(RankEncoder {
                backend,
                encoder,
                pass: Vec::new(),
                adapted: None,
            });
        }
        // Each core may decode a picture. An accelerator leaves them all free for that, even while
        // it encodes others, and needs many tiles to fill a pass.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let is_accelerator = |rank: &RankEncoder| rank.backend.capabilities().is_asynchronous;
        let pictures_at_once = if ranks.iter().any(is_accelerator) {
            cores + LARGEST_AT_ONCE
        } else {
            cores.max(LARGEST_AT_ONCE)
        };
        Self {
            ranks,
            store,
            cache: FeatureCache::new(limits.cache_bytes),
            queue: Vec::new(),
            turn: 0,
            decoding: DecodingLimits::new(limits.max_pixels, pictures_at_once),
            step_cost: limits.step_cost,
            wake,
        }
    }

    /// Queues a picture, unless it is cached or in the queue already.
    pub fn request(&mut self, request: FeatureRequest) -> Arc<FeatureHandle> {
        for queued in &self.queue {
            if queued.request.key == request.key
                && let Some(handle) = queued.handle.upgrade()
            {
                return handle;
            }
        }
        let handle = Arc::new(FeatureHandle::default());
        match self.cache.picture(request.key) {
            Some(tiles) => handle.finish(tiles),
            None => self.enqueue(request, &handle),
        }
        handle
    }

    fn enqueue(&mut self, request: FeatureRequest, handle: &Arc<FeatureHandle>) {
        let turns = self
            .queue
            .iter()
            .map(|queued| (queued.request.requester, queued.turn));
        let turn = next_turn(turns, request.requester, self.turn);
        let place = self.queue.partition_point(|queued| queued.turn <= turn);
        self.queue
            .insert(place, QueuedPicture::new(request, handle, turn));
    }

    /// Works until it has spent a step's multiply-adds, or until a picture is done. Returns false
    /// if it can only wait.
    pub fn advance(&mut self) -> bool {
        // Decoding cannot be interrupted, so an unwanted picture counts against the limits until
        // its decoding ends.
        self.queue
            .retain(|queued| queued.is_decoding() || queued.is_wanted());
        let has_decoded = self.poll_decoding();
        let mut spent = 0;
        loop {
            let has_finished = self.finish_pictures();
            if has_finished || spent >= self.step_cost {
                return true;
            }
            match self.encode_slice() {
                Some(cost) => spent += cost,
                None => return has_decoded,
            }
        }
    }

    /// Has the first pictures decoded, as many as the memory for pixels allows. Returns whether the
    /// decoding of any has just ended.
    fn poll_decoding(&mut self) -> bool {
        let mut has_decoded = false;
        for queued in &mut self.queue {
            if queued.poll_decoding() {
                queued.fill(|key| self.cache.tile(key));
                has_decoded = true;
            }
        }
        self.decoding.start(&mut self.queue, &self.wake);
        has_decoded
    }

    /// Hands out and caches the pictures that have all their features. Returns whether there were
    /// any.
    fn finish_pictures(&mut self) -> bool {
        let mut has_finished = false;
        for queued in &self.queue {
            if queued.update_handle() {
                let tiles = Cached::Picture(queued.tile_keys().collect());
                self.cache.insert(queued.request.key, tiles);
                self.turn = self.turn.max(queued.turn);
                has_finished = true;
            }
        }
        has_finished
    }

    /// Starts a pass on each idle rank, over the first tiles that are wanted and in no other pass.
    fn start_passes(&mut self) {
        let mut wanted_keys = HashSet::new();
        let mut waiting: Vec<WaitingTile<'_>> = Vec::new();
        for queued in self.queue.iter().filter(|queued| queued.is_wanted()) {
            for (key, tile) in queued.pending_tiles() {
                let is_new = wanted_keys.insert(key);
                if is_new {
                    waiting.push(WaitingTile {
                        key,
                        tile,
                        adapter: queued.adapter(),
                    });
                }
            }
        }
        for rank in &mut self.ranks {
            // A pass is given up when nobody wants any of its tiles.
            if !rank.pass.iter().any(|key| wanted_keys.contains(key)) {
                rank.pass.clear();
                rank.adapted = None;
            }
            waiting.retain(|waiting| !rank.pass.contains(&waiting.key));
        }

        let ranks = self.ranks.iter_mut().enumerate();
        let idle_ranks: Vec<_> = ranks.filter(|(_, rank)| rank.pass.is_empty()).collect();
        let idle_count = idle_ranks.len();
        for (served, (index, rank)) in idle_ranks.into_iter().enumerate() {
            if waiting.is_empty() {
                break;
            }
            // Each rank is offered an even share of what is left, and takes as much as fits a pass.
            let share = waiting.len().div_ceil(idle_count - served);
            let taken = rank.start_pass(index, &waiting[..share]);
            tracing::debug!("encoding {taken} tile(s)");
            waiting.drain(..taken);
        }
    }

    /// Does a slice of each rank's pass. Returns the largest cost, or `None` if there is no pass.
    fn encode_slice(&mut self) -> Option<usize> {
        self.start_passes();
        let mut largest_cost = None;
        for rank in self.ranks.iter_mut().filter(|rank| !rank.pass.is_empty()) {
            let backend = rank.adapted.as_ref().unwrap_or(&rank.backend);
            let (cost, finished) = rank.encoder.advance(&**backend, &self.store);
            largest_cost = largest_cost.max(Some(cost));
            let Some(finished) = finished else {
                continue;
            };
            for (key, features) in rank.pass.drain(..).zip(finished) {
                let features = Arc::new(features);
                // Any number of pictures may have a tile with these pixels.
                for queued in &mut self.queue {
                    queued.fill(|pending| (pending == key).then(|| Arc::clone(&features)));
                }
                self.cache.insert(key, Cached::Tile(features));
            }
        }
        largest_cost
    }
}

#[cfg(test)]
mod tests {
    use super::{Owner, next_turn};

    /// How many of 60 queued pictures go before a newcomer's.
    fn pictures_before(newcomer: Owner, owner_of: fn(u64) -> Owner) -> usize {
        let mut queued = Vec::new();
        for owner in (0..60).map(owner_of) {
            queued.push((owner, next_turn(queued.iter().copied(), owner, 0)));
        }
        let own = next_turn(queued.iter().copied(), newcomer, 0);
        queued.iter().filter(|&&(_, turn)| turn <= own).count()
    }

    #[test]
    fn a_picture_waits_for_few_of_another_call_or_key() {
        let one_call = |_| Owner { key: 0, call: 0 };
        let many_calls = |call| Owner { key: 0, call };
        let same_key = Owner { key: 0, call: 99 };
        let other_key = Owner { key: 1, call: 99 };
        assert_eq!(pictures_before(same_key, one_call), 2);
        assert_eq!(pictures_before(other_key, many_calls), 1);
        assert_eq!(pictures_before(same_key, many_calls), 60);
    }
}
