//! A description of the host as it was before laminate. `take_over` records it, and `leaving`
//! checks that a restore returns the host to it.

use std::fs;

use anyhow::{Result, ensure};

use super::Scene;
use crate::{Run, tools};

const DESCRIBE: &str = include_str!("../../../templates/describe-host.sh");
const BEFORE: &str = "host-before";

pub fn record(scene: &Scene) -> Result<()> {
    let description = scene.guest.run(DESCRIBE)? + "\n";
    scene.admin.sandbox.write(BEFORE, description)?;
    Ok(())
}

pub fn expect_restored(scene: &Scene) -> Result<()> {
    let sandbox = &scene.admin.sandbox;
    let before = sandbox.dir().join(BEFORE);
    let after = sandbox.write("host-after", scene.guest.run(DESCRIBE)? + "\n")?;

    let diff = tools::command("diff").arg(&before).arg(&after).outcome()?;
    let difference = diff.stdout;
    ensure!(
        fs::read(before)? == fs::read(after)?,
        "the host is not as it was:\n{difference}"
    );
    Ok(())
}
