//! Writing one session's tables to PostgreSQL.

use std::collections::{BTreeMap, BTreeSet};

use tokio_postgres::{Client, Statement};
use watchd_sdk::sink::SinkError;

use super::reactions::{Meter, Reactions, run_deferred};
use super::sequences::{self, Advances, Sequence};
use super::statements::Statements;
use super::{identity, oid, own_rows, with_tree};
use crate::database::{Failure, listed, literal};
use crate::sync::edit::{Edit, Op, Rejection, WriteError, coalesce};
use crate::sync::kept::Kept;
use crate::sync::mapping::Plan;
use crate::sync::shape::Shape;
use crate::sync::{changed_in_target, kept_by_trigger, unfit};

struct Writer {
    plan: Plan,
    statements: Statements,
    reactions: Reactions,
    sequences: Vec<Sequence>,
    stamp: Stamp,
}

/// All in the catalog that a writer relies on. It also changes when the table or a partition is
/// replaced or truncated.
struct Stamp {
    query: Statement,
    value: Option<String>,
}

impl Stamp {
    async fn of(client: &Client, plan: &Plan) -> Result<Self, Failure> {
        let sql = format!(
            "{} SELECT string_agg(concat_ws(' ', c.oid, relfilenode, relpersistence,
               ARRAY(SELECT (oid, tgenabled) FROM pg_trigger WHERE tgrelid = c.oid ORDER BY oid),
               ARRAY(SELECT (oid, ev_enabled) FROM pg_rewrite WHERE ev_class = c.oid ORDER BY oid)),
               ' ' ORDER BY c.oid) ||
             ARRAY(SELECT (attnum, attname, atttypid, atttypmod) FROM pg_attribute
               WHERE attrelid = {} AND attname IN ({}) ORDER BY attnum)::text
             FROM pg_class c WHERE c.oid = ANY (ARRAY(SELECT oid FROM tree))",
            with_tree(&identity(plan)),
            oid(plan),
            listed(plan.columns.iter().map(|column| literal(&column.name)))
        );
        let query = client.prepare(&sql).await?;
        Ok(Self { value: client.query_one(&query, &[]).await?.get(0), query })
    }

    async fn holds(&self, client: &Client) -> Result<bool, Failure> {
        Ok(self.value.as_deref() == client.query_one(&self.query, &[]).await?.get(0))
    }
}

#[derive(Default)]
pub struct Writers {
    /// By the table's index.
    writers: BTreeMap<usize, Writer>,
    /// The tables that the open transaction has written.
    written: BTreeSet<usize>,
    advances: Advances,
}

impl Writers {
    /// The table must have the plan's columns.
    pub async fn open(
        &mut self,
        client: &Client,
        index: usize,
        plan: Plan,
        shape: &Shape,
        kept: Option<&Kept>,
    ) -> Result<(), SinkError> {
        let stamp = Stamp::of(client, &plan).await?;
        let reactions = Reactions::of(client, &plan).await?;
        let has_triggers = !reactions.triggers.is_empty();
        let statements = Statements::prepare(client, &plan, shape, kept, has_triggers).await;
        let writer = Writer {
            statements: statements.map_err(|failure| unfit(&plan, failure))?,
            sequences: sequences::of(client, &plan).await?,
            plan,
            reactions,
            stamp,
        };
        self.writers.insert(index, writer);
        Ok(())
    }

    /// Deletes the rows that meet the condition, and counts them.
    pub async fn clear(
        &mut self,
        client: &Client,
        index: usize,
        plan: &Plan,
        condition: &str,
    ) -> Result<u64, SinkError> {
        self.written.insert(index);
        let reactions = Reactions::of(client, plan).await?;
        let rows = format!("FROM {} WHERE {condition}", own_rows(client, plan).await?);
        let meter = Meter::start(client, &[&reactions]).await?;
        let count = client.execute(&format!("DELETE {rows}"), &[]).await.map_err(Failure::from)?;
        meter.check(client, count as usize).await?;
        if !reactions.triggers.is_empty() {
            let left = client.query(&format!("SELECT {rows} LIMIT 1"), &[]).await;
            if !left.map_err(Failure::from)?.is_empty() {
                return Err(kept_by_trigger(plan, &reactions.triggers));
            }
        }
        Ok(count)
    }

    fn reactions(&self, tables: &BTreeSet<usize>) -> Vec<&Reactions> {
        tables.iter().map(|index| &self.writers[index].reactions).collect()
    }

    /// Sends what each key's edits come to, table by table. If the target refuses that, the edits are
    /// made one at a time as the source made them, which satisfies its constraints or finds the row.
    pub async fn write(&mut self, client: &Client, edits: &[Edit<'_>]) -> Result<(), WriteError> {
        let tables = BTreeSet::from_iter(edits.iter().map(|edit| edit.record.table.index()));
        self.written.extend(&tables);
        for edit in edits.iter().filter(|edit| edit.op != Op::Delete) {
            let sequences = &self.writers[&edit.record.table.index()].sequences;
            sequences.iter().for_each(|sequence| self.advances.note(sequence, edit.record));
        }
        let reactions = self.reactions(&tables);
        let groups = coalesce(edits);
        let meter = Meter::start(client, &reactions).await?;
        let together = async {
            client.batch_execute("SAVEPOINT edits").await?;
            for ((table, op), records) in &groups {
                self.writers[table].statements.send(client, *op, records).await?;
            }
            Ok::<_, Rejection>(client.batch_execute("RELEASE edits").await?)
        };
        match together.await {
            Ok(()) => return Ok(meter.check(client, groups.values().map(Vec::len).sum()).await?),
            Err(Rejection::Refused(failure)) if failure.may_pass => return Err(failure.into()),
            Err(_) => {}
        }
        client.batch_execute("ROLLBACK TO edits; RELEASE edits").await.map_err(Failure::from)?;
        self.check_stamps(client, &tables).await?;
        let meter = Meter::start(client, &reactions).await?;
        let mut rows = 0;
        for edit in edits {
            let writer = &self.writers[&edit.record.table.index()];
            let written = writer.statements.send_one(client, edit.op, edit.record).await;
            rows +=
                written.map_err(|rejection| edit.error(rejection, &writer.reactions.triggers))?;
        }
        Ok(meter.check(client, rows).await?)
    }

    async fn check_stamps(
        &self,
        client: &Client,
        tables: &BTreeSet<usize>,
    ) -> Result<(), SinkError> {
        let check = async |writer: &Writer| match writer.stamp.holds(client).await? {
            true => Ok(()),
            false => Err(changed_in_target(&writer.plan)),
        };
        let checks = Vec::from_iter(tables.iter().map(|index| check(&self.writers[index])));
        futures::future::try_join_all(checks).await.map(drop)
    }

    /// Checks the tables that were written, or with `every_table` all, and gives the statements that
    /// must run before the commit.
    pub async fn finish(
        &mut self,
        client: &Client,
        every_table: bool,
    ) -> Result<Vec<String>, SinkError> {
        let mut tables = std::mem::take(&mut self.written);
        run_deferred(client, &self.reactions(&tables)).await?;
        if every_table {
            tables.extend(self.writers.keys());
        }
        self.check_stamps(client, &tables).await?;
        Ok(std::mem::take(&mut self.advances).statements().collect())
    }
}
