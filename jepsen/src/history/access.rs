//! Who had which token, and what the members answered them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Operation;

/// Members have a second to read the tokens file again. This leaves them another to act on it.
pub const REVOCATION_MAX: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AccessLog {
    pub tokens: Vec<Token>,
    pub requests: Vec<Request>,
    pub streams: Vec<Stream>,
}

impl AccessLog {
    /// `None` for a caller whose secret was never in the file.
    pub fn token_of(&self, caller: &str) -> Option<&Token> {
        self.tokens.iter().find(|token| token.name == caller)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub name: String,
    /// The resources that it may read.
    pub grants: Vec<String>,
    /// By this time its entry was out of the file.
    pub revoked: Option<Duration>,
}

impl Token {
    /// From when no member may accept it.
    pub fn deadline(&self) -> Option<Duration> {
        self.revoked.map(|at| at + REVOCATION_MAX)
    }

    pub fn revocation(&self) -> Option<Operation> {
        Some(Operation::new(self.revoked?, "operator", format!("revokes {}", self.name)))
    }
}

/// A request that a member answered, with what was asked for or with a refusal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub caller: String,
    pub member: String,
    /// A table, or `metrics`.
    pub resource: String,
    pub is_encrypted: bool,
    pub sent: Duration,
    pub was_served: bool,
}

impl Request {
    pub fn shown(&self) -> Operation {
        let Self { caller, member, resource, .. } = self;
        let how = if self.is_encrypted { "" } else { " in plain text" };
        let fate = if self.was_served { "served" } else { "refused" };
        let what = format!("asks {member} for {resource}{how}, and is {fate}");
        Operation::new(self.sent, caller, what)
    }
}

/// A watch that was flowing when its token was revoked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stream {
    pub caller: String,
    /// Its protocol, and its node if it has just one.
    pub via: String,
    /// Of the newest progress that it got.
    pub lsn: u64,
    /// When the caller stopped reading.
    pub left: Duration,
}
