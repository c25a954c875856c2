//! A request for a picture's features, and the handle through which they arrive.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use blake3::Hash;
use tapetum_media::Error;
use tapetum_models::{Adapter, Features, Layout};

use super::source::Source;
use crate::owner::Owner;

#[derive(Clone)]
pub struct FeatureRequest {
    pub source: Source,
    pub layout: Arc<Layout>,
    /// That of the request. The salt and the key cover it if it changes the features.
    pub adapter: Option<Arc<Adapter>>,
    /// Requests share cached tiles only if their salts are equal.
    pub salt: Hash,
    /// The key of the picture's bytes and its layout.
    pub key: Hash,
    pub requester: Owner,
}

/// All who wait for one picture share its handle. The work is dropped when nobody holds that.
#[derive(Default)]
pub struct FeatureHandle {
    /// This gets the features of each tile, or says what is wrong with the picture.
    pub result: OnceLock<Result<Vec<Arc<Features>>, Error>>,
    pub tiles_done: AtomicUsize,
}

impl FeatureHandle {
    pub(super) fn finish(&self, tiles: Vec<Arc<Features>>) {
        self.tiles_done.store(tiles.len(), Relaxed);
        self.result.get_or_init(|| Ok(tiles));
    }

    pub(super) fn fail(&self, problem: Error) {
        self.result.get_or_init(|| Err(problem));
    }
}
