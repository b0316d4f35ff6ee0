//! What the daemon does to its host: live changes, drift, kernel arguments, full disks, and hosts
//! that it must leave alone. The order in which nodes change is in `rollouts`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::{Lab, Run, machine_config, tools, wait_until};
use serde_json::{Value, json};

use crate::{
    annotate, assert_has, file, ignition, live, roll_out, wait_for_reason, without_ostree_argument,
};

const SSH_KEYS: &str = "/home/core/.ssh/authorized_keys.d/ignition";
const SSHD_MASK: &str = "/etc/systemd/system/sshd.service";

#[test]
fn live_changes_touch_only_what_differs_and_survive_any_reboot() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    fs::write(node.path("/etc/resolv.conf"), "nameserver 192.0.2.1")?;
    lab.write_files("10-same", &[("/etc/same", "same")])?;
    lab.take_over(live_settings())?;
    let inodes_before = inodes_of_unchanged_files(node);
    let base_chrony = node.text("/etc/chrony.conf");

    a_mask_a_password_and_keys_arrive(&lab, node)?;
    the_mask_and_the_password_go(&lab, node)?;
    assert_eq!(inodes_of_unchanged_files(node), inodes_before);
    assert_eq!(node.boots(), 2);

    the_changes_survive_reboots(node)?;
    a_removal_survives_a_power_cut(&lab, node, base_chrony)?;
    a_restarted_kubelet_must_be_heard_from(&lab)?;
    a_failed_restart_undoes_the_whole_change(&lab, node)?;

    let resolver = node.text("/etc/resolv.conf").unwrap();
    assert_eq!(resolver, "nameserver 192.0.2.1");
    Ok(())
}

/// Nothing reboots, and a change to `/etc/broken` restarts a unit that does not exist.
fn live_settings() -> Value {
    let restart_missing = json!({
        "path": "/etc/broken",
        "actions": [{"type": "Restart", "restart": {"serviceName": "missing.service"}}],
    });

    let mut settings = live(&["/etc/chrony.conf", "/etc/same", "/usr/local/bin"]);
    let rules = &mut settings["disruption"];
    rules["files"].as_array_mut().unwrap().push(restart_missing);
    rules["units"] = json!([{"name": "sshd.service", "actions": [{"type": "None"}]}]);
    settings
}

fn inodes_of_unchanged_files(node: &Machine) -> [u64; 2] {
    ["/etc/resolv.conf", "/etc/same"].map(|path| node.path(path).metadata().unwrap().ino())
}

/// Two files and an SSH key, all of which hold `version`, with a password and a unit.
fn versioned_config(version: &str, password: Option<&str>, unit: Value) -> Value {
    let files = [
        file("/etc/chrony.conf", version, 0o600),
        file("/usr/local/bin/x.sh", version, 0o755),
    ];
    let user = json!({"name": "core", "sshAuthorizedKeys": [version], "passwordHash": password});
    let sections = json!({
        "storage": {"files": files},
        "passwd": {"users": [user]},
        "systemd": {"units": [unit]},
    });
    ignition("50-a", sections)
}

fn a_mask_a_password_and_keys_arrive(lab: &Lab, node: &Machine) -> Result<()> {
    let masked = json!({"name": "sshd.service", "mask": true});

    roll_out(lab, &versioned_config("v1", Some("$6$hash"), masked))?;

    assert!(node.path(SSHD_MASK).is_symlink());
    assert_has(&node.text("/etc/shadow").unwrap(), "core:$6$hash:");
    let keys = node.path(SSH_KEYS).metadata()?;
    assert_eq!(keys.mode() & 0o777, 0o600);
    assert_eq!(keys.uid(), 1000);
    Ok(())
}

fn the_mask_and_the_password_go(lab: &Lab, node: &Machine) -> Result<()> {
    let enabled = json!({"name": "sshd.service", "mask": false, "enabled": true});

    roll_out(lab, &versioned_config("v2", None, enabled))?;

    assert!(!node.path(SSHD_MASK).is_symlink());
    let wanted = node.path("/etc/systemd/system/multi-user.target.wants/sshd.service");
    assert!(wanted.is_symlink());
    assert_has(&node.text("/etc/shadow").unwrap(), "core:!");
    Ok(())
}

