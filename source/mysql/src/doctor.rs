//! Everything that is wrong with a source, found in one pass that changes nothing.
//!
//! What stops the reader comes from `requirements`, and what refuses a table from `catalog`, so the
//! doctor cannot disagree with a running cluster.

use std::collections::BTreeSet;

use anyhow::Result;
use watchd_proto::pb;
use watchd_source::{Diagnosis, Finding, Occasion, Severity};

use crate::binlog::Binlog;
use crate::catalog::cascades::ForeignKeys;
use crate::catalog::definition;
use crate::requirements;
use crate::resume::{self, Token};
use crate::server::{Misconfigured, Server, Sql, error_code, quote};
use crate::source::MysqlSource;

const ACCESS_DENIED: [u16; 2] = [1045, 1227];
const DAY_SECONDS: u64 = 86_400;
const KEEP_LONGER: &str = "SET PERSIST binlog_expire_logs_seconds";

impl MysqlSource {
    /// With a cluster's resume token, it also checks that cluster's place in the binlog.
    pub async fn diagnose(&self, occasion: Occasion, resume_token: &[u8]) -> Diagnosis {
        let mut diagnosis = Diagnosis::default();
        if let Err(error) = self.examine(Token::decode(resume_token), &mut diagnosis).await {
            diagnosis.findings.push(Severity::Blocks.of(format!("{error:#}")));
        }
        diagnosis
            .findings
            .retain(|it| occasion == Occasion::Checkup || it.severity != Severity::Hint);
        diagnosis.findings.sort_by_key(|finding| finding.severity);
        diagnosis
    }

    /// Fails if the reader could not start. Says why the server is away, if it is.
    pub async fn check(&self) -> Result<Option<String>> {
        match self.primary(None, None).await {
            Ok((server, mut sql)) => {
                requirements::check_all(&server, &mut sql).await.map(|()| None)
            }
            Err(error) if error.is::<Misconfigured>() => Err(error),
            Err(away) => Ok(Some(format!("{away:#}"))),
        }
    }

    async fn examine(&self, token: Option<Token>, diagnosis: &mut Diagnosis) -> Result<()> {
        let (server, mut sql) = self.primary(None, None).await?;
        diagnosis.server_version = Some(server.variables.get("version").to_owned());
        let account: String = sql.one("SELECT current_user()").await?;
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        let account = format!("{}@{}", quote(user), quote(host));
        diagnosis.findings.extend(requirements::unmet(&server.variables));
        if server.variables.get("log_bin") == "ON" {
            let replicate =
                format!("GRANT REPLICATION CLIENT, REPLICATION SLAVE ON *.* TO {account}");
            match examine_binlog(&server, &mut sql, token).await {
                Err(error)
                    if error_code(&error).is_some_and(|code| ACCESS_DENIED.contains(&code)) =>
                {
                    let finding = Severity::Blocks.of("the user may not read the binlog. Run:");
                    diagnosis.findings.push(finding.sql([replicate.clone()]));
                }
                found => diagnosis.findings.extend(found?),
            }
            let grants = [replicate].into_iter().chain(self.select_grants(&account));
            diagnosis
                .findings
                .push(Severity::Hint.of("these grants are enough, and SELECT may be limited to the columns that you serve:").sql(grants));
        }
        if server.variables.get("sync_binlog") != "1" {
            let text = "sync_binlog is not 1, so a crash can leave commits out of the binlog, and nothing shows that. Run:";
            diagnosis
                .findings
                .push(Severity::Warning.of(text).sql(["SET PERSIST sync_binlog = 1".into()]));
        }
        self.examine_tables(&server, &mut sql, &account, diagnosis).await
    }

    fn select_grants(&self, account: &str) -> BTreeSet<String> {
        let part = |name: &str| if name.contains('*') { "*".into() } else { quote(name) };
        let grant = |database: &str, table: &str| {
            let table = if database.contains('*') { "*" } else { table };
            format!("GRANT SELECT ON {}.{} TO {account}", part(database), part(table))
        };
        self.tables.0.iter().map(|it| grant(&it.database, &it.table)).collect()
    }

    async fn examine_tables(
        &self,
        server: &Server,
        sql: &mut Sql,
        account: &str,
        diagnosis: &mut Diagnosis,
    ) -> Result<()> {
        let patterns = self.tables.on(server);
        let tables = definition::read_all(sql, &patterns).await?;
        for pattern in patterns.0.iter().filter(|it| !tables.keys().any(|name| it.matches(name))) {
            diagnosis.findings.push(Severity::Warning.of(format!(
                "{}.{} matches no table that the user can see. Check its spelling, its case, and the grants",
                pattern.database, pattern.table
            )));
        }
        let foreign_keys = ForeignKeys::read(server, sql).await?;
        for (name, table) in tables {
            match table.and_then(|_| foreign_keys.cascades_into(&name)) {
                Err(mut refusal) => {
                    refusal.text = format!("{name} cannot be watched: {}", refusal.text);
                    for statement in &mut refusal.sql {
                        if let Some(grant) = statement.strip_suffix(" TO USER") {
                            *statement = format!("{grant} TO {account}");
                        }
                    }
                    diagnosis.findings.push(refusal);
                }
                Ok(cascades) => {
                    diagnosis.tables_ready += 1;
                    let parents = cascades.iter().filter(|it| it.column.is_none());
                    let parents =
                        Vec::from_iter(parents.map(|it| it.parent.to_string())).join(" or ");
                    diagnosis.findings.extend((!parents.is_empty()).then(|| {
                        Severity::Warning.of(format!(
                            "{name} is read again in full after each delete from {parents}, since this server does \
                             not log cascades. If those are frequent, use MySQL 9.6 or later with \
                             innodb_native_foreign_keys off, or make the foreign key ON DELETE RESTRICT"
                        ))
                    }));
                }
            }
        }
        Ok(())
    }
}

async fn examine_binlog(
    server: &Server,
    sql: &mut Sql,
    token: Option<Token>,
) -> Result<Vec<Finding>> {
    let mut findings = requirements::unmet_by_binlog(sql).await?;
    Binlog::open(server, &sql.log_end().await?.at).await?;
    let mut needed = None;
    if let Some(token) = token.filter(|_| findings.is_empty()) {
        match token.locate(server, sql).await? {
            Err(cause) => findings.push(Severity::Warning.of(format!(
                "the cluster at --endpoint could not go on from its place on this server, and would repair every table: {}",
                cause.detail
            ))),
            Ok(_) => {
                needed =
                    Binlog::find_unknown(server, &token.executed).await?.1.map(|it| it.time_micros)
            }
        }
    }
    findings.extend(resume::expiry(&server.variables, needed).and_then(judge_expiry));
    Ok(findings)
}

fn judge_expiry(pb::LogExpiry { kept_seconds, needed_seconds }: pb::LogExpiry) -> Option<Finding> {
    let text = if needed_seconds * 2 >= kept_seconds {
        format!(
            "the cluster needs binlogs that are {needed_seconds} s old, and they expire at {kept_seconds} s"
        )
    } else if kept_seconds < DAY_SECONDS {
        format!("binlogs expire after {kept_seconds} s, even if watchd has not read them")
    } else {
        return None;
    };
    let finding = Severity::Warning
        .of(text + ". Losing one is a repair of every table, and a gap for a relay. Run:");
    Some(finding.sql([format!("{KEEP_LONGER} = {}", (4 * needed_seconds).max(7 * DAY_SECONDS))]))
}
