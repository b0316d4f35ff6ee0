//! laminate's lab: real servers in a directory that is removed afterwards. `docs/development.md` describes it.

pub mod api;
pub mod base;
pub mod control_plane;
pub mod kubelet;
mod lab;
pub mod node;
pub mod objects;
pub mod pki;
pub mod process;
pub mod registry;
mod sandbox;
pub mod story;
pub mod tools;
pub mod vm;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use api::Api;
pub use base::{Base, Layer};
pub use control_plane::ControlPlane;
pub use lab::{Lab, Options, role};
pub use objects::{annotation, condition, data_url, files_config, holds, machine_config, merge};
pub use process::Process;
pub use registry::Registry;
pub use sandbox::Sandbox;
pub use tools::Run;
pub use wait::{PATIENCE, wait_for, wait_until, wait_within};

/// Where the lab installs laminate.
pub const NAMESPACE: &str = "laminate";

/// Locks even after a panic, so that a failed test still cleans up.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
