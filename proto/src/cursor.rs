//! A version bound to the selection that it covers.
//!
//! Its text has two formats. `c1` spells out each table's name. Where that would be too long for
//! an HTTP header, `c2` has a hash of each name, and takes about 12 characters for each table.
//! Only `c2` can say that a table was filtered, which a reader of `c1` would overlook.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::version::trim_saved;
use crate::{KeyRange, Lsn, Span, TableId, TableName, Topology, Version, pb};

/// Each prefix names a format, and keeps a cursor from starting with a dash.
const NAMED: &str = "c1";
const HASHED: &str = "c2";
/// The longest `c1` that is written has about 6,000 characters. Many proxies take 8 KiB in a header.
const NAMED_BYTES_MAX: usize = 4500;
/// What `c1` takes for a table besides its name and keys, at most.
const NAMED_OVERHEAD_BYTES: usize = 24;

/// Two names with one hash would cost a resync and no more, since the table's id is compared too.
type NameHash = [u8; 6];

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
    spans: Spans,
    filters: Filters,
    evidence: Evidence,
}

/// The digest of each table's filter, for the tables that have one.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filters(Arc<BTreeMap<NameHash, u64>>);

impl<'a> FromIterator<(&'a TableName, u64)> for Filters {
    fn from_iter<I: IntoIterator<Item = (&'a TableName, u64)>>(digests: I) -> Self {
        let filtered = digests.into_iter().filter(|(_, digest)| *digest != 0);
        Self(Arc::new(filtered.map(|(name, digest)| (hash(name), digest)).collect()))
    }
}

/// What a cursor says besides its place.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Evidence {
    /// It covers all that the consumer has seen.
    pub sighting: Option<pb::Sighting>,
    /// The consumer's copy is from after every repair through this revision. `None`: unknown.
    pub last_repair: Option<u64>,
    /// No version between this one and the next progress was observed.
    pub precedes_unobserved: bool,
}

#[derive(Clone, Debug)]
enum Spans {
    Named(Arc<[(TableName, Span)]>),
    Hashed(Arc<[(NameHash, Span)]>),
}

impl Spans {
    fn hashed(&self) -> Arc<[(NameHash, Span)]> {
        match self {
            Self::Named(spans) => {
                spans.iter().map(|(name, span)| (hash(name), span.clone())).collect()
            }
            Self::Hashed(spans) => spans.clone(),
        }
    }
}

impl PartialEq for Spans {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Named(ours), Self::Named(theirs)) => ours == theirs,
            _ => self.hashed() == other.hashed(),
        }
    }
}

impl Eq for Spans {}

fn hash(name: &TableName) -> NameHash {
    let [low @ .., _, _] = xxh3_64(name.to_string().as_bytes()).to_le_bytes();
    low
}

#[derive(Message)]
struct Stored {
    #[prost(uint64, tag = "1")]
    cluster: u64,
    #[prost(message, optional, tag = "2")]
    version: Option<pb::Version>,
    /// In `c1`, one for each of `spans`.
    #[prost(string, repeated, tag = "3")]
    names: Vec<String>,
    /// In `c2` they name no table, and each occurs once.
    #[prost(message, repeated, tag = "4")]
    spans: Vec<pb::Span>,
    #[prost(fixed64, tag = "5")]
    source: u64,
    /// In `c2`, a [`NameHash`] for each table.
    #[prost(bytes, tag = "6")]
    hashes: Vec<u8>,
    /// In `c2`, each table's id less that of the one before.
    #[prost(sint64, repeated, tag = "7")]
    id_steps: Vec<i64>,
    /// In `c2`, which of `spans` has each table's keys.
    #[prost(uint32, repeated, tag = "8")]
    span_indices: Vec<u32>,
    #[prost(message, optional, tag = "9")]
    sighting: Option<pb::Sighting>,
    #[prost(uint64, optional, tag = "10")]
    last_repair: Option<u64>,
    #[prost(bool, tag = "11")]
    precedes_unobserved: bool,
    /// In `c2`, each distinct digest of a filter. Zero stands for none.
    #[prost(fixed64, repeated, tag = "12")]
    filters: Vec<u64>,
    /// Which of those each table has. Empty if no table is filtered.
    #[prost(uint32, repeated, tag = "13")]
    filter_indices: Vec<u32>,
}

