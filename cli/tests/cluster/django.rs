//! Django's own migrations and those of a small shop, under writes and with every kind of consumer.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use watchd_jepsen::{Layout, Nats, eventually};
use watchd_sdk::{Error, Fresh, Group, Rows, View};

use crate::sinks::database;
use crate::support::*;

/// Each table, and an update that fits it at every step.
const TABLES: [(&str, &str); 10] = [
    ("shop_order", "cents = cents + 1"),
    ("shop_outbox", "key = key"),
    ("auth_user", "last_name = left(md5(last_name), 20)"),
    ("auth_group", "name = md5(name)"),
    ("auth_permission", "name = md5(name)"),
    ("django_content_type", "model = model"),
    ("django_session", "session_data = md5(session_data)"),
    ("django_admin_log", "change_message = md5(change_message)"),
    ("django_site", "name = md5(name)"),
    ("django_redirect", "new_path = md5(new_path)"),
];

/// Django has made the content types, the permissions and a site.
const SEED: &str = "
    INSERT INTO shop_order SELECT n, 'c' || n, n, 1000 + n, 'note' FROM generate_series(1, 40) n;
    INSERT INTO shop_outbox VALUES (0, 'shop.ordered', 'k', '0');
    INSERT INTO auth_user (password, last_login, is_superuser, username, first_name, last_name, email,
        is_staff, is_active, date_joined)
        SELECT '!', now(), false, 'u' || n, '', '', '', false, true, now() FROM generate_series(1, 5) n;
    INSERT INTO auth_group (name) VALUES ('staff');
    INSERT INTO django_session VALUES ('key', 'data', now());
    INSERT INTO django_admin_log (action_time, object_repr, action_flag, change_message, user_id)
        VALUES (now(), 'an order', 1, '', 1);
    INSERT INTO django_redirect (site_id, old_path, new_path) VALUES (1, '/old', '/new');
    CREATE PUBLICATION watchd FOR ALL TABLES";

const WRITE_INTERVAL: Duration = Duration::from_millis(20);

/// A row as PostgreSQL prints it.
type Texts = BTreeMap<String, Option<String>>;

/// Places orders, each with a message whose payload is its number. Holding `placed` pauses it.
async fn write(sql: tokio_postgres::Client, placed: Arc<Mutex<u32>>) {
    for (table, update) in TABLES.iter().cycle() {
        tokio::time::sleep(WRITE_INTERVAL).await;
        let mut placed = placed.lock().await;
        let number = *placed + 1;
        // A copy of a row fits whichever columns the table has by now.
        let order = format!(
            "INSERT INTO shop_order SELECT (jsonb_populate_record(o, '{{\"id\": {id}}}')).*
                 FROM shop_order o WHERE id = 1;
             DELETE FROM shop_order WHERE id > 40 AND id < {id} - 5;
             INSERT INTO shop_outbox
                 SELECT (jsonb_populate_record(m, '{{\"id\": {number}, \"payload\": {number}}}')).*
                 FROM shop_outbox m WHERE id = 0;
             DELETE FROM shop_outbox WHERE id > 0 AND id < {number} - 2",
            id = 40 + number,
        );
        sql.batch_execute(&order).await.unwrap();
        *placed = number;
        sql.batch_execute(&format!("UPDATE {table} SET {update}")).await.unwrap();
    }
}

async fn rows_of(sql: &tokio_postgres::Client, table: &str) -> Vec<Value> {
    sorted(select(sql, &format!("SET TIME ZONE 'UTC'; SELECT * FROM {table}")).await)
}

fn values(rows: &Rows<Texts>) -> Vec<Value> {
    sorted(rows.iter().map(|row| json!(row)).collect())
}

/// A read may time out on a busy machine, and must not fail otherwise.
async fn fresh<T>(step: &str, read: impl AsyncFn() -> Result<T, Error>) -> T {
    let answered = async || Some(read().await).filter(|it| !matches!(it, Err(Error::Stale(_))));
    eventually(step, answered).await.unwrap().expect(step)
}

async fn check_caches(
    step: &str,
    sql: &tokio_postgres::Client,
    views: &[View<Rows<Texts>>],
    orders: &Group<Rows<Texts>>,
) {
    let read =
        async |view: &View<_>| fresh(step, async || view.read(Fresh::Linearizable).await).await;
    let answers = futures::future::join_all(views.iter().map(read)).await;
    for ((table, _), answer) in TABLES.iter().zip(&answers) {
        assert_eq!(values(&answer.value), rows_of(sql, table).await, "{table} after {step}");
    }
    let at_least = Fresh::AtLeast(answers[0].version);
    for order in rows_of(sql, "shop_order").await {
        let id = order["id"].as_str().unwrap();
        let held = fresh(step, async || orders.read(id, at_least, values).await).await;
        assert_eq!(held.value, std::slice::from_ref(&order), "after {step}");
    }
}

