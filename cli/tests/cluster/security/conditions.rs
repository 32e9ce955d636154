//! A token for the rows with one value in a column that is not in the key, and for some columns.

use serde_json::json;
use tonic::Code;
use watchd_jepsen::eventually;
use watchd_proto::pb::data_service_client::DataServiceClient;
use watchd_proto::pb::{self, WatchMode};
use watchd_proto::{Position, Span};
use watchd_sdk::{Error, Selection};

use super::site::{Site, watchd_in};
use crate::patched::Patched;
use crate::support::*;

/// Whatever tenant 4 may not see has `secret` in it, and other tenants' keys do too.
const PEOPLE: &str = "
    CREATE TABLE people (id text PRIMARY KEY, tenant int, name text, pay text DEFAULT 'secret');
    INSERT INTO people SELECT n || 'secret', 5, 'secret' FROM generate_series(10, 49) n;
    INSERT INTO people SELECT n, 4, 'own' FROM generate_series(15, 45, 10) n;
    ALTER PUBLICATION watchd ADD TABLE people";

const CHANGES: [&str; 4] = [
    "UPDATE people SET tenant = 5, name = 'secret' WHERE id = '15'; UPDATE people SET pay = 'secret too'",
    "UPDATE people SET tenant = 4, name = 'joined' WHERE id = '15'; DELETE FROM people WHERE id = '20secret'",
    "ALTER TABLE people ADD bonus text DEFAULT 'secret'",
    "ALTER TABLE people ALTER tenant TYPE bigint USING CASE id WHEN '25' THEN 5 WHEN '30secret' THEN 6 ELSE tenant END,
       ALTER name TYPE text USING CASE id WHEN '25' THEN 'secret' ELSE name || '!' END",
];

pub async fn limit_rows_and_columns(site: &Site) {
    site.cluster.sql(PEOPLE).await.unwrap();
    let line =
        "token add own --tokens tokens.toml --read people --where tenant=4 --columns id,name";
    let secret = watchd_in(site.dir.path(), line).await;
    let admin = site.client("admin").await;
    let split = site.run("range split people 30secret --tls-ca ca.crt", Some("admin")).await;
    assert!(split.status.success());
    let curl = async |node: usize, target: &str| {
        let url = format!("https://{}/v1/{target}", site.cluster.nodes[node].address);
        let output = site.curl().args(["--oauth2-bearer", &secret, &url]).output().await;
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let own = "table=people&where=tenant=4&columns=name";
    for node in 0..2 {
        let is_known =
            async || (curl(node, &format!("scan?{own}")).await.lines().count() == 4).then_some(());
        eventually("the node knows the token", is_known).await.unwrap();
    }
    let client = site.connect_with(&secret).await.unwrap();
    let people = || Selection::table("people");
    let selection = people().where_eq("tenant", 4).columns(["name"]);
    for (wider, query) in [
        (people().columns(["name"]), "columns=name"),
        (people().where_eq("tenant", 4), "where=tenant=4"),
        (selection.clone().where_eq("tenant", 5), "where=tenant=4&where=tenant=5&columns=name"),
        (selection.clone().where_null("tenant"), "where=tenant=4&where-null=tenant&columns=name"),
        (selection.clone().columns(["pay"]), "where=tenant=4&columns=name,pay"),
        (selection.clone().where_eq("pay", "x"), "where=tenant=4&where=pay=x&columns=name"),
    ] {
        assert!(matches!(client.scan(wider.clone()).await, Err(Error::Denied(_))), "{query}");
        assert!(matches!(client.get(wider.clone(), "15").await, Err(Error::Denied(_))), "{query}");
        let watched = client.watch([wider]).unwrap().next().await;
        assert!(matches!(watched, Err(Error::Denied(_))), "{query}");
        for route in ["scan?", "watch?", "get?key=15&"] {
            let answer = curl(0, &format!("{route}table=people&{query}")).await;
            assert!(answer.contains(r#""forbidden""#), "{answer}");
        }
    }
    assert!(client.get(selection.clone(), "35").await.unwrap().value.is_some());
    assert!(client.get(selection.clone(), "30secret").await.unwrap().value.is_none());

    let mut copy = Patched::of(&client, selection.clone()).await;
    let before =
        admin.cursor_at([selection.clone()], watchd_proto::faults::wall_clock()).await.unwrap();
    for change in CHANGES {
        site.cluster.sql(change).await.unwrap();
        assert_eq!(copy.catch_up(&client, selection.clone()).await.resyncs, NO_RESYNC, "{change}");
    }
    let rows = [("15", "joined!"), ("35", "own!"), ("45", "own!")];
    assert_eq!(copy.rows(), rows.map(|(id, name)| json!({"id": id, "name": name})));
    let mut seen = curl(0, &format!("watch?{own}&patch&old&until=now&after={before}")).await;
    assert!(seen.contains(r#""repair""#) && seen.contains("joined!"), "{seen}");

    // All that the nodes send it, byte for byte.
    let topology = client.link().topology();
    seen += &format!("{:?}", pb::Topology::from(&*topology));
    let table = topology.tables.values().next().unwrap();
    let now = admin.barrier().await.unwrap();
    for range in table.ranges.values() {
        let mut data = client.link().data(&topology, &range.replicas[0]).unwrap();
        let whole = pb::Span::from(Span { table: table.id, ..Span::default() });
        let span = Some(pb::Span { range: range.id.0, ..whole.clone() });
        let after = Some(Position::end_of(before.version().lsn).into());
        let request = pb::WatchRequest {
            history: now.history.0,
            spans: vec![pb::WatchedSpan { span: span.clone(), after, repair: 0 }],
            mode: WatchMode::Patches.into(),
            old: true,
            filters: [(table.id.0, selection.filter().clone())].into(),
            ..Default::default()
        };
        let mut messages = data.watch(request).await.unwrap().into_inner();
        while let Some(message) = messages.message().await.unwrap() {
            seen += &format!("{message:?}");
            if message.progress >= now.lsn.0 {
                break;
            }
        }
        assert_eq!(sample_refusal(&mut data, span).await, Code::PermissionDenied);
    }
    assert!(!seen.contains("secret") && !seen.contains(&hex::encode("secret")), "{seen}");
    site.cluster.sql("DROP TABLE people").await.unwrap();
}

async fn sample_refusal(
    data: &mut DataServiceClient<watchd_net::Channel>,
    span: Option<pb::Span>,
) -> Code {
    data.sample(pb::SampleRequest { span, ..Default::default() }).await.unwrap_err().code()
}
