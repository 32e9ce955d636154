//! Mending a broken replica's consumers by the difference between its rows and a new load's.
//!
//! A stale replica has gone on applying and logging changes, so a consumer that follows its log holds
//! exactly its rows. Both replicas are taken to one version, T, and compared. The new one then gets
//! the old log through T, the differences at T, and its own changes from there on.
//!
//! A log cannot span two histories. So for a stranded replica, the old log and the differences go to
//! a former replica, which names the version of the new history that they lead to.

use std::cmp::Ordering;
use std::sync::Arc;

use rocksdb::WriteBatch;
use watchd_proto::faults::wall_clock;
use watchd_proto::{
    BATCH_BYTES_TARGET, BatchBuilder, Cell, Frame, Header, Layout, Lsn, Op, Position, Shape, Span,
    Version, micros_of, pb, planted,
};

use super::breaks::repair_of;
use super::changes::Changes;
use super::db::{Family, StoreError};
use super::handle::Store;
use super::loading::Origin;
use super::pinned::{PREFIX_BYTES, Pinned};
use super::replica::{Continuity, Load, Past, Piece, Replica};

/// In one log. Past this, the log begins after the oldest.
const REPAIRS_MAX: usize = 32;

/// What the events after a break have taken from rows that may have been wrong.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reliance {
    None,
    OldRows,
    Values,
}

impl Reliance {
    fn of(event: Frame<'_>) -> Self {
        match event.op() {
            _ if event.header().filled => Self::Values,
            Op::Update | Op::Delete => Self::OldRows,
            Op::Insert if event.old().is_some() => Self::OldRows,
            _ => Self::None,
        }
    }
}

/// How rows are compared.
struct Comparison<'a> {
    shape: &'a Shape,
    /// The columns in which equal text does not mean that a consumer has the right value.
    suspect: Vec<bool>,
}

impl<'a> Comparison<'a> {
    /// `shapes` are those from the break to the repair.
    fn new(shapes: &'a [Shape], broken: &pb::Break) -> Self {
        let shape = &shapes[shapes.len() - 1];
        let is_suspect = |((slot, _), column): (&(usize, _), &pb::Column)| {
            let was_read_otherwise = |earlier: &Shape| {
                earlier
                    .index_of(*slot)
                    .is_some_and(|it| !earlier.schema.columns[it].is_read_as(column))
            };
            // Before a gap, a reader may have put another column in a slot that was not yet its own.
            let is_new = broken.missed() == pb::Missed::Any && shapes[0].index_of(*slot).is_none();
            is_new || shapes.iter().any(was_read_otherwise)
        };
        let mut suspect =
            Vec::from_iter(shape.columns.iter().zip(&shape.schema.columns).map(is_suspect));
        if !suspect.contains(&true) {
            suspect.clear();
        }
        Self { shape, suspect }
    }

    fn differ(&self, old: &[u8], new: &[u8]) -> bool {
        if old == new && self.suspect.is_empty() {
            return false;
        }
        let mut pairs = self.shape.cells(old).zip(self.shape.cells(new)).enumerate();
        pairs.any(|(column, (old, new))| {
            old != new || (new != Cell::Null && self.suspect.get(column) == Some(&true))
        })
    }
}

impl Store {
    /// The broken piece that `load` is to replace.
    pub fn base_of(&self, load: &Load) -> Option<Piece> {
        let Span { table, keys } = &load.replica.span;
        let base = self.replicas().broken(*table).into_iter().find(|it| it.keys.covers(keys))?;
        Some(Piece { keys: keys.clone(), ..base })
    }

