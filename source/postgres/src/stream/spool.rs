//! A transaction that PostgreSQL streams before it commits, kept as the messages that came.
//!
//! Nothing is decoded before the commit, since how a change is read depends on where that lies. Only
//! the few messages that decide it are kept apart, as landmarks, so the commit takes no time.

use std::collections::{BTreeSet, HashSet};
use std::io;

use watchd_proto::{Malformed, Op};
use watchd_source::{Spill, Spilled};

use super::decode::BARRIER_PREFIX;
use crate::wire::pgoutput::{self, Message, Relation};

/// A node stores this much in a few milliseconds, and other tables' changes can go between two.
const PAGE_BYTES: usize = 256 << 10;
/// Before each message: its length, and its number in the stream.
const PREFIX_BYTES: usize = 4 + 8;

pub enum Landmark {
    Relation(Relation, u64),
    /// The first change of a relation, or the first after a description.
    Change {
        ordinal: u64,
        relation: u32,
    },
    Truncate {
        ordinal: u64,
        relations: Vec<u32>,
    },
    Barrier(Vec<u8>),
}

/// Messages on disk, with the ordinals of their changes.
pub struct Page {
    pub messages: Spilled,
    pub ordinals: std::ops::Range<u64>,
}

#[derive(Default)]
pub struct Spool {
    pub pages: Vec<Page>,
    /// The messages after the last page.
    pub tail: Vec<u8>,
    pub landmarks: Vec<Landmark>,
    /// Of the next change.
    pub ordinal: u64,
    /// The transaction and the subtransactions that have messages here.
    pub writers: BTreeSet<u32>,
    /// The subtransactions whose abort the server has sent.
    pub aborted: HashSet<u32>,
    /// The relations that have had a landmark since their descriptions.
    resolved: HashSet<u32>,
    follows_description: bool,
    follows_delete: bool,
}

/// Each message of a page, with its number.
pub fn messages(mut page: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let (length, rest) = page.split_first_chunk()?;
        let (number, rest) = rest.split_first_chunk()?;
        let (message, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        page = rest;
        Some((u64::from_le_bytes(*number), message))
    })
}

pub fn unreadable(error: Malformed) -> io::Error {
    io::Error::other(error)
}

impl Spool {
    /// Where the ordinals of the tail begin.
    pub fn tail_ordinal(&self) -> u64 {
        self.pages.last().map_or(0, |page| page.ordinals.end)
    }

    /// Takes the `number`th message of the stream, which is from within a block.
    pub fn push(&mut self, data: &[u8], number: u64, spill: &Spill) -> io::Result<()> {
        let (xid, message) = pgoutput::parse_streamed(data).map_err(unreadable)?;
        let mut ordinals = 0;
        // A delete and the insert after it may be one row's move, which a page must show whole.
        let mut may_end_page = false;
        let ordinal = self.ordinal;
        match message {
            Message::Relation(relation) => {
                self.resolved.remove(&relation.oid);
                self.follows_description = true;
                self.landmarks.push(Landmark::Relation(relation, number));
            }
            Message::Change(change) => {
                let relation = change.relation;
                if self.resolved.insert(relation) | std::mem::take(&mut self.follows_description) {
                    self.landmarks.push(Landmark::Change { ordinal, relation });
                }
                ordinals = change.ordinals();
                let is_delete = change.op == Op::Delete;
                if std::mem::replace(&mut self.follows_delete, is_delete) && is_delete {
                    self.end_full_page(spill)?;
                }
                may_end_page = !is_delete;
            }
            Message::Truncate { relations } => {
                ordinals = relations.len() as u64;
                self.landmarks.push(Landmark::Truncate { ordinal, relations });
                may_end_page = true;
            }
            Message::Logical { transactional: true, prefix, content }
                if prefix == BARRIER_PREFIX.as_bytes() =>
            {
                self.landmarks.push(Landmark::Barrier(content.to_vec()));
            }
            _ => return Ok(()),
        }
        if self.writers.last() != Some(&xid) {
            self.writers.insert(xid);
        }
        self.tail.reserve(PREFIX_BYTES + data.len());
        self.tail.extend((data.len() as u32).to_le_bytes());
        self.tail.extend(number.to_le_bytes());
        self.tail.extend_from_slice(data);
        self.ordinal += ordinals;
        if may_end_page {
            self.end_full_page(spill)?;
        }
        Ok(())
    }

    fn end_full_page(&mut self, spill: &Spill) -> io::Result<()> {
        if self.tail.len() >= PAGE_BYTES {
            let ordinals = self.tail_ordinal()..self.ordinal;
            self.pages.push(Page { messages: spill.write(&self.tail)?, ordinals });
            self.tail.clear();
            self.tail.shrink_to(2 * PAGE_BYTES);
        }
        Ok(())
    }

    /// The same without the changes of the subtransactions that were rolled back.
    ///
    /// The server describes its relations again only after an abort that it has sent. So the
    /// descriptions of the `unreported` ones stay.
    pub fn without_aborted(mut self, unreported: &HashSet<u32>, spill: &Spill) -> io::Result<Self> {
        if !self.writers.iter().any(|it| self.aborted.contains(it) || unreported.contains(it)) {
            return Ok(self);
        }
        let mut kept = Self::default();
        let pages = self.pages.drain(..).map(|page| page.messages.read());
        for page in pages.chain([Ok(self.tail)]) {
            for (number, data) in messages(&page?) {
                let (xid, message) = pgoutput::parse_streamed(data).map_err(unreadable)?;
                let is_description = matches!(message, Message::Relation(_));
                if !self.aborted.contains(&xid) && (is_description || !unreported.contains(&xid)) {
                    kept.push(data, number, spill)?;
                }
            }
        }
        Ok(kept)
    }
}
