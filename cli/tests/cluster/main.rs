//! The `watchd` binary and the SDK, against a real PostgreSQL and real processes.
#![allow(clippy::unwrap_used)]

mod cases;
mod clients;
mod commands;
mod compatibility;
mod configuration;
mod connecting;
mod consistency;
mod continuity;
mod coordinators;
mod detaching;
mod doctor;
mod groups;
mod handoff;
mod operating;
mod pressure;
mod security;
mod sinks;
mod support;
mod verify;
