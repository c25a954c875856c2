//! What a request holds until the engine is done with it.

use tapetum_media::Claim;
use tokio::sync::OwnedSemaphorePermit;

pub struct Lease {
    /// Among the concurrent requests.
    pub _place: OwnedSemaphorePermit,
    /// The bytes of its pictures.
    pub fetched: Claim,
}
