//! The options that the hosts send. Values are their text, and times are in seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use watchd_sdk::{Fresh, Selection};

use crate::{Failure, Result};

/// Longer times, and infinity, count as this, which a clock can still add.
const SECONDS_MAX: f64 = 1e9;

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    // Through a value, so that the message names no place in a text that the user never saw.
    let value = serde_json::from_str(json).and_then(serde_json::from_value);
    value.map_err(|error| Failure::invalid(format!("in the options: {error}")))
}

pub fn duration(name: &str, seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(if seconds > SECONDS_MAX { SECONDS_MAX } else { seconds })
        .map_err(|_| Failure::invalid(format!("{name} must be a time of zero or more")))
}

pub fn within(seconds: f64) -> Result<Fresh> {
    duration("the age of a read", seconds).map(Fresh::Within)
}

/// `any`, `linearizable`, a version or a log position.
pub fn parse_fresh(text: &str) -> Result<Fresh> {
    match text {
        "any" => Ok(Fresh::Any),
        "linearizable" => Ok(Fresh::Linearizable),
        _ if text.contains('/') => text.parse().map(Fresh::Written).map_err(Failure::invalid),
        _ => text.parse().map(Fresh::AtLeast).map_err(Failure::invalid),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientOptions {
    pub endpoints: Option<String>,
    pub timeout: Option<f64>,
    pub read_timeout: Option<f64>,
    pub tls_ca: Option<String>,
    pub token: Option<String>,
    pub routes: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub name: String,
    /// The values that each column may have. `None` is NULL.
    conditions: BTreeMap<String, Vec<Option<String>>>,
    prefix: Option<Vec<String>>,
    columns: Vec<String>,
    indexes: Vec<String>,
    pub shared: bool,
    pub shard_by: Option<String>,
}

impl Table {
    pub fn selection(&self) -> Selection {
        let mut selection = Selection::table(&self.name).columns(&self.columns);
        for (column, values) in &self.conditions {
            selection = selection.where_in(column, values.iter().flatten());
            if values.contains(&None) {
                selection = selection.where_null(column);
            }
        }
        selection = self.prefix.clone().into_iter().fold(selection, Selection::prefix);
        self.indexes.iter().fold(selection, |selection, column| selection.index(column))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WatchOptions {
    pub tables: Vec<Table>,
    pub after: Option<String>,
    pub patch: bool,
    pub old: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupOptions {
    pub name: String,
    pub tables: Vec<Table>,
    pub advertise: String,
    pub shard_by: Option<String>,
    pub shard_columns: Option<usize>,
    pub capacity: Option<u64>,
    pub look_aside: bool,
    pub has_loader: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForwardOptions {
    pub timeout: Option<f64>,
    pub tls_ca: Option<String>,
    pub server_name: Option<String>,
    pub allow_cleartext_credentials: bool,
}
