use super::*;
use crate::sinks::{catch_up, database, refused};

#[tokio::test]
#[ignore = "long: make test-long"]
async fn each_ending_is_remembered_through_restarts_until_it_is_forgotten() {
    let mut cluster = small_cluster(3).await;
    let client = cluster.client().await.unwrap();
    let (url, target) = database(&cluster, "strict", "").await;
    let sync =
        |name: &str, into: String| start(&cluster, name, &format!("sync a {into} --name {name}"));
    let mut killed = sync("killed", into(&cluster, "killed.db"));
    let mut stopped = sync("stopped", into(&cluster, "stopped.db"));
    let mut rejected = sync("rejected", format!("--into {url}"));
    catch_up(&cluster, &format!("sync a {} --name once", into(&cluster, "once.db"))).await;
    for name in ["killed", "stopped", "rejected"] {
        caught_up(&client, name).await;
    }
    refused(&cluster, "sink forget killed --timeout 3s", &["is running at", "stop it first"]).await;

    target.batch_execute("ALTER TABLE a ADD CONSTRAINT short CHECK (length(v) < 5)").await.unwrap();
    cluster.sql("INSERT INTO a VALUES (2, 'far too long')").await.unwrap();
    let last_heard = caught_up(&client, "killed").await.version.unwrap();
    killed.kill();
    assert!(stopped.terminate().await.unwrap().success());
    failed(&mut rejected).await;

    let records = vec![
        ended(&client, "killed", SinkState::Lost).await,
        ended(&client, "once", SinkState::Finished).await,
        ended(&client, "rejected", SinkState::Failed).await,
        ended(&client, "stopped", SinkState::Stopped).await,
    ];
    for record in &records {
        assert_eq!(record.tables, ["public.a"]);
        assert!(record.version.is_some() && record.committed_micros > 0, "{record:?}");
        assert_eq!(record.error.contains("short"), record.name == "rejected", "{record:?}");
    }
    assert!(records[0].version.unwrap().lsn >= last_heard.lsn);

    cluster.kill_members();
    cluster.start_members().unwrap();
    let remembered = async || {
        let status = eventually("a coordinator leads", async || client.link().status().await.ok());
        status.await.unwrap().sinks
    };
    assert_eq!(remembered().await, records);

    cluster.succeed(&["sink", "forget", "killed"]).await.unwrap();
    refused(&cluster, "sink forget killed", &["no sink is named \"killed\""]).await;
    assert_eq!(remembered().await, records[1..]);

    target.batch_execute("ALTER TABLE a DROP CONSTRAINT short").await.unwrap();
    rejected.kill();
    rejected.start().unwrap();
    assert_eq!(caught_up(&client, "rejected").await.ended_micros, 0);
}
