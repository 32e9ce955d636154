//! Puts a relation's columns in its table's slots, and notes where those change.

use std::collections::HashMap;

use watchd_proto::{Lsn, Position, TableId, pb};
use watchd_source::{Disputes, Reshape};

use super::columns::{Columns, Match, Transition};
use super::tables::{Tables, Tracked, dispute};
use crate::wire::pgoutput::{Relation, RelationColumn};

/// For one table. Past this, the oldest is forgotten, and the table is repaired if it is in doubt.
const USES_MAX: usize = 256;

/// A change, before its commit's end is known.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub commit_lsn: Lsn,
    pub xid: u32,
    pub ordinal: u64,
}

/// Where a change lies against its table's DDL.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The layout has its columns: those of this shape.
    Settled(usize),
    /// DDL that has not been found, or not been placed, may precede it.
    Open,
    /// All the DDL that has been found precedes it.
    Latest,
}

/// How a relation's tuples become rows.
pub struct Route {
    /// For each slot, its place in a tuple. `None` as a whole if they do not fit the table, which is
    /// harmless if they are older than its seed.
    pub places: Option<Vec<Option<usize>>>,
    /// Its updates and deletes carry the table's key.
    pub is_keyed: bool,
}

/// How a description in the stream was read. DDL that is found later may show that to be a guess.
struct Use {
    at: Lsn,
    relation: u32,
    columns: Vec<RelationColumn>,
    found: Match,
}

#[derive(Default)]
struct TableState {
    /// Those of the last change, if they are not the layout's, and the doubt that they are from.
    columns: Option<(Columns, u64)>,
    uses: Vec<Use>,
}

#[derive(Default)]
pub struct Router {
    tables: HashMap<TableId, TableState>,
    /// Rises whenever a route may have become wrong.
    pub generation: u64,
    /// Those of the open transaction, with no LSN yet.
    pub reshapes: Vec<Reshape>,
}

pub fn stage_of(table: &Tracked, place: Place) -> Stage {
    if place.commit_lsn < table.settled_through {
        let is_reached = |it: &pb::Alteration| {
            let at = it.at.unwrap_or_default();
            place.commit_lsn.0 >= at.lsn || (place.xid == it.xid && place.ordinal >= at.ordinal)
        };
        Stage::Settled(table.layout.stored.alterations.partition_point(is_reached))
    } else if table.changed.is_some_and(|it| place.commit_lsn.0 >= it.before) {
        Stage::Latest
    } else {
        Stage::Open
    }
}

impl Router {
    /// Judges the uses so far by what is now known.
    pub fn use_tables(&mut self, tables: &Tables, disputes: &mut Disputes) {
        self.generation += 1;
        let mut known = std::mem::take(&mut self.tables);
        for table in tables.all() {
            let Some(mut state) = known.remove(&table.id) else { continue };
            state.columns.take_if(|(_, after)| table.changed.is_none_or(|it| it.after != *after));
            state.uses.retain(|it| it.at >= table.settled_through);
            state.uses.iter().for_each(|it| judge(table, it, disputes));
            self.tables.insert(table.id, state);
        }
    }

    fn columns<'a>(&'a self, table: &'a Tracked) -> &'a Columns {
        let last = self.tables.get(&table.id).and_then(|state| state.columns.as_ref());
        last.map_or(&table.verified, |(columns, _)| columns)
    }

