//! Changes that are shown to watches while the reader is still checking the catalog for them.
//!
//! Only progress needs that check, which takes about as long as all the rest of a change's way. A
//! preview is never stored, so the store always stands at a version that may be shown. The same
//! events follow in the feed, at the same positions.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::{Lsn, Position};

use super::frontier::Preview;
use super::handle::Store;

/// Telling more takes longer than the check does, and each must then be sent its progress apart.
const WATCHERS_MAX: usize = 16;

impl Store {
    pub fn show_preview(&self, preview: Preview) {
        let events = preview.events.clone();
        // Only the store can complete those.
        if events.frames().any(|event| event.needs_old_row() || event.is_table_wide()) {
            return;
        }
        *self.preview.lock() = Some(Arc::new(preview));
        let replicas = self.replicas();
        let concerned = events.frames().flat_map(|event| replicas.ready.concerned(event));
        for replica in
            BTreeMap::from_iter(concerned.map(|(_, part)| (part.replica.id, &part.replica)))
                .values()
        {
            let watches = &mut replica.log.lock().watches;
            let events = events.filter(|event| event.table() == replica.span.table);
            watches.note_keys(&events, Position::default());
            if watches.due_count() <= WATCHERS_MAX {
                watches.wake();
            }
        }
    }

    /// The one that follows `frontier` at once, in the source's `run`.
    pub fn preview_after(&self, frontier: Lsn, run: u64) -> Option<Arc<Preview>> {
        let preview = self.preview.lock();
        preview.as_ref().filter(|it| it.after == frontier && it.sighting.run == run).cloned()
    }
}
