//! Noticing that a SQLite database has been deleted or replaced. SQLite itself goes on writing to
//! the files that it opened.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

/// The database's file and its write-ahead log, each with its device and inode.
pub struct SqliteFiles([(PathBuf, Option<(u64, u64)>); 2]);

fn inode(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

impl SqliteFiles {
    pub fn of(path: &Path, connection: &Connection) -> Self {
        // The log lies beside the file itself, not beside a link to it.
        let log = format!("{}-wal", connection.path().unwrap_or_default());
        Self([path.to_owned(), log.into()].map(|path| (path.clone(), inode(&path))))
    }

    pub fn are_in_place(&self) -> bool {
        self.0.iter().all(|(path, opened)| inode(path) == *opened)
    }
}