async fn payload(nats: &Nats, sequence: u32) -> u32 {
    let answer = nats.call("STREAM.MSG.GET.shop", json!({ "seq": sequence })).await.unwrap();
    let data = STANDARD.decode(answer["message"]["data"].as_str().unwrap()).unwrap();
    serde_json::from_slice(&data).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn no_consumer_stops_each_ends_equal_and_no_message_is_lost() {
    let postgres = postgres_with(&[], "").await;
    let mut django = Command::new(in_repository("scripts/client-tools"))
        .arg("python")
        .arg(in_repository("cli/tests/cluster/django/migrate.py"))
        .arg(postgres.port().to_string())
        .env("PYTHONPYCACHEPREFIX", env!("CARGO_TARGET_TMPDIR"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut go_on = django.stdin.take().unwrap();
    let mut steps = BufReader::new(django.stdout.take().unwrap()).lines();
    assert_eq!(steps.next_line().await.unwrap().as_deref(), Some("initial"));
    let sql = postgres.client().await.unwrap();
    sql.batch_execute(SEED).await.unwrap();

    let cluster = settled(postgres, Layout { nodes: 2, ..Layout::default() }).await;
    let client = cluster.client().await.unwrap();
    let views = TABLES.map(|(table, _)| client.view::<Texts>(table));
    let views = futures::future::try_join_all(views).await.unwrap();
    let orders = client.group("orders").table("shop_order").advertise("a").join().await.unwrap();
    orders.ready().await.unwrap();
    let (url, copy) = database(&cluster, "copy", "").await;
    let nats = Nats::start().await.unwrap();
    nats.create_stream("shop").await.unwrap();
    let sync = [&["sync", "--into", &url], &TABLES.map(|(table, _)| table)[..]].concat();
    let mut sinks = [&sync[..], &["relay", "shop_outbox", "--into", &nats.url()]]
        .map(|arguments| cluster.command(arguments).stdin(Stdio::null()).spawn().unwrap());
    let mut sinks_catch_up = async |placed: u32| {
        for (table, _) in TABLES {
            let expected = rows_of(&sql, table).await;
            let has_it = async || {
                for sink in &mut sinks {
                    assert_eq!(sink.try_wait().unwrap(), None, "a sink has stopped");
                }
                copy.batch_execute(&format!("SELECT FROM {table}")).await.ok()?;
                let is_sent = nats.count("shop").await.ok()? > placed.into();
                (is_sent && rows_of(&copy, table).await == expected).then_some(())
            };
            eventually(&format!("the sinks have all of {table}"), has_it).await.unwrap();
        }
    };
    sinks_catch_up(0).await;

    let placed = Arc::new(Mutex::new(0));
    let writer = write(cluster.postgres.client().await.unwrap(), placed.clone());
    let writer = AbortOnDropHandle::new(tokio::spawn(writer));
    let mut done = Vec::new();
    // After its last step Django exits, perhaps before it is told to go on.
    while let (_, Some(step)) = (go_on.write_all(b"\n").await, steps.next_line().await.unwrap()) {
        // Writes go on until the change has been followed, and then pause for the comparison.
        let before = *placed.lock().await;
        let has_written = async || (*placed.lock().await > before).then_some(());
        eventually("an order is placed", has_written).await.unwrap();
        fresh(&step, async || views[0].read(Fresh::Linearizable).await).await;
        let _paused = placed.lock().await;
        check_caches(&step, &sql, &views, &orders).await;
        done.push(step);
    }
    assert!(django.wait().await.unwrap().success());
    for last in ["auth.0012", "contenttypes.0002", "admin.0003", "redirects.0002", "shop.0009"] {
        assert!(done.iter().any(|step| step.starts_with(last)), "{done:?}");
    }

    let placed = placed.lock().await;
    assert!(!writer.is_finished());
    check_caches("the last write", &sql, &views, &orders).await;
    assert_eq!(resyncs(&client), NO_RESYNC);
    sinks_catch_up(*placed).await;
    assert_eq!(nats.count("shop").await.unwrap(), u64::from(*placed) + 1);
    for number in 0..=*placed {
        assert_eq!(payload(&nats, number + 1).await, number);
    }
}
