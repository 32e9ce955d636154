use serde::de::IgnoredAny;
use watchd_jepsen::Layout;

use super::browser::Browser;
use super::*;
use crate::security::site::Site;
use crate::support::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const GRANTS: &str = "#tables article:nth-child(2)";

async fn focused_detail(browser: &mut Browser) -> String {
    browser.text(".strip:focus + .detail").await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_dashboard_shows_ranges_move_and_never_passes_for_live_when_it_is_not() {
    let mut site = Site::start(1).await;
    let hostile = format!(
        r#"CREATE TABLE "{MARKUP}" AS SELECT '{MARKUP}' || n AS k FROM generate_series(1, 20) n;
           ALTER TABLE "{MARKUP}" ADD PRIMARY KEY (k); ALTER PUBLICATION watchd ADD TABLE "{MARKUP}""#
    );
    site.cluster.sql(&hostile).await.unwrap();
    let admin = site.client("admin").await;
    let join = async |name: &str| {
        let group = admin.group("authz").table::<IgnoredAny>("grants").shard_columns(1);
        group.advertise(name).join().await.unwrap()
    };
    let first = join(MARKUP).await;
    let mut sync = site.cluster.command(&[
        "sync",
        "salaries",
        "--name",
        "copier",
        "--into",
        "sqlite:copy.db",
        "--tls-ca",
        "ca.crt",
    ]);
    let _sync = sync
        .env("WATCHD_TOKEN", &site.secrets["admin"])
        .current_dir(site.dir.path())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();

    let mut browser =
        Browser::open(&format!("https://{}/", site.node()), &site.secrets["monitor"]).await;
    browser
        .await_text("#sinks", |text| text.contains("copier") && text.contains("public.salaries"))
        .await;
    browser.await_text("#tables", |text| text.contains(&format!("from {MARKUP}"))).await;
    browser.await_text("#groups", |text| text.contains(&format!("nobody → {MARKUP}"))).await;
    browser
        .await_text(GRANTS, |text| text.contains("node-0, epoch") && text.contains("node-1, epoch"))
        .await;
    browser.await_text("#verdict", |text| text == "Healthy").await;
    assert!(browser.text("#source").await.contains("streaming to node-"));
    assert_eq!(browser.evaluate("document.images.length").await, 0);
    browser.screenshot("dashboard-healthy").await;

    browser.press("Tab", 9).await;
    browser.type_text("GRANT").await;
    browser.await_text("#tables-title", |text| text == "Tables, 1 of 3").await;
    browser.press("Tab", 9).await;
    assert!(focused_detail(&mut browser).await.starts_with("from the start · owner node-"));
    browser.press("ArrowRight", 39).await;
    let second_range = focused_detail(&mut browser).await.split(" · ").next().unwrap().to_owned();
    assert!(second_range.starts_with("from ("), "{second_range}");

    let heir = join("heir:1").await;
    first.leave().await.unwrap();
    browser.await_text("#groups", |text| text.contains(&format!("{MARKUP} → heir:1"))).await;
    site.cluster.sql("ALTER TABLE salaries ALTER id TYPE bigint").await.unwrap();
    browser.await_text("#resyncs", |text| text.contains("public.salaries\tschema_changed")).await;

    site.cluster.nodes[1].kill();
    browser.await_text("#problems", |text| text.contains("Node node-1: down")).await;
    browser.await_text("#tables", |text| text.matches("node-0, epoch").count() == 4).await;
    assert!(
        browser.evaluate("document.querySelectorAll('#tables .moved').length").await.as_u64()
            > Some(0)
    );
    assert!(
        focused_detail(&mut browser).await.starts_with(&format!("{second_range} · owner node-0"))
    );
    browser.screenshot("dashboard-node-down").await;
    assert_eq!(browser.complaints, [""; 0]);

    site.cluster.postgres.stop().await.unwrap();
    browser.await_text("#tables", |text| text.matches(", STALE").count() == 4).await;
    drop(heir);
    site.cluster.coordinators[0].kill();
    browser.await_text("#outage:not([hidden])", |text| text.contains("coordinator")).await;
    site.cluster.nodes[0].kill();
    browser
        .await_text("#outage:not([hidden])", |text| text.contains("this node does not answer"))
        .await;
    assert_eq!(browser.text("#verdict").await, "Stale");
    assert_eq!(
        browser.evaluate("getComputedStyle(document.querySelector('main')).filter").await,
        "grayscale(1)"
    );
    browser.screenshot("dashboard-stale").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: make test-long"]
async fn each_of_a_thousand_ranges_is_on_the_screen_and_in_reach_of_the_keyboard() {
    let empty = "CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION watchd FOR TABLE t";
    // Empty ranges merge again once they have rested.
    let layout =
        Layout { nodes: 2, coordinator_flags: &["--range-rest", "1h"], ..Layout::default() };
    let cluster = settled(postgres_with(&[], empty).await, layout).await;
    let client = cluster.client().await.unwrap();
    cut_t_in_a_thousand(&client).await;
    let mut browser = Browser::open(&format!("http://{}/", cluster.nodes[0].address), "").await;
    browser.await_text("#tables", |text| text.contains("1,000 ranges")).await;
    let visible = "[...document.querySelectorAll('.range')].map((range) => range.getBoundingClientRect())
        .filter((box) => box.width >= 10 && box.right <= innerWidth && box.bottom <= innerHeight).length";
    assert_eq!(browser.evaluate(visible).await, 1000);
    for (key, code) in [("Tab", 9), ("Tab", 9), ("End", 35), ("PageUp", 33), ("ArrowLeft", 37)] {
        browser.press(key, code).await;
    }
    assert!(focused_detail(&mut browser).await.starts_with("from 948 · "));
    browser.screenshot("dashboard-1000-ranges").await;
}
