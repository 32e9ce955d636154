//! Random DML and DDL on random schemas. After a barrier, every consumer equals SELECT.
//!
//! `WATCHD_TEST_SEEDS=100..200` runs other seeds. A seed fixes the SQL, though not its timing.

use std::ops::Range;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::bench::{BY_ROOT, Bench, LISTED, Plan};
use super::case::message_of;
use super::subject::Subject;
use crate::support::major;

const SEEDS: Range<u64> = 0..8;
const SEEDS_AT_ONCE: usize = 8;
const ROUNDS: usize = 6;
/// The round whose SQL runs while watchd is stopped.
const STOPPED_ROUND: usize = 3;
const TRANSACTIONS_PER_ROUND: usize = 6;
/// Each partition has this many values of `id`.
const PARTITION_IDS: u32 = 30;

/// A type, and how to make a value of it from the integer `$n`.
type Type = (&'static str, &'static str);

const KEY_TYPES: &[Type] = &[
    ("int8", "$n % 3 - 1"),
    ("text", "repeat('é', $n % 3)"),
    ("numeric", "$n % 3 * 1.5"),
    ("uuid", "md5(($n % 3)::text)::uuid"),
    ("date", "date '2000-01-01' - $n % 3"),
];
const TYPES: &[Type] = &[
    ("int8", "nullif($n % 7, 0)"),
    ("text", r"E'a\t\\' || $n"),
    (
        "text",
        "(SELECT string_agg(md5((i + $n)::text), '') FROM generate_series(1, $n % 2 * 200) i)",
    ),
    ("numeric", "$n / 7.0"),
    ("float8", "$n / 3.0"),
    ("jsonb", "jsonb_build_object('n', $n)"),
    ("bytea", "int8send($n)"),
    ("int8[]", "ARRAY[$n, NULL]"),
    ("timestamptz", "to_timestamp($n * 1e6)"),
    ("mood", "enum_first(NULL::mood)"),
];

/// Writes SQL that is valid for the table as it has left it.
struct Author {
    rng: StdRng,
    /// The key is `id`, after this column `k` if there is one.
    leading: Option<Type>,
    columns: Vec<(String, Type)>,
    /// Whether each partition is attached. Empty if the table has none.
    partitions: Vec<bool>,
    label: String,
    names: u32,
}

