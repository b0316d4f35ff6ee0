//! Decisions, as pure functions of what was observed.

pub mod changes;
pub mod diff;
pub mod disruption;
pub mod history;
pub mod retention;
pub mod rollout;
