//! The commands that make certificates and tokens. They talk to no watchd cluster.

mod certificate;
pub mod chart;
mod token;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Certificates {
    /// Issue a member's certificate, from an authority that it makes if need be
    Issue(certificate::Certificate),
}

#[derive(Subcommand)]
pub enum Tokens {
    /// Add a token to a tokens file, and print its secret
    Add(token::Token),
}
