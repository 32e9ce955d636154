//! A member of a cache group.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use watchd_sdk::{Epoch, Error, Fresh, GroupBuilder, GroupRange, RangeChange, UntypedTables};

use crate::handle::{Handle, Parent};
use crate::options::{GroupOptions, Table, parse};
use crate::{Call, Failure, Forwarder, Result, Rows, Stream, Value, forward, loads};

const ADDRESS_POLL: Duration = Duration::from_millis(50);
const SHARED_ADDRESS: &str = "another member advertises this one's address, so no request can be \
    sent to either. Unless that is an earlier run whose lease has yet to expire, give each \
    process an address of its own. Workers that share a port can each hold a view instead";

#[derive(Clone)]
enum Member {
    Rows(watchd_sdk::Group<UntypedTables>),
    Loaded(watchd_sdk::Group<Bytes>),
}

/// The same code for either kind of member.
macro_rules! either {
    ($member:expr, $group:ident => $code:expr) => {
        match $member {
            Member::Rows($group) => $code,
            Member::Loaded($group) => $code,
        }
    };
}

pub struct Group {
    handle: Handle<Member>,
    loads: Mutex<Option<Stream>>,
    timeout: Duration,
}

async fn join<V: Send + Sync + 'static>(
    mut builder: GroupBuilder<V>,
    options: GroupOptions,
) -> Result<watchd_sdk::Group<V>> {
    for table in &options.tables {
        builder = builder.shared_tables(table.shared.then_some(&table.name));
        builder = table.shard_by.iter().fold(builder, |it, by| it.shard_table_by(&table.name, by));
    }
    builder = options.shard_by.iter().fold(builder, |it, column| it.shard_by(column));
    builder = options.shard_columns.into_iter().fold(builder, GroupBuilder::shard_columns);
    builder = options.capacity.into_iter().fold(builder, GroupBuilder::capacity);
    Ok(builder.advertise(options.advertise).join().await?)
}

fn of_range(range: GroupRange) -> Value {
    Value::Record(vec![
        ("start", Value::list(range.start)),
        ("end", range.end.map(Value::list).into()),
        ("owner", range.owner.into()),
        ("epoch", range.epoch.into()),
    ])
}

fn of_change(change: RangeChange) -> Result<Value> {
    match change {
        RangeChange::Gained(range) => Ok(Value::List(vec!["gained".into(), of_range(range)])),
        RangeChange::Lost(range) => Ok(Value::List(vec!["lost".into(), of_range(range)])),
        _ => Err(Failure::invalid("the group gave a change that this SDK does not know")),
    }
}

impl Group {
    pub(crate) async fn join(
        client: &watchd_sdk::Client,
        options: GroupOptions,
        parent: &Parent,
        timeout: Duration,
    ) -> Result<Self> {
        let builder = client.group(&options.name);
        let tables = Vec::from_iter(options.tables.iter().map(Table::selection));
        let (member, loads) = if options.has_loader {
            let (loader, loads) = loads::channel(parent);
            let builder = builder.look_aside_sql(tables, loader);
            (Member::Loaded(join(builder, options).await?), Some(loads))
        } else {
            let builder = builder.untyped_tables(tables);
            let builder = if options.look_aside { builder.look_aside_rows() } else { builder };
            (Member::Rows(join(builder, options).await?), None)
        };
        Ok(Self { handle: parent.open(member), loads: Mutex::new(loads), timeout })
    }

    /// The misses that the host must load, if it gave a loader.
    pub fn take_loads(&self) -> Option<Stream> {
        self.loads.lock().take()
    }

    /// The version, the epoch, and then each table or the loader's value.
    ///
    /// After the host has computed its answer from that, it must ask [`Self::serves`].
    pub fn read(&self, key: Vec<String>, fresh: Fresh) -> Result<Call> {
        self.handle.call(async move |member| {
            let answer = match &member {
                Member::Rows(group) => {
                    group.read(key, fresh, |it| Vec::from_iter(Rows::each(it.clone()))).await
                }
                Member::Loaded(group) => {
                    group.read(key, fresh, |it| vec![Value::Bytes(it.clone())]).await
                }
            };
            let address = either!(&member, group => group.address());
            match answer {
                Ok(answer) => {
                    let head = [answer.version.into(), answer.epoch.into()];
                    Ok(Value::list(head.into_iter().chain(answer.value)))
                }
                Err(Error::NotOwner { owner: Some(owner), .. }) if owner == address => {
                    Err(Failure::new("NotOwner", SHARED_ADDRESS))
                }
                Err(error) => Err(error.into()),
            }
        })
    }

    /// Whether it still owns the key under `epoch`, with a valid lease.
    pub fn serves(&self, key: Vec<String>, epoch: u64) -> Result<bool> {
        Ok(either!(self.handle.get()?, group => group.serves(key.into(), Epoch(epoch))))
    }

    pub fn is_ready(&self) -> Result<bool> {
        Ok(either!(self.handle.get()?, group => group.is_ready()))
    }

    pub fn ready(&self) -> Result<Call> {
        let limit = self.timeout;
        self.handle.call(async move |member| {
            either!(&member, group => group.ready().await)?;
            let alone = async {
                while either!(&member, group => group.shares_address()) {
                    sleep(ADDRESS_POLL).await;
                }
                Value::Null
            };
            timeout(limit, alone).await.map_err(|_| Failure::invalid(SHARED_ADDRESS))
        })
    }

    pub fn ranges(&self) -> Result<Value> {
        let ranges = either!(self.handle.get()?, group => group.ranges());
        Ok(Value::list(ranges.into_iter().map(of_range)))
    }

    pub fn changes(&self) -> Result<Stream> {
        let parent = self.handle.as_parent()?;
        Ok(either!(self.handle.get()?, group => {
            let changes = futures::stream::unfold(group.changes(), async |mut changes| {
                Some((of_change(changes.next().await?), changes))
            });
            Stream::new(&parent, changes)
        }))
    }

    pub fn forwarder(&self, options: &str) -> Result<Forwarder> {
        let options = parse(options)?;
        let parent = self.handle.as_parent()?;
        self.handle.with(|member| {
            let layer = either!(member, group => group.forward_layer(forward::key_of));
            Forwarder::new(&parent, layer, options)
        })
    }

    pub fn leave(&self) -> Result<Call> {
        self.handle.call(async |member| {
            either!(member, group => group.leave().await)?;
            Ok(Value::Null)
        })
    }
}
