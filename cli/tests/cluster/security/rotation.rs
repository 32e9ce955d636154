use std::fs;

use serde::de::IgnoredAny;
use watchd_jepsen::{DEADLINE, eventually};
use watchd_net::{Dialer, TlsFiles};
use watchd_proto::pb::data_service_client::DataServiceClient;
use watchd_proto::{Span, pb};
use watchd_sdk::{Error, Fresh, Signal, Watch};

use super::site::{Site, watchd_in};

pub async fn first_error(watch: &mut Watch) -> Error {
    let error = async {
        loop {
            if let Err(error) = watch.next().await {
                return error;
            }
        }
    };
    tokio::time::timeout(DEADLINE, error).await.unwrap()
}

/// Commits a row and waits for it, with no resync on the way.
pub async fn assert_flows(site: &Site, watch: &mut Watch) {
    site.cluster.sql("INSERT INTO grants SELECT 1, max(id) + 1 FROM grants").await.unwrap();
    loop {
        match tokio::time::timeout(DEADLINE, watch.next()).await.unwrap().unwrap() {
            Signal::Resync(_, cause) => panic!("a resync: {cause:?}"),
            Signal::Event(_) => return,
            _ => {}
        }
    }
}

pub async fn loaded(client: &watchd_sdk::Client) -> Watch {
    let mut watch = client.watch(["grants"]).unwrap();
    while !matches!(watch.next().await.unwrap(), Signal::Progress(_)) {}
    watch
}

/// Makes a change, and waits until every member has logged `words` about it.
pub async fn noticed<T>(site: &Site, words: &str, change: impl AsyncFnOnce() -> T) -> T {
    let members = || site.cluster.nodes.iter().chain(&site.cluster.coordinators);
    let counts = || Vec::from_iter(members().map(|member| member.log().matches(words).count()));
    let before = counts();
    let changed = change().await;
    let all = async || counts().iter().zip(&before).all(|(now, before)| now > before).then_some(());
    eventually(words, all).await.unwrap();
    changed
}

async fn stalled_snapshot(site: &Site, client: &watchd_sdk::Client) -> impl Sized {
    let tls = TlsFiles { authority: site.path("ca.crt"), member: None };
    let narrow =
        watchd_proto::transport::endpoint(site.node()).unwrap().initial_stream_window_size(1);
    let dialer = Dialer::new(Some(tls), Some(&site.secrets["reader"])).unwrap();
    let span = Span { table: client.table("grants").await.unwrap().1.id, keys: Default::default() };
    let at_least = Some(client.barrier().await.unwrap().into());
    let request =
        pb::SnapshotRequest { spans: vec![span.into(); 1000], at_least, ..Default::default() };
    let stalled = DataServiceClient::new(dialer.channel(site.node(), narrow))
        .snapshot(request)
        .await
        .unwrap();
    assert!(
        site.get(site.node(), "/metrics", Some("monitor"))
            .await
            .1
            .contains("watchd_node_snapshots 1")
    );
    stalled
}

