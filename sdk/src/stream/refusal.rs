//! Tells a table that is refused, which an operator can fix under a running consumer, from a
//! request that is wrong.

use watchd_proto::time_of;

use crate::error::AttemptError;
use crate::{Client, Error, Selection, Signal, Watch};

/// Whether `error`, from resolving `selections`, says that the topology lacks one of them.
/// A token that is limited to some tables is denied a table that is not published.
pub fn is_absence(client: &Client, selections: &[Selection], error: &Error) -> bool {
    let topology = client.link().topology();
    let mut names = selections.iter().flat_map(Selection::name);
    match error {
        Error::Table { .. } => true,
        Error::Denied(_) => {
            topology.partial && names.any(|name| !topology.tables.contains_key(&name))
        }
        _ => false,
    }
}

/// Succeeds if the nodes can serve every selection. It reads no rows.
pub async fn probe(client: &Client, selections: &[Selection]) -> Result<(), Error> {
    client.cursor_at(selections.to_vec(), time_of(i64::MAX)).await.map(drop)
}

/// Whether `error`, from a watch of `selections`, came of a table that is refused or not published.
pub async fn is_refusal(client: &Client, selections: &[Selection], error: &Error) -> bool {
    if !matches!(error, Error::Invalid(_) | Error::Denied(_)) {
        return matches!(error, Error::Table { .. });
    }
    match (client.resolve(&Vec::from_iter(selections)).await, error) {
        (Err(AttemptError::Fatal(again)), _) => is_absence(client, selections, &again),
        // The request is sound, so it was a node that could not seed the table.
        (_, Error::Invalid(_)) => true,
        // The table may have come back since.
        _ => !matches!(probe(client, selections).await, Err(Error::Denied(_))),
    }
}

impl Watch {
    /// The signal that follows `error`, if that and any errors after it are refusals.
    /// `client` and `selections` are those that the watch was started with.
    #[doc(hidden)]
    pub async fn next_after_refusal(
        &mut self,
        client: &Client,
        selections: &[Selection],
        mut error: Error,
    ) -> Result<Signal, Error> {
        let mut logged = String::new();
        while is_refusal(client, selections, &error).await {
            if error.to_string() != logged {
                logged = error.to_string();
                tracing::warn!("{logged}; waiting until that is mended");
            }
            match self.next().await {
                Ok(signal) => return Ok(signal),
                Err(again) => error = again,
            }
        }
        Err(error)
    }
}
