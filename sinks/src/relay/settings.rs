//! What a relay is asked to do: which rows, from where, and to where.

use std::sync::Arc;

use watchd_proto::KeyRange;
use watchd_sdk::sink::{SinkError, SinkRecord};
use watchd_sdk::{Client, Cursor, Table};

use super::broker::Broker;
use super::dead_letters::DeadLetterTable;
use super::message::{ColumnIndexes, Columns};
use super::renames::Renames;
use super::webhook::Endpoint;
use crate::targets::{self, Options};
use crate::{DatabaseUrl, digest, inline_or_file, stop};

/// Where messages go.
pub struct Destination {
    pub(super) broker: Arc<dyn Broker>,
    /// Another user at the same URL may be another tenant, or another account.
    pub user: String,
    /// Stands for the URL, without its credentials, which may be changed.
    pub digest: String,
    /// Like `digest`, but also without a webhook's query, which may contain a token.
    pub place: String,
}

/// Changes nothing else in the URL, since its digest is stored with cursors.
fn without_credentials(scheme: &str, rest: &str) -> String {
    let authority = &rest[..rest.find(['/', '?', '#']).unwrap_or(rest.len())];
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

impl Destination {
    /// `None` if the URL is of neither a broker nor a webhook.
    pub fn parse(url: &str, secret: Option<&str>) -> Result<Option<Self>, SinkError> {
        let url = inline_or_file(url)?;
        let Some((scheme, rest)) = url.trim().split_once("://") else { return Ok(None) };
        if ["http", "https"].contains(&&*scheme.to_ascii_lowercase()) {
            let shown = without_credentials(scheme, rest);
            let endpoint = Endpoint::parse(&url, secret)?;
            return Ok(Some(Self {
                user: endpoint.user().to_owned(),
                broker: Arc::new(Arc::new(endpoint)),
                digest: digest(&shown),
                place: digest(shown.split_once('?').map_or(&shown, |(place, _)| place)),
            }));
        }
        let Some(target) = targets::parse(&url, &Options::default())? else { return Ok(None) };
        let kind = target.kind;
        if secret.is_some() {
            return Err(stop(format!(
                "--webhook-secret signs webhooks: {kind} takes its credentials in the URL"
            )));
        }
        let broker = target.broker.ok_or_else(|| {
            stop(format!("{kind} takes no messages: `watchd sync` keeps tables there"))
        })?;
        let digest = digest(&target.shown);
        Ok(Some(Self { broker, user: target.user, place: digest.clone(), digest }))
    }
}

/// What a relay follows, and so where its cursor is.
pub enum Origin {
    Cluster {
        client: Client,
        /// What the cluster remembers of this relay.
        record: SinkRecord,
        /// The database for the cursor. `None`: the broker keeps it.
        cursor: Option<DatabaseUrl>,
        /// The user chose the name, and so may point it at another destination.
        is_named: bool,
    },
    /// A replay of an archive, which stores no cursor.
    Archive { end: Cursor },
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
    /// Without it, a rejected message stops the relay.
    pub dead_letters: Option<DeadLetterTable>,
}

impl Settings {
    pub(super) fn indexes(
        &self,
        table: &Table,
        renames: &Renames,
    ) -> Result<ColumnIndexes, SinkError> {
        self.columns.in_table(table, renames, self.destination.broker.needs_subject())
    }

    /// Fails if the cluster serves the outbox now, and that lacks a column.
    pub(super) fn check_served_columns(&self, renames: &Renames) -> Result<(), SinkError> {
        let Origin::Cluster { client, .. } = &self.origin else { return Ok(()) };
        let name = self.table.name();
        let topology = client.link().topology();
        let Some(served) = topology.tables.get(name) else { return Ok(()) };
        let table = Table::new(name.clone(), 0, KeyRange::default(), served.schema.clone());
        self.indexes(&table, renames).map(drop)
    }

    /// Relays that differ in this send other messages, or to others, and so cannot share a cursor.
    pub(super) fn sender(&self) -> String {
        digest(&self.destination.user) + &self.columns.id_suffix()
    }

    pub(super) fn is_replay(&self) -> bool {
        matches!(self.origin, Origin::Archive { .. })
    }

    /// Finds what would stop the relay, before anything is sent.
    pub fn check(&self) -> Result<(), SinkError> {
        let Origin::Cluster { cursor, .. } = &self.origin else { return Ok(()) };
        let broker = &self.destination.broker;
        if cursor.is_some() && broker.is_transactional() {
            return Err(stop(
                "this broker commits the cursor with the messages, so that none is repeated: leave \
                 out --cursor-store",
            ));
        }
        if cursor.is_none() && !broker.keeps_cursor() {
            return Err(stop(
                "a webhook cannot keep the relay's cursor: name a database with --cursor-store, \
                 such as --cursor-store sqlite:relay.db",
            ));
        }
        Ok(())
    }
}
