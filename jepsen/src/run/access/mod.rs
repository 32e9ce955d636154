//! A secured cluster, and the faults on its tokens and certificates.

mod callers;
pub mod credentials;
mod nemesis;
