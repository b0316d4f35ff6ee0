//! Decisions, as pure functions of what was observed.

pub mod changes;
pub mod diff;
pub mod disruption;
pub mod health;
pub mod history;
pub mod kernel_line;
pub mod kubelet;
pub mod layering;
pub mod retention;
pub mod rollout;
