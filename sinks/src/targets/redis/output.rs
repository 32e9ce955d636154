//! A sync's keys in Redis: claiming them, and changing them together with the cursor.
//!
//! Each write is one `MULTI`, under a `WATCH` of the sync's state, which must have the token of the
//! write before. Redis has no rollback, but it refuses a whole `MULTI` for a lack of memory or of
//! permission, and no command in ours can fail on what a key holds.
//!
//! What is too large for one `MULTI` goes in several. Until the last, the state has no version, and
//! its cursor leaves out the tables that are changing.

use std::collections::BTreeSet;
use std::sync::Arc;

use redis::{Cmd, Pipeline};
use watchd_proto::crash_point;
use watchd_sdk::sink::{Claim, Ledger, SinkError};
use watchd_sdk::{Cursor, Record};

use super::pending::{Holder, Pending, Slot};
use super::server::{Connection, Server};
use super::state::{
    REGISTRY_SENTINEL, State, TOKEN_FIELD, TableState, random_word, registry_key, state_key,
};
use super::template::{Layout, ValueFormat};
use crate::keyed::{Settings, key_of, rejected, whole_ledger};
use crate::stop;

/// Redis answers nobody else during a `MULTI`.
const KEYS_MAX: usize = 32_768;
const BYTES_MAX: usize = 16 << 20;
/// How many keys may wait, within one source transaction, until only one row wants each.
const CONTESTED_MAX: usize = KEYS_MAX / 2;

/// Tables are known by their index in the watch. Those that the sync is no longer given come after.
pub struct Output {
    settings: Arc<Settings>,
    pub connection: Connection,
    state: State,
    tables: Vec<String>,
    pub registries: Vec<String>,
    pub pending: Pending,
    /// The tables that have changed since the last cursor.
    pub changed: BTreeSet<usize>,
    /// Those whose registries may have keys with an earlier mark.
    unswept: BTreeSet<usize>,
}

pub fn check_layouts(
    settings: &Settings,
    state: &State,
    layouts: &[Layout],
) -> Result<(), SinkError> {
    let stored = settings.tables.iter().map(|table| state.tables.get(&table.name().to_string()));
    let is_same =
        stored.zip(layouts).all(|(stored, layout)| stored.is_none_or(|it| it.layout == *layout));
    match is_same || settings.is_rebuilding() {
        true => Ok(()),
        false => Err(settings.other_flags("--key-template or --value")),
    }
}

pub fn may_evict(policy: &str) -> SinkError {
    stop(format!(
        "Redis has maxmemory-policy {policy}, so it may evict a row's key, and a reader would take the \
         row for deleted. Set maxmemory-policy noeviction, or a volatile- policy, which spares these keys"
    ))
}

fn overtaken() -> SinkError {
    SinkError::Retry(
        "the sync's state in Redis is not as this instance left it: another has taken over, or Redis \
         has been flushed or has lost writes"
            .into(),
    )
}

/// The arguments of the commands that change one table's keys.
#[derive(Default)]
struct RegistryChanges {
    added: Option<Cmd>,
    removed: Option<Cmd>,
}

/// The command, which is started with `name` and `key` if it is not there yet.
fn started<'a>(command: &'a mut Option<Cmd>, name: &str, key: Option<&str>) -> &'a mut Cmd {
    command.get_or_insert_with(|| {
        let mut command = redis::cmd(name);
        command.arg(key);
        command
    })
}

impl Output {
    /// The `forgotten` tables start from a snapshot.
    pub async fn claim(
        server: &Server,
        settings: Arc<Settings>,
        layouts: &[Layout],
        claim: &Claim,
        mut forgotten: BTreeSet<usize>,
    ) -> Result<(Self, Ledger), SinkError> {
        let mut connection = server.connect().await?;
        connection.call::<()>(redis::cmd("WATCH").arg(state_key(&settings.name))).await?;
        let mut state = State::read(&mut connection, &settings.name).await?;
        whole_ledger(state.epoch, None)?.claim(claim)?;
        check_layouts(&settings, &state, layouts)?;
        let policy = connection.evicting_policy().await?;
        if let (Some(policy), None) = (&policy, &state.token) {
            return Err(may_evict(policy));
        }
        let mut tables = Vec::from_iter(settings.names().iter().map(ToString::to_string));
        for (index, (table, layout)) in tables.iter().zip(layouts).enumerate() {
            if settings.is_rebuilding() || policy.is_some() || !state.tables.contains_key(table) {
                forgotten.insert(index);
                let new = TableState {
                    layout: layout.clone(),
                    shape: String::new(),
                    mark: random_word(),
                };
                state.tables.insert(table.clone(), new);
            }
        }
        let dropped =
            Vec::from_iter(state.tables.keys().filter(|it| !tables.contains(it)).cloned());
        tables.extend(dropped);
        state.epoch = claim.epoch();
        state.cursor = settings.narrow(state.cursor.as_ref(), &forgotten);
        let ledger = whole_ledger(state.epoch, state.cursor.clone())?;
        let mut output = Self {
            registries: tables.iter().map(|table| registry_key(&settings.name, table)).collect(),
            unswept: (settings.tables.len()..tables.len()).collect(),
            settings,
            connection,
            state,
            tables,
            pending: Pending::default(),
            changed: BTreeSet::new(),
        };
        output.execute(redis::pipe()).await?;
        // Only now, so that readers no longer find a version.
        policy.map_or(Ok((output, ledger)), |policy| Err(may_evict(&policy)))
    }

