//! Equal to the source, whatever PostgreSQL does. `WATCHD_CASE=WORDS` runs only the cases so named.

mod bench;
mod case;
mod databases;
mod ddl;
mod differential;
mod keys;
mod partitions;
mod refusals;
mod server;
mod subject;
mod values;
mod versions;
