//! Which of a table's columns a change has, when DDL lies somewhere near it.
//!
//! The stream gives each column's name and type, in order, and not its number. The catalog gives the
//! columns before all of the DDL, and after. In between, a column may have had any name, so only order
//! and types prove anything. Names choose among the matches that those leave.

use watchd_proto::pb;

use crate::wire::pgoutput::RelationColumn;

/// A table's columns at one time, by slot.
#[derive(Clone, Debug, PartialEq)]
pub struct Columns {
    pub slots: Vec<pb::Slot>,
    /// For each slot that is shown.
    pub type_oids: Vec<u32>,
}

/// For each column of a change, its slot.
pub type Match = Vec<usize>;

impl Columns {
    fn get(&self, slot: usize) -> Option<(&str, u32)> {
        Some((&self.slots.get(slot)?.column.as_ref()?.name, self.type_oids[slot]))
    }

    /// The match, if `sent` are these very columns. `order` has the slots in the relation's order.
    pub fn exact(&self, order: &[usize], sent: &[RelationColumn]) -> Option<Match> {
        let shown = || order.iter().copied().filter(|slot| self.get(*slot).is_some());
        let sent = sent.iter().map(|column| Some((&*column.name, column.type_oid)));
        shown().map(|slot| self.get(slot)).eq(sent).then(|| shown().collect())
    }
}

/// The ways from one set of columns to a later one.
pub struct Transition<'a> {
    pub from: &'a Columns,
    pub to: &'a Columns,
    /// The slots in the relation's order.
    pub order: &'a [usize],
}

/// What a match costs for a name that neither side has, and for such a type.
const OTHER_NAME: u32 = 1;
const OTHER_TYPE: u32 = 1 << 16;

/// The best way to match the rest of the columns, and how many have the right types: none, one or more.
#[derive(Clone, Copy, Default)]
struct Ways {
    cost: Option<u32>,
    takes_slot: bool,
    count: u8,
}

impl Transition<'_> {
    /// The likeliest match, and whether no other is possible.
    pub fn best(&self, sent: &[RelationColumn]) -> Option<(Match, bool)> {
        let is_new = |slot: usize| slot >= self.from.slots.len();
        let slots = Vec::from_iter(
            self.order.iter().copied().filter(|it| is_new(*it) || self.from.get(*it).is_some()),
        );
        // By slot, and by how many of the columns have been matched before it.
        let mut ways = vec![vec![Ways::default(); sent.len() + 1]; slots.len() + 1];
        ways[slots.len()][sent.len()] = Ways { cost: Some(0), takes_slot: false, count: 1 };
        for (index, &slot) in slots.iter().enumerate().rev() {
            let sides = Vec::from_iter(self.from.get(slot).into_iter().chain(self.to.get(slot)));
            for matched in 0..=sent.len() {
                // A column that lasts is there from the time that it is added, and so before any later one.
                let may_lack =
                    self.to.get(slot).is_none() || (is_new(slot) && matched == sent.len());
                let mut best = if may_lack {
                    Ways { takes_slot: false, ..ways[index + 1][matched] }
                } else {
                    Ways::default()
                };
                if let Some(column) = sent.get(matched) {
                    let rest = ways[index + 1][matched + 1];
                    let has_type =
                        sides.is_empty() || sides.iter().any(|(_, oid)| *oid == column.type_oid);
                    let has_name = sides.iter().any(|(name, _)| *name == column.name);
                    let cost = rest.cost.map(|it| {
                        it + OTHER_TYPE * u32::from(!has_type) + OTHER_NAME * u32::from(!has_name)
                    });
                    best.count = (best.count + rest.count * u8::from(has_type)).min(2);
                    if cost.is_some_and(|cost| best.cost.is_none_or(|other| cost <= other)) {
                        best = Ways { cost, takes_slot: true, ..best };
                    }
                }
                ways[index][matched] = best;
            }
        }
        ways[0][0].cost?;
        let mut found = Match::new();
        for (index, slot) in slots.into_iter().enumerate() {
            if ways[index][found.len()].takes_slot {
                found.push(slot);
            }
        }
        Some((found, ways[0][0].count == 1))
    }

    /// The table's columns at the time of a change. One that neither side has stays hidden.
    pub fn columns_at(&self, sent: &[RelationColumn], found: &Match) -> Columns {
        let width = found.iter().map(|slot| slot + 1).fold(self.from.slots.len(), usize::max);
        let mut columns =
            Columns { slots: vec![pb::Slot::default(); width], type_oids: vec![0; width] };
        for (column, &slot) in sent.iter().zip(found) {
            let sides = || [self.from, self.to].into_iter().filter(|side| side.get(slot).is_some());
            let typed = sides().find(|side| side.type_oids[slot] == column.type_oid);
            let Some(side) = typed.or(sides().next()) else { continue };
            let as_text = || pb::Column { type_name: "text".into(), ..Default::default() };
            let described =
                typed.and_then(|it| it.slots[slot].column.clone()).unwrap_or_else(as_text);
            let column_now = Some(pb::Column { name: column.name.clone(), ..described });
            columns.slots[slot] = pb::Slot { column: column_now, ..side.slots[slot].clone() };
            columns.type_oids[slot] = column.type_oid;
        }
        columns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a name and the digit of a type, or a dash for a hidden slot.
    fn words(text: &str) -> impl Iterator<Item = Option<(String, u32)>> {
        text.split(' ').map(|word| {
            let (name, digit) = word.split_at(word.len() - 1);
            Some((name.to_owned(), digit.parse().ok()?))
        })
    }

    fn columns(text: &str) -> Columns {
        let slot = |word: Option<(String, u32)>| {
            let (name, oid) = word.map_or((None, 0), |(name, oid)| (Some(name), oid));
            let column = name.map(|name| pb::Column { name, ..Default::default() });
            (pb::Slot { column, ..Default::default() }, oid)
        };
        let (slots, type_oids) = words(text).map(slot).unzip();
        Columns { slots, type_oids }
    }

    #[test]
    fn order_and_types_prove_a_match_and_names_only_choose() {
        for (from, to, sent, expected) in [
            ("id1 a1", "id1 a1 b2", "id1 a1", Some((vec![0, 1], true))),
            ("id1 a1 b1", "id1 b1 a1", "id1 tmp1 b1", Some((vec![0, 1, 2], true))),
            ("id1 a1", "id1 - a2", "id1 a1 new2", Some((vec![0, 1, 2], true))),
            ("id1 a1", "id1 - a2", "id1 a2", Some((vec![0, 2], true))),
            ("id1 a1", "id1 - a1", "id1 a1", Some((vec![0, 1], false))),
            ("id1 a1", "id1 - b1", "id1 b1", Some((vec![0, 2], false))),
            ("id1 a1", "id1 a1 - c1", "id1 a1 tmp2", Some((vec![0, 1, 2], true))),
            ("id1 a1", "id1 a1", "id1 a2", Some((vec![0, 1], false))),
            ("id1 a1", "id1 a1 b1 c1", "id1 a1 c1", Some((vec![0, 1, 2], true))),
            ("id1 a1", "id1 a1", "id1", None),
            ("id1 - a1", "id1 - a1", "id1 x1 a1", None),
        ] {
            let column = |(name, type_oid)| RelationColumn { name, type_oid, identity: true };
            let relation = Vec::from_iter(words(sent).flatten().map(column));
            let to_columns = columns(to);
            let order = Vec::from_iter(0..to_columns.slots.len());
            let transition = Transition { from: &columns(from), to: &to_columns, order: &order };
            assert_eq!(transition.best(&relation), expected, "{from} to {to}: {sent}");
        }
    }
}
