//! Results, rows and errors as JavaScript's values.

use napi::bindgen_prelude::*;
use watchd_binding::{Column, Failure, Kind, Row, Typed, Value};

use crate::handles::{Client, Group, Load, View};
use crate::json::quote_long_numbers;
use crate::rows::Rows;

/// Any other integer is a `bigint`, whatever its value, so that a column has one type.
const NUMBER_TYPES: [&str; 3] = ["smallint", "integer", "oid"];

pub trait OrThrow<T> {
    fn or_throw(self, env: &Env) -> Result<T>;
}

impl<T> OrThrow<T> for watchd_binding::Result<T> {
    /// `src/errors.ts` makes an error of the right class from what is thrown.
    fn or_throw(self, env: &Env) -> Result<T> {
        self.or_else(|Failure { kind, message, owner }| {
            let mut error = env.create_error(Error::from_reason(message))?;
            error.set("watchdKind", kind)?;
            error.set("owner", owner)?;
            Err(error.to_unknown().into())
        })
    }
}

pub fn to_node(env: &Env, value: Value) -> Result<Unknown<'_>> {
    match value {
        Value::Null => Null.into_unknown(env),
        Value::Integer(number) => (number as f64).into_unknown(env),
        Value::Wide(number) => BigInt::from(number).into_unknown(env),
        Value::Text(text) => text.into_unknown(env),
        Value::Bytes(bytes) => Ok(BufferSlice::copy_from(env, bytes)?.to_unknown()),
        Value::List(items) => list(env, items.into_iter().map(|item| to_node(env, item))),
        Value::Record(fields) => {
            object(env, fields.into_iter().map(|(name, value)| (name, to_node(env, value))))
        }
        Value::Row(row) => row_to_node(env, &row),
        Value::Rows(rows) => Rows(rows).into_unknown(env),
        Value::Client(client) => Client(client).into_unknown(env),
        Value::View(view) => View(view).into_unknown(env),
        Value::Group(group) => Group(group).into_unknown(env),
        Value::Load(load) => Load(load).into_unknown(env),
    }
}

pub fn list<'env>(
    env: &'env Env,
    items: impl Iterator<Item = Result<Unknown<'env>>>,
) -> Result<Unknown<'env>> {
    items.collect::<Result<Vec<_>>>()?.into_unknown(env)
}

/// Its fields are defined and not assigned, since a column may be named `__proto__`.
fn object<'a, 'env>(
    env: &'env Env,
    fields: impl Iterator<Item = (&'a str, Result<Unknown<'env>>)>,
) -> Result<Unknown<'env>> {
    let property = |(name, value)| Ok(Property::new().with_utf8_name(name)?.with_value(&value?));
    let mut object = Object::new(env)?;
    object.define_properties(&fields.map(property).collect::<Result<Vec<_>>>()?)?;
    Ok(object.to_unknown())
}

pub fn row_to_node<'env>(env: &'env Env, row: &Row) -> Result<Unknown<'env>> {
    object(env, row.typed().map(|(column, value)| (&*column.name, cell(env, column, value))))
}

fn cell<'env>(env: &'env Env, column: &Column, value: Typed<'_>) -> Result<Unknown<'env>> {
    match value {
        Typed::Null => Null.into_unknown(env),
        Typed::Bool(value) => value.into_unknown(env),
        Typed::Integer(value)
            if NUMBER_TYPES.contains(&column.type_name.trim_end_matches("[]")) =>
        {
            value.into_unknown(env)
        }
        Typed::Integer(value) => i64n(value).into_unknown(env),
        Typed::Float(value) => value.into_unknown(env),
        Typed::Bytes(bytes) => Ok(BufferSlice::copy_from(env, bytes)?.to_unknown()),
        Typed::Text(Kind::Json, text) => {
            let json: Object = env.get_global()?.get_named_property("JSON")?;
            let parse: Function<String, Unknown> = json.get_named_property("parse")?;
            parse.call(quote_long_numbers(&text))
        }
        Typed::Text(_, text) => (&*text).into_unknown(env),
        Typed::Array(items) => list(env, items.into_iter().map(|item| cell(env, column, item))),
    }
}
