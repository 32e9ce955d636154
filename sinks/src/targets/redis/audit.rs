//! Looking for keys that somebody has deleted, a page of a registry at a time.

use watchd_sdk::sink::SinkError;

use super::server::Connection;
use super::state::REGISTRY_SENTINEL;

/// Where the audit has got to.
#[derive(Default)]
pub struct Audit {
    registry: usize,
    position: u64,
}

impl Audit {
    /// Reads at most `pages`, and stops at the end of a round. Gives the index of a registry that is
    /// gone, or that has a key which is.
    pub async fn advance(
        &mut self,
        connection: &mut Connection,
        registries: &[String],
        pages: usize,
    ) -> Result<Option<usize>, SinkError> {
        for _ in 0..pages {
            let registry = &registries[self.registry];
            let (next, entries) = connection.scan_registry(registry, self.position).await?;
            let keys = entries
                .iter()
                .map(|(key, _)| key)
                .filter(|key| *key != REGISTRY_SENTINEL.as_bytes());
            let keys = Vec::from_iter(keys);
            let found: usize =
                connection.call(redis::cmd("EXISTS").arg(registry).arg(&keys)).await?;
            if found <= keys.len() {
                return Ok(Some(self.registry));
            }
            self.position = next;
            if next == 0 {
                self.registry = (self.registry + 1) % registries.len();
                if self.registry == 0 {
                    break;
                }
            }
        }
        Ok(None)
    }
}
