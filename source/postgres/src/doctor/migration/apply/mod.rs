//! What one statement does to the model, and to the rows of published tables.
//!
//! A kind of statement is free only if it is listed here. Any other is not judged.

mod access;
mod alter;
mod columns;
mod create;
mod indexes;
mod objects;
mod publication;
mod queries;
mod storage;
mod types;

use pg_query::NodeEnum;
use pg_query::protobuf::RangeVar;

use super::model::{Column, Model, Oid};
use super::syntax::Name;
use super::verdict::{Cost, Effect};

/// A cost to a published table's rows, which its standing does not show.
#[derive(Clone)]
pub struct Note {
    pub root: Oid,
    pub cost: Cost,
    pub reason: String,
}

pub struct Outcome {
    /// `None` if PostgreSQL would refuse the statement.
    pub model: Option<Model>,
    pub notes: Vec<Note>,
    /// What fails, or could not be judged.
    pub problems: Vec<Effect>,
    /// It set the role or the search path for longer than its transaction.
    pub changes_session: bool,
}

struct Run {
    model: Model,
    notes: Vec<Note>,
    problems: Vec<Effect>,
    changes_session: bool,
}

type Applied<T = ()> = Result<T, Effect>;

fn unknown<T>(reason: impl ToString) -> Applied<T> {
    Err(Cost::NotJudged.because(reason))
}

fn unsupported<T>() -> Applied<T> {
    unknown("watchd does not know what this kind of statement does")
}

fn fails<T>(reason: impl ToString) -> Applied<T> {
    Err(Cost::Fails.because(reason))
}

fn missing(what: impl std::fmt::Display) -> Effect {
    Cost::NotJudged.because(format!(
        "there is no {what}. Check that the database has every earlier migration, and not this one"
    ))
}

pub fn apply(model: Model, statement: &NodeEnum) -> Outcome {
    let mut run = Run { model, notes: Vec::new(), problems: Vec::new(), changes_session: false };
    run.attempt(|run| run.statement(statement));
    let Run { model, notes, problems, changes_session } = run;
    let is_refused = problems.iter().any(|problem| problem.cost == Cost::Fails);
    Outcome { model: (!is_refused).then_some(model), notes, problems, changes_session }
}

impl Run {
    /// A part that cannot be judged does not hide what the others do.
    fn attempt(&mut self, part: impl FnOnce(&mut Self) -> Applied) {
        if let Err(problem) = part(self)
            && !self.problems.contains(&problem)
        {
            self.problems.push(problem);
        }
    }

    fn statement(&mut self, statement: &NodeEnum) -> Applied {
        use NodeEnum::*;
        match statement {
            SelectStmt(select) if select.into_clause.is_some() => {
                self.create_table_as(select.into_clause.as_deref(), Some(statement), false)
            }
            SelectStmt(_) | InsertStmt(_) | UpdateStmt(_) | DeleteStmt(_) | MergeStmt(_) => {
                self.query(statement)
            }
            CopyStmt(copy) => self.copy(copy),
            TruncateStmt(truncate) => self.truncate(truncate),
            VacuumStmt(vacuum) => self.vacuum(vacuum),
            ClusterStmt(cluster) => self.copy_named(cluster.relation.as_ref()),
            VariableSetStmt(set) => self.set(set),
            DoStmt(_) => unknown("only running a DO block shows what it does"),
            CallStmt(_) => unknown("only running a procedure shows what it does"),
            LockStmt(_)
            | ConstraintsSetStmt(_)
            | VariableShowStmt(_)
            | NotifyStmt(_)
            | CheckPointStmt(_)
            | CommentStmt(_) => Ok(()),
            _ => {
                self.note_naming_columns();
                self.definition(statement)
            }
        }
    }

