//! The net effect of the changes that Redis does not have yet, by key.
//!
//! In Redis a key has at most one row. Between two commits several may want it, as when rows swap
//! their emails, so a key waits here until only one does.

use std::collections::HashMap;

use smallvec::SmallVec;
use watchd_sdk::{Record, Version};

/// A row that has the key now.
pub struct Holder {
    pub record: Record,
    /// Of its event.
    pub version: Option<Version>,
}

#[derive(Default)]
pub struct Slot {
    /// The table of the row that has the key in Redis, once that row has given it up.
    pub released_by: Option<usize>,
    pub holders: SmallVec<[Holder; 1]>,
}

#[derive(Default)]
pub struct Pending {
    pub slots: HashMap<Vec<u8>, Slot, foldhash::fast::RandomState>,
    /// Of the rows that were put since it was last reset.
    pub bytes: usize,
}

impl Pending {
    pub fn put(&mut self, key: Vec<u8>, holder: Holder) {
        self.bytes += holder.record.row.cells().len();
        self.slots.entry(key).or_default().holders.push(holder);
    }

    /// The row with this record's primary key no longer has `key`.
    pub fn release(&mut self, key: Vec<u8>, record: &Record) {
        let slot = self.slots.entry(key).or_default();
        let table = record.table.index();
        let is_it = |it: &Holder| {
            it.record.table.index() == table && it.record.encoded_key() == record.encoded_key()
        };
        match slot.holders.iter().position(is_it) {
            Some(at) => _ = slot.holders.swap_remove(at),
            None => slot.released_by = Some(table),
        }
    }

    /// Redis has the key for a row that the table no longer has.
    pub fn release_left_over(&mut self, key: Vec<u8>, table: usize) {
        self.slots.entry(key).or_default().released_by = Some(table);
    }

    /// None of the table's rows is left.
    pub fn clear(&mut self, table: usize) {
        for slot in self.slots.values_mut() {
            slot.holders.retain(|holder| holder.record.table.index() != table);
        }
    }
}
