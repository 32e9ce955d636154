//! One table, as four kinds of consumer see it: a scan, an open watch, a resumed one, and a patched one.

use std::collections::BTreeSet;
use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};
use tokio_postgres::Client;
use watchd_jepsen::{DEADLINE, eventually};
use watchd_sdk::Version;

use super::bench::{Bench, run};
use crate::patched::{Cost, Patched};
use crate::support::{Consumer, NO_RESYNC, select, sorted};

const SHOWN_CHARS_MAX: usize = 400;

pub struct Subject {
    pub sql: Client,
    table: String,
    /// Its rows, in the order of their keys.
    pub query: String,
    open: Option<Running>,
    following: Consumer,
    resuming: Consumer,
    patched: Patched,
    /// What the last check cost the patched watch.
    pub cost: Cost,
}

struct Running {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

/// The reasons of the resyncs that the open watch got, and those that the resumed one got.
pub type Reasons = [BTreeSet<String>; 2];

impl Subject {
    /// `sql` is in the table's schema.
    pub fn new(sql: Client, table: String, query: &str) -> Self {
        Self {
            sql,
            table,
            query: query.into(),
            open: None,
            following: Consumer::default(),
            resuming: Consumer::default(),
            patched: Patched::default(),
            cost: Cost::default(),
        }
    }

    /// Creates `schema`, and its table `t` by `create`. The first check is done.
    pub async fn create(bench: &Bench, schema: &str, create: &str) -> Self {
        let sql = bench.session(schema).await;
        run(&sql, &format!("CREATE SCHEMA {schema}; {create}")).await;
        let mut subject = Self::new(sql, format!("{schema}.t"), "SELECT * FROM t ORDER BY 1");
        subject.open(bench).await;
        subject
    }

    pub async fn run(&self, statements: &str) {
        run(&self.sql, statements).await;
    }

    /// The first snapshot, from which both watches go on.
    pub async fn open(&mut self, bench: &Bench) {
        self.assert_followed(bench).await;
        assert_eq!(self.following.take_reasons(), ["initial"]);
        self.resuming = self.following.clone();
        self.patched = Patched::of(&bench.client, &self.table).await;
    }

    /// Checks only the open watch, which starts no process.
    pub async fn assert_flows(&mut self, bench: &Bench) {
        self.assert_followed(bench).await;
        assert_eq!(self.following.take_reasons(), NO_RESYNC, "a needless resync");
    }

    /// Returns the source's rows.
    async fn assert_followed(&mut self, bench: &Bench) -> Vec<Value> {
        let source = select(&self.sql, &self.query).await;
        let barrier = bench.client.barrier().await.unwrap();
        let followed = tokio::time::timeout(DEADLINE, self.follow(bench, barrier)).await;
        followed.expect("the open watch does not reach the barrier");
        assert_same("the open watch", &self.following.rows(), &sorted(source.clone()));
        source
    }

    pub async fn assert_no_resync(&mut self, bench: &Bench) {
        assert_eq!(self.assert_equal(bench).await, Reasons::default(), "a needless resync");
    }

    pub async fn assert_resync(&mut self, bench: &Bench, reason: &str) {
        let only = BTreeSet::from([reason.to_owned()]);
        assert_eq!(self.assert_equal(bench).await, [only.clone(), only], "the resyncs' reasons");
    }

    /// After a barrier, every consumer has what the query gives.
    pub async fn assert_equal(&mut self, bench: &Bench) -> Reasons {
        let scanned = bench.cluster.lines(&["scan", &self.table, "--text"]).await.unwrap();
        let source = self.assert_followed(bench).await;
        assert_same("the scan", &scanned, &source);
        self.resuming.catch_up(&bench.cluster, &self.table).await;
        assert_same("the resumed watch", &self.resuming.rows(), &sorted(source.clone()));
        self.cost = self.patched.catch_up(&bench.client, &self.table).await;
        assert_same("the patched watch", &self.patched.rows(), &sorted(source));
        [&mut self.following, &mut self.resuming]
            .map(|consumer| consumer.take_reasons().into_iter().collect())
    }

    /// Neither a scan nor a cursor gets anything. Returns what they are told.
    pub async fn refusal(&self, bench: &Bench) -> String {
        // A watch that has begun waits for a mend, until its timeout.
        let mut resume = vec!["watch", &self.table, "--until", "now", "--timeout", "3s"];
        resume.extend(self.resuming.cursor.iter().flat_map(|cursor| ["--after", cursor]));
        let refusal = async |command: &[&str]| {
            let output = bench.cluster.run(command).await.unwrap();
            assert!(!output.status.success(), "{command:?} was served");
            String::from_utf8(output.stderr).unwrap()
        };
        let told = refusal(&["scan", &self.table]).await;
        let is_refused = async || (!refusal(&resume).await.contains("no headway")).then_some(());
        eventually("the watch is refused", is_refused).await.unwrap();
        told.lines().last().unwrap().to_owned()
    }

    async fn follow(&mut self, bench: &Bench, barrier: Version) {
        let mut unproved = Vec::new();
        loop {
            let running = self.open.get_or_insert_with(|| {
                let mut command = vec!["watch", &self.table, "--text", "--timeout", "5m"];
                let cursor = self.following.cursor.iter();
                command.extend(cursor.flat_map(|cursor| ["--after", cursor]));
                let mut command = bench.cluster.command(&command);
                let mut process =
                    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
                Running { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process }
            });
            let Some(line) = running.lines.next_line().await.unwrap() else {
                let ended = self.open.take().unwrap().process.wait_with_output().await.unwrap();
                let told = String::from_utf8(ended.stderr).unwrap();
                panic!("the open watch ended: {told}");
            };
            let line: Value = serde_json::from_str(&line).unwrap();
            let progress: Option<Version> = (line["type"] == "progress")
                .then(|| line["version"].as_str().unwrap().parse().unwrap());
            unproved.push(line);
            if let Some(version) = progress {
                unproved.drain(..).for_each(|line| self.following.apply(line));
                if version.history == barrier.history && version >= barrier {
                    return;
                }
            }
        }
    }
}

/// Shows only the first difference, since rows can be many and large.
fn assert_same(who: &str, held: &[Value], source: &[Value]) {
    let show = |row: Option<&Value>| {
        row.map_or("nothing".into(), |row| row.to_string().chars().take(SHOWN_CHARS_MAX).collect())
    };
    if let Some(at) = (0..held.len().max(source.len())).find(|at| held.get(*at) != source.get(*at))
    {
        let (held, source): (String, String) = (show(held.get(at)), show(source.get(at)));
        panic!("at row {at}, {who} has {held}, and the source has {source}");
    }
}
