//! Starts the cache processes, and follows their journals.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use anyhow::{bail, ensure};
use tokio::task::JoinSet;
use watchd_postgres::scratch::ScratchPostgres;

use super::cache::{Config, Kind, ROWS, TENANTS};
use super::notified;
use super::program::{self, Program};
use super::reader::{Journal, Reader, Surroundings};
use super::roster::{CACHES, members_of};
use super::store::Store;
use crate::history::Version;
use crate::history::caches::{GroupLog, JournalEntry};
use crate::run::network::Party;
use crate::run::session::Session;
use crate::run::testbed::Testbed;
use crate::run::workload::hot_keys;

/// Follows the file to which one group's processes append.
struct Tail {
    file: BufReader<File>,
    line: String,
    log: GroupLog,
}

impl Tail {
    fn catch_up(&mut self) -> anyhow::Result<()> {
        while self.file.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            match serde_json::from_str(&std::mem::take(&mut self.line))? {
                JournalEntry::Read(read) => self.log.reads.push(read),
                JournalEntry::SlowFill => self.log.slow_fills += 1,
                JournalEntry::Refused => self.log.refusals += 1,
                JournalEntry::Notified(read) => self.log.notified.push(read),
            }
        }
        Ok(())
    }
}

pub struct Groups {
    tails: Vec<Tail>,
    store: Arc<Store>,
    /// They read the user's programs.
    readers: JoinSet<anyhow::Result<()>>,
    failure: Option<String>,
    /// A server of its own, so that what happens to the source leaves the store alone.
    _store_server: ScratchPostgres,
}

impl Groups {
    /// With `contrast`, each look-aside process also runs a cache that notifications invalidate.
    pub async fn start(bed: &mut Testbed, root: &Path, contrast: bool) -> anyhow::Result<Self> {
        let store_server = ScratchPostgres::start(&[("fsync", "off")]).await?;
        let store = Arc::new(Store::new(&store_server.url()));
        store.create().await?;
        if contrast {
            let session = Session::new(&bed.source.url_of(&bed.source.address_for_reads()));
            notified::create_triggers(&*session.client().await?).await?;
        }
        let journal = |group: &str| root.join(group).with_extension("reads");
        let mut tails = Vec::new();
        for &group in bed.groups() {
            File::create(journal(group))?;
            let log = GroupLog {
                name: group.into(),
                keys: hot_keys().collect(),
                is_by_tenant: group == TENANTS,
                ..GroupLog::default()
            };
            tails.push(Tail {
                file: BufReader::new(File::open(journal(group))?),
                line: String::new(),
                log,
            });
        }
        let mut readers = JoinSet::new();
        let watchd = bed.observer.client.clone();
        let around = Surroundings { watchd, store: store.clone(), stopwatch: bed.stopwatch };
        for (number, (name, command)) in
            (1..).zip(program::NAMES.into_iter().zip(bed.programs.clone()))
        {
            bed.log(format_args!("{name}, or process {number}, is {command}"));
            let address = bed.start_program(name, &command, root).await?;
            for group in [ROWS, TENANTS] {
                let member = Program::new(number, &address, group, bed.stopwatch)?;
                let journal = Journal::open(&journal(group))?;
                let reader = Reader::new(member, group, journal, around.clone());
                readers.spawn(async move { reader.run(1).await });
            }
        }
        let reads_at = bed.network.expose(&bed.source.address_for_reads()).await?;
        let store_at = bed.network.expose(&store_server.address()).await?;
        for (name, kind) in CACHES {
            if !members_of(kind.group(), bed.programs.len()).contains(&name) {
                continue;
            }
            let notifications = bed.link_to_source(Party::Client(name)).await?;
            let config = Config {
                name: name.into(),
                kind: kind.on(bed.source.kind),
                endpoints: bed.endpoints(),
                postgres: bed.source.url_of(&reads_at),
                notifications: (contrast && kind != Kind::Rows).then_some(notifications),
                store: store_server.url().replace(&store_server.address(), &store_at),
                listen: bed.addresses.take()?,
                journal: journal(kind.group()),
                tenants_journal: (bed.source.has_tenants && kind == Kind::Rows)
                    .then(|| journal(TENANTS)),
                stopwatch: bed.stopwatch,
            };
            bed.start_cache(name, config, root).await?;
        }
        Ok(Self { tails, store, readers, failure: None, _store_server: store_server })
    }

    /// Fails from when a program has broken the contract.
    fn check_programs(&mut self) -> anyhow::Result<()> {
        if let Some(Err(error)) = self.readers.try_join_next().transpose()? {
            self.failure.get_or_insert(format!("{error:#}"));
        }
        self.failure.as_ref().map_or(Ok(()), |failure| bail!("{failure}"))
    }

    pub fn check_all_have(&mut self, goal: Version) -> anyhow::Result<()> {
        self.check_programs()?;
        for tail in &mut self.tails {
            tail.catch_up()?;
            let late = BTreeSet::from_iter(tail.log.keys_behind(goal));
            ensure!(
                late.is_empty(),
                "no owner in {} has served keys {late:?} at {:x}",
                tail.log.name,
                goal.lsn
            );
        }
        Ok(())
    }

    /// To be called once the caches have been stopped.
    pub async fn logs(mut self) -> anyhow::Result<Vec<GroupLog>> {
        self.check_programs()?;
        self.readers.shutdown().await;
        let mut logs = Vec::new();
        for mut tail in self.tails {
            tail.log.writes = self.store.writes(&tail.log.name).await?;
            tail.catch_up()?;
            logs.push(tail.log);
        }
        Ok(logs)
    }
}