    pub fn table(&mut self, index: usize) -> &mut TableState {
        self.state.tables.get_mut(&self.tables[index]).expect("a claim gives each table a state")
    }

    /// Whether the cursor covers every table.
    pub fn is_whole(&self) -> bool {
        self.settings.is_whole(self.state.cursor.as_ref())
    }

    /// All of the table's keys go at the next commit, unless a row takes them again.
    pub async fn clear(&mut self, index: usize) -> Result<(), SinkError> {
        self.pending.clear(index);
        self.table(index).mark = random_word()[..8].to_owned();
        self.changed.insert(index);
        let registry = &self.registries[index];
        let mut commands = redis::pipe();
        commands
            .cmd("HSET")
            .arg(registry)
            .arg(REGISTRY_SENTINEL)
            .arg("")
            .ignore()
            .cmd("HLEN")
            .arg(registry);
        let (fields,): (usize,) = self.connection.run(&commands).await?;
        self.unswept.extend((fields > 1).then_some(index));
        Ok(())
    }

    /// Writes what is pending, if that is all that one `MULTI` should hold.
    pub async fn flush_if_full(&mut self) -> Result<(), SinkError> {
        if self.pending.slots.len() < KEYS_MAX && self.pending.bytes < BYTES_MAX {
            return Ok(());
        }
        self.state.cursor = self.settings.narrow(self.state.cursor.as_ref(), &self.changed);
        let commands = self.take_pending(CONTESTED_MAX).await?;
        self.execute(commands).await
    }

    pub async fn commit(&mut self, cursor: &Cursor) -> Result<(), SinkError> {
        for index in std::mem::take(&mut self.unswept) {
            self.sweep(index).await?;
        }
        let mut commands = self.take_pending(0).await?;
        let kept = self.settings.tables.len();
        for (table, registry) in self.tables.drain(kept..).zip(self.registries.drain(kept..)) {
            self.state.tables.remove(&table);
            commands.cmd("DEL").arg(registry).ignore();
        }
        self.state.cursor = Some(cursor.clone());
        self.changed.clear();
        crash_point!(Before, Commit);
        self.execute(commands).await?;
        crash_point!(After, Commit);
        Ok(())
    }

    /// Fails as the next write would.
    pub async fn check_token(&mut self) -> Result<(), SinkError> {
        let key = state_key(&self.settings.name);
        let token: Option<String> =
            self.connection.call(redis::cmd("HGET").arg(key).arg(TOKEN_FIELD)).await?;
        if token == self.state.token { Ok(()) } else { Err(overtaken()) }
    }

    /// Releases the keys that no row has taken since the table was cleared.
    async fn sweep(&mut self, index: usize) -> Result<(), SinkError> {
        let current = (index < self.settings.tables.len()).then(|| self.table(index).mark.clone());
        let mut position = 0;
        loop {
            let (next, entries) =
                self.connection.scan_registry(&self.registries[index], position).await?;
            for (key, mark) in entries {
                if Some(mark) != current && key != REGISTRY_SENTINEL.as_bytes() {
                    self.pending.release_left_over(key, index);
                }
            }
            self.flush_if_full().await?;
            if next == 0 {
                return Ok(());
            }
            position = next;
        }
    }

    /// Finds out who has the keys that rows want and that nobody has released. Gives those that
    /// another row still has.
    async fn find_taken(&mut self) -> Result<BTreeSet<Vec<u8>>, SinkError> {
        let is_wanted = |slot: &Slot| slot.released_by.is_none() && !slot.holders.is_empty();
        let wanted = self.pending.slots.iter().filter(|(_, slot)| is_wanted(slot));
        let wanted = Vec::from_iter(wanted.map(|(key, _)| key));
        let mut commands = redis::pipe();
        let key = state_key(&self.settings.name);
        commands.cmd("WATCH").arg(&key).ignore().cmd("HGET").arg(&key).arg(TOKEN_FIELD);
        commands.cmd("EXISTS").arg(&key).arg(&wanted);
        let (token, existing): (Option<String>, usize) = self.connection.run(&commands).await?;
        if token != self.state.token {
            return Err(overtaken());
        }
        let mut taken = BTreeSet::new();
        let mut unknown =
            if existing > 1 { wanted.into_iter().cloned().collect() } else { Vec::new() };
        // A key is most often in its own table's registry.
        let (changed, others): (Vec<_>, Vec<_>) =
            (0..self.tables.len()).partition(|it| self.changed.contains(it));
        for index in changed.into_iter().chain(others) {
            if unknown.is_empty() {
                break;
            }
            let marks: Vec<Option<String>> = self
                .connection
                .call(redis::cmd("HMGET").arg(&self.registries[index]).arg(&unknown))
                .await?;
            let current =
                (index < self.settings.tables.len()).then(|| self.table(index).mark.clone());
            for (key, mark) in std::mem::take(&mut unknown).into_iter().zip(marks) {
                match mark {
                    None => unknown.push(key),
                    mark if mark == current => _ = taken.insert(key),
                    Some(_) => self.pending.release_left_over(key, index),
                }
            }
        }
        self.check_absent(&unknown).await.map(|()| taken)
    }

