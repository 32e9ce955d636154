//! `watchd token add`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use toml::{Table, Value};
use watchd_net::TextFile;
use watchd_net::server::{Tokens, digest};
use watchd_proto::TableName;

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
        let read: Vec<Value> =
            self.read.iter().map(|table| self.readable(table)).collect::<Result<_, _>>()?;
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

    fn readable(&self, table: &str) -> anyhow::Result<Value> {
        if self.prefix.is_empty() && table == "*" {
            return Ok(table.into());
        }
        ensure!(
            table != "*" && !self.admin,
            "--prefix limits named tables, and neither * nor --admin"
        );
        table.parse::<TableName>()?;
        if self.prefix.is_empty() {
            return Ok(table.into());
        }
        let column = |given: &String| {
            let (column, value) = given.split_once('=')?;
            Some((column.to_owned(), Value::from(value)))
        };
        let prefix: Option<Table> = self.prefix.iter().map(column).collect();
        let prefix = prefix.filter(|prefix| prefix.len() == self.prefix.len());
        let prefix = prefix
            .context("--prefix takes COLUMN=VALUE, such as tenant_id=42, once for each column")?;
        Ok(Table::from_iter([("table".into(), table.into()), ("prefix".into(), prefix.into())])
            .into())
    }
}
