//! Checksums of rows that do not depend on their order.

use watchd_proto::{Cell, Cells};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// For each range. A bucket that differs is small enough to list.
pub const BUCKETS: usize = 1024;

pub fn bucket_of(key: &[u8]) -> u32 {
    (xxh3_64(key) % BUCKETS as u64) as u32
}

/// NULLs at the end do not count: a row from before a column was added lacks them.
pub fn hash_row(key: &[u8], cells: &[u8]) -> u64 {
    let mut rest = Cells(cells);
    let mut significant = 0;
    while let Some(cell) = rest.next() {
        if cell != Ok(Cell::Null) {
            significant = cells.len() - rest.0.len();
        }
    }
    xxh3_64_with_seed(&cells[..significant], xxh3_64(key))
}

#[derive(Clone)]
pub struct Sums(pub Vec<u64>);

impl Default for Sums {
    fn default() -> Self {
        Self(vec![0; BUCKETS])
    }
}

impl Sums {
    pub fn add(&mut self, key: &[u8], hash: u64) {
        let sum = &mut self.0[bucket_of(key) as usize];
        *sum = sum.wrapping_add(hash);
    }
}
