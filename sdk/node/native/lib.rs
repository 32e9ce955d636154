//! `watchd.node`. Its types are in `src/native.ts`.

pub mod call;
pub mod handles;
mod json;
mod row_text;
pub mod rows;
mod values;
