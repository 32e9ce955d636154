//! The client of watchd: copies of PostgreSQL tables that know when they are right.
//!
//! ```no_run
//! use watchd_sdk::Fresh;
//!
//! #[derive(serde::Deserialize)]
//! struct Plan { seats: u32 }
//!
//! # async fn example() -> Result<(), watchd_sdk::Error> {
//! let watchd = watchd_sdk::connect("localhost:7400").await?;
//! let plans = watchd.view::<Plan>("plans").await?;
//! let now = plans.read(Fresh::Linearizable).await?;
//! println!("{:?} seats at {}", now.value.get(7)?.map(|plan| plan.seats), now.version);
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | hold whole tables in memory, at one version | [`Client::view`], [`Client::view_of`] |
//! | share tables among processes, by key range | [`Client::group`] |
//! | find a key's owner from outside a group | [`Client::router`] |
//! | keep a copy of your own | [`Client::watch`], [`Client::resume`] |
//! | keep a copy outside the process, with its cursor | [`Client::sink`] |
//! | read once | [`Client::get`], [`Client::scan`] |
//!
//! | Feature | Adds |
//! |---|---|
//! | `tower` | a layer that sends each HTTP request to its key's owner |
//! | `testing` | an in-memory source, for your own tests |
//!
//! It runs on tokio. Its API names `serde`'s traits and `futures`' `Stream`, and with the `tower`
//! feature also types of `axum` and `tower`.
//!
//! What this reference shows is promised. Hidden items serve watchd's own crates, and may change in
//! any release, as may `watchd-proto` and `watchd-net`.

#![warn(missing_docs)]

mod answer;
mod barrier;
mod cache;
mod client;
mod debug;
mod error;
mod group;
mod lookup;
mod metrics;
mod missing_table;
mod oldest;
mod options;
mod projection;
mod scan;
pub mod sink;
mod stream;
#[cfg(feature = "testing")]
pub mod testing;
mod view;

pub use answer::{Answer, Degraded, Fresh};
pub use cache::derived::Derive;
pub use cache::fill::Loaded;
pub use cache::rows::{RowTypes, Rows};
#[doc(hidden)]
pub use cache::rows::{Untyped, UntypedTables};
pub use client::Client;
pub use error::{BoxError, Error};
#[cfg(feature = "tower")]
pub use group::forward::{Forward, ForwardLayer};
pub use group::{Group, GroupBuilder, GroupRange, RangeChange, RangeChanges, Router};
#[doc(hidden)]
pub use lookup::Lookup;
pub use options::{Options, connect};
pub use scan::Scan;
pub use stream::patch::{Alter, Missed, Repair};
pub use stream::selection::{KeyValues, Selection};
pub use stream::signal::{Cause, Change, Event, Record, Signal, Table};
pub use stream::watch::Watch;
pub use view::View;
pub use watchd_proto::{
    BadCursor, BadLogPosition, BadTableName, BadVersion, Cursor, Epoch, LogPosition, Row, RowError,
    TableName, Version,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/caches.md")]
struct CacheGuide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/filters.md")]
struct FilterGuide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/cache-a-table.md")]
struct ViewHowTo;

#[cfg(doctest)]
#[doc = include_str!("../../docs/shard-a-cache.md")]
struct GroupHowTo;
