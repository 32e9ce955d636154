//! Whether a published table can be watched, and if not, the SQL that fixes it.
//!
//! That SQL never serves a column or row that a list, a filter, a grant or a policy hides. Where
//! every fix would, the refusal gives none, and leaves the choice to the user.

use std::fmt::Display;

use watchd_proto::pb;

use super::entries::{Attribute, Index, Publication, Relation, Types};
use super::fingerprint::{Attachment, Column, Fingerprint, Toast};
use crate::doctor::{Finding, Severity};
use crate::settings::{PostgresSource, partial_publication};
use crate::wire::quote_ident;

pub struct Admission<'a> {
    pub source: &'a PostgresSource,
    pub role: &'a str,
    pub publication: &'a Publication,
    pub types: &'a Types<'a>,
}

impl Admission<'_> {
    /// `tree` is the table, then its partitions.
    pub fn admit(&self, tree: &[Relation]) -> Result<Fingerprint, Finding> {
        let table = &tree[0];
        if !self.publication.complete {
            return Err(partial_publication(&self.source.publication, Severity::RefusesTable));
        }
        tree.iter().try_for_each(check_logged)?;
        let listed = table.listing.as_ref().and_then(|listing| listing.columns.as_ref());
        let published: Vec<&Attribute> =
            table.attributes.iter().filter(|a| self.is_published(a, listed)).collect();
        check_names(table, &published)?;
        self.check_access(table, &published)?;

        let index = match self.source.keys.get(&table.name()) {
            Some(name) => named_index(table, name)?,
            None => key_index(table)?,
        };
        let key = table.columns_of(index);
        tree[1..].iter().try_for_each(|partition| self.check_partition(table, partition, &key))?;
        self.check_streamed(&tree[1..])?;
        let place = |column: &&Attribute| match published
            .iter()
            .position(|other| other.number == column.number)
        {
            Some(place) => Ok(place as u32),
            None => Err(refusal(format!(
                "its key column {} is not published. Choose another key, or if consumers may see \
                 that column and it is not generated, add it to the publication's column list",
                quote_ident(&column.name)
            ))),
        };

        let types = self.types.closure(published.iter().map(|column| column.type_oid));
        let composites = types.iter().filter(|entry| !entry.parts.is_empty());
        let labels = types.iter().flat_map(|entry| entry.labels.iter().cloned());
        let listing = table.listing.as_ref();
        Ok(Fingerprint {
            oid: table.oid,
            partitioned: table.kind == 'p',
            membership: format!(
                "{} {:?} {:?}",
                self.publication.oid,
                listing.map(|l| l.oid),
                table.schema_listing
            ),
            filtered: listing.is_some_and(|listing| listing.filtered),
            key: key.iter().map(place).collect::<Result<_, _>>()?,
            key_constraint: index.constraint_oid,
            reordered: tree[1..].iter().filter_map(|part| reordering(part, &published)).collect(),
            columns: published.iter().map(|attribute| self.column(tree, attribute)).collect(),
            last_attribute: table.attributes.last().map_or(0, |attribute| attribute.number),
            dropped: table
                .attributes
                .iter()
                .filter(|attribute| attribute.dropped && listed.is_none())
                .count(),
            type_definitions: composites
                .map(|entry| (entry.oid, format!("{:?}", entry.parts)))
                .chain(labels)
                .collect(),
            name_versions: types
                .iter()
                .flat_map(|entry| entry.name_versions.iter().cloned())
                .collect(),
            storage: tree.iter().map(|relation| (relation.oid, relation.storage.clone())).collect(),
            attachments: tree.iter().filter_map(attachment).collect(),
            publication_changed_by: self.publication.changed_by.clone(),
            mark: Some(table.schema_mark + tree.iter().map(|relation| relation.mark).sum::<i64>()),
            columns_mark: Some(tree.iter().flat_map(|relation| relation.columns_mark).sum()),
            toasts: tree.iter().filter_map(toast).collect(),
            unlistings: Default::default(),
        })
    }

    fn is_published(&self, attribute: &Attribute, listed: Option<&Vec<i16>>) -> bool {
        let streamed = attribute.generated.is_empty()
            || (attribute.generated == "s" && self.publication.generated);
        !attribute.dropped && listed.map_or(streamed, |numbers| numbers.contains(&attribute.number))
    }

    fn column(&self, tree: &[Relation], attribute: &Attribute) -> Column {
        let (kind, array) = self.types.kind(attribute.type_oid);
        let name = attribute.name.clone();
        let type_name = attribute.type_name.clone();
        // A partitioned table has no rows of its own: the default is recorded with its partitions.
        let backfilled = tree
            .iter()
            .flat_map(|relation| &relation.attributes)
            .any(|a| a.name == name && a.backfilled);
        let described =
            pb::Column { name, type_name, kind: kind.into(), array, loose: attribute.loose };
        Column { number: attribute.number, type_oid: attribute.type_oid, backfilled, described }
    }

    fn check_access(&self, table: &Relation, published: &[&Attribute]) -> Result<(), Finding> {
        let name = table.name();
        let role = quote_ident(self.role);
        let is_denied = |column: &Attribute| column.readable == Some(false);
        let (denied, granted): (Vec<&Attribute>, Vec<_>) =
            published.iter().partition(|column| is_denied(column));
        let has_column_grants = table.attributes.iter().any(|a| !a.dropped && !is_denied(a));
        let grant = |problem: &str, privilege: String| match table.listing {
            Some(_) => {
                fixable(format!("role {role} {problem}"), format!("GRANT {privilege} TO {role}"))
            }
            None => refusal(format!(
                "role {role} {problem}, and the publication has it only among all tables, or all \
                 of a schema. If consumers may see every column and row of it, grant the role that right"
            )),
        };
        if !table.schema_usable {
            let schema = quote_ident(name.schema());
            Err(grant("may not use its schema", format!("USAGE ON SCHEMA {schema}")))
        } else if !denied.is_empty() && has_column_grants {
            let problem = format!(
                "role {role} may read only some of its columns, and not {}. Publish only those that \
                 consumers may see, and let the role read those",
                column_list(&denied)
            );
            Err(match self.column_list_sql(table, &granted) {
                Some(sql) => fixable(problem, sql),
                None => refusal(problem),
            })
        } else if !denied.is_empty() && table.has_parent {
            Err(refusal(format!(
                "role {role} may not read it. A grant on it would serve what its parent's grants, \
                 policies, column list and filter hide, so grant only what consumers may see, and publish only that"
            )))
        } else if !denied.is_empty() {
            let is_whole = table.listing.as_ref().is_none_or(|listing| listing.columns.is_none());
            let columns =
                if is_whole { String::new() } else { format!(" ({})", column_list(&denied)) };
            Err(grant("may not read it", format!("SELECT{columns} ON {}", name.quoted())))
        } else if table.hidden_rows {
            Err(refusal(format!(
                "row-level security would hide rows from the snapshot but not from the stream. \
                 With BYPASSRLS, role {role} serves every published row of every table, whatever \
                 the policies say. Give it that only once row filters hide what consumers must not see"
            )))
        } else {
            Ok(())
        }
    }

    /// The SQL that publishes only `columns`, unless PostgreSQL would refuse it or later writes.
    fn column_list_sql(&self, table: &Relation, columns: &[&Attribute]) -> Option<String> {
        let listing = table.listing.as_ref().filter(|_| self.publication.has_column_lists)?;
        let is_kept = |number: &i16| columns.iter().any(|column| column.number == *number);
        let keeps_identity = table.identity_index()?.columns.iter().all(is_kept);
        let alter = format!("ALTER PUBLICATION {}", quote_ident(&self.source.publication));
        let name = table.name().quoted();
        // Printing the filter would lock the table.
        let filter = if listing.filtered { " WHERE (its_row_filter)" } else { "" };
        (keeps_identity && table.kind == 'r').then(|| {
            format!(
                "BEGIN; {alter} DROP TABLE ONLY {name}; {alter} ADD TABLE ONLY {name} ({}){filter}; COMMIT",
                column_list(columns)
            )
        })
    }

    /// PostgreSQL 14's stream misses attaching and detaching, so neither may change what is published.
    pub fn check_streamed(&self, partitions: &[Relation]) -> Result<(), Finding> {
        let Publication { follows_attachment, via_root, all_tables, .. } = *self.publication;
        let publication = quote_ident(&self.source.publication);
        let unlisted = partitions.iter().filter(|part| part.kind == 'r' && part.listing.is_none());
        let unlisted: Vec<String> = unlisted.map(|part| part.name().quoted()).collect();
        if follows_attachment {
            Ok(())
        } else if via_root {
            Err(fixable(
                "PostgreSQL 14 can send a detached partition's changes as its old root's",
                format!("ALTER PUBLICATION {publication} SET (publish_via_partition_root = false)"),
            ))
        } else if !all_tables && !unlisted.is_empty() {
            Err(fixable(
                "PostgreSQL 14 can leave out the changes of a partition that is published only \
                 through its root",
                format!("ALTER PUBLICATION {publication} ADD TABLE {}", unlisted.join(", ")),
            ))
        } else {
            Ok(())
        }
    }

    fn check_partition(
        &self,
        table: &Relation,
        partition: &Relation,
        key: &[&Attribute],
    ) -> Result<(), Finding> {
        let name = partition.name().quoted();
        let narrowed = partition
            .listing
            .as_ref()
            .is_some_and(|listing| listing.filtered || listing.columns.is_some());
        if narrowed && !self.publication.via_root {
            return Err(refusal(format!(
                "its partition {name} has a filter or column list of its own. Publish {} with a \
                 filter and list that hide as much, in the transaction that sets publish_via_partition_root",
                table.name()
            )));
        }
        let differs = |own: &&Attribute| {
            let is_same = |root: &&Attribute| root.name == own.name && !root.dropped;
            let root = table.attributes.iter().find(is_same);
            root.is_some_and(|root| self.is_published(root, None) != self.is_published(own, None))
        };
        if let Some(column) = partition.attributes.iter().find(differs)
            && !self.publication.via_root
        {
            let column = quote_ident(&column.name);
            return Err(refusal(format!(
                "column {column} is generated in only one of {} and its partition {name}, so their \
                 changes have different columns. Remove that with ALTER COLUMN {column} DROP EXPRESSION",
                table.name()
            )));
        }
        let has_key = |index: &&Index| {
            let columns = partition.columns_of(index);
            key.iter().all(|wanted| columns.iter().any(|column| column.name == wanted.name))
        };
        if partition.kind == 'p'
            || partition.identity == 'f'
            || partition.identity_index().filter(has_key).is_some()
        {
            return Ok(());
        }
        let fitting =
            partition.indexes.iter().filter(|index| partition.can_key(index)).find(has_key);
        let identity = identity_clause(fitting);
        Err(fixable(
            format!("its partition {name} does not log the key of {}", table.name()),
            format!("ALTER TABLE {name} REPLICA IDENTITY {identity}"),
        ))
    }
}

