//! Reading the parser's trees.

use pg_query::protobuf::{DefElem, RangeVar, a_const};
use pg_query::{Node, NodeEnum};
use serde::Serialize;
use serde_json::Value;

/// The name of an object, as written.
pub struct Name {
    pub schema: Option<String>,
    pub name: String,
}

impl Name {
    pub fn of(parts: &[Node]) -> Self {
        Self::of_parts(strings(parts))
    }

    fn of_parts(mut parts: Vec<String>) -> Self {
        let name = parts.pop().unwrap_or_default();
        Self { schema: parts.pop(), name }
    }

    pub fn of_relation(relation: Option<&RangeVar>) -> Self {
        let schema = relation.map(|it| it.schemaname.clone()).filter(|it| !it.is_empty());
        Self { schema, name: relation.map(|it| it.relname.clone()).unwrap_or_default() }
    }

    /// The grammar has a form of name for each kind of object.
    pub fn of_object(object: Option<&Node>) -> Self {
        match inner(object) {
            Some(NodeEnum::List(list)) => Self::of(&list.items),
            Some(NodeEnum::TypeName(name)) => Self::of(&name.names),
            Some(NodeEnum::ObjectWithArgs(function)) => Self::of(&function.objname),
            Some(NodeEnum::RangeVar(relation)) => Self::of_relation(Some(relation)),
            _ => Self::of_parts(Vec::from_iter(text(object))),
        }
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{schema}."))?;
        f.write_str(&self.name)
    }
}

pub fn inner(node: Option<&Node>) -> Option<&NodeEnum> {
    node?.node.as_ref()
}

/// The nodes of one kind in a list.
macro_rules! each {
    ($kind:ident in $nodes:expr) => {
        $nodes.iter().filter_map(|node| match &node.node {
            Some(pg_query::NodeEnum::$kind(inner)) => Some(inner),
            _ => None,
        })
    };
}
pub(super) use each;

/// A word, or the text of a constant.
pub fn text(node: Option<&Node>) -> Option<String> {
    match inner(node)? {
        NodeEnum::String(word) => Some(word.sval.clone()),
        NodeEnum::Integer(number) => Some(number.ival.to_string()),
        NodeEnum::TypeName(word) => strings(&word.names).pop(),
        NodeEnum::ColumnRef(word) => strings(&word.fields).pop(),
        NodeEnum::AConst(constant) => match constant.val.as_ref()? {
            a_const::Val::Sval(text) => Some(text.sval.clone()),
            a_const::Val::Ival(number) => Some(number.ival.to_string()),
            _ => None,
        },
        _ => None,
    }
}

pub fn strings(nodes: &[Node]) -> Vec<String> {
    nodes.iter().filter_map(|node| text(Some(node))).collect()
}

pub fn option<'a>(options: &'a [Node], name: &str) -> Option<&'a DefElem> {
    each!(DefElem in options).find(|option| option.defname == name).map(|option| &**option)
}

pub fn is_on(option: &DefElem) -> bool {
    let value = text(option.arg.as_deref()).unwrap_or_default().to_lowercase();
    !["false", "off", "0", "none"].contains(&value.as_str())
}

pub fn without_casts(node: Option<&Node>) -> Option<&Node> {
    match inner(node) {
        Some(NodeEnum::TypeCast(cast)) => without_casts(cast.arg.as_deref()),
        _ => node,
    }
}

/// A tree to search. The library's own walk leaves out many kinds of node.
pub struct Tree(Value);

impl Tree {
    pub fn of(node: &impl Serialize) -> Self {
        Self(serde_json::to_value(node).expect("a parse tree is plain data"))
    }

    pub fn functions(&self) -> Vec<Name> {
        self.all("FuncCall").iter().map(|call| dotted_name(&call["funcname"])).collect()
    }

    pub fn columns(&self) -> Vec<String> {
        self.all("ColumnRef").iter().map(|column| dotted_name(&column["fields"]).name).collect()
    }

    pub fn written_tables(&self) -> Vec<Name> {
        let writes = ["InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt"].map(|it| self.all(it));
        let name = |write: &&Value| {
            let parts = ["schemaname", "relname"].map(|part| write["relation"][part].as_str());
            let parts = parts.into_iter().flatten().filter(|part| !part.is_empty());
            Name::of_parts(parts.map(String::from).collect())
        };
        writes.iter().flatten().map(name).collect()
    }

    fn all(&self, kind: &str) -> Vec<&Value> {
        let mut found = Vec::new();
        let mut pending = vec![&self.0];
        while let Some(value) = pending.pop() {
            found.extend(value.get(kind));
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));
        }
        found
    }
}

fn dotted_name(parts: &Value) -> Name {
    let parts = parts.as_array().into_iter().flatten();
    let parts = parts.filter_map(|part| part["node"]["String"]["sval"].as_str());
    Name::of_parts(parts.map(String::from).collect())
}
