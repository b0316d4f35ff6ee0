//! The packages of an image, from its own RPM or dpkg database.
//!
//! ```text
//! a layer's one pass ─► gather ─► rpm, dpkg ─► listing, kept in the facts ─► installed ─► spdx
//! ```
//!
//! A layer cannot tell which database the finished image uses. So `gather` reads every one that
//! passes, and [`installed`] looks up those that the image has in the end.

pub mod dpkg;
pub mod gather;
pub mod header;
mod installed;
pub mod listing;
mod rpm;
pub mod spdx;
#[cfg(test)]
pub mod tests;

use std::cmp::Ordering;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::installed::{Installed, Unknown, installed};

/// All of Debian has about as many.
const MAX_PACKAGES: usize = 100_000;
/// For a name, a version or an architecture. With the other limit, it bounds a listing.
const MAX_FIELD_BYTES: usize = 512;

/// What follows `kernel` in the names of the RPMs that are one.
const KERNEL_FLAVOURS: [&str; 7] = ["", "-16k", "-64k", "-default", "-rt", "-rt-64k", "-uek"];

/// Ordered by name first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub arch: String,
    pub manager: Manager,
    /// `[epoch:]version-release`.
    pub version: String,
    /// The source package, as the database spells it. Empty if it names none.
    pub source: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Manager {
    Rpm,
    Dpkg,
}

impl Package {
    /// Whether it is a kernel, or the package that stands for one. Modules and tools are not.
    pub fn is_kernel(&self) -> bool {
        let name = self.name.as_str();

        match self.manager {
            Manager::Rpm => {
                let flavour = name.trim_end_matches("-core").strip_prefix("kernel");
                flavour.is_some_and(|flavour| KERNEL_FLAVOURS.contains(&flavour))
            }
            Manager::Dpkg => name.starts_with("linux-image-") && !name.contains("-dbg"),
        }
    }

    /// RPM keeps each key that it trusts as a package, whose version is the key's ID.
    pub fn is_signing_key(&self) -> bool {
        self.manager == Manager::Rpm && self.name == "gpg-pubkey"
    }

    /// In the order of this package's manager.
    pub fn compare_version(&self, other: &Self) -> Ordering {
        let (own, other) = (self.version.as_str(), other.version.as_str());

        match self.manager {
            Manager::Rpm => rpm_version::rpm_evr_compare(own, other),
            Manager::Dpkg if own.is_ascii() && other.is_ascii() => {
                deb_version::compare_versions(own, other)
            }
            // Debian allows no such version, and the crate would panic.
            Manager::Dpkg => own.cmp(other),
        }
    }
}

impl Manager {
    /// The name of its database's file.
    fn file_name(self) -> &'static str {
        match self {
            Self::Rpm => "rpmdb.sqlite",
            Self::Dpkg => "status",
        }
    }
}

/// Collects what a database holds, within the limits. One bad entry spoils the list, since a
/// shorter one would pass for the truth.
fn collect(entries: impl Iterator<Item = Result<Package>>) -> Result<Vec<Package>> {
    let mut packages = Vec::new();

    for package in entries {
        let package = package?;
        let fields = [
            &package.name,
            &package.version,
            &package.arch,
            &package.source,
        ];

        ensure!(!package.name.is_empty(), "a package has no name");
        ensure!(
            fields.iter().all(|field| field.len() <= MAX_FIELD_BYTES),
            "a package's name or version is longer than {MAX_FIELD_BYTES} bytes"
        );
        ensure!(
            packages.len() < MAX_PACKAGES,
            "it has more than {MAX_PACKAGES} packages"
        );
        packages.push(package);
    }

    Ok(packages)
}
