//! Converts text from a database's encoding to UTF-8, exactly as that server does.
//!
//! PostgreSQL stores bytes that it cannot convert, such as 0x81 in WIN1252, and fails whatever has
//! to send them converted. Where that would stop every table, we ask for the bytes and convert here.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_postgres::{Client, SimpleQueryMessage};
use watchd_proto::Malformed;

use super::{PostgresError, Replication};

/// Stands for what cannot be converted. Unlike the original bytes, it can never pass for UTF-8.
const NOT_UTF8: u8 = 0xff;
const BAD_MAPPING: Malformed = Malformed("mapping of PostgreSQL's encoding");

/// By encoding and release, since learning a multibyte one takes thousands of conversions.
static LEARNED: Mutex<BTreeMap<(String, String), Arc<Charset>>> = Mutex::new(BTreeMap::new());

/// A trie. In every encoding that a database can have, a byte below 0x80 is always ASCII.
pub struct Charset([Entry; 128]);

enum Entry {
    Unmapped,
    /// EUC_JIS_2004 has characters that become two code points.
    Character(Box<str>),
    Prefix(Box<Charset>),
}

impl Charset {
    /// `None` if the database's text needs no conversion.
    pub async fn of(sql: &Client) -> Result<Option<Arc<Self>>, PostgresError> {
        Self::learn(sql).await
    }

    pub(super) async fn learn(
        mut session: impl Session,
    ) -> Result<Option<Arc<Self>>, PostgresError> {
        let encoding = session.query_value("SHOW server_encoding").await?;
        if matches!(encoding.as_str(), "UTF8" | "SQL_ASCII") {
            return Ok(None);
        }
        let key = (encoding, session.query_value("SHOW server_version_num").await?);
        if let Some(known) = LEARNED.lock().get(&key) {
            return Ok(Some(known.clone()));
        }
        let pairs = session.query_value(include_str!("charset.sql")).await?;
        let charset = Arc::new(Self::parse(&pairs)?);
        LEARNED.lock().insert(key, charset.clone());
        Ok(Some(charset))
    }

    fn empty() -> Self {
        Self([const { Entry::Unmapped }; 128])
    }

    fn parse(pairs: &str) -> Result<Self, Malformed> {
        let mut charset = Self::empty();
        for pair in pairs.split(' ') {
            let (bytes, text) = pair.split_once(':').ok_or(BAD_MAPPING)?;
            let bytes = hex::decode(bytes).map_err(|_| BAD_MAPPING)?;
            let text = hex::decode(text).map_err(|_| BAD_MAPPING)?;
            charset.insert(&bytes, str::from_utf8(&text).map_err(|_| BAD_MAPPING)?)?;
        }
        Ok(charset)
    }

    fn insert(&mut self, bytes: &[u8], text: &str) -> Result<(), Malformed> {
        let (first, rest) = bytes.split_first().ok_or(BAD_MAPPING)?;
        let entry = &mut self.0[index_of(*first).ok_or(BAD_MAPPING)?];
        if matches!(entry, Entry::Unmapped) {
            *entry = match rest {
                [] => Entry::Character(text.into()),
                _ => Entry::Prefix(Box::new(Self::empty())),
            };
        }
        match entry {
            Entry::Prefix(next) => next.insert(rest, text),
            _ if rest.is_empty() => Ok(()),
            _ => Err(BAD_MAPPING),
        }
    }

    /// Appends `text` to `out`. The result is UTF-8 if, and only if, PostgreSQL could convert it.
    pub(super) fn append(&self, mut text: &[u8], out: &mut Vec<u8>) {
        loop {
            let ascii_len = text.iter().take_while(|byte| byte.is_ascii()).count();
            out.extend_from_slice(&text[..ascii_len]);
            text = &text[ascii_len..];
            if text.is_empty() {
                return;
            }
            out.extend_from_slice(
                self.take_character(&mut text).map_or(&[NOT_UTF8], str::as_bytes),
            );
        }
    }

    /// The result is UTF-8 if, and only if, PostgreSQL could convert `text`.
    pub fn convert(&self, text: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(text.len());
        self.append(text, &mut out);
        out
    }

    /// Never takes an ASCII byte, so whatever delimits a bad character survives it.
    fn take_character(&self, text: &mut &[u8]) -> Option<&str> {
        let (first, rest) = text.split_first()?;
        let entry = &self.0[index_of(*first)?];
        *text = rest;
        match entry {
            Entry::Unmapped => None,
            Entry::Character(character) => Some(character),
            Entry::Prefix(next) => next.take_character(text),
        }
    }
}

fn index_of(byte: u8) -> Option<usize> {
    byte.checked_sub(0x80).map(usize::from)
}

/// Either kind of session can tell its database's encoding.
pub(super) trait Session {
    async fn query_value(&mut self, query: &str) -> Result<String, PostgresError>;
}

impl Session for &mut Replication {
    async fn query_value(&mut self, query: &str) -> Result<String, PostgresError> {
        Replication::query_value(self, query).await
    }
}

impl Session for &Client {
    async fn query_value(&mut self, query: &str) -> Result<String, PostgresError> {
        let replies = self.simple_query(query).await?;
        let value = replies.iter().find_map(|reply| match reply {
            SimpleQueryMessage::Row(row) => row.get(0),
            _ => None,
        });
        Ok(value.ok_or(BAD_MAPPING)?.to_owned())
    }
}
