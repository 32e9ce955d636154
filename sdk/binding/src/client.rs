//! A connection to a cluster.

use std::time::Duration;

use futures::TryStreamExt;
use watchd_sdk::{Cursor, Options};

use crate::handle::{Handle, Parent};
use crate::options::{ClientOptions, Table, WatchOptions, duration, parse};
use crate::process::Process;
use crate::{Call, Failure, Group, Result, Stream, Value, View, signals};

const ENDPOINT_DEFAULT: &str = "127.0.0.1:7400";
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(30);

pub struct Client {
    handle: Handle<watchd_sdk::Client>,
    timeout: Duration,
}

impl Client {
    pub fn connect(options: &str) -> Result<Call> {
        let given: ClientOptions = parse(options)?;
        let timeout = given.timeout.map_or(Ok(TIMEOUT_DEFAULT), |it| duration("timeout", it))?;
        let route = move |to: &str| given.routes.get(to).map_or(to, String::as_str).to_owned();
        let mut options = Options::default().timeout(timeout).route(route);
        if let Some(seconds) = given.read_timeout {
            options = options.read_timeout(duration("the read timeout", seconds)?);
        }
        options = given.tls_ca.into_iter().fold(options, Options::tls_ca);
        options = given.token.into_iter().fold(options, Options::token);
        let variable = std::env::var("WATCHD_ENDPOINT").ok().filter(|it| !it.is_empty());
        let endpoints = given.endpoints.or(variable).unwrap_or(ENDPOINT_DEFAULT.into());
        let process = Process::current()?;
        Ok(Call::new(process, async move {
            let handle = Parent::root(process).open(options.connect(&endpoints).await?);
            Ok(Value::Client(Self { handle, timeout }))
        }))
    }

    pub fn barrier(&self) -> Result<Call> {
        self.handle.call(async |client| Ok(client.barrier().await?.into()))
    }

    pub fn view(&self, tables: &str) -> Result<Call> {
        let selections = parse::<Vec<Table>>(tables)?.iter().map(Table::selection).collect();
        let parent = self.handle.as_parent()?;
        self.handle.call(async move |client| {
            Ok(Value::View(View(parent.open(client.untyped_view(selections).await?))))
        })
    }

    pub fn group(&self, options: &str) -> Result<Call> {
        let options = parse(options)?;
        let parent = self.handle.as_parent()?;
        let timeout = self.timeout;
        self.handle.call(async move |client| {
            Group::join(&client, options, &parent, timeout).await.map(Value::Group)
        })
    }

    pub fn watch(&self, options: &str) -> Result<Stream> {
        let WatchOptions { tables, after, patch, old } = parse(options)?;
        let selections = tables.iter().map(|table| {
            let selection = if patch { table.selection().patch() } else { table.selection() };
            if old { selection.old() } else { selection }
        });
        let cursor = after.map(|it| it.parse::<Cursor>()).transpose().map_err(Failure::invalid)?;
        let watch = self.handle.with(|client| match &cursor {
            Some(cursor) => Ok(client.resume(selections, cursor)?),
            None => Ok(client.watch(selections)?),
        })?;
        let names = Vec::from_iter(tables.into_iter().map(|table| table.name));
        let signals = watch
            .err_into()
            .and_then(move |signal| std::future::ready(signals::describe(signal, &names)));
        Ok(Stream::new(&self.handle.as_parent()?, signals))
    }

    pub fn metrics(&self) -> Result<String> {
        Ok(self.handle.get()?.metrics())
    }

    /// Closes all that was opened from it too.
    pub fn close(&self) {
        self.handle.close();
    }
}
