//! Writing a plan's rows to PostgreSQL: many in one statement, as an array of text for each column.

use std::collections::{BTreeMap, HashMap};

use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Statement};
use watchd_proto::pb::{self, Kind};
use watchd_sdk::Record;
use watchd_sdk::sink::SinkError;

use super::mapping::{Plan, Value};
use super::{Edit, Op, blame, refuse};
use crate::database::{Failure, identifier, listed, literal};
use crate::stop;

fn oid(plan: &Plan) -> String {
    format!(
        "(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
          WHERE nspname = {} AND relname = {})",
        literal(plan.target.schema()),
        literal(plan.target.name())
    )
}

pub fn identity(plan: &Plan) -> String {
    format!("SELECT {}", oid(plan))
}

/// Each column's name, and its type with no domain and no length. A cast to either would cut a
/// value short in silence, where an assignment refuses it.
pub fn columns(plan: &Plan) -> String {
    format!(
        "WITH RECURSIVE typed(name, type) AS (
           SELECT attname, atttypid FROM pg_attribute WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped
           UNION ALL SELECT name, typbasetype FROM typed JOIN pg_type ON oid = type WHERE typtype = 'd')
         SELECT name::text, format_type(type, -1) FROM typed JOIN pg_type ON oid = type WHERE typtype <> 'd'",
        oid(plan)
    )
}

/// A type that holds every value of the kind, in the kind's order.
fn type_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Bool => "boolean",
        Kind::Integer => "bigint",
        Kind::Float => "double precision",
        Kind::Numeric => "numeric",
        Kind::Bytea => "bytea",
        Kind::Uuid => "uuid",
        Kind::Date => "date",
        Kind::Time => "time",
        Kind::Timestamp => "timestamp",
        Kind::Timestamptz => "timestamptz",
        Kind::Json => "json",
        Kind::Unspecified | Kind::PaddedText => "text",
    }
}

/// The source's own types, or stand-ins for those that the target lacks.
async fn source_types(client: &Client, plan: &Plan) -> Result<Vec<String>, Failure> {
    let names = Vec::from_iter(plan.schema.columns.iter().map(|column| &column.type_name));
    let sql = "SELECT to_regtype(name) IS NOT NULL FROM unnest($1::text[]) name";
    let known = client.query(sql, &[&names]).await?;
    let name = |(column, known): (&pb::Column, tokio_postgres::Row)| match known.get(0) {
        true => column.type_name.clone(),
        false => format!("{}{}", type_of(column.kind()), if column.array { "[]" } else { "" }),
    };
    Ok(plan.schema.columns.iter().zip(known).map(name).collect())
}

/// The source can raise a length or a precision with no word to a watch, and a cast to the old one
/// would cut values short. The fixed widths, such as `character(3)`, change only with a resync.
fn unlimited(type_name: &str) -> String {
    const RAISABLE: [&str; 6] =
        ["character varying", "bit varying", "numeric", "time", "timestamp", "interval"];
    let parts =
        type_name.split_once('(').and_then(|(base, rest)| Some((base, rest.split_once(')')?.1)));
    match parts {
        Some((base, rest)) if RAISABLE.contains(&base) => format!("{base}{rest}"),
        _ => type_name.to_owned(),
    }
}

/// One row with the source's columns, which `cell` gives as text, for expressions to read.
fn source_row(plan: &Plan, types: &[String], cell: impl Fn(usize) -> String) -> String {
    let input = |at: &usize| {
        format!(
            "{}::{} AS {}",
            cell(*at),
            unlimited(&types[*at]),
            identifier(&plan.schema.columns[*at].name)
        )
    };
    format!("(SELECT {}) source", listed(plan.inputs.iter().map(input)))
}

