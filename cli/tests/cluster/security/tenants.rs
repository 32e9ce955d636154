use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::Code;
use watchd_jepsen::eventually;
use watchd_proto::pb::data_service_client::DataServiceClient;
use watchd_proto::pb::snapshot_response::Part;
use watchd_proto::{KeyCodec, KeyRange, Span, pb};
use watchd_sdk::{Error, Fresh, Selection};

use super::site::Site;

#[derive(serde::Deserialize)]
struct Grant {
    tenant: i32,
}

pub async fn see_their_own_keys_alone(site: &Site) {
    for at in ["[4,5]", "[9,5]"] {
        let split =
            site.run(&format!("range split grants {at} --tls-ca ca.crt"), Some("admin")).await;
        assert!(split.status.success());
    }
    let admin = site.client("admin").await;
    let tenant = site.client("tenant").await;
    let view = tenant.view::<Grant>(Selection::table("grants").prefix(4)).await.unwrap();
    site.cluster.sql("INSERT INTO grants VALUES (3, 99), (4, 99), (5, -99)").await.unwrap();
    let rows = view.read(Fresh::Linearizable).await.unwrap().value;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.tenant)), [4; 11]);
    assert!(tenant.get("grants", (4, 1)).await.unwrap().value.is_some());
    assert!(matches!(tenant.get("grants", (5, 1)).await, Err(Error::Denied(_))));

    let ((_, grants), (_, salaries)) =
        (admin.table("grants").await.unwrap(), admin.table("salaries").await.unwrap());
    let codec = KeyCodec::new(&grants.schema).unwrap();
    let seen = tenant.link().topology();
    assert_eq!(Vec::from_iter(seen.tables.values().map(|table| table.id)), [grants.id]);
    let starts = seen.tables.values().flat_map(|table| table.ranges.iter()).skip(1);
    let starts = Vec::from_iter(starts.map(|(keys, _)| codec.describe(&keys.start.0).unwrap()));
    assert!(!starts.is_empty() && starts.iter().all(|start| start[0] == "4"), "{starts:?}");

    let key = |tenant: i32| codec.prefix(&[tenant.to_string()]).unwrap();
    let span = |table, start, end: Option<i32>| {
        pb::Span::from(Span { table, keys: KeyRange { start: key(start), end: end.map(key) } })
    };
    let own = pb::Span::from(Span { table: grants.id, keys: KeyRange::prefixed(key(4)) });
    let at_least = Some(admin.barrier().await.unwrap().into());
    let mut data = DataServiceClient::new(site.channel("tenant", site.node()));
    for other in [
        span(grants.id, 3, Some(5)),
        span(grants.id, 4, Some(6)),
        span(grants.id, 4, None),
        span(salaries.id, 4, Some(5)),
        span(salaries.id, 4, Some(4)),
    ] {
        let spans = vec![own.clone(), other.clone()];
        let watched = spans.iter().map(|span| pb::WatchedSpan {
            repair: 0,
            span: Some(span.clone()),
            after: None,
        });
        let watch = pb::WatchRequest { spans: watched.collect(), ..Default::default() };
        let codes = [
            data.watch(watch).await.err(),
            data.seek(pb::SeekRequest { spans: spans.clone(), at_least, since_micros: 0 })
                .await
                .err(),
            data.snapshot(pb::SnapshotRequest { spans, at_least, ..Default::default() })
                .await
                .err(),
            data.sample(pb::SampleRequest { span: Some(other), ..Default::default() }).await.err(),
        ];
        assert_eq!(
            codes.map(|status| status.map(|status| status.code())),
            [Some(Code::PermissionDenied); 4]
        );
    }

    // A span that ends before it starts has no keys, so it is allowed, and must give none.
    let backwards = span(grants.id, 9, Some(2));
    let sample = data
        .sample(pb::SampleRequest { span: Some(backwards.clone()), ..Default::default() })
        .await;
    assert!(sample.unwrap().into_inner().keys.is_empty());
    let request = pb::SnapshotRequest { spans: vec![backwards], at_least, ..Default::default() };
    let mut parts = data.snapshot(request).await.unwrap().into_inner();
    while let Some(message) = parts.message().await.unwrap() {
        assert!(!matches!(message.part, Some(Part::Rows(_))));
    }
}

pub async fn see_no_more_through_the_gateway(site: &Site) {
    for (path, token, expected) in [
        ("scan?table=grants&prefix=4", "tenant", 200),
        ("scan?table=grants&from=%5B4,2%5D&to=%5B4,5%5D", "tenant", 200),
        ("get?table=grants&key=%5B4,1%5D", "tenant", 200),
        ("get?table=grants&key=%5B5,1%5D", "tenant", 403),
        ("get-many?table=grants&key=%5B4,1%5D&key=%5B5,1%5D", "tenant", 403),
        ("get?table=nothing&key=1", "tenant", 403),
        ("scan?table=grants", "tenant", 403),
        ("scan?table=grants&from=4", "tenant", 403),
        ("watch?table=grants&prefix=5", "tenant", 403),
        ("watch?table=grants&table=salaries&prefix=4", "tenant", 403),
        ("scan?table=grants&prefix=4", "misfit", 403),
        ("scan?table=salaries", "reader", 403),
        ("scan?table=nothing", "reader", 403),
    ] {
        let (status, body) = site.get(site.node(), &format!("/v1/{path}"), Some(token)).await;
        assert_eq!(status, expected, "{path}: {body}");
        assert!(
            status != 200 || body.lines().all(|row| row.starts_with(r#"{"tenant":4,"#)),
            "{body}"
        );
    }

    // Under another key, the same prefix would be row 4 of every tenant.
    let mut curl = site.curl();
    curl.args(["--no-buffer", "--oauth2-bearer", &site.secrets["tenant"]]);
    curl.arg(format!("https://{}/v1/watch?table=grants&prefix=4", site.node()));
    let mut curl = curl.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(curl.stdout.take().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().contains("progress") {}
    let rekey = "ALTER TABLE grants DROP CONSTRAINT grants_pkey, ADD PRIMARY KEY (id, tenant)";
    site.cluster.sql(rekey).await.unwrap();
    let mut last = String::new();
    while let Some(line) = lines.next_line().await.unwrap() {
        assert!(!line.contains(r#""row""#), "{line}");
        last = line;
    }
    assert!(
        last.contains(r#""code":"forbidden""#) && !curl.wait().await.unwrap().success(),
        "{last}"
    );

    site.cluster.sql("DROP TABLE grants").await.unwrap();
    let is_gone = async || {
        let (status, body) = site.get(site.node(), "/v1/scan?table=grants", Some("reader")).await;
        assert!(!body.contains("salaries"), "{body}");
        (status == 404).then_some(())
    };
    eventually("the table is gone", is_gone).await.unwrap();
}
