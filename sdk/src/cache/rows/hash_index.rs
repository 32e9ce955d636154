//! Finds a row by its key with two misses of the processor's cache: one for a bucket, and one for the row.
//!
//! A tree misses at each of its lower levels, and so does a hash trie, which also takes three times
//! the memory. This is linear hashing: one bucket splits at a time, so no insert has to rehash the
//! table. A clone shares all buckets that have not changed.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use imbl::Vector;
use smallvec::SmallVec;

/// On average. One that has yet to split has up to twice as many.
const ROWS_PER_BUCKET: usize = 4;

pub trait Keyed {
    fn key(&self) -> &[u8];
}

type Bucket<R> = SmallVec<[(usize, Arc<R>); 2 * ROWS_PER_BUCKET]>;

pub struct HashIndex<R> {
    /// Never empty. It does not shrink.
    buckets: Vector<Arc<Bucket<R>>>,
    rows: usize,
    hasher: RandomState,
}

impl<R> Clone for HashIndex<R> {
    fn clone(&self) -> Self {
        Self { buckets: self.buckets.clone(), rows: self.rows, hasher: self.hasher.clone() }
    }
}

impl<R> Default for HashIndex<R> {
    fn default() -> Self {
        Self { buckets: Vector::unit(Arc::default()), rows: 0, hasher: RandomState::default() }
    }
}

impl<R: Keyed> HashIndex<R> {
    /// The key's hash, and the index of its bucket.
    fn place(&self, key: &[u8]) -> (usize, usize) {
        let hash = self.hasher.hash_one(key) as usize;
        let mask = self.buckets.len().next_power_of_two() - 1;
        (hash, if hash & mask < self.buckets.len() { hash & mask } else { hash & mask >> 1 })
    }

    pub fn get(&self, key: &[u8]) -> Option<&R> {
        let (hash, index) = self.place(key);
        let mut bucket = self.buckets[index].iter();
        bucket.find(|(other, row)| *other == hash && row.key() == key).map(|(_, row)| &**row)
    }

    /// It replaces any row with the same key.
    pub fn insert(&mut self, row: Arc<R>) {
        let (hash, bucket) = self.take_out(row.key());
        bucket.push((hash, row));
        self.rows += 1;
        if self.rows > ROWS_PER_BUCKET * self.buckets.len() {
            self.split();
        }
    }

    pub fn remove(&mut self, key: &[u8]) {
        self.take_out(key);
    }

    fn take_out(&mut self, key: &[u8]) -> (usize, &mut Bucket<R>) {
        let (hash, index) = self.place(key);
        let bucket = Arc::make_mut(&mut self.buckets[index]);
        if let Some(at) = bucket.iter().position(|(other, row)| *other == hash && row.key() == key)
        {
            bucket.swap_remove(at);
            self.rows -= 1;
        }
        (hash, bucket)
    }

    /// The new bucket's index is that of the one it splits from, with one more bit set.
    fn split(&mut self) {
        let bit = 1 << self.buckets.len().ilog2();
        let index = self.buckets.len() - bit;
        let bucket = Arc::make_mut(&mut self.buckets[index]);
        let (moved, kept) = bucket.drain(..).partition(|(hash, _)| hash & bit != 0);
        *bucket = kept;
        self.buckets.push_back(Arc::new(moved));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    impl Keyed for ([u8; 2], u32) {
        fn key(&self) -> &[u8] {
            &self.0
        }
    }

    #[test]
    fn it_and_each_earlier_clone_equal_a_map() {
        const KEYS: u16 = 1500;
        let mut index = HashIndex::default();
        let mut map = BTreeMap::new();
        let mut earlier = Vec::new();
        for step in 0..6000u32 {
            let random = xxhash_rust::xxh3::xxh3_64(&step.to_be_bytes());
            let key = (random as u16 % KEYS).to_be_bytes();
            if random >> 62 == 0 {
                index.remove(&key);
                map.remove(&key);
            } else {
                index.insert(Arc::new((key, step)));
                map.insert(key, step);
            }
            if step.is_power_of_two() || step % 599 == 0 {
                earlier.push((index.clone(), map.clone()));
            }
        }
        for (index, map) in earlier {
            assert_eq!(index.rows, map.len());
            for key in (0..KEYS).map(u16::to_be_bytes) {
                assert_eq!(index.get(&key).map(|row| &row.1), map.get(&key));
            }
        }
    }
}
