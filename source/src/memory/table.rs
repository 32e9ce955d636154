//! The one shape of table that the source in memory has: `(id int8 PRIMARY KEY, value int8)`.

use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::{BatchBuilder, Cell, Header, KeyCodec, Malformed, pb};

use crate::catalog::{TableChange, TableDescription, downcast};

/// Each number is that of the DDL which last changed it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Definition {
    pub columns: u64,
    pub storage: u64,
    pub touched: u64,
}

fn schema() -> pb::Schema {
    let column = |name: &str| pb::Column {
        name: name.into(),
        type_name: "bigint".into(),
        kind: pb::Kind::Integer.into(),
        ..Default::default()
    };
    pb::Schema { columns: vec![column("id"), column("value")], key: vec![0], ..Default::default() }
}

pub fn push_row(frames: &mut BatchBuilder, header: Header, id: u64, value: u64) {
    let texts = [id.to_string(), value.to_string()];
    let codec = KeyCodec::new(&schema()).expect("the schema has a key");
    let key = codec.whole(&texts[..1]).expect("an id is an integer");
    let mut cells = Vec::new();
    texts.iter().for_each(|text| Cell::Text(text.as_bytes()).write(&mut cells));
    frames.push(header, &key.0, &cells);
}

pub fn decode(fingerprint: &[u8]) -> Result<Arc<dyn TableDescription>, Malformed> {
    let ([columns, storage, touched], []) = fingerprint.as_chunks() else {
        return Err(Malformed("fingerprint"));
    };
    let [columns, storage, touched] = [*columns, *storage, *touched].map(u64::from_be_bytes);
    Ok(Arc::new(Definition { columns, storage, touched }))
}

impl TableDescription for Definition {
    fn schema(&self) -> pb::Schema {
        schema()
    }

    fn fingerprint(&self) -> Bytes {
        [self.columns, self.storage, self.touched].map(u64::to_be_bytes).concat().into()
    }

    fn classify(&self, later: &dyn TableDescription) -> TableChange {
        let later: &Self = downcast(later);
        if self.columns != later.columns {
            TableChange::Breaking("its key was altered".into())
        } else if self.storage != later.storage {
            TableChange::Repair(pb::Break::of_ddl(
                "the table was rewritten",
                pb::Missed::Unspecified,
            ))
        } else if self.touched != later.touched {
            TableChange::Harmless
        } else {
            TableChange::None
        }
    }

    fn slots(&self, _: &dyn TableDescription, slots: &[pb::Slot]) -> Vec<pb::Slot> {
        slots.to_vec()
    }
}
