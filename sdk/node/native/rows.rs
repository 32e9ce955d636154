//! Rows, which cross to JavaScript only when they are read.

use napi::bindgen_prelude::*;
use napi_derive::napi;
use watchd_binding::Row;

use crate::row_text::text_of;
use crate::values::OrThrow;

/// How many rows an iteration decodes at a time.
const BATCH_ROWS: usize = 256;

#[napi]
pub struct Rows(pub(crate) watchd_binding::Rows);

#[napi]
impl Rows {
    /// A key of one column is a safe integer or a string, which cost less to pass.
    #[napi]
    pub fn get(&self, env: &Env, key: Either3<i64, String, Vec<String>>) -> Result<Option<String>> {
        let key = match key {
            Either3::A(number) => vec![number.to_string()],
            Either3::B(value) => vec![value],
            Either3::C(values) => values,
        };
        Ok(self.0.get(key).or_throw(env)?.map(text_of))
    }

    #[napi]
    pub fn find(&self, env: &Env, column: String, value: String) -> Result<Vec<String>> {
        Ok(self.0.find(&column, &value).or_throw(env)?.map(text_of).collect())
    }

    #[napi]
    pub fn prefixed(&self, env: &Env, prefix: Vec<String>) -> Result<Vec<String>> {
        Ok(self.0.prefixed(prefix).or_throw(env)?.map(text_of).collect())
    }

    #[napi]
    pub fn count(&self) -> f64 {
        self.0.iter().count() as f64
    }

    #[napi]
    pub fn batches(&self) -> Batches {
        Batches(Vec::from_iter(self.0.iter().cloned()).into_iter())
    }
}

#[napi]
pub struct Batches(std::vec::IntoIter<Row>);

#[napi]
impl Batches {
    /// Empty at the end.
    #[napi]
    pub fn take(&mut self) -> Vec<String> {
        self.0.by_ref().take(BATCH_ROWS).map(|row| text_of(&row)).collect()
    }
}
