//! `watchd token add`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use toml::{Table, Value};
use watchd_gateway::scope::Scope;
use watchd_net::TextFile;
use watchd_net::server::{Tokens, digest};
use watchd_proto::{TableName, pb};
use watchd_sdk::Selection;

#[derive(Args)]
pub struct Token {
    /// What refusals and logs call it
    name: String,
    /// The file to add it to, which every member needs a copy of
    #[arg(long, env = "WATCHD_TOKENS", value_name = "FILE")]
    tokens: PathBuf,
    /// Let it read this table, or with * every table. May be repeated
    #[arg(long, env = "WATCHD_GRANT_READ", value_name = "TABLE")]
    read: Vec<String>,
    /// Only where this leading key column has this value. May be repeated, for more columns
    #[arg(long, env = "WATCHD_GRANT_PREFIX", value_name = "COLUMN=VALUE", requires = "read")]
    prefix: Vec<String>,
    /// Only rows with this value, as a scan takes it. Its requests must then say the same
    #[arg(
        long = "where",
        env = "WATCHD_GRANT_WHERE",
        value_name = "COLUMN=VALUE",
        requires = "read"
    )]
    conditions: Vec<String>,
    /// Only these columns, which must include the key's. Its requests must then list their columns
    #[arg(long, env = "WATCHD_GRANT_COLUMNS", value_name = "COLUMN,...", requires = "read")]
    columns: Vec<String>,
    /// Let it join this cache group. May be repeated
    #[arg(long = "group", env = "WATCHD_GRANT_GROUP", value_name = "GROUP")]
    groups: Vec<String>,
    /// Let it see the status and the metrics
    #[arg(long, env = "WATCHD_GRANT_MONITOR", value_parser = BoolishValueParser::new())]
    monitor: bool,
    /// Let it do all that a client can
    #[arg(long, env = "WATCHD_GRANT_ADMIN", value_parser = BoolishValueParser::new())]
    admin: bool,
}

pub fn new_secret() -> String {
    format!("watchd_{}", hex::encode(rand::random::<[u8; 24]>()))
}

impl Token {
    pub fn run(self) -> anyhow::Result<()> {
        let secret = new_secret();
        let path = &self.tokens;
        let before = if path.exists() { TextFile::read(path)?.text } else { String::new() };
        let gap = if before.is_empty() {
            ""
        } else if before.ends_with('\n') {
            "\n"
        } else {
            "\n\n"
        };
        let entry = format!("{gap}{}", self.entry(&secret)?);
        Tokens::parse(&TextFile { path: path.clone(), text: before + &entry })?;
        // Appended, so that the file keeps its owner and its comments.
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(entry.as_bytes()).and_then(|()| file.sync_all()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("added to {}. This is its secret, which is kept nowhere else:", path.display());
        Ok(writeln!(std::io::stdout(), "{secret}")?)
    }

    fn entry(&self, secret: &str) -> anyhow::Result<String> {
        let read = self.readable()?;
        let grants = [
            (!read.is_empty()).then(|| format!("read = {}\n", Value::from(read))),
            (!self.groups.is_empty())
                .then(|| format!("groups = {}\n", Value::from(self.groups.clone()))),
            self.monitor.then(|| "monitor = true\n".into()),
            self.admin.then(|| "admin = true\n".into()),
        ];
        let grants: String = grants.into_iter().flatten().collect();
        ensure!(
            !grants.is_empty(),
            "say what it may do, with --read, --group, --monitor or --admin"
        );
        let name = Value::from(self.name.as_str());
        let sha256 = hex::encode(digest(secret));
        Ok(format!("[[token]]\nname = {name}\nsha256 = \"{sha256}\"\n{grants}"))
    }

    fn readable(&self) -> anyhow::Result<Vec<Value>> {
        let Self { read, prefix, conditions, columns, .. } = self;
        if prefix.is_empty() && conditions.is_empty() && columns.is_empty() {
            for table in read.iter().filter(|table| *table != "*") {
                table.parse::<TableName>()?;
            }
            return Ok(read.iter().map(|table| table.as_str().into()).collect());
        }
        ensure!(
            read.iter().all(|table| table != "*") && !self.admin,
            "--prefix, --where and --columns limit named tables, and neither * nor --admin"
        );
        let column = |given: &String| {
            let (column, value) = given.split_once('=')?;
            Some((column.to_owned(), Value::from(value)))
        };
        let leading: Option<Table> = prefix.iter().map(column).collect();
        let leading = (leading.filter(|leading| leading.len() == prefix.len()))
            .context("--prefix takes COLUMN=VALUE, such as tenant_id=42, once for each column")?;
        let scope =
            Scope { conditions: conditions.clone(), columns: columns.clone(), ..Scope::default() };
        let entry = |(table, selection): (&String, Selection)| {
            let pb::Filter { conditions, columns } = selection.filter().clone();
            let conditions =
                Table::from_iter(conditions.into_iter().map(|it| (it.column, it.values.into())));
            let limits = [
                (!leading.is_empty()).then(|| ("prefix".into(), leading.clone().into())),
                (!conditions.is_empty()).then(|| ("where".into(), conditions.into())),
                (!columns.is_empty()).then(|| ("columns".into(), columns.into())),
            ];
            let mut entry = Table::from_iter(limits.into_iter().flatten());
            if entry.is_empty() {
                return table.as_str().into();
            }
            entry.insert("table".into(), table.as_str().into());
            entry.into()
        };
        Ok(read.iter().zip(scope.select(read)?).map(entry).collect())
    }
}
