//! laminate builds bootable OS images from MachineConfigs and rolls them out to nodes.
//!
//! The product is the `laminate` command; this library only gives it an entry point.
//! `docs/architecture.md` maps the modules. Each imports only those listed after it.

mod cli;

mod apiserver;
mod controller;
mod daemon;

mod install;

mod build;

mod host;

mod cluster;

mod registry;

// From here down nothing knows of async, the network or the clock.
mod plan;

mod image;

mod config;

mod api;

#[cfg(test)]
mod released;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

pub use cli::run;
