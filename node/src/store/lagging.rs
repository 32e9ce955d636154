//! How far each table is, where a large transaction has left some behind.
//!
//! A table can stand inside such a transaction when the reader changes. It goes on from an ordinal, and
//! the replay may number the changes differently: if the publication changed while the transaction
//! was open, PostgreSQL can send another table's rows once and not again. So the last change is compared.

use std::collections::BTreeMap;

use rocksdb::WriteBatch;
use watchd_proto::pb::Reason;
use watchd_proto::{Batch, Frame, Lsn, Position, TableId};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::frontier::Claims;
use super::writer::Writer;

fn digest(event: Frame<'_>) -> u64 {
    xxh3_64_with_seed(event.cells(), xxh3_64(event.key()) ^ event.op() as u64)
}

impl Writer {
    /// Breaks the tables whose last change a new feed has passed, and has not had in its place.
    pub(super) fn compare_replay(
        &mut self,
        write: &mut WriteBatch,
        claims: Claims<'_>,
        events: &Batch,
    ) {
        let mut renumbered = Vec::new();
        for (&table, reach) in &mut self.meta.lagging {
            if reach.is_whole() || [0, self.feed].contains(&reach.feed) {
                continue;
            }
            let applied = Position::from(reach.applied);
            let next = events.frames().find(|it| it.table().0 == table && it.position() >= applied);
            if next.is_some() || claims.of(table) >= applied.lsn {
                reach.feed = self.feed;
                if next.is_none_or(|it| (it.position(), digest(it)) != (applied, reach.digest)) {
                    renumbered.push(TableId(table));
                }
            }
        }
        if renumbered.is_empty() {
            return;
        }
        let cause = Reason::SchemaChanged.because(
            "PostgreSQL has replayed a large transaction differently, as after a change to the publication while it was open",
        );
        self.replicas.retire_loads(write, |load| renumbered.contains(&load.span.table));
        for replica in self.fed_replicas().iter().filter(|it| renumbered.contains(&it.span.table)) {
            self.cut_off(write, replica, &cause);
        }
    }

    /// Nothing falls, since a node that subscribes again is sent what its slowest table needs.
    pub(super) fn advance(&mut self, claims: Claims<'_>, events: &Batch) {
        let mut main = self.meta.main_reach();
        let mut lasts = BTreeMap::new();
        for event in events.frames() {
            match self.meta.lagging.contains_key(&event.table().0) {
                true => _ = lasts.insert(event.table().0, event),
                false => main.advance(Lsn(0), event.position()),
            }
        }
        main.advance(claims.through, Position::default());
        self.meta.lagging.retain(|table, reach| {
            let last = lasts.get(table).copied();
            reach.advance(claims.of(*table), last.map(Frame::position).unwrap_or_default());
            if let Some(last) = last {
                reach.feed = self.feed;
                reach.digest = digest(last);
            }
            assert!(reach.through <= main.through, "a lagging table must not be ahead");
            (reach.through, reach.applied) != (main.through, main.applied)
        });
        self.meta.through = main.through;
        self.meta.applied = main.applied;
    }
}
