//! The step in which live changes do not wait for the host's tool, and lose the power before it has
//! staged them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Scene;
use crate::vm::admin::PATIENCE;
use crate::vm::qemu;
use crate::{annotation, require, wait_within};

const FILE: &str = "/etc/site/quick";
const TIMED_EDITS: usize = 5;

pub fn survive_power_cut(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    measure(scene)?;

    let known_boot = || anyhow::Ok(admin.guest_node()?["status"]["nodeInfo"]["bootID"].clone());
    let before = known_boot()?;
    edit(scene, "last")?;
    qemu::cut_power(&admin.sandbox)?;
    wait_within(PATIENCE, "the next boot", || {
        require(known_boot()? != before, "it has not come")
    })?;

    guest.expect_file(FILE, "last")?;
    guest.expect_absent(&format!("/usr{FILE}"))?;
    wait_for_deployment(scene, FILE, "last")?;
    admin.settle()
}

/// Until a clean reboot would start an image that has this in `/etc`.
pub fn wait_for_deployment(scene: &Scene, path: &str, text: &str) -> Result<()> {
    // The guest waits, since each new shell would take much of its one processor.
    scene.guest.run(&format!(
        "until grep -qsx '{text}' $(ostree admin --print-current-dir)/usr{path} && \
         ! ostree admin status | grep -q locked && \
         test ! -e /run/ostree/staged-deployment-locked; do sleep 10; done"
    ))?;
    Ok(())
}

/// Prints the figures of `docs/performance.md`.
fn measure(scene: &Scene) -> Result<()> {
    let boot = scene.guest.boot_id()?;

    let mut times = Vec::new();
    for number in 1..=TIMED_EDITS {
        times.push(edit(scene, &number.to_string())?);
    }
    times.sort();
    println!("== Edit to node Done, applied live: {times:.1?}");

    wait_for_deployment(scene, FILE, &TIMED_EDITS.to_string())?;
    if scene.guest.tool()? == "rpm-ostree" {
        println!("== rpm-ostree's own rebase: {:.1} s", last_rebase(scene)?);
    }

    ensure!(scene.guest.boot_id()? == boot, "the guest rebooted");
    Ok(())
}

/// Returns the time until the guest says that it is done.
fn edit(scene: &Scene, text: &str) -> Result<Duration> {
    let admin = &scene.admin;
    let before = annotation(&admin.guest_node()?, "mco/currentImage");

    admin.write_files("25-quick", &[(FILE, text)])?;
    let started = Instant::now();
    admin.wait_for_daemon("the edit to arrive", || {
        let current = annotation(&admin.guest_node()?, "mco/currentImage");
        require(current != before, "the guest is on the image before")
    })?;

    Ok(started.elapsed())
}

/// Seconds from the start of that transaction to its end, by the log of rpm-ostree's daemon.
fn last_rebase(scene: &Scene) -> Result<f64> {
    let log = scene.guest.run(
        "journalctl --boot --unit=rpm-ostreed --output=short-unix | grep -i 'txn Rebase' | tail -2",
    )?;

    let time_of = |line: &str| line.split(' ').next()?.parse::<f64>().ok();
    let start = log.lines().next().and_then(time_of);
    let end = log.lines().nth(1).and_then(time_of);

    let (start, end) = start
        .zip(end)
        .with_context(|| format!("no rebase in {log}"))?;
    Ok(end - start)
}
