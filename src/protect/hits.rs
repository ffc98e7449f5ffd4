//! Remembers which connection has lately had a hit on which key.
//!
//! A value that is read and then written back, as a shopping cart is, is state and not a cached copy. Such a
//! write keeps its exact TTL.

use std::cell::Cell;

use super::recent::KeyId;

const BUCKETS: usize = 1 << 14;
const BATCH: usize = 64;

/// Remembers about the last 50,000 different hits, in 256 KiB.
pub struct Hits {
    /// Each bucket holds part of the hashes of four hits, with the newest first.
    buckets: Box<[Cell<[u32; 4]>]>,
    /// Hits are filed in batches. A bucket is rarely in the CPU's cache, and the CPU can fetch many at once.
    unfiled: [Cell<u64>; BATCH],
    unfiled_len: Cell<usize>,
}

impl Default for Hits {
    fn default() -> Self {
        let buckets = vec![Cell::new([0; 4]); BUCKETS].into();
        Self { buckets, unfiled: [const { Cell::new(0) }; BATCH], unfiled_len: Cell::new(0) }
    }
}

impl Hits {
    #[inline]
    pub fn note(&self, connection: u64, key: KeyId) {
        let index = self.unfiled_len.replace(self.unfiled_len.get() + 1);
        self.unfiled[index].set(hash(connection, key));
        if index + 1 == BATCH {
            self.file();
        }
    }

    #[inline]
    pub fn has(&self, connection: u64, key: KeyId) -> bool {
        self.file();
        let (bucket, tag) = self.locate(hash(connection, key));
        bucket.get().contains(&tag)
    }

    #[inline]
    fn file(&self) {
        for hash in &self.unfiled[..self.unfiled_len.take()] {
            let (bucket, tag) = self.locate(hash.get());
            let [a, b, c, d] = bucket.get();
            bucket.set(std::hint::select_unpredictable(a == tag, [a, b, c, d], [tag, a, b, c]));
        }
    }

    #[inline]
    fn locate(&self, hash: u64) -> (&Cell<[u32; 4]>, u32) {
        (&self.buckets[hash as usize % BUCKETS], (hash >> 32) as u32 | 1)
    }
}

#[inline]
fn hash(connection: u64, key: KeyId) -> u64 {
    key.0 ^ connection.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;

    #[test]
    fn a_hit_belongs_to_its_connection_and_outlasts_thousands_of_others() {
        let (hits, hasher) = (Hits::default(), foldhash::quality::FixedState::default());
        let key = |number: u64| KeyId(hasher.hash_one(number));
        (0..2000).for_each(|number| hits.note(number % 7, key(number)));
        assert!((0..2000).all(|number| hits.has(number % 7, key(number)) && !hits.has(7, key(number))));
    }
}
