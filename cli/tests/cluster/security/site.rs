//! A cluster that is secured as the manual says, with the product's own commands.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Output;

use tempfile::TempDir;
use tokio::process::Command;
use watchd_jepsen::{Cluster, Layout, eventually};
use watchd_net::{Channel, Dialer, TlsFiles};
use watchd_sdk::{Client, Error, Options};

use crate::support::*;

/// Tenants 1 to 12 have ten rows each, so that ranges start inside tenants.
const SCHEMA: &str = "
    CREATE TABLE grants (tenant int, id int, PRIMARY KEY (tenant, id));
    INSERT INTO grants SELECT tenant, id FROM generate_series(1, 12) tenant, generate_series(1, 10) id;
    CREATE TABLE salaries (id int PRIMARY KEY);
    CREATE PUBLICATION watchd FOR TABLE grants, salaries";

const TOKENS: [(&str, &str); 6] = [
    ("reader", "--read grants"),
    ("tenant", "--read grants --prefix tenant=4"),
    ("misfit", "--read grants --prefix id=4"),
    ("cache", "--read grants --group authz"),
    ("monitor", "--monitor"),
    ("admin", "--admin"),
];

pub struct Site {
    pub cluster: Cluster,
    pub secrets: BTreeMap<&'static str, String>,
    pub dir: TempDir,
}

/// What it prints.
pub async fn watchd_in(dir: &Path, line: &str) -> String {
    let output =
        Command::new(WATCHD).args(line.split(' ')).current_dir(dir).output().await.unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

impl Site {
    pub async fn start(coordinators: usize) -> Self {
        let dir = TempDir::new().unwrap();
        let mut secrets = BTreeMap::new();
        watchd_in(dir.path(), "certificate issue --dir . --cluster ours 127.0.0.1").await;
        for (name, grants) in TOKENS {
            let line = format!("token add {name} --tokens tokens.toml {grants}");
            secrets.insert(name, watchd_in(dir.path(), &line).await);
        }
        let config = dir.path().join("watchd.toml");
        let settings = "tls-ca = 'ca.crt'\ntls-cert = '127.0.0.1.crt'\ntls-key = '127.0.0.1.key'\n\
                        tokens = 'tokens.toml'\nlog-format = 'json'";
        std::fs::write(&config, settings).unwrap();
        let flags = &["--config", config.to_str().unwrap()];
        let layout = Layout { coordinators, nodes: 2, coordinator_flags: flags, node_flags: flags };
        let cluster = Cluster::start(Path::new(WATCHD), postgres_with(&[], SCHEMA).await, layout);
        let site = Self { cluster: cluster.unwrap(), secrets, dir };
        site.settled().await;
        site
    }

    pub async fn settled(&self) {
        let leader = async || {
            let mut metrics = String::new();
            for coordinator in &self.cluster.coordinators {
                metrics += &self.get(&coordinator.address, "/metrics", Some("monitor")).await.1;
            }
            let wanted = [
                "watchd_nodes{state=\"live\"} 2\n",
                "watchd_tables{state=\"served\"} 2\n",
                "watchd_ranges{state=\"degraded\"} 0\n",
                "watchd_ranges{state=\"unavailable\"} 0\n",
                "watchd_coordinators{state=\"silent\"} 0\n",
            ];
            wanted.iter().all(|line| metrics.contains(line)).then_some(())
        };
        eventually("the leader's metrics show a whole cluster", leader).await.unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn node(&self) -> &str {
        &self.cluster.nodes[0].address
    }

    pub fn coordinator(&self) -> &str {
        &self.cluster.coordinators[0].address
    }

    pub async fn connect_with(&self, token: &str) -> Result<Client, Error> {
        Options::default()
            .tls_ca(self.path("ca.crt"))
            .token(token)
            .connect(&self.cluster.endpoints())
            .await
    }

    pub async fn client(&self, name: &str) -> Client {
        self.connect_with(&self.secrets[name]).await.unwrap()
    }

    /// As a token's holder, or as one of the other kinds of caller.
    pub fn channel(&self, caller: &str, address: &str) -> Channel {
        let tls = |member| Some(TlsFiles { authority: self.path("ca.crt"), member });
        let dialer = match caller {
            "plain" => Dialer::new(None, None),
            "nobody" => Dialer::new(tls(None), None),
            "guess" => Dialer::new(tls(None), Some("watchd_guess")),
            "member" => Dialer::new(
                tls(Some((self.path("127.0.0.1.crt"), self.path("127.0.0.1.key")))),
                None,
            ),
            name => Dialer::new(tls(None), Some(&self.secrets[name])),
        };
        dialer.unwrap().channel(address, watchd_proto::transport::endpoint(address).unwrap())
    }

    pub fn curl(&self) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--max-time", "30", "--cacert", "ca.crt"]);
        curl.current_dir(self.dir.path());
        curl
    }

    /// The status and the body.
    pub async fn get(&self, address: &str, path: &str, token: Option<&str>) -> (u16, String) {
        let mut curl = self.curl();
        curl.args([
            "--http1.1",
            "--write-out",
            "%{http_code}",
            &format!("https://{address}{path}"),
        ]);
        curl.args(token.iter().flat_map(|name| ["--oauth2-bearer", &self.secrets[name]]));
        let mut body = String::from_utf8(curl.output().await.unwrap().stdout).unwrap();
        (body.split_off(body.len() - 3).parse().unwrap(), body)
    }

    pub async fn run(&self, line: &str, token: Option<&str>) -> Output {
        let mut command = self.cluster.command(&Vec::from_iter(line.split(' ')));
        command.envs(token.map(|name| ("WATCHD_TOKEN", &self.secrets[name])));
        command.current_dir(self.dir.path()).output().await.unwrap()
    }

    pub fn assert_no_secret_is_logged(&self) {
        for log in
            self.cluster.nodes.iter().chain(&self.cluster.coordinators).map(|member| member.log())
        {
            assert!(self.secrets.values().all(|secret| !log.contains(secret)), "{log}");
        }
    }
}
