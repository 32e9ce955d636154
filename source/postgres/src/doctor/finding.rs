//! One thing that is wrong with a source, and how to fix it.

use std::fmt;

/// From worst to mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// watchd cannot work.
    Blocks,
    /// One table cannot be watched. The others can.
    RefusesTable,
    /// watchd works, but the source or its application may come to harm.
    Warning,
    Hint,
}

/// A problem and its fix, displayed as one line.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub severity: Severity,
    /// If there is SQL, this ends with the words that lead to it.
    pub text: String,
    /// To be run in order, one at a time: some cannot be in a transaction.
    pub sql: Vec<String>,
    /// What to do after the SQL.
    pub then: Option<String>,
}

impl Severity {
    pub(crate) fn of(self, text: impl ToString) -> Finding {
        Finding { severity: self, text: text.to_string(), sql: Vec::new(), then: None }
    }
}

impl Finding {
    pub(crate) fn sql(mut self, sql: impl IntoIterator<Item = String>) -> Self {
        self.sql.extend(sql);
        self
    }

    pub(crate) fn then(self, step: impl Into<String>) -> Self {
        Self { then: Some(step.into()), ..self }
    }

    pub(crate) fn after_restart(self, setting: &str, value: impl fmt::Display) -> Self {
        self.sql([format!("ALTER SYSTEM SET {setting} = {value}")]).then("restart PostgreSQL")
    }

    pub(crate) fn after_reload(self, setting: &str, value: impl fmt::Display) -> Self {
        self.sql([
            format!("ALTER SYSTEM SET {setting} = {value}"),
            "SELECT pg_reload_conf()".into(),
        ])
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        if !self.sql.is_empty() {
            write!(f, " {}", self.sql.join("; "))?;
        }
        self.then.iter().try_for_each(|step| write!(f, "; then {step}"))
    }
}
