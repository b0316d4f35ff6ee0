use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use laminate_e2e::{Lab, Run, machine_config, wait_until};
use serde_json::json;

use crate::{assert_has, file, ignition, live, roll_out};

#[test]
fn live_changes_touch_only_what_differs_and_survive_any_reboot() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    fs::write(node.path("/etc/resolv.conf"), "nameserver 192.0.2.1")?;
    let mut settings = live(&["/etc/chrony.conf", "/etc/same", "/usr/local/bin"]);
    let restart_missing = json!({"path": "/etc/broken", "actions": [{"type": "Restart", "restart": {"serviceName": "missing.service"}}]});
    settings["disruption"]["files"]
        .as_array_mut()
        .unwrap()
        .push(restart_missing);
    settings["disruption"]["units"] =
        json!([{"name": "sshd.service", "actions": [{"type": "None"}]}]);
    lab.write_files("10-same", &[("/etc/same", "same")])?;
    lab.take_over(settings)?;
    let inodes =
        || ["/etc/resolv.conf", "/etc/same"].map(|path| node.path(path).metadata().unwrap().ino());
    let (before, original) = (inodes(), node.text("/etc/chrony.conf"));

    let revision = |version: &str, password: Option<&str>, unit: serde_json::Value| {
        let files = [
            file("/etc/chrony.conf", version, 0o600),
            file("/usr/local/bin/x.sh", version, 0o755),
        ];
        let user =
            json!({"name": "core", "sshAuthorizedKeys": [version], "passwordHash": password});
        ignition(
            "50-a",
            json!({"storage": {"files": files}, "passwd": {"users": [user]}, "systemd": {"units": [unit]}}),
        )
    };
    let (mask, keys) = (
        node.path("/etc/systemd/system/sshd.service"),
        "/home/core/.ssh/authorized_keys.d/ignition",
    );
    roll_out(
        &lab,
        &revision(
            "v1",
            Some("$6$hash"),
            json!({"name": "sshd.service", "mask": true}),
        ),
    )?;
    assert!(mask.is_symlink() && node.text("/etc/shadow").unwrap().contains("core:$6$hash:"));
    assert_eq!(
        node.path(keys)
            .metadata()
            .map(|metadata| (metadata.mode() & 0o777, metadata.uid()))?,
        (0o600, 1000)
    );
    roll_out(
        &lab,
        &revision(
            "v2",
            None,
            json!({"name": "sshd.service", "mask": false, "enabled": true}),
        ),
    )?;
    assert!(
        !mask.is_symlink()
            && node
                .path("/etc/systemd/system/multi-user.target.wants/sshd.service")
                .is_symlink()
    );
    assert!(node.text("/etc/shadow").unwrap().contains("core:!"));
    assert_eq!((inodes(), node.boots()), (before, 2));

    for is_clean in [false, true] {
        wait_until("the revision to be staged for the next boot", || {
            Ok(node.sysroot.staged().is_some()
                && !node.path("/run/ostree/staged-deployment-locked").exists())
        })?;
        node.reboot(is_clean)?;
        assert_eq!(
            [
                node.text("/etc/chrony.conf"),
                node.text("/usr/local/bin/x.sh"),
                node.text(keys)
            ]
            .map(Option::unwrap),
            ["v2", "v2", "v2\n"]
        );
    }
    // The booted image now has x.sh, and would seed it again at every boot.
    lab.api.delete("machineconfigs", "50-a")?;
    lab.settle("worker")?;
    node.reboot(false)?;
    assert_eq!(
        (
            node.text("/etc/chrony.conf"),
            node.text("/usr/local/bin/x.sh"),
            node.text(keys)
        ),
        (original, None, None)
    );
    assert_eq!(
        node.path("/etc/chrony.conf").metadata()?.mode() & 0o777,
        0o644
    );

    // A kubelet that was restarted must be heard from.
    lab.write_files(
        "55-kubelet",
        &[("/etc/kubernetes/credential-providers/a", "x")],
    )?;
    wait_until("the probation", || {
        Ok(lab
            .annotation("node-1", "mco/reason")?
            .contains("has not run steadily"))
    })?;
    lab.settle("worker")?;

    lab.write_files("60-broken", &[("/etc/broken", "x"), ("/etc/same", "other")])?;
    lab.expect("RevisionDegraded", "Failed to restart missing.service")?;
    assert_eq!(
        (node.text("/etc/broken"), node.text("/etc/same").unwrap()),
        (None, "same".into())
    );
    assert_eq!(
        node.text("/etc/resolv.conf").unwrap(),
        "nameserver 192.0.2.1"
    );
    Ok(())
}

#[test]
fn drift_is_named_repaired_and_never_outlives_a_revision() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let (node, path) = (&lab.nodes()[0], "/etc/systemd/system/a.service");
    let unit = |text: &str| {
        ignition(
            "50-a",
            json!({"systemd": {"units": [{"name": "a.service", "contents": text}]}}),
        )
    };
    lab.api.apply("machineconfigs", &unit("one"))?;
    lab.take_over(json!({}))?;
    let drift = || {
        fs::write(node.path(path), "by hand")
            .map_err(Into::into)
            .and_then(|()| lab.expect("NodeDegraded", path))
    };
    let is_back = |text: &str| {
        wait_until("the repair", || {
            Ok(node.text(path).as_deref() == Some(text)
                && lab.laminate(&["status", "-o", "json"]).json()?[0]["ready"] == true)
        })
    };
    drift()?;
    assert_has(&lab.annotation("node-1", "mco/reason")?, path);
    lab.laminate(&["repair", "node-1"]).run()?;
    is_back("one")?;
    drift()?;
    fs::write(node.path("/run/machine-config-daemon-force"), "")?;
    is_back("one")?;
    drift()?;
    roll_out(&lab, &unit("two"))?;
    wait_until("an event", || {
        Ok(lab
            .api
            .list("default/events")?
            .iter()
            .any(|event| event["reason"] == "LocalChangesReplaced"))
    })?;
    lab.configure(json!({"drift": "Repair"}))?;
    fs::remove_file(node.path(path))?;
    is_back("two")?;
    assert_eq!(node.boots(), 3);
    Ok(())
}

