//! Makes the config layer from a rendered config, and puts it on top of an image.
//!
//! The image below is never unpacked. `scan` reads each of its layers once into `facts`. `layer`
//! places the config over those facts, and packs the result with a `record` of what it holds.
//! `manifest` then appends that layer. `packages` says what is installed in an image. Fetching and
//! pushing are left to the callers.

mod accounts;
pub mod archive;
pub mod bootable;
pub mod built;
mod error;
pub mod facts;
pub mod layer;
pub mod manifest;
pub mod own_record;
pub mod packages;
pub mod record;
pub mod scan;
pub mod sshd;
mod sysusers;
#[cfg(test)]
pub mod tests;
pub mod units;
mod view;

pub use self::error::Unfit;
