//! Damage to the files of a stopped member, and what the member then does.

pub mod files;
mod nemesis;
