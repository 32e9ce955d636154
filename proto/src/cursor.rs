//! A version bound to the selection that it covers.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Lsn, Span, TableName, Topology, Version, pb};

/// Names the format, and keeps a cursor from starting with a dash.
const FORMAT: &str = "c1";

/// Where a watch stopped. It is valid on every node, and its text is one shell-safe word.
///
/// ```
/// # use watchd_proto::Cursor;
/// # let cursor = Cursor::new(1, "1-00000000016b3748".parse().unwrap(), Vec::new().into());
/// let stored = cursor.to_string(); // commit it with the state that it describes
/// let resumed: Cursor = stored.parse().unwrap();
/// assert_eq!(resumed.version(), cursor.version());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    cluster: u64,
    /// Stands for the source database. Zero: unknown.
    source: u64,
    version: Version,
    spans: Arc<[(TableName, Span)]>,
}

#[derive(Message)]
struct Stored {
    #[prost(uint64, tag = "1")]
    cluster: u64,
    #[prost(message, optional, tag = "2")]
    version: Option<pb::Version>,
    #[prost(string, repeated, tag = "3")]
    names: Vec<String>,
    #[prost(message, repeated, tag = "4")]
    spans: Vec<pb::Span>,
    #[prost(fixed64, tag = "5")]
    source: u64,
}

impl Cursor {
    #[doc(hidden)]
    pub fn new(cluster: u64, version: Version, spans: Arc<[(TableName, Span)]>) -> Self {
        Self { cluster, source: 0, version, spans }
    }

    #[doc(hidden)]
    pub fn issued(topology: &Topology, version: Version, spans: Arc<[(TableName, Span)]>) -> Self {
        Self { cluster: topology.cluster, source: source_of(topology), version, spans }
    }

    /// Whether neither the cluster nor the database is this topology's. Either alone can be
    /// replaced, as by a rebuild or an upgrade.
    #[doc(hidden)]
    pub fn is_foreign_to(&self, topology: &Topology) -> bool {
        self.cluster != topology.cluster && self.source != source_of(topology)
    }

    /// A watch resumes strictly after this version.
    pub fn version(&self) -> Version {
        self.version
    }

    #[doc(hidden)]
    pub fn cluster(&self) -> u64 {
        self.cluster
    }

    /// Stands for the source database, and outlasts the cluster.
    #[doc(hidden)]
    pub fn source(&self) -> u64 {
        self.source
    }

    /// The same selection at another version, which the caller must know to be complete for it.
    #[doc(hidden)]
    pub fn at(&self, lsn: Lsn) -> Self {
        Self { version: Version { lsn, ..self.version }, ..self.clone() }
    }

    /// For all the keys of just these tables. `None` unless it names each of them.
    #[doc(hidden)]
    pub fn of_whole(&self, tables: &[TableName]) -> Option<Self> {
        let whole = |name: &TableName| {
            Some((name.clone(), Span { table: self.span_of(name)?.table, ..Span::default() }))
        };
        Some(Self { spans: tables.iter().map(whole).collect::<Option<_>>()?, ..*self })
    }

    #[doc(hidden)]
    pub fn span_of(&self, table: &TableName) -> Option<&Span> {
        self.spans.iter().find(|(name, _)| name == table).map(|(_, span)| span)
    }
}

fn source_of(topology: &Topology) -> u64 {
    let identity = topology.source.as_ref().and_then(|source| source.identity.as_ref());
    identity.map_or(0, |of| xxh3_64(format!("{} {}", of.system_id, of.database_oid).as_bytes()))
}

fn checksum(body: &[u8]) -> [u8; 4] {
    (xxh3_64(body) as u32).to_le_bytes()
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (names, spans) =
            self.spans.iter().map(|(name, span)| (name.to_string(), span.clone().into())).unzip();
        let version = Some(self.version.into());
        let mut bytes =
            Stored { cluster: self.cluster, source: self.source, version, names, spans }
                .encode_to_vec();
        bytes.extend(checksum(&bytes));
        write!(f, "{FORMAT}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

/// The text is not that of a [`Cursor`]. Watch with no cursor, which starts from a snapshot.
///
/// ```
/// # use watchd_proto::Cursor;
/// assert!("c1-cut-short".parse::<Cursor>().is_err());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "not a cursor ({0}): pass the whole `cursor` of a progress line, \
     or leave it out to start from a snapshot"
)]
pub struct BadCursor(&'static str);

impl FromStr for Cursor {
    type Err = BadCursor;

    fn from_str(text: &str) -> Result<Self, BadCursor> {
        if text.parse::<Version>().is_ok() {
            return Err(BadCursor("it is a version"));
        }
        let encoded = text.strip_prefix(FORMAT).ok_or(BadCursor("its format is unknown"))?;
        decode(encoded).ok_or(BadCursor("it is damaged or cut short"))
    }
}

fn decode(encoded: &str) -> Option<Cursor> {
    let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
    let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| checksum(body) == **sum)?;
    let stored = Stored::decode(body).ok()?;
    let spans = stored.names.iter().zip(stored.spans);
    let spans = spans.map(|(name, span)| Some((name.parse().ok()?, span.into())));
    let (version, spans) = (stored.version?.into(), spans.collect::<Option<_>>()?);
    Some(Cursor { cluster: stored.cluster, source: stored.source, version, spans })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{History, KeyRange, TableId};

    fn cursor(lsn: u64, name: &str, prefix: Vec<u8>) -> Cursor {
        let span = Span { table: TableId(5), keys: KeyRange::prefixed(prefix.into()) };
        let version = Version { history: History(2), lsn: Lsn(lsn) };
        Cursor::new(1, version, [(TableName::new("public", name), span)].into())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_round_trips_as_one_word(lsn: u64, name in "[a-zA-Z \".]{1,9}", prefix: Vec<u8>) {
            let cursor = cursor(lsn, &name, prefix);
            let text = cursor.to_string();
            prop_assert!(text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)));
            prop_assert_eq!(text.parse::<Cursor>().unwrap(), cursor);
        }

        #[test]
        fn a_damaged_body_with_a_right_checksum_never_panics(at: prop::sample::Index, byte: u8) {
            let text = cursor(99, "t", vec![1]).to_string();
            let mut bytes = URL_SAFE_NO_PAD.decode(&text[FORMAT.len()..]).unwrap();
            bytes.truncate(bytes.len() - checksum(&[]).len());
            *at.get_mut(&mut bytes) = byte;
            bytes.extend(checksum(&bytes));
            if let Some(cursor) = decode(&URL_SAFE_NO_PAD.encode(bytes)) {
                prop_assert_eq!(cursor.to_string().parse::<Cursor>().unwrap(), cursor);
            }
        }

        #[test]
        fn a_cut_or_altered_cursor_is_refused(at: prop::sample::Index, other: char) {
            let text = cursor(99, "t", vec![1]).to_string();
            let at = at.index(text.len());
            prop_assert!(text[..at].parse::<Cursor>().is_err());
            let altered = format!("{}{other}{}", &text[..at], &text[at + 1..]);
            prop_assert_eq!(altered.parse::<Cursor>().is_ok(), altered == text);
        }
    }
}