/// Those of the plan's columns. It checks the expressions, and what else would make a copy wrong.
pub async fn types(client: &Client, plan: &Plan) -> Result<Vec<String>, SinkError> {
    let cascades = format!(
        "SELECT conname::text FROM pg_constraint WHERE confrelid = {} AND confdeltype IN ('c', 'n', 'd')",
        oid(plan)
    );
    if let Some(row) = client.query(&cascades, &[]).await.map_err(Failure::from)?.first() {
        return Err(stop(format!(
            "foreign key {} in the target has an ON DELETE action, which a resync of {} would set off: \
             make it NO ACTION and DEFERRABLE",
            row.get::<_, &str>(0),
            plan.target
        )));
    }
    let (sources, mut types) = (source_types(client, plan).await?, Vec::new());
    for column in &plan.columns {
        types.push(match &column.value {
            Value::Copied(at) => unlimited(&sources[*at]),
            Value::Computed { sql, place } => {
                let row = source_row(plan, &sources, |_| "NULL::text".into());
                // As a condition, it can be neither an aggregate nor a set.
                let check = format!("SELECT {sql} FROM {row} WHERE {sql} IS NULL");
                let typed = async {
                    let statement = client.prepare(&check).await?;
                    let oid = statement.columns()[0].type_().oid();
                    client.query_one("SELECT format_type($1, -1)", &[&oid]).await?.try_get(0)
                };
                typed.await.map_err(|error| blame(place, error.into()))?
            }
        });
    }
    Ok(types)
}

/// The condition for the keys within a claim's bounds. It follows watchd's key order, which for
/// text is that of its UTF-8 bytes, whatever the target's collation and encoding.
pub fn within(plan: &Plan, (start, end): &(Option<String>, Option<String>)) -> String {
    let (name, at) = &plan.key[0];
    let (name, column) = (identifier(name), &plan.schema.columns[*at]);
    let compare = |operator: &str, bound: &String| {
        let (bound, bytes) = (literal(bound), |text: &str| format!("convert_to({text}, 'UTF8')"));
        match if column.array { Kind::Unspecified } else { column.kind() } {
            Kind::PaddedText => {
                format!("{} {operator} {}", bytes(&format!("rtrim({name})")), bytes(&bound))
            }
            // Unlike a cast, `concat` gives every type's own text.
            Kind::Unspecified | Kind::Float | Kind::Json => {
                format!("{} {operator} {}", bytes(&format!("concat({name})")), bytes(&bound))
            }
            kind => format!("{name}::{0} {operator} {bound}::{0}", type_of(kind)),
        }
    };
    let limits = start
        .iter()
        .map(|start| compare(">=", start))
        .chain(end.iter().map(|end| compare("<", end)));
    Vec::from_iter(limits.chain(["true".into()])).join(" AND ")
}

pub struct Writer {
    plan: Plan,
    /// In the order of [`Op`].
    statements: [Statement; 3],
    /// The source columns of the key, in the source's order.
    key: Vec<usize>,
}

