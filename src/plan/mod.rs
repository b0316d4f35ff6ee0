//! Decisions, as pure functions of what was observed.

pub mod compare;
pub mod disruption;
pub mod history;
pub mod retention;
pub mod rollout;
