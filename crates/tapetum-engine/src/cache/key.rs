//! Hashes any value into the key of a cached page, picture or tile.

use std::hash::Hasher;

use blake3::Hash;

struct KeyHasher(blake3::Hasher);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// Keys use the whole hash, but the trait asks for a part of it too.
    fn finish(&self) -> u64 {
        let hash = self.0.finalize();
        let (words, _) = hash.as_bytes().as_chunks();
        u64::from_le_bytes(words[0])
    }
}

/// A cryptographic hash of `value` under a request's salt.
pub fn key(salt: Hash, value: impl std::hash::Hash) -> Hash {
    let mut hasher = KeyHasher(blake3::Hasher::new_keyed(salt.as_bytes()));
    value.hash(&mut hasher);
    hasher.0.finalize()
}
