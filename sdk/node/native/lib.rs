//! `watchd.node`. Its types are in `src/native.ts`.

pub mod call;
pub mod handles;
mod json;
pub mod rows;
mod values;
