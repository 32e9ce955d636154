//! Sinks of two processes each, and what their targets show.

mod archive;
mod copy;
mod database;
mod jetstream;
mod kafka;
mod nemesis;
mod redis;
pub mod running;
pub mod sink;
mod target;
mod webhook;
