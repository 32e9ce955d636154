//! One seed on MySQL: a new server and cluster, and episodes while watchd runs, lags or is stopped.

mod alter;
mod catalog;
mod episode;
mod session;
mod types;
mod writes;

use std::path::Path;

use self::episode::Episode;
use self::session::Session;
use super::Played;
use super::changes::Scope;
use super::check::Violation;
use super::dice::Dice;
use super::watchd::{EPISODES, Hindrance, Watchd};
use crate::Proxy;
use crate::mysql::ScratchMysql;

const WATCHED: [&str; 3] = ["shop.a", "shop.b", PARTITIONED];
const PARTITIONED: &str = "shop.p";
/// Only watchd is ever crashed.
const FLAGS: [&str; 2] = ["--sync-binlog=0", "--innodb-flush-log-at-trx-commit=2"];

struct Round {
    seed: u64,
    scope: Scope,
    watchd: Watchd<ScratchMysql>,
    link: Proxy,
    session: Session,
}

pub async fn play(program: &Path, seed: u64) -> anyhow::Result<Played> {
    let mut round = Round::start(program, seed).await?;
    let outcome = round.play().await;
    let mut logs = round.watchd.member_logs();
    logs.push(("mysql".into(), round.watchd.cluster.mysql().log()));
    let watches = round.watchd.take_logs();
    let Session { lines, commits, .. } = round.session;
    Ok(Played { outcome, scope: round.scope, watches, lines, commits, logs })
}

impl Round {
    async fn start(program: &Path, seed: u64) -> anyhow::Result<Self> {
        let mut dice = Dice::new(seed, 0);
        let compression = format!("--binlog-transaction-compression={}", seed % 2);
        let server = ScratchMysql::start(&[&FLAGS[..], &[&compression]].concat()).await?;
        let mut session = Session::open(&server).await?;
        for table in WATCHED {
            session.ddl(&episode::create(&mut dice, table)).await?;
            for _ in 0..4 {
                writes::insert(&mut dice, &mut session, table).await?;
            }
        }
        let link = Proxy::to(&server.address()).await?;
        let url = format!("mysql://root@{}/shop", link.address);
        let watched = WATCHED.chunks(1).chain([&WATCHED[..]]);
        let watchd = Watchd::start(program, server, &url, watched, &mut dice).await?;
        session.note(&format!("{} nodes have started", watchd.cluster.nodes.len()));
        // Any three successive seeds have all.
        let scope = [Scope::Migrations, Scope::Alters, Scope::Everything][(seed % 3) as usize];
        Ok(Self { seed, scope, watchd, link, session })
    }

    /// Ends early if watchd does not come back. All else is judged afterwards.
    async fn play(&mut self) -> anyhow::Result<Option<Violation>> {
        let mut stall = self.watchd.catch_up(Vec::new(), true).await;
        for number in 1..=EPISODES {
            if stall.is_some() {
                break;
            }
            let mut dice = Dice::new(self.seed, number);
            let marks = self.watchd.marks();
            self.play_episode(&mut dice, number).await?;
            let replays = self.watchd.replay(&mut dice, marks, number == EPISODES)?;
            stall = self.watchd.catch_up(replays, true).await;
        }
        Ok(stall)
    }

    async fn play_episode(&mut self, dice: &mut Dice, number: u32) -> anyhow::Result<()> {
        let hindrance @ Hindrance { condition, nodes } = self.watchd.draw_hindrance(dice);
        self.session.note(&format!("episode {number}: {condition:?}, nodes: {nodes}"));
        // The stream and the queries share one link, since they begin alike.
        let is_hindered = self.watchd.impose(hindrance, [&self.link; 2], true).await?;
        let calls = self.watchd.keep_calling(condition);
        Episode::new(dice, &mut self.session, self.scope, is_hindered).play().await?;
        drop(calls);
        self.watchd.impose(hindrance, [&self.link; 2], false).await?;
        self.session.note("watchd is unhindered");
        Ok(())
    }
}