    /// Returns the origin with which to activate `load`, or `None` if it has to be loaded again.
    /// `pinned` has `base`, at a version at or above `origin` that the table may show.
    pub fn repair(
        &self,
        load: &Load,
        base: &Piece,
        pinned: &Pinned<'_>,
        origin: Origin,
    ) -> Result<Option<Origin>, StoreError> {
        let continuity = base.replica.continuity();
        let layout = self.frontier().layouts.get(&load.replica.span.table).cloned();
        let (Some(broken), Some(layout)) = (&continuity.broken, layout) else { return Ok(None) };
        if let Some(past) = &continuity.past {
            let former =
                self.lead_out_of_history(load, (base, broken, past), pinned, &layout, origin.lsn)?;
            return Ok(Some(Origin { former, ..origin }));
        }
        let end = Position::end_of(pinned.lsn);
        if !self.advance_rows(&load.replica, Position::end_of(origin.lsn), end)? {
            return Ok(None);
        }
        let comparison =
            Comparison::new(layout.between(Position::end_of(Lsn(broken.after)), end), broken);
        let differences = self.log_differences(
            (base, pinned),
            &load.replica,
            &comparison,
            (&load.replica, pinned.lsn),
        )?;
        let reliance = self.copy_log(base, pinned, &load.replica, broken)?;

        let (mut log_floor, mut cause) = pinned.log_floor(std::slice::from_ref(base))?;
        let mut repairs = repairs_of(&continuity, base, log_floor);
        let mut unobserved = continuity.unobserved.clone();
        let is_quiet =
            differences == 0 && !broken.is_certain && broken.missed() == pb::Missed::Unspecified;
        if is_quiet {
            unobserved.add(Lsn(broken.after), pinned.lsn);
            unobserved.shorten();
        }
        if !is_quiet || reliance > Reliance::None {
            let mut repair = pb::RepairWindow {
                is_quiet,
                ..repair_of(broken, load.replica.span.clone(), pinned.lsn)
            };
            // A value that was taken from a wrong row is no event's.
            if reliance == Reliance::Values {
                repair.set_missed(repair.missed().max(pb::Missed::Updates));
            }
            repairs.push(repair);
        }
        while repairs.len() > REPAIRS_MAX {
            let oldest = repairs.remove(0);
            log_floor = log_floor.max(Position::end_of(Lsn(oldest.before)));
            cause = oldest.cause.unwrap_or_default();
        }
        tracing::info!(
            differences,
            "repaired a range: {}",
            broken.cause.clone().unwrap_or_default()
        );
        let horizon_micros = Some(base.replica.horizon().time_micros);
        Ok(Some(Origin {
            lsn: pinned.lsn,
            log_floor,
            horizon_micros,
            cause,
            repairs,
            unobserved,
            former: None,
        }))
    }

    /// `None` if the table has been altered in the new history already, since the consumers of its
    /// ranges would then arrive there with different columns.
    fn lead_out_of_history(
        &self,
        load: &Load,
        (base, broken, past): (&Piece, &pb::Break, &Past),
        pinned: &Pinned<'_>,
        layout: &Layout,
        arrival: Lsn,
    ) -> Result<Option<Arc<Replica>>, StoreError> {
        let frontier = self.frontier();
        if layout.stored.history != frontier.history.0 || !layout.stored.alterations.is_empty() {
            return Ok(None);
        }
        let mut ending = past.layout.stored.clone();
        ending.alter(Position::of_alter(Lsn::END), 0, &layout.stored.slots);
        let ending = Arc::new(Layout::new(ending));
        let span = load.replica.span.clone();
        let former = self
            .write(|writer| Ok(writer.replicas.create(span.clone(), load.replica.revision, 0)))?;
        let shapes =
            ending.between(Position::end_of(Lsn(broken.after)), Position::end_of(Lsn::END));
        let differences = self.log_differences(
            (base, pinned),
            &load.replica,
            &Comparison::new(shapes, broken),
            (&former, Lsn::END),
        )?;
        self.copy_log(base, pinned, &former, broken)?;
        tracing::info!(
            differences,
            "repaired a range: {}",
            broken.cause.clone().unwrap_or_default()
        );

        let (floor, cause) = pinned.log_floor(std::slice::from_ref(base))?;
        let continuity = base.replica.continuity();
        let mut repairs = repairs_of(&continuity, base, floor);
        repairs.push(pb::RepairWindow {
            next: Some(Version { history: frontier.history, lsn: arrival }.into()),
            layout_revision: past.layout.stored.revision,
            ..repair_of(broken, span, Lsn::END)
        });
        let past = Some(Past {
            layout: ending,
            emptied_micros: Some(micros_of(wall_clock())),
            ..past.clone()
        });
        {
            let mut log = former.log.lock();
            log.floor = floor;
            log.cause = cause;
            log.continuity = Arc::new(Continuity {
                broken: None,
                past,
                repairs,
                unobserved: continuity.unobserved.clone(),
                ..Continuity::default()
            });
        }
        Ok(Some(former))
    }

    /// Applies the stash above `after` through `end`, and logs none of it. False if it cannot.
    fn advance_rows(
        &self,
        replica: &Arc<Replica>,
        mut after: Position,
        end: Position,
    ) -> Result<bool, StoreError> {
        while after < end {
            let mut joined = BatchBuilder::default();
            let stashed = self.db.batches_after(
                (Family::Stash, replica.id),
                after,
                BATCH_BYTES_TARGET,
                None,
            )?;
            stashed.iter().for_each(|batch| joined.append(batch));
            let mut events = joined.finish();
            events.split_through(after);
            after = events.last().map_or(end, |last| last.position());
            let events = events.split_through(end);
            let mut changes = Changes::new(&self.db, &events);
            events.frames().try_for_each(|event| changes.apply(replica, event))?;
            if !changes.failed.is_empty() {
                return Ok(false);
            }
            changes.commit_rows()?;
        }
        Ok(true)
    }