    /// The columns of the catalog or of the last change that the relation has, if it has any such.
    fn exact<'a>(
        &'a self,
        table: &'a Tracked,
        relation: &Relation,
        stage: Stage,
    ) -> Option<(&'a Columns, Match)> {
        let order = table.order(relation.oid);
        let last = self.columns(table);
        let choices = if stage == Stage::Latest {
            [&table.current, &table.current]
        } else {
            [last, &table.current]
        };
        choices
            .into_iter()
            .find_map(|columns| Some((columns, columns.exact(order, &relation.columns)?)))
    }

    /// Whether the relation can be read with no newer catalog.
    pub fn fits(&self, table: &Tracked, relation: &Relation, stage: Stage) -> bool {
        match stage {
            Stage::Settled(shape) => by_name(table, shape, relation).is_some(),
            _ => self.exact(table, relation, stage).is_some(),
        }
    }

    /// For a change that is about to be read. `described_at` is the commit that last described its relation.
    pub fn route(
        &mut self,
        table: &Tracked,
        (relation, described_at): (&Relation, Lsn),
        place: Place,
        disputes: &mut Disputes,
    ) -> Route {
        let places = match stage_of(table, place) {
            Stage::Settled(shape) => by_name(table, shape, relation),
            stage => self.follow(table, (relation, described_at), (place, stage), disputes),
        };
        let known = &table.fingerprint;
        // A partitioned table's own replica identity is not the one that is logged.
        let is_logged = |slot: &usize| {
            let place = places.as_ref().and_then(|places| *places.get(*slot)?);
            place.is_some_and(|it| {
                relation.columns[it].identity || (known.partitioned && relation.oid == known.oid)
            })
        };
        Route { is_keyed: table.key.iter().all(is_logged), places }
    }

    fn follow(
        &mut self,
        table: &Tracked,
        (relation, described_at): (&Relation, Lsn),
        (place, stage): (Place, Stage),
        disputes: &mut Disputes,
    ) -> Option<Vec<Option<usize>>> {
        let last = self.columns(table);
        let (columns, found) = match self.exact(table, relation, stage) {
            Some((columns, found)) => (columns.clone(), found),
            // It is from before the table was first read, when it had only its first columns.
            None if table.changed.is_none() => {
                let places = by_name(table, table.layout.shapes().len() - 1, relation)?;
                return (places.iter().flatten().copied().eq(0..relation.columns.len()))
                    .then_some(places);
            }
            None => {
                let matched = |from| {
                    let transition =
                        Transition { from, to: &table.current, order: table.order(relation.oid) };
                    let (found, _) = transition.best(&relation.columns)?;
                    Some((transition.columns_at(&relation.columns, &found), found))
                };
                // A column that comes and goes is hidden in the last change's columns, though it may still be there.
                matched(last).or_else(|| matched(&table.verified))?
            }
        };
        let has_key_type = |slot: &usize| {
            [&table.verified, &table.current]
                .iter()
                .any(|it| it.type_oids[*slot] == columns.type_oids[*slot])
        };
        if !table.key.iter().all(has_key_type) {
            return None;
        }
        let shown =
            found.iter().enumerate().filter(|(_, slot)| columns.slots[**slot].column.is_some());
        let places = places_of(shown.map(|(place, slot)| (*slot, place)));
        let is_new = columns != *last;
        let state = self.tables.entry(table.id).or_default();
        if let Some(changed) = table.changed.filter(|_| is_new) {
            let at = Position { lsn: Lsn(0), ordinal: place.ordinal };
            self.reshapes.push(Reshape {
                table: table.id,
                at,
                xid: place.xid,
                slots: columns.slots.clone(),
            });
            state.columns = Some((columns, changed.after));
            self.generation += 1;
        }
        // With no new description, no DDL has come since the last.
        if described_at >= table.settled_through {
            let new = Use {
                at: described_at,
                relation: table.ordered_as(relation.oid),
                columns: relation.columns.clone(),
                found,
            };
            judge(table, &new, disputes);
            let is_same = |it: &Use| {
                (it.relation, &it.columns, &it.found) == (new.relation, &new.columns, &new.found)
            };
            // The later of two is judged whenever the earlier would be, or else that has been.
            state.uses.retain(|it| !is_same(it));
            state.uses.push(new);
            if state.uses.len() > USES_MAX {
                state.uses.remove(0);
                table.changed.inspect(|_| dispute(disputes, table.id, guess()));
            }
        }
        Some(places)
    }
}

fn guess() -> pb::Break {
    let why = "rows were written between schema changes, and their columns cannot be told apart";
    pb::Break { is_guess: true, ..pb::Break::of_ddl(why, pb::Missed::Unspecified) }
}

fn judge(table: &Tracked, used: &Use, disputes: &mut Disputes) {
    if table.changed.is_some_and(|it| used.at.0 < it.before) {
        let transition = Transition {
            from: &table.verified,
            to: &table.current,
            order: table.order(used.relation),
        };
        if transition.best(&used.columns) != Some((used.found.clone(), true)) {
            dispute(disputes, table.id, guess());
        }
    }
}

/// From pairs of a slot and its place in a tuple.
fn places_of(pairs: impl Iterator<Item = (usize, usize)>) -> Vec<Option<usize>> {
    let mut places = Vec::new();
    for (slot, place) in pairs {
        places.resize(places.len().max(slot + 1), None);
        places[slot] = Some(place);
    }
    places
}

/// A layout has the names that each change had. Format 1 kept no time for a column that was added
/// as NULL, so the last ones may be missing.
fn by_name(table: &Tracked, shape: usize, relation: &Relation) -> Option<Vec<Option<usize>>> {
    let shape = &table.layout.shapes()[shape];
    let place = |column: &pb::Column| relation.columns.iter().position(|it| it.name == column.name);
    let found = Vec::from_iter(shape.schema.columns.iter().map(place));
    let present = found.iter().take_while(|place| place.is_some()).count();
    let may_lack = found[present..]
        .iter()
        .zip(&shape.columns[present..])
        .all(|(place, (_, fill))| place.is_none() && fill.is_none());
    may_lack.then(|| {
        places_of(
            shape.columns.iter().zip(found).filter_map(|((slot, _), place)| Some((*slot, place?))),
        )
    })
}
