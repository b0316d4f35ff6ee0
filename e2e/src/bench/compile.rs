//! The CPU time of a cold release build, which is what `cargo install` costs, beside that of the
//! released commit.

use std::path::Path;

use anyhow::Result;

use super::{Spender, cpu_seconds};
use crate::{Run, Sandbox, tools};

pub fn measure() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let released = sandbox.dir().join("released");
    tools::command(tools::repository().join("hack/released.sh"))
        .arg("source")
        .arg(&released)
        .run()?;

    let ours = build(tools::repository())?;
    let baseline = build(&released)?;

    println!("CPU time of a cold release build: {ours:.0} s");
    println!("    the released commit's: {baseline:.0} s");
    println!("    ratio {:.2}", ours / baseline);
    Ok(())
}

/// The seconds of CPU that it takes, without the downloads.
fn build(source: &Path) -> Result<f64> {
    let sandbox = Sandbox::new()?;
    let cargo = |args: &[&str]| {
        tools::command("cargo")
            .current_dir(source)
            .env("CARGO_TARGET_DIR", sandbox.dir().join("target"))
            .env("RUSTC_WRAPPER", "")
            .args(args)
            .run()
    };
    cargo(&["fetch", "--locked"])?;

    let before = cpu_seconds(std::process::id(), Spender::Children)?;
    cargo(&["build", "--release", "--locked"])?;

    Ok(cpu_seconds(std::process::id(), Spender::Children)? - before)
}
