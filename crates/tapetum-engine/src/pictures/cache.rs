//! Caches vision features by the hash of a tile's pixels, within a limit of bytes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use blake3::Hash;
use tapetum_models::Features;

/// An entry takes about this much in the two maps, beside its value.
const ENTRY_BYTES: usize = 160;

#[derive(Clone)]
pub enum Cached {
    Tile(Arc<Features>),
    /// The keys of a picture's tiles, so that a picture seen before is not even decoded.
    Picture(Arc<[Hash]>),
}

impl Cached {
    fn bytes(&self) -> usize {
        let value_bytes = match self {
            Self::Tile(features) => features.bytes(),
            Self::Picture(keys) => keys.len() * size_of::<Hash>(),
        };
        ENTRY_BYTES + value_bytes
    }
}

/// When it is full, the cache evicts the least recently used entry.
#[derive(Default)]
pub struct FeatureCache {
    capacity: usize,
    bytes: usize,
    /// Each value has the time of its last use.
    entries: HashMap<Hash, (u64, Cached)>,
    /// The keys are ordered by that time, which `clock` counts in insertions.
    by_use: BTreeMap<u64, Hash>,
    clock: u64,
}

impl FeatureCache {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }

    fn remove(&mut self, key: Hash) -> Option<Cached> {
        let (used, value) = self.entries.remove(&key)?;
        self.by_use.remove(&used);
        self.bytes -= value.bytes();
        Some(value)
    }

    pub fn insert(&mut self, key: Hash, value: Cached) {
        self.remove(key);
        if value.bytes() > self.capacity {
            return;
        }
        self.clock += 1;
        self.bytes += value.bytes();
        self.entries.insert(key, (self.clock, value));
        self.by_use.insert(self.clock, key);
        while self.bytes > self.capacity
            && let Some((_, &oldest)) = self.by_use.first_key_value()
        {
            self.remove(oldest);
        }
    }

    /// Finds a value, and marks it as the most recently used.
    fn get(&mut self, key: Hash) -> Option<Cached> {
        let value = self.remove(key)?;
        self.insert(key, value.clone());
        Some(value)
    }

    pub fn tile(&mut self, key: Hash) -> Option<Arc<Features>> {
        match self.get(key)? {
            Cached::Tile(features) => Some(features),
            Cached::Picture(_) => None,
        }
    }

    /// Finds a picture only if all its tiles are still cached.
    pub fn picture(&mut self, key: Hash) -> Option<Vec<Arc<Features>>> {
        let Cached::Picture(tiles) = self.get(key)? else {
            return None;
        };
        tiles.iter().map(|&tile| self.tile(tile)).collect()
    }
}

#[cfg(test)]
mod tests {
    use tapetum_models::FeatureMatrix;

    use super::*;

    #[test]
    fn the_least_recently_used_tile_goes_and_takes_its_picture_with_it() {
        let key = |name: &str| blake3::hash(name.as_bytes());
        let tile = || {
            Cached::Tile(Arc::new(Features {
                depths: vec![FeatureMatrix::Host(vec![0.0; 1000])],
            }))
        };
        let mut cache = FeatureCache::new(9000);
        cache.insert(key("a"), tile());
        cache.insert(key("b"), tile());
        cache.insert(key("picture"), Cached::Picture([key("b"), key("a")].into()));
        assert_eq!(
            cache.picture(key("picture")).map(|tiles| tiles.len()),
            Some(2)
        );
        cache.insert(key("c"), tile());
        assert!(cache.tile(key("b")).is_none() && cache.picture(key("picture")).is_none());
        assert!(cache.tile(key("a")).is_some() && cache.bytes <= 9000);
    }
}
