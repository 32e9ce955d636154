use serde::de::IgnoredAny;
use serde_json::json;
use watchd_jepsen::{Cluster, Layout, eventually};

use super::browser::Browser;
use super::*;
use crate::health::assert_has;
use crate::security::site::Site;
use crate::support::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const GRANTS: &str = "#tables article:nth-child(2)";

async fn focused_detail(browser: &mut Browser) -> String {
    browser.text(".strip:focus + .detail").await
}

/// Gives the words that the page breaks over two lines, though they would fit on one.
const BROKEN_WORDS: &str = "{
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const broken = [];
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/[\\w.:]{2,24}/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
        }
    }
    broken
}";

async fn assert_fits_a_phone(browser: &mut Browser, screenshot: &str) {
    browser.resize(360, 740).await;
    browser.screenshot(screenshot).await;
    assert_eq!(browser.evaluate(BROKEN_WORDS).await, json!([]));
    let too_wide = "[document.documentElement, ...document.querySelectorAll('.rows, #problems')]
        .filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.id)";
    assert_eq!(browser.evaluate(too_wide).await, json!([]));
    browser.resize(1280, 900).await;
}

async fn filter_by(browser: &mut Browser, text: &str) {
    browser
        .evaluate("{ const it = document.querySelector('#filter'); it.focus(); it.select() }")
        .await;
    browser.type_text(text).await;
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
    let mut sync = sync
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

    // The lag is known only once the member has renewed its lease, with a report.
    browser.await_text("#groups", |text| text.contains("ready · lag ")).await;
    assert_has(&browser.text("#groups").await, &["authz", "1 member"]);

    for typed in [format!("public.{MARKUP}"), format!("“{MARKUP}”"), "\"GRANT".into()] {
        filter_by(&mut browser, &typed).await;
        browser.await_text("#tables-title", |text| text == "Tables, 1 of 3").await;
    }
    browser.reload().await;
    browser.await_text("#tables-title", |text| text == "Tables, 1 of 3").await;
    assert_eq!(browser.evaluate("document.querySelector('#filter').value").await, "\"GRANT");
    browser.evaluate("document.querySelector('#filter').focus()").await;
    browser.press("Tab", 9).await;
    assert!(focused_detail(&mut browser).await.starts_with("from the start · owner node-"));
    browser.press("ArrowRight", 39).await;
    let second_range = focused_detail(&mut browser).await.split(" · ").next().unwrap().to_owned();
    assert!(second_range.starts_with("from ("), "{second_range}");

    let heir = join("heir:1").await;
    first.leave().await.unwrap();
    browser.await_text("#groups", |text| text.contains(&format!("{MARKUP} → heir:1"))).await;
    let mut plain = admin.watch(["salaries"]).unwrap();
    while !matches!(plain.next().await.unwrap(), watchd_sdk::Signal::Progress(_)) {}
    tokio::spawn(async move { while plain.next().await.is_ok() {} });
    site.cluster.sql("ALTER TABLE salaries ALTER id TYPE bigint").await.unwrap();
    let resync =
        "public.salaries\tschema_changed: column id changed its type from integer to bigint";
    browser.await_text("#resyncs", |text| text.contains(resync)).await;

    // A sink's error can quote rows, which this token may not read.
    site.cluster.sql("ALTER TABLE salaries DROP CONSTRAINT salaries_pkey").await.unwrap();
    browser.await_text("#sinks", |text| text.contains(watchd_proto::HIDDEN_SINK_ERROR)).await;
    site.cluster.sql("ALTER TABLE salaries ADD PRIMARY KEY (id)").await.unwrap();
    browser.await_text("#verdict", |text| text == "Healthy").await;

    site.cluster.nodes[1].kill();
    browser.await_text("#problems", |text| text.contains("node node-1: it is down")).await;
    browser.await_text("#tables", |text| text.matches("node-0, epoch").count() == 4).await;
    assert!(
        browser.evaluate("document.querySelectorAll('#tables .moved').length").await.as_u64()
            > Some(0)
    );
    assert!(
        focused_detail(&mut browser).await.starts_with(&format!("{second_range} · owner node-0"))
    );
    sync.kill().await.unwrap();
    browser.await_text("#sinks", |text| text.contains("copier\tstopped")).await;
    browser.await_text("#verdict", |text| text == "2 problems").await;
    let problems = browser.text("#problems").await;
    assert_has(
        &problems,
        &["no standby", "watchd drain node-1 --forget", "watchd sink forget copier"],
    );
    browser.screenshot("dashboard-node-down").await;
    assert_fits_a_phone(&mut browser, "dashboard-phone").await;
    assert_eq!(browser.complaints, [""; 0]);

    site.cluster.postgres.stop().await.unwrap();
    browser.await_text("#tables", |text| text.matches(", STALE").count() == 4).await;
    browser.await_text("#groups", |text| text.contains("stale")).await;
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
#[ignore = "long: make test-long"]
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
    browser.evaluate("document.querySelector('#tables').scrollIntoView()").await;
    let visible = "[...document.querySelectorAll('.range')].map((range) => range.getBoundingClientRect())
        .filter((box) => box.width >= 10 && box.right <= innerWidth && box.bottom <= innerHeight).length";
    assert_eq!(browser.evaluate(visible).await, 1000);
    browser.evaluate("document.querySelector('#filter').focus()").await;
    for (key, code) in [("Tab", 9), ("End", 35), ("PageUp", 33), ("ArrowLeft", 37)] {
        browser.press(key, code).await;
    }
    assert!(focused_detail(&mut browser).await.starts_with("from 948 · "));
    browser.screenshot("dashboard-1000-ranges").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn among_three_hundred_tables_trouble_comes_first_and_all_is_in_reach() {
    let setup = "DO $$ BEGIN FOR n IN 1..300 LOOP
          EXECUTE format('CREATE TABLE t%s (id int %s)', n, CASE WHEN n <= 290 THEN 'PRIMARY KEY' END);
        END LOOP; END $$;
        CREATE PUBLICATION watchd FOR ALL TABLES";
    let layout = Layout { nodes: 2, ..Layout::default() };
    let cluster =
        Cluster::start(Path::new(WATCHD), postgres_with(&[], setup).await, layout).unwrap();
    // A few at a time, since each table's seed makes a slot of its own.
    for wanted in (10..=290).step_by(20) {
        let are_ready = async || {
            let tables = cluster.status().await.ok()?["tables"].take();
            let ready = tables.as_array()?.iter().filter(|table| table["state"] == "ready");
            (ready.count() >= wanted).then_some(())
        };
        eventually("more tables are ready", are_ready).await.unwrap();
    }
    let mut browser = Browser::open(&format!("http://{}/", cluster.nodes[0].address), "").await;
    browser.await_text("#verdict", |text| text == "10 problems").await;
    let refused = Vec::from_iter((291..=300).map(|number| format!("public.t{number}")));
    let problems = browser.text("#problems").await;
    refused.iter().for_each(|name| assert_has(&problems, &[&format!("table {name}: ")]));
    let first =
        "[...document.querySelectorAll('#tables h3')].slice(0, 10).map((it) => it.innerText)";
    assert_eq!(browser.evaluate(first).await, json!(refused));
    let sinks_top = "document.querySelector('#sinks').getBoundingClientRect().top < innerHeight";
    assert_eq!(browser.evaluate(sinks_top).await, true);
    browser.screenshot("dashboard-300-tables").await;

    assert_eq!(browser.text("#tables-title").await, "Tables, 200 of 300");
    browser.evaluate("document.querySelector('#more').click()").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('#tables article').length").await, 300);
    filter_by(&mut browser, "t29").await;
    assert_fits_a_phone(&mut browser, "dashboard-300-tables-phone").await;
    assert_eq!(browser.complaints, [""; 0]);
}
