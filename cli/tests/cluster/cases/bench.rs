//! A server and a cluster that many cases share.

use std::path::Path;

use tokio_postgres::{Client, NoTls};
use watchd_jepsen::{Cluster, Layout, eventually};

use crate::support::{WATCHD, postgres_with};

const SERVER: &[(&str, &str)] =
    &[("fsync", "off"), ("max_connections", "300"), ("max_prepared_transactions", "8")];

/// watchd's role has REPLICATION and SELECT, and the database sets all that changes a value's text.
const DATABASE: &str = "
    CREATE ROLE watcher LOGIN REPLICATION;
    ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO watcher;
    ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO watcher;
    ALTER DATABASE cases SET DateStyle = 'SQL, DMY';
    ALTER DATABASE cases SET IntervalStyle = 'sql_standard';
    ALTER DATABASE cases SET TimeZone = 'Asia/Kathmandu';
    ALTER DATABASE cases SET extra_float_digits = -5;
    ALTER DATABASE cases SET bytea_output = 'escape';
    ALTER DATABASE cases SET search_path = 'nowhere';
    CREATE TABLE public.bystander (id serial PRIMARY KEY)";

/// The settings under which `--text` is documented to equal a query's output.
const DOCUMENTED: &str = "
    SET DateStyle = 'ISO, MDY'; SET IntervalStyle = 'postgres'; SET TimeZone = 'UTC';
    SET extra_float_digits = 1; SET bytea_output = 'hex'";

pub const LISTED: &str = "FOR TABLE bystander";
pub const BY_ROOT: &str = "FOR TABLE bystander WITH (publish_via_partition_root)";
pub const ALL: &str = "FOR ALL TABLES";
pub const ALL_BY_ROOT: &str = "FOR ALL TABLES WITH (publish_via_partition_root)";

pub struct Plan {
    /// What follows `CREATE PUBLICATION watchd`.
    pub publication: &'static str,
    pub encoding: &'static str,
    /// One is enough where only the reader is on trial, and takes a third of the seeds.
    pub nodes: usize,
    pub node_flags: Vec<String>,
}

impl Plan {
    pub fn publishing(publication: &'static str) -> Self {
        Self { publication, encoding: "UTF8", nodes: 1, node_flags: Vec::new() }
    }

    pub fn on_three_nodes(self) -> Self {
        Self { nodes: 3, ..self }
    }
}

pub struct Bench {
    pub cluster: Cluster,
    pub client: watchd_sdk::Client,
    url: String,
}

async fn connect(url: &str, schema: &str) -> Client {
    let (sql, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    run(&sql, &format!("{DOCUMENTED}; SET search_path = {schema}")).await;
    sql
}

pub async fn run(sql: &Client, statements: &str) {
    if let Err(error) = sql.batch_execute(statements).await {
        panic!("{statements}: {error:?}");
    }
}

impl Bench {
    pub async fn start(plan: &Plan) -> Self {
        let postgres = postgres_with(SERVER, "").await;
        let create = format!("CREATE DATABASE cases TEMPLATE template0 ENCODING {}", plan.encoding);
        run(&postgres.client().await.unwrap(), &create).await;
        let url_of = |role: &str| format!("postgres://{role}@127.0.0.1:{}/cases", postgres.port());
        let url = url_of("postgres");
        let watchers_url = url_of("watcher");
        let sql = connect(&url, "public").await;
        run(&sql, &format!("{DATABASE}; CREATE PUBLICATION watchd {}", plan.publication)).await;

        let node_flags: Vec<&str> = plan.node_flags.iter().map(String::as_str).collect();
        let layout = Layout { nodes: plan.nodes, node_flags: &node_flags, ..Layout::default() };
        let cluster =
            Cluster::start_on(Path::new(WATCHD), postgres, &watchers_url, layout).unwrap();
        cluster.settled().await.unwrap();
        Self { client: cluster.client().await.unwrap(), cluster, url }
    }

    /// A superuser's session, in which unqualified names are those of `schema`.
    pub async fn session(&self, schema: &str) -> Client {
        connect(&self.url, schema).await
    }

    /// Kills the whole cluster, and waits until PostgreSQL has noticed.
    pub async fn stop(&mut self) {
        self.cluster.kill_members();
        let sql = self.session("public").await;
        let active = "SELECT FROM pg_replication_slots WHERE active";
        let free = async || sql.query(active, &[]).await.unwrap().is_empty().then_some(());
        eventually("the slot is free", free).await.unwrap();
    }

    pub fn resume(&mut self) {
        self.cluster.start_members().unwrap();
    }

    pub async fn assert_bystander_flows(&self) {
        let insert = "INSERT INTO bystander DEFAULT VALUES RETURNING id";
        let id: i32 = self.session("public").await.query_one(insert, &[]).await.unwrap().get(0);
        assert!(self.client.get("bystander", id).await.unwrap().value.is_some());
    }
}
