//! Hosts as people have them: what is found before the first reboot, and what a restore leaves.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::watch::NodeWatch;
use laminate_e2e::{Lab, Layer, Run, data_url, files_config, kubelet, tools, wait_until};
use serde_json::json;

use crate::{assert_has, doctor_says, ignition, live, roll_out};

#[test]
fn doctor_names_what_a_node_would_refuse_while_nothing_is_disturbed() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let watch = NodeWatch::start(&lab.api);
    fs::write(node.path("/etc/fstab"), "LABEL=boot /boot ext4\n")?;

    an_append_that_would_drop_a_line_is_named(&lab)?;
    a_unit_that_does_not_exist_is_named(&lab)?;
    a_sound_node_is_warned_of_having_no_boot_fallback(&lab)?;

    assert!(watch.seen().ever_cordoned.is_empty());
    assert_eq!(node.boots(), 1);
    assert_eq!(node.text("/etc/fstab").unwrap(), "LABEL=boot /boot ext4\n");
    Ok(())
}

fn an_append_that_would_drop_a_line_is_named(lab: &Lab) -> Result<()> {
    let mount = data_url("nfs:/a /var/a nfs\n");
    let append = json!({"path": "/etc/fstab", "append": [{"source": mount}]});
    let config = ignition("50-a", json!({"storage": {"files": [append]}}));
    lab.api.apply("machineconfigs", &config)?;
    doctor_says(lab, "pool worker", "--paused")?;

    lab.laminate(&["enable", "worker", "--paused"]).run()?;

    let words = "appends to /etc/fstab, which would drop 1 line";
    let finding = doctor_says(lab, "node node-1", words)?;
    assert_eq!(finding["ok"], false);
    lab.expect("ConfigWarnings", "declare a mount unit")?;

    lab.api.delete("machineconfigs", "50-a")
}

fn a_unit_that_does_not_exist_is_named(lab: &Lab) -> Result<()> {
    lab.configure(json!({"rollout": {"healthyUnits": ["kubelet.service", "typo.service"]}}))?;

    let words = "typo.service, which neither this host nor the image has";
    doctor_says(lab, "node node-1", words)?;
    Ok(())
}

fn a_sound_node_is_warned_of_having_no_boot_fallback(lab: &Lab) -> Result<()> {
    lab.configure(json!({"rollout": {"healthyUnits": ["kubelet.service"]}}))?;

    let words = "ostree; can pull; refuses nothing; has no boot fallback";
    let finding = doctor_says(lab, "node node-1", words)?;
    assert_eq!(finding["ok"], true);
    assert_eq!(finding["warning"], true);
    Ok(())
}

#[test]
fn a_pool_without_nodes_and_a_node_that_is_not_ready_are_mentioned() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    lab.take_over(json!({}))?;

    an_empty_pool_is_mentioned(&lab)?;
    a_node_that_is_not_ready_is_mentioned(&lab)
}

fn an_empty_pool_is_mentioned(lab: &Lab) -> Result<()> {
    lab.expect("ConfigWarnings", "selects no node")?;

    let status = lab.laminate(&["status", "worker", "--wait"]).outcome()?;
    assert_has(&status.stderr, "selects no node");

    let finding = doctor_says(lab, "pool worker", "selects no node")?;
    assert_eq!(finding["warning"], true);
    Ok(())
}

fn a_node_that_is_not_ready_is_mentioned(lab: &Lab) -> Result<()> {
    lab.add_node(&kubelet::node("node-1"))?;
    wait_until("the node", || {
        Ok(lab.annotation("node-1", "mco/state")? == "Done")
    })?;

    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    lab.api.patch("nodes", "node-1/status", &not_ready)?;

    wait_until("status to say so", || {
        let status = lab.laminate(&["status", "worker"]).run()?;
        Ok(status.contains("it is not Ready"))
    })?;
    let finding = doctor_says(lab, "node node-1", "it is not Ready")?;
    assert_eq!(finding["ok"], false);
    Ok(())
}

#[test]
fn on_k3s_kubelet_service_means_its_own_unit() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let k3s_unit = node.path("/etc/systemd/system/k3s-agent.service");
    fs::write(k3s_unit, "[Service]\n")?;
    fs::remove_file(node.path("/usr/lib/systemd/system/kubelet.service"))?;

    let whiteout = Layer::default().file("/usr/lib/systemd/system/.wh.kubelet.service", 0o644, "");
    let tag = lab.registry.reference("os/k3s:1");
    let base = lab.registry.push_layer(&lab.base.pinned, &whiteout, &tag)?;
    lab.take_over(json!({
        "baseImage": base,
        "rollout": {"healthyUnits": ["kubelet.service"], "nodeTimeout": "1m"},
    }))?;

    lab.write_files("50-a", &[("/etc/kubernetes/credential-providers/a", "x")])?;
    lab.settle("worker")?;

    assert_has(&node.commands(), "systemctl restart k3s-agent.service");
    assert_eq!(node.boots(), 2);
    Ok(())
}

#[test]
fn a_restore_brings_back_the_origin_and_leaves_nothing() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let origin = "[origin]\nrefspec=fedora:fedora/x86_64/coreos/stable\n";
    fs::write(origin_file(node)?, origin)?;
    fs::create_dir_all(node.path("/var/lib"))?;
    let zincati_mask = node.path("/etc/systemd/system/zincati.service");
    symlink("/dev/null", zincati_mask)?;
    let paths_before = writable_paths(node)?;

    lab.take_over(live(&["/etc/site", "/usr/local"]))?;
    // The base has no such timer, and a later one may.
    let timer_mask = node.path("/etc/systemd/system/bootc-fetch-apply-updates.timer");
    assert!(timer_mask.is_symlink());

    let files = [("/etc/site/new/a", "1"), ("/usr/local/share/site/a", "1")];
    lab.write_files("50-a", &files)?;
    lab.settle("worker")?;
    roll_out(&lab, &files_config("50-a", "worker", &[("/etc/b", "1")]))?;

    lab.laminate(&["disable", "worker", "--restore", "--timeout", "150s"])
        .run()?;

    let origin = fs::read_to_string(origin_file(node)?)?;
    assert_has(&origin, "refspec=fedora:fedora/x86_64/coreos/stable");
    assert_eq!(writable_paths(node)?, paths_before);
    Ok(())
}

/// Where ostree records what the booted deployment follows.
fn origin_file(node: &Machine) -> Result<PathBuf> {
    let booted = node.sysroot.booted()?;
    let deployment = node.sysroot.deployment(&booted);
    Ok(deployment.with_added_extension("origin"))
}

fn writable_paths(node: &Machine) -> Result<BTreeSet<String>> {
    let listing = tools::command("find")
        .args(["etc", "var/lib", "var/usrlocal"])
        .current_dir(&node.root)
        .run()?;
    Ok(listing.lines().map(str::to_owned).collect())
}
