//! Waiting for a call in Node's event loop.

use std::sync::Arc;
use std::task::{Poll, Wake};

use napi::bindgen_prelude::*;
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi_derive::napi;

use crate::values::{OrThrow, to_node};

/// It is weak, so it keeps no process alive.
type Callback = ThreadsafeFunction<u32, (), u32, Status, false, true>;

#[napi]
pub struct Wakeups(Arc<Callback>);

#[napi]
impl Wakeups {
    /// `woken` is given the number of each call that is worth polling again.
    #[napi(constructor)]
    pub fn new(woken: Function<u32, ()>) -> Result<Self> {
        Ok(Self(Arc::new(woken.build_threadsafe_function().weak::<true>().build()?)))
    }
}

struct Wakeup {
    callback: Arc<Callback>,
    number: u32,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.callback.call(self.number, ThreadsafeFunctionCallMode::NonBlocking);
    }
}

#[napi]
pub struct Call(Option<watchd_binding::Call>);

impl Call {
    pub fn of(env: &Env, started: watchd_binding::Result<watchd_binding::Call>) -> Result<Self> {
        Ok(Self(Some(started.or_throw(env)?)))
    }
}

#[napi]
impl Call {
    /// Gives `undefined` if it must wait.
    #[napi(catch_unwind)]
    pub fn poll<'env>(
        &mut self,
        env: &'env Env,
        wakeups: &Wakeups,
        number: u32,
    ) -> Result<Unknown<'env>> {
        let mut call = self.0.take().expect("a call is not polled after its end");
        match call.poll(&Arc::new(Wakeup { callback: wakeups.0.clone(), number }).into()) {
            Poll::Ready(outcome) => to_node(env, outcome.or_throw(env)?),
            Poll::Pending => {
                self.0 = Some(call);
                ().into_unknown(env)
            }
        }
    }

    #[napi]
    pub fn cancel(&mut self) {
        self.0 = None;
    }
}
