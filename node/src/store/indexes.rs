//! The indexes that one replica has, and their entries.
//!
//! An entry says that a row may have a value with some hash. Every row has its entry, written with it.
//! There may be more, since a lookup reads each row and tests it again. So a build needs no lock: from
//! its start the writer keeps the entries of the rows that change, and the build only adds others.

use std::sync::Arc;

use rocksdb::WriteBatch;
use watchd_proto::ColumnReader;

use super::db::{Db, DbSnapshot, Family, IndexMeta, ReplicaId};

#[derive(Clone)]
pub struct Index {
    pub column: ColumnReader,
    /// The number of its build, once that is done.
    pub build: Option<u64>,
}

/// They change only under the writer's lock.
#[derive(Clone, Default)]
pub struct Indexes {
    /// At most one for each slot.
    pub all: Arc<Vec<Index>>,
    /// There may be entries for keys that the replica has given up.
    pub has_strays: bool,
}

impl Indexes {
    pub fn recover(stored: Vec<IndexMeta>, has_strays: bool) -> Self {
        let index = |it: IndexMeta| Index { column: it.column, build: it.is_built.then_some(0) };
        Self { all: Arc::new(stored.into_iter().map(index).collect()), has_strays }
    }

    pub fn stored(&self) -> Vec<IndexMeta> {
        let meta =
            |it: &Index| IndexMeta { column: it.column.clone(), is_built: it.build.is_some() };
        self.all.iter().map(meta).collect()
    }

    /// Whether `snapshot`, which was taken before these were looked at, has all of an index on `column`.
    pub fn is_whole_in(&self, snapshot: &DbSnapshot, column: &ColumnReader) -> bool {
        let index = self.all.iter().find(|index| index.column == *column);
        index.and_then(|index| index.build).is_some_and(|build| snapshot.has_build(build))
    }

    /// For a row that changes from `old` to `new`.
    pub fn update(
        &self,
        edits: &mut IndexEdits,
        (replica, key): (ReplicaId, &[u8]),
        [old, new]: [Option<&[u8]>; 2],
        buffer: &mut Vec<u8>,
    ) {
        for Index { column, .. } in self.all.iter() {
            let [old, new] = [old, new].map(|row| Some(column.read(row?, buffer).hash()));
            let entry = |hash| replica.index_key(column.slot, hash, key);
            if old != new {
                edits.0.extend(old.map(|old| (entry(old), Edit::Delete)));
                edits.0.extend(new.map(|new| (entry(new), Edit::Put)));
            }
        }
    }
}

enum Edit {
    Put,
    Delete,
}

/// Changes to entries. Their hashes scatter them, and a memtable takes them faster in order.
#[derive(Default)]
pub struct IndexEdits(Vec<(Vec<u8>, Edit)>);

impl IndexEdits {
    pub fn drain_into(&mut self, db: &Db, write: &mut WriteBatch) {
        // Stable, so that the last edit of an entry stays last.
        self.0.sort_by(|(left, _), (right, _)| left.cmp(right));
        let family = db.family(Family::Index);
        for (entry, edit) in self.0.drain(..) {
            match edit {
                Edit::Put => write.put_cf(family, entry, []),
                Edit::Delete => write.delete_cf(family, entry),
            }
        }
    }
}
