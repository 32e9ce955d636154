//! The Python and Node SDKs, as `make sdks` builds them.

use watchd_jepsen::Cluster;

use super::*;
use crate::security::site::Site;
use crate::support::*;

async fn run_on_a_cluster(mut tests: Command) {
    let cluster = cluster_with(ACCOUNTS).await;
    let pid = |node: &watchd_jepsen::Process| node.pid().unwrap().to_string();
    let Cluster { nodes, postgres, .. } = &cluster;
    tests.current_dir(repository()).env("WATCHD_ENDPOINT", cluster.endpoints());
    tests.env("WATCHD_TEST_NODE_PIDS", Vec::from_iter(nodes.iter().map(pid)).join(" "));
    assert_succeeds(tests.env("WATCHD_TEST_POSTGRES", postgres.url()), b"").await;
}

#[tokio::test]
async fn the_python_sdk_passes_its_own_tests() {
    let mut pytest = tool("pytest");
    pytest.args(["-q", "-p", "no:cacheprovider", "sdk/python/tests"]);
    run_on_a_cluster(pytest).await;
}

#[tokio::test]
async fn the_node_sdk_passes_its_own_tests() {
    let mut node = tool("node");
    // One file at a time, since a test pauses the nodes.
    node.args(["--test", "--test-concurrency=1", "--test-timeout=300000"]);
    node.args(["sdk/node/tests/views.test.js", "sdk/node/tests/groups.test.js"]);
    run_on_a_cluster(node).await;
}

/// With a token that may read `grants`, and not `salaries`.
pub async fn take_tls_and_a_token_from_the_environment(site: &Site) {
    let python = r#"
import pytest, watchd
client = watchd.connect()
assert len(client.view("grants").read(watchd.LINEARIZABLE)) == 120
pytest.raises(watchd.Denied, client.view, "salaries")"#;
    let node = r#"
        import assert from "node:assert";
        import { connect, Denied, LINEARIZABLE } from "watchd";
        const client = await connect();
        assert.equal((await (await client.view("grants")).read(LINEARIZABLE)).count(), 120);
        await assert.rejects(client.view("salaries"), Denied);"#;
    for (program, flag, code) in [("python", "-", python), ("node", "--input-type=module", node)] {
        let mut command = tool(program);
        command.arg(flag).current_dir(repository()).env("WATCHD_ENDPOINT", site.node());
        command.env("WATCHD_TLS_CA", site.path("ca.crt"));
        assert_succeeds(command.env("WATCHD_TOKEN", &site.secrets["reader"]), code.as_bytes())
            .await;
    }
}
