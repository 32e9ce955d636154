use std::collections::BTreeSet;
use std::path::Path;

use prost::Message;
use tonic::{Code, Request, Status};
use watchd_jepsen::{Process, eventually, free_address};
use watchd_net::Channel;
use watchd_proto::pb;
use watchd_proto::pb::cluster_service_client::ClusterServiceClient;
use watchd_proto::pb::coordinator_service_client::CoordinatorServiceClient;
use watchd_proto::pb::data_service_client::DataServiceClient;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::operate_request::Operation;
use watchd_sdk::Error;

use super::site::{Site, watchd_in};
use crate::support::*;

const CALLERS: [&str; 5] = ["reader", "cache", "monitor", "admin", "member"];
const ANY: &str = "reader cache monitor admin member";
const READERS: &str = "reader cache admin member";
const CACHES: &str = "cache admin member";

/// Who may call each RPC.
const RPCS: [(&str, &str); 38] = [
    ("grpc.health.v1.Health/Check", ANY),
    ("grpc.health.v1.Health/Watch", ANY),
    ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", ANY),
    ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", ANY),
    ("watchd.v1.ClusterService/WatchTopology", ANY),
    ("watchd.v1.CoordinatorService/CloseSession", CACHES),
    ("watchd.v1.CoordinatorService/Handoff", CACHES),
    ("watchd.v1.CoordinatorService/OpenSession", CACHES),
    ("watchd.v1.CoordinatorService/Operate", "admin member"),
    ("watchd.v1.CoordinatorService/Renew", CACHES),
    ("watchd.v1.CoordinatorService/Status", "monitor admin member"),
    ("watchd.v1.CoordinatorService/UpdateSource", "member"),
    ("watchd.v1.CoordinatorService/WatchGroup", CACHES),
    ("watchd.v1.DataService/Barrier", READERS),
    ("watchd.v1.DataService/CheckSighting", READERS),
    ("watchd.v1.DataService/Get", READERS),
    ("watchd.v1.DataService/LostEvents", READERS),
    ("watchd.v1.DataService/RequestProgress", READERS),
    ("watchd.v1.DataService/Sample", READERS),
    ("watchd.v1.DataService/Seek", READERS),
    ("watchd.v1.DataService/Snapshot", READERS),
    ("watchd.v1.DataService/Verify", "admin member"),
    ("watchd.v1.DataService/Watch", READERS),
    ("watchd.v1.GatewayService/Barrier", READERS),
    ("watchd.v1.GatewayService/Scan", READERS),
    ("watchd.v1.GatewayService/Watch", READERS),
    ("watchd.v1.MembershipService/ChangeCoordinators", "admin member"),
    ("watchd.v1.PeerService/CheckSwitch", "member"),
    ("watchd.v1.PeerService/Checksum", "member"),
    ("watchd.v1.PeerService/Copy", "member"),
    ("watchd.v1.PeerService/Feed", "member"),
    ("watchd.v1.RaftService/Call", "member"),
    ("watchd.v1.RaftService/Witness", "member"),
    ("watchd.v1.SinkService/BeginSink", CACHES),
    ("watchd.v1.SinkService/EndSink", CACHES),
    ("watchd.v1.SinkService/ForgetSink", "admin member"),
    ("watchd.v1.SinkService/RecallSink", CACHES),
    ("watchd.v1.NotYetWritten/Call", "member"),
];

fn joining(group: &str) -> pb::OpenSessionRequest {
    let role = pb::MemberRole { group: group.into(), ..Default::default() };
    pb::OpenSessionRequest { role: Some(Role::Member(role)), ..Default::default() }
}

/// The code with which an RPC's answer begins.
async fn call(channel: Channel, rpc: &str, message: impl Message + 'static) -> Code {
    let mut grpc = tonic::client::Grpc::new(channel);
    let codec = tonic_prost::ProstCodec::<_, ()>::default();
    grpc.ready().await.unwrap();
    let answer =
        grpc.server_streaming(Request::new(message), format!("/{rpc}").parse().unwrap(), codec);
    answer.await.map_or_else(|status| status.code(), |_| Code::Ok)
}

