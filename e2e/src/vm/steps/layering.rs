//! The step `layered-package`: a package that the host has layered with rpm-ostree, and what later
//! steps expect of it. No other tool can layer one, so elsewhere this does nothing.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Scene, take_over};
use crate::vm::admin::POOL;
use crate::vm::guest::Guest;
use crate::vm::registry;
use crate::{Run, require, tools, wait_for};

const PACKAGE: &str = "greeting";
const PACKAGE_FILE: &str = "repository/noarch/greeting-1-1.noarch.rpm";
const PACKAGED: &str = "/usr/share/packaged";

/// The guest's copy, which also tells later steps that this one has run.
const UPLOADED: &str = "/var/opt/greeting.rpm";

pub fn refuse_until_the_image_has_it(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    if guest.tool()? != "rpm-ostree" {
        println!("This host has no rpm-ostree to layer a package with.");
        return Ok(());
    }

    // It stays pending, which saves a reboot.
    guest.write(UPLOADED, fs::read(scene.trees.join(PACKAGE_FILE))?)?;
    guest.run(&format!(
        "rpm-ostree install --cache-only --idempotent {UPLOADED}"
    ))?;
    let pending = first_deployment(guest)?;

    take_over::enable_paused(scene)?;
    admin.wait_for_daemon("the refusal", || {
        require(admin.guest_failure()?["kind"] == "Refused", "there is none")
    })?;
    wait_for("the status to follow", || expect_named(scene, "status"))?;
    expect_named(scene, "plan")?;

    let afterwards = first_deployment(guest)?;
    ensure!(
        afterwards["id"] == pending["id"],
        "the pending deployment has become {afterwards}"
    );

    let base = push_base_with_package(scene)?;
    admin.configure(json!({"baseImage": base}))
}

/// The package is there, and comes from the image.
pub fn expect_dropped(scene: &Scene) -> Result<()> {
    expect_layered(&scene.guest, false)
}

pub fn expect_restored(scene: &Scene) -> Result<()> {
    expect_layered(&scene.guest, true)
}

fn expect_layered(guest: &Guest, should_be: bool) -> Result<()> {
    let was_never_layered = guest.expect_absent(UPLOADED).is_ok();
    if was_never_layered {
        return Ok(());
    }

    let requested = first_deployment(guest)?["requested-local-packages"].to_string();
    ensure!(
        requested.contains(PACKAGE) == should_be,
        "the layered packages are {requested}"
    );
    guest.expect_file(PACKAGED, "packaged")
}

fn expect_named(scene: &Scene, command: &str) -> Result<()> {
    let outcome = scene.admin.laminate(&[command, POOL]).outcome()?;
    let said = outcome.stdout + &outcome.stderr;
    ensure!(
        said.contains(PACKAGE),
        "`laminate {command}` does not name the package:\n{said}"
    );
    Ok(())
}

fn first_deployment(guest: &Guest) -> Result<Value> {
    let status: Value = serde_json::from_str(&guest.run("rpm-ostree status --json")?)?;
    Ok(status["deployments"][0].clone())
}

/// The guest has no dnf, so this machine's rpm installs the package in one more layer of the base.
fn push_base_with_package(scene: &Scene) -> Result<String> {
    let admin = &scene.admin;
    let base = registry::reference(registry::BASE);
    let tree = admin.sandbox.subdir("with-package")?;
    let archive = tree.with_extension("tar");

    admin
        .command("crane", &["export", &base])
        .arg(&archive)
        .run()?;
    tar("-xf", &archive, &tree, "usr/share/rpm")?;

    let mut rpm = tools::command("rpm");
    rpm.args(["--install", "--nodeps", "--dbpath=/usr/share/rpm"]);
    rpm.arg("--root").arg(&tree);
    rpm.arg(scene.trees.join(PACKAGE_FILE)).run()?;

    let with_package = registry::reference("os:with-package");
    tar("-cf", &archive, &tree, "usr")?;
    admin
        .command("crane", &["append", "--base", &base])
        .args(["--new_tag", &with_package, "--new_layer"])
        .arg(archive)
        .run()?;
    Ok(with_package)
}

/// Extracts (`-xf`) or archives (`-cf`) one directory of `tree`.
fn tar(operation: &str, archive: &Path, tree: &Path, directory: &str) -> Result<()> {
    let mut tar = tools::command("tar");
    tar.arg(operation).arg(archive);
    tar.arg("-C").arg(tree);
    tar.arg(directory).run()?;
    Ok(())
}