fn the_changes_survive_reboots(node: &Machine) -> Result<()> {
    for is_clean in [false, true] {
        wait_until("the revision to be staged for the next boot", || {
            Ok(node.sysroot.unlocked().is_some())
        })?;

        node.reboot(is_clean)?;

        assert_eq!(node.text("/etc/chrony.conf").unwrap(), "v2");
        assert_eq!(node.text("/usr/local/bin/x.sh").unwrap(), "v2");
        assert_eq!(node.text(SSH_KEYS).unwrap(), "v2\n");
    }
    Ok(())
}

/// The booted image now has x.sh, and would seed it again at every boot.
fn a_removal_survives_a_power_cut(
    lab: &Lab,
    node: &Machine,
    base_chrony: Option<String>,
) -> Result<()> {
    lab.api.delete("machineconfigs", "50-a")?;
    lab.settle("worker")?;

    node.reboot(false)?;

    assert_eq!(node.text("/etc/chrony.conf"), base_chrony);
    assert_eq!(node.text("/usr/local/bin/x.sh"), None);
    assert_eq!(node.text(SSH_KEYS), None);
    let chrony = node.path("/etc/chrony.conf").metadata()?;
    assert_eq!(chrony.mode() & 0o777, 0o644);
    Ok(())
}

fn a_restarted_kubelet_must_be_heard_from(lab: &Lab) -> Result<()> {
    let files = [("/etc/kubernetes/credential-providers/a", "x")];
    lab.write_files("55-kubelet", &files)?;

    wait_for_reason(lab, "has not run steadily")?;
    lab.settle("worker")
}

fn a_failed_restart_undoes_the_whole_change(lab: &Lab, node: &Machine) -> Result<()> {
    lab.write_files("60-broken", &[("/etc/broken", "x"), ("/etc/same", "other")])?;

    lab.expect("RevisionDegraded", "Failed to restart missing.service")?;
    assert_eq!(node.text("/etc/broken"), None);
    assert_eq!(node.text("/etc/same").unwrap(), "same");
    Ok(())
}

const DRIFTING_UNIT: &str = "/etc/systemd/system/a.service";

#[test]
fn drift_is_named_repaired_and_never_outlives_a_revision() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    lab.api.apply("machineconfigs", &unit_config("one"))?;
    lab.take_over(json!({}))?;

    // The command repairs it.
    cause_drift(&lab, node)?;
    assert_has(&lab.annotation("node-1", "mco/reason")?, DRIFTING_UNIT);
    lab.laminate(&["repair", "node-1"]).run()?;
    wait_for_repair(&lab, node, "one")?;

    // So does the MCO's force file.
    cause_drift(&lab, node)?;
    fs::write(node.path("/run/machine-config-daemon-force"), "")?;
    wait_for_repair(&lab, node, "one")?;

    // A new revision replaces it, and says so.
    cause_drift(&lab, node)?;
    roll_out(&lab, &unit_config("two"))?;
    wait_until("an event", || {
        let events = lab.api.list("default/events")?;
        let mut reasons = events.iter().map(|event| &event["reason"]);
        Ok(reasons.any(|reason| reason == "LocalChangesReplaced"))
    })?;

    // With this setting, nobody need ask.
    lab.configure(json!({"drift": "Repair"}))?;
    fs::remove_file(node.path(DRIFTING_UNIT))?;
    wait_for_repair(&lab, node, "two")?;

    assert_eq!(node.boots(), 3);
    Ok(())
}

fn unit_config(contents: &str) -> Value {
    let unit = json!({"name": "a.service", "contents": contents});
    ignition("50-a", json!({"systemd": {"units": [unit]}}))
}

