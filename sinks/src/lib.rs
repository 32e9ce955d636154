//! watchd's own sinks, on the SDK's [`Sink`](watchd_sdk::sink::Sink) trait.
//! They need tokio's multi-threaded runtime.
//!
//! This crate is internal to the `watchd` binary and has no stable API: use `watchd-sdk`.

pub mod archive;
mod database;
pub mod ingest;
pub mod keyed;
pub mod relay;
pub mod sync;
pub mod targets;

use std::fmt::Display;
use std::path::Path;

use serde::de::DeserializeOwned;
use watchd_net::TextFile;
use watchd_sdk::sink::SinkError;

pub use self::database::DatabaseUrl;

/// The format number of all that sinks store in a target.
const FORMAT: u64 = 1;

fn stop(why: impl Display) -> SinkError {
    SinkError::Stop(why.to_string())
}

fn check_format(format: u64, place: impl Display) -> Result<(), SinkError> {
    match format {
        FORMAT => Ok(()),
        _ => Err(stop(format!(
            "{place} has sinks of format {format}, which this release does not know: run a newer watchd"
        ))),
    }
}

/// Reads JSON that a sink has stored. With none, it gives the default.
fn parse_stored<T: Default + DeserializeOwned>(
    json: Option<String>,
    damage: &str,
) -> Result<T, SinkError> {
    match json {
        Some(json) => serde_json::from_str(&json).map_err(|_| stop(damage)),
        None => Ok(T::default()),
    }
}

/// The URL itself, or the one in the file that it names after `file:`.
fn inline_or_file(text: &str) -> Result<String, SinkError> {
    match text.strip_prefix("file:") {
        Some(path) => {
            TextFile::read(Path::new(path)).and_then(|it| it.connection_string()).map_err(stop)
        }
        None => Ok(text.to_owned()),
    }
}

/// A short word that stands for `text`, and gives nothing of it away.
pub fn digest(text: &str) -> String {
    use sha2::Digest;
    hex::encode(&sha2::Sha256::digest(text)[..8])
}

/// Checks that a sample of stored JSON is read as a `T`, and that all of it is written back.
#[cfg(test)]
fn assert_reads_sample<T: DeserializeOwned + serde::Serialize>(name: &str) {
    let path = format!("{}/../compatibility/states-1/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let stored = std::fs::read_to_string(path).expect("the sample is there");
    let read: T = serde_json::from_str(&stored).expect("the sample is read");
    assert_eq!(serde_json::to_string(&read).expect("it is written"), stored.trim());
}
