//! Something that the host holds, and may close before its collector frees it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::process::{Owned, Process};
use crate::{Call, Failure, Result, Value};

pub struct Handle<T>(Owned<Open<T>>);

struct Open<T> {
    value: Arc<Mutex<Option<T>>>,
    closed: CancellationToken,
    _release: AbortOnDropHandle<()>,
}

/// What a handle was opened from. Closing that closes the handle.
pub struct Parent {
    process: &'static Process,
    closed: CancellationToken,
}

impl Parent {
    pub fn root(process: &'static Process) -> Self {
        Self { process, closed: CancellationToken::new() }
    }

    pub fn open<T: Send + 'static>(&self, value: T) -> Handle<T> {
        let value = Arc::new(Mutex::new(Some(value)));
        let closed = self.closed.child_token();
        let cancelled = closed.clone().cancelled_owned();
        let released = value.clone();
        let release = self.process.runtime.spawn(async move {
            cancelled.await;
            let value = released.lock().take();
            drop(value);
        });
        let open = Open { value, closed, _release: AbortOnDropHandle::new(release) };
        Handle(Owned::new(self.process, open))
    }
}

impl<T: Clone> Handle<T> {
    pub fn get(&self) -> Result<T> {
        let open = self.0.get()?;
        let value = open.value.lock().clone();
        value.filter(|_| !open.closed.is_cancelled()).ok_or_else(Failure::closed)
    }

    pub fn as_parent(&self) -> Result<Parent> {
        Ok(Parent { process: self.0.process, closed: self.0.get()?.closed.clone() })
    }

    /// For work that does not wait, but may start a task.
    pub fn with<U>(&self, work: impl FnOnce(T) -> Result<U>) -> Result<U> {
        let value = self.get()?;
        let _runtime = self.0.process.runtime.enter();
        work(value)
    }

    /// The call fails if the handle is closed meanwhile.
    pub fn call<F>(&self, work: impl FnOnce(T) -> F) -> Result<Call>
    where
        F: Future<Output = Result<Value>> + Send + 'static,
    {
        let Parent { process, closed } = self.as_parent()?;
        let work = closed.run_until_cancelled_owned(work(self.get()?));
        Ok(Call::new(process, async { work.await.unwrap_or_else(|| Err(Failure::closed())) }))
    }

    /// In a forked child it does nothing, since the handle is the parent's.
    pub fn close(&self) {
        if let Ok(open) = self.0.get() {
            open.closed.cancel();
        }
    }
}
