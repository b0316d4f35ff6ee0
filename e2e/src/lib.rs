//! laminate's lab: real servers in a directory that is removed afterwards.
//!
//! Start at [`Lab`], which puts a [`ControlPlane`], a [`Registry`] and some [`node::Machine`]s in a
//! [`Sandbox`], and installs laminate there. The tests in `e2e/tests` use it, and so do the longer
//! runs: [`story`], [`chaos`], [`upgrade`] and [`bench`]. [`cluster`] and [`vm`] have real kubelets
//! instead. `docs/development.md` says what is real and what is imitated.

pub mod api;
pub mod base;
pub mod bench;
pub mod chaos;
pub mod cluster;
pub mod control_plane;
pub mod corpus;
pub mod exits;
pub mod kubelet;
mod lab;
mod network;
pub mod node;
pub mod objects;
pub mod packages;
pub mod pki;
pub mod process;
pub mod prometheus;
pub mod proxy;
pub mod quirks;
mod real_node;
pub mod registry;
pub mod relay;
mod roles;
mod sandbox;
mod shell;
pub mod story;
pub mod tools;
pub mod upgrade;
pub mod vm;
mod wait;
pub mod watch;

use std::io::Write;
use std::net::TcpStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use api::Api;
pub use base::{Base, Layer};
pub use control_plane::ControlPlane;
pub use lab::{Lab, Options};
pub use objects::{annotation, condition, data_url, files_config, holds, machine_config, merge};
pub use process::Process;
pub use registry::Registry;
pub use roles::role;
pub use sandbox::{Sandbox, with_hosts};
pub use tools::Run;
pub use wait::{PATIENCE, require, wait_for, wait_until, wait_within};

/// Where the lab installs laminate.
pub const NAMESPACE: &str = "laminate";

/// A role's metrics.
pub fn scrape(address: &str) -> anyhow::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;

    Ok(std::io::read_to_string(stream)?)
}

/// Numbers that look random, and are the same for a seed.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        // A linear congruential generator, with Knuth's constants. Its high bits are the good ones.
        const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
        const INCREMENT: u64 = 1_442_695_040_888_963_407;

        self.0 = self.0.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT);
        (self.0 >> 33) as usize % limit
    }

    /// True about once in this many calls.
    pub fn one_in(&mut self, calls: usize) -> bool {
        self.below(calls) == 0
    }

    /// Removes any one of `items`, which must not be empty.
    pub fn take<T>(&mut self, items: &mut Vec<T>) -> T {
        items.swap_remove(self.below(items.len()))
    }
}

/// Locks even after a panic, so that a failed test still cleans up.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
