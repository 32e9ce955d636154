//! Holds what a watch was told against the oracle.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use watchd_proto::Lsn;

use super::oracle::{Commit, Published, TableState};
use super::row::Row;
use super::watches::{Entry, WatchLog};

/// How much of what led up to a violation is shown.
const ENTRIES_SHOWN: usize = 12;

/// What was checked. A progress counts once for each table of its watch.
#[derive(Default)]
pub struct Counts {
    pub commits: usize,
    pub ddl_commits: usize,
    pub progresses: usize,
    /// Those where the last commit had DDL.
    pub after_ddl: usize,
    pub replayed: usize,
    /// Those at a version where the oracle could not read the table.
    pub unchecked: usize,
    pub inserts: usize,
    /// Not counting a watch's first.
    pub resyncs: usize,
    pub refusals: usize,
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { commits, ddl_commits, progresses, after_ddl, replayed, .. } = self;
        let Self { unchecked, inserts, resyncs, refusals, .. } = self;
        write!(
            f,
            "{commits} commits ({ddl_commits} with DDL), {progresses} progresses checked \
             ({after_ddl} right after DDL, {replayed} replayed) and {unchecked} not, \
             {inserts} inserts delivered, {resyncs} resyncs, {refusals} refusals"
        )
    }
}

pub struct Violation {
    pub guarantee: &'static str,
    pub evidence: String,
}

/// A consumer's copy of one table.
#[derive(Default)]
struct TableCopy {
    rows: BTreeMap<Vec<String>, Row>,
    /// How many commits the last progress covered, unless a resync has followed it.
    commits_covered: Option<usize>,
    /// The ids of the inserts since the last progress.
    inserted: BTreeSet<String>,
}

pub fn check(log: &WatchLog, commits: &[Commit], counts: &mut Counts) -> Result<(), Violation> {
    let mut copies = Vec::from_iter(log.tables.iter().map(|_| TableCopy::default()));
    let mut uncounted = Counts::default();
    for (index, entry) in log.entries.iter().enumerate() {
        let counts = if index < log.inherited { &mut uncounted } else { &mut *counts };
        match entry {
            Entry::Resync { table, .. } => {
                let old = std::mem::take(&mut copies[*table]);
                counts.resyncs += usize::from(old.commits_covered.is_some());
            }
            Entry::Put { table, key, row, is_insert } => {
                copies[*table].rows.insert(key.clone(), row.clone());
                copies[*table].inserted.extend(row.get("id").filter(|_| *is_insert).cloned());
            }
            Entry::Delete { table, key } => _ = copies[*table].rows.remove(key),
            Entry::Truncate { table } => copies[*table].rows.clear(),
            Entry::Refusal(_) => counts.refusals += 1,
            Entry::Error(_) => {}
            Entry::Progress(cursor) => {
                let lsn = cursor.version().lsn;
                let covered = &commits[..commits.partition_point(|commit| commit.lsn <= lsn.0)];
                for (name, copy) in log.tables.iter().zip(&mut copies) {
                    counts.replayed += usize::from(log.inherited > 0);
                    let checked = check_progress(name, copy, covered, counts);
                    checked.map_err(|violation| in_context(violation, log, index, lsn))?;
                    copy.commits_covered = Some(covered.len());
                    copy.inserted.clear();
                }
            }
        }
    }
    Ok(())
}

fn in_context(violation: Violation, log: &WatchLog, index: usize, lsn: Lsn) -> Violation {
    let recent = &log.entries[index.saturating_sub(ENTRIES_SHOWN)..=index];
    let recent =
        String::from_iter(recent.iter().map(|entry| format!("\n  {}", log.describe(entry))));
    let evidence = format!(
        "{} had progress at {lsn}, where {}\nThe watch's last signals:{recent}",
        log.name(),
        violation.evidence
    );
    Violation { evidence, ..violation }
}

/// `covered` is every commit through the progress, after the round's first state.
fn check_progress(
    name: &str,
    copy: &TableCopy,
    covered: &[Commit],
    counts: &mut Counts,
) -> Result<(), Violation> {
    let commit = &covered[covered.len() - 1];
    let source = match &commit.tables[name] {
        TableState::Published(source) => source,
        TableState::Unknown => {
            counts.unchecked += 1;
            return Ok(());
        }
        TableState::Unpublished => {
            let evidence = format!("no table was published as {name}");
            return Err(Violation { guarantee: "Consistent", evidence });
        }
    };
    check_rows(name, copy, source)?;
    counts.progresses += 1;
    counts.after_ddl += usize::from(commit.effects.has_ddl);
    counts.inserts += check_inserts(name, copy, source, covered)?;
    Ok(())
}

