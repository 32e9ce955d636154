//! Results and errors as JavaScript's values.

use napi::bindgen_prelude::*;
use watchd_binding::{Failure, Value};

use crate::handles::{Client, Group, Load, View};
use crate::row_text::text_of;
use crate::rows::Rows;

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
        Value::List(items) => {
            let items = items.into_iter().map(|item| to_node(env, item));
            items.collect::<Result<Vec<_>>>()?.into_unknown(env)
        }
        Value::Record(fields) => {
            let mut object = Object::new(env)?;
            fields
                .into_iter()
                .try_for_each(|(name, value)| object.set(name, to_node(env, value)?))?;
            Ok(object.to_unknown())
        }
        Value::Row(row) => text_of(&row).into_unknown(env),
        Value::Rows(rows) => Rows(rows).into_unknown(env),
        Value::Client(client) => Client(client).into_unknown(env),
        Value::View(view) => View { view, kept: String::new() }.into_unknown(env),
        Value::Group(group) => Group(group).into_unknown(env),
        Value::Load(load) => Load(load).into_unknown(env),
    }
}
