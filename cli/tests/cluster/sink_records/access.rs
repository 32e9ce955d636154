use tonic::Code;
use watchd_proto::pb::sink_service_client::SinkServiceClient;
use watchd_proto::{HIDDEN_SINK_ERROR, pb};

use super::*;
use crate::security::site::Site;
use crate::support::assert_refused;

#[tokio::test(flavor = "multi_thread")]
async fn a_record_is_written_by_its_own_token_and_its_error_is_for_those_who_read_all() {
    let site = Site::start(1).await;
    let admin = site.client("admin").await;
    let line = format!("sync grants {} --name authz", into(&site.cluster, "copy.db"));
    let mut sync = process(&site.cluster, "sync", &line);
    sync.set_variable("WATCHD_TLS_CA", site.path("ca.crt").to_str().unwrap());
    sync.set_variable("WATCHD_TOKEN", &site.secrets["cache"]);
    sync.start().unwrap();
    caught_up(&admin, "authz").await;

    // To a token for some tables, one that is not published looks like one that it may not read.
    site.cluster.sql("ALTER PUBLICATION watchd DROP TABLE grants").await.unwrap();
    waiting(&admin, "authz", "not published").await;
    let monitor = site.client("monitor").await;
    let status = monitor.link().status().await.unwrap();
    assert_eq!(status.sinks[0].error, HIDDEN_SINK_ERROR);
    assert!(!format!("{:?}", status.groups).contains("not published"));
    for (token, is_shown) in [("monitor", false), ("admin", true)] {
        let (_, page) = site.get(site.node(), "/v1/status", Some(token)).await;
        assert_eq!(page.contains("or it is not published"), is_shown, "{token}: {page}");
    }
    let mut own = SinkServiceClient::new(site.channel("cache", site.coordinator()));
    let recalled = own.recall_sink(pb::RecallSinkRequest { name: "authz".into() }).await;
    assert_eq!(recalled.unwrap().into_inner().record.unwrap().error, "");

    site.cluster.sql("ALTER PUBLICATION watchd ADD TABLE grants").await.unwrap();
    caught_up(&admin, "authz").await;

    let name = || "another".to_owned();
    for refusal in [
        own.recall_sink(pb::RecallSinkRequest { name: name() }).await.unwrap_err(),
        own.begin_sink(pb::BeginSinkRequest { name: name(), origin: None }).await.unwrap_err(),
        own.end_sink(pb::EndSinkRequest { name: name(), ..Default::default() }).await.unwrap_err(),
    ] {
        assert_eq!(refusal.code(), Code::PermissionDenied);
    }
    sync.terminate().await.unwrap();
    let forget = "sink forget authz --tls-ca ca.crt";
    assert_refused(site.run(forget, Some("cache")).await, &["needs `admin`"]);
    assert!(site.run(forget, Some("admin")).await.status.success());
}
