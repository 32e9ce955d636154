//! Why a row does not fit a type.

use std::fmt::Display;

use super::text::excerpt;
use crate::pb;

/// A row does not fit the type that it was decoded into. Names its key, and the column at fault.
///
/// Fix the row or the type.
///
/// ```
/// # use watchd_proto::{Cell, Row, pb};
/// # let column = |name: &str| pb::Column { name: name.into(), kind: pb::Kind::Integer.into(), ..Default::default() };
/// # let schema = pb::Schema { columns: vec![column("id"), column("seats")], key: vec![0], ..Default::default() };
/// # let mut cells = Vec::new();
/// # Cell::Text(b"7").write(&mut cells);
/// # let row = Row::new(schema.into(), cells.into()).unwrap();
/// #[derive(Debug, serde::Deserialize)]
/// struct Plan {
///     seats: u32, // but it is NULL
/// }
///
/// assert!(row.decode::<Plan>().unwrap_err().to_string().contains("seats"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot decode the row with key ({key}): {problem}")]
pub struct RowError {
    key: String,
    problem: String,
}

/// A [`RowError`] on its way up, before the key is added.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Mismatch(String);

impl Mismatch {
    pub fn in_column(self, column: &pb::Column) -> Self {
        Self(format!("column {:?} ({}): {self}", column.name, column.type_name))
    }

    pub fn in_row(self, key: &[&str]) -> RowError {
        RowError { key: excerpt(&key.join(", ")).into_owned(), problem: self.0 }
    }
}

impl serde::de::Error for Mismatch {
    fn custom<T: Display>(message: T) -> Self {
        Self(excerpt(&message.to_string()).into_owned())
    }

    fn missing_field(field: &'static str) -> Self {
        Self(format!("the table publishes no column {field:?}"))
    }
}