fn refusal(problem: String) -> Finding {
    Severity::RefusesTable.of(problem)
}

fn fixable(problem: impl Display, sql: String) -> Finding {
    refusal(format!("{problem}. Run:")).sql([sql])
}

fn column_list(columns: &[&Attribute]) -> String {
    Vec::from_iter(columns.iter().map(|column| quote_ident(&column.name))).join(", ")
}

/// What follows `REPLICA IDENTITY`.
pub fn identity_clause(index: Option<&Index>) -> String {
    index.map_or("FULL".into(), |index| format!("USING INDEX {}", quote_ident(&index.name)))
}

fn attachment(partition: &Relation) -> Option<(u32, Attachment)> {
    let by = partition.attach_xids.clone();
    let published_alone = partition.published_alone;
    (!by.is_empty()).then_some((partition.oid, Attachment { by, published_alone }))
}

/// A relation that the publication names cannot be made unlogged.
fn toast(relation: &Relation) -> Option<(u32, Toast)> {
    let toast = Toast { oid: relation.toast, is_alone: relation.toast_is_alone == Some(true) };
    relation.listing.is_none().then_some((relation.oid, toast))
}

fn reordering(partition: &Relation, published: &[&Attribute]) -> Option<(u32, Vec<usize>)> {
    let names = || published.iter().map(|column| &column.name);
    let own = partition.attributes.iter().map(|attribute| &attribute.name);
    let sent: Vec<&String> = own.filter(|own| names().any(|name| name == *own)).collect();
    let place = |name| sent.iter().position(|sent| *sent == name);
    let places: Vec<usize> = names().map(place).collect::<Option<_>>()?;
    (!places.is_sorted()).then_some((partition.oid, places))
}

