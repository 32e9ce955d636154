//! One seed on PostgreSQL: a new database and cluster, and episodes while watchd runs, lags or is stopped.

use std::path::Path;

use anyhow::{Context, bail};
use watchd_postgres::scratch::ScratchPostgres;

use super::Played;
use super::catalog::Connection;
use super::changes::Scope;
use super::check::Violation;
use super::dice::Dice;
use super::episode::Episode;
use super::link::Link;
use super::schema::{self, WATCHED};
use super::sessions::Sessions;
use super::slot::SlotFault;
use super::watchd::{EPISODES, Hindrance, Watchd};
use crate::eventually;

const DATABASE: &str = "round";
const MERGED: [&[&str]; 2] = [&["a", "b", "p"], &["p", "q"]];
const MENDS_MAX: usize = 100;

struct Round<'a> {
    seed: u64,
    scope: Scope,
    owner: Connection,
    watchd: Watchd<&'a ScratchPostgres>,
    link: Link,
    sessions: Sessions,
}

pub async fn play(program: &Path, postgres: &ScratchPostgres, seed: u64) -> anyhow::Result<Played> {
    postgres.client().await?.batch_execute(&format!("CREATE DATABASE {DATABASE}")).await?;
    if seed % 2 == 1 {
        postgres.client().await?.batch_execute(&stream_everything()).await?;
    }
    let earlier_log = postgres.log().len();
    let mut round = Round::start(program, postgres, DATABASE, seed).await?;
    let outcome = round.play().await;
    let Round { scope, owner, mut watchd, link, sessions, .. } = round;
    let watches = watchd.take_logs();
    let (lines, commits) = sessions.finish().await?;
    let mut logs = watchd.member_logs();
    logs.push(("postgres".into(), postgres.log()[earlier_log..].to_owned()));
    drop((owner, watchd, link));
    drop_database(postgres, DATABASE).await?;
    Ok(Played { outcome, scope, watches, lines, commits, logs })
}

/// From version 16 on, PostgreSQL can send every change as if its transaction were a large one.
fn stream_everything() -> String {
    format!(
        "DO $$ BEGIN IF current_setting('server_version_num')::int >= 160000 THEN
           ALTER DATABASE {DATABASE} SET debug_logical_replication_streaming = immediate;
         END IF; END $$"
    )
}

impl<'a> Round<'a> {
    /// `database` must be empty.
    async fn start(
        program: &Path,
        postgres: &'a ScratchPostgres,
        database: &str,
        seed: u64,
    ) -> anyhow::Result<Self> {
        let mut dice = Dice::new(seed, 0);
        let address = format!("127.0.0.1:{}", postgres.port());
        let url =
            |address: &str| format!("postgres://postgres@{address}/{database}?sslmode=disable");
        let owner = Connection::open(&url(&address)).await?;
        let mut setup = schema::tables(&mut dice);
        owner.sql.batch_execute(&setup.join(";")).await?;
        let publication = schema::publication(&mut dice, &owner.catalog().await?);
        owner.sql.batch_execute(&publication).await?;
        setup.push(publication);

        let mut sessions = Sessions::open(&url(&address)).await?;
        let link = Link::to(&address).await?;
        let watched = WATCHED.chunks(1).chain(MERGED);
        let watchd =
            Watchd::start(program, postgres, &url(&link.address), watched, &mut dice).await?;
        let nodes = watchd.cluster.nodes.len();
        sessions.note(&format!("{nodes} nodes start on:\n{};", setup.join(";\n")));
        // Any three successive seeds have both.
        let scope = if seed.is_multiple_of(3) { Scope::Migrations } else { Scope::Everything };
        Ok(Self { seed, scope, owner, watchd, link, sessions })
    }

    /// Ends early if watchd does not come back. All else is judged afterwards.
    async fn play(&mut self) -> anyhow::Result<Option<Violation>> {
        let mut stall = self.watchd.catch_up(Vec::new(), true).await;
        for number in 1..=EPISODES {
            if stall.is_some() {
                break;
            }
            let mut dice = Dice::new(self.seed, number);
            let is_last = number == EPISODES;
            let is_mended = dice.chance(0.8) || is_last;
            let marks = self.watchd.marks();
            self.play_episode(&mut dice, number, is_mended).await?;
            let replays = self.watchd.replay(&mut dice, marks, is_last)?;
            stall = self.watchd.catch_up(replays, is_mended).await;
        }
        Ok(stall)
    }

    async fn play_episode(
        &mut self,
        dice: &mut Dice,
        number: u32,
        is_mended: bool,
    ) -> anyhow::Result<()> {
        let hindrance @ Hindrance { condition, nodes } = self.watchd.draw_hindrance(dice);
        self.sessions.note(&format!("episode {number}: {condition:?}, nodes: {nodes}"));
        self.impose(hindrance, true).await?;
        let calls = self.watchd.keep_calling(condition);
        self.disturb_slot(dice, 0.04).await?;
        Episode::new(dice, &mut self.sessions, self.scope).play().await?;
        self.disturb_slot(dice, 0.1).await?;
        drop(calls);
        // Mending before watchd is back is one more way to undo DDL unseen.
        if is_mended && dice.chance(0.5) {
            self.try_to_mend(dice, 10).await?;
        }
        self.impose(hindrance, false).await?;
        self.sessions.note("watchd is unhindered");
        if is_mended && !self.try_to_mend(dice, MENDS_MAX).await? {
            bail!("{MENDS_MAX} statements did not make every table watchable");
        }
        Ok(())
    }

    async fn disturb_slot(&mut self, dice: &mut Dice, chance: f64) -> anyhow::Result<()> {
        if self.scope == Scope::Everything && dice.chance(chance) {
            let fault = dice.one_of([SlotFault::Drop, SlotFault::Advance]);
            fault.inject(&self.owner.sql).await?;
            self.sessions.note(&format!("the slot: {fault:?}"));
        }
        Ok(())
    }

    async fn impose(&mut self, hindrance: Hindrance, is_on: bool) -> anyhow::Result<()> {
        let links = [&self.link.replication, &self.link.queries];
        self.sessions.is_watchd_hindered = self.watchd.impose(hindrance, links, is_on).await?;
        Ok(())
    }

    /// Whether every table can be watched after at most `most` statements.
    async fn try_to_mend(&mut self, dice: &mut Dice, most: usize) -> anyhow::Result<bool> {
        for _ in 0..most {
            let catalog = self.sessions.catalog(0).await?;
            let Some(statement) = schema::next_mend(dice, &catalog) else { return Ok(true) };
            self.sessions.execute(0, &statement, true).await?;
            self.sessions.commit(0).await?;
        }
        Ok(false)
    }
}

/// Removes a round's database, whose cluster must have been dropped.
async fn drop_database(postgres: &ScratchPostgres, database: &str) -> anyhow::Result<()> {
    let sql = postgres.client().await?;
    let drop = format!("DROP DATABASE {database} WITH (FORCE)");
    // It fails while a walsender that has lost its client still has its slot.
    let release = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots";
    let is_dropped = async || {
        sql.batch_execute(release).await.ok()?;
        sql.batch_execute(&drop).await.ok()
    };
    eventually("its slots are free", is_dropped).await.context(drop)
}