    /// Fails if one of these keys, which no registry has, is somebody else's.
    async fn check_absent(&mut self, keys: &[Vec<u8>]) -> Result<(), SinkError> {
        if keys.is_empty() || self.settings.overwrite {
            return Ok(());
        }
        let mut commands = redis::pipe();
        keys.iter().for_each(|key| _ = commands.cmd("EXISTS").arg(key));
        let exist: Vec<bool> = self.connection.run(&commands).await?;
        let Some((key, _)) = keys.iter().zip(exist).find(|(_, exists)| *exists) else {
            return Ok(());
        };
        let why = format!(
            "is in Redis already, and sync {} did not write it. Pass --overwrite to replace such keys, \
             or another --key-template",
            self.settings.name
        );
        Err(rejection(key, &self.pending.slots[key].holders[0], &why))
    }

    /// The commands for every key that at most one row wants. At most `contested_max` others may stay.
    async fn take_pending(&mut self, contested_max: usize) -> Result<Pipeline, SinkError> {
        let taken = self.find_taken().await?;
        let is_contested =
            |key: &Vec<u8>, slot: &Slot| slot.holders.len() > 1 || taken.contains(key);
        let mut contested = self.pending.slots.iter().filter(|(key, slot)| is_contested(key, slot));
        if let Some((key, slot)) = contested.nth(contested_max) {
            let why = "is also that of another row. Make the rows differ, or name the primary key in \
                --key-template, and pass --rebuild";
            return Err(rejection(key, &slot.holders[slot.holders.len() - 1], why));
        }
        let tables = Vec::from_iter(self.tables.iter().map(|table| &self.state.tables[table]));
        let mut changes = Vec::from_iter(tables.iter().map(|_| RegistryChanges::default()));
        let mut strings = None;
        let mut removals = None;
        let mut hashes = Vec::new();
        let mut json = Vec::new();
        for (key, slot) in self.pending.slots.extract_if(|key, slot| !is_contested(key, slot)) {
            let holder = slot.holders.first().map(|holder| &holder.record);
            let index = holder.map(|record| record.table.index());
            if let Some(released) = slot.released_by.filter(|released| Some(*released) != index) {
                started(&mut changes[released].removed, "HDEL", Some(&self.registries[released]))
                    .arg(&key);
            }
            let (Some(Record { row, .. }), Some(index)) = (holder, index) else {
                slot.released_by.inspect(|_| _ = started(&mut removals, "UNLINK", None).arg(&key));
                continue;
            };
            started(&mut changes[index].added, "HSET", Some(&self.registries[index]))
                .arg(&key)
                .arg(&tables[index].mark);
            match tables[index].layout.format {
                ValueFormat::Json => {
                    json.clear();
                    row.write_json(&mut json);
                    started(&mut strings, "MSET", None).arg(&key).arg(&json);
                }
                ValueFormat::Hash => {
                    started(&mut removals, "UNLINK", None).arg(&key);
                    let mut set = redis::cmd("HSET");
                    set.arg(&key);
                    row.columns()
                        .filter_map(|(name, text)| Some((name, text?)))
                        .for_each(|field| _ = set.arg(field));
                    hashes.push(set);
                }
            }
        }
        self.pending.bytes = 0;
        let mut commands = redis::pipe();
        let registries = changes.into_iter().flat_map(|it| [it.removed, it.added]);
        for command in [removals, strings].into_iter().chain(registries).flatten().chain(hashes) {
            commands.add_command(command).ignore();
        }
        Ok(commands)
    }

    /// Runs the commands and stores the state, all or nothing. The state must be watched.
    async fn execute(&mut self, mut commands: Pipeline) -> Result<(), SinkError> {
        let is_whole = self.is_whole();
        self.state.write(&self.settings.name, is_whole, &mut commands)?;
        let executed: Option<()> = self.connection.run(commands.atomic()).await?;
        executed.ok_or_else(overtaken)
    }
}

/// `why` is said of the key.
pub fn rejection(key: &[u8], Holder { record, version }: &Holder, why: &str) -> SinkError {
    let key = String::from_utf8_lossy(&key[..key.len().min(200)]);
    rejected(
        record.table.name(),
        &key_of(&record.row),
        *version,
        &format!("its Redis key {key:?} {why}"),
    )
}
