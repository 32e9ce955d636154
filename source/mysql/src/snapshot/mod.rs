//! Rows at an exact position, with no lock on any writer.
//!
//! InnoDB does not say which commits a snapshot sees. But it sees all those through a position that
//! was visible before it began, and none above the binlog's end after it began. So for each key that
//! has changed in the window between the two, the binlog's last row takes the snapshot's place. The
//! result is exact at the window's end.

mod copy;
pub mod selected;
mod window;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::Mutex;
use watchd_proto::pb;
use watchd_proto::{Batch, Key, KeyCodec, KeyRange, Lsn, TableName, planted};
use watchd_source::{Rows, Snapshot, TableDescription, async_trait, downcast};

use self::copy::{Copy, Job, Sessions};
use self::selected::RowReader;
use self::window::{Overlay, Window};
use crate::binlog::Binlog;
use crate::catalog::definition;
use crate::catalog::description::Description;
use crate::server::{Server, Sql, failure, quote, quote_table};
use crate::source::MysqlSource;

const ATTEMPTS_MAX: usize = 8;
const BEGIN: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
    START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";

pub struct JoinedSnapshot {
    position: Lsn,
    run: u64,
    row_bytes_max: usize,
    /// MySQL cannot share a snapshot between sessions, so tables take turns. `None` after a failure.
    sessions: Arc<Mutex<Option<Sessions>>>,
}

impl JoinedSnapshot {
    pub async fn open(source: &MysqlSource, expected: &pb::SourceIdentity) -> Result<Self> {
        let (server, mut control) = source.primary(Some(expected), None).await?;
        ensure!(
            server.timeline() == expected.timeline,
            "{} is not the server that is being read",
            server.address
        );
        for _ in 0..ATTEMPTS_MAX {
            if let Some((position, reading, window)) = take(&server, &mut control).await? {
                // Its session has lasted, so all of this is of one run.
                let run = server.run(&mut control).await?;
                let sessions =
                    Arc::new(Mutex::new(Some(Sessions { server, reading, control, window })));
                return Ok(Self { position, run, row_bytes_max: source.row_bytes_max, sessions });
            }
        }
        bail!("large transactions keep committing just as a snapshot is taken")
    }

    async fn read(
        &self,
        name: &TableName,
        table: &Description,
        ranges: &[KeyRange],
    ) -> Result<Copy> {
        ensure!(
            table.through <= self.position.0,
            "the table has been altered since the snapshot was taken"
        );
        let mut turn = self.sessions.clone().lock_owned().await;
        // They are put back only when nothing is under way on them.
        let mut sessions =
            turn.take().context("the snapshot was lost while another table was read")?;
        let Sessions { reading, control, window, .. } = &mut sessions;
        reading
            .run(&format!("SAVEPOINT unlocked; SELECT 1 FROM {} LIMIT 0", quote_table(name)))
            .await?;
        let end = control.log_end().await?.at;
        let defined = definition::read(control, &[name.clone()].into()).await?.remove(name);
        let estimate = crate::cuts::size(control, name).await?.0;
        let checked = window.check_no_ddl(name, &end).await.and_then(|()| {
            ensure!(
                matches!(defined, Some(Ok(now)) if table.fits(&now)),
                "the table has just been altered"
            );
            window.overlay(name, table, self.row_bytes_max)
        });
        let overlay = match checked {
            Ok(_) if planted!(LooseSnapshot) => Overlay::new(),
            Ok(overlay) => overlay,
            Err(error) => return sessions.release(turn).await.and(Err(error)),
        };
        let reader = RowReader::new(table)?;
        let query = format!(
            "SELECT {} FROM {} WHERE {}",
            reader.list,
            quote_table(name),
            bounds(table, ranges)
        );
        let job =
            Job { name: name.clone(), query, reader, overlay, row_bytes_max: self.row_bytes_max };
        Ok(job.start(sessions, turn, estimate))
    }
}

/// `None` if the window is too large.
async fn take(server: &Server, control: &mut Sql) -> Result<Option<(Lsn, Sql, Window)>> {
    let mut reading = server.session().await?;
    reading.run(selected::SESSION).await?;
    let start = control.visible_end().await?;
    reading.run(BEGIN).await?;
    let mut end = control.log_end().await?;
    let binlog = Binlog::open(server, &start).await?;
    let window = Window::read(binlog, &end.at, &mut end.executed).await?;
    Ok(window.map(|window| (Lsn(end.executed.len()), reading, window)))
}

/// A condition that holds for every row in `ranges`. Only numbers sort in MySQL as they do in keys.
fn bounds(table: &Description, ranges: &[KeyRange]) -> String {
    let first = table.key_columns().next().filter(|it| it.base_type().ends_with("int"));
    let Some(column) = first else { return "TRUE".into() };
    let codec = KeyCodec::of_kinds(&[column.described().kind()]);
    let compare = |operator: &str, key: Option<&Key>| {
        let number = codec.describe(&codec.truncate(&key?.0, 1).ok()?.0).ok()?.pop()?;
        Some(format!("{} {operator} {}", quote(&column.name), number.parse::<i128>().ok()?))
    };
    let within = |range: &KeyRange| {
        let ends = [compare(">=", Some(&range.start)), compare("<=", range.end.as_ref())];
        ends.map(|end| end.unwrap_or_else(|| "TRUE".into())).join(" AND ")
    };
    ranges
        .iter()
        .map(within)
        .reduce(|all, one| format!("{all} OR {one}"))
        .unwrap_or_else(|| "TRUE".into())
}

#[async_trait]
impl Snapshot for JoinedSnapshot {
    fn position(&self) -> Lsn {
        self.position
    }

    fn run(&self) -> u64 {
        self.run
    }

    fn identifies_columns(&self) -> bool {
        false
    }

    async fn copy(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        ranges: &[KeyRange],
    ) -> watchd_source::Result<Box<dyn Rows>> {
        Ok(Box::new(self.read(name, downcast(known), ranges).await.map_err(failure)?))
    }

    async fn scan(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        visit: &mut (dyn FnMut(Batch) + Send),
    ) -> watchd_source::Result<Arc<dyn TableDescription>> {
        let mut rows = self.copy(name, known, &[]).await?;
        while let Some(batch) = rows.next().await? {
            visit(batch);
        }
        Ok(Arc::new(downcast::<Description>(known).clone()))
    }
}
