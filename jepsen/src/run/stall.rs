//! The fault that keeps the slow watcher from reading.

use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Default)]
pub struct StallSwitch {
    is_on: tokio::sync::watch::Sender<bool>,
    waits: AtomicUsize,
}

impl StallSwitch {
    pub fn set(&self, is_on: bool) {
        self.is_on.send_replace(is_on);
    }

    /// How often it has made the client wait.
    pub fn waits(&self) -> usize {
        self.waits.load(Ordering::SeqCst)
    }

    pub async fn until_on(&self) {
        _ = self.is_on.subscribe().wait_for(|is_on| *is_on).await.map(drop);
    }

    pub async fn pass(&self) {
        if *self.is_on.borrow() {
            self.waits.fetch_add(1, Ordering::SeqCst);
            _ = self.is_on.subscribe().wait_for(|is_on| !is_on).await.map(drop);
        }
    }
}