impl Stored {
    fn put_filters(&mut self, Filters(filters): &Filters) {
        for hash in self.hashes.as_chunks().0.iter().filter(|_| !filters.is_empty()) {
            let digest = filters.get(hash).copied().unwrap_or(0);
            let index = self.filters.iter().position(|it| *it == digest).unwrap_or_else(|| {
                self.filters.push(digest);
                self.filters.len() - 1
            });
            self.filter_indices.push(index as u32);
        }
    }

    fn filters(&self) -> Option<Filters> {
        let mut filters = BTreeMap::new();
        for (hash, index) in self.hashes.as_chunks().0.iter().zip(&self.filter_indices) {
            filters.insert(*hash, *self.filters.get(*index as usize)?);
        }
        filters.retain(|_, digest| *digest != 0);
        Some(Filters(filters.into()))
    }

    fn put_named(&mut self, spans: &[(TableName, Span)]) {
        (self.names, self.spans) =
            spans.iter().map(|(name, span)| (name.to_string(), span.clone().into())).unzip();
    }

    fn put_hashed(&mut self, spans: &[(NameHash, Span)]) {
        let mut distinct: Vec<&KeyRange> = Vec::new();
        let mut previous_id = 0;
        for (hash, span) in spans {
            let index = distinct.iter().position(|keys| **keys == span.keys).unwrap_or_else(|| {
                distinct.push(&span.keys);
                distinct.len() - 1
            });
            self.hashes.extend(hash);
            self.id_steps.push(span.table.0.wrapping_sub(previous_id).cast_signed());
            self.span_indices.push(index as u32);
            previous_id = span.table.0;
        }
        let of_no_table = |keys: &KeyRange| Span { table: TableId(0), keys: keys.clone() }.into();
        self.spans = distinct.into_iter().map(of_no_table).collect();
    }

    fn named(&self) -> Option<Spans> {
        let spans = self.names.iter().zip(&self.spans);
        let spans = spans.map(|(name, span)| Some((name.parse().ok()?, span.clone().into())));
        spans.collect::<Option<_>>().map(Spans::Named)
    }

    fn hashed(&self) -> Option<Spans> {
        let distinct = Vec::from_iter(self.spans.iter().cloned().map(Span::from));
        let (hashes, _) = self.hashes.as_chunks();
        let mut spans = Vec::new();
        let mut id = 0u64;
        for ((hash, step), index) in hashes.iter().zip(&self.id_steps).zip(&self.span_indices) {
            id = id.wrapping_add_signed(*step);
            let keys = distinct.get(*index as usize)?.keys.clone();
            spans.push((*hash, Span { table: TableId(id), keys }));
        }
        Some(Spans::Hashed(spans.into()))
    }
}

impl Cursor {
    #[doc(hidden)]
    pub fn new(cluster: u64, version: Version, spans: Arc<[(TableName, Span)]>) -> Self {
        let spans = Spans::Named(spans);
        let filters = Filters::default();
        Self { cluster, source: 0, version, spans, filters, evidence: Evidence::default() }
    }

    #[doc(hidden)]
    pub fn issued(topology: &Topology, version: Version, spans: Arc<[(TableName, Span)]>) -> Self {
        Self { source: source_of(topology), ..Self::new(topology.cluster, version, spans) }
    }

    #[doc(hidden)]
    pub fn with_evidence(self, evidence: Evidence) -> Self {
        Self { evidence, ..self }
    }

    #[doc(hidden)]
    pub fn with_filters(self, filters: Filters) -> Self {
        Self { filters, ..self }
    }

    /// The digest of the table's filter. Zero: it has none.
    #[doc(hidden)]
    pub fn filter_of(&self, table: &TableName) -> u64 {
        let Filters(filters) = &self.filters;
        (!filters.is_empty()).then(|| filters.get(&hash(table))).flatten().copied().unwrap_or(0)
    }

    #[doc(hidden)]
    pub fn evidence(&self) -> Evidence {
        self.evidence
    }

