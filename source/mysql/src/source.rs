//! The contract's calls on a source as a whole.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use watchd_proto::pb::{self, Reason};
use watchd_proto::{Key, Lsn, TableName};
use watchd_source::{
    Attached, Backlog, Claim, Connection, Continuity, DecodeFingerprint, Notice, Occasion,
    Promotion, RegisteredTable, Snapshot, Source, Spill, TableDescription, async_trait,
};

use crate::binlog::log::{Log, Point};
use crate::catalog::CatalogReader;
use crate::catalog::description::Description;
use crate::config::ConnectionConfig;
use crate::gtid::GtidSet;
use crate::patterns::TablePatterns;
use crate::resume::{Token, newest_point};
use crate::server::{Server, Sql, failure};
use crate::session::{Checker, Session};
use crate::snapshot::JoinedSnapshot;
use crate::stream::assembler::Assembler;
use crate::stream::framer::Framer;
use crate::stream::marks::Marks;
use crate::stream::tables::Tables;
use crate::stream::{Shared, State, Stream};
use crate::{cuts, requirements};

const ID_PREFIX: &str = "mysql:";

#[derive(Clone)]
pub struct MysqlSource {
    pub connection: ConnectionConfig,
    pub tables: TablePatterns,
    /// How much of the binlog the reader keeps for a node that lags.
    pub budget_bytes: u64,
    pub row_bytes_max: usize,
}

struct MysqlConnection {
    source: MysqlSource,
    server: Server,
    sql: Sql,
    registered: BTreeMap<TableName, RegisteredTable>,
    /// `None` until a lost history has been given up.
    start: Option<Point>,
    joined: GtidSet,
}

impl MysqlSource {
    /// Of several that take writes, it is the known one, or else one that has not been left before.
    pub(crate) async fn primary(
        &self,
        known: Option<&pb::SourceIdentity>,
        claim: Option<&Claim>,
    ) -> Result<(Server, Sql)> {
        let old = claim.map_or(&[][..], |claim| &claim.old_primaries);
        let rank = |(server, _): &(Server, Sql)| {
            let is_it = |it: &pb::SourceIdentity| it.timeline == server.timeline();
            (!known.is_some_and(is_it), old.iter().any(is_it))
        };
        Server::primaries(&self.connection, || claim.iter().for_each(|it| it.reader.note_answer()))
            .await?
            .into_iter()
            .min_by_key(rank)
            .context("there is no server")
    }

    async fn open(&self, claim: Claim) -> Result<(Continuity, MysqlConnection)> {
        let (server, mut sql) = self.primary(claim.known.as_ref(), Some(&claim)).await?;
        requirements::check_all(&server, &mut sql).await?;
        // A source is named after its first server, and keeps that name through failovers.
        let own_id = format!("{ID_PREFIX}{}", server.variables.get("server_uuid"));
        let known_id =
            claim.known.as_ref().map(|it| &it.system_id).filter(|it| it.starts_with(ID_PREFIX));
        let identity = pb::SourceIdentity {
            system_id: known_id.unwrap_or(&own_id).clone(),
            timeline: server.timeline(),
            ..Default::default()
        };
        let mut found = Continuity {
            identity: identity.clone(),
            database: self.connection.database()?,
            ..Default::default()
        };
        let mut start = None;
        let mut joined = GtidSet::default();
        match (&claim.known, Token::decode(&claim.resume_token)) {
            (None, _) => {}
            (Some(known), _) if known.system_id != identity.system_id => {
                found.loss =
                    Some(Reason::SourceReplaced.because("the source is another kind of database"));
            }
            (Some(_), None) => {
                found.loss =
                    Some(Reason::SlotLost.because("the cluster has no place in the binlog"))
            }
            (Some(known), Some(token)) => {
                let mut shared = None;
                match token.locate(&server, &mut sql).await? {
                    Ok(located) => {
                        start = Some(located.point);
                        shared = Some(located.common_start);
                    }
                    Err(cause) => found.loss = Some(cause),
                }
                let is_related =
                    found.loss.as_ref().is_none_or(|it| it.reason() != Reason::SourceReplaced);
                let executed = sql.gtids("gtid_executed").await?;
                let shared = shared.unwrap_or_else(|| token.shared_with(&executed));
                let switch_point = Lsn(shared.len());
                joined = if token.server == server.uuid() { token.joined.clone() } else { shared };
                if !is_related {
                    found.identity.system_id = own_id;
                } else if *known != identity {
                    let has_rejoined = start.is_some() || token.has_followed(&executed);
                    found.is_old_primary = !has_rejoined && claim.old_primaries.contains(&identity);
                    found.promotion = Some(Promotion {
                        switch_point,
                        has_slot: start.is_some(),
                        followed_run: 0,
                    });
                    found.loss.get_or_insert_with(|| {
                        Reason::HistoryForked.because(
                            "a replica was promoted, and may lack commits that were streamed",
                        )
                    });
                }
            }
        }
        Ok((
            found,
            MysqlConnection {
                source: self.clone(),
                server,
                sql,
                registered: claim.tables,
                start,
                joined,
            },
        ))
    }
}

