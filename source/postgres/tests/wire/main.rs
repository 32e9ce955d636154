//! The PostgreSQL client: its parsers alone, then its sessions against real servers.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail the test")]

mod conninfo;
mod copy_text;
mod encodings;
mod errors;
mod passfile;
mod pgoutput;
mod psql;
mod scratch;
mod sessions;
mod streaming;
mod support;
mod tls;
