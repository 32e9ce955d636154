use watchd_postgres::scratch::ScratchPostgres;

use super::*;
use crate::support::*;

#[tokio::test]
async fn the_go_sdk_passes_its_own_tests_under_the_race_detector() {
    let cluster = cluster_with(ACCOUNTS).await;
    let endpoints =
        Vec::from_iter(cluster.nodes.iter().map(|node| format!("http://{}", node.address)));
    let mut go = tool("go");
    go.args(["test", "-race", "-count=1", "-tags=cluster", "-timeout=5m", "./..."]);
    go.current_dir(repository().join("sdk/go")).env("CGO_ENABLED", "1");
    go.env("CC", std::env::var_os("CC").unwrap_or("cc".into()));
    go.env("WATCHD_TEST_ENDPOINTS", endpoints.join(","));
    go.env("WATCHD_TEST_FIRST_NODE_PID", cluster.nodes[0].pid().unwrap().to_string());
    go.env("WATCHD_TEST_POSTGRES", cluster.postgres.url());
    go.env("WATCHD_TEST_PSQL", ScratchPostgres::bin_dir().unwrap().join("psql"));
    assert_succeeds(&mut go, b"").await;
}
