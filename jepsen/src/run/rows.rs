//! The workload's rows, as consumers decode them.

use serde::Deserialize;
use watchd_sdk::Rows;

use crate::history::{Digest, Value};

#[derive(Deserialize)]
struct Columns {
    id: i64,
    stamp: i64,
    pad: String,
}

#[derive(Deserialize)]
#[serde(from = "Columns")]
pub struct Hashed {
    pub key: i64,
    pub value: Value,
}

impl From<Columns> for Hashed {
    fn from(row: Columns) -> Self {
        Self { key: row.id, value: Value::of(row.stamp, &row.pad) }
    }
}

pub type AllRows = (Rows<Hashed>, Rows<Hashed>, Rows<Hashed>);

pub fn digest((t0, t1, t2): &AllRows) -> Digest {
    let mut digest = Digest::default();
    for (table, rows) in [t0, t1, t2].into_iter().enumerate() {
        rows.iter().for_each(|row| digest.add(table, row.key, row.value));
    }
    digest
}
