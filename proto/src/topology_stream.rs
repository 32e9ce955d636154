//! The topology as a stream sends it: whole at first, and then as changes, in messages that fit gRPC's limit.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::Message;

use crate::{Malformed, TableName, Topology, pb};

const MESSAGE_BYTES_TARGET: usize = 1 << 20;

impl Topology {
    /// With only the named tables and refusals.
    fn restricted(&self, names: &BTreeSet<&TableName>, has_ended: bool) -> Self {
        let table = |name: &&TableName| Some(((*name).clone(), self.tables.get(name)?.clone()));
        let refusal = |name: &&TableName| Some(((*name).clone(), self.refused.get(name)?.clone()));
        Self {
            coordinators: self.coordinators.clone(),
            nodes: self.nodes.clone(),
            reader: self.reader.clone(),
            source: self.source.clone(),
            tables: names.iter().filter_map(table).collect(),
            refused: names.iter().filter_map(refusal).collect(),
            ended: if has_ended { self.ended.clone() } else { Vec::new() },
            indexes: self.indexes.clone(),
            ..*self
        }
    }

    /// The messages that bring a client here. It has been sent `earlier`, and may see what `visible` leaves.
    pub fn messages(
        &self,
        earlier: Option<&Self>,
        request: pb::WatchTopologyRequest,
        visible: impl Fn(&Self) -> pb::Topology,
    ) -> Vec<pb::WatchTopologyResponse> {
        let Some(earlier) = earlier.filter(|_| request.takes_changes) else {
            return cut(visible(self), None, request.takes_changes);
        };
        let names = [self, earlier].map(|it| it.tables.keys().chain(it.refused.keys()));
        let differs = |name: &&TableName| {
            self.tables.get(name) != earlier.tables.get(name)
                || self.refused.get(name) != earlier.refused.get(name)
        };
        let names = BTreeSet::from_iter(names.into_iter().flatten().filter(differs));
        let keeps_ended = self.ended == earlier.ended;
        let before = visible(&earlier.restricted(&names, false));
        let mut now = visible(&self.restricted(&names, !keeps_ended));

        let mut change = pb::TopologyChange { keeps_ended, ..Default::default() };
        change.replaced.extend(before.refused.into_iter().map(|refusal| refusal.name));
        for old in before.tables {
            if let Some(new) = now.tables.iter_mut().find(|new| new.id == old.id) {
                let first = new.ranges.iter().zip(&old.ranges).take_while(|(a, b)| a == b).count();
                let rest = new.ranges[first..].iter().rev().zip(old.ranges[first..].iter().rev());
                let last = rest.take_while(|(a, b)| a == b).count();
                new.ranges = new.ranges[first..new.ranges.len() - last].to_vec();
                change
                    .kept
                    .insert(new.id, pb::KeptRanges { first: first as u32, last: last as u32 });
            }
            change.replaced.push(old.name);
        }
        cut(now, Some(change), true)
    }

    fn changed(
        &self,
        change: pb::TopologyChange,
        mut news: pb::Topology,
    ) -> Result<Self, Malformed> {
        let malformed = || Malformed("change to the topology");
        let parse = |name: &String| name.parse::<TableName>().map_err(|_| malformed());
        let replaced = change.replaced.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        let replaced = BTreeSet::from_iter(&replaced);
        for old in pb::Topology::from(&self.restricted(&replaced, false)).tables {
            let Some(kept) = change.kept.get(&old.id) else { continue };
            let new = news.tables.iter_mut().find(|new| new.id == old.id).ok_or_else(malformed)?;
            let (first, rest) =
                old.ranges.split_at_checked(kept.first as usize).ok_or_else(malformed)?;
            let last = &rest[rest.len().checked_sub(kept.last as usize).ok_or_else(malformed)?..];
            new.ranges = [first, &new.ranges, last].concat();
        }
        let mut whole = Self::try_from(news)?;
        let tables = self.tables.iter().filter(|(name, _)| !replaced.contains(name));
        whole.tables.extend(tables.map(|(name, table)| (name.clone(), table.clone())));
        let refused = self.refused.iter().filter(|(name, _)| !replaced.contains(name));
        whole.refused.extend(refused.map(|(name, why)| (name.clone(), why.clone())));
        if change.keeps_ended {
            whole.ended = self.ended.clone();
        }
        Ok(whole)
    }
}

/// With `divides_tables`, a table's ranges and the ended tables may come in several messages too.
fn cut(
    mut topology: pb::Topology,
    change: Option<pb::TopologyChange>,
    divides_tables: bool,
) -> Vec<pb::WatchTopologyResponse> {
    let tables = std::mem::take(&mut topology.tables);
    let ended = if divides_tables { std::mem::take(&mut topology.ended) } else { Vec::new() };
    let mut bytes = topology.encoded_len();
    let mut pieces = vec![topology];
    for (has_ended, tables) in [(false, tables), (true, ended)] {
        for part in tables.into_iter().flat_map(|table| divide(table, divides_tables)) {
            if bytes + part.encoded_len() > MESSAGE_BYTES_TARGET {
                pieces.push(pb::Topology::default());
                bytes = 0;
            }
            bytes += part.encoded_len();
            let piece = pieces.last_mut().expect("it begins with one");
            if has_ended { &mut piece.ended } else { &mut piece.tables }.push(part);
        }
    }
    let message =
        |piece| pb::WatchTopologyResponse { topology: Some(piece), more: true, change: None };
    let mut messages = Vec::from_iter(pieces.into_iter().map(message));
    messages[0].change = change;
    messages.last_mut().expect("it begins with one").more = false;
    messages
}

