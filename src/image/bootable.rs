//! Tells whether an image has a kernel, so that one which cannot boot reaches no node.
//!
//! The controller asks an image's facts, and a node asks its tree.

use super::facts::Facts;
use crate::config::paths;

/// The directories that ostree and bootc take a kernel from. The first has one for each version.
pub const KERNEL_DIRECTORIES: [&str; 4] = [
    "/usr/lib/modules",
    "/usr/lib/ostree-boot",
    "/boot",
    "/boot/EFI/Linux",
];

pub const NO_KERNEL: &str = "it has no kernel at /usr/lib/modules/VERSION/vmlinuz, \
    so no node could boot it; use a bootable base";

/// Whether a file of this name, in one of [`KERNEL_DIRECTORIES`], is a kernel.
pub fn is_kernel(name: &str) -> bool {
    name.starts_with("vmlinuz") || name.ends_with(".efi")
}

pub fn has_kernel(facts: &Facts) -> bool {
    let mut files = KERNEL_DIRECTORIES
        .iter()
        .flat_map(|directory| facts.beneath(directory));

    files.any(|(path, _)| is_kernel(paths::file_name(path)))
}
