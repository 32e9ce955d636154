use std::fs;

use serde::de::IgnoredAny;
use watchd_jepsen::{DEADLINE, eventually};
use watchd_sdk::{Error, Fresh, Signal, Watch};

use super::site::{Site, watchd_in};

async fn first_error(watch: &mut Watch) -> Error {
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
async fn assert_flows(site: &Site, watch: &mut Watch) {
    site.cluster.sql("INSERT INTO grants SELECT 1, max(id) + 1 FROM grants").await.unwrap();
    loop {
        match tokio::time::timeout(DEADLINE, watch.next()).await.unwrap().unwrap() {
            Signal::Resync(_, cause) => panic!("a resync: {cause:?}"),
            Signal::Event(_) => return,
            _ => {}
        }
    }
}

async fn loaded(client: &watchd_sdk::Client) -> Watch {
    let mut watch = client.watch(["grants"]).unwrap();
    while !matches!(watch.next().await.unwrap(), Signal::Progress(_)) {}
    watch
}

/// Until every member has logged `words` this many times.
async fn logged(site: &Site, words: &str, times: usize) {
    let members = || site.cluster.nodes.iter().chain(&site.cluster.coordinators);
    let all =
        async || members().all(|member| member.log().matches(words).count() >= times).then_some(());
    eventually(words, all).await.unwrap();
}

pub async fn of_tokens(site: &Site) {
    let (tokens, secret) = (site.path("tokens.toml"), site.path("secret"));
    let without = |name: &str| {
        let text = fs::read_to_string(&tokens).unwrap();
        let kept =
            text.split_inclusive("\n\n").filter(|entry| !entry.contains(&format!("\"{name}\"")));
        fs::write(&tokens, kept.collect::<String>()).unwrap();
    };
    fs::write(&secret, format!("{}\n", site.secrets["reader"])).unwrap();
    let rotating = site.connect_with(&format!("file:{}", secret.display())).await.unwrap();
    let (fixed, cache) = (site.client("reader").await, site.client("cache").await);
    let (mut kept, mut revoked) = (loaded(&rotating).await, loaded(&fixed).await);
    let member =
        cache.group("authz").table::<IgnoredAny>("grants").advertise("a:1").join().await.unwrap();
    member.ready().await.unwrap();

    let valid = fs::read_to_string(&tokens).unwrap();
    fs::write(&tokens, "[[token").unwrap();
    logged(site, "tokens.toml, line 1", 1).await;
    let metrics = site.get(site.node(), "/metrics", Some("monitor")).await.1;
    assert!(metrics.contains("watchd_reload_failing{file=\"tokens\"} 1"), "{metrics}");
    fs::write(&tokens, valid).unwrap();

    let next = watchd_in(site.dir.path(), "token next --tokens tokens.toml --read grants").await;
    logged(site, "tokens.toml again", 1).await;
    fs::write(&secret, next).unwrap();
    // The old secret is withdrawn only after the client has had time to see the new one.
    without("cache");
    logged(site, "is revoked", 1).await;
    let lapsed = async || {
        matches!(member.read(1, Fresh::Any, |_| ()).await, Err(Error::LeaseLapsed)).then_some(())
    };
    eventually("the member stops serving", lapsed).await.unwrap();
    without("reader");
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
    watchd_in(site.dir.path(), "certificate --dir new --cluster ours --valid-for 10d 127.0.0.1")
        .await;
    let text = |name: &str| fs::read_to_string(site.path(name)).unwrap();
    let (old, new) = (text("ca.crt"), text("new/ca.crt"));

    fs::write(site.path("ca.crt"), old + &new).unwrap();
    logged(site, "ca.crt again", 1).await;
    fs::write(site.path("127.0.0.1.crt"), text("new/127.0.0.1.crt")).unwrap();
    logged(site, "is no usable key", 1).await;
    assert_eq!(site.get(site.node(), "/healthz", None).await.0, 200);
    fs::write(site.path("127.0.0.1.key"), text("new/127.0.0.1.key")).unwrap();
    logged(site, "127.0.0.1.key again", 1).await;
    fs::write(site.path("ca.crt"), new).unwrap();
    logged(site, "ca.crt again", 2).await;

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
