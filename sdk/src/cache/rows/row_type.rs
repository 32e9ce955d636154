//! What a table's rows are held as.

use serde::de::DeserializeOwned;
use watchd_proto::{Row, RowError};

use super::fields::{Fields, fields_of};

/// Other crates cannot name it.
pub trait RowType: Sized + Send + Sync + 'static {
    fn fields() -> Fields;

    fn of(row: &Row) -> Result<Self, RowError>;
}

impl<T: DeserializeOwned + Send + Sync + 'static> RowType for T {
    fn fields() -> Fields {
        fields_of::<T>()
    }

    fn of(row: &Row) -> Result<Self, RowError> {
        row.decode()
    }
}

/// A row as it came, which another language decodes when it is read.
pub struct Untyped(pub Row);

impl RowType for Untyped {
    fn fields() -> Fields {
        None
    }

    fn of(row: &Row) -> Result<Self, RowError> {
        Ok(Self(row.detached()))
    }
}