pub async fn of_every_rpc(site: &Site) {
    let described = prost_types::FileDescriptorSet::decode(pb::DESCRIPTORS).unwrap();
    for service in described.file.iter().flat_map(|file| &file.service) {
        for method in &service.method {
            let name = format!("watchd.v1.{}/{}", service.name(), method.name());
            assert!(RPCS.iter().any(|(rpc, _)| *rpc == name), "say who may call {name}");
        }
    }
    for address in [site.node(), site.coordinator()] {
        for caller in ["plain", "nobody", "guess"].into_iter().chain(CALLERS) {
            let channel = site.channel(caller, address);
            for (rpc, allowed) in RPCS {
                let code = match rpc.rsplit('/').next().unwrap() {
                    "OpenSession" => call(channel.clone(), rpc, joining("authz")).await,
                    // Each of these requests has the group's name as its first field.
                    "WatchGroup" | "RecallSink" | "BeginSink" | "EndSink" => {
                        call(channel.clone(), rpc, pb::WatchGroupRequest { group: "authz".into() })
                            .await
                    }
                    _ => call(channel.clone(), rpc, ()).await,
                };
                let refusal = Some(code)
                    .filter(|code| matches!(code, Code::Unauthenticated | Code::PermissionDenied));
                let expected = match allowed.split(' ').any(|allowed| allowed == caller) {
                    true => None,
                    false if CALLERS.contains(&caller) => Some(Code::PermissionDenied),
                    false => Some(Code::Unauthenticated),
                };
                assert_eq!(refusal, expected, "{caller} calls {rpc}");
            }
        }
    }

    // Our own client would hang up on a server of another cluster, and curl does not.
    watchd_in(site.dir.path(), "certificate issue --dir . --cluster theirs sibling").await;
    watchd_in(site.dir.path(), "certificate issue --dir other --cluster ours impostor").await;
    let urls = RPCS.map(|(rpc, _)| format!("https://{}/{rpc}", site.coordinator()));
    let statuses = async |name: &str| {
        let mut curl = site.curl();
        curl.args(["--cert", &format!("{name}.crt"), "--key", &format!("{name}.key")]);
        curl.args(["--write-out", "\nstatus %{http_code}\n"]).args(&urls);
        let printed = String::from_utf8(curl.output().await.unwrap().stdout).unwrap();
        BTreeSet::from_iter(
            printed.lines().filter_map(|line| line.strip_prefix("status ")?.parse::<u16>().ok()),
        )
    };
    assert_eq!(statuses("sibling").await, [401].into());
    assert_eq!(statuses("other/impostor").await, [0].into());
}