    /// If both are at one place: a cursor there, which any restore or repair voids that voids either.
    #[doc(hidden)]
    pub fn joined(&self, other: &Self) -> Option<Self> {
        let ours = self.evidence;
        let theirs = other.evidence;
        let sightings = ours.sighting.into_iter().chain(theirs.sighting);
        let evidence = Evidence {
            // A consumer of the later run has had the earlier one's commits checked.
            sighting: sightings.min_by_key(|it| (it.run, Reverse(it.through))),
            last_repair: ours.last_repair.into_iter().chain(theirs.last_repair).min(),
            precedes_unobserved: ours.precedes_unobserved || theirs.precedes_unobserved,
        };
        let joined = self.clone().with_evidence(evidence);
        (joined == other.clone().with_evidence(evidence)).then_some(joined)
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
        // A sighting that stopped short of the version would let a restore in between pass.
        let cover = |seen: pb::Sighting| pb::Sighting { through: seen.through.max(lsn.0), ..seen };
        let sighting = self.evidence.sighting.map(cover);
        let evidence = Evidence { sighting, precedes_unobserved: false, ..self.evidence };
        Self { version: Version { lsn, ..self.version }, evidence, ..self.clone() }
    }

    /// The cursor for all the keys of just these tables. `None` unless this cursor names each of them.
    #[doc(hidden)]
    pub fn of_whole(&self, tables: &[TableName]) -> Option<Self> {
        let whole = |name: &TableName| {
            Some((name.clone(), Span { table: self.span_of(name)?.table, ..Span::default() }))
        };
        Some(Self {
            spans: Spans::Named(tables.iter().map(whole).collect::<Option<_>>()?),
            filters: tables.iter().map(|name| (name, self.filter_of(name))).collect(),
            ..*self
        })
    }

    #[doc(hidden)]
    pub fn span_of(&self, table: &TableName) -> Option<&Span> {
        fn find<'a, K: PartialEq>(spans: &'a [(K, Span)], wanted: &K) -> Option<&'a Span> {
            spans.iter().find(|(key, _)| key == wanted).map(|(_, span)| span)
        }
        match &self.spans {
            Spans::Named(spans) => find(spans, table),
            Spans::Hashed(spans) => find(spans, &hash(table)),
        }
    }
}

fn source_of(topology: &Topology) -> u64 {
    let identity = topology.source.as_ref().and_then(|source| source.identity.as_ref());
    identity.map_or(0, |of| xxh3_64(format!("{} {}", of.system_id, of.database_oid).as_bytes()))
}

fn is_short(spans: &[(TableName, Span)]) -> bool {
    let bytes = |(name, Span { keys, .. }): &(TableName, Span)| {
        let end = keys.end.as_ref().map_or(0, |end| end.0.len());
        name.schema().len() + name.name().len() + keys.start.0.len() + end + NAMED_OVERHEAD_BYTES
    };
    spans.iter().map(bytes).sum::<usize>() <= NAMED_BYTES_MAX
}

fn checksum(body: &[u8]) -> [u8; 4] {
    (xxh3_64(body) as u32).to_le_bytes()
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = Some(self.version.into());
        let Evidence { sighting, last_repair, precedes_unobserved } = self.evidence;
        let mut stored = Stored {
            cluster: self.cluster,
            source: self.source,
            version,
            sighting,
            last_repair,
            precedes_unobserved,
            ..Stored::default()
        };
        let format = match &self.spans {
            Spans::Named(spans) if is_short(spans) && self.filters.0.is_empty() => {
                stored.put_named(spans);
                NAMED
            }
            spans => {
                stored.put_hashed(&spans.hashed());
                stored.put_filters(&self.filters);
                HASHED
            }
        };
        let mut bytes = stored.encode_to_vec();
        bytes.extend(checksum(&bytes));
        write!(f, "{format}{}", URL_SAFE_NO_PAD.encode(bytes))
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
        match trim_saved(text).split_at_checked(NAMED.len()) {
            Some((format @ (NAMED | HASHED), encoded)) => {
                decode(format, encoded).ok_or(BadCursor("it is damaged or cut short"))
            }
            _ => Err(BadCursor("its format is unknown")),
        }
    }
}

