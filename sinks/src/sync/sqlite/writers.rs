//! Writing one session's tables to SQLite, row by row. Each statement is checked to have touched one
//! row, and to have stored its values.

use std::collections::BTreeMap;

use rusqlite::types::Value as Owned;
use rusqlite::{Connection, Statement};
use watchd_proto::pb::Kind;
use watchd_proto::planted;
use watchd_sdk::Record;
use watchd_sdk::sink::SinkError;

use super::triggers::TriggerGuard;
use super::{identity, name, source_row, table, text_of, type_of, typed};
use crate::database::{DatabaseError, comma_list, identifier, literal};
use crate::sync::compare::{canonical, is_same};
use crate::sync::edit::{Edit, Op, Rejection, WriteError};
use crate::sync::mapping::{Column, Plan, Value};
use crate::sync::saved_columns::SavedColumns;
use crate::sync::target_schema::TargetSchema;
use crate::sync::{changed_in_target, kept_by_trigger, unusable_key};

/// Parameter N of each statement is source column N - 1.
struct Writer {
    plan: Plan,
    load: String,
    insert: String,
    update: String,
    delete: String,
    find: String,
    /// The columns whose stored values are returned, each with the source column's index.
    checked: Vec<(String, usize)>,
    signature: Option<String>,
}

/// A text that changes when the table, or a column that the plan fills, is replaced.
fn signature(connection: &Connection, plan: &Plan) -> Result<Option<String>, DatabaseError> {
    let sql = format!(
        "SELECT ({}) || group_concat(name || ' ' || type) FROM pragma_table_xinfo({}) \
         WHERE name COLLATE NOCASE IN ({})",
        identity(plan),
        literal(&name(plan)),
        comma_list(plan.columns.iter().map(|column| literal(&column.name)))
    );
    Ok(connection.prepare_cached(&sql)?.query_row([], |row| row.get(0))?)
}

