//! What each RPC and route asks of its caller. Whatever is not listed is for members alone.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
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
pub enum RpcKind {
    Call,
    Stream,
}

pub fn of(path: &str) -> (Permission, RpcKind) {
    use RpcKind::{Call, Stream};
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or((path, ""));
    match (service, method) {
        ("/healthz" | "/readyz", "") => (Permission::Nothing, Call),
        ("/metrics" | "/", "") | ("dashboard", _) | ("v1", "status") => (Permission::Monitor, Call),
        ("v1", "openapi.yaml") => (Permission::Token, Call),
        ("v1", "watch" | "scan" | "get" | "get-many") => (Permission::Read, Stream),
        ("v1", "barrier") => (Permission::Read, Call),
        ("watchd.v1.GatewayService", "Watch" | "Scan") => (Permission::Read, Stream),
        ("watchd.v1.GatewayService", "Barrier") => (Permission::Read, Call),
        ("grpc.health.v1.Health", "Check") => (Permission::Token, Call),
        ("grpc.health.v1.Health", _) => (Permission::Token, Stream),
        ("grpc.reflection.v1.ServerReflection", _) => (Permission::Token, Stream),
        ("grpc.reflection.v1alpha.ServerReflection", _) => (Permission::Token, Stream),
        ("watchd.v1.ClusterService", "WatchTopology") => (Permission::Token, Stream),
        ("watchd.v1.DataService", "Snapshot" | "Watch" | "LostEvents") => {
            (Permission::Read, Stream)
        }
        ("watchd.v1.DataService", "Barrier" | "CheckSighting" | "Get" | "Sample" | "Seek") => {
            (Permission::Read, Call)
        }
        ("watchd.v1.DataService", "RequestProgress") => (Permission::Read, Call),
        ("watchd.v1.DataService", "Verify") => (Permission::Admin, Stream),
        ("watchd.v1.CoordinatorService", "OpenSession" | "Renew" | "CloseSession" | "Handoff") => {
            (Permission::Group, Call)
        }
        ("watchd.v1.CoordinatorService", "WatchGroup") => (Permission::Group, Stream),
        ("watchd.v1.CoordinatorService", "Status") => (Permission::Monitor, Call),
        ("watchd.v1.CoordinatorService", "Operate") => (Permission::Admin, Call),
        ("watchd.v1.SinkService", "RecallSink" | "BeginSink" | "EndSink") => {
            (Permission::Group, Call)
        }
        ("watchd.v1.SinkService", "ForgetSink") => (Permission::Admin, Call),
        ("watchd.v1.MembershipService", "ChangeCoordinators") => (Permission::Admin, Call),
        _ => (Permission::Member, Call),
    }
}
