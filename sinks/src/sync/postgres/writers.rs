//! Writing one session's tables to PostgreSQL.

use std::collections::{BTreeMap, BTreeSet};

use tokio_postgres::{Client, Statement};
use watchd_sdk::Record;
use watchd_sdk::sink::SinkError;

use super::sequences::{self, Sequence, SequenceAdvances};
use super::side_effects::{SideEffects, WriteCounter, run_deferred};
use super::statements::Statements;
use super::{from_clause, identity, oid, with_tree};
use crate::database::{DatabaseError, comma_list, literal};
use crate::sync::edit::{Edit, Op, Rejection, WriteError, coalesce};
use crate::sync::mapping::Plan;
use crate::sync::saved_columns::SavedColumns;
use crate::sync::target_schema::TargetSchema;
use crate::sync::{changed_in_target, kept_by_trigger, unusable_key};

struct Writer {
    plan: Plan,
    statements: Statements,
    side_effects: SideEffects,
    sequences: Vec<Sequence>,
    signature: Signature,
}

/// A summary of the catalog entries that a writer relies on. It also changes when the table or a
/// partition is replaced or truncated.
struct Signature {
    query: Statement,
    value: Option<String>,
}

impl Signature {
    async fn of(client: &Client, plan: &Plan) -> Result<Self, DatabaseError> {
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
            comma_list(plan.columns.iter().map(|column| literal(&column.name)))
        );
        let query = client.prepare(&sql).await?;
        Ok(Self { value: client.query_one(&query, &[]).await?.get(0), query })
    }

    async fn is_unchanged(&self, client: &Client) -> Result<bool, DatabaseError> {
        Ok(self.value.as_deref() == client.query_one(&self.query, &[]).await?.get(0))
    }
}

#[derive(Default)]
pub struct Writers {
    /// By the table's index.
    writers: BTreeMap<usize, Writer>,
    /// The tables that the open transaction has written.
    written: BTreeSet<usize>,
    advances: SequenceAdvances,
}

impl Writers {
    /// The table must have the plan's columns.
    pub async fn open(
        &mut self,
        client: &Client,
        index: usize,
        plan: Plan,
        target_schema: &TargetSchema,
        saved: Option<&SavedColumns>,
    ) -> Result<(), SinkError> {
        let signature = Signature::of(client, &plan).await?;
        let side_effects = SideEffects::of(client, &plan).await?;
        let has_triggers = !side_effects.triggers.is_empty();
        let statements =
            Statements::prepare(client, &plan, target_schema, saved, has_triggers).await;
        let writer = Writer {
            statements: statements.map_err(|error| unusable_key(&plan, error))?,
            sequences: sequences::of(client, &plan).await?,
            plan,
            side_effects,
            signature,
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
        let side_effects = SideEffects::of(client, plan).await?;
        let rows = format!("FROM {} WHERE {condition}", from_clause(client, plan).await?);
        let counter = WriteCounter::start(client, &[&side_effects]).await?;
        let count =
            client.execute(&format!("DELETE {rows}"), &[]).await.map_err(DatabaseError::from)?;
        counter.check(client, count as usize).await?;
        if !side_effects.triggers.is_empty() {
            let left = client.query(&format!("SELECT {rows} LIMIT 1"), &[]).await;
            if !left.map_err(DatabaseError::from)?.is_empty() {
                return Err(kept_by_trigger(plan, &side_effects.triggers));
            }
        }
        Ok(count)
    }

    /// Those of one table's records whose keys it has.
    pub async fn find<'a>(
        &self,
        client: &Client,
        index: usize,
        records: &[&'a Record],
    ) -> Result<Vec<&'a Record>, SinkError> {
        let writer = &self.writers[&index];
        // With the lock that keeps it true, or a range that alters the table could mislead the query.
        let lock = format!("LOCK ONLY {} IN ROW EXCLUSIVE MODE", writer.plan.target.quoted());
        client.batch_execute(&lock).await.map_err(|_| changed_in_target(&writer.plan))?;
        self.check_signatures(client, &BTreeSet::from([index])).await?;
        Ok(writer.statements.find(client, records).await?)
    }

    /// Runs the checks that are deferred, since PostgreSQL alters no table that has some pending.
    pub async fn run_pending_checks(&self, client: &Client) -> Result<(), DatabaseError> {
        let refused = |error: SinkError| DatabaseError {
            is_transient: matches!(error, SinkError::Retry(_)),
            why: error.to_string(),
        };
        run_deferred(client, &self.side_effects(&self.written)).await.map_err(refused)?;
        Ok(client
            .batch_execute("SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED")
            .await?)
    }

    fn side_effects(&self, tables: &BTreeSet<usize>) -> Vec<&SideEffects> {
        tables.iter().map(|index| &self.writers[index].side_effects).collect()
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
        let side_effects = self.side_effects(&tables);
        let groups = coalesce(edits);
        let counter = WriteCounter::start(client, &side_effects).await?;
        let together = async {
            client.batch_execute("SAVEPOINT edits").await?;
            for ((table, op), records) in &groups {
                self.writers[table].statements.send(client, *op, records).await?;
            }
            Ok::<_, Rejection>(client.batch_execute("RELEASE edits").await?)
        };
        match together.await {
            Ok(()) => {
                return Ok(counter.check(client, groups.values().map(Vec::len).sum()).await?);
            }
            Err(Rejection::Refused(error)) if error.is_transient => return Err(error.into()),
            Err(_) => {}
        }
        client
            .batch_execute("ROLLBACK TO edits; RELEASE edits")
            .await
            .map_err(DatabaseError::from)?;
        self.check_signatures(client, &tables).await?;
        let counter = WriteCounter::start(client, &side_effects).await?;
        let mut rows = 0;
        for edit in edits {
            let writer = &self.writers[&edit.record.table.index()];
            let written = writer.statements.send_one(client, edit.op, edit.record).await;
            rows += written
                .map_err(|rejection| edit.error(rejection, &writer.side_effects.triggers))?;
        }
        Ok(counter.check(client, rows).await?)
    }

    async fn check_signatures(
        &self,
        client: &Client,
        tables: &BTreeSet<usize>,
    ) -> Result<(), SinkError> {
        let check = async |writer: &Writer| match writer.signature.is_unchanged(client).await? {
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
        run_deferred(client, &self.side_effects(&tables)).await?;
        if every_table {
            tables.extend(self.writers.keys());
        }
        self.check_signatures(client, &tables).await?;
        Ok(std::mem::take(&mut self.advances).statements().collect())
    }
}
