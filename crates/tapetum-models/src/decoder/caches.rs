//! One rank's KV caches. Layers whose heads have one shape and whose pages come from one pool share a cache, and a page
//! is the same page in all the caches of its pool.

use anyhow::Result;
use tapetum_kernels::{Backend, KvCache, KvShape};

use super::batch::PoolKind;
use crate::block::{Block, KeySource, LayerSpec};

#[derive(Clone, Copy)]
struct Place {
    cache: usize,
    layer: usize,
}

#[derive(Default)]
pub struct Caches {
    shapes: Vec<(PoolKind, KvShape)>,
    /// For each of the decoder's layers that has attention, where its keys and values are.
    places: Vec<Option<Place>>,
    /// It is empty until the caches are reserved.
    caches: Vec<KvCache>,
}

impl Caches {
    pub fn plan(
        layers: &[LayerSpec],
        blocks: &[Block],
        pool_of: impl Fn(&LayerSpec) -> PoolKind,
    ) -> Self {
        let mut caches = Self::default();
        for (spec, block) in layers.iter().zip(blocks) {
            let place = match (spec.keys, block.attention_heads()) {
                (KeySource::Layer(source), _) => caches.places[source],
                (_, Some(heads)) => {
                    Some(caches.add_layer(pool_of(spec), heads.key_value, heads.size))
                }
                (_, None) => None,
            };
            caches.places.push(place);
        }
        caches
    }

    fn add_layer(&mut self, pool: PoolKind, heads: usize, head_size: usize) -> Place {
        let fits = |(own_pool, shape): &(PoolKind, KvShape)| {
            *own_pool == pool && shape.heads == heads && shape.head_size == head_size
        };
        let cache = self.shapes.iter().position(fits).unwrap_or_else(|| {
            let shape = KvShape {
                layers: 0,
                heads,
                head_size,
            };
            self.shapes.push((pool, shape));
            self.shapes.len() - 1
        });
        let (_, shape) = &mut self.shapes[cache];
        let layer = shape.layers;
        shape.layers += 1;
        Place { cache, layer }
    }

    pub fn page_bytes(&self, backend: &dyn Backend, pool: PoolKind) -> usize {
        let of_pool = self.shapes.iter().filter(|(own_pool, _)| *own_pool == pool);
        of_pool
            .map(|&(_, shape)| backend.kv_page_bytes(shape))
            .sum()
    }

    pub fn reserve(
        &mut self,
        backend: &dyn Backend,
        pages_of: impl Fn(PoolKind) -> usize,
    ) -> Result<()> {
        self.caches.clear();
        for &(pool, shape) in &self.shapes {
            self.caches.push(backend.kv_cache(shape, pages_of(pool))?);
        }
        Ok(())
    }

    pub fn copy_page(&mut self, backend: &dyn Backend, pool: PoolKind, from: u32, to: u32) {
        for (cache, (own_pool, _)) in self.caches.iter_mut().zip(&self.shapes) {
            if *own_pool == pool {
                backend.copy_page(cache, from, to);
            }
        }
    }

    /// Returns the pool of one of the decoder's layers, its cache, and its index among that cache's layers.
    pub fn of_layer(&mut self, layer: usize) -> (PoolKind, &mut KvCache, usize) {
        let place = self.places[layer].expect("the layer has attention");
        let (pool, _) = self.shapes[place.cache];
        (pool, &mut self.caches[place.cache], place.layer)
    }
}
