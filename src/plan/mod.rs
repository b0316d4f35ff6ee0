//! Decisions, as pure functions of what was observed.

pub mod build;
pub mod changes;
pub mod diff;
pub mod disruption;
pub mod handover;
pub mod health;
pub mod history;
pub mod host;
pub mod inputs;
pub mod kernel_line;
pub mod kubelet;
pub mod layering;
pub mod mode;
pub mod retention;
pub mod rollout;