fn decode(format: &str, encoded: &str) -> Option<Cursor> {
    let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
    let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| checksum(body) == **sum)?;
    let stored = Stored::decode(body).ok()?;
    // The checksum does not cover the format's name.
    let spans = match format {
        NAMED if stored.hashes.is_empty() => stored.named()?,
        HASHED if stored.names.is_empty() => stored.hashed()?,
        _ => return None,
    };
    let version = stored.version?.into();
    let filters = stored.filters()?;
    let Stored { cluster, source, sighting, last_repair, precedes_unobserved, .. } = stored;
    let evidence = Evidence { sighting, last_repair, precedes_unobserved };
    Some(Cursor { cluster, source, version, spans, filters, evidence })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::History;

    fn cursor(lsn: u64, name: &str, prefix: Vec<u8>) -> Cursor {
        let span = Span { table: TableId(5), keys: KeyRange::prefixed(prefix.into()) };
        let version = Version { history: History(2), lsn: Lsn(lsn) };
        Cursor::new(1, version, [(TableName::new("public", name), span)].into())
    }

    /// With the longest names that PostgreSQL has, and two kinds of key range.
    fn of_many(tables: u64) -> Cursor {
        let table = |index: u64| {
            let name = TableName::new("s".repeat(63), format!("{index:t>63}"));
            let keys = KeyRange::prefixed(vec![index as u8 % 2; 16].into());
            (name, Span { table: TableId(1_800_000_000_000_000 + index * 7919 % 5000), keys })
        };
        Cursor::new(
            1,
            Version { history: History(2), lsn: Lsn(3) },
            (0..tables).map(table).collect(),
        )
    }

    #[test]
    fn a_cursor_over_many_tables_is_short_and_knows_each() {
        let cursor = of_many(1024);
        let text = cursor.to_string();
        assert!(text.len() < 13_000, "{}", text.len());
        let read: Cursor = text.parse().unwrap();
        assert_eq!(read.to_string(), text);
        let Spans::Named(spans) = &cursor.spans else { unreachable!() };
        spans.iter().for_each(|(name, span)| assert_eq!(read.span_of(name), Some(span)));
        assert_eq!(read.span_of(&TableName::new("public", "t")), None);
        assert!(text.replacen(HASHED, NAMED, 1).parse::<Cursor>().is_err());
    }

    /// A change of the hash, or of how a name prints, would cost each stored `c2` a resync.
    #[test]
    fn a_stored_c2_is_read() {
        let stored: Cursor = "c2CAESBAgCEGMiBhIBARoBAjIGG47-Z-DkOgEKQgEAxzBDFw".parse().unwrap();
        assert_eq!(stored, cursor(99, "Price List", vec![1]));
    }

    #[test]
    fn what_a_file_adds_to_a_cursor_or_a_version_is_ignored() {
        let cursor = cursor(99, "t", vec![1]);
        for (before, after) in [("", "\r"), ("", "\r\n"), (" ", " \t\n"), ("\u{feff}", "\r\n")] {
            assert_eq!(format!("{before}{cursor}{after}").parse(), Ok(cursor.clone()));
            assert_eq!(format!("{before}{}{after}", cursor.version).parse(), Ok(cursor.version));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_round_trips_as_one_word(lsn: u64, name in "[a-zA-Z \".]{1,9}", prefix: Vec<u8>) {
            let sighting = pb::Sighting { run: !lsn, through: lsn, last_commit: None };
            let evidence =
                Evidence { sighting: Some(sighting), last_repair: Some(0), precedes_unobserved: lsn % 2 == 0 };
            let cursor = cursor(lsn, &name, prefix).with_evidence(evidence);
            let text = cursor.to_string();
            prop_assert!(text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)));
            prop_assert_eq!(text.parse::<Cursor>().unwrap(), cursor);
        }

        #[test]
        fn a_damaged_body_with_a_right_checksum_never_panics(at: prop::sample::Index, byte: u8, is_long: bool) {
            let text = if is_long { of_many(30) } else { cursor(99, "t", vec![1]) }.to_string();
            let (format, encoded) = text.split_at(NAMED.len());
            let mut bytes = URL_SAFE_NO_PAD.decode(encoded).unwrap();
            bytes.truncate(bytes.len() - checksum(&[]).len());
            *at.get_mut(&mut bytes) = byte;
            bytes.extend(checksum(&bytes));
            if let Some(cursor) = decode(format, &URL_SAFE_NO_PAD.encode(bytes)) {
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
