//! A rendered config and facts about the image below → a layer and a manifest.

mod accounts;
pub mod archive;
pub mod bootable;
pub mod built;
pub mod facts;
pub mod layer;
pub mod manifest;
pub mod record;
pub mod scan;
pub mod sshd;
mod sysusers;
#[cfg(test)]
pub mod tests;
mod units;
mod view;

/// The config cannot go on this base. Trying again will not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(pub String);
