//! The clauses of ALTER TABLE.

use watchd_proto::TableName;
use watchd_proto::pb::Missed;

use super::tokens::{Dialect, Token, Tokens};

#[derive(Clone, Debug, PartialEq)]
pub enum Clause {
    Add(String, Initial),
    Drop(String),
    Rename(String, String),
    /// It is defined anew. In strict mode that fails rather than change a value.
    Modify {
        column: String,
        is_strict: bool,
    },
    SetDefault(String),
    /// A foreign key that changes this table's rows.
    AddCascade,
    /// Or an index. The primary key is named PRIMARY.
    DropConstraint(String),
    /// Rows may have changed with no event, for this reason.
    Rewrite(&'static str, Missed),
    /// If it copies the table, it sets the dates that its session does not accept to zero.
    MayZeroDates,
    /// Whatever has this name afterwards is another table.
    Replace,
}

/// What a new column has in the rows that were there before it.
#[derive(Clone, Debug, PartialEq)]
pub enum Initial {
    /// NULL if that is allowed, and otherwise the type's zero.
    Implicit,
    Number(String),
    Text(String),
    Bit(bool),
    Unknown,
}

/// What ADD and DROP may be followed by, besides a column.
const CONSTRAINTS: [&str; 10] = [
    "PRIMARY",
    "INDEX",
    "KEY",
    "UNIQUE",
    "FULLTEXT",
    "SPATIAL",
    "CONSTRAINT",
    "FOREIGN KEY",
    "CHECK",
    "PARTITION",
];

pub fn parse(mut tokens: Tokens<'_>, dialect: &Dialect) -> Option<Vec<(TableName, Vec<Clause>)>> {
    let mut tables = vec![(tokens.table(dialect)?, Vec::new())];
    let mut clauses = Vec::new();
    for mut part in tokens.list() {
        let whole = part;
        if part.take("ADD") {
            parse_add(part, &mut clauses)?;
        } else if part.take("DROP PARTITION") || part.take("TRUNCATE PARTITION") {
            clauses.push(Clause::Rewrite("a partition was dropped or truncated", Missed::Updates));
            break;
        } else if part.take("REORGANIZE PARTITION") {
            // Rows that fit none of the new partitions are dropped.
            clauses.push(Clause::Rewrite("its partitions were reorganized", Missed::Updates));
            break;
        } else if part.take_any(&["ANALYZE PARTITION", "OPTIMIZE PARTITION", "REBUILD PARTITION"])
            || part.take("ORDER BY")
        {
            // The rest is a list of names.
            break;
        } else if part.take("EXCHANGE PARTITION") {
            let exchanged = Clause::Rewrite("a partition was exchanged", Missed::Any);
            tables.push((part.after("WITH TABLE")?.table(dialect)?, vec![exchanged.clone()]));
            clauses.push(exchanged);
        } else if part.take_any(&["DISCARD", "IMPORT"]) {
            clauses.push(Clause::Rewrite("a tablespace was discarded or imported", Missed::Any));
            break;
        } else if part.take("CONVERT TO") {
            clauses.push(Clause::Rewrite("its character set was converted", Missed::Unspecified));
        } else if part.take("DROP") {
            clauses.push(parse_drop(part)?);
        } else if part.take("RENAME COLUMN") {
            clauses.push(Clause::Rename(part.name()?, part.after("TO")?.name()?));
        } else if part.take_any(&["RENAME INDEX", "RENAME KEY"]) {
        } else if part.take("RENAME") {
            part.take_any(&["TO", "AS"]);
            part.take_symbol('=');
            let new = part.table(dialect)?;
            if new != tables[0].0 {
                tables.push((new, vec![Clause::Replace]));
                clauses.push(Clause::Replace);
            }
        } else if part.take_any(&["CHANGE", "MODIFY"]) {
            part.take("COLUMN");
            let column = part.name()?;
            // MODIFY finds the column in any case, and gives it the name as it is spelled here.
            let name = if whole.0[0].is("CHANGE") { part.name()? } else { column.clone() };
            clauses.push(Clause::Rename(column.clone(), name));
            clauses.push(Clause::Modify { column, is_strict: dialect.is_strict });
        } else if part.take("ALTER") {
            part.take("COLUMN");
            clauses.push(Clause::SetDefault(part.name()?));
        } else if let Some(mut engine) = part.after("ENGINE") {
            engine.take_symbol('=');
            let is_innodb = |it: &Token| matches!(it, Token::Word(name) | Token::Name(name) | Token::Text(name) if name.eq_ignore_ascii_case("InnoDB"));
            clauses.extend((!is_innodb(engine.0.first()?)).then_some(Clause::Replace));
        }
    }
    let is_copy = tokens.0.iter().any(|it| it.is("COPY"))
        || clauses.iter().any(|it| matches!(it, Clause::Modify { .. }));
    if !dialect.is_strict && (dialect.refuses_zeros || is_copy) {
        clauses.push(Clause::MayZeroDates);
    }
    tables[0].1 = clauses;
    Some(tables)
}

fn parse_add(mut tokens: Tokens<'_>, clauses: &mut Vec<Clause>) -> Option<()> {
    tokens.take("COLUMN");
    for mut element in tokens.take_group().map_or(vec![tokens], Tokens::list) {
        if element.has_any(&["CASCADE", "SET NULL"]) {
            clauses.push(Clause::AddCascade);
        }
        if !element.take_any(&CONSTRAINTS) {
            clauses.push(Clause::Add(element.name()?, parse_initial(element)));
        }
    }
    Some(())
}

fn parse_drop(mut tokens: Tokens<'_>) -> Option<Clause> {
    Some(if tokens.take("PRIMARY KEY") {
        Clause::DropConstraint("PRIMARY".into())
    } else if tokens.take_any(&CONSTRAINTS) {
        Clause::DropConstraint(tokens.name()?)
    } else {
        tokens.take("COLUMN");
        Clause::Drop(tokens.name()?)
    })
}

/// From a column's definition.
fn parse_initial(definition: Tokens<'_>) -> Initial {
    use Token::{Symbol, Text, Word};
    if definition.has_any(&["AS", "AUTO_INCREMENT", "SERIAL"]) {
        return Initial::Unknown;
    }
    let Some(mut value) = definition.after("DEFAULT") else { return Initial::Implicit };
    if value.after("DEFAULT").is_some() {
        return Initial::Unknown;
    }
    let sign = if value.take_symbol('-') { "-" } else { "" };
    let is_digits = |word: &str| word.bytes().all(|it| it.is_ascii_digit());
    match value.0 {
        [word, ..] if word.is("NULL") => Initial::Implicit,
        [word, ..] if word.is("TRUE") => Initial::Number("1".into()),
        [word, ..] if word.is("FALSE") => Initial::Number("0".into()),
        [Word(whole), Symbol('.'), Word(part), ..] if is_digits(whole) && is_digits(part) => {
            Initial::Number(format!("{sign}{whole}.{part}"))
        }
        [_, Symbol('.'), ..] | [Text(_), Text(_), ..] => Initial::Unknown,
        [Word(whole), ..] if is_digits(whole) => Initial::Number(format!("{sign}{whole}")),
        // As Django spells a boolean.
        [b, Text(bit), ..] if b.is("b") && ["0", "1"].contains(&&**bit) => Initial::Bit(bit == "1"),
        [Text(text), ..] => Initial::Text(text.clone()),
        _ => Initial::Unknown,
    }
}
