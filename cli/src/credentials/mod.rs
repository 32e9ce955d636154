//! The commands that make certificates and tokens. They talk to no cluster.

pub mod certificate;
pub mod token;
