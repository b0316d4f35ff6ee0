//! The last steps: `restore` gives the node back, and `uninstall` takes laminate out of the
//! cluster.

use anyhow::{Result, ensure};

use super::{Scene, layering, original};
use crate::vm::admin::POOL;
use crate::{Run, wait_for, wait_until};

pub fn restore(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    admin.follow(&["disable", POOL, "--restore"])?;
    admin.expect_guest_in_service()?;

    wait_for("the daemon to remove its state", || {
        guest.expect_absent("/var/lib/laminate")
    })?;
    original::expect_restored(scene)?;
    layering::expect_restored(scene)?;

    // Where the image lacks this file, systemd-sysusers makes it at boot, and Debian's policy
    // gives it the label of /etc/shadow.
    guest.run("restorecon -i /etc/.pwd.lock")?;
    guest.expect_right_labels()
}

pub fn uninstall(scene: &Scene) -> Result<()> {
    let admin = &scene.admin;
    // After a restore, this does nothing.
    admin.follow(&["disable", POOL])?;
    admin.laminate(&["uninstall"]).run()?;

    wait_until("laminate's pods to end", || {
        Ok(admin.api.list("pods")?.is_empty())
    })?;
    let definition = admin
        .api
        .find("customresourcedefinitions", "layeredpools.laminate.dev")?;
    ensure!(
        definition.is_none(),
        "the LayeredPool's definition is still there"
    );

    let metadata = admin.guest_node()?["metadata"].take();
    let marks = format!("{} {}", metadata["labels"], metadata["annotations"]);
    ensure!(
        !marks.contains("laminate.dev"),
        "the Node is still marked: {marks}"
    );
    admin.expect_guest_in_service()
}