/// Each part after the first has only the id and more ranges, and is too large to share a message with the one before.
fn divide(mut table: pb::Table, may_divide: bool) -> Vec<pb::Table> {
    let id = table.id;
    let ranges = std::mem::take(&mut table.ranges);
    let mut bytes = 0;
    let mut parts = vec![table];
    for range in ranges {
        if may_divide && bytes > MESSAGE_BYTES_TARGET {
            parts.push(pb::Table { id, ..Default::default() });
            bytes = 0;
        }
        bytes += range.encoded_len();
        parts.last_mut().expect("it begins with one").ranges.push(range);
    }
    parts
}

/// The receiving end of one stream.
#[derive(Default)]
pub struct TopologyReceiver {
    first: Option<pb::WatchTopologyResponse>,
    last: Option<Arc<Topology>>,
}

impl TopologyReceiver {
    /// Returns the topology that `message` completes.
    pub fn push(
        &mut self,
        mut message: pb::WatchTopologyResponse,
    ) -> Result<Option<Arc<Topology>>, Malformed> {
        let has_more = message.more;
        if let Some(mut first) = self.first.take() {
            let whole = first.topology.get_or_insert_default();
            let piece = message.topology.unwrap_or_default();
            extend(&mut whole.tables, piece.tables);
            extend(&mut whole.ended, piece.ended);
            message = first;
        }
        if has_more {
            self.first = Some(message);
            return Ok(None);
        }
        let news = message.topology.unwrap_or_default();
        let topology = match (message.change, &self.last) {
            (None, _) => Topology::try_from(news)?,
            (Some(change), Some(last)) => last.changed(change, news)?,
            (Some(_), None) => return Err(Malformed("change to no topology")),
        };
        self.last = Some(topology.into());
        Ok(self.last.clone())
    }
}

fn extend(tables: &mut Vec<pb::Table>, more: Vec<pb::Table>) {
    for table in more {
        match tables.last_mut().filter(|last| last.id == table.id && table.name.is_empty()) {
            Some(last) => last.ranges.extend(table.ranges),
            None => tables.push(table),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, btree_set, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::{Assignment, Epoch, Key, RangeMap, Table, TableId};

    const TAKES_CHANGES: pb::WatchTopologyRequest =
        pb::WatchTopologyRequest { takes_changes: true };

    fn table(id: u64, cuts: impl IntoIterator<Item = Vec<u8>>) -> Table {
        Table {
            id: TableId(id),
            schema: Default::default(),
            fingerprint: Default::default(),
            cause: Default::default(),
            ranges: RangeMap::cut(cuts.into_iter().map(Key::from), Assignment::default),
            unobserved: Default::default(),
            layout: None,
            is_inherited: false,
            hides_keys: false,
        }
    }

    fn name(number: u64) -> TableName {
        TableName::new("public", format!("t{number}"))
    }

    /// Returns the size of each message.
    fn send(
        receiver: &mut TopologyReceiver,
        earlier: Option<&Topology>,
        now: &Topology,
    ) -> Vec<usize> {
        let messages = now.messages(earlier, TAKES_CHANGES, |it| it.into());
        let sizes = messages.iter().map(Message::encoded_len).collect();
        let whole = messages.into_iter().filter_map(|message| receiver.push(message).unwrap());
        assert!(Vec::from_iter(whole) == [now.clone().into()]);
        sizes
    }

    fn topology() -> impl Strategy<Value = Topology> {
        let tables = || btree_map(0..4u64, (0..2u64, btree_set(vec(1..4u8, 1), 0..4)), 0..4);
        (tables(), btree_map(0..6u64, "[ab]", 0..3), tables()).prop_map(
            |(tables, refused, ended)| {
                let entry = |(number, (age, cuts))| (name(number), table(number * 2 + age, cuts));
                Topology {
                    tables: tables.into_iter().map(entry).collect(),
                    refused: refused.into_iter().map(|(number, why)| (name(number), why)).collect(),
                    ended: ended.into_iter().take(1).map(entry).collect(),
                    ..Topology::default()
                }
            },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn changes_lead_to_the_whole(topologies in vec(topology(), 2..6)) {
            let mut receiver = TopologyReceiver::default();
            for (index, now) in topologies.iter().enumerate() {
                send(&mut receiver, topologies[..index].last(), now);
            }
        }
    }

    #[test]
    fn the_largest_map_fits_its_messages_and_a_move_costs_one_range() {
        let cuts = (1..16_384u32).map(|cut| [&cut.to_be_bytes()[..], &[0; 1000]].concat());
        let large = (name(1), table(1, cuts));
        let earlier =
            Topology { tables: [large.clone()].into(), ended: vec![large], ..Topology::default() };
        let mut receiver = TopologyReceiver::default();
        assert!(send(&mut receiver, None, &earlier).iter().all(|bytes| *bytes < 2 << 20));

        let mut now = earlier.clone();
        now.tables.get_mut(&name(1)).unwrap().ranges.get_mut(&[0, 0, 9]).epoch = Epoch(7);
        assert!(matches!(send(&mut receiver, Some(&earlier), &now)[..], [..2000]));
    }
}
