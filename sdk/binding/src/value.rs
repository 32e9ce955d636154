//! What a call gives, in a form that each host converts in one place.

use bytes::Bytes;
use watchd_sdk::{Epoch, Row, Version};

use crate::{Client, Group, Load, Rows, View};

pub enum Value {
    Null,
    Integer(u64),
    /// An integer that a JavaScript number may not hold.
    Wide(u64),
    Text(String),
    Bytes(Bytes),
    List(Vec<Value>),
    Record(Vec<(&'static str, Value)>),
    Row(Row),
    Rows(Rows),
    Client(Client),
    View(View),
    Group(Group),
    Load(Load),
}

impl Value {
    pub(crate) fn list(items: impl IntoIterator<Item: Into<Self>>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<Version> for Value {
    fn from(version: Version) -> Self {
        Self::Text(version.to_string())
    }
}

impl From<Epoch> for Value {
    fn from(epoch: Epoch) -> Self {
        Self::Integer(epoch.0)
    }
}

impl From<Row> for Value {
    fn from(row: Row) -> Self {
        Self::Row(row)
    }
}
