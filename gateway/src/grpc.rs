//! `GatewayService`.

use std::collections::VecDeque;

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use prost::Message;
use tonic::{Request, Response, Status};
use watchd_net::server::Grant;
use watchd_proto::pb::gateway_service_server::GatewayService;
use watchd_proto::pb::signal::Type;
use watchd_proto::{micros_of, pb};
use watchd_sdk::{Change, Fresh, Row, Selection, Signal, Table};

use crate::arguments::{Extras, parse_fresh};
use crate::batches::{Batches, Collected};
use crate::following::{Item, Start};
use crate::lines::{missed_word, write_row};
use crate::reads::{CALLER_HEADER, Reads, Scanned, status_of};
use crate::stall;

/// Well under gRPC's default limit of 4 MiB for a message.
const PIECE_BYTES_MAX: usize = 1 << 20;

/// For one table, before those on one column are joined.
const CONDITIONS_MAX: usize = 1000;

type Messages<T> = BoxStream<'static, Result<T, Status>>;

fn selection(asked: pb::Selection) -> Result<Selection, Status> {
    let pb::Selection { table, start, end, prefix, r#where, columns } = asked;
    if r#where.len() > CONDITIONS_MAX {
        return Err(Status::invalid_argument(format!("give at most {CONDITIONS_MAX} conditions")));
    }
    let mut selection = Selection::table(&table).start(start).prefix(prefix).columns(columns);
    for pb::selection::Condition { column, values, null } in r#where {
        selection = selection.where_in(&column, values);
        selection = if null { selection.where_null(&column) } else { selection };
    }
    Ok(if end.is_empty() { selection } else { selection.end(end) })
}

fn caller<T>(request: &Request<T>) -> Option<&[u8]> {
    Some(request.metadata().get(CALLER_HEADER)?.as_bytes())
}