impl Writer {
    pub async fn new(client: &Client, plan: Plan) -> Result<Self, Failure> {
        let sources = source_types(client, &plan).await?;
        let targets = client.query(&columns(&plan), &[]).await?;
        let targets: HashMap<&str, &str> =
            targets.iter().map(|row| (row.get(0), row.get(1))).collect();
        let cast =
            |name: &str, at: usize| format!("sent.c{at}::{}", targets.get(name).unwrap_or(&"text"));
        let sent = |inputs: &[usize]| {
            let arrays = listed((1..=inputs.len()).map(|number| format!("${number}::text[]")));
            format!("unnest({arrays}) sent({})", listed(inputs.iter().map(|at| format!("c{at}"))))
        };
        let values = plan.columns.iter().map(|column| match &column.value {
            Value::Copied(at) => cast(&column.name, *at),
            Value::Computed { sql, .. } => {
                format!(
                    "(SELECT {sql} FROM {})",
                    source_row(&plan, &sources, |at| format!("sent.c{at}"))
                )
            }
        });
        let (table, names) =
            (plan.target.quoted(), || plan.columns.iter().map(|column| &column.name));
        let insert = format!(
            "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {}",
            listed(names().map(|name| identifier(name))),
            listed(values),
            sent(&plan.inputs)
        );
        // An integer has one spelling, and an identity column cannot be set.
        let is_fixed = |name: &String| {
            plan.key
                .iter()
                .any(|(key, at)| key == name && plan.schema.columns[*at].kind() == Kind::Integer)
        };
        let assign = |name: &String| format!("{0} = excluded.{0}", identifier(name));
        let update = match listed(names().filter(|name| !is_fixed(name)).map(assign)) {
            none if none.is_empty() => "NOTHING".to_owned(),
            some => format!("UPDATE SET {some}"),
        };
        let primary = listed(plan.key.iter().map(|(name, _)| identifier(name)));
        let mut key = Vec::from_iter(plan.key.iter().map(|(_, at)| *at));
        key.sort_unstable();
        let matches = plan
            .key
            .iter()
            .map(|(name, at)| format!("held.{} = {}", identifier(name), cast(name, *at)));
        let matches = Vec::from_iter(matches).join(" AND ");
        let statements = [
            client.prepare(&insert).await?,
            client
                .prepare(&format!("DELETE FROM {table} held USING {} WHERE {matches}", sent(&key)))
                .await?,
            client.prepare(&format!("{insert} ON CONFLICT ({primary}) DO {update}")).await?,
        ];
        let writer = Self { plan, statements, key };
        // Only now is it seen whether the key has a unique index.
        writer.send(client, Op::Put, &[]).await?;
        Ok(writer)
    }

    async fn send(&self, client: &Client, op: Op, records: &[&Record]) -> Result<(), Failure> {
        let inputs = if op == Op::Delete { &self.key } else { &self.plan.inputs };
        let mut arrays = vec![Vec::with_capacity(records.len()); inputs.len()];
        for record in records {
            let (mut cells, mut next) = (record.row.columns(), 0);
            for (array, at) in arrays.iter_mut().zip(inputs) {
                array.push(cells.nth(at - next).and_then(|(_, text)| text));
                next = at + 1;
            }
        }
        let arrays = Vec::from_iter(arrays.iter().map(|array| array as &(dyn ToSql + Sync)));
        client.execute(&self.statements[op as usize], &arrays).await?;
        Ok(())
    }
}

/// Sends only each key's last edit, table by table. If the target refuses that, the edits are made
/// one at a time as the source made them, which either satisfies its constraints or finds the row.
pub async fn write(client: &Client, edits: &[(&Writer, Edit<'_>)]) -> Result<(), SinkError> {
    let mut last = HashMap::with_capacity(edits.len());
    for (position, (_, edit)) in
        edits.iter().enumerate().filter(|(_, (_, edit))| edit.op != Op::Load)
    {
        last.insert((edit.record.table.index(), edit.record.encoded_key()), position);
    }
    let mut groups = BTreeMap::new();
    for (position, (writer, Edit { op, record, .. })) in edits.iter().enumerate() {
        let table = record.table.index();
        if *op == Op::Load || last[&(table, record.encoded_key())] == position {
            groups.entry((table, *op)).or_insert((*writer, Vec::new())).1.push(*record);
        }
    }
    let together = async {
        client.batch_execute("SAVEPOINT edits").await?;
        for ((_, op), (writer, records)) in &groups {
            writer.send(client, *op, records).await?;
        }
        Ok::<_, Failure>(client.batch_execute("RELEASE edits").await?)
    };
    match together.await {
        Err(failure) if !failure.may_pass => {}
        outcome => return Ok(outcome?),
    }
    client.batch_execute("ROLLBACK TO edits; RELEASE edits").await.map_err(Failure::from)?;
    for (writer, edit) in edits {
        writer
            .send(client, edit.op, &[edit.record])
            .await
            .map_err(|failure| refuse(edit, failure))?;
    }
    Ok(())
}
