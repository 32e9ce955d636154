//! What operators ask for. Each call looks at how far things are, and takes the next step.

use std::time::Instant;

use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{
    Assignment, BOUNDARY_BYTES_MAX, Key, RANGES_MAX, RangeId, SourceKind, Table, TableId,
    TableName, Topology, pb,
};

use super::replicas::eligible;
use super::{Leader, PIN_MIN, Pin, caches};
use crate::state::{Command, NodeMode, State};

const KEY_BYTES_MAX: usize = 16 << 10;
const NAME_BYTES_MAX: usize = 255;

#[derive(Debug, PartialEq)]
pub enum Step {
    Done,
    /// The operation is done once this is logged.
    Finish(Command),
    /// Log this, then wait.
    Begin(Command),
    Wait(String),
    Refuse(String),
}

fn detach_work(topology: &Topology) -> &'static str {
    match topology.source_kind() {
        Some(SourceKind::Postgres) => "drop the slot",
        _ => "let go of the source",
    }
}

impl Leader {
    pub fn operate(&mut self, state: &State, operation: Operation, now: Instant) -> Step {
        self.needs_replan |= matches!(operation, Operation::Move(_) | Operation::Merge(_));
        self.try_operate(state, operation, now).unwrap_or_else(Step::Refuse)
    }

    fn try_operate(
        &mut self,
        state: &State,
        operation: Operation,
        now: Instant,
    ) -> Result<Step, String> {
        let topology = &state.topology;
        Ok(match operation {
            Operation::Evict(member) => caches::evict(state, &member),
            Operation::SplitGroup(at) => self.caches.split(state, at, now)?,
            Operation::MergeGroup(at) => self.caches.merge(state, at, now)?,
            Operation::Drain(name) => drain(topology, node_named(topology, &name)?)?,
            Operation::Undrain(name) => Step::Finish(Command::SetMode(
                node_named(topology, &name)?.name.clone(),
                NodeMode::Serving,
            )),
            Operation::ForgetNode(name) => forget(topology, node_named(topology, &name)?)?,
            Operation::Stop(session) => {
                match topology.nodes.values().find(|node| node.session == session) {
                    Some(node) => self.stop(topology, node),
                    None => Step::Done,
                }
            }
            Operation::Split(at) => {
                let (table, at) = locate(topology, at)?;
                if at.0.is_empty() || table.ranges.around(&at).is_some() {
                    Step::Done
                } else if !topology.room().take(std::slice::from_ref(&at)) {
                    return Err(format!(
                        "the cluster has its limit of {RANGES_MAX} ranges, or of {BOUNDARY_BYTES_MAX} bytes in their first keys: merge some first"
                    ));
                } else if self.is_stable(topology, table.ranges.get(&at.0)) {
                    Step::Finish(Command::Split { table: table.id, at })
                } else {
                    Step::Wait("all of the range's replicas to be ready".into())
                }
            }
            Operation::Merge(at) => match locate(topology, at)? {
                (table, at) if table.ranges.around(&at).is_none() => Step::Done,
                (table, at) => match self.merge_at(topology, table, at, now) {
                    Some(merge) => Step::Finish(merge),
                    None => Step::Wait("both ranges to be ready on the same nodes".into()),
                },
            },
            Operation::Move(pb::Move { range, node }) => {
                let (table, key) = locate(topology, range.unwrap_or_default())?;
                self.move_to(topology, table.ranges.get(&key.0), node_named(topology, &node)?, now)?
            }
            Operation::Repair(repair) => {
                let ranges: Vec<RangeId> = repair.ranges.into_iter().map(RangeId).collect();
                Step::Finish(Command::Repair(ranges))
            }
            Operation::AddIndex(index) => self.add_index(topology, parse_index(index)?),
            Operation::DropIndex(index) => match parse_index(index)? {
                (table, column) if topology.has_index(&table, &column) => {
                    Step::Finish(Command::DropIndex(table, column))
                }
                _ => Step::Done,
            },
            Operation::Detach(_) => match (topology.attachment, self.reader_report(topology)) {
                (pb::Attachment::Unspecified, _) => Step::Begin(Command::Detach),
                (pb::Attachment::Detached, _) => Step::Done,
                (_, Some(reader)) if !reader.problem.is_empty() => Step::Wait(format!(
                    "the reader to {} ({})",
                    detach_work(topology),
                    reader.problem
                )),
                _ => Step::Wait(format!("a reader to {}", detach_work(topology))),
            },
            Operation::Attach(_) if !topology.is_attached() => Step::Begin(Command::Attach),
            Operation::Attach(_) => {
                match self.reader_report(topology) {
                    // Otherwise the permission would be spent on a later loss that nobody has looked at.
                    Some(reader) if reader.halted && reader.history == topology.history().0 => {
                        Step::Begin(Command::AllowNewHistory(topology.history()))
                    }
                    // Its report may be from before the source was detached.
                    Some(reader) if reader.problem.is_empty() => match &topology.source {
                        Some(source) if source.may_end => {
                            Step::Wait("the reader to connect".into())
                        }
                        _ => Step::Done,
                    },
                    Some(reader) => {
                        Step::Wait(format!("the reader to stream ({})", reader.problem))
                    }
                    None => Step::Wait("a reader".into()),
                }
            }
        })
    }