/// Edits the unit, and waits until the pool names it.
fn cause_drift(lab: &Lab, node: &Machine) -> Result<()> {
    fs::write(node.path(DRIFTING_UNIT), "by hand")?;
    lab.expect("NodeDegraded", DRIFTING_UNIT)?;
    Ok(())
}

fn wait_for_repair(lab: &Lab, node: &Machine, contents: &str) -> Result<()> {
    wait_until("the repair", || {
        let is_back = node.text(DRIFTING_UNIT).as_deref() == Some(contents);
        Ok(is_back && pool_status(lab)?["ready"] == true)
    })
}

fn pool_status(lab: &Lab) -> Result<Value> {
    let pools = lab.laminate(&["status", "-o", "json"]).json()?;
    Ok(pools[0].clone())
}

#[test]
fn kernel_arguments_a_full_boot_partition_and_a_failed_pull() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let original = command_line(node);

    kernel_arguments_arrive(&lab, node, &original)?;
    a_lost_argument_is_repaired(&lab, node, &original)?;
    only_the_configs_arguments_are_removed(&lab, node, &original)?;
    a_full_boot_partition_does_not_fail_the_revision(&lab, node)?;
    a_failed_pull_is_retried_without_a_cordon(&lab, node)
}

fn command_line(node: &Machine) -> String {
    without_ostree_argument(&node.text("/proc/cmdline").unwrap())
}

fn arguments_config(arguments: &[&str]) -> Value {
    machine_config("50-args", "worker", json!({"kernelArguments": arguments}))
}

fn kernel_arguments_arrive(lab: &Lab, node: &Machine, original: &str) -> Result<()> {
    let config = arguments_config(&["a=1 b=\"x y\""]);
    lab.api.apply("machineconfigs", &config)?;

    lab.take_over(json!({}))?;

    assert_eq!(command_line(node), format!("{original} a=1 b=\"x y\""));
    assert_eq!(node.boots(), 2);
    Ok(())
}

fn a_lost_argument_is_repaired(lab: &Lab, node: &Machine, original: &str) -> Result<()> {
    let edited = format!("{original} by-hand b=\"x y\"");
    fs::write(node.path("/proc/cmdline"), edited)?;
    node.daemon.restart()?;
    lab.expect("NodeDegraded", "kernel arguments were changed")?;

    lab.laminate(&["repair", "node-1"]).run()?;

    let repaired = format!("{original} by-hand a=1 b=\"x y\"");
    wait_until("the arguments to return", || {
        Ok(command_line(node) == repaired && lab.annotation("node-1", "mco/state")? == "Done")
    })
}

fn only_the_configs_arguments_are_removed(lab: &Lab, node: &Machine, original: &str) -> Result<()> {
    roll_out(lab, &arguments_config(&[]))?;

    assert_eq!(command_line(node), format!("{original} by-hand"));
    assert_eq!(node.boots(), 4);
    Ok(())
}

fn a_full_boot_partition_does_not_fail_the_revision(lab: &Lab, node: &Machine) -> Result<()> {
    let boot_is_full = node.sysroot.0.join("boot-is-full");
    fs::write(&boot_is_full, "")?;

    lab.write_files("60-a", &[("/etc/a", "1")])?;
    lab.expect("NodeDegraded", "No space left on device")?;
    assert_eq!(node.text("/etc/a"), None);
    assert_eq!(node.boots(), 5);
    assert_eq!(lab.history()?[0]["outcome"], "RollingOut");

    fs::remove_file(&boot_is_full)?;
    lab.laminate(&["resume", "worker", "--wait", "--timeout", "150s"])
        .run()?;
    Ok(())
}

fn a_failed_pull_is_retried_without_a_cordon(lab: &Lab, node: &Machine) -> Result<()> {
    node.daemon.kill();
    lab.write_files("60-a", &[("/etc/a", "2")])?;
    lab.expect("InProgress", "0 of 1")?;
    wait_until("the image to be listed", || {
        Ok(pool_status(lab)?["state"] == "RollingOut")
    })?;

    lab.registry.process.kill();
    node.daemon.start()?;
    lab.expect("NodeDegraded", "node-1")?;
    assert!(lab.api.get("nodes", "node-1")?["spec"]["unschedulable"].is_null());

    lab.registry.resume()?;
    wait_until("the node to recover", || {
        Ok(node.text("/etc/a").as_deref() == Some("2"))
    })
}

