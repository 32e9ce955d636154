//! A case is a table, something done to it, and how that must end.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use futures::future::join_all;

use super::bench::{Bench, Plan};
use super::subject::Subject;
use crate::support::major;

/// Forty rows, and so four ranges.
pub const PLAIN: &str = "
    CREATE TABLE t (id int PRIMARY KEY, v text);
    INSERT INTO t SELECT id, 'v' || id FROM generate_series(1, 40) id";
pub const WRITE: &str = "UPDATE t SET v = v || '.'";

#[derive(Clone, Copy)]
enum Ending {
    Equal,
    Resync(&'static str),
    /// Whether it takes one depends on which nodes hold the ranges.
    PerhapsResync(&'static str),
    /// With these words. Once it is mended, a resync brings it back.
    Refused(&'static str),
}

/// Its SQL runs in a schema of its own, for which `$schema` stands.
#[derive(Clone)]
pub struct Case {
    name: String,
    /// Each is a transaction.
    steps: Vec<String>,
    ending: Ending,
    create: String,
    table: &'static str,
    published: Option<&'static str>,
    query: String,
    key: Option<&'static str>,
    /// Where the refusal gives no SQL.
    mend: Option<&'static str>,
    /// The table may be gone for a moment, which is a resync for a patched watch too.
    may_vanish: bool,
    /// A patched watch gets alters, and no row.
    is_alter: bool,
    /// It gets a resync too, and not a repair.
    is_rekeyed: bool,
    while_stopped: bool,
    major_min: i32,
}

fn case(name: &str, steps: &[&str], ending: Ending) -> Case {
    Case {
        name: name.into(),
        steps: steps.iter().map(ToString::to_string).collect(),
        ending,
        create: PLAIN.into(),
        table: "t",
        published: None,
        query: "SELECT * FROM t ORDER BY 1".into(),
        key: None,
        mend: None,
        may_vanish: false,
        is_alter: false,
        is_rekeyed: false,
        while_stopped: true,
        major_min: 0,
    }
}

/// Ends equal, with no resync.
pub fn equal(name: &str, steps: &[&str]) -> Case {
    case(name, steps, Ending::Equal)
}

/// Ends equal, after a resync for `schema_changed`. A patched watch gets none.
pub fn resync(name: &str, steps: &[&str]) -> Case {
    case(name, steps, Ending::Resync("schema_changed"))
}

/// The same, and a patched watch gets no row either.
pub fn alter(name: &str, steps: &[&str]) -> Case {
    Case { is_alter: true, ..resync(name, steps) }
}

pub fn refused(name: &str, steps: &[&str], words: &'static str) -> Case {
    case(name, steps, Ending::Refused(words)).may_vanish()
}

impl Case {
    pub fn because(self, reason: &'static str) -> Self {
        Self { ending: Ending::Resync(reason), ..self }
    }

    pub fn or_resync(self, reason: &'static str) -> Self {
        Self { ending: Ending::PerhapsResync(reason), ..self }
    }

    /// Starts from this, not from [`PLAIN`].
    pub fn on(self, create: &str) -> Self {
        Self { create: create.into(), ..self }
    }

    pub fn instead_of_plain(self, create: &str) -> Self {
        Self { create: self.create.replace(PLAIN, create), ..self }
    }

    /// Starts from this, and then what it has.
    pub fn before(self, first: &str) -> Self {
        Self { create: format!("{first}; {}", self.create), ..self }
    }

    /// Starts from what it has, and then this.
    pub fn after(self, more: &str) -> Self {
        Self { create: format!("{}; {more}", self.create), ..self }
    }

    pub fn watching(self, table: &'static str) -> Self {
        Self { table, ..self }.equal_to(&format!("SELECT * FROM {table} ORDER BY 1"))
    }

    /// What follows `ALTER PUBLICATION watchd ADD`.
    pub fn publishing(self, what: &'static str) -> Self {
        Self { published: Some(what), ..self }
    }

    pub fn equal_to(self, query: &str) -> Self {
        Self { query: query.into(), ..self }
    }

    pub fn keyed_by(self, index: &'static str) -> Self {
        Self { key: Some(index), ..self }
    }

    pub fn mended_by(self, sql: &'static str) -> Self {
        Self { mend: Some(sql), ..self }
    }

    pub fn may_vanish(self) -> Self {
        Self { may_vanish: true, ..self }
    }

    pub fn rekeyed(self) -> Self {
        Self { is_rekeyed: true, ..self }
    }

    pub fn only_while_running(self) -> Self {
        Self { while_stopped: false, ..self }
    }

    pub fn since(self, major_min: i32) -> Self {
        Self { major_min, ..self }
    }
}

/// One run of a case.
struct Trial {
    case: Case,
    stopped: bool,
    schema: String,
    subject: Option<Subject>,
    failure: Option<String>,
}

impl Trial {
    fn table(&self) -> String {
        format!("{}.{}", self.schema, self.case.table)
    }

    async fn begin(&mut self, bench: &Bench, plan: &Plan) {
        let Self { case, schema, .. } = &*self;
        let mut subject = Subject::new(bench.session(schema).await, self.table(), &case.query);
        let mut create = format!("CREATE SCHEMA $schema; {}", case.create);
        if !plan.publication.contains("ALL TABLES") {
            let whole = format!("TABLE {}", case.table);
            create +=
                &format!("; ALTER PUBLICATION watchd ADD {}", case.published.unwrap_or(&whole));
        }
        subject.run(&create.replace("$schema", schema)).await;
        subject.open(bench).await;
        self.subject = Some(subject);
    }

    async fn act(&mut self) {
        for step in &self.case.steps {
            self.subject.as_ref().unwrap().run(&step.replace("$schema", &self.schema)).await;
        }
    }

    async fn end(&mut self, bench: &Bench) {
        let mut subject = self.subject.take().unwrap();
        match self.case.ending {
            Ending::Equal => subject.assert_no_resync(bench).await,
            Ending::Resync(reason) => subject.assert_resync(bench, reason).await,
            Ending::PerhapsResync(reason) => {
                let reasons = subject.assert_equal(bench).await;
                assert!(reasons.iter().flatten().all(|given| given == reason), "{reasons:?}");
            }
            Ending::Refused(words) => {
                let told = subject.refusal(bench).await;
                assert!(told.contains(words), "{words:?} is not in: {told}");
                bench.assert_bystander_flows().await;
                let advised = || Some(told.split_once("un: ")?.1);
                let mend = self.case.mend.or_else(advised).expect("the refusal gives no SQL");
                subject.run(&mend.replace("its_key_columns", "id")).await;
                subject.assert_resync(bench, "schema_changed").await;
            }
        }
        let cost = &subject.cost;
        assert!(
            self.case.may_vanish || cost.resyncs.is_empty() != self.case.is_rekeyed,
            "{cost:?}"
        );
        assert!(
            !self.case.is_alter || (cost.alters > 0 && cost.rows == 0 && cost.repairs.is_empty()),
            "{cost:?}"
        );
        // It must flow again, not only be equal once.
        let table = self.case.table;
        subject
            .run(&format!("DELETE FROM {table} WHERE ctid = (SELECT max(ctid) FROM {table})"))
            .await;
        subject.assert_flows(bench).await;
    }
}

pub fn message_of(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<&str>().map(ToString::to_string);
    text.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default()
}

/// Takes one step in every trial that has not failed, all at once.
async fn each(trials: &mut [Trial], step: impl AsyncFn(&mut Trial)) {
    let sound = trials.iter_mut().filter(|trial| trial.failure.is_none());
    join_all(sound.map(async |trial| {
        trial.failure = AssertUnwindSafe(step(trial)).catch_unwind().await.err().map(message_of);
    }))
    .await;
}

/// Runs each case while watchd runs, and again on another table while it is stopped.
pub async fn check(mut plan: Plan, cases: impl IntoIterator<Item = Case>) {
    let wanted = std::env::var("WATCHD_CASE").unwrap_or_default();
    let mut trials = Vec::new();
    let major = major();
    let applies = |case: &Case| case.name.contains(&wanted) && case.major_min <= major;
    for case in cases.into_iter().filter(applies) {
        for stopped in [false, true].into_iter().filter(|stopped| !stopped || case.while_stopped) {
            let schema = format!("case_{}", trials.len());
            let trial = Trial { case: case.clone(), stopped, schema, subject: None, failure: None };
            plan.node_flags
                .extend(case.key.map(|index| format!("--key-index={}={index}", trial.table())));
            trials.push(trial);
        }
    }
    if trials.is_empty() {
        return;
    }
    let mut bench = Bench::start(&plan).await;
    let (mut stopped, mut running): (Vec<_>, Vec<_>) =
        trials.into_iter().partition(|trial| trial.stopped);
    let sql = bench.session("public").await;
    let mut bystander = Subject::new(sql, "bystander".into(), "TABLE bystander ORDER BY 1");
    bystander.open(&bench).await;

    each(&mut running, async |trial| trial.begin(&bench, &plan).await).await;
    each(&mut running, async |trial| trial.act().await).await;
    each(&mut running, async |trial| trial.end(&bench).await).await;
    if !stopped.is_empty() {
        each(&mut stopped, async |trial| trial.begin(&bench, &plan).await).await;
        bench.stop().await;
        each(&mut stopped, async |trial| trial.act().await).await;
        bench.resume();
        each(&mut stopped, async |trial| trial.end(&bench).await).await;
    }

    let describe = |trial: &Trial| {
        let (Trial { case, schema, .. }, failure) = (trial, trial.failure.as_ref()?);
        let mode = if trial.stopped { "stopped" } else { "running" };
        Some(format!("FAILED {} (while {mode}, in {schema}): {failure}", case.name))
    };
    let failures: Vec<String> = running.iter().chain(&stopped).filter_map(describe).collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    bystander.assert_no_resync(&bench).await;
}
