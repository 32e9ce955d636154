//! The hash in which a sync keeps its fence and its cursor.

use std::collections::{BTreeMap, HashMap};

use redis::Pipeline;
use serde::{Deserialize, Serialize};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Cursor, Epoch};

use super::server::Connection;
use super::template::{Layout, escaped};
use crate::{FORMAT, check_format, stop};

pub const STATE_PREFIX: &str = "watchd:";
const REGISTRY_PREFIX: &str = "watchd-keys:";
pub const TOKEN_FIELD: &str = "token";
/// Every registry has this field, which is no key, so that it exists while its table is empty.
pub const REGISTRY_SENTINEL: &str = "";

pub fn state_key(name: &str) -> String {
    format!("{STATE_PREFIX}{name}")
}

pub fn registry_key(name: &str, table: &str) -> String {
    format!("{REGISTRY_PREFIX}{}:{table}", escaped(name))
}

/// Whether a row may not have this key.
pub fn is_reserved(key: &[u8]) -> bool {
    key.is_empty()
        || [STATE_PREFIX, REGISTRY_PREFIX].iter().any(|it| key.starts_with(it.as_bytes()))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TableState {
    pub layout: Layout,
    /// Stands for the columns that the values have.
    pub shape: String,
    /// New with each snapshot and truncate. A key that the registry has with another is left over.
    pub mark: String,
}

#[derive(Default)]
pub struct State {
    pub epoch: Epoch,
    /// It covers only the tables whose keys are exactly as of its version.
    pub cursor: Option<Cursor>,
    /// New with each write, which must find the one before. So a write is refused after another
    /// instance's claim, a flush, and a restart or a failover that has lost anything.
    pub token: Option<String>,
    pub tables: BTreeMap<String, TableState>,
}

pub fn random_word() -> String {
    format!("{:016x}", rand::random::<u64>())
}

impl State {
    pub async fn read(connection: &mut Connection, name: &str) -> Result<Self, SinkError> {
        let key = state_key(name);
        let mut fields: HashMap<String, String> =
            connection.call(redis::cmd("HGETALL").arg(&key)).await?;
        if fields.is_empty() {
            return Ok(Self::default());
        }
        let damaged = || {
            stop(format!("the key {key} is no sync's state: delete it, or choose another --name"))
        };
        let number =
            |field: &str| fields.get(field).and_then(|it| it.parse().ok()).ok_or_else(damaged);
        check_format(number("format")?, format_args!("the key {key}"))?;
        Ok(Self {
            epoch: Epoch(number("epoch")?),
            cursor: fields.get("cursor").map(|it| it.parse()).transpose().map_err(|_| damaged())?,
            tables: fields
                .get("tables")
                .and_then(|it| serde_json::from_str(it).ok())
                .ok_or_else(damaged)?,
            token: fields.remove(TOKEN_FIELD),
        })
    }

    /// Adds the commands that store it, under a new token. Only a whole copy shows its version.
    pub fn write(
        &mut self,
        name: &str,
        is_whole: bool,
        commands: &mut Pipeline,
    ) -> Result<(), SinkError> {
        let key = state_key(name);
        let version = self.cursor.as_ref().filter(|_| is_whole).map(|it| it.version().to_string());
        commands.cmd("DEL").arg(&key).ignore().cmd("HSET").arg(&key);
        for (field, value) in [
            ("format", Some(FORMAT.to_string())),
            ("epoch", Some(self.epoch.to_string())),
            (TOKEN_FIELD, Some(self.token.insert(random_word()).clone())),
            ("tables", Some(serde_json::to_string(&self.tables).map_err(stop)?)),
            ("cursor", self.cursor.as_ref().map(Cursor::to_string)),
            ("version", version),
        ] {
            if let Some(value) = value {
                commands.arg(field).arg(value);
            }
        }
        commands.ignore();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_sample_is_read_whole() {
        crate::assert_reads_sample::<BTreeMap<String, TableState>>("redis-tables");
    }
}
