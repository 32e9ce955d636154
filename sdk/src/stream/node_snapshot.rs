//! One node's part of a snapshot: a stream, or for a lookup one answer that has it all.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tonic::{Code, Status, Streaming};
use watchd_net::cluster::{Link, within};
use watchd_net::filtered;
use watchd_proto::pb::snapshot_response::Part;
use watchd_proto::{Assembler, Batch, Malformed, Topology, pb};

pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct NodeSnapshot {
    /// Without its schema.
    pub start: pb::SnapshotStart,
    pub schema: Arc<pb::Schema>,
    parts: Parts,
    assembler: Assembler,
}

enum Parts {
    Streamed(Box<Streaming<pb::SnapshotResponse>>),
    Received(VecDeque<Part>),
}

impl Parts {
    async fn next(&mut self) -> Result<Part, Status> {
        let part = match self {
            Self::Streamed(stream) => {
                within(ANSWER_TIMEOUT, stream.message()).await?.and_then(|message| message.part)
            }
            Self::Received(parts) => parts.pop_front(),
        };
        part.ok_or_else(|| Status::unavailable("it cut a snapshot short"))
    }
}

impl NodeSnapshot {
    pub async fn stream(
        (link, topology, node): (&Link, &Topology, &str),
        request: pb::SnapshotRequest,
    ) -> Result<Self, Status> {
        let request = filtered(request.filter.is_some(), request);
        let stream = link.data(topology, node)?.snapshot(request).await?.into_inner();
        let mut parts = Parts::Streamed(Box::new(stream));
        let Part::Start(mut start) = parts.next().await? else {
            return Err(Malformed("snapshot").into());
        };
        let schema = Arc::new(start.schema.take().unwrap_or_default());
        Ok(Self { start, schema, parts, assembler: Assembler::default() })
    }

    /// It may have frozen rows. `None` if the node needs a stream for them.
    pub async fn look_up(
        (link, topology, node): (&Link, &Topology, &str),
        request: pb::SnapshotRequest,
    ) -> Result<Option<Self>, Status> {
        let pb::SnapshotRequest { spans, at_least, revision, filter, .. } = request;
        let table = spans.first().map_or(0, |span| span.table);
        let request = pb::GetRequest { table, keys: Vec::new(), at_least, revision, filter, spans };
        let answer = match link.local().filter(|local| local.name() == node) {
            Some(local) => local.get(request).await,
            None => Box::pin(get((link, topology, node), request)).await,
        };
        let (mut response, schema) = match answer {
            Err(status) if status.code() == Code::OutOfRange => return Ok(None),
            answer => answer?,
        };
        let mut parts = VecDeque::new();
        for (index, bytes) in (0..).zip(response.span_bytes) {
            let data = response.rows.split_to(response.rows.len().min(bytes as usize));
            parts.extend((bytes > 0).then_some(Part::Rows(pb::Frames { data, more: false })));
            parts.push_back(Part::SpanEnd(index));
        }
        let start = response.start.ok_or(Malformed("get"))?;
        Ok(Some(Self {
            start,
            schema,
            parts: Parts::Received(parts),
            assembler: Assembler::default(),
        }))
    }

    /// The next rows of the present span, or `None` at its end. A batch may be empty.
    pub async fn next(&mut self) -> Result<Option<Batch>, Status> {
        match self.parts.next().await? {
            Part::Rows(piece) => Ok(Some(self.assembler.push(piece)?)),
            Part::SpanEnd(_) => Ok(None),
            Part::Start(_) => Err(Malformed("snapshot").into()),
        }
    }
}

/// Gives the schema beside the answer, as the node in this process does.
pub async fn get(
    (link, topology, node): (&Link, &Topology, &str),
    request: pb::GetRequest,
) -> Result<(pb::GetResponse, Arc<pb::Schema>), Status> {
    let request = filtered(request.filter.is_some(), request);
    let mut response = link.data(topology, node)?.get(request).await?.into_inner();
    let schema = response.start.as_mut().and_then(|start| start.schema.take());
    Ok((response, Arc::new(schema.ok_or(Malformed("get"))?)))
}
