//! Small files that people write. Any may hold a secret, so no error quotes a line.

use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};

const BYTES_MAX: u64 = 16 << 20;

/// Names the file, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadFile(pub String);

#[derive(Clone, PartialEq, Eq)]
pub struct TextFile {
    pub path: PathBuf,
    /// With no byte order mark, and with `\n` for every line ending.
    pub text: String,
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self, BadFile> {
        let bad = |problem: &dyn Display| BadFile(format!("{}: {problem}", path.display()));
        let unreadable = |error| bad(&format_args!("cannot be read: {error}"));
        // Opening a pipe could block for ever.
        if !std::fs::metadata(path).map_err(unreadable)?.is_file() {
            return Err(bad(&"is not a plain file"));
        }
        let mut bytes = Vec::new();
        let file = std::fs::File::open(path).map_err(unreadable)?;
        if file.take(BYTES_MAX + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > BYTES_MAX
        {
            return Err(bad(&format_args!("is larger than the limit of {} MiB", BYTES_MAX >> 20)));
        }
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| bad(&"is not UTF-8 text: save it as that"))?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { path: path.to_owned(), text })
    }

    /// The URL, or PostgreSQL's `name=value` pairs, that the file holds. Lines that start with `#` are left out.
    pub fn connection_string(&self) -> Result<String, BadFile> {
        let lines = self.text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let text = Vec::from_iter(lines).join("\n").trim().to_owned();
        let is_pairs = text.matches([':', '=']).next() == Some("=");
        if text.is_empty() {
            Err(self.problem("is empty: put the URL in it"))
        } else if text.contains('\n') && !is_pairs {
            Err(self.problem("has several lines: keep one URL, and start the others with #"))
        } else {
            Ok(text)
        }
    }

    pub fn problem(&self, problem: impl Display) -> BadFile {
        BadFile(format!("{}: {problem}", self.path.display()))
    }

    /// A problem with the line that holds the byte at `offset`.
    pub fn problem_at(&self, offset: usize, problem: impl Display) -> BadFile {
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        BadFile(format!("{}, line {line}: {problem}", self.path.display()))
    }

    #[cfg(feature = "server")]
    pub fn toml<T: serde::de::DeserializeOwned>(&self) -> Result<T, BadFile> {
        toml::from_str(&self.text).map_err(|error| match error.span() {
            Some(span) => self.problem_at(span.start, error.message()),
            None => self.problem(error.message()),
        })
    }
}