impl MysqlConnection {
    async fn stream(self, spill: Arc<Spill>) -> Result<Attached> {
        let Self { source, server, mut sql, registered, start, joined } = self;
        let start = start.context("the history has ended")?;
        let run = server.run(&mut sql).await?;
        sql.visible_end().await?;
        let end = Lsn(sql.gtids("gtid_executed").await?.len());
        let catalog = CatalogReader::new(&server, &source.tables, &registered, start.clone());
        let state = State {
            point: start.clone(),
            marks: Marks::new(start.clone()),
            covered: Lsn(0),
            interest: catalog.interest.clone(),
            has_met_ddl: false,
            is_check_due: true,
            barrier: None,
        };
        let shared = Arc::new(Shared { state: state.into(), changed: Default::default() });
        let floor = start.position();
        let log = Log::open(&server, start).await?;
        let assembler = Assembler::new(Framer::new(Tables::default(), source.row_bytes_max), spill);
        let stream = Box::new(Stream::new(log, assembler, shared.clone(), source.budget_bytes));
        let monitor = server.session().await?.into();
        // The first session is still open, so the others are of the same run.
        sql.run("DO 0").await?;
        let checker = Checker { sql, catalog, checked_at: Instant::now() }.into();
        let session = Arc::new(Session { server, joined, shared, checker, monitor });
        Ok(Attached { floor, end, run, stream, session })
    }
}

#[async_trait]
impl Connection for MysqlConnection {
    async fn reset_slot(&mut self) -> watchd_source::Result<()> {
        let start = newest_point(&self.server, &mut self.sql).await.map_err(failure)?;
        self.joined = self.start.insert(start).executed.clone();
        self.registered.values_mut().for_each(|table| table.is_inherited = true);
        Ok(())
    }

    async fn attach(self: Box<Self>, spill: Arc<Spill>) -> watchd_source::Result<Attached> {
        self.stream(spill).await.map_err(failure)
    }
}

/// The server keeps nothing for a reader, so there is nothing to give up, and no backlog to bound.
#[async_trait]
impl Source for MysqlSource {
    async fn connect(
        &self,
        claim: Claim,
    ) -> watchd_source::Result<(Continuity, Box<dyn Connection>)> {
        let (continuity, connection) = self.open(claim).await.map_err(failure)?;
        Ok((continuity, Box::new(connection)))
    }

    async fn detach(&self, _: Claim) -> watchd_source::Result<()> {
        Ok(())
    }

    async fn backlog(&self, _: Claim) -> watchd_source::Result<Option<Backlog>> {
        Ok(None)
    }

    async fn discard_backlog(&self, _: Claim) -> watchd_source::Result<()> {
        Ok(())
    }

    async fn snapshot(
        &self,
        expected: &pb::SourceIdentity,
        _: Notice<'_>,
    ) -> watchd_source::Result<Box<dyn Snapshot>> {
        Ok(Box::new(JoinedSnapshot::open(self, expected).await.map_err(failure)?))
    }

    async fn cuts(
        &self,
        tables: &[(TableName, Arc<dyn TableDescription>)],
        spreads_small: bool,
    ) -> watchd_source::Result<Vec<Vec<Key>>> {
        let (_, sql) = self.primary(None, None).await.map_err(failure)?;
        Ok(cuts::sample_each(sql, tables, spreads_small).await)
    }

    async fn warnings(&self) -> Vec<String> {
        self.diagnose(Occasion::Start, &[]).await.findings.iter().map(ToString::to_string).collect()
    }

    fn fingerprint_decoder(&self) -> DecodeFingerprint {
        Description::decode_shared
    }

    fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    /// In transactions.
    fn lag(&self, position: Lsn, end: Lsn) -> u64 {
        end.0.saturating_sub(position.0)
    }
}
