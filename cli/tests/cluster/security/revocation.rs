//! What is taken out of a file loses its access, whatever else is wrong with the files.

use std::fs;

use watchd_jepsen::{DEADLINE, eventually};
use watchd_net::{Channel, Dialer, TlsFiles};
use watchd_proto::pb;
use watchd_proto::pb::cluster_service_client::ClusterServiceClient;
use watchd_sdk::Error;

use super::rotation::{assert_flows, first_error, loaded, noticed};
use super::site::{Site, watchd_in};

async fn await_status(site: &Site, token: &str, query: &str, expected: u16) {
    let path = format!("/v1/scan?table={query}");
    let answer =
        async || (site.get(site.node(), &path, Some(token)).await.0 == expected).then_some(());
    eventually(&format!("{token} gets {expected} for {query}"), answer).await.unwrap();
}

pub async fn of_tokens_in_a_broken_file(site: &Site) {
    let path = site.path("tokens.toml");
    let valid = fs::read_to_string(&path).unwrap();
    let with_reader = |change: &dyn Fn(&str) -> String| -> String {
        let entries = valid.split_inclusive("\n\n");
        entries.map(|it| if it.contains("\"reader\"") { change(it) } else { it.into() }).collect()
    };
    let commented = |entry: &str| entry.lines().map(|line| format!("# {line}\n")).collect();
    let narrowed =
        |entry: &str| entry.replace("\"grants\"", "{ table = 'grants', prefix = { tenant = 4 } }");
    let price_list =
        format!("[[token]]\nname = 'x'\nsha256 = '{}'\nread = ['Price List']", "ab".repeat(32));
    let mut bystander = loaded(&site.client("cache").await).await;

    for (broken, status) in [
        (with_reader(&|_| "[[token]]\n".into()), 401),
        (with_reader(&commented) + &price_list, 401),
        (with_reader(&narrowed) + "[[token]]\nname = \"half writ", 403),
    ] {
        let mut watch = loaded(&site.client("reader").await).await;
        noticed(site, "only what is still valid", async || fs::write(&path, broken).unwrap()).await;
        await_status(site, "reader", "grants", status).await;
        assert!(matches!(first_error(&mut watch).await, Error::Denied(_)));
        assert_flows(site, &mut bystander).await;
        let metrics = site.get(site.node(), "/metrics", Some("monitor")).await.1;
        assert!(metrics.contains("watchd_reload_failing{file=\"tokens\"} 1"), "{metrics}");
        noticed(site, "tokens.toml again", async || fs::write(&path, &valid).unwrap()).await;
    }

    for spoil in [fs::remove_file, |path| fs::write(path, b"\xff\xfe[\0")] {
        let mut watch = loaded(&site.client("reader").await).await;
        noticed(site, "\\\"reader\\\" is revoked", async || spoil(&path).unwrap()).await;
        await_status(site, "reader", "grants", 401).await;
        assert!(matches!(first_error(&mut watch).await, Error::Denied(_)));
        noticed(site, "tokens.toml again", async || fs::write(&path, &valid).unwrap()).await;
    }
}

async fn topologies(
    channel: Channel,
) -> Result<tonic::Streaming<pb::WatchTopologyResponse>, tonic::Status> {
    let mut cluster = ClusterServiceClient::new(channel);
    Ok(cluster.watch_topology(pb::WatchTopologyRequest::default()).await?.into_inner())
}

pub async fn of_an_authority_among_broken_files(site: &Site) {
    watchd_in(site.dir.path(), "certificate issue --dir stolen --cluster ours 127.0.0.1").await;
    let text = |name: &str| fs::read_to_string(site.path(name)).unwrap();
    let write = |name: &str, text: &str| fs::write(site.path(name), text).unwrap();
    let ours = text("ca.crt");
    let key = text("127.0.0.1.key");
    let both = ours.clone() + &text("stolen/ca.crt");
    write("both.crt", &both);
    let thief = || {
        let member = Some((site.path("stolen/127.0.0.1.crt"), site.path("stolen/127.0.0.1.key")));
        let dialer = Dialer::new(Some(TlsFiles { authority: site.path("both.crt"), member }), None);
        let endpoint = watchd_proto::transport::endpoint(site.node()).unwrap();
        dialer.unwrap().channel(site.node(), endpoint)
    };
    let mut bystander = loaded(&site.client("reader").await).await;

    let half_a_certificate = format!("{ours}-----BEGIN CERTIFICATE-----\nMIIB");
    for (authorities, own_key) in [(&*ours, "lost"), (&half_a_certificate, &key), ("", &key)] {
        noticed(site, "ca.crt again", async || write("ca.crt", &both)).await;
        let channel = thief();
        let mut open = topologies(channel.clone()).await.unwrap();
        noticed(site, "only what is still valid", async || {
            write("127.0.0.1.key", own_key);
            write("ca.crt", authorities);
        })
        .await;
        let is_cut = async || topologies(channel.clone()).await.err();
        eventually("its connection ends", is_cut).await.unwrap();
        let end = async { while let Ok(Some(_)) = open.message().await {} };
        tokio::time::timeout(DEADLINE, end).await.unwrap();
        assert!(topologies(thief()).await.is_err());
        assert_flows(site, &mut bystander).await;
        write("127.0.0.1.key", &key);
    }
    noticed(site, "ca.crt again", async || write("ca.crt", &ours)).await;

    // A client too hangs up on a server whose authority it has dropped.
    let files = TlsFiles { authority: site.path("both.crt"), member: None };
    let dialer = Dialer::new(Some(files), Some(&site.secrets["reader"])).unwrap();
    let channel =
        dialer.channel(site.node(), watchd_proto::transport::endpoint(site.node()).unwrap());
    topologies(channel.clone()).await.unwrap();
    write("both.crt", &text("stolen/ca.crt"));
    let distrusted =
        async || topologies(channel.clone()).await.err().filter(watchd_net::is_untrusted);
    eventually("the client refuses the server", distrusted).await.unwrap();
}
