//! A streamed transaction that has committed.
//!
//! The decoder gets only its landmarks, and so decides all that it would have for the whole
//! transaction. The changes are framed by those decisions later, a page at a time, as nodes ask.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use watchd_proto::{Batch, Header, Lsn, Malformed, Position, TableId};
use watchd_source::{Part, Spilled};

use super::decode::Decoder;
use super::framer::{Framer, Target};
use super::spool::{Landmark, Spool, messages, unreadable};
use crate::wire::pgoutput::{self, Message, StreamCommit};

/// What the decoder has made of the landmarks.
#[derive(Default)]
struct Decisions {
    header: Header,
    /// By relation, each with the ordinal from which it holds.
    targets: HashMap<u32, Vec<(u64, Option<Target>)>>,
    /// By ordinal.
    truncations: BTreeMap<u64, Vec<Header>>,
}

impl Decisions {
    fn frame(&self, page: &[u8], mut ordinal: u64, framer: &mut Framer) -> Result<(), Malformed> {
        for (_, data) in messages(page) {
            match pgoutput::parse_streamed(data)?.1 {
                Message::Change(change) => {
                    let targets = self.targets.get(&change.relation).ok_or(Malformed("spool"))?;
                    let reached = &targets[..targets.partition_point(|(at, _)| *at <= ordinal)];
                    if let Some((at, Some(target))) = reached.last() {
                        let position = Position { ordinal, ..self.header.position };
                        let trusted = (*at != ordinal && !target.is_trusted)
                            .then(|| Target { is_trusted: true, ..target.clone() });
                        let target = trusted.as_ref().unwrap_or(target);
                        framer.push_change(Header { position, ..self.header }, &change, target);
                    }
                    ordinal += change.ordinals();
                }
                Message::Truncate { relations } => {
                    let frames = self.truncations.get(&ordinal).into_iter().flatten();
                    frames.for_each(|header| framer.push_bare(*header));
                    ordinal += relations.len() as u64;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

pub struct Replay {
    spool: Spool,
    landmarks: std::vec::IntoIter<Landmark>,
    decisions: Decisions,
}

impl Replay {
    pub fn begin(mut spool: Spool, commit: StreamCommit, decoder: &mut Decoder) -> Self {
        let StreamCommit { xid, commit_lsn, end_lsn, time_micros } = commit;
        decoder.begin(commit_lsn, xid, time_micros);
        let position = Position { lsn: end_lsn, ordinal: 0 };
        let header = Header { position, xid, time_micros, ..Header::default() };
        let landmarks = std::mem::take(&mut spool.landmarks).into_iter();
        Self { spool, landmarks, decisions: Decisions { header, ..Decisions::default() } }
    }

    pub fn end(&self) -> Lsn {
        self.decisions.header.position.lsn
    }

    /// Goes through the landmarks, and stops after a relation that does not fit, whose oid it returns.
    pub fn advance(&mut self, decoder: &mut Decoder) -> Result<Option<u32>, Malformed> {
        for landmark in &mut self.landmarks {
            match landmark {
                Landmark::Relation(relation, number) => {
                    let oid = relation.oid;
                    decoder.describe(relation, number);
                    if !decoder.fits(oid) {
                        return Ok(Some(oid));
                    }
                }
                Landmark::Change { ordinal, relation } => {
                    decoder.skip_to(ordinal)?;
                    let target = decoder.resolve(relation)?;
                    self.decisions.targets.entry(relation).or_default().push((ordinal, target));
                }
                Landmark::Truncate { ordinal, relations } => {
                    decoder.skip_to(ordinal)?;
                    self.decisions.truncations.insert(ordinal, decoder.truncate(&relations)?);
                }
                Landmark::Barrier(content) => decoder.note_barrier(content)?,
            }
        }
        Ok(None)
    }

    /// Leaves the decoder with the frames of the tail, just before the commit. Returns the pages.
    pub fn finish(self, decoder: &mut Decoder) -> Result<Pages, Malformed> {
        let Self { spool, decisions, .. } = self;
        decisions.frame(&spool.tail, spool.tail_ordinal(), &mut decoder.framer)?;
        decoder.skip_to(spool.ordinal)?;
        let targets = decisions.targets.values().flatten().flat_map(|(_, target)| target);
        let truncated = decisions.truncations.values().flatten().map(|header| header.table);
        let tables = targets.map(|target| target.table.id).chain(truncated).collect();
        let decisions = Arc::new(decisions);
        let parts = spool.pages.into_iter().map(|page| {
            let decisions = decisions.clone();
            Arc::new(StreamedPart { messages: page.messages, ordinals: page.ordinals, decisions })
                as Arc<dyn Part>
        });
        Ok((parts.collect(), tables))
    }
}

/// With the tables that they may have changes of.
type Pages = (Vec<Arc<dyn Part>>, BTreeSet<TableId>);

struct StreamedPart {
    messages: Spilled,
    ordinals: std::ops::Range<u64>,
    decisions: Arc<Decisions>,
}

impl Part for StreamedPart {
    fn size(&self) -> usize {
        self.messages.size()
    }

    fn last_ordinal(&self) -> u64 {
        self.ordinals.end - 1
    }

    fn read(&self) -> io::Result<Batch> {
        let mut framer = Framer::default();
        let framed = self.decisions.frame(&self.messages.read()?, self.ordinals.start, &mut framer);
        framed.map_err(unreadable)?;
        framer.finish();
        framer.frames.stamp(self.decisions.header.position.lsn);
        Ok(framer.frames.finish())
    }
}
