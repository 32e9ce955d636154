//! Rows, which become JavaScript's objects only when they are read.

use napi::bindgen_prelude::*;
use napi_derive::napi;
use watchd_binding::Row;

use crate::values::{OrThrow, list, row_to_node};

/// How many rows an iteration decodes at a time.
const BATCH_ROWS: usize = 256;

#[napi]
pub struct Rows(pub(crate) watchd_binding::Rows);

#[napi]
impl Rows {
    /// A key of one column is a string, which costs less to pass.
    #[napi]
    pub fn get<'env>(
        &self,
        env: &'env Env,
        key: Either<String, Vec<String>>,
    ) -> Result<Unknown<'env>> {
        let key = match key {
            Either::A(value) => vec![value],
            Either::B(values) => values,
        };
        match self.0.get(key).or_throw(env)? {
            Some(row) => row_to_node(env, row),
            None => ().into_unknown(env),
        }
    }

    #[napi]
    pub fn find<'env>(
        &self,
        env: &'env Env,
        column: String,
        value: String,
    ) -> Result<Unknown<'env>> {
        list(env, self.0.find(&column, &value).or_throw(env)?.map(|row| row_to_node(env, row)))
    }

    #[napi]
    pub fn prefixed<'env>(&self, env: &'env Env, prefix: Vec<String>) -> Result<Unknown<'env>> {
        list(env, self.0.prefixed(prefix).or_throw(env)?.map(|row| row_to_node(env, row)))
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
    pub fn take<'env>(&mut self, env: &'env Env) -> Result<Unknown<'env>> {
        list(env, self.0.by_ref().take(BATCH_ROWS).map(|row| row_to_node(env, &row)))
    }
}
