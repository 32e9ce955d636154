//! A watch's signals as records, whose `type` is that of the same line in `watchd watch`.

use watchd_sdk::{Alter, Cause, Change, Event, Missed, Record, Signal};

use crate::{Failure, Result, Value};

type Fields = Vec<(&'static str, Value)>;

/// `names` are the tables as the caller spelled them.
pub fn describe(signal: Signal, names: &[String]) -> Result<Value> {
    let table = signal.table().map(|table| ("table", names[table.index()].as_str().into()));
    let (kind, mut fields) = match signal {
        Signal::Resync(_, cause) => ("resync", of_cause(cause)),
        Signal::Schema(table) => {
            let columns = table.columns().map(|(name, kind)| Value::list([name, kind]));
            let key = Value::list(table.key_columns());
            ("schema", vec![("columns", Value::list(columns)), ("key", key)])
        }
        Signal::Row(record) => ("row", with_row(record)),
        Signal::Remove(record) => ("remove", with_key(&record)),
        Signal::SnapshotEnd(_) => ("snapshot_end", Vec::new()),
        Signal::Event(event) => of_event(event),
        Signal::Progress(cursor) => {
            let version = ("version", cursor.version().into());
            ("progress", vec![version, ("cursor", cursor.to_string().into())])
        }
        Signal::Alter(alter) => ("alter", of_alter(alter)),
        Signal::Repair(repair) => {
            let missed = match repair.missed {
                Missed::Nothing => "nothing",
                Missed::Updates => "updates",
                Missed::Anything => "anything",
            };
            let mut fields = of_cause(repair.cause);
            fields.push(("missed", missed.into()));
            ("repair", fields)
        }
        _ => return Err(Failure::invalid("the watch gave a signal that this SDK does not know")),
    };
    fields.splice(..0, [("type", kind.into())].into_iter().chain(table));
    Ok(Value::Record(fields))
}

fn of_cause(cause: Cause) -> Fields {
    vec![("reason", cause.reason.into()), ("detail", cause.detail.into())]
}

fn with_key(record: &Record) -> Fields {
    vec![("key", Value::list(record.row.key()))]
}

fn with_row(record: Record) -> Fields {
    let mut fields = with_key(&record);
    fields.push(("row", record.row.into()));
    fields
}

fn of_event(event: Event) -> (&'static str, Fields) {
    let (kind, mut fields) = match event.change {
        Change::Insert(record) => ("insert", with_row(record)),
        Change::Update(record) => ("update", with_row(record)),
        Change::Delete(record) => ("delete", with_key(&record)),
        Change::Truncate(_) => ("truncate", Vec::new()),
    };
    fields.extend([
        ("version", event.version.into()),
        ("ordinal", Value::Wide(event.ordinal)),
        ("xid", Value::Integer(event.xid.into())),
        ("time", humantime::format_rfc3339_micros(event.commit_time).to_string().into()),
    ]);
    fields.extend(event.old.map(|old| ("old", old.into())));
    (kind, fields)
}

fn of_alter(alter: Alter) -> Fields {
    let renamed = alter.renamed.into_iter().map(|(old, new)| Value::list([old, new]));
    vec![
        ("version", alter.version.into()),
        ("drop", Value::list(alter.dropped)),
        ("rename", Value::list(renamed)),
        ("add", alter.added.into()),
    ]
}