pub async fn of_every_route(site: &Site) {
    for address in [site.node(), site.coordinator()] {
        for (path, token, expected) in [
            ("/healthz", None, 200),
            ("/readyz", None, 200),
            ("/metrics", None, 401),
            ("/metrics", Some("reader"), 403),
            ("/metrics", Some("monitor"), 200),
            ("/metrics", Some("admin"), 200),
            ("/anything", None, 401),
            ("//metrics", Some("reader"), 403),
        ] {
            assert_eq!(site.get(address, path, token).await.0, expected, "{path} with {token:?}");
        }
        let plain = site.curl().arg(format!("http://{address}/healthz")).output().await.unwrap();
        assert!(String::from_utf8(plain.stdout).unwrap().contains("speaks only TLS"));
    }
    for (path, allowed) in [
        ("/", "monitor admin"),
        ("/dashboard/main.js", "monitor admin"),
        ("/v1/status", "monitor admin"),
        ("/v1/openapi.yaml", "reader monitor admin"),
        ("/v1/barrier", "reader admin"),
        ("/v1/scan?table=grants", "reader admin"),
        ("/v1/get?table=grants&key=%5B1,1%5D", "reader admin"),
        ("/v1/get-many?table=grants&key=%5B1,1%5D", "reader admin"),
        ("/v1/watch?table=grants&until=now", "reader admin"),
    ] {
        for token in [None, Some("reader"), Some("monitor"), Some("admin")] {
            let (status, body) = site.get(site.node(), path, token).await;
            let expected =
                token.map_or(401, |token| if allowed.contains(token) { 200 } else { 403 });
            assert_eq!(status, expected, "{path} with {token:?}: {body}");
            assert_eq!(status != 200, body.starts_with(r#"{"error":{"code":"#), "{body}");
        }
    }

    // A browser's login is asked for again until it may see the page, and changes nothing.
    for (token, method, path, expected) in [
        ("monitor", "GET", "/", "200 "),
        ("reader", "GET", "/", "401 Basic"),
        ("admin", "POST", "/watchd.v1.CoordinatorService/Operate", "401 Bearer"),
    ] {
        let mut curl = site.curl();
        curl.args(["--user", &format!("anyone:{}", site.secrets[token]), "--request", method]);
        curl.args(["--header", "Accept: text/html", &format!("https://{}{path}", site.node())]);
        curl.args(["--write-out", "%{stderr}%{http_code} %header{www-authenticate}"]);
        let told = String::from_utf8(curl.output().await.unwrap().stderr).unwrap();
        assert!(told.starts_with(expected), "{token} at {path}: {told}");
    }
}

#[track_caller]
fn assert_code<T>(answer: Result<T, Status>, code: Code) {
    assert_eq!(answer.err().map(|status| status.code()), Some(code));
}

pub async fn of_other_sessions(site: &Site) {
    let admin = site.client("admin").await;
    let cache = site.client("cache").await;
    let join = async |client: &watchd_sdk::Client, group| {
        client.group(group).table::<serde::de::IgnoredAny>("grants").advertise("a:1").join().await
    };
    assert!(matches!(join(&cache, "billing").await, Err(Error::Denied(_))));
    assert!(matches!(cache.router("billing").await, Err(Error::Denied(_))));
    let ours = join(&cache, "authz").await.unwrap();
    let theirs = join(&admin, "billing").await.unwrap();
    ours.ready().await.unwrap();

    let status = admin.link().status().await.unwrap();
    let billing =
        status.groups.iter().flat_map(|status| &status.group).find(|group| group.name == "billing");
    let node = status.topology.unwrap().nodes[0].session;
    let leader = |caller| CoordinatorServiceClient::new(site.channel(caller, site.coordinator()));
    let denied = Code::PermissionDenied;
    for (caller, session) in
        [("cache", billing.unwrap().members[0].session), ("cache", node), ("admin", node)]
    {
        assert_code(leader(caller).renew(pb::RenewRequest { session, report: None }).await, denied);
        assert_code(
            leader(caller).handoff(pb::HandoffRequest { session, step: None }).await,
            denied,
        );
        assert_code(
            leader(caller).close_session(pb::CloseSessionRequest { session }).await,
            denied,
        );
    }
    let as_node =
        pb::OpenSessionRequest { role: Some(Role::Node(Default::default())), ..Default::default() };
    assert_code(leader("admin").open_session(as_node).await, denied);
    let stop = pb::OperateRequest { operation: Some(Operation::Stop(node)) };
    assert_code(leader("admin").operate(stop).await, denied);
    let greedy = pb::OpenSessionRequest {
        highest_seen: i64::MAX as u64,
        address: "a:2".into(),
        ..joining("authz")
    };
    assert_code(leader("cache").open_session(greedy).await, Code::InvalidArgument);
    ours.leave().await.unwrap();
    theirs.leave().await.unwrap();
}

pub async fn past_limits(site: &Site) {
    let mut data = DataServiceClient::new(site.channel("reader", site.node()));
    let many = pb::WatchRequest { spans: vec![Default::default(); 16_385], ..Default::default() };
    assert_code(data.watch(many).await, Code::InvalidArgument);
    let large = pb::Span { start: vec![0; 4 << 20].into(), ..Default::default() };
    assert_code(
        data.sample(pb::SampleRequest { span: Some(large), ..Default::default() }).await,
        Code::OutOfRange,
    );

    let secret =
        watchd_in(site.dir.path(), "token add few --tokens tokens.toml --read grants").await;
    let tokens = std::fs::read_to_string(site.path("tokens.toml")).unwrap();
    std::fs::write(site.path("tokens.toml"), tokens + "streams = 2\n").unwrap();
    let mut cluster = ClusterServiceClient::new(site.channel("nobody", site.node()));
    let mut open = async || {
        let mut request = Request::new(pb::WatchTopologyRequest::default());
        request.metadata_mut().insert("authorization", format!("bearer {secret}").parse().unwrap());
        cluster.watch_topology(request).await
    };
    let first = eventually("the token is known", async || open().await.ok()).await.unwrap();
    let _second = open().await.unwrap();
    assert_code(open().await, Code::ResourceExhausted);
    drop(first);
    eventually("a closed stream makes room", async || open().await.ok()).await.unwrap();
}

/// None waits for its timeout.
pub async fn as_commands_word_them(site: &Site) {
    for (line, token, words) in [
        ("scan grants", None, "speaks only TLS"),
        ("scan grants", Some("reader"), "only over TLS"),
        ("scan grants --tls-ca ca.crt", None, "needs a token"),
        ("scan grants --tls-ca ca.crt --token watchd_guess", None, "unknown"),
        ("scan grants --tls-ca other/ca.crt", Some("reader"), "not from the authority"),
        ("scan salaries --tls-ca ca.crt", Some("reader"), "may not read public.salaries"),
        ("watch grants --tls-ca ca.crt", Some("tenant"), "under its prefix"),
        ("watch grants --tls-ca ca.crt", Some("misfit"), "key (tenant, id)"),
        ("status --tls-ca ca.crt", Some("reader"), "needs `monitor`"),
        ("status --config watchd.toml", Some("reader"), "needs `monitor`"),
        ("verify grants --tls-ca ca.crt", Some("reader"), "needs `admin`"),
        ("drain node-0 --tls-ca ca.crt", Some("monitor"), "needs `admin`"),
        ("source detach --tls-ca ca.crt", Some("cache"), "needs `admin`"),
        ("membership add a:1 --tls-ca ca.crt", Some("monitor"), "needs `admin`"),
    ] {
        let line = format!("{line} --timeout 1h");
        let output = tokio::time::timeout(watchd_jepsen::DEADLINE, site.run(&line, token)).await;
        assert_refused(output.expect(&line), &[words]);
    }
    let sync = site
        .run(
            "sync grants --name authz --into sqlite:copy.db --until now --tls-ca ca.crt",
            Some("cache"),
        )
        .await;
    assert!(sync.status.success(), "{sync:?}");
    assert!(site.run("status --config watchd.toml", None).await.status.success());
    assert!(site.run("verify grants --tls-ca ca.crt", Some("admin")).await.status.success());
}

pub async fn of_another_clusters_node(site: &Site) {
    let file = |name| site.path(name).display().to_string();
    let line = format!(
        "node --coordinators {} --postgres {} --tls-ca {} --tls-cert {} --tls-key {}",
        site.coordinator(),
        site.cluster.postgres.url(),
        file("ca.crt"),
        file("sibling.crt"),
        file("sibling.key"),
    );
    let arguments = line.split(' ').map(str::to_owned).collect();
    let mut stray =
        Process::new(Path::new(WATCHD), site.dir.path(), "stray", free_address(), arguments);
    stray.start().unwrap();
    let said = async || stray.log().contains("not a member of cluster theirs").then_some(());
    eventually("it says why it cannot join", said).await.unwrap();
    assert_eq!(site.client("admin").await.link().topology().nodes.len(), 2);
}
