//! Container builds.

pub mod inputs;
pub mod recipe;
