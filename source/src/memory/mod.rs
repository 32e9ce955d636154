//! A source in memory, for tests and the simulator. Its calls never wait, except for news on the stream.

mod database;
mod snapshot;
mod source;
mod table;

pub use self::database::{Database, TableRows};
pub use self::source::MemorySource;