impl Author {
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let leading = KEY_TYPES.choose(&mut rng).copied().filter(|_| rng.random());
        // Version 14 is refused partitions that are published only through their root.
        let partitions = if rng.random() && major() >= 15 { vec![true; 2] } else { Vec::new() };
        Self { rng, leading, columns: Vec::new(), partitions, label: "first".into(), names: 0 }
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("n{}", self.names)
    }

    fn key(&self) -> &'static str {
        if self.leading.is_some() { "k, id" } else { "id" }
    }

    fn value(&mut self, (sql_type, make): Type) -> String {
        let n = format!("(id + {})", self.rng.random_range(0..1000));
        format!("({})::{sql_type}", make.replace("$n", &n))
    }

    fn bounds(index: usize) -> String {
        let start = index as u32 * PARTITION_IDS;
        format!("FOR VALUES FROM ({start}) TO ({})", start + PARTITION_IDS)
    }

    fn create(&mut self) -> String {
        let leading =
            self.leading.map(|(sql_type, _)| format!("k {sql_type},")).unwrap_or_default();
        let by = if self.partitions.is_empty() { "" } else { "PARTITION BY RANGE (id)" };
        let mut sql = vec![
            "CREATE TYPE mood AS ENUM ('first')".to_owned(),
            format!("CREATE TABLE t (id int, {leading} PRIMARY KEY ({})) {by}", self.key()),
        ];
        for index in 0..self.partitions.len() {
            sql.push(format!("CREATE TABLE p{index} PARTITION OF t {}", Self::bounds(index)));
        }
        for _ in 0..self.rng.random_range(1..5) {
            sql.push(self.add_column(false));
        }
        sql.extend([self.insert(), self.insert(), "ALTER PUBLICATION watchd ADD TABLE t".into()]);
        sql.join("; ")
    }

    /// The first `id` of a stretch in which rows can be put.
    fn open_stretch(&mut self) -> u32 {
        let attached = (0..).zip(&self.partitions).filter(|(_, attached)| **attached);
        let attached: Vec<u32> = attached.map(|(index, _)| index).collect();
        let any = self.rng.random_range(0..3);
        attached.choose(&mut self.rng).unwrap_or(&any) * PARTITION_IDS
    }

    fn some_rows(&mut self) -> String {
        let modulus = self.rng.random_range(2..9);
        format!("id % {modulus} = {}", self.rng.random_range(0..modulus))
    }

    fn insert(&mut self) -> String {
        let types = self.leading.into_iter().chain(self.columns.iter().map(|column| column.1));
        let values: String = Vec::from_iter(types)
            .into_iter()
            .map(|each| format!(", {}", self.value(each)))
            .collect();
        let start = self.open_stretch();
        let step = self.rng.random_range(1..5);
        let ids = format!("generate_series({start}, {}, {step}) id", start + PARTITION_IDS - 1);
        format!("INSERT INTO t SELECT id{values} FROM {ids} ON CONFLICT DO NOTHING")
    }

    fn column(&mut self) -> (usize, String, Type) {
        let index = self.rng.random_range(0..self.columns.len());
        (index, self.columns[index].0.clone(), self.columns[index].1)
    }

    fn dml(&mut self) -> String {
        let ((_, column, of_type), rows) = (self.column(), self.some_rows());
        match self.rng.random_range(0..10) {
            0..3 => self.insert(),
            3..6 => format!("UPDATE t SET {column} = {} WHERE {rows}", self.value(of_type)),
            6 => format!("DELETE FROM t WHERE {rows}"),
            7 => format!("SAVEPOINT s; DELETE FROM t WHERE {rows}; ROLLBACK TO s"),
            _ => {
                let to = self.open_stretch() + self.rng.random_range(0..PARTITION_IDS);
                let key = self.key();
                format!(
                    "DELETE FROM t WHERE id = {to}; UPDATE t SET id = {to} \
                     WHERE ({key}) = (SELECT {key} FROM t WHERE {rows} ORDER BY {key} LIMIT 1)"
                )
            }
        }
    }

    fn add_column(&mut self, with_default: bool) -> String {
        let name = self.name();
        let of_type = *TYPES.choose(&mut self.rng).unwrap();
        let defaulted = with_default && !of_type.1.contains("SELECT");
        let default = if defaulted { of_type.1.replace("$n", "5") } else { "NULL".into() };
        self.columns.push((name.clone(), of_type));
        format!("ALTER TABLE t ADD {name} {} DEFAULT ({default})", of_type.0)
    }

    fn ddl(&mut self) -> String {
        let (index, column, of_type) = self.column();
        // A detached partition must keep fitting its table.
        let reshapes = !self.partitions.contains(&false);
        match self.rng.random_range(0..14) {
            choice @ 0..3 if reshapes => self.add_column(choice == 0),
            3 if reshapes && self.columns.len() > 1 => {
                self.columns.remove(index);
                format!("ALTER TABLE t DROP {column}")
            }
            4 if reshapes => {
                self.columns[index].0 = self.name();
                format!("ALTER TABLE t RENAME {column} TO {}", self.columns[index].0)
            }
            5 => {
                let rows = self.some_rows();
                format!(
                    "ALTER TABLE t ALTER {column} TYPE {} USING CASE WHEN {rows} THEN {column} END",
                    of_type.0
                )
            }
            6 => {
                let new = self.name();
                let old = std::mem::replace(&mut self.label, new);
                format!("ALTER TYPE mood RENAME VALUE '{old}' TO '{}'", self.label)
            }
            7 => format!("TRUNCATE t; {}", self.insert()),
            8 => {
                let identity = ["FULL", "DEFAULT"].choose(&mut self.rng).unwrap();
                let table = if self.partitions.is_empty() { "t" } else { "p0" };
                format!("ALTER TABLE {table} REPLICA IDENTITY {identity}")
            }
            9 => format!(
                "ALTER PUBLICATION watchd DROP TABLE t; {}; ALTER PUBLICATION watchd ADD TABLE t",
                self.dml()
            ),
            _ if !self.partitions.is_empty() => self.repartition(),
            10 => "CREATE INDEX ON t (id)".into(),
            _ => "CLUSTER t USING t_pkey".into(),
        }
    }

    /// The first partition always stays.
    fn repartition(&mut self) -> String {
        let index = self.rng.random_range(1..=self.partitions.len());
        let bounds = Self::bounds(index);
        let Some(attached) = self.partitions.get_mut(index) else {
            self.partitions.push(true);
            return format!("CREATE TABLE p{index} PARTITION OF t {bounds}");
        };
        if self.rng.random_ratio(1, 4) {
            return format!("TRUNCATE p{index}");
        }
        *attached = !*attached;
        match attached {
            true => format!("ALTER TABLE t ATTACH PARTITION p{index} {bounds}"),
            false => format!("ALTER TABLE t DETACH PARTITION p{index}"),
        }
    }

    fn transaction(&mut self, with_ddl: bool) -> String {
        let statements: Vec<String> = (0..self.rng.random_range(1..4))
            .map(|_| if with_ddl && self.rng.random_ratio(1, 5) { self.ddl() } else { self.dml() })
            .collect();
        format!("BEGIN; {}; COMMIT", statements.join("; "))
    }
}