fn check_rows(name: &str, copy: &TableCopy, source: &Published) -> Result<(), Violation> {
    let mut copied = Vec::from_iter(copy.rows.values());
    copied.sort();
    if copied.iter().copied().eq(&source.rows) {
        return Ok(());
    }
    let mut evidence =
        format!("{name} differs: {} rows, and {} in the source", copied.len(), source.rows.len());
    for row in copied.iter().filter(|row| !source.rows.contains(row)) {
        evidence += &format!("\n  only in the copy:   {row:?}");
    }
    for row in source.rows.iter().filter(|row| !copied.contains(row)) {
        evidence += &format!("\n  only in the source: {row:?}");
    }
    Err(Violation { guarantee: "Consistent", evidence })
}

/// Between two progresses with no resync, an unfiltered table's every insert is due. Counts them.
fn check_inserts(
    name: &str,
    copy: &TableCopy,
    source: &Published,
    covered: &[Commit],
) -> Result<usize, Violation> {
    let since = copy.commits_covered.and_then(|count| covered.get(count - 1..)?.split_first());
    let Some((before, since)) = since else { return Ok(0) };
    let TableState::Published(before) = &before.tables[name] else { return Ok(0) };
    if before.is_filtered || source.is_filtered || before.oid != source.oid {
        return Ok(0);
    }
    let mut count = 0;
    for commit in since {
        let inserts = commit.effects.inserts.iter();
        for insert in inserts.filter(|insert| insert.tables.contains(&source.oid)) {
            if !copy.inserted.contains(&insert.id) {
                let evidence = format!(
                    "{name} had neither a resync nor the insert of id {} that was committed at {}",
                    insert.id,
                    Lsn(commit.lsn)
                );
                return Err(Violation { guarantee: "Complete", evidence });
            }
            count += 1;
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use watchd_proto::{Cursor, History, Version};

    use super::super::oracle::{Effects, Insert};
    use super::*;

    const OID: u32 = 7;

    fn row(id: &str) -> Row {
        [("id".into(), id.into())].into()
    }

    fn commit(lsn: u64, ids: &[&str], inserted: &[&str]) -> Commit {
        let rows = ids.iter().copied().map(row).collect();
        let state = TableState::Published(Published { oid: OID, is_filtered: false, rows }.into());
        let inserts = inserted.iter().map(|id| Insert { id: id.to_string(), tables: vec![OID] });
        let effects = Effects { inserts: inserts.collect(), ..Effects::default() };
        Commit { lsn, effects, tables: [("a", state)].into() }
    }

    fn progress(lsn: u64) -> Entry {
        Entry::Progress(Cursor::new(1, Version { history: History(1), lsn: Lsn(lsn) }, [].into()))
    }

    fn insert(id: &str) -> Entry {
        Entry::Put { table: 0, key: vec![id.into()], row: row(id), is_insert: true }
    }

    /// Row 1 is inserted at 10 and deleted at 20, and the table leaves the publication at 30.
    fn violated(entries: &[Entry]) -> Option<&'static str> {
        let gone =
            Commit { tables: [("a", TableState::Unpublished)].into(), ..commit(30, &[], &[]) };
        let commits = [commit(0, &[], &[]), commit(10, &["1"], &["1"]), commit(20, &[], &[]), gone];
        let log = WatchLog { tables: vec!["a"], entries: entries.to_vec(), inherited: 0 };
        check(&log, &commits, &mut Counts::default()).err().map(|violation| violation.guarantee)
    }

    #[test]
    fn a_version_includes_the_commit_that_ends_at_it_and_no_later_one() {
        assert_eq!(violated(&[progress(9), insert("1"), progress(10), progress(19)]), None);
        assert_eq!(violated(&[progress(10)]), Some("Consistent"));
        assert_eq!(violated(&[insert("1"), progress(9)]), Some("Consistent"));
    }

    #[test]
    fn a_table_that_is_not_published_has_no_progress() {
        assert_eq!(violated(&[progress(29)]), None);
        assert_eq!(violated(&[progress(30)]), Some("Consistent"));
    }

    #[test]
    fn a_missing_insert_needs_a_resync_though_the_rows_are_equal() {
        let resync = Entry::Resync { table: 0, cause: String::new() };
        let truncate = Entry::Truncate { table: 0 };
        assert_eq!(violated(&[progress(9), progress(20)]), Some("Complete"));
        assert_eq!(violated(&[progress(9), resync, progress(20)]), None);
        assert_eq!(violated(&[progress(9), insert("1"), truncate, progress(20)]), None);
    }
}
