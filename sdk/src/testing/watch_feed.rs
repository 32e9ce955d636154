//! What the simulated node sends to one watch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tonic::Status;
use watchd_proto::pb::{Reason, WatchMode, WatchResponse};
use watchd_proto::{BatchBuilder, Header, Layout, Op, Position, Selector, Span, pb};

use super::database::Change;
use super::world::World;

pub struct WatchFeed {
    /// Each with the position through which it has been sent.
    spans: Vec<(Span, Position)>,
    mode: WatchMode,
    wants_old: bool,
    filters: BTreeMap<u64, pb::Filter>,
}

impl WatchFeed {
    pub fn new(request: pb::WatchRequest) -> Self {
        let watched = |watched: &pb::WatchedSpan| {
            let span = watched.span.clone().unwrap_or_default();
            (span.into(), watched.after.unwrap_or_default().into())
        };
        Self {
            spans: request.spans.iter().map(watched).collect(),
            mode: request.mode(),
            wants_old: request.old,
            filters: request.filters,
        }
    }

    /// The span's filter, bound at `after`, and the layout that it shows.
    fn bind(
        &self,
        layout: &Layout,
        (span, after): (&Span, Position),
    ) -> Result<(Selector, Arc<Layout>), Status> {
        let filter = self.filters.get(&span.table.0).cloned().unwrap_or_default();
        let selector = Selector::new(&filter, layout.at(after))?;
        let shown = selector.project(&Layout::new(layout.stored.clone()).into());
        Ok((selector, shown))
    }

    /// All that is visible and has not been sent.
    pub fn advance(&mut self, world: &World) -> Result<Vec<WatchResponse>, Status> {
        let end = Position::end_of(world.visible());
        let mut messages = Vec::new();
        for (span, after) in &self.spans {
            messages.extend(self.announce(world, span, *after)?);
        }
        if messages.iter().any(|message| !message.resyncs.is_empty()) {
            return Ok(messages);
        }
        let mut events = BatchBuilder::default();
        let unsent = self.spans.iter().map(|(_, after)| *after).min().unwrap_or(end);
        for change in world.database.log.iter().take_while(|change| change.position <= end) {
            if change.position > unsent {
                self.push(world, change, &mut events)?;
            }
        }
        self.spans.iter_mut().for_each(|(_, after)| *after = end.max(*after));
        messages.extend(events.finish().pieces().map(|piece| {
            let progress = if piece.more { 0 } else { end.lsn.0 };
            WatchResponse { events: Some(piece), progress, ..Default::default() }
        }));
        Ok(messages)
    }

    /// The span's columns at `after` and the patches that follow, or a resync in their place.
    fn announce(
        &self,
        world: &World,
        span: &Span,
        after: Position,
    ) -> Result<Vec<WatchResponse>, Status> {
        let (name, layout) = world.table_of(span)?;
        let resync = |cause| {
            let resyncs = vec![pb::Resync { span: Some(span.clone().into()), cause }];
            Ok(vec![WatchResponse { resyncs, ..Default::default() }])
        };
        let Ok((selector, shown)) = self.bind(layout, (span, after)) else {
            return resync(Some(
                Reason::SchemaChanged.because("the cursor is from before a column"),
            ));
        };
        let shapes = layout.between(after, Position::end_of(world.visible()).max(after));
        if let Err(cause) = shapes.iter().try_for_each(|shape| selector.check_names(shape)) {
            return resync(Some(cause));
        }
        let layout = shown;
        let is_due = |at: Position| at > after && at.lsn <= world.visible();
        let table = span.table.0;
        let mut cause = None;
        let mut alters = Vec::new();
        for (before, alter) in layout.alters_after(after) {
            if is_due(alter.at.unwrap_or_default().into()) {
                if !alter.is_widening(&before.schema) {
                    cause = Some(Reason::SchemaChanged.because("the test has changed a column"));
                }
                alters.push(pb::Alter { table, ..alter });
            }
        }
        let differences =
            world.database.log.iter().filter(|it| it.is_difference() && it.table == *name);
        let positions = differences.map(|change| change.position).filter(|at| is_due(*at));
        let repair = |lsn| pb::RepairWindow {
            id: lsn,
            span: Some(span.clone().into()),
            after: lsn - 1,
            before: lsn,
            cause: Some(Reason::SlotAdvanced.because("the test asked for a repair")),
            missed: pb::Missed::Any.into(),
            ..Default::default()
        };
        let repairs = Vec::from_iter(
            BTreeSet::from_iter(positions.map(|at| at.lsn.0)).into_iter().map(repair),
        );
        let cause = cause.or_else(|| repairs.first()?.cause.clone());
        if cause.is_some() && self.mode < WatchMode::Patches {
            return resync(cause);
        }
        let schemas =
            vec![pb::TableSchema { table, schema: Some((*layout.at(after).schema).clone()) }];
        let mut messages = vec![
            WatchResponse { schemas, ..Default::default() },
            WatchResponse { alters, ..Default::default() },
            WatchResponse { repairs, ..Default::default() },
        ];
        messages.retain(|message| *message != WatchResponse::default());
        Ok(messages)
    }

    /// Adds `change` to `events`, if it is watched and has not been sent.
    fn push(
        &self,
        world: &World,
        change: &Change,
        events: &mut BatchBuilder,
    ) -> Result<(), Status> {
        let Change { op, position, ref key, .. } = *change;
        for (span, after) in &self.spans {
            let (name, layout) = world.table_of(span)?;
            if *name != change.table
                || position <= *after
                || !span.keys.contains(&key.0)
                || (change.is_difference() && self.mode != WatchMode::Patches)
            {
                continue;
            }
            let xid = position.lsn.0 as u32;
            let header = Header { op, table: span.table, position, xid, ..Header::default() };
            let mut stored = BatchBuilder::default();
            let old = change.old.as_deref().unwrap_or_default();
            stored.push_with_old(header, &key.0, &change.cells, Some(old));
            let (selector, shown) = self.bind(layout, (span, *after))?;
            let mut selected = BatchBuilder::default();
            for event in stored.finish().frames() {
                let event = (event, layout.at(position));
                let outcome = selector.select(event, false, &mut Default::default(), &mut selected);
                outcome.expect("it has its old row");
            }
            let show = |stored: &[u8]| shown.at(position).show(stored, &mut Vec::new()).to_vec();
            for event in selected.finish().frames() {
                let has_old = self.wants_old && matches!(event.op(), Op::Update | Op::Delete);
                let old = event.old().filter(|_| has_old).map(show);
                events.push_with_old(event.header(), &key.0, &show(event.cells()), old.as_deref());
            }
        }
        Ok(())
    }
}
