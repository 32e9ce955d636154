use watchd_postgres::scratch::ScratchPostgres;

use super::*;
use crate::support::*;

#[tokio::test]
async fn the_go_sdk_passes_its_own_tests_under_the_race_detector() {
    test_modules(&["sdk/go"]).await;
}

#[tokio::test]
#[ignore = "long: make test-long"]
async fn go_cache_groups_and_their_example_pass_their_own_tests() {
    test_modules(&["sdk/go/group", "examples/go"]).await;
}

/// Runs the tests in each folder in turn, on one cluster.
async fn test_modules(folders: &[&str]) {
    let cluster = cluster_with(ACCOUNTS).await;
    let endpoints =
        Vec::from_iter(cluster.nodes.iter().map(|node| format!("http://{}", node.address)));
    let mut go = tool("go");
    // The tests mostly wait for the cluster, so more can run at once than there are cores.
    go.args(["test", "-race", "-count=1", "-parallel=20", "-tags=cluster", "-timeout=5m", "./..."]);
    go.env("CGO_ENABLED", "1");
    go.env("CC", std::env::var_os("CC").unwrap_or("cc".into()));
    go.env("WATCHD_TEST_ENDPOINTS", endpoints.join(","));
    go.env("WATCHD_TEST_FIRST_NODE_PID", cluster.nodes[0].pid().unwrap().to_string());
    go.env("WATCHD_TEST_POSTGRES", cluster.postgres.url());
    go.env("WATCHD_TEST_PSQL", ScratchPostgres::bin_dir().unwrap().join("psql"));
    for folder in folders {
        assert_succeeds(go.current_dir(repository().join(folder)), b"").await;
    }
}
