//! What a migration would cost and break, worked out without running it.
//!
//! One query copies the catalog into a `Model`. Each statement is parsed by PostgreSQL's own parser
//! and applied to that copy, so no text of the file reaches the server, and no table is locked.

mod apply;
mod judge;
mod model;
mod script;
mod standing;
mod syntax;
mod verdict;

use self::judge::Judge;
use self::model::Model;
pub use self::verdict::{Cost, Effect, Verdict};
use crate::settings::PostgresSource;
use crate::wire::quote_ident;

pub struct Forecast {
    /// The role that is taken to run the file, unless that sets another.
    pub role: String,
    /// That role's.
    pub search_path: Vec<String>,
    /// One for each statement, other than those that begin or end a transaction.
    pub verdicts: Vec<Verdict>,
}

impl PostgresSource {
    pub async fn forecast(&self, migration: &str) -> anyhow::Result<Forecast> {
        let sql = self.connection.sql().await?;
        let model = Model::read(&sql, &self.publication).await?;
        let role = model.session.role.clone();
        let search_path = model.session.search_path.clone();
        let mut judge = Judge::new(self, model);
        script::statements(migration).into_iter().for_each(|statement| judge.take(statement));
        anyhow::ensure!(
            judge.has_met_publication(),
            "there is no publication {}, and the migration creates none. Give the nodes' --publication",
            quote_ident(&self.publication)
        );
        Ok(Forecast { role, search_path, verdicts: judge.finish() })
    }
}
