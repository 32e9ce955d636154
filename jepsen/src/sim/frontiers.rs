//! A watch over several nodes, each of which merges several logs. Both levels run the real
//! [`Merge`]. Nodes lag, streams break, and ranges change hands between connections.

use std::time::Duration;

use rand::RngExt;
use watchd_proto::{Batch, BatchBuilder, Header, Lsn, Merge, Position};

use super::event_queue::{Broken, EventQueue, Trace};

const RANGES: usize = 5;
const FAULTS_END: Duration = Duration::from_secs(3);
const CONVERGED_BY: Duration = Duration::from_secs(6);

#[derive(Debug)]
enum Event {
    Commit,
    /// The node's store gets some way through the source's changes.
    Feed(usize),
    /// The node reads its logs for a connection, and sends what its merge releases.
    Serve {
        node: usize,
        connection: u64,
    },
    Receive {
        node: usize,
        connection: u64,
        events: Batch,
        progress: Option<Lsn>,
    },
    Reconnect,
}

/// One node's end of the current connection.
struct Stream {
    merge: Merge,
    /// Each range that it serves, and how far that log has been read.
    lanes: Vec<(usize, Position)>,
    /// A connection delivers in order.
    arrives_at: Duration,
}

struct World {
    queue: EventQueue<Event>,
    /// Each change and its range. `None` is a truncate, which is in every log.
    changes: Vec<(Position, Option<usize>)>,
    /// Inclusive: how far each node has applied them.
    applied: Vec<Position>,
    connection: u64,
    streams: Vec<Stream>,
    merge: Merge,
    /// How many changes the consumer has, and the position after which it resumes.
    delivered: usize,
    cursor: Position,
}

pub fn simulate(seed: u64, trace: &mut Trace) -> Result<(), Broken> {
    let mut queue = EventQueue::new(seed);
    let nodes = queue.random.random_range(1..=3);
    let applied = vec![Position::default(); nodes];
    let merge = Merge::new(nodes);
    let mut world = World {
        queue,
        changes: Vec::new(),
        applied,
        connection: 0,
        streams: Vec::new(),
        merge,
        delivered: 0,
        cursor: Position::default(),
    };
    for event in [Event::Commit, Event::Reconnect].into_iter().chain((0..nodes).map(Event::Feed)) {
        world.queue.after(Duration::ZERO, event);
    }
    while let Some(event) = world.queue.next(trace).filter(|_| world.queue.now < CONVERGED_BY) {
        world.handle(event)?;
        if world.queue.now > FAULTS_END && world.cursor == world.head() {
            return Ok(());
        }
    }
    Err((
        "Live",
        format!("the watch ended at {:?}, and the source at {:?}", world.cursor, world.head()),
    ))
}

impl World {
    fn head(&self) -> Position {
        Position::end_of(self.changes.last().map_or(Lsn(0), |(last, _)| last.lsn))
    }

    fn handle(&mut self, event: Event) -> Result<(), Broken> {
        match event {
            Event::Commit | Event::Reconnect if self.queue.now > FAULTS_END => {}
            Event::Commit => self.commit(),
            Event::Reconnect => self.reconnect(),
            Event::Feed(node) => self.feed(node),
            Event::Serve { connection, .. } | Event::Receive { connection, .. }
                if connection != self.connection => {}
            Event::Serve { node, .. } => self.serve(node),
            Event::Receive { node, events, progress, .. } => {
                self.merge.push(node, events);
                progress
                    .into_iter()
                    .for_each(|lsn| self.merge.advance(node, Position::end_of(lsn)));
                return self.deliver();
            }
        }
        Ok(())
    }

    fn commit(&mut self) {
        let lsn = Lsn(self.head().lsn.0 + 10);
        let random = &mut self.queue.random;
        for ordinal in 0..random.random_range(1..8) {
            let range = random.random_bool(0.95).then(|| random.random_range(0..RANGES));
            self.changes.push((Position { lsn, ordinal }, range));
        }
        self.queue.within(1..100, Event::Commit);
    }