#[test]
fn a_host_that_is_the_mcos_or_not_ostree_is_left_untouched() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    let mco_host = &lab.nodes()[0];
    let mco_config = mco_host.path("/etc/machine-config-daemon/currentconfig");
    fs::create_dir(mco_host.path("/etc/machine-config-daemon"))?;
    fs::write(mco_config, "{}")?;
    fs::write(mco_host.path("/usr/lib/systemd/system/zincati.service"), "")?;

    let plain_host = &lab.nodes()[1];
    fs::remove_file(plain_host.path("/run/ostree-booted"))?;
    plain_host.daemon.restart()?;

    lab.laminate(&["enable", "worker"]).run()?;
    lab.expect("NodeDegraded", "unsupported host")?;
    lab.expect("NodeDegraded", "laminate.dev/adopt=true")?;
    assert_eq!(mco_host.commands(), "");
    assert_eq!(plain_host.commands(), "");

    lab.plane
        .kubectl(&["annotate", "node", "node-1", "laminate.dev/adopt=true"])
        .run()?;
    wait_until("adoption", || {
        Ok(lab.annotation("node-1", "mco/state")? == "Done")
    })?;
    let zincati_mask = mco_host.path("/etc/systemd/system/zincati.service");
    assert!(zincati_mask.is_symlink());
    Ok(())
}

#[test]
fn a_refused_image_is_downloaded_once_and_a_full_disk_is_waited_out() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    lab.take_over(live(&["/var/lib/small"]))?;

    a_refused_image_is_downloaded_once(&lab, node)?;
    a_full_disk_is_waited_out(&lab, node)
}

fn a_refused_image_is_downloaded_once(lab: &Lab, node: &Machine) -> Result<()> {
    let count_stagings = || node.daemon.log().matches("\"staging ").count();
    let fips = machine_config("50-fips", "worker", json!({"fips": true}));
    lab.api.apply("machineconfigs", &fips)?;
    lab.expect("NodeDegraded", "FIPS mode")?;
    let stagings_before = count_stagings();

    node.daemon.stop()?;
    annotate(lab, "node-1", json!({"laminate.dev/report": null}))?;
    node.daemon.start()?;

    wait_until("its report", || {
        let report = lab.annotation("node-1", "laminate.dev/report")?;
        Ok(report.contains("FIPS mode"))
    })?;
    assert_eq!(count_stagings(), stagings_before);

    lab.api.delete("machineconfigs", "50-fips")
}

fn a_full_disk_is_waited_out(lab: &Lab, node: &Machine) -> Result<()> {
    let small = node.path("/var/lib/small");
    fs::create_dir(&small)?;
    tools::command("mount")
        .args(["-t", "tmpfs", "-o", "size=4k", "tmpfs"])
        .arg(&small)
        .run()?;
    fs::write(small.join("filler"), "x")?;

    lab.write_files("50-a", &[("/var/lib/small/a", "1")])?;
    lab.expect("NodeDegraded", "/var/lib/small is full; make room")?;

    fs::remove_file(small.join("filler"))?;
    wait_until("the node to go on", || {
        Ok(node.text("/var/lib/small/a").is_some())
    })
}

#[test]
fn a_daemon_that_cannot_read_its_order_says_so_and_stops_cleanly() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    lab.take_over(json!({}))?;
    lab.controller.stop()?;

    let newer_order = json!({"version": 1, "pool": "worker", "leave": "SomethingNew"}).to_string();
    annotate(&lab, "node-1", json!({"laminate.dev/order": newer_order}))?;

    wait_for_reason(&lab, "newer than this daemon")?;
    assert!(node.daemon.stop()?.success());
    Ok(())
}