    fn add_index(&self, topology: &Topology, (table, column): (TableName, String)) -> Step {
        let Some(added) = topology.indexes.get(&table).and_then(|columns| columns.get(&column))
        else {
            return Step::Begin(Command::AddIndex(table, column));
        };
        let is_building = |node: &&String| {
            topology.is_live(node)
                && self.report_of(topology, node).is_none_or(|it| it.indexed_revision < *added)
        };
        match topology.nodes.keys().find(is_building) {
            Some(node) => Step::Wait(format!("node {node} to build the index")),
            None => Step::Done,
        }
    }

    fn stop(&self, topology: &Topology, node: &pb::Node) -> Step {
        let others = eligible(topology);
        let has_successor = |range: &Assignment| {
            range.replicas[0] != node.name
                && range.replicas.iter().any(|other| {
                    others.contains_key(other) && self.can_take_over(topology, range, other)
                })
        };
        let needed = topology.assignments().filter(|range| {
            self.is_ready(topology, range, &node.name)
                && range.replicas.contains(&node.name)
                && !has_successor(range)
        });
        match needed.count() {
            _ if !node.stopping => {
                Step::Begin(Command::SetMode(node.name.clone(), NodeMode::Stopping))
            }
            // A new leader does not know yet what the node has.
            _ if self.report_of(topology, &node.name).is_none() => {
                Step::Wait("its report to reach the leader".into())
            }
            needed if needed > 0 && !others.is_empty() => {
                Step::Wait(format!("other nodes to take over {needed} ranges"))
            }
            _ => Step::Done,
        }
    }

    fn move_to(
        &mut self,
        topology: &Topology,
        range: &Assignment,
        node: &pb::Node,
        now: Instant,
    ) -> Result<Step, String> {
        let eligible = eligible(topology);
        if !eligible.contains_key(&node.name) {
            return Err(format!(
                "node {} is down, draining or stopping: choose another",
                node.name
            ));
        }
        // The old owner is the one to go, unless the new one has a copy already.
        let staying = range.replicas.iter().rev().filter(|other| {
            **other != node.name && eligible.contains_key(*other) && !range.retiring.contains(other)
        });
        let assignees =
            [&node.name].into_iter().chain(staying).take(self.policy.copies).cloned().collect();
        let until = now + self.policy.range_rest.max(PIN_MIN);
        match self.pins.get_mut(&range.id).filter(|pin| pin.assignees[0] == node.name) {
            Some(pin) => pin.until = until,
            None => _ = self.pins.insert(range.id, Pin { assignees, until }),
        }
        let arrived = range.replicas.first() == Some(&node.name) && range.retiring.is_empty();
        Ok(if arrived {
            Step::Done
        } else {
            Step::Wait(format!("node {} to copy the range", node.name))
        })
    }
}

fn node_named<'a>(topology: &'a Topology, name: &str) -> Result<&'a pb::Node, String> {
    let known = || topology.nodes.keys().cloned().collect::<Vec<_>>().join(", ");
    topology
        .nodes
        .get(name)
        .ok_or_else(|| format!("no node is named {name:?}: there are {}", known()))
}

fn parse_index(
    pb::TableColumn { table, column }: pb::TableColumn,
) -> Result<(TableName, String), String> {
    if table.len() > NAME_BYTES_MAX || !(1..=NAME_BYTES_MAX).contains(&column.len()) {
        return Err(format!("a table's or a column's name has from 1 to {NAME_BYTES_MAX} bytes"));
    }
    Ok((table.parse::<TableName>().map_err(|bad| bad.to_string())?, column))
}

pub fn check_first_key(key: &[u8]) -> Result<(), String> {
    if key.len() > KEY_BYTES_MAX {
        return Err(format!("a range's first key may have at most {KEY_BYTES_MAX} bytes"));
    }
    Ok(())
}

fn locate(topology: &Topology, at: pb::TableKey) -> Result<(&Table, Key), String> {
    let (_, table) = topology
        .table_by_id(TableId(at.table))
        .ok_or("the table has been seeded again, or has gone: try again")?;
    check_first_key(&at.key)?;
    Ok((table, Key(at.key)))
}

fn forget(topology: &Topology, node: &pb::Node) -> Result<Step, String> {
    if node.session != 0 {
        return Err(format!(
            "node {} is running, so it stays on the list: stop it, and run this again",
            node.name
        ));
    }
    if topology.assignments().any(|range| range.replicas.contains(&node.name)) {
        return Err(format!("node {} still has replicas: drain it first", node.name));
    }
    Ok(Step::Finish(Command::ForgetNode(node.name.clone())))
}

fn drain(topology: &Topology, node: &pb::Node) -> Result<Step, String> {
    if eligible(topology).keys().all(|other| *other == node.name) {
        return Err(format!(
            "no other node could take what {} has: start or undrain one first",
            node.name
        ));
    }
    Ok(match topology.assignments().filter(|range| range.replicas.contains(&node.name)).count() {
        _ if !node.draining => Step::Begin(Command::SetMode(node.name.clone(), NodeMode::Draining)),
        0 => Step::Done,
        replicas => Step::Wait(format!("{replicas} replicas to move")),
    })
}