fn triggers(connection: &Connection, plan: &Plan) -> Result<Vec<String>, DatabaseError> {
    let sql =
        "SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE";
    let mut statement = connection.prepare(sql)?;
    Ok(statement.query_map([name(plan)], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

impl Writer {
    fn new(
        connection: &Connection,
        plan: Plan,
        target_schema: &TargetSchema,
        saved: Option<&SavedColumns>,
    ) -> Result<Self, DatabaseError> {
        let table = table(&plan);
        let value = |column: &Column| match &column.value {
            Value::Copied(at) => format!("?{}", at + 1),
            Value::Computed { sql, .. } => format!("(SELECT {sql} FROM {})", source_row(&plan)),
        };
        let is_written =
            |it: &&Column| !target_schema.column(&it.name).is_some_and(|it| it.is_generated);
        let written = plan.columns.iter().filter(is_written);
        let written =
            Vec::from_iter(written.map(|column| (identifier(&column.name), value(column))));

        // A column of another type converts what it can: '007' to 7, or a numeric to a float.
        let may_convert = |(name, at): &(&str, usize)| {
            let wanted = type_of(&plan.schema.columns[*at]);
            target_schema
                .column(name)
                .is_none_or(|it| it.is_generated || !it.declared_type.eq_ignore_ascii_case(wanted))
        };
        let checked = plan.copied().filter(may_convert);
        let checked = Vec::from_iter(checked.map(|(name, at)| (name.to_owned(), at)));
        let returning = match comma_list(checked.iter().map(|(name, _)| identifier(name))) {
            none if none.is_empty() => none,
            names => format!("RETURNING {names}"),
        };

        // A constraint's own clause could drop a row in silence. ABORT outranks that, but also the
        // clauses in triggers.
        let sql = "SELECT sql LIKE '%conflict%' FROM sqlite_schema WHERE type = 'table' AND name = ? COLLATE NOCASE";
        let abort = if connection.query_row(sql, [name(&plan)], |row| row.get(0))? {
            "OR ABORT"
        } else {
            ""
        };
        let insert = |more: Vec<(String, String)>| {
            let (names, values): (Vec<_>, Vec<_>) = written.iter().cloned().chain(more).unzip();
            format!(
                "INSERT {abort} INTO {table} ({}) VALUES ({})",
                comma_list(names),
                comma_list(values)
            )
        };
        let key = Vec::from_iter(plan.key.iter().map(|(_, at)| format!("?{}", at + 1)));
        let own = saved.map(|saved| saved.values(&plan, &key)).unwrap_or_default();
        let key_names = || plan.key.iter().map(|(name, _)| identifier(name));
        let matches = key_names().zip(&key).map(|(name, value)| format!("{name} = {value}"));
        let matches = Vec::from_iter(matches).join(" AND ");
        let assignments =
            comma_list(written.iter().map(|(name, value)| format!("{name} = {value}")));
        // Only this shows whether the key has a unique index.
        let probe =
            format!("{} ON CONFLICT ({}) DO NOTHING", insert(Vec::new()), comma_list(key_names()));
        connection.prepare(&probe)?;
        Ok(Self {
            load: format!("{} {returning}", insert(own)),
            insert: format!("{} {returning}", insert(Vec::new())),
            update: format!("UPDATE {abort} {table} SET {assignments} WHERE {matches} {returning}"),
            delete: format!("DELETE FROM {table} WHERE {matches}"),
            find: format!("SELECT 1 FROM {table} WHERE {matches}"),
            signature: signature(connection, &plan)?,
            checked,
            plan,
        })
    }

    /// `1.0` and `1.00` are one key, and would be two texts.
    fn canonical_key(&self, at: usize, text: &str) -> Option<Owned> {
        let column = &self.plan.schema.columns[at];
        let varies =
            column.kind() == Kind::Numeric && !column.array && !column.type_name.contains('(');
        let is_key = self.plan.key.iter().any(|(_, key)| *key == at);
        (varies && is_key).then(|| Owned::Text(canonical(column, text).into_owned()))
    }

    fn bind(&self, statement: &mut Statement<'_>, record: &Record) -> rusqlite::Result<()> {
        let columns = &self.plan.schema.columns;
        for (at, (_, text)) in record.row.columns().enumerate().take(statement.parameter_count()) {
            match text
                .and_then(|text| self.canonical_key(at, text).or_else(|| typed(&columns[at], text)))
            {
                Some(value) => statement.raw_bind_parameter(at + 1, value)?,
                None => statement.raw_bind_parameter(at + 1, text)?,
            }
        }
        Ok(())
    }

    fn write(&self, connection: &Connection, edit: &Edit<'_>) -> Result<(), Rejection> {
        let mut statement = connection.prepare_cached(match edit.op {
            Op::Load => &self.load,
            Op::Insert => &self.insert,
            Op::Update => &self.update,
            Op::Delete if planted!(SkippedDelete) => return Ok(()),
            Op::Delete => &self.delete,
        })?;
        let columns = &self.plan.schema.columns;
        self.bind(&mut statement, edit.record)?;
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next()? {
            for (place, (name, at)) in self.checked.iter().enumerate() {
                let sent = edit.record.row.columns().nth(*at).and_then(|(_, text)| text);
                if !is_same(&columns[*at], sent, text_of(row.get_ref(place)?).as_deref()) {
                    return Err(Rejection::ValueChanged(name.clone()));
                }
            }
        }
        if connection.changes() == 1 { Ok(()) } else { Err(Rejection::WrongRowCount) }
    }

    fn check_signature(&self, connection: &Connection) -> Result<(), SinkError> {
        match signature(connection, &self.plan)? == self.signature {
            true => Ok(()),
            false => Err(changed_in_target(&self.plan)),
        }
    }
}

#[derive(Default)]
pub struct Writers {
    /// By the table's index.
    writers: BTreeMap<usize, Writer>,
    pub guard: TriggerGuard,
}

impl Writers {
    /// The table must have the plan's columns.
    pub fn open(
        &mut self,
        connection: &mut Connection,
        index: usize,
        plan: Plan,
        target_schema: &TargetSchema,
        saved: Option<&SavedColumns>,
    ) -> Result<(), SinkError> {
        self.guard.protect(connection, &plan)?;
        // Five statements and a signature for each table.
        connection.set_prepared_statement_cache_capacity(6 * (self.writers.len() + 1));
        let writer = Writer::new(connection, plan.clone(), target_schema, saved);
        self.writers.insert(index, writer.map_err(|error| unusable_key(&plan, error))?);
        Ok(())
    }

    /// Deletes every row that meets the condition, and counts them.
    pub fn clear(connection: &Connection, plan: &Plan, condition: &str) -> Result<u64, SinkError> {
        let rows = format!("FROM {} WHERE {condition}", table(plan));
        let count =
            connection.execute(&format!("DELETE {rows}"), []).map_err(DatabaseError::from)?;
        let any_left = format!("SELECT EXISTS (SELECT 1 {rows})");
        match connection.query_row(&any_left, [], |row| row.get(0)).map_err(DatabaseError::from)? {
            true => Err(kept_by_trigger(plan, &triggers(connection, plan)?)),
            false => Ok(count as u64),
        }
    }

    /// Those of one table's records whose keys it has.
    pub fn find<'a>(
        &self,
        connection: &Connection,
        index: usize,
        records: &[&'a Record],
    ) -> Result<Vec<&'a Record>, DatabaseError> {
        let writer = &self.writers[&index];
        let mut statement = connection.prepare_cached(&writer.find)?;
        let mut found = Vec::new();
        for record in records {
            writer.bind(&mut statement, record)?;
            found.extend(statement.raw_query().next()?.map(|_| *record));
        }
        Ok(found)
    }

    pub fn write(&self, connection: &Connection, edits: &[Edit<'_>]) -> Result<(), WriteError> {
        for edit in edits {
            let writer = &self.writers[&edit.record.table.index()];
            if let Err(rejection) = writer.write(connection, edit) {
                writer.check_signature(connection)?;
                return Err(edit.error(rejection, &triggers(connection, &writer.plan)?));
            }
        }
        Ok(())
    }

    pub fn check_signatures(&self, connection: &Connection) -> Result<(), SinkError> {
        self.writers.values().try_for_each(|writer| writer.check_signature(connection))
    }
}
