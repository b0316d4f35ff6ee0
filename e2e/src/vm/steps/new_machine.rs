//! The step `new-machine`: a stock machine takes the guest's place. With the config that `laminate
//! ignition` prints, it reaches the pool's image before its kubelet starts, and then never reboots.
//!
//! The guest has no Ignition, so the step writes the config's files and enables its unit.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Scene;
use crate::objects::{self, items, text};
use crate::vm::admin::{PATIENCE, POOL};
use crate::vm::guest::{self, Guest};
use crate::vm::{join, qemu, registry};
use crate::{Run, annotation, holds, require, tools, wait_within};

const UNIT: &str = "laminate-first-boot.service";
const TOKEN: &str = "/etc/site/token";
/// No rule covers it.
const OWN_KEY: &str = "/etc/vpn-key";

pub fn join_with_no_reboot(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    if !qemu::can_replace_disk(&admin.sandbox) {
        println!("This disk cannot be made new, so the step is left out.");
        return Ok(());
    }

    let identity = join::read_identity(guest)?;
    replace_machine(scene)?;
    let config = edit_pool_and_print_config(scene)?;

    let stock_boot = wait_within(PATIENCE, "the new machine to boot", || guest.boot_id())?;
    provision(guest, &config, &identity)?;
    expect_kubelet_held_until_it_has_a_login(scene)?;

    let node = wait_within(PATIENCE, "its Node", || {
        let node = admin.guest_node()?;
        require(holds(&node, "Ready"), "it is not Ready").map(|()| node)
    })?;
    let boot = guest.boot_id()?;
    ensure!(boot != stock_boot, "it joined on the stock image");
    ensure!(
        node["status"]["nodeInfo"]["bootID"] == boot.as_str(),
        "its kubelet ran in an earlier boot"
    );
    guest.expect_arguments(&["lab.first=1", "lab.second"])?;
    guest.run("systemctl is-active site.service")?;
    guest.expect_absent("/var/lib/laminate-first-boot")?;
    guest.expect_absent(TOKEN)?;

    join::make_worker(&admin.api)?;
    admin.wait_for_daemon("its adoption", || {
        let image = annotation(&admin.guest_node()?, "mco/currentImage");
        require(!image.is_empty(), "it has no image yet")
    })?;
    admin.settle()?;

    ensure!(guest.boot_id()? == boot, "it rebooted after it had joined");
    guest.expect_file(TOKEN, "the pool's")?;
    guest.expect_file(OWN_KEY, "its own")?;

    // As in the step `restore`.
    guest.run("restorecon -i /etc/.pwd.lock")?;
    guest.expect_right_labels()
}

/// The old machine is gone, with its Node and its pods.
fn replace_machine(scene: &Scene) -> Result<()> {
    let admin = &scene.admin;
    qemu::replace_disk(&admin.sandbox)?;
    admin.api.delete("nodes", guest::NAME)?;

    let on_guest = format!("--field-selector=spec.nodeName={}", guest::NAME);
    let delete = ["delete", "pods", "--force", "--grace-period=0", &on_guest];
    admin.command("kubectl", &delete).run()?;
    Ok(())
}

/// No node runs this edit, so the target is ahead of the image that the machine starts from.
fn edit_pool_and_print_config(scene: &Scene) -> Result<Value> {
    let admin = &scene.admin;
    let keys = objects::secret("new-key", json!({guest::NAME: "its own"}));
    let own = json!({
        "nodeNames": [guest::NAME],
        "secrets": [{"path": OWN_KEY, "secret": "new-key"}],
    });

    admin.api.apply("secrets", &keys)?;
    admin
        .api
        .apply("nodeconfigs", &objects::node_config("new-key", own))?;
    admin.write_files("90-token", &[(TOKEN, "the pool's")])?;

    admin.laminate(&["enable", POOL]).run()?;
    admin.follow(&["status", POOL, "--wait"])?;
    admin.laminate(&["ignition", POOL]).json()
}

/// What Ignition would do with the config and a user's own, and systemd would start.
fn provision(guest: &Guest, config: &Value, identity: &str) -> Result<()> {
    add_skopeo(guest)?;
    join::prepare_again(guest, identity)?;

    for file in items(&config["storage"]["files"]) {
        let mode = file["mode"].as_u64().unwrap_or_default();
        let path = text(&file["path"]);

        guest.run(&format!("install -D -m {mode:o} /dev/null {path}"))?;
        guest.write(path, objects::file_contents(file)?)?;
    }
    for unit in items(&config["systemd"]["units"]) {
        let name = text(&unit["name"]);

        let path = format!("/etc/systemd/system/{name}");
        guest.write(&path, text(&unit["contents"]))?;
        guest.run(&format!("restorecon {path}; systemctl enable {name}"))?;
    }

    guest.run("sync; systemctl start --no-block kubelet.service")?;
    Ok(())
}

/// CoreOS has skopeo. The guest for plain ostree gets this machine's, with its libraries.
fn add_skopeo(guest: &Guest) -> Result<()> {
    const DIRECTORY: &str = "/usr/local/lib/skopeo";
    if guest.run("type -P skopeo").is_ok() {
        return Ok(());
    }

    let skopeo = tools::find("skopeo")?;
    let linked = tools::command("ldd").arg(&skopeo).run()?;
    let libraries = linked
        .split_whitespace()
        .filter(|word| word.starts_with('/'));

    let archive = guest.0.dir().join("skopeo.tar");
    let mut tar = tools::command("tar");
    tar.args(["--dereference", "--transform=s|.*/||", "-cf"]);
    tar.arg(&archive).arg(&skopeo).args(libraries).run()?;

    guest.run(&format!("mkdir -p {DIRECTORY} /etc/containers"))?;
    guest.run_with(&format!("tar -xm -C {DIRECTORY}"), &fs::read(archive)?)?;

    let start = format!("{DIRECTORY}/ld-linux-x86-64.so.2 --library-path {DIRECTORY}");
    let wrapper = format!("#!/bin/sh\nexec {start} {DIRECTORY}/skopeo \"$@\"\n");
    let policy = json!({"default": [{"type": "insecureAcceptAnything"}]});
    guest.write("/usr/local/bin/skopeo", wrapper)?;
    guest.write("/etc/containers/policy.json", policy.to_string())?;

    guest.run("chmod +x /usr/local/bin/skopeo; restorecon -R /var/usrlocal /etc/containers")?;
    Ok(())
}

/// The config holds no login, so the first pull fails.
fn expect_kubelet_held_until_it_has_a_login(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    wait_within(PATIENCE, "a failed pull", || {
        guest.run(&format!("journalctl -u {UNIT} | grep 'Trying again'"))
    })?;

    let kubelet = guest.run("systemctl show -P ActiveState kubelet.service")?;
    ensure!(kubelet == "inactive", "the kubelet is {kubelet}");

    let login = fs::read(registry::login_file(&admin.sandbox))?;
    guest.run("mkdir -p /etc/ostree")?;
    guest.write("/etc/ostree/auth.json", login)?;
    guest.run("restorecon -R /etc/ostree").map(drop)
}
