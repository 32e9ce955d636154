//! `watchd scan` and `watchd get`.

use clap::Args;

use super::index::add_command;
use super::output::{Format, Lines};
use super::{Connection, Filter, KeyArgument, Keys, parse_key};

#[derive(Args)]
pub struct Scan {
    /// Spelled as in SQL
    table: String,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    keys: Keys,
}

impl Scan {
    pub async fn run(self) -> anyhow::Result<()> {
        let selection = self.keys.scope().select_one(&self.table)?;
        let table = selection.name()?;
        let mut scan = self.connection.connect().await?.scan(selection).await?;
        if let Some(column) = scan.missing_index() {
            eprintln!(
                "this reads the whole table. An index would help: {}",
                add_command(&table, column)
            );
        }
        let mut lines = Lines::default();
        while let Some(row) = scan.next().await? {
            lines.print_row(&row, self.format)?;
        }
        Ok(lines.flush()?)
    }
}

#[derive(Args)]
pub struct Get {
    /// Spelled as in SQL
    table: String,
    /// One value, or a JSON array with a value for each key column
    #[arg(allow_negative_numbers = true, value_parser = parse_key)]
    key: KeyArgument,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filter: Filter,
}

impl Get {
    pub async fn run(self) -> anyhow::Result<()> {
        let selection = self.filter.scope().select_one(&self.table)?;
        let mut lines = Lines::default();
        if let Some(row) = self.connection.connect().await?.get(selection, self.key.0).await?.value
        {
            lines.print_row(&row, self.format)?;
        }
        Ok(lines.flush()?)
    }
}
