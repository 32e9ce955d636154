//! What a relay is asked to do: which rows, from where, and to where.

use watchd_sdk::sink::SinkError;
use watchd_sdk::{Client, Table};

use super::message::{Columns, Layout};
use super::nats::Servers;
use super::webhook::Endpoint;
use crate::{DatabaseUrl, digest, inline_or_file, stop};

#[derive(Clone)]
pub(super) enum Address {
    Nats(Servers),
    Webhook(Endpoint),
}

/// Where messages go.
pub struct Destination {
    pub(super) address: Address,
    /// Stands for the URL, without the credentials of a NATS server.
    pub digest: String,
}

impl Destination {
    /// `None` if the URL is of neither NATS nor a webhook.
    pub fn parse(url: &str, secret: Option<&str>) -> Result<Option<Self>, SinkError> {
        let url = inline_or_file(url)?;
        Ok(Some(match url.split_once("://") {
            Some(("nats" | "tls", _)) if secret.is_some() => {
                return Err(stop(
                    "--webhook-secret signs webhooks: NATS takes its credentials in the URL",
                ));
            }
            Some(("nats" | "tls", _)) => {
                let servers = Servers::parse(&url)?;
                Self { digest: digest(&servers.shown()), address: Address::Nats(servers) }
            }
            Some(("http" | "https", _)) => Self {
                address: Address::Webhook(Endpoint::parse(&url, secret)?),
                digest: digest(&url),
            },
            _ => return Ok(None),
        }))
    }
}

/// What a relay follows, and so where its cursor is.
pub enum Origin {
    Cluster {
        client: Client,
        /// By default a bucket beside the messages.
        cursor: Option<DatabaseUrl>,
        /// The user chose the name, and so may point it at another destination.
        is_named: bool,
    },
    /// It keeps none.
    Archive,
}

pub struct Settings {
    pub name: String,
    pub table: Table,
    pub origin: Origin,
    pub destination: Destination,
    pub columns: Columns,
    /// After a gap, send the rows that remain and go on.
    pub accepts_gaps: bool,
    /// The ids of messages to leave out.
    pub skipped: Vec<String>,
}

impl Settings {
    pub(super) fn layout(&self, table: &Table) -> Result<Layout, SinkError> {
        self.columns.in_table(table, matches!(self.destination.address, Address::Nats(_)))
    }

    /// Finds what would stop the relay, before anything is sent.
    pub fn check(&self) -> Result<(), SinkError> {
        if let (Origin::Cluster { cursor: None, .. }, Address::Webhook(_)) =
            (&self.origin, &self.destination.address)
        {
            return Err(stop(
                "a webhook cannot keep the relay's cursor: name a database with --cursor-store, \
                 such as --cursor-store sqlite:relay.db",
            ));
        }
        self.layout(&self.table).map(drop)
    }
}