/// Bytes in names that have no UTF-8 have been replaced by now, so no query could use them.
fn check_names(table: &Relation, published: &[&Attribute]) -> Result<(), Finding> {
    let name = table.name();
    let columns = published.iter().map(|column| column.name.as_str());
    let mut names = [name.schema(), name.name()].into_iter().chain(columns);
    match names.find(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
        Some(bad) => Err(refusal(format!("the name {} is not UTF-8. Rename it", quote_ident(bad)))),
        None => Ok(()),
    }
}

fn check_logged(relation: &Relation) -> Result<(), Finding> {
    let name = relation.name().quoted();
    match relation.kind {
        'f' => Err(refusal(format!(
            "its partition {name} is a foreign table, whose changes are not in the WAL. Detach it"
        ))),
        'r' if !relation.logged => Err(fixable(
            format!("{name} is unlogged, so its changes are not in the WAL"),
            format!("ALTER TABLE {name} SET LOGGED"),
        )),
        _ => Ok(()),
    }
}

fn named_index<'a>(table: &'a Relation, wanted: &str) -> Result<&'a Index, Finding> {
    let name = table.name().quoted();
    let quoted = quote_ident(wanted);
    let Some(index) =
        table.indexes.iter().find(|index| index.name == wanted && table.can_key(index))
    else {
        return Err(fixable(
            format!(
                "--key-index names {quoted}, but it has no such index that is unique, immediate and on whole NOT NULL columns"
            ),
            format!("CREATE UNIQUE INDEX {quoted} ON {name} (its_key_columns)"),
        ));
    };
    if table.identity == 'f'
        || table.identity_index().is_some_and(|identity| identity.name == wanted)
    {
        return Ok(index);
    }
    Err(fixable(
        format!("--key-index names {quoted}, whose columns its updates and deletes do not carry"),
        format!("ALTER TABLE {name} REPLICA IDENTITY USING INDEX {quoted}"),
    ))
}

fn key_index(table: &Relation) -> Result<&Index, Finding> {
    let name = table.name().quoted();
    let best = table.best_index();
    if let Some(index) = if table.identity == 'f' { best } else { table.identity_index() } {
        return Ok(index);
    }
    Err(match (best, table.indexes.iter().find(|index| index.primary)) {
        (Some(index), _) => fixable(
            "it has no replica identity, so its updates and deletes carry no key",
            format!("ALTER TABLE {name} REPLICA IDENTITY USING INDEX {}", quote_ident(&index.name)),
        ),
        (None, Some(primary)) => {
            let columns: Vec<_> =
                table.columns_of(primary).iter().map(|column| quote_ident(&column.name)).collect();
            fixable(
                "its primary key is deferrable, so two rows may share a key for a while",
                format!(
                    "ALTER TABLE {name} DROP CONSTRAINT {}, ADD PRIMARY KEY ({})",
                    quote_ident(&primary.name),
                    columns.join(", ")
                ),
            )
        }
        (None, None) => fixable(
            "it has no primary key",
            format!("ALTER TABLE {name} ADD PRIMARY KEY (its_key_columns)"),
        ),
    })
}
