//! A consumer's copy of one table, folded from its signals with no code of the SDK's.

use std::collections::{BTreeMap, BTreeSet};

use watchd_proto::Lsn;
use watchd_sdk::Missed;

use super::{Violation, violated};
use crate::ddl::oracle::{Op, Published};
use crate::ddl::row::Row;
use crate::ddl::watches::{Alter, Event, Key, TableEntry};

#[derive(Default)]
pub struct TableCopy<'a> {
    pub name: &'a str,
    rows: BTreeMap<Key, Row>,
    /// Those of the last schema, and the alters since.
    pub columns: Option<BTreeSet<String>>,
    pub is_loading: bool,
    /// How many commits the last progress covered, unless a resync has followed it.
    pub commits_covered: Option<usize>,
    /// The worst that a repair has announced since the last progress.
    pub missed: Option<Missed>,
    /// Since the last progress.
    pub events: Vec<&'a Event>,
}

impl<'a> TableCopy<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn apply(&mut self, entry: &'a TableEntry) {
        match entry {
            TableEntry::Resync(_) => *self = Self { is_loading: true, ..Self::new(self.name) },
            TableEntry::Schema(names) => self.columns = Some(names.clone()),
            TableEntry::Row(key, row) => _ = self.rows.insert(key.clone(), row.clone()),
            TableEntry::SnapshotEnd => self.is_loading = false,
            TableEntry::Alter(alter) => self.alter(alter),
            TableEntry::Repair(missed, _) => self.missed = self.missed.max(Some(*missed)),
            TableEntry::Remove(key) => _ = self.rows.remove(key),
            TableEntry::Event(event) => {
                self.events.push(event);
                match &event.change {
                    Some((Op::Delete, key, _)) => _ = self.rows.remove(key),
                    Some((_, key, row)) => _ = self.rows.insert(key.clone(), row.clone()),
                    None => self.rows.clear(),
                }
            }
        }
    }

    fn alter(&mut self, alter: &Alter) {
        let new_name = |name: String| {
            let renamed = alter.renamed.iter().find(|(from, _)| *from == name);
            (!alter.dropped.contains(&name)).then(|| renamed.map_or(name, |(_, to)| to.clone()))
        };
        for row in self.rows.values_mut() {
            let before = std::mem::take(row).into_iter();
            row.extend(before.filter_map(|(name, text)| Some((new_name(name)?, text))));
            row.extend(alter.values.clone());
        }
        self.columns = self.columns.take().map(|before| {
            before.into_iter().filter_map(new_name).chain(alter.added.clone()).collect()
        });
    }

    pub fn pass_progress(&mut self, commits_covered: usize) {
        self.commits_covered = Some(commits_covered);
        self.missed = None;
        self.events.clear();
    }

    pub fn check_rows(&self, source: &Published, lsn: Lsn) -> Result<(), Violation> {
        let mut copied = Vec::from_iter(self.rows.values());
        copied.sort();
        if copied.iter().copied().eq(&source.rows) {
            return Ok(());
        }
        let mut evidence = format!(
            "{} differs at {lsn}: {} rows, and {} in the source",
            self.name,
            copied.len(),
            source.rows.len()
        );
        for row in copied.iter().filter(|row| !source.rows.contains(row)) {
            evidence += &format!("\n  only in the copy:   {row:?}");
        }
        for row in source.rows.iter().filter(|row| !copied.contains(row)) {
            evidence += &format!("\n  only in the source: {row:?}");
        }
        violated("Consistent", evidence)
    }

    /// Outside a repair, an old row must be the one that is held, which is compared with the source
    /// between transactions. Says whether there was one to check.
    pub fn check_old(&self, event: &Event) -> Result<bool, Violation> {
        let held = match &event.change {
            _ if self.missed.is_some() => return Ok(false),
            Some((Op::Update | Op::Delete, key, _)) => self.rows.get(key),
            _ => None,
        };
        if event.old.as_ref() != held {
            return violated("Consistent", format!("the old row of {} was {held:?}", self.name));
        }
        Ok(held.is_some())
    }
}
