//! Sets `has_shared_data` if the test data lies beside the checkout.
//!
//! A test that reads that data is ignored without it, so that it never passes by doing nothing.

use std::path::Path;

/// Stands for all of the data. While it is missing, cargo looks again at every build.
const LANDMARK: &str = "../../shared/corpus/README.md";

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_shared_data)");
    println!("cargo::rerun-if-changed={LANDMARK}");

    if Path::new(LANDMARK).exists() {
        println!("cargo::rustc-cfg=has_shared_data");
    }
}
