//! A request's parameters. One that is misspelt or repeated is refused, never ignored.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::Duration;

use axum::http::Uri;
use percent_encoding::percent_decode_str;
use tonic::Status;
use watchd_sdk::{KeyValues, Selection};

use super::shard;
use crate::arguments::{Extras, parse_duration, parse_key};
use crate::reads::{check_table_count, status_of};
use crate::scope::Scope;

const TIMEOUT_DEFAULT: Duration = Duration::from_secs(30);
const TIMEOUT_MAX: Duration = Duration::from_secs(600);

pub struct Query<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

fn decode(text: &str) -> Result<Cow<'_, str>, Status> {
    if !text.contains(['+', '%']) {
        return Ok(text.into());
    }
    let text = text.replace('+', " ");
    let decoded = percent_decode_str(&text).decode_utf8();
    let decoded = decoded.map_err(|_| Status::invalid_argument("a parameter is not UTF-8"))?;
    Ok(decoded.into_owned().into())
}

impl<'a> Query<'a> {
    pub fn of(uri: &'a Uri, known: &[&str]) -> Result<Self, Status> {
        Self::with_form(uri, "", known)
    }

    /// The parameters of the URL, and those of a request's body, which are written in the same way.
    pub fn with_form(uri: &'a Uri, form: &'a str, known: &[&str]) -> Result<Self, Status> {
        let pairs = uri.query().unwrap_or_default().split('&').chain(form.trim_ascii().split('&'));
        let pairs = pairs.filter(|pair| !pair.is_empty());
        let pair = |pair: &'a str| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            match decode(name)? {
                name if known.contains(&&*name) => Ok((name, decode(value)?)),
                name => Err(Status::invalid_argument(format!(
                    "there is no parameter {name:?}: this route takes {}",
                    if known.is_empty() { "none".into() } else { known.join(", ") }
                ))),
            }
        };
        pairs.map(pair).collect::<Result<_, _>>().map(Self)
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(given, _)| given == name).map(|(_, value)| &**value)
    }

    pub fn optional<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Status> {
        let mut values = self.all(name);
        match [values.next(), values.next()] {
            [None, _] => Ok(None),
            [Some(value), None] => parse(value)
                .map(Some)
                .map_err(|why| Status::invalid_argument(format!("{name}: {why}"))),
            _ => Err(Status::invalid_argument(format!("give {name} only once"))),
        }
    }

    pub fn required<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, Status> {
        let missing = || Status::invalid_argument(format!("the parameter {name} is missing"));
        self.optional(name, parse)?.ok_or_else(missing)
    }

    pub fn scope(&self) -> Result<Scope, Status> {
        let bound = |name| self.optional(name, parse_key);
        let all = |name| self.all(name).map(str::to_owned).collect();
        Ok(Scope {
            from: bound("from")?,
            to: bound("to")?,
            prefix: bound("prefix")?,
            conditions: all("where"),
            nulls: all("where-null"),
            columns: all("columns"),
        })
    }

    pub fn selection(&self) -> Result<Selection, Status> {
        self.scope()?.select_one(&self.required("table", str::parse::<String>)?).map_err(status_of)
    }

    pub fn selections(&self) -> Result<Vec<Selection>, Status> {
        let extras = Extras { patch: self.flag("patch")?, old: self.flag("old")? };
        let tables = Vec::from_iter(self.all("table"));
        check_table_count(tables.len())?;
        let mut selections = self.scope()?.select(&tables).map_err(status_of)?;
        shard::apply(self.all("shard"), &mut selections)
            .map_err(|why| Status::invalid_argument(format!("shard: {why}")))?;
        Ok(selections.into_iter().map(|selection| extras.add_to(selection)).collect())
    }

    pub fn keys(&self) -> Result<Vec<KeyValues>, Status> {
        let keys = self.all("key").map(|key| parse_key(key).map(KeyValues::from));
        keys.collect::<Result<_, _>>()
            .map_err(|why| Status::invalid_argument(format!("key: {why}")))
    }

    pub fn flag(&self, name: &str) -> Result<bool, Status> {
        let flag = |value: &str| match value {
            "" | "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err("expected true or false"),
        };
        Ok(self.optional(name, flag)?.unwrap_or(false))
    }

    pub fn timeout(&self) -> Result<Duration, Status> {
        let bounded = |value: &str| match parse_duration(value)? {
            timeout if timeout.is_zero() || timeout > TIMEOUT_MAX => {
                Err(format!("it must be above zero, and at most {TIMEOUT_MAX:?}"))
            }
            timeout => Ok(timeout),
        };
        Ok(self.optional("timeout", bounded)?.unwrap_or(TIMEOUT_DEFAULT))
    }
}
