//! NATS as a relay's broker, with the cursor in a bucket.

use async_trait::async_trait;
use watchd_proto::crash_point;
use watchd_sdk::Cursor;
use watchd_sdk::sink::{Claim, Ledger, SinkError};

use super::Servers;
use super::bucket::Bucket;
use super::publisher::Nats;
use crate::relay::message::{Message, Sent};
use crate::relay::{Broker, CursorStore, Publisher};

struct Connection {
    nats: Nats,
    bucket: Bucket,
}

#[async_trait]
impl Broker for Servers {
    async fn connect(&self, name: &str, is_replay: bool) -> Result<Box<dyn Publisher>, SinkError> {
        let client = self.client().await?;
        let bucket = Bucket::new(client.clone(), name);
        Ok(Box::new(Connection { nats: Nats::new(client, is_replay), bucket }))
    }

    fn batch_size(&self) -> usize {
        2048
    }
}

#[async_trait]
impl Publisher for Connection {
    async fn send(&mut self, messages: &[Message<'_>]) -> Sent {
        self.nats.send(messages).await
    }

    fn report(&mut self) {
        self.nats.report_duplicates();
    }

    fn cursor_store(&mut self) -> Option<&mut dyn CursorStore> {
        Some(self)
    }
}

#[async_trait]
impl CursorStore for Connection {
    async fn read(&mut self) -> Result<(Ledger, Option<String>), SinkError> {
        self.bucket.read().await
    }

    async fn claim(&mut self, claim: &Claim) -> Result<(Ledger, Option<String>), SinkError> {
        let (mut ledger, state) = self.bucket.read().await?;
        ledger.claim(claim)?;
        let cursor = ledger.entries()[0].cursor.as_ref();
        self.bucket.write(claim.epoch(), cursor, state.clone()).await?;
        Ok((ledger, state))
    }

    async fn commit(
        &mut self,
        claim: &Claim,
        cursor: &Cursor,
        state: String,
    ) -> Result<(), SinkError> {
        crash_point!(Before, Commit);
        self.bucket.write(claim.epoch(), Some(cursor), Some(state)).await?;
        crash_point!(After, Commit);
        self.bucket.replicate(self.nats.replicas()).await;
        Ok(())
    }
}
