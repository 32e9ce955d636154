//! Messages of the `pgoutput` plugin: protocol version 2, values as text.

use watchd_proto::{Cell, Lsn, Malformed, Op};

use super::POSTGRES_EPOCH_UNIX_MICROS;
use super::fields::FieldReader;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Begin {
        /// Where its commit record starts: at or above the end of every earlier commit.
        commit_lsn: Lsn,
        xid: u32,
        /// The commit's time, since the Unix epoch.
        time_micros: i64,
    },
    Commit {
        end_lsn: Lsn,
    },
    Relation(Relation),
    Change(Change<'a>),
    Truncate {
        relations: Vec<u32>,
    },
    /// Written by `pg_logical_emit_message`.
    Logical {
        transactional: bool,
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// Begins a block of a transaction that is still open. Read its messages with [`parse_streamed`].
    StreamStart {
        xid: u32,
    },
    StreamStop,
    StreamCommit(StreamCommit),
    /// The two are equal if the whole transaction has aborted.
    StreamAbort {
        xid: u32,
        subtransaction: u32,
    },
    /// Type and Origin.
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamCommit {
    pub xid: u32,
    pub commit_lsn: Lsn,
    pub end_lsn: Lsn,
    pub time_micros: i64,
}

/// An insert has only a new row, and a delete only an old one. An update may lack the old.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    pub relation: u32,
    pub old: Option<Old<'a>>,
    pub new: Option<Tuple<'a>>,
    pub op: Op,
}

impl Change<'_> {
    /// An update with an old row takes two, since it may turn out to be a delete and an insert.
    pub fn ordinals(&self) -> u64 {
        u64::from(self.old.is_some()) + u64::from(self.new.is_some())
    }
}

/// A row as it was before an update or a delete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Old<'a> {
    /// Whether every column is present. If not, those outside the replica identity read as NULL.
    pub full: bool,
    pub tuple: Tuple<'a>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: u32,
    pub columns: Vec<RelationColumn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    /// Part of the replica identity. Under FULL, every column is.
    pub identity: bool,
}

/// A row's cells, borrowed from the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple<'a> {
    len: u16,
    /// Exactly `len` well-formed cells.
    cells: &'a [u8],
}

impl<'a> Tuple<'a> {
    pub fn len(&self) -> usize {
        self.len.into()
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'a>> + Clone + use<'a> {
        let mut input = FieldReader::new(self.cells);
        (0..self.len).map(move |_| cell(&mut input).expect("parse checked every cell"))
    }
}

/// Reads one whole message. Only Relation and Truncate allocate.
pub fn parse(message: &[u8]) -> Result<Message<'_>, Malformed> {
    let input = &mut FieldReader::new(message);
    parse_body(input.u8()?, input)
}

/// The same within a block. Also gives the transaction or subtransaction, or zero if it names none.
pub fn parse_streamed(message: &[u8]) -> Result<(u32, Message<'_>), Malformed> {
    let input = &mut FieldReader::new(message);
    let kind = input.u8()?;
    let xid = if b"RYIUDTM".contains(&kind) { input.u32()? } else { 0 };
    Ok((xid, parse_body(kind, input)?))
}

/// For a change that has a row of more than `bytes_max`: the same message, with no cells in its rows.
pub fn without_large_rows(message: &[u8], is_streamed: bool, bytes_max: usize) -> Option<Vec<u8>> {
    if message.len() <= bytes_max {
        return None;
    }
    let parsed = if is_streamed { parse_streamed(message).map(|it| it.1) } else { parse(message) };
    let Ok(Message::Change(Change { old, new, .. })) = parsed else { return None };
    let rows = [old.map(|old| (b'K', old.tuple)), new.map(|new| (b'N', new))];
    rows.iter().flatten().any(|(_, row)| text_bytes(row.cells()) > bytes_max).then(|| {
        let cells = rows.iter().flatten().flat_map(|(kind, _)| [*kind, 0, 0]);
        message[..change_header_bytes(is_streamed)].iter().copied().chain(cells).collect()
    })
}

/// The size that a row's limit is for.
pub fn text_bytes<'a>(cells: impl Iterator<Item = Cell<'a>>) -> usize {
    cells.map(|cell| if let Cell::Text(text) = cell { text.len() } else { 0 }).sum()
}

/// The kind, the xid within a block, and the relation.
pub(super) fn change_header_bytes(is_streamed: bool) -> usize {
    if is_streamed { 9 } else { 5 }
}

fn time(input: &mut FieldReader<'_>) -> Result<i64, Malformed> {
    Ok(input.u64()?.cast_signed().saturating_add(POSTGRES_EPOCH_UNIX_MICROS))
}

