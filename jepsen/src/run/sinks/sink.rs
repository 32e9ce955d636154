//! The sinks that a scenario can run.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Engine {
    Postgres,
    Sqlite,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Sync(Engine),
    /// Its instances share its ranges.
    ShardedSync,
    Archive(Engine),
    KafkaSync,
    RedisSync,
    KafkaRelay,
    NatsRelay,
    WebhookRelay,
}

#[derive(Clone, Copy)]
pub struct Sink {
    /// Also that of its database.
    pub name: &'static str,
    pub instances: [&'static str; 2],
    pub(super) kind: Kind,
}

impl Sink {
    pub const WHOLE: Self =
        Self::new("whole", ["whole-0", "whole-1"], Kind::Sync(Engine::Postgres));
    pub const SHARDED: Self = Self::new("sharded", ["sharded-0", "sharded-1"], Kind::ShardedSync);
    pub const SQLITE: Self =
        Self::new("sqlite", ["sqlite-0", "sqlite-1"], Kind::Sync(Engine::Sqlite));
    pub const KAFKA: Self = Self::new("kafka", ["kafka-0", "kafka-1"], Kind::KafkaSync);
    pub const REDIS: Self = Self::new("redis", ["redis-0", "redis-1"], Kind::RedisSync);
    pub const ARCHIVES: [Self; 2] = [
        Self::new("events", ["events-0", "events-1"], Kind::Archive(Engine::Postgres)),
        Self::new("file", ["file-0", "file-1"], Kind::Archive(Engine::Sqlite)),
    ];
    pub const WEBHOOK: Self = Self::new("webhook", ["webhook-0", "webhook-1"], Kind::WebhookRelay);
    pub const NATS: Self = Self::new("nats", ["nats-0", "nats-1"], Kind::NatsRelay);
    pub const KAFKA_RELAY: Self = Self::new("topics", ["topics-0", "topics-1"], Kind::KafkaRelay);

    const fn new(name: &'static str, instances: [&'static str; 2], kind: Kind) -> Self {
        Self { name, instances, kind }
    }

    pub fn is_relay(&self) -> bool {
        matches!(self.kind, Kind::KafkaRelay | Kind::NatsRelay | Kind::WebhookRelay)
    }
}

/// A sink advertises its host and its process id.
pub fn is_process(address: &str, pid: u32) -> bool {
    address.ends_with(&format!("/{pid}"))
}
