//! Damages the files of a stopped member, and starts it on them.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::history::damage::Outcome;
use crate::{Process, eventually};

/// RocksDB writes a new random id to this file when it makes a database.
const IDENTITY: &str = "IDENTITY";
/// Each line starts with a file's name and the length up to which it is synced.
const SYNCED_LENGTHS: &str = "checksums";

#[derive(Clone, Copy, Debug)]
pub enum DamageKind {
    /// One bit of RocksDB's write-ahead log.
    FlipLog,
    CutLog,
    FlipManifest,
}

#[derive(Clone, Copy, Debug)]
pub struct Damage {
    pub kind: DamageKind,
    /// How far into the synced part of the file.
    pub percent: usize,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = self.percent;
        match self.kind {
            DamageKind::FlipLog => write!(f, "a bit flipped {percent}% into its log"),
            DamageKind::CutLog => write!(f, "its log cut to {percent}%"),
            DamageKind::FlipManifest => write!(f, "a bit flipped {percent}% into its manifest"),
        }
    }
}

/// A node keeps RocksDB's files in a directory of their own, and a coordinator does not.
fn store_of(member: &Process) -> PathBuf {
    Some(member.data_dir.join("store"))
        .filter(|dir| dir.exists())
        .unwrap_or(member.data_dir.clone())
}

fn identity_of(member: &Process) -> Option<Vec<u8>> {
    std::fs::read(store_of(member).join(IDENTITY)).ok()
}

/// The newest file with `mark` in its name, and how much of it the member has synced.
/// It has acknowledged nothing beyond that, so it may rightly drop the rest in silence.
fn newest_synced(store: &Path, mark: &str) -> anyhow::Result<(PathBuf, usize)> {
    let list = std::fs::read_to_string(store.join(SYNCED_LENGTHS))?;
    let files = list.lines().filter_map(|line| {
        let mut words = line.split(' ');
        let name = words.next().filter(|name| name.contains(mark))?;
        Some((store.join(name), words.next()?.parse().ok()?))
    });
    files.max().with_context(|| format!("{} lists no {mark} file", store.display()))
}

impl Damage {
    /// Says whether the file had anything to damage.
    pub fn apply(self, member: &Process) -> anyhow::Result<bool> {
        let mark = match self.kind {
            DamageKind::FlipLog | DamageKind::CutLog => ".log",
            DamageKind::FlipManifest => "MANIFEST",
        };
        let (path, synced) = newest_synced(&store_of(member), mark)?;
        let mut bytes = std::fs::read(&path)?;
        let length = synced.min(bytes.len());
        if length == 0 {
            return Ok(false);
        }
        let offset = length * self.percent / 100;
        match self.kind {
            DamageKind::FlipLog | DamageKind::FlipManifest => bytes[offset] ^= 1 << (offset % 8),
            DamageKind::CutLog => bytes.truncate(offset),
        }
        std::fs::write(path, bytes)?;
        Ok(true)
    }
}

/// If it refuses, its directory is emptied and it is started again, as the manual says.
pub async fn start_damaged(member: &mut Process) -> anyhow::Result<Outcome> {
    let identity = identity_of(member);
    member.start()?;
    // A member opens its store before it answers anything.
    let is_up = async || match member.http_status("/readyz").await {
        Some(_) => Some(true),
        None => member.has_ended().then_some(false),
    };
    if !eventually("a damaged member answers or ends", is_up).await? {
        member.kill();
        std::fs::remove_dir_all(&member.data_dir)?;
        member.start()?;
        return Ok(Outcome::Refused);
    }
    Ok(if identity_of(member) == identity { Outcome::KeptStore } else { Outcome::StartedEmpty })
}
