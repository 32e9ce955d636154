//! Statements on watchd's publication. Those on any other cost nothing.

use std::collections::{BTreeMap, BTreeSet};

use pg_query::Node;
use pg_query::protobuf::{
    AlterPublicationAction, AlterPublicationStmt, CreatePublicationStmt, PublicationObjSpecType,
    PublicationTable,
};

use super::{Applied, Oid, Run, fails, missing, unknown};
use crate::doctor::migration::model::{Listing, Publication};
use crate::doctor::migration::syntax::{Tree, each, is_on, option, strings, text};

/// The tables and schemas that a statement names.
#[derive(Default)]
struct Members {
    tables: BTreeMap<Oid, Listing>,
    schemas: BTreeSet<String>,
}

impl Run {
    fn own_publication(&mut self, name: &str) -> Option<&mut Publication> {
        self.model.publication.as_mut().filter(|_| name == self.model.publication_name)
    }

    pub(super) fn create_publication(&mut self, create: &CreatePublicationStmt) -> Applied {
        if create.pubname != self.model.publication_name {
            return Ok(());
        }
        if self.model.publication.is_some() {
            return unknown(
                "the publication is there already. Check that the migration has not run",
            );
        }
        let oid = self.model.new_oid();
        let all_tables = create.for_all_tables;
        let mut publication =
            Publication { oid, all_tables, complete: true, ..Publication::default() };
        set_options(&mut publication, &create.options);
        self.model.publication = Some(publication);
        let members = self.members(&create.pubobjects)?;
        self.add_members(members)
    }

    pub(super) fn alter_publication(&mut self, alter: &AlterPublicationStmt) -> Applied {
        let Some(publication) = self.own_publication(&alter.pubname) else { return Ok(()) };
        if !alter.options.is_empty() {
            set_options(publication, &alter.options);
            return Ok(());
        }
        if publication.all_tables {
            return fails("a publication FOR ALL TABLES has no list of tables");
        }
        let mut members = self.members(&alter.pubobjects)?;
        match alter.action() {
            AlterPublicationAction::ApDropObjects => {
                self.remove_members(
                    |oid| members.tables.contains_key(&oid),
                    |it| members.schemas.contains(it),
                );
                Ok(())
            }
            AlterPublicationAction::ApSetObjects => {
                let kept = self.take_unchanged(&mut members);
                self.remove_members(|oid| !kept.contains(&oid), |it| !members.schemas.contains(it));
                self.add_members(members)
            }
            _ => self.add_members(members),
        }
    }

    /// SET leaves a table's entry alone if its column list and filter are the same.
    fn take_unchanged(&mut self, members: &mut Members) -> BTreeSet<Oid> {
        let is_unchanged = |oid: &Oid, new: &mut Listing| {
            let old = self.model.table(*oid).listing.as_ref();
            old.is_some_and(|old| old.columns == new.columns && old.filter == new.filter)
        };
        let kept = BTreeMap::from_iter(members.tables.extract_if(.., is_unchanged));
        for (oid, _) in kept.iter().filter(|(_, listing)| listing.filter.is_some()) {
            // Printing the present filter would lock the table.
            let name = self.model.table(*oid).full_name();
            self.attempt(|_| {
                unknown(format!("{name} has a gap unless its row filter is the same as before"))
            });
        }
        kept.into_keys().collect()
    }

    fn members(&mut self, objects: &[Node]) -> Applied<Members> {
        let mut members = Members::default();
        for object in each!(PublicationObjSpec in objects) {
            if let Some(table) = &object.pubtable {
                // Tables that inherit get entries of their own. Partitions do not.
                let mut tables = self.relations(table.relation.as_ref())?;
                if self.model.table(tables[0]).kind == 'p' {
                    tables.truncate(1);
                }
                for oid in tables {
                    members.tables.insert(oid, self.listing(oid, table)?);
                }
            } else if object.pubobjtype() == PublicationObjSpecType::PublicationobjTablesInCurSchema
            {
                members.schemas.extend(self.model.path().next().map(String::from));
            } else {
                members.schemas.insert(object.name.clone());
            }
        }
        Ok(members)
    }

    fn listing(&mut self, oid: Oid, table: &PublicationTable) -> Applied<Listing> {
        let numbers = |names: Vec<String>| {
            let numbers = names.iter().map(|name| Ok(self.column(oid, name)?.number));
            numbers.collect::<Applied<BTreeSet<i16>>>().map(Vec::from_iter)
        };
        let columns = Some(numbers(strings(&table.columns))?).filter(|it| !it.is_empty());
        let filter =
            table.where_clause.as_ref().map(|it| numbers(Tree::of(it).columns())).transpose()?;
        if self.model.major == 14 && (columns.is_some() || filter.is_some()) {
            return fails("column lists and row filters came with PostgreSQL 15");
        }
        Ok(Listing { oid: self.model.new_oid(), columns, filter })
    }

    fn add_members(&mut self, members: Members) -> Applied {
        for (oid, listing) in members.tables {
            let table = self.model.table_mut(oid);
            if table.listing.replace(listing).is_some() {
                return fails(format!("the publication has {} already", table.full_name()));
            } else if !table.logged {
                return fails(format!(
                    "{} is unlogged, so it cannot be published",
                    table.full_name()
                ));
            }
        }
        for name in members.schemas {
            let oid = self.model.new_oid();
            let schema = self.model.schemas.get_mut(&name);
            schema.ok_or_else(|| missing(format!("schema {name}")))?.listing.get_or_insert(oid);
        }
        Ok(())
    }

    fn remove_members(
        &mut self,
        has_table: impl Fn(Oid) -> bool,
        has_schema: impl Fn(&String) -> bool,
    ) {
        for oid in self.model.tables_where(|table| table.listing.is_some()) {
            if has_table(oid) {
                self.model.table_mut(oid).listing = None;
            }
        }
        for (name, schema) in &mut self.model.schemas {
            schema.listing.take_if(|_| has_schema(name));
        }
    }

    pub(super) fn drop_publication(&mut self, name: &str) {
        if self.own_publication(name).is_some() {
            self.model.publication = None;
            self.remove_members(|_| true, |_| true);
        }
    }

    pub(super) fn rename_publication(&mut self, name: &str, new_name: &str) -> Applied {
        self.drop_publication(name);
        if new_name == self.model.publication_name {
            return unknown(
                "another publication takes the name of watchd's, which is at least a gap for every table",
            );
        }
        Ok(())
    }

    pub(super) fn touch_publication(&mut self, name: &str) {
        self.own_publication(name).into_iter().for_each(|publication| publication.changes += 1);
    }
}

fn set_options(publication: &mut Publication, options: &[Node]) {
    publication.changes += 1;
    if let Some(publish) = option(options, "publish") {
        let kinds = text(publish.arg.as_deref()).unwrap_or_default().to_lowercase();
        publication.complete =
            ["insert", "update", "delete", "truncate"].iter().all(|it| kinds.contains(it));
    }
    publication.via_root =
        option(options, "publish_via_partition_root").map_or(publication.via_root, is_on);
    publication.generated =
        option(options, "publish_generated_columns").map_or(publication.generated, is_on);
}