fn parse_body<'a>(kind: u8, input: &mut FieldReader<'a>) -> Result<Message<'a>, Malformed> {
    let message = match kind {
        b'B' => {
            let commit_lsn = Lsn(input.u64()?);
            let time_micros = time(input)?;
            Message::Begin { commit_lsn, xid: input.u32()?, time_micros }
        }
        b'C' => {
            let _flags = input.u8()?;
            let _commit_lsn = input.u64()?;
            let end_lsn = Lsn(input.u64()?);
            let _time = input.u64()?;
            Message::Commit { end_lsn }
        }
        b'S' => {
            let xid = input.u32()?;
            let _is_first = input.u8()?;
            Message::StreamStart { xid }
        }
        b'E' => Message::StreamStop,
        b'c' => {
            let xid = input.u32()?;
            let _flags = input.u8()?;
            let commit_lsn = Lsn(input.u64()?);
            let end_lsn = Lsn(input.u64()?);
            Message::StreamCommit(StreamCommit {
                xid,
                commit_lsn,
                end_lsn,
                time_micros: time(input)?,
            })
        }
        b'A' => Message::StreamAbort { xid: input.u32()?, subtransaction: input.u32()? },
        b'R' => Message::Relation(relation(input)?),
        b'I' => {
            let relation = input.u32()?;
            Message::Change(Change {
                op: Op::Insert,
                relation,
                old: None,
                new: Some(new_tuple(input)?),
            })
        }
        b'U' => {
            let relation = input.u32()?;
            let old = if input.rest.starts_with(b"N") { None } else { Some(old_tuple(input)?) };
            Message::Change(Change { op: Op::Update, relation, old, new: Some(new_tuple(input)?) })
        }
        b'D' => {
            let relation = input.u32()?;
            Message::Change(Change {
                op: Op::Delete,
                relation,
                old: Some(old_tuple(input)?),
                new: None,
            })
        }
        b'T' => {
            let count = input.u32()?;
            let _options = input.u8()?;
            let relations = (0..count).map(|_| input.u32()).collect::<Result<_, _>>()?;
            Message::Truncate { relations }
        }
        b'M' => {
            let transactional = input.u8()? & 1 == 1;
            let _lsn = input.u64()?;
            let prefix = input.terminated()?;
            let content = input.counted()?;
            Message::Logical { transactional, prefix, content }
        }
        b'Y' | b'O' => return Ok(Message::Ignored),
        _ => return Err(Malformed("pgoutput message: unknown kind")),
    };
    if !input.rest.is_empty() {
        return Err(Malformed("pgoutput message: bytes follow its end"));
    }
    Ok(message)
}

fn relation(input: &mut FieldReader<'_>) -> Result<Relation, Malformed> {
    let oid = input.u32()?;
    let _schema = input.terminated()?;
    let _name = input.terminated()?;
    let _replica_identity = input.u8()?;
    let columns = (0..input.u16()?).map(|_| column(input)).collect::<Result<_, _>>()?;
    Ok(Relation { oid, columns })
}

fn column(input: &mut FieldReader<'_>) -> Result<RelationColumn, Malformed> {
    let identity = input.u8()? & 1 == 1;
    // A bad name in a SQL_ASCII database must cost only its own table.
    let name = String::from_utf8_lossy(input.terminated()?).into_owned();
    let type_oid = input.u32()?;
    let _type_modifier = input.u32()?;
    Ok(RelationColumn { name, type_oid, identity })
}

fn new_tuple<'a>(input: &mut FieldReader<'a>) -> Result<Tuple<'a>, Malformed> {
    match input.u8()? {
        b'N' => tuple(input),
        _ => Err(Malformed("pgoutput change: no new row")),
    }
}

fn old_tuple<'a>(input: &mut FieldReader<'a>) -> Result<Old<'a>, Malformed> {
    match input.u8()? {
        kind @ (b'O' | b'K') => Ok(Old { full: kind == b'O', tuple: tuple(input)? }),
        _ => Err(Malformed("pgoutput change: no old row")),
    }
}

fn tuple<'a>(input: &mut FieldReader<'a>) -> Result<Tuple<'a>, Malformed> {
    let len = input.u16()?;
    let start = input.rest;
    for _ in 0..len {
        cell(input)?;
    }
    Ok(Tuple { len, cells: &start[..start.len() - input.rest.len()] })
}

fn cell<'a>(input: &mut FieldReader<'a>) -> Result<Cell<'a>, Malformed> {
    match input.u8()? {
        b'n' => Ok(Cell::Null),
        b'u' => Ok(Cell::Unchanged),
        b't' => input.counted().map(Cell::Text),
        _ => Err(Malformed("pgoutput row: a value is not text")),
    }
}
