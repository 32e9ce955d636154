//! One table's rows at one version.

use watchd_sdk::{Row, Untyped, UntypedTables};

use crate::{Result, Value};

/// It never changes, so a forked child may read it.
pub struct Rows(watchd_sdk::Rows<Untyped>);

impl Rows {
    pub(crate) fn each(tables: UntypedTables) -> impl Iterator<Item = Value> {
        tables.into_iter().map(|rows| Value::Rows(Self(rows)))
    }

    pub fn get(&self, key: Vec<String>) -> Result<Option<&Row>> {
        Ok(self.0.get(key)?.map(|row| &row.0))
    }

    pub fn find<'a>(
        &'a self,
        column: &str,
        value: &'a str,
    ) -> Result<impl Iterator<Item = &'a Row> + use<'a>> {
        Ok(self.0.find(column, value)?.map(|row| &row.0))
    }

    pub fn prefixed(&self, prefix: Vec<String>) -> Result<impl Iterator<Item = &Row>> {
        Ok(self.0.prefixed(prefix)?.map(|row| &row.0))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Row> {
        self.0.iter().map(|row| &row.0)
    }
}