fn about(kind: Type, table: &Table) -> pb::Signal {
    pb::Signal { r#type: kind.into(), table: table.name().to_string(), ..Default::default() }
}

fn with_key(signal: pb::Signal, row: &Row) -> pb::Signal {
    pb::Signal { key: row.key().into_iter().map(str::to_owned).collect(), ..signal }
}

fn json_of(row: &Row, text: bool) -> Bytes {
    let mut json = Vec::new();
    write_row(row, text, &mut json);
    json.into()
}

fn with_row(signal: pb::Signal, row: &Row, text: bool) -> pb::Signal {
    pb::Signal { row: json_of(row, text), ..with_key(signal, row) }
}

fn convert(item: Item<Status>, text: bool) -> Result<pb::Signal, Status> {
    let signal = match item {
        Item::Signal(signal) => signal,
        Item::Waiting(why) => {
            let detail = why.message().into();
            return Ok(pb::Signal { r#type: Type::Heartbeat.into(), detail, ..Default::default() });
        }
    };
    Ok(match signal {
        Signal::Resync(table, cause) => pb::Signal {
            reason: cause.reason.into(),
            detail: cause.detail,
            ..about(Type::Resync, &table)
        },
        Signal::Schema(table) => {
            let column = |(name, sql_type): (&str, &str)| pb::signal::Column {
                name: name.into(),
                r#type: sql_type.into(),
            };
            pb::Signal {
                columns: table.columns().map(column).collect(),
                key_columns: table.key_columns().map(str::to_owned).collect(),
                ..about(Type::Schema, &table)
            }
        }
        Signal::Row(record) => with_row(about(Type::Row, &record.table), &record.row, text),
        Signal::SnapshotEnd(table) => about(Type::SnapshotEnd, &table),
        Signal::Event(event) => pb::Signal {
            version: event.version.to_string(),
            ordinal: event.ordinal,
            xid: event.xid,
            time_micros: micros_of(event.commit_time),
            old: event.old.as_ref().map(|old| json_of(old, text)).unwrap_or_default(),
            ..match &event.change {
                Change::Insert(new) => with_row(about(Type::Insert, &new.table), &new.row, text),
                Change::Update(new) => with_row(about(Type::Update, &new.table), &new.row, text),
                Change::Delete(old) => with_key(about(Type::Delete, &old.table), &old.row),
                Change::Truncate(table) => about(Type::Truncate, table),
            }
        },
        Signal::Progress(cursor) => pb::Signal {
            r#type: Type::Progress.into(),
            version: cursor.version().to_string(),
            cursor: cursor.to_string(),
            ..Default::default()
        },
        Signal::Alter(alter) => pb::Signal {
            drop: alter.dropped,
            rename: alter.renamed.into_iter().collect(),
            add: json_of(&alter.added, text),
            version: alter.version.to_string(),
            ..about(Type::Alter, &alter.table)
        },
        Signal::Repair(repair) => pb::Signal {
            reason: repair.cause.reason.into(),
            detail: repair.cause.detail,
            missed: missed_word(repair.missed).into(),
            ..about(Type::Repair, &repair.table)
        },
        Signal::Remove(record) => with_key(about(Type::Delete, &record.table), &record.row),
        other => return Err(Status::internal(format!("there is no message for {other:?}"))),
    })
}

/// One batch as the signals of one message, or of several if a row is too large.
#[derive(Default)]
struct Packer {
    full: VecDeque<Vec<pb::Signal>>,
    open: Vec<pb::Signal>,
    bytes: usize,
}

impl Packer {
    fn add(&mut self, mut signal: pb::Signal) -> usize {
        self.bytes += signal.encoded_len();
        while signal.row.len() + signal.old.len() + signal.add.len() > PIECE_BYTES_MAX {
            let mut room = PIECE_BYTES_MAX;
            let [row, old, add] = [&mut signal.row, &mut signal.old, &mut signal.add].map(|json| {
                let front = json.split_to(json.len().min(room));
                room -= front.len();
                front
            });
            let piece =
                pb::Signal { r#type: Type::Piece.into(), row, old, add, ..Default::default() };
            self.open.push(piece);
            self.full.push_back(std::mem::take(&mut self.open));
        }
        self.open.push(signal);
        self.bytes
    }
}

/// Silence gives a message with no signals.
fn pack<T: Send + 'static>(
    batches: Batches<T>,
    convert: impl Fn(T) -> Result<pb::Signal, Status> + Send + Sync + 'static,
) -> Messages<Vec<pb::Signal>> {
    let packed = stream::try_unfold((batches, convert), |(mut batches, convert)| async move {
        let mut packer = Packer::default();
        let collected = batches.collect(|item| Ok(packer.add(convert(item)?))).await?;
        let messages = stream::iter(packer.full.into_iter().chain([packer.open]).map(Ok));
        Ok::<_, Status>((collected != Collected::End).then_some((messages, (batches, convert))))
    });
    stall::guard(packed.try_flatten())
}

#[tonic::async_trait]
impl GatewayService for Reads {
    type WatchStream = Messages<pb::GatewayServiceWatchResponse>;
    type ScanStream = Messages<pb::ScanResponse>;

    async fn watch(
        &self,
        request: Request<pb::GatewayServiceWatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let grant = Grant::of(&request)?;
        let reads = self.clone().on_behalf_of(caller(&request));
        let pb::GatewayServiceWatchRequest { selections, after, text, patch, old } =
            request.into_inner();
        let start = match after.parse() {
            _ if after.is_empty() => Start::Snapshot,
            Ok(cursor) => Start::After(cursor),
            Err(bad) => return Err(Status::invalid_argument(format!("after: {bad}"))),
        };
        let extras = Extras { patch, old };
        let selections = selections.into_iter().map(|it| Ok(extras.add_to(selection(it)?)));
        let selections = selections.collect::<Result<_, Status>>()?;
        let signals = Reads::watch(&reads, grant, (selections, 0), start, None).await?;
        let messages = pack(signals, move |item| convert(item, text));
        Ok(Response::new(
            messages.map_ok(|signals| pb::GatewayServiceWatchResponse { signals }).boxed(),
        ))
    }

    async fn scan(
        &self,
        request: Request<pb::ScanRequest>,
    ) -> Result<Response<Self::ScanStream>, Status> {
        let grant = Grant::of(&request)?;
        let pb::ScanRequest { selection: selected, fresh, text } = request.into_inner();
        let fresh = match parse_fresh(&fresh) {
            _ if fresh.is_empty() => Fresh::Linearizable,
            parsed => parsed.map_err(|why| Status::invalid_argument(format!("fresh: {why}")))?,
        };
        let Scanned { version, mut missing_index, rows } =
            Reads::scan(self, &grant, selection(selected.unwrap_or_default())?, fresh).await?;
        let blank = || pb::Signal { r#type: Type::Row.into(), ..Default::default() };
        let messages = stream::iter([Ok(Vec::new())])
            .chain(pack(rows, move |row| Ok(with_row(blank(), &row, text))));
        let response = move |signals| pb::ScanResponse {
            version: version.to_string(),
            signals,
            missing_index: missing_index.take().unwrap_or_default(),
        };
        Ok(Response::new(messages.map_ok(response).boxed()))
    }

    async fn barrier(
        &self,
        request: Request<pb::GatewayServiceBarrierRequest>,
    ) -> Result<Response<pb::GatewayServiceBarrierResponse>, Status> {
        let client = self.clone().on_behalf_of(caller(&request)).client;
        let version = client.barrier().await.map_err(status_of)?.to_string();
        Ok(Response::new(pb::GatewayServiceBarrierResponse { version }))
    }
}