#[test]
fn kernel_arguments_a_full_boot_partition_and_a_failed_pull() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let line = || {
        node.text("/proc/cmdline")
            .unwrap()
            .split_whitespace()
            .filter(|word| !word.starts_with("ostree="))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let (before, arguments) = (line(), |list: &[&str]| {
        machine_config("50-args", "worker", json!({"kernelArguments": list}))
    });
    lab.api
        .apply("machineconfigs", &arguments(&["a=1 b=\"x y\""]))?;
    lab.take_over(json!({}))?;
    assert_eq!(
        (line(), node.boots()),
        (format!("{before} a=1 b=\"x y\""), 2)
    );

    fs::write(
        node.path("/proc/cmdline"),
        format!("{before} by-hand b=\"x y\""),
    )?;
    node.daemon.restart()?;
    lab.expect("NodeDegraded", "kernel arguments were changed")?;
    lab.laminate(&["repair", "node-1"]).run()?;
    wait_until("the arguments to return", || {
        Ok(line() == format!("{before} by-hand a=1 b=\"x y\"")
            && lab.annotation("node-1", "mco/state")? == "Done")
    })?;
    roll_out(&lab, &arguments(&[]))?;
    assert_eq!((line(), node.boots()), (format!("{before} by-hand"), 4));

    fs::write(node.sysroot.0.join("boot-is-full"), "")?;
    lab.write_files("60-a", &[("/etc/a", "1")])?;
    lab.expect("NodeDegraded", "No space left on device")?;
    assert_eq!(
        (
            node.text("/etc/a"),
            node.boots(),
            &lab.history()?[0]["outcome"]
        ),
        (None, 5, &json!("RollingOut"))
    );
    fs::remove_file(node.sysroot.0.join("boot-is-full"))?;
    lab.laminate(&["resume", "worker", "--wait", "--timeout", "150s"])
        .run()?;

    node.daemon.kill();
    lab.write_files("60-a", &[("/etc/a", "2")])?;
    lab.expect("InProgress", "0 of 1")?;
    wait_until("the image to be listed", || {
        Ok(lab.laminate(&["status", "-o", "json"]).json()?[0]["state"] == "RollingOut")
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
    let [theirs, plain] = [0, 1].map(|index| lab.nodes().remove(index));
    fs::create_dir(theirs.path("/etc/machine-config-daemon"))?;
    fs::write(
        theirs.path("/etc/machine-config-daemon/currentconfig"),
        "{}",
    )?;
    fs::write(theirs.path("/usr/lib/systemd/system/zincati.service"), "")?;
    fs::remove_file(plain.path("/run/ostree-booted"))?;
    plain.daemon.restart()?;
    lab.laminate(&["enable", "worker"]).run()?;
    lab.expect("NodeDegraded", "unsupported host")?;
    lab.expect("NodeDegraded", "laminate.dev/adopt=true")?;
    assert_eq!(
        (theirs.commands(), plain.commands()),
        (String::new(), String::new())
    );
    lab.plane
        .kubectl(&["annotate", "node", "node-1", "laminate.dev/adopt=true"])
        .run()?;
    wait_until("adoption", || {
        Ok(lab.annotation("node-1", "mco/state")? == "Done")
    })?;
    assert!(
        theirs
            .path("/etc/systemd/system/zincati.service")
            .is_symlink()
    );
    Ok(())
}

#[test]
fn a_refused_image_is_downloaded_once_and_a_full_disk_is_waited_out() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let stagings = || node.daemon.log().matches("\"staging ").count();
    lab.take_over(live(&["/var/lib/small"]))?;

    lab.api.apply(
        "machineconfigs",
        &machine_config("50-fips", "worker", json!({"fips": true})),
    )?;
    lab.expect("NodeDegraded", "FIPS mode")?;
    let before = stagings();
    node.daemon.stop()?;
    lab.api.patch(
        "nodes",
        "node-1",
        &json!({"metadata": {"annotations": {"laminate.dev/report": null}}}),
    )?;
    node.daemon.start()?;
    wait_until("its report", || {
        Ok(lab
            .annotation("node-1", "laminate.dev/report")?
            .contains("FIPS mode"))
    })?;
    assert_eq!(stagings(), before);
    lab.api.delete("machineconfigs", "50-fips")?;

    let small = node.path("/var/lib/small");
    fs::create_dir(&small)?;
    laminate_e2e::tools::command("mount")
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

    let later = json!({"version": 1, "pool": "worker", "leave": "SomethingNew"}).to_string();
    lab.api.patch(
        "nodes",
        "node-1",
        &json!({"metadata": {"annotations": {"laminate.dev/order": later}}}),
    )?;

    wait_until("its reason", || {
        Ok(lab
            .annotation("node-1", "mco/reason")?
            .contains("newer than this daemon"))
    })?;
    assert!(node.daemon.stop()?.success());
    Ok(())
}
