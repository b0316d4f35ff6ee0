//! Hosts as people have them: what is found before the first reboot, and what a restore leaves.

use std::fs;

use anyhow::Result;
use laminate_e2e::watch::NodeWatch;
use laminate_e2e::{Lab, Layer, Run, data_url, kubelet, wait_for, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, ignition, live, roll_out};

/// Waits until a line of `laminate doctor worker` has these words.
fn doctor_says(lab: &Lab, check: &str, words: &str) -> Result<Value> {
    wait_for(words, || {
        let findings: Vec<Value> = serde_json::from_str(
            &lab.laminate(&["doctor", "worker", "-o", "json"])
                .outcome()?
                .stdout,
        )?;
        let found = findings.iter().find(|finding| {
            finding["check"] == check && finding["message"].to_string().contains(words)
        });
        found.cloned().ok_or(anyhow::anyhow!("{findings:?}"))
    })
}

#[test]
fn doctor_names_what_a_node_would_refuse_while_nothing_is_disturbed() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let watch = NodeWatch::start(&lab.api);
    let append =
        json!({"path": "/etc/fstab", "append": [{"source": data_url("nfs:/a /var/a nfs\n")}]});
    fs::write(node.path("/etc/fstab"), "LABEL=boot /boot ext4\n")?;
    lab.api.apply(
        "machineconfigs",
        &ignition("50-a", json!({"storage": {"files": [append]}})),
    )?;
    doctor_says(&lab, "pool worker", "--paused")?;

    lab.laminate(&["enable", "worker", "--paused"]).run()?;
    let refused = doctor_says(
        &lab,
        "node node-1",
        "appends to /etc/fstab, which would drop 1 line",
    )?;
    assert_eq!(refused["ok"], false);
    lab.expect("ConfigWarnings", "declare a mount unit")?;

    lab.api.delete("machineconfigs", "50-a")?;
    lab.configure(json!({"rollout": {"healthyUnits": ["kubelet.service", "typo.service"]}}))?;
    doctor_says(
        &lab,
        "node node-1",
        "typo.service, which neither this host nor the image has",
    )?;

    lab.configure(json!({"rollout": {"healthyUnits": ["kubelet.service"]}}))?;
    let sound = doctor_says(
        &lab,
        "node node-1",
        "ostree; can pull; refuses nothing; has no boot fallback",
    )?;
    assert_eq!(
        (&sound["ok"], &sound["warning"]),
        (&json!(true), &json!(true))
    );
    assert!(watch.seen().ever_cordoned.is_empty() && node.boots() == 1);
    assert_eq!(node.text("/etc/fstab").unwrap(), "LABEL=boot /boot ext4\n");
    Ok(())
}

#[test]
fn a_pool_without_nodes_and_a_node_that_is_not_ready_are_mentioned() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    lab.take_over(json!({}))?;
    lab.expect("ConfigWarnings", "selects no node")?;
    assert_has(
        &lab.laminate(&["status", "worker", "--wait"])
            .outcome()?
            .stderr,
        "selects no node",
    );
    assert_eq!(
        doctor_says(&lab, "pool worker", "selects no node")?["warning"],
        true
    );

    lab.add_node(&kubelet::node("node-1"))?;
    wait_until("the node", || {
        Ok(lab.annotation("node-1", "mco/state")? == "Done")
    })?;
    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    lab.api.patch("nodes", "node-1/status", &not_ready)?;

    wait_until("status to say so", || {
        Ok(lab
            .laminate(&["status", "worker"])
            .run()?
            .contains("it is not Ready"))
    })?;
    assert_eq!(
        doctor_says(&lab, "node node-1", "it is not Ready")?["ok"],
        false
    );
    Ok(())
}

#[test]
fn on_k3s_kubelet_service_means_its_own_unit() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    fs::write(
        node.path("/etc/systemd/system/k3s-agent.service"),
        "[Service]\n",
    )?;
    fs::remove_file(node.path("/usr/lib/systemd/system/kubelet.service"))?;
    let whiteout = Layer::default().file("/usr/lib/systemd/system/.wh.kubelet.service", 0o644, "");
    let base = lab.registry.push_layer(
        &lab.base.pinned,
        &whiteout,
        &lab.registry.reference("os/k3s:1"),
    )?;

    lab.take_over(json!({"baseImage": base, "rollout": {"healthyUnits": ["kubelet.service"], "nodeTimeout": "1m"}}))?;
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
    let origin = || {
        anyhow::Ok(
            node.sysroot
                .deployment(&node.sysroot.booted()?)
                .with_added_extension("origin"),
        )
    };
    let listing = || {
        laminate_e2e::tools::command("find")
            .args(["etc", "var/lib", "var/usrlocal"])
            .current_dir(&node.root)
            .run()
    };
    let lines = |text: String| {
        text.lines()
            .map(str::to_owned)
            .collect::<std::collections::BTreeSet<_>>()
    };
    fs::write(
        origin()?,
        "[origin]\nrefspec=fedora:fedora/x86_64/coreos/stable\n",
    )?;
    fs::create_dir_all(node.path("/var/lib"))?;
    std::os::unix::fs::symlink(
        "/dev/null",
        node.path("/etc/systemd/system/zincati.service"),
    )?;
    let before = lines(listing()?);

    lab.take_over(live(&["/etc/site", "/usr/local"]))?;
    // The base has no such timer, and a later one may.
    assert!(
        node.path("/etc/systemd/system/bootc-fetch-apply-updates.timer")
            .is_symlink()
    );
    lab.write_files(
        "50-a",
        &[("/etc/site/new/a", "1"), ("/usr/local/share/site/a", "1")],
    )?;
    lab.settle("worker")?;
    roll_out(
        &lab,
        &laminate_e2e::files_config("50-a", "worker", &[("/etc/b", "1")]),
    )?;
    lab.laminate(&["disable", "worker", "--restore", "--timeout", "150s"])
        .run()?;

    assert_has(
        &fs::read_to_string(origin()?)?,
        "refspec=fedora:fedora/x86_64/coreos/stable",
    );
    assert_eq!(lines(listing()?), before);
    Ok(())
}
