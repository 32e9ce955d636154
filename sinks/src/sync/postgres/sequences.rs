//! Moving the target's sequences past the values that were copied, so that it can take over the writes.

use std::collections::BTreeMap;

use tokio_postgres::Client;
use watchd_sdk::Record;

use super::oid;
use crate::database::DatabaseError;
use crate::sync::mapping::Plan;

/// A sequence that a copied column owns, or takes its default from.
#[derive(Clone)]
pub struct Sequence {
    oid: u32,
    /// As SQL spells it.
    name: String,
    /// The source column's index.
    column: usize,
    is_ascending: bool,
    min: i64,
    max: i64,
}

pub async fn of(client: &Client, plan: &Plan) -> Result<Vec<Sequence>, DatabaseError> {
    let sql = format!(
        "SELECT attname::text, seqrelid, seqrelid::regclass::text, seqincrement > 0, seqmin, seqmax,
           has_sequence_privilege(seqrelid, 'SELECT') AND has_sequence_privilege(seqrelid, 'UPDATE')
         FROM pg_attribute, LATERAL (
           SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass
             AND refclassid = classid AND refobjid = attrelid AND refobjsubid = attnum
           UNION SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON objid = d.oid
           WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass
             AND adrelid = attrelid AND adnum = attnum) used(oid)
         JOIN pg_sequence ON seqrelid = used.oid
         WHERE attrelid = {}",
        oid(plan)
    );
    let mut sequences = Vec::new();
    for row in client.query(&sql, &[]).await? {
        let Some((_, column)) = plan.copied().find(|(name, _)| *name == row.get::<_, &str>(0))
        else {
            continue;
        };
        let name: String = row.get(2);
        if !row.get::<_, bool>(6) {
            tracing::warn!(
                "sequence {name} is not advanced. To have that done, grant the role SELECT and UPDATE on it"
            );
            continue;
        }
        sequences.push(Sequence {
            oid: row.get(1),
            name,
            column,
            is_ascending: row.get(3),
            min: row.get(4),
            max: row.get(5),
        });
    }
    Ok(sequences)
}

/// The furthest value that the open transaction has written for each sequence, by its oid.
#[derive(Default)]
pub struct SequenceAdvances(BTreeMap<u32, (Sequence, i64)>);

impl SequenceAdvances {
    pub fn note(&mut self, sequence: &Sequence, record: &Record) {
        let text = record.row.columns().nth(sequence.column).and_then(|(_, text)| text);
        let value = text.and_then(|text| text.parse().ok());
        let Some(value) = value.filter(|value| (sequence.min..=sequence.max).contains(value))
        else {
            return;
        };
        let (_, furthest) = self.0.entry(sequence.oid).or_insert_with(|| (sequence.clone(), value));
        *furthest = if sequence.is_ascending { value.max(*furthest) } else { value.min(*furthest) };
    }

    /// The lock keeps one range from undoing another's advance.
    pub fn statements(self) -> impl Iterator<Item = String> {
        self.0.into_values().map(|(Sequence { oid, name, is_ascending, .. }, value)| {
            let beyond = if is_ascending { ">" } else { "<" };
            format!(
                "SELECT pg_advisory_xact_lock('pg_class'::regclass::int, {oid}::oid::int); \
                 SELECT setval({oid}::oid::regclass, {value}) FROM {name} \
                 WHERE {value} {beyond} last_value OR ({value} = last_value AND NOT is_called)"
            )
        })
    }
}
