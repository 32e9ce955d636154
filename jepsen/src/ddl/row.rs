//! Rows as text, in the form in which a copy and the source are compared.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

const TEXT_BYTES_MAX: usize = 100;

/// It leaves out NULLs, since a watch may be told of a new column before that column's version.
pub type Row = BTreeMap<String, String>;

pub fn row_of<'a>(columns: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> Row {
    columns.filter_map(|(name, text)| Some((name.to_owned(), shortened(text?)))).collect()
}

fn shortened(text: &str) -> String {
    match text.len() {
        ..=TEXT_BYTES_MAX => text.to_owned(),
        bytes => format!("<{bytes} bytes, hash {:x}>", xxh3_64(text.as_bytes())),
    }
}
