//! `sync` into Redis.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::{Value, json};
use watchd_jepsen::{Cluster, Redis, eventually, free_address};

use super::{
    Certificates, active_and_standby, await_state, catch_up, json_rows, refused, signal,
    small_cluster, words,
};

const USERS: &str = "CREATE TABLE users (id int PRIMARY KEY, email text, name text);
    INSERT INTO users VALUES (1, 'a@x', 'Ann'), (2, 'b@x', NULL), (3, NULL, 'Cy');
    CREATE TABLE pairs (a text, b text, PRIMARY KEY (a, b)); INSERT INTO pairs VALUES ('x:y', 'z'), ('x', 'y:z');
    CREATE PUBLICATION watchd FOR ALL TABLES";

async fn keys(redis: &Redis, pattern: &str) -> Vec<String> {
    let mut keys: Vec<String> = redis.call(&["KEYS", pattern]).await.unwrap();
    keys.sort();
    keys
}

/// Until the default keys are the table's rows, and a plain client can tell so from the version.
async fn await_equal(cluster: &Cluster, redis: &Redis) {
    let written = cluster.client().await.unwrap().barrier().await.unwrap().to_string();
    let rows = json_rows(&cluster.postgres.client().await.unwrap(), "SELECT * FROM users").await;
    let expected = BTreeMap::from_iter(
        rows.into_iter().map(|row| (format!("public.users:{}", row["id"]), row)),
    );
    let is_equal = async || {
        let version: String = redis.call(&["HGET", "watchd:users", "version"]).await.ok()?;
        let mut found = BTreeMap::new();
        for key in keys(redis, "public.users:*").await {
            let json: String = redis.call(&["GET", &key]).await.ok()?;
            found.insert(key, serde_json::from_str::<Value>(&json).unwrap());
        }
        (version >= written && found == expected).then_some(())
    };
    eventually("Redis has the table", is_equal).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn what_redis_loses_is_mended_and_a_deposed_owner_writes_nothing() {
    let cluster = small_cluster(USERS, 1).await;
    let mut redis = Redis::start(&[]).await.unwrap();
    let sync = format!("sync users --into {}", redis.url());
    let [active, standby] = active_and_standby(&cluster, &sync, "users").await;
    await_equal(&cluster, &redis).await;

    signal(&active, Signal::STOP);
    cluster.sql("UPDATE users SET name = 'old'; DELETE FROM users WHERE id = 3").await.unwrap();
    cluster.sql("UPDATE users SET name = 'new'").await.unwrap();
    await_equal(&cluster, &redis).await;
    signal(&active, Signal::CONT);
    await_equal(&cluster, &redis).await;
    drop(standby);

    redis.call::<()>(&["FLUSHALL"]).await.unwrap();
    await_equal(&cluster, &redis).await;
    redis.call::<()>(&["SAVE"]).await.unwrap();
    cluster.sql("DELETE FROM users WHERE id = 1; INSERT INTO users VALUES (4)").await.unwrap();
    await_equal(&cluster, &redis).await;
    redis.process.kill();
    redis.resume().await.unwrap();
    await_equal(&cluster, &redis).await;
    redis.call::<()>(&["DEL", "public.users:2"]).await.unwrap();
    await_equal(&cluster, &redis).await;

    for sql in [
        "ALTER TABLE users ADD note text; COMMIT; INSERT INTO users VALUES (5)",
        "ALTER TABLE users DROP name",
        // More than one MULTI holds.
        "INSERT INTO users (id) SELECT generate_series(10, 40000); TRUNCATE users; INSERT INTO users VALUES (4)",
    ] {
        cluster.sql(sql).await.unwrap();
        catch_up(&cluster, &format!("{sync} --name users")).await;
        await_equal(&cluster, &redis).await;
    }

    redis.call::<()>(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]).await.unwrap();
    await_state(&cluster, "users", "stopped").await;
    assert_eq!(
        redis.call::<Option<String>>(&["HGET", "watchd:users", "version"]).await.unwrap(),
        None
    );
    refused(
        &cluster,
        &format!("{sync} --until now"),
        &["allkeys-lru", "maxmemory-policy noeviction"],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn keys_follow_their_templates_and_spare_those_of_others() {
    let cluster = small_cluster(USERS, 1).await;
    let Certificates { ca, cert, key } = Certificates::write(cluster.root());
    let secure = free_address();
    let port = secure.split_once(':').unwrap().1;
    let tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        &cert,
        "--tls-key-file",
        &key,
        "--tls-ca-cert-file",
        &ca,
    ];
    let redis = Redis::start(&tls).await.unwrap();
    let user =
        "ACL SETUSER app on >s3cret ~* +@read +@write +@transaction +@connection +info -flushall";
    redis.call::<()>(&words(user)).await.unwrap();
    let url = format!("rediss://app:s3cret@{secure}?ca={ca}&cert={cert}&key={key}");
    let templates =
        "--key-template users=user:{id} --key-template users=user:email:{email} --value hash";
    let sync = &format!("sync users pairs --into {url} {templates}");
    let hash = async |key: &str| {
        json!(redis.call::<BTreeMap<String, String>>(&["HGETALL", key]).await.unwrap())
    };

    redis.call::<()>(&["MSET", "user:1", "theirs", "user:count", "7"]).await.unwrap();
    refused(&cluster, &format!("{sync} --until now"), &[r#""user:1""#, "--overwrite"]).await;
    catch_up(&cluster, &format!("{sync} --overwrite")).await;
    assert_eq!(
        keys(&redis, "user:*").await,
        ["user:1", "user:2", "user:3", "user:count", "user:email:a@x", "user:email:b@x"]
    );
    assert_eq!(keys(&redis, "public.*").await, ["public.pairs:x%3Ay:z", "public.pairs:x:y:z"]);
    assert_eq!(hash("user:email:b@x").await, json!({ "id": "2", "email": "b@x" }));

    let swap = "UPDATE users SET email = 'b@x', name = NULL WHERE id = 1; UPDATE users SET email = 'c {id}' WHERE id = 2";
    cluster.sql(swap).await.unwrap();
    catch_up(&cluster, sync).await;
    assert_eq!(keys(&redis, "user:email:*").await, ["user:email:b@x", "user:email:c {id}"]);
    assert_eq!(hash("user:email:b@x").await, json!({ "id": "1", "email": "b@x" }));

    let verify = format!("verify --into {url}");
    cluster.succeed(&words(&verify)).await.unwrap();
    redis.call::<()>(&["HSET", "user:1", "name", "wrong"]).await.unwrap();
    redis.call::<()>(&["SET", "user:2", "no hash"]).await.unwrap();
    let report = cluster.run(&words(&verify)).await.unwrap();
    let lines = String::from_utf8(report.stdout).unwrap();
    assert!(!report.status.success() && lines.contains("key user:1 has another value"), "{lines}");
    assert!(lines.contains("DIFFERENT in 2 rows"), "{lines}");

    cluster.sql("UPDATE users SET email = 'b@x' WHERE id = 3").await.unwrap();
    refused(
        &cluster,
        &format!("{sync} --until now"),
        &[r#"["3"]"#, "user:email:b@x", "another row"],
    )
    .await;
    let plain = format!("sync users --into {url}");
    refused(&cluster, &format!("{plain} --until now"), &["another --key-template", "--rebuild"])
        .await;
    catch_up(&cluster, &format!("{plain} --rebuild")).await;
    assert_eq!(
        keys(&redis, "[pu]*").await,
        ["public.users:1", "public.users:2", "public.users:3", "user:count"]
    );

    let sharded =
        Redis::start(&["--cluster-enabled", "yes", "--cluster-port", &free_address()[10..]])
            .await
            .unwrap();
    for (flags, expected) in [
        (format!("{url} --key-template user:{{mail}}"), "id, email, name"),
        (format!("{url} --key-template user"), "name a column"),
        (format!("{url} --topic-prefix shop"), "for a sync into Kafka"),
        (url.replace("s3cret", "s3cret2"), "password"),
        (url.replace(&format!("ca={ca}&"), ""), "ca="),
        (sharded.url(), "Redis Cluster"),
    ] {
        let error = refused(
            &cluster,
            &format!("sync users --until now --timeout 3s --into {flags}"),
            &[expected],
        )
        .await;
        assert!(!error.contains("s3cret"), "{error}");
    }
}
