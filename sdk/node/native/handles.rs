//! The binding's handles as JavaScript's classes.

use napi::bindgen_prelude::*;
use napi_derive::napi;
use watchd_binding::{parse_fresh, within};

use crate::call::Call;
use crate::values::{OrThrow, to_node};

/// An age in seconds, or the text of any other freshness.
type Fresh = Either<f64, String>;

fn fresh_of(env: &Env, fresh: Fresh) -> Result<watchd_binding::Fresh> {
    let parsed = match fresh {
        Either::A(seconds) => within(seconds),
        Either::B(text) => parse_fresh(&text),
    };
    parsed.or_throw(env)
}

#[napi]
pub fn connect(env: &Env, options: String) -> Result<Call> {
    Call::of(env, watchd_binding::Client::connect(&options))
}

#[napi]
pub struct Client(pub(crate) watchd_binding::Client);

#[napi]
impl Client {
    #[napi]
    pub fn barrier(&self, env: &Env) -> Result<Call> {
        Call::of(env, self.0.barrier())
    }

    #[napi]
    pub fn view(&self, env: &Env, tables: String) -> Result<Call> {
        Call::of(env, self.0.view(&tables))
    }

    #[napi]
    pub fn group(&self, env: &Env, options: String) -> Result<Call> {
        Call::of(env, self.0.group(&options))
    }

    #[napi]
    pub fn watch(&self, env: &Env, options: String) -> Result<Stream> {
        self.0.watch(&options).map(Stream).or_throw(env)
    }

    #[napi]
    pub fn metrics(&self, env: &Env) -> Result<String> {
        self.0.metrics().or_throw(env)
    }

    #[napi]
    pub fn close(&self) {
        self.0.close();
    }
}

#[napi]
pub struct View {
    pub(crate) view: watchd_binding::View,
    /// The version of the rows that JavaScript keeps. It is here since a string is slow to pass.
    pub(crate) kept: String,
}

#[napi]
impl View {
    #[napi]
    pub fn read(&self, env: &Env, fresh: Fresh) -> Result<Call> {
        Call::of(env, self.view.read(fresh_of(env, fresh)?))
    }

    #[napi]
    pub fn keep(&mut self, version: String) {
        self.kept = version;
    }

    #[napi]
    pub fn is_at_kept(&self, env: &Env, fresh: Fresh) -> Result<bool> {
        self.view.is_at(&self.kept, fresh_of(env, fresh)?).or_throw(env)
    }

    #[napi]
    pub fn changed(&self, env: &Env, version: String) -> Result<Call> {
        Call::of(env, self.view.changed(&version))
    }

    #[napi]
    pub fn close(&self) {
        self.view.close();
    }
}

#[napi]
pub struct Group(pub(crate) watchd_binding::Group);

#[napi]
impl Group {
    #[napi]
    pub fn take_loads(&self) -> Option<Stream> {
        self.0.take_loads().map(Stream)
    }

    #[napi]
    pub fn read(&self, env: &Env, key: Vec<String>, fresh: Fresh) -> Result<Call> {
        Call::of(env, self.0.read(key, fresh_of(env, fresh)?))
    }

    #[napi]
    pub fn serves(&self, env: &Env, key: Vec<String>, epoch: f64) -> Result<bool> {
        self.0.serves(key, epoch as u64).or_throw(env)
    }

    #[napi]
    pub fn is_ready(&self, env: &Env) -> Result<bool> {
        self.0.is_ready().or_throw(env)
    }

    #[napi]
    pub fn ready(&self, env: &Env) -> Result<Call> {
        Call::of(env, self.0.ready())
    }

    #[napi]
    pub fn ranges<'env>(&self, env: &'env Env) -> Result<Unknown<'env>> {
        to_node(env, self.0.ranges().or_throw(env)?)
    }

    #[napi]
    pub fn changes(&self, env: &Env) -> Result<Stream> {
        self.0.changes().map(Stream).or_throw(env)
    }

    #[napi]
    pub fn forwarder(&self, env: &Env, options: String) -> Result<Forwarder> {
        self.0.forwarder(&options).map(Forwarder).or_throw(env)
    }

    #[napi]
    pub fn leave(&self, env: &Env) -> Result<Call> {
        Call::of(env, self.0.leave())
    }
}

#[napi]
pub struct Stream(watchd_binding::Stream);

#[napi]
impl Stream {
    #[napi]
    pub fn next(&self, env: &Env) -> Result<Call> {
        Call::of(env, self.0.next())
    }

    #[napi]
    pub fn close(&self) {
        self.0.close();
    }
}

#[napi]
pub struct Load(pub(crate) watchd_binding::Load);

#[napi]
impl Load {
    #[napi]
    pub fn key(&self) -> Vec<String> {
        self.0.key.clone()
    }

    #[napi]
    pub fn resolve(&self, value: &[u8], snapshot: String) {
        self.0.resolve(value, snapshot);
    }

    #[napi]
    pub fn reject(&self, message: String) {
        self.0.reject(message);
    }
}

#[napi]
pub struct Forwarder(watchd_binding::Forwarder);

#[napi]
impl Forwarder {
    #[napi]
    pub fn deliver(&self, env: &Env, head: String, body: &[u8]) -> Result<Stream> {
        self.0.deliver(&head, body.to_vec()).map(Stream).or_throw(env)
    }
}
