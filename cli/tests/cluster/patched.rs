//! A consumer that asks for patches and old rows, and holds them to the stream's rules.

use std::collections::BTreeMap;

use serde_json::Value;
use watchd_jepsen::DEADLINE;
use watchd_sdk::{Change, Client, Cursor, Row, Selection, Signal, Version, Watch};

use crate::support::sorted;

/// What a watch has been sent, besides events.
#[derive(Debug, Default, PartialEq)]
pub struct Cost {
    pub alters: usize,
    /// The reasons, each once.
    pub repairs: Vec<&'static str>,
    pub resyncs: Vec<&'static str>,
    /// Of repairs and of snapshots.
    pub rows: usize,
}

#[derive(Clone, Default)]
pub struct Patched {
    rows: BTreeMap<Vec<u8>, Row>,
    cursor: Option<Cursor>,
}

fn object(row: &Row) -> Value {
    row.columns().collect()
}

impl Patched {
    pub async fn of(client: &Client, table: impl Into<Selection>) -> Self {
        let mut patched = Self::default();
        assert_eq!(patched.catch_up(client, table).await.resyncs, ["initial"]);
        patched
    }

    pub fn rows(&self) -> Vec<Value> {
        sorted(self.rows.values().map(object).collect())
    }

    /// Resumes from its cursor, until it has every commit so far.
    pub async fn catch_up(&mut self, client: &Client, table: impl Into<Selection>) -> Cost {
        let barrier = client.barrier().await.unwrap();
        let mut watch = self.watch(client, table.into());
        let mut cost = Cost::default();
        while !self.next_progress(&mut watch, &mut cost).await.ge(&barrier) {}
        cost
    }

    pub fn watch(&self, client: &Client, selection: Selection) -> Watch {
        let selections = [selection.patch().old()];
        match &self.cursor {
            Some(cursor) => client.resume(selections, cursor).unwrap(),
            None => client.watch(selections).unwrap(),
        }
    }

    pub async fn next_progress(&mut self, watch: &mut Watch, cost: &mut Cost) -> Version {
        let mut is_mending = false;
        loop {
            let signal = tokio::time::timeout(DEADLINE, watch.next()).await;
            match signal.expect("the patched watch does not reach the barrier").unwrap() {
                Signal::Resync(_, cause) => {
                    self.rows.clear();
                    cost.resyncs.push(cause.reason);
                }
                Signal::Repair(repair) => {
                    is_mending = true;
                    cost.repairs.push(repair.cause.reason);
                    cost.repairs.dedup();
                }
                Signal::Alter(alter) => {
                    self.rows.values_mut().for_each(|row| *row = alter.apply(row));
                    cost.alters += 1;
                }
                Signal::Row(record) => {
                    self.rows.insert(record.encoded_key().to_vec(), record.row);
                    cost.rows += 1;
                }
                Signal::Remove(record) => {
                    assert!(is_mending, "{record:?} came outside a repair");
                    self.rows.remove(record.encoded_key());
                    cost.rows += 1;
                }
                Signal::Event(event) => {
                    let held = match event.change {
                        Change::Insert(new) | Change::Update(new) => {
                            self.rows.insert(new.encoded_key().to_vec(), new.row)
                        }
                        Change::Delete(old) => self.rows.remove(old.encoded_key()),
                        Change::Truncate(_) => {
                            self.rows.clear();
                            None
                        }
                    };
                    if !is_mending || event.old.is_some() {
                        assert_eq!(
                            event.old.as_ref().map(object),
                            held.as_ref().map(object),
                            "the old row"
                        );
                    }
                }
                Signal::Progress(cursor) => return self.cursor.insert(cursor).version(),
                _ => {}
            }
        }
    }
}