struct Trial {
    seed: u64,
    author: Author,
    subject: Subject,
    script: Vec<String>,
    /// Whether the current round may have DDL.
    with_ddl: bool,
}

impl Trial {
    async fn begin(bench: &Bench, seed: u64) -> Self {
        let mut author = Author::new(seed);
        let schema = format!("seed_{seed}");
        let create = author.create();
        let query = format!("TABLE t ORDER BY {}", author.key());
        let mut subject = Subject::new(bench.session(&schema).await, format!("{schema}.t"), &query);
        subject.run(&format!("CREATE SCHEMA {schema}; {create}")).await;
        subject.open(bench).await;
        Self { seed, author, subject, script: vec![create], with_ddl: false }
    }

    async fn write(&mut self) {
        self.with_ddl = self.author.rng.random_ratio(3, 4);
        for _ in 0..TRANSACTIONS_PER_ROUND {
            let transaction = self.author.transaction(self.with_ddl);
            self.subject.run(&transaction).await;
            self.script.push(transaction);
        }
    }

    async fn compare(&mut self, bench: &Bench) {
        let compare = async {
            for reason in self.subject.assert_equal(bench).await.iter().flatten() {
                let explained =
                    reason == "row_unavailable" || (self.with_ddl && reason == "schema_changed");
                assert!(explained, "a needless resync: {reason}");
            }
        };
        if let Err(panic) = AssertUnwindSafe(compare).catch_unwind().await {
            panic!(
                "FAILED seed {}: {}\n{};",
                self.seed,
                message_of(panic),
                self.script.join(";\n")
            );
        }
        self.script.push("-- equal here".into());
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WATCHD_TEST_SEEDS") else { return SEEDS };
    let parse = || text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    parse().expect("WATCHD_TEST_SEEDS is a range, such as 0..100")
}

async fn run_seeds(publication: &'static str) {
    let mut bench = Bench::start(&Plan::publishing(publication).on_three_nodes()).await;
    for seeds in Vec::from_iter(seeds()).chunks(SEEDS_AT_ONCE) {
        let mut trials = join_all(seeds.iter().map(|seed| Trial::begin(&bench, *seed))).await;
        for round in 0..ROUNDS {
            if round == STOPPED_ROUND {
                bench.stop().await;
            }
            join_all(trials.iter_mut().map(Trial::write)).await;
            bench.resume();
            join_all(trials.iter_mut().map(|trial| trial.compare(&bench))).await;
        }
        for trial in trials {
            trial.subject.run(&format!("DROP SCHEMA seed_{} CASCADE", trial.seed)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn published_by_leaf() {
    run_seeds(LISTED).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn published_by_root() {
    if major() >= 15 {
        run_seeds(BY_ROOT).await;
    }
}
