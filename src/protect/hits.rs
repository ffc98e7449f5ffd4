//! Which connection has lately read which key. A write that follows may be state, not a cached copy.

use std::cell::Cell;

use super::recent::KeyId;

const BUCKETS: usize = 1 << 14;

/// About the last 50,000 different hits, in 256 KiB. Each bucket has its newest first.
pub struct Hits(Box<[Cell<[u32; 4]>]>);

impl Default for Hits {
    fn default() -> Self {
        Self(vec![Cell::new([0; 4]); BUCKETS].into())
    }
}

impl Hits {
    #[inline]
    pub fn note(&self, connection: u64, key: KeyId) {
        let (bucket, tag) = self.locate(connection, key);
        let [a, b, c, _] = bucket.get();
        if a != tag {
            bucket.set([tag, a, b, c]);
        }
    }

    #[inline]
    pub fn has(&self, connection: u64, key: KeyId) -> bool {
        let (bucket, tag) = self.locate(connection, key);
        bucket.get().contains(&tag)
    }

    #[inline]
    fn locate(&self, connection: u64, key: KeyId) -> (&Cell<[u32; 4]>, u32) {
        let hash = key.0 ^ connection.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (&self.0[hash as usize % BUCKETS], (hash >> 32) as u32 | 1)
    }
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
