//! The file that says who made a data directory, and in which format.
//!
//! It is read before RocksDB is opened, since opening alone rewrites files, and since a newer
//! release's files could pass for damage.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::BadFile;

const FILE: &str = "format";

/// Makes `dir` a directory of this role and format, or else changes nothing in it. The caller
/// migrates the data of an older format.
pub fn claim_data_dir(dir: &Path, role: &str, format: u8) -> Result<(), BadFile> {
    let refuse =
        |why: String| BadFile(format!("cannot use data directory {}: {why}", dir.display()));
    let unusable =
        |error| refuse(format!("it must be writable, on a disk with free space: {error}"));
    let stamp = match fs::read(dir.join(FILE)) {
        Ok(stamp) => String::from_utf8_lossy(&stamp).into_owned(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return write_stamp(dir, &format!("watchd {role} {format}\n")).map_err(unusable);
        }
        Err(error) => return Err(unusable(error)),
    };
    let words = Vec::from_iter(stamp.split_whitespace());
    Err(refuse(match words[..] {
        ["watchd", other, _, ..] if other != role => {
            format!("it is a {other}'s: give the {role} a directory of its own")
        }
        ["watchd", _, found] if found == format.to_string() => return Ok(()),
        ["watchd", _, found] if found.parse().is_ok_and(|found| (1..format).contains(&found)) => {
            return write_stamp(dir, &format!("watchd {role} {format}\n")).map_err(unusable);
        }
        ["watchd", _, found, ..] => format!(
            "it has format {found}, and this release reads format {format}: run a newer watchd, \
             or start this {role} on an empty directory"
        ),
        _ => format!("its file `{FILE}` is not watchd's: start this {role} on an empty directory"),
    }))
}

fn write_stamp(dir: &Path, stamp: &str) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    let draft = dir.join(FILE).with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(stamp.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, dir.join(FILE))?;
    File::open(dir)?.sync_all()
}