    fn definition(&mut self, statement: &NodeEnum) -> Applied {
        use NodeEnum::*;
        match statement {
            AlterTableStmt(alter) => self.alter_table(alter),
            CreateStmt(create) => self.create_table(create, 'r'),
            CreateForeignTableStmt(foreign) => {
                foreign.base_stmt.iter().try_for_each(|create| self.create_table(create, 'f'))
            }
            CreateTableAsStmt(create) => self.create_table_or_view_as(create),
            IndexStmt(index) => self.create_index(index),
            ReindexStmt(reindex) => self.reindex(reindex),
            DropStmt(drop) => self.drop_objects(drop),
            RenameStmt(rename) => self.rename(rename),
            AlterObjectSchemaStmt(alter) => self.set_schema(alter),
            AlterOwnerStmt(alter) => self.set_owner(alter),
            CreateSchemaStmt(create) => self.create_schema(create),
            CreateExtensionStmt(_) => self.create_extension(),
            CreatePublicationStmt(create) => self.create_publication(create),
            AlterPublicationStmt(alter) => self.alter_publication(alter),
            GrantStmt(grant) => self.grant(grant),
            AlterDefaultPrivilegesStmt(alter) => self.alter_default_privileges(alter),
            CreateEnumStmt(create) => {
                self.create_type(Name::of(&create.type_name), Default::default())
            }
            CreateDomainStmt(create) => self.create_domain(create),
            CompositeTypeStmt(create) => self.create_composite(create),
            AlterEnumStmt(alter) => self.alter_enum(alter),
            AlterDomainStmt(alter) => self.alter_domain(alter),
            CreateFunctionStmt(create) => self.create_function(create),
            AlterFunctionStmt(alter) => self.alter_function(alter),
            CreateSeqStmt(_)
            | AlterSeqStmt(_)
            | ViewStmt(_)
            | RefreshMatViewStmt(_)
            | CreateTrigStmt(_)
            | RuleStmt(_)
            | CreatePolicyStmt(_)
            | AlterPolicyStmt(_)
            | CreateStatsStmt(_)
            | AlterStatsStmt(_)
            | CreateRoleStmt(_)
            | DefineStmt(_) => Ok(()),
            _ => unsupported(),
        }
    }

    fn table(&self, name: &Name) -> Applied<Oid> {
        self.model.find_table(name).ok_or_else(|| missing(format!("table {name}")))
    }

    fn relation(&self, relation: Option<&RangeVar>) -> Applied<Oid> {
        self.table(&Name::of_relation(relation))
    }

    /// With the tables below it, unless it is written with ONLY.
    fn relations(&self, relation: Option<&RangeVar>) -> Applied<Vec<Oid>> {
        let oid = self.relation(relation)?;
        Ok(if relation.is_some_and(|it| it.inh) { self.model.family(oid) } else { vec![oid] })
    }

    fn column(&self, oid: Oid, name: &str) -> Applied<Column> {
        let table = self.model.table(oid);
        let column = table.column(name).cloned();
        column.ok_or_else(|| missing(format!("column {name} in {}", table.full_name())))
    }

    /// Where an object of this name is created.
    fn schema_for(&self, name: &Name) -> Applied<String> {
        let schema = name.schema.as_deref().or(self.model.path().next());
        let schema = schema.filter(|schema| self.model.schemas.contains_key(*schema));
        schema.map(String::from).ok_or_else(|| missing(format!("schema for {name}")))
    }

    fn note(&mut self, oid: Oid, cost: Cost, reason: impl ToString) {
        let root = self.model.root(oid);
        self.notes.extend(root.map(|root| Note { root, cost, reason: reason.to_string() }));
    }

    /// Only if the table is served under its own name, with that column.
    fn note_column(&mut self, oid: Oid, name: &str, cost: Cost, what: &str) {
        let table = self.model.table(oid);
        let is_published = table.column(name).is_some_and(|it| self.model.publishes(table, it));
        if is_published && self.model.root(oid) == Some(oid) {
            self.note(oid, cost, format!("column {name} {what}"));
        }
    }
}
