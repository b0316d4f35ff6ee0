//! laminate's lab: real servers in a directory that is removed afterwards. `docs/development.md` describes it.

pub mod api;
pub mod base;
pub mod bench;
pub mod chaos;
pub mod cluster;
pub mod control_plane;
pub mod kubelet;
mod lab;
mod network;
pub mod node;
pub mod objects;
pub mod pki;
pub mod process;
pub mod proxy;
mod real_node;
pub mod registry;
mod sandbox;
pub mod story;
pub mod tools;
pub mod vm;
mod wait;
pub mod watch;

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
pub use wait::{PATIENCE, require, wait_for, wait_until, wait_within};

/// Where the lab installs laminate.
pub const NAMESPACE: &str = "laminate";

/// A role's metrics.
pub fn scrape(address: &str) -> anyhow::Result<String> {
    let mut stream = std::net::TcpStream::connect(address)?;
    std::io::Write::write_all(&mut stream, b"GET /metrics HTTP/1.0\r\n\r\n")?;
    Ok(std::io::read_to_string(stream)?)
}

/// Numbers that look random, and are the same for a seed.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }
}

/// Locks even after a panic, so that a failed test still cleans up.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