    /// Puts what makes `base` equal to `new` in the log of `into`, at `at`, and counts it.
    fn log_differences(
        &self,
        (base, pinned): (&Piece, &Pinned<'_>),
        new: &Replica,
        comparison: &Comparison<'_>,
        (into, at): (&Replica, Lsn),
    ) -> Result<u64, StoreError> {
        let scan = |replica: &Replica, snapshot| {
            let (start, end) = replica.id.bounds(&base.keys);
            self.db.scan(Family::Rows, &start, end, snapshot)
        };
        let mut old_rows = scan(&base.replica, Some(pinned.snapshot()));
        let mut new_rows = scan(new, None);
        let mut header = Header {
            table: new.span.table,
            position: Position::of_differences(at),
            time_micros: micros_of(wall_clock()),
            ..Header::default()
        };
        let mut frames = BatchBuilder::default();
        let flush = |frames: &mut BatchBuilder| {
            let mut write = WriteBatch::default();
            self.db.put_batch(&mut write, (Family::Log, into.id), &frames.finish());
            self.db.0.write(write)
        };
        let mut count = 0;
        let mut buffer = Vec::new();
        loop {
            let [old, new] = [old_rows.item(), new_rows.item()]
                .map(|row| row.map(|(key, cells)| (&key[PREFIX_BYTES..], cells)));
            let order = match (old, new) {
                (Some((old, _)), Some((new, _))) => old.cmp(new),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                (None, None) => break,
            };
            let size = frames.size();
            // The old rows say which filters held each key.
            let mut push = |op, key, cells: &[u8], old| {
                let header = Header { op, ..header };
                frames.push_with_changed((header, key), cells, Some(old), &mut buffer);
            };
            match (order, old, new) {
                (Ordering::Less, Some((key, old)), _) => {
                    push(Op::Remove, key, &comparison.shape.key_cells(old), old)
                }
                (Ordering::Equal, Some((key, old)), Some((_, new))) => {
                    if comparison.differ(old, new) {
                        push(Op::Row, key, new, old);
                    }
                }
                (.., Some((key, new))) => push(Op::Row, key, new, &[]),
                _ => unreachable!("the lesser key has a row"),
            }
            if frames.size() > size {
                count += 1;
                header.position.ordinal += 1;
                if planted!(MissedDifference) && count == 1 {
                    frames = BatchBuilder::default();
                }
            }
            if frames.is_full() {
                flush(&mut frames)?;
            }
            if order.is_le() {
                old_rows.next();
            }
            if order.is_ge() {
                new_rows.next();
            }
        }
        self.checked(&base.replica, old_rows.status().map_err(Into::into))?;
        new_rows.status()?;
        flush(&mut frames)?;
        Ok(count)
    }

    /// Completes the log of `into`.
    fn copy_log(
        &self,
        base: &Piece,
        pinned: &Pinned<'_>,
        into: &Replica,
        broken: &pb::Break,
    ) -> Result<Reliance, StoreError> {
        let (mut after, _) = pinned.log_floor(std::slice::from_ref(base))?;
        let mut reliance = Reliance::None;
        loop {
            let events = pinned.log(&base.replica, after)?;
            let Some(last) = events.last() else { break };
            after = last.position();
            let events = base.select(events);
            let later = events.frames().filter(|it| it.position().lsn.0 > broken.after);
            reliance = later.map(Reliance::of).fold(reliance, Reliance::max);
            let mut write = WriteBatch::default();
            self.db.put_batch(&mut write, (Family::Log, into.id), &events);
            self.db.0.write(write)?;
        }
        into.index_log()?;
        Ok(reliance)
    }
}

/// Those that the log of `piece` has for its keys, above `floor`.
pub fn repairs_of(
    continuity: &Continuity,
    piece: &Piece,
    floor: Position,
) -> Vec<pb::RepairWindow> {
    let narrowed = |repair: &pb::RepairWindow| {
        let span = Span::from(repair.span.clone()?);
        let is_empty_here = piece.keys.is_empty() && span.keys.contains(&piece.keys.start.0);
        let keys = span.keys.intersect(&piece.keys).or(is_empty_here.then(|| piece.keys.clone()))?;
        Some(pb::RepairWindow { span: Some(Span { keys, ..span }.into()), ..repair.clone() })
    };
    let later = continuity.repairs.iter().filter(|it| Position::end_of(Lsn(it.before)) > floor);
    later.filter_map(narrowed).collect()
}