pub async fn of_tokens(site: &Site) {
    let tokens = site.path("tokens.toml");
    let secret = site.path("secret");
    let without = |name: &str| {
        let text = fs::read_to_string(&tokens).unwrap();
        let kept =
            text.split_inclusive("\n\n").filter(|entry| !entry.contains(&format!("\"{name}\"")));
        fs::write(&tokens, kept.collect::<String>()).unwrap();
    };
    fs::write(&secret, format!("{}\n", site.secrets["reader"])).unwrap();
    let rotating = site.connect_with(&format!("file:{}", secret.display())).await.unwrap();
    let fixed = site.client("reader").await;
    let cache = site.client("cache").await;
    let mut kept = loaded(&rotating).await;
    let mut revoked = loaded(&fixed).await;
    let member =
        cache.group("authz").table::<IgnoredAny>("grants").advertise("a:1").join().await.unwrap();
    member.ready().await.unwrap();

    let next = noticed(site, "tokens.toml again", async || {
        watchd_in(site.dir.path(), "token add next --tokens tokens.toml --read grants").await
    })
    .await;
    fs::write(&secret, next).unwrap();
    // The old secret is withdrawn only after the client has had time to see the new one.
    noticed(site, "is revoked", async || without("cache")).await;
    let lapsed = async || {
        matches!(member.read(1, Fresh::Any, |_| ()).await, Err(Error::LeaseLapsed)).then_some(())
    };
    eventually("the member stops serving", lapsed).await.unwrap();
    let stalled = stalled_snapshot(site, &fixed).await;
    without("reader");
    let let_go = async || {
        let metrics = site.get(site.node(), "/metrics", Some("monitor")).await.1;
        metrics.contains("watchd_node_snapshots 0").then_some(())
    };
    eventually("a client that does not read loses its snapshot", let_go).await.unwrap();
    drop(stalled);
    assert!(matches!(first_error(&mut revoked).await, Error::Denied(_)));
    assert_flows(site, &mut kept).await;

    let regranted = fs::read_to_string(&tokens)
        .unwrap()
        .replace("read = [\"grants\"]", "read = [\"salaries\"]");
    fs::write(&tokens, regranted).unwrap();
    assert!(matches!(first_error(&mut kept).await, Error::Denied(_)));
    eventually("the new grant is in force", async || rotating.scan("salaries").await.ok())
        .await
        .unwrap();
}

pub async fn of_the_authority(site: &mut Site) {
    let client = site.client("admin").await;
    let mut watch = loaded(&client).await;
    watchd_in(
        site.dir.path(),
        "certificate issue --dir new --cluster ours --valid-for 10d 127.0.0.1",
    )
    .await;
    let text = |name: &str| fs::read_to_string(site.path(name)).unwrap();
    let old = text("ca.crt");
    let new = text("new/ca.crt");

    noticed(site, "but this is a member of ours", async || {
        watchd_in(site.dir.path(), "certificate issue --dir . --cluster theirs 127.0.0.1").await
    })
    .await;
    noticed(site, "127.0.0.1.key again", async || {
        watchd_in(site.dir.path(), "certificate issue --dir . --cluster ours 127.0.0.1").await
    })
    .await;
    noticed(site, "127.0.0.1.key again", async || {
        watchd_in(site.dir.path(), "certificate issue --dir . 127.0.0.1").await
    })
    .await;

    noticed(site, "ca.crt again", async || fs::write(site.path("ca.crt"), old + &new).unwrap())
        .await;
    noticed(site, "is no usable key", async || {
        fs::write(site.path("127.0.0.1.crt"), text("new/127.0.0.1.crt")).unwrap()
    })
    .await;
    assert_eq!(site.get(site.node(), "/healthz", None).await.0, 200);
    noticed(site, "127.0.0.1.key again", async || {
        fs::write(site.path("127.0.0.1.key"), text("new/127.0.0.1.key")).unwrap()
    })
    .await;
    noticed(site, "ca.crt again", async || fs::write(site.path("ca.crt"), new).unwrap()).await;

    let metrics = site.get(site.node(), "/metrics", Some("monitor")).await.1;
    let expiry = metrics
        .lines()
        .find_map(|line| line.strip_prefix("watchd_certificate_expiry_timestamp_seconds "));
    let now = watchd_proto::faults::wall_clock().duration_since(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(
        ((expiry.unwrap().parse::<f64>().unwrap() - now.as_secs_f64()) / 86_400.0).round(),
        10.0
    );

    // Those that have not restarted must now make new connections, in both directions.
    for member in [&mut site.cluster.coordinators[0], &mut site.cluster.nodes[0]] {
        member.terminate().await.unwrap();
        member.start().unwrap();
    }
    site.settled().await;
    site.cluster.nodes[1].terminate().await.unwrap();
    assert_flows(site, &mut watch).await;
}
