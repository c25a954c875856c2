//! One rank's KV caches. Layers whose heads have one shape share a cache, and a page is the same page in all of them.

use anyhow::Result;
use tapetum_kernels::{Backend, KvCache, KvShape};

use crate::block::{Block, KeySource, LayerSpec};

#[derive(Clone, Copy)]
struct Place {
    cache: usize,
    layer: usize,
}

#[derive(Default)]
pub struct Caches {
    shapes: Vec<KvShape>,
    /// For each of the decoder's layers that has attention, where its keys and values are.
    places: Vec<Option<Place>>,
    /// It is empty until the caches are reserved.
    caches: Vec<KvCache>,
}

impl Caches {
    pub fn plan(layers: &[LayerSpec], blocks: &[Block]) -> Self {
        let mut caches = Self::default();
        for (spec, block) in layers.iter().zip(blocks) {
            let place = match (spec.keys, block.attention_heads()) {
                (KeySource::Layer(source), _) => caches.places[source],
                (_, Some(heads)) => Some(caches.add_layer(heads.key_value, heads.size)),
                (_, None) => None,
            };
            caches.places.push(place);
        }
        caches
    }

    fn add_layer(&mut self, heads: usize, head_size: usize) -> Place {
        let fits = |shape: &KvShape| shape.heads == heads && shape.head_size == head_size;
        let cache = self.shapes.iter().position(fits).unwrap_or_else(|| {
            self.shapes.push(KvShape {
                layers: 0,
                heads,
                head_size,
            });
            self.shapes.len() - 1
        });
        let layer = self.shapes[cache].layers;
        self.shapes[cache].layers += 1;
        Place { cache, layer }
    }

    pub fn page_bytes(&self, backend: &dyn Backend) -> usize {
        let bytes = |&shape| backend.kv_page_bytes(shape);
        self.shapes.iter().map(bytes).sum()
    }

    pub fn reserve(&mut self, backend: &dyn Backend, pages: usize) -> Result<()> {
        self.caches.clear();
        for &shape in &self.shapes {
            self.caches.push(backend.kv_cache(shape, pages)?);
        }
        Ok(())
    }

    pub fn copy_page(&mut self, backend: &dyn Backend, from: u32, to: u32) {
        for cache in &mut self.caches {
            backend.copy_page(cache, from, to);
        }
    }

    /// Returns the cache of one of the decoder's layers, and its index among that cache's layers.
    pub fn of_layer(&mut self, layer: usize) -> (&mut KvCache, usize) {
        let place = self.places[layer].expect("the layer has attention");
        (&mut self.caches[place.cache], place.layer)
    }
}
