//! The scenarios: who takes part in each, and its faults as a function of the seed.

pub mod catalog;
pub mod generator;
mod mixer;
mod steps;
