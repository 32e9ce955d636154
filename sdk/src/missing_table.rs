//! Why the cluster does not serve a table, and what to do about it.

use watchd_proto::{SourceKind, TableName, Topology};

use crate::Error;
use crate::error::AttemptError;

const NAMES_SHOWN: usize = 8;

pub fn missing_table_error(topology: &Topology, table: TableName) -> AttemptError {
    let Some(source) = topology.source.as_ref().filter(|source| source.listed) else {
        return AttemptError::Wait("the reader has not listed the tables yet".into());
    };
    if topology.partial && !topology.refused.contains_key(&table) {
        return Error::Denied(format!("the token may not read {table}, or it is not published"))
            .into();
    }
    let problem = topology.refused.get(&table).cloned().unwrap_or_else(|| {
        let publication = source.identity.as_ref().map_or("", |identity| &identity.publication);
        let publication = format!("\"{}\"", publication.replace('"', "\"\""));
        let mut names: Vec<_> =
            topology.tables.keys().take(NAMES_SHOWN).map(ToString::to_string).collect();
        match topology.tables.len() {
            0 => names.push("no table".into()),
            count if count > NAMES_SHOWN => names.push(format!("and {} more", count - NAMES_SHOWN)),
            _ => {}
        }
        let names = names.join(", ");
        let hint = match similar_table(topology, &table).map(ToString::to_string) {
            Some(similar) if similar.contains('"') => {
                format!("Did you mean {similar}? Its double quotes are needed.")
            }
            Some(similar) => format!("Did you mean {similar}?"),
            None => "Check the name.".into(),
        };
        if topology.source_kind() == Some(SourceKind::Other) {
            return format!(
                "it is not among the tables that are served: {names}. {hint} A name needs its \
                 database. Also check the nodes' --tables, and that watchd's user may read it"
            );
        }
        format!(
            "it is not in publication {publication}, which has {names}. {hint} \
             If the table used to be published, DROP COLUMN ... CASCADE may have taken it out. \
             To publish it, replace columns_to_serve and rows_to_serve, or leave those parts out to serve \
             every column and row, and run: \
             ALTER PUBLICATION {publication} ADD TABLE ONLY {} (columns_to_serve) WHERE (rows_to_serve)",
            table.quoted(),
        )
    });
    Error::Table { table, problem }.into()
}

/// A served table whose name differs by its case, or by one letter.
fn similar_table<'a>(topology: &'a Topology, table: &TableName) -> Option<&'a TableName> {
    let folded = |name: &TableName| name.to_string().to_lowercase().replace('"', "");
    let wanted = folded(table);
    topology.tables.keys().find(|other| strsim::osa_distance(&folded(other), &wanted) <= 1)
}
