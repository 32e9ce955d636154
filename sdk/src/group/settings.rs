//! What a member was told to be, checked against the tables.

use watchd_net::cluster::Retry;
use watchd_proto::{KeyCodec, KeyRange, TableName, pb};

use super::cuts;
use crate::cache::tables::{ShardedTables, Sharding};
use crate::error::AttemptError;
use crate::stream::selection::key_kinds;
use crate::{Client, Error, Selection};

pub const NO_TABLE: &str =
    "name at least one table that is not shared, as with table::<Row>(\"name\")";

pub struct Settings {
    pub client: Client,
    pub name: String,
    pub tables: Vec<Selection>,
    pub shared: Vec<String>,
    pub shard_columns: usize,
    pub shard_by: Option<String>,
    /// Tables that have a shard column of their own, each with that.
    pub exceptions: Vec<(String, String)>,
    pub capacity: Option<u64>,
    pub address: Option<String>,
}

impl Settings {
    /// Gives the address, and how each table is sharded.
    pub fn check(&self) -> Result<(String, Vec<(Selection, Sharding)>), Error> {
        let names = self.tables.iter().map(Selection::name).collect::<Result<Vec<_>, _>>()?;
        let usual = self.shard_by.clone().map_or(Sharding::Key, Sharding::Column);
        let mut tables = Vec::from_iter(self.tables.iter().map(|it| (it.clone(), usual.clone())));
        let own = self.exceptions.iter().map(|(table, it)| (table, Sharding::Column(it.clone())));
        for (table, sharding) in own.chain(self.shared.iter().map(|it| (it, Sharding::Shared))) {
            let name: TableName = table.parse()?;
            let index = names.iter().position(|known| *known == name).ok_or_else(|| {
                let kind = if sharding == Sharding::Shared { "shared table" } else { "table" };
                Error::Invalid(format!("{kind} {name} must also be named among the group's tables"))
            })?;
            tables[index].1 = sharding;
        }
        self.tables.iter().try_for_each(Selection::require_all_keys)?;
        let is_by_column = self.shard_by.is_some() || !self.exceptions.is_empty();
        let problem = if tables.iter().all(|(_, sharding)| *sharding == Sharding::Shared) {
            NO_TABLE
        } else if is_by_column && self.shard_columns != 1 {
            "shard_by names the one column of the shard key: leave out shard_columns"
        } else if self.capacity == Some(0) {
            "a capacity must be above zero: to hold nothing, use Client::router"
        } else if let Some(address) = &self.address {
            // The same check as each range's watch will make, but while it can be reported.
            drop(self.client.watch(self.tables.clone())?);
            return Ok((address.clone(), tables));
        } else {
            "call advertise() with the address at which others reach this member"
        };
        Err(Error::Invalid(problem.into()))
    }

    /// The tables, and the role to join in, with cuts from the rows of the first sharded one.
    pub async fn describe(
        &self,
        tables: &[(Selection, Sharding)],
        retry: &Retry,
    ) -> Result<(ShardedTables, pb::MemberRole), AttemptError> {
        let sharded = Vec::from_iter(tables.iter().filter(|(_, it)| *it != Sharding::Shared));
        let (first, sharding) = sharded[0];
        let column = if let Sharding::Column(column) = sharding { Some(&**column) } else { None };
        let name = first.name()?;
        let with_column = column.into_iter().fold(first.clone(), Selection::index);
        let (topology, _) = self.client.resolve(&[&with_column]).await?;
        let table = &topology.tables[&name];
        let mut schema = (*table.schema).clone();
        if let Some(column) = column {
            schema.key = vec![schema.find(column).map_err(Error::from)? as u32];
        } else if (1..=schema.key.len()).contains(&self.shard_columns) {
            schema.key.truncate(self.shard_columns);
        } else {
            let most = schema.key.len();
            let problem = format!("shard_columns must be from 1 to {most}, the key of {name}");
            return Err(Error::Invalid(problem).into());
        }
        let all = ShardedTables::new(self.client.clone(), tables.to_vec(), KeyCodec::new(&schema)?);
        self.client.resolve(&Vec::from_iter(&all.selections(&KeyRange::default()))).await?;

        let shard_key = (&all.shard_key, column);
        let cuts = cuts::sample(&self.client, (&topology, table), shard_key, retry).await?;
        let names = sharded.iter().map(|(selection, _)| Ok(selection.name()?.to_string()));
        let role = pb::MemberRole {
            group: self.name.clone(),
            shard_key: key_kinds(&all.shard_key).into_iter().map(Into::into).collect(),
            cuts: cuts.into_iter().map(|cut| cut.0).collect(),
            capacity_bytes: self.capacity.unwrap_or(0),
            tables: names.collect::<Result<_, Error>>()?,
            has_shard_column: all.has_shard_column(),
            sink: None,
        };
        Ok((all, role))
    }
}
