//! Tables in memory.

use watchd_sdk::{Answer, Fresh, UntypedTables};

use crate::handle::Handle;
use crate::{Call, Failure, Result, Rows, Value};

pub struct View(pub(crate) Handle<watchd_sdk::View<UntypedTables>>);

/// The version, and then each table.
fn listed(answer: Answer<UntypedTables>) -> Value {
    Value::list([answer.version.into()].into_iter().chain(Rows::each(answer.value)))
}

impl View {
    pub fn read(&self, fresh: Fresh) -> Result<Call> {
        self.0.call(async move |view| Ok(listed(view.read(fresh).await?)))
    }

    /// Whether a read would give `version` at once, so that the host may use again what it has.
    pub fn is_at(&self, version: &str, fresh: Fresh) -> Result<bool> {
        let version = version.parse().map_err(Failure::invalid)?;
        self.0.with(|view| Ok(view.ready_version(fresh) == Some(version)))
    }

    pub fn changed(&self, version: &str) -> Result<Call> {
        let version = version.parse().map_err(Failure::invalid)?;
        self.0.call(async move |view| Ok(listed(view.changed(version).await?)))
    }

    pub fn close(&self) {
        self.0.close();
    }
}