    /// The feed may stop inside a transaction.
    fn feed(&mut self, node: usize) {
        let next = self.changes.partition_point(|(position, _)| *position <= self.applied[node]);
        let last = self.changes.get(next + self.queue.random.random_range(0..30));
        self.applied[node] = last.map_or(self.head(), |(position, _)| *position);
        let is_stalled = self.queue.now < FAULTS_END && self.queue.random.random_bool(0.03);
        self.queue.within(if is_stalled { 200..900 } else { 1..80 }, Event::Feed(node));
    }

    /// Every node keeps one range, and the others go anywhere.
    fn reconnect(&mut self) {
        let nodes = self.applied.len();
        let owners = Vec::from_iter((0..RANGES).map(|range| {
            if range < nodes { range } else { self.queue.random.random_range(0..nodes) }
        }));
        self.connection += 1;
        self.merge = Merge::new(nodes);
        self.streams.clear();
        for node in 0..nodes {
            let lanes = Vec::from_iter(
                (0..RANGES)
                    .filter(|range| owners[*range] == node)
                    .map(|range| (range, self.cursor)),
            );
            self.streams.push(Stream {
                merge: Merge::new(lanes.len()),
                lanes,
                arrives_at: Duration::ZERO,
            });
            self.queue.within(1..30, Event::Serve { node, connection: self.connection });
        }
        self.queue.within(20..800, Event::Reconnect);
    }

    fn serve(&mut self, node: usize) {
        let Stream { merge, lanes, arrives_at } = &mut self.streams[node];
        let applied = self.applied[node];
        for (lane, (range, read)) in
            lanes.iter_mut().enumerate().filter(|(_, (_, read))| *read <= applied)
        {
            if !merge.needs_input(lane) {
                continue;
            }
            // A log is read in whole batches, so the first may begin below the cursor.
            let next = self.changes.partition_point(|(position, _)| position <= read);
            let first = next.saturating_sub(self.queue.random.random_range(0..4));
            let end = next + self.queue.random.random_range(1..40);
            let reach =
                self.changes.get(end).map_or(applied, |(position, _)| applied.min(*position));
            let mut batch = BatchBuilder::default();
            let logged =
                self.changes[first..].iter().take_while(|(position, _)| *position <= reach);
            for (position, _) in logged.filter(|(_, of)| of.is_none_or(|of| of == *range)) {
                batch.push(Header { position: *position, ..Header::default() }, &[], &[]);
            }
            merge.advance(lane, *read);
            merge.push(lane, batch.finish());
            merge.advance(lane, reach);
            *read = reach;
        }
        let connection = self.connection;
        while let Some(step) = merge.pop() {
            *arrives_at = (self.queue.now + self.queue.millis(1..60)).max(*arrives_at);
            let receive =
                Event::Receive { node, connection, progress: step.progress(), events: step.events };
            self.queue.after(*arrives_at - self.queue.now, receive);
        }
        self.queue.within(1..60, Event::Serve { node, connection });
    }

    fn deliver(&mut self) -> Result<(), Broken> {
        while let Some(step) = self.merge.pop() {
            for event in step.events.frames().map(|frame| frame.position()) {
                let due = self.changes.get(self.delivered).map(|(position, _)| *position);
                if Some(event) != due {
                    return Err((
                        "Ordered",
                        format!("the watch got {event:?} in place of {due:?}"),
                    ));
                }
                self.delivered += 1;
            }
            if let Some((missed, _)) =
                self.changes.get(self.delivered).filter(|(due, _)| *due <= step.through)
            {
                return Err((
                    "Complete",
                    format!("the watch passed {:?} without {missed:?}", step.through),
                ));
            }
            self.cursor = self.cursor.max(step.through);
        }
        Ok(())
    }
}
