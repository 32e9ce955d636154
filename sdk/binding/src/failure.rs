//! Errors, by the names that the hosts give them.

use std::fmt::Display;

use watchd_sdk::Error;

#[derive(Debug)]
pub struct Failure {
    /// The host's class of error.
    pub kind: &'static str,
    pub message: String,
    /// For `NotOwner`.
    pub owner: Option<String>,
}

impl Failure {
    pub fn new(kind: &'static str, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), owner: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new("InvalidRequest", message)
    }

    pub(crate) fn closed() -> Self {
        Self::new("Closed", "this has been closed, or its client has: open another")
    }

    pub(crate) fn forked() -> Self {
        let message = "this was opened before the process forked, and only the parent keeps it up \
            to date: connect in each worker instead. With Gunicorn, leave out --preload, or \
            connect in the post_fork hook";
        Self::new("Forked", message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::NotOwner { owner, .. } => {
                return Self { owner: owner.clone(), ..Self::new("NotOwner", &error) };
            }
            Error::Stale(_) => "Stale",
            Error::LeaseLapsed => "LeaseLapsed",
            Error::Invalid(_) | Error::BeyondHorizon { .. } => "InvalidRequest",
            Error::Denied(_) => "Denied",
            Error::Table { .. } => "BadTable",
            Error::Row(_) => "BadRow",
            Error::Application(_) => "LoaderFailed",
            _ => "Unavailable",
        };
        Self::new(kind, error)
    }
}
