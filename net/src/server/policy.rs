//! What each RPC and route asks of its caller. Whatever is not listed is for members alone.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    Token,
    /// Of some table. The handler checks which keys.
    Read,
    /// Some group. The handler checks which.
    Group,
    Monitor,
    Admin,
    Member,
}

/// Streams count against their token's limit. Single calls do not, so a lease is always renewed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Call,
    Stream,
}

pub fn of(path: &str) -> (Need, Shape) {
    use Shape::{Call, Stream};
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or((path, ""));
    match (service, method) {
        ("/healthz" | "/readyz", "") => (Need::Nothing, Call),
        ("/metrics" | "/", "") | ("dashboard", _) | ("v1", "status") => (Need::Monitor, Call),
        ("v1", "openapi.yaml") => (Need::Token, Call),
        ("v1", "watch" | "scan" | "get") => (Need::Read, Stream),
        ("v1", "barrier") => (Need::Read, Call),
        ("watchd.v1.GatewayService", "Watch" | "Scan") => (Need::Read, Stream),
        ("watchd.v1.GatewayService", "Barrier") => (Need::Read, Call),
        ("grpc.health.v1.Health", "Check") => (Need::Token, Call),
        ("grpc.health.v1.Health", _) => (Need::Token, Stream),
        ("grpc.reflection.v1.ServerReflection", _) => (Need::Token, Stream),
        ("grpc.reflection.v1alpha.ServerReflection", _) => (Need::Token, Stream),
        ("watchd.v1.ClusterService", "WatchTopology") => (Need::Token, Stream),
        ("watchd.v1.DataService", "Snapshot" | "Watch") => (Need::Read, Stream),
        ("watchd.v1.DataService", "Barrier" | "Sample" | "Seek") => (Need::Read, Call),
        ("watchd.v1.DataService", "Verify") => (Need::Admin, Stream),
        ("watchd.v1.CoordinatorService", "OpenSession" | "Renew" | "CloseSession" | "Handoff") => {
            (Need::Group, Call)
        }
        ("watchd.v1.CoordinatorService", "WatchGroup") => (Need::Group, Stream),
        ("watchd.v1.CoordinatorService", "Status") => (Need::Monitor, Call),
        ("watchd.v1.CoordinatorService", "Operate") => (Need::Admin, Call),
        ("watchd.v1.SinkService", "RecallSink" | "BeginSink" | "EndSink") => (Need::Group, Call),
        ("watchd.v1.SinkService", "ForgetSink") => (Need::Admin, Call),
        ("watchd.v1.MembershipService", "ChangeCoordinators") => (Need::Admin, Call),
        _ => (Need::Member, Call),
    }
}
