//! A replica's side of a comparison: its rows at a version that was chosen after they were pinned.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::task::block_in_place;
use tonic::{Status, Streaming};
use watchd_proto::pb::checksum_request::Step;
use watchd_proto::pb::checksum_response::Answer;
use watchd_proto::{BATCH_BYTES_TARGET, History, Key, Lsn, Op, Position, Shape, Version, pb};

use super::replicas::{Audience, LocalReplicas, discarded};
use crate::comparison::digest::{Sums, bucket_of, hash_row};
use crate::follower::FeedContact;
use crate::outbox::Outbox;
use crate::store::{LogRead, Piece, Pinned, Store};

/// Keys that may change in one range between the pin and the chosen version.
const CHANGED_KEYS_MAX: usize = 1_000_000;
const LISTED_BYTES_MAX: usize = 1 << 20;
const CATCH_UP_MAX: Duration = Duration::from_secs(60);
const CATCH_UP_POLL: Duration = Duration::from_millis(100);

pub async fn serve(
    local: &LocalReplicas,
    contact: &FeedContact,
    mut requests: Streaming<pb::ChecksumRequest>,
    outbox: Outbox<pb::ChecksumResponse>,
) -> Result<(), Status> {
    let store = &*local.store;
    let is_cut_off = || contact.is_cut_off(&local.link.topology());
    let out_of_order = || Status::invalid_argument("the steps of a checksum are pin, at and list");
    let mut next =
        async || Ok::<_, Status>(requests.message().await?.and_then(|request| request.step));
    let answer = |answer| outbox.send(pb::ChecksumResponse { answer: Some(answer) });

    let Some(Step::Pin(pb::PinSpans { history, spans })) = next().await? else {
        return Err(out_of_order());
    };
    if is_cut_off() {
        return Err(Status::unavailable("it does not hear from the reader"));
    }
    let replicas = store.replicas();
    let covered =
        (0..).zip(spans).filter_map(|(index, span)| Some((index, replicas.cover(&span.into())?)));
    let spans: BTreeMap<u32, Vec<Piece>> = covered.collect();
    let all: Vec<Piece> = spans.values().flatten().cloned().collect();
    let (pinned, ..) =
        local.pin(&all, Version { history: History(history), lsn: Lsn(0) }, Audience::Peer).await?;
    let table = all[0].replica.span.table;
    let _log = store.log_pins.pin(table, pinned.lsn);
    answer(Answer::Pinned(pb::PinnedSpans {
        spans: spans.keys().map(|index| (*index, 0)).collect(),
    }))
    .await?;

    let Some(Step::At(at)) = next().await? else { return Err(out_of_order()) };
    let at = Lsn(at);
    let mut frontiers = store.frontiers();
    let began = Instant::now();
    while frontiers.borrow_and_update().reached(table) < at || at < pinned.lsn {
        // A node that has given up its last replica leaves the feed, and would never get there.
        let is_covered = all.iter().all(|piece| piece.replica.covers(&piece.keys));
        if at < pinned.lsn || !is_covered || is_cut_off() || began.elapsed() > CATCH_UP_MAX {
            return Err(Status::unavailable(format!("it cannot get from {} to {at}", pinned.lsn)));
        }
        _ = tokio::time::timeout(CATCH_UP_POLL, frontiers.changed()).await;
    }
    let frontier = store.frontier();
    let layout = (frontier.layouts.get(&table).cloned())
        .filter(|_| frontier.history == pinned.history)
        .filter(|_| all.iter().all(|it| it.replica.is_ready_for(&it.keys)))
        .ok_or_else(discarded)?;
    // The source's snapshot has shown that no DDL on columns is in doubt at that version.
    let at = (at, layout.at(Position::end_of(at)));
    for pieces in spans.values() {
        let mut sums = Sums::default();
        block_in_place(|| each_row(store, &pinned, pieces, at, |key, hash| sums.add(key, hash)))?;
        answer(Answer::Sums(pb::Sums { buckets: sums.0 })).await?;
    }

    while let Some(step) = next().await? {
        let Step::List(pb::ListBuckets { span, buckets }) = step else {
            return Err(out_of_order());
        };
        let mut rows = pb::RowHashes::default();
        let mut bytes = 0;
        let list = |key: &[u8], hash| {
            if buckets.contains(&bucket_of(key)) && bytes < LISTED_BYTES_MAX {
                bytes += key.len() + size_of::<u64>();
                rows.keys.push(key.to_vec().into());
                rows.hashes.push(hash);
            }
        };
        block_in_place(|| {
            each_row(store, &pinned, spans.get(&span).ok_or_else(out_of_order)?, at, list)
        })?;
        rows.is_cut = bytes >= LISTED_BYTES_MAX;
        answer(Answer::Rows(rows)).await?;
    }
    Ok(())
}

/// Visits the key and hash of every row as it was at `at`, in no order.
fn each_row(
    store: &Store,
    pinned: &Pinned<'_>,
    pieces: &[Piece],
    (at, shape): (Lsn, &Shape),
    mut visit: impl FnMut(&[u8], u64),
) -> Result<(), Status> {
    for piece in pieces {
        let (truncated, changed) = changes(store, piece, pinned.lsn, at, shape)?;
        let mut rest = piece.clone();
        while !truncated && let Some(rows) = pinned.rows(&mut rest, Some(shape))? {
            let unchanged = rows.frames().filter(|row| !changed.contains_key(row.key()));
            unchanged.for_each(|row| visit(row.key(), hash_row(row.key(), row.cells())));
        }
        for (key, hash) in changed {
            hash.inspect(|hash| visit(&key.0, *hash));
        }
    }
    Ok(())
}

/// Whether the piece was truncated in `(after, through]`, and the last hash of each key changed since.
fn changes(
    store: &Store,
    piece: &Piece,
    after: Lsn,
    through: Lsn,
    shape: &Shape,
) -> Result<(bool, BTreeMap<Key, Option<u64>>), Status> {
    let mut truncated = false;
    let mut changed = BTreeMap::new();
    let mut shown = Vec::new();
    let mut read = Position::end_of(after);
    let end = Position::end_of(through);
    while read < end {
        let reading = store.checked(
            &piece.replica,
            piece.replica.read_after(&piece.keys, read, BATCH_BYTES_TARGET, false),
        )?;
        let LogRead::Events { batches, are_all } = reading else { return Err(discarded()) };
        for mut batch in batches {
            batch.split_through(read);
            read = batch.last().map_or(read, |last| last.position());
            for event in piece.select(batch.split_through(end)).frames() {
                let hash = (event.op() != Op::Delete)
                    .then(|| hash_row(event.key(), shape.show(event.cells(), &mut shown)));
                match event.op() {
                    Op::Truncate => (truncated, changed) = (true, BTreeMap::new()),
                    _ => _ = changed.insert(Key::from(event.key().to_vec()), hash),
                }
            }
        }
        if changed.len() > CHANGED_KEYS_MAX {
            return Err(Status::unavailable(
                "too many rows changed while the source's snapshot was being taken",
            ));
        }
        read = if are_all { end } else { read };
    }
    Ok((truncated, changed))
}
