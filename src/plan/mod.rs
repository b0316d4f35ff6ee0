//! Every decision, as a synchronous function from values to values.
//!
//! The controller, the daemon, the host's guard, `laminate plan` and the simulation all call these.
//! Nothing here reads the clock, a file or the network: the time is an argument like any other.

// The controller.
pub mod after;
pub mod build;
pub mod cluster_key;
pub mod collection;
pub mod content;
pub mod drain;
pub mod failed_build;
pub mod handover;
pub mod history;
pub mod image_task;
pub mod inputs;
pub mod membership;
pub mod mode;
pub mod ownership;
pub mod pool;
pub mod probe;
pub mod publish;
pub mod release;
pub mod retention;
pub mod rollout;
pub mod settle;
pub mod target_check;

// A node.
pub mod daemon;
pub mod health;
pub mod host;
pub mod kernel_line;
pub mod kubelet;
pub mod layering;

// Two images.
pub mod changes;
pub mod diff;
pub mod disruption;
pub mod packages;

#[cfg(test)]
mod simulation;
