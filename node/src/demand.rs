//! Whether anybody is waiting for this node's changes.
//!
//! Each advance of the feed costs the source a check of its catalog. While nobody waits on any node,
//! the reader lets many commits share one.

use std::time::Duration;

use tokio::sync::watch;

/// So that reads which wait now and then do not each have to tell the reader.
const LINGER: Duration = Duration::from_secs(1);

/// How many are waiting.
#[derive(Clone, Default)]
pub struct Demand(watch::Sender<usize>);

/// A watch, or a read that waits for a version.
pub struct Waiter(Demand);

impl Demand {
    pub fn add(&self) -> Waiter {
        self.0.send_modify(|count| *count += 1);
        Waiter(self.clone())
    }

    /// Returns once nobody has waited for a while. What it gives resolves when somebody next does.
    pub async fn until_idle(&self) -> impl Future<Output = ()> + use<> {
        let mut counts = self.0.subscribe();
        loop {
            tokio::time::sleep(LINGER).await;
            let count = counts.borrow_and_update();
            if *count == 0 && !count.has_changed() {
                break;
            }
        }
        async move { _ = counts.changed().await }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
    }
}
