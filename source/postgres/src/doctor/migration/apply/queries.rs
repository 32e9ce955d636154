//! Statements that write rows or set up the session.

use pg_query::NodeEnum;
use pg_query::protobuf::{CopyStmt, VariableSetKind, VariableSetStmt};

use super::{Applied, Cost, Run, unknown};
use crate::doctor::migration::model::{Function, parse_search_path};
use crate::doctor::migration::syntax::{Tree, each, inner, strings, text};

const EVENTS: &str = "each row that it writes is an event";

impl Run {
    pub(super) fn query(&mut self, query: &NodeEnum) -> Applied {
        let tree = Tree::of(query);
        for name in tree.written_tables() {
            self.attempt(|run| {
                for oid in run.model.family(run.table(&name)?) {
                    run.note(oid, Cost::Events, EVENTS);
                }
                Ok(())
            });
        }
        if let NodeEnum::SelectStmt(select) = query {
            self.follow_set_config(&select.target_list);
        }
        self.check_calls(&tree)
    }

    /// Only a volatile function can run DDL, or write.
    fn check_calls(&self, tree: &Tree) -> Applied {
        let may_write = |it: &&Function| it.is_volatile && !(it.is_compiled && is_inert(it));
        for name in tree.functions() {
            if self.overloads(&name)?.iter().any(may_write) {
                return unknown(format!("only running the function {name} shows what it does"));
            }
        }
        Ok(())
    }

    /// pg_dump sets the search path this way.
    fn follow_set_config(&mut self, targets: &[pg_query::Node]) {
        for target in each!(ResTarget in targets) {
            if let Some(NodeEnum::FuncCall(call)) = inner(target.val.as_deref())
                && strings(&call.funcname).last().is_some_and(|name| name == "set_config")
                && let [setting, value, ..] = &strings(&call.args)[..]
                && setting == "search_path"
            {
                self.model.session.search_path = parse_search_path(value);
                self.changes_session = true;
            }
        }
    }

    pub(super) fn set(&mut self, set: &VariableSetStmt) -> Applied {
        let first = self.model.first_session();
        let session = &mut self.model.session;
        let is_reset = set.kind() != VariableSetKind::VarSetValue;
        let role = text(set.args.first()).filter(|role| role != "none");
        match set.name.as_str() {
            "search_path" if !is_reset => session.search_path = strings(&set.args),
            "search_path" => session.search_path = first.search_path,
            "role" | "session_authorization" => session.role = role.unwrap_or(first.role),
            _ if set.kind() == VariableSetKind::VarResetAll => {
                session.search_path = first.search_path
            }
            _ => return Ok(()),
        }
        self.changes_session = !set.is_local;
        Ok(())
    }

    pub(super) fn copy(&mut self, copy: &CopyStmt) -> Applied {
        if copy.is_from {
            self.note(self.relation(copy.relation.as_ref())?, Cost::Events, EVENTS);
        }
        inner(copy.query.as_deref()).map_or(Ok(()), |query| self.query(query))
    }
}

/// Extensions have compiled functions that run DDL, such as `dblink_exec` and `create_hypertable`.
fn is_inert(function: &Function) -> bool {
    function.schema == "pg_catalog"
        || ["uuid_generate_", "gen_random_", "gen_salt"]
            .iter()
            .any(|it| function.name.starts_with(it))
}
