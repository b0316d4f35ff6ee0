//! The step `rules`: each extended disruption rule, shown by its effect on the guest.
//!
//! An edit takes a minute here, so each holds many rules. `rule_cases` has their files and effects.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::rule_cases::{self, Case, NODES_OWN_SYSCTL, SYSCTL_FILE};
use super::{Scene, failures, timed};
use crate::pki::Authority;
use crate::vm::admin::POOL;
use crate::vm::guest;
use crate::{Run, annotation, files_config, wait_until};

const CONFIG: &str = "45-rules";
const NODES_OWN_FILE: &str = "/etc/sysctl.d/50-own.conf";
const SERVICES: &str = "auditd.service audit-rules.service chrony.service ssh.service";

pub fn prove(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let earlier = admin.api.get("layeredpools", POOL)?["spec"]["disruption"].take();
    admin.configure(json!({"disruption": policy()}))?;
    guest.run(&format!("systemctl enable --now {SERVICES}"))?;
    guest.write(NODES_OWN_FILE, format!("-{NODES_OWN_SYSCTL}=0\n"))?;
    guest.run(&format!("restorecon {NODES_OWN_FILE}"))?;

    let authority = Authority::new(&admin.sandbox, "rules")?;
    let anchor = std::fs::read_to_string(authority.0.certificate)?;
    let first = rule_cases::first(&anchor);
    let second = rule_cases::second(&anchor);

    let boot = guest.boot_id()?;
    timed("rules, typos", || refuse_typos(scene))?;
    timed("rules, undo", || undo(scene))?;
    timed("rules, added", || apply(scene, &first, "Live"))?;
    timed("rules, changed", || apply(scene, &second, "Drain"))?;
    timed("rules, drift", || repair_drift(scene))?;
    timed("rules, conditions", || meet_conditions(scene))?;
    ensure!(guest.boot_id()? == boot, "the guest rebooted");

    timed("rules, undo by a reboot", || undo_by_reboot(scene, &second))?;

    // The step `restore` expects nothing that the guest did not come with.
    guest.run(&format!("systemctl disable {SERVICES}"))?;
    guest.run(&format!("rm {NODES_OWN_FILE} /etc/audit/audit.rules.prev"))?;
    admin.configure(json!({"disruption": null}))?;
    admin.configure(json!({"disruption": earlier}))?;
    admin.settle()
}

/// The extended rules, and two of the pool's own. The second beats the rule for `/etc/motd.d`.
fn policy() -> Value {
    let start = json!({"type": "Start", "start": {"serviceName": "rules-switched.service"}});
    let stop = json!({"type": "Stop", "stop": {"serviceName": "rules-switched.service"}});

    json!({
        "builtIn": "Extended",
        "files": [
            {"path": "/etc/rules/**/*.on", "actions": [start]},
            {"path": "/etc/motd.d/*.off", "actions": [stop]},
        ],
        "units": [{"name": "rules-switch*.service", "actions": [{"type": "None"}]}],
    })
}

/// No service is told of a file that its program refuses.
fn refuse_typos(scene: &Scene) -> Result<()> {
    let running = "systemctl show --property=InvocationID,ExecReload chrony.service ssh.service";
    let before = scene.guest.run(running)?;

    for (path, text, validator) in [
        ("/etc/ssh/sshd_config.d/typo.conf", "Prot 22\n", "sshd -t"),
        ("/etc/sudoers.d/typo", "core ALL=(ALL ALL\n", "visudo -c"),
        ("/etc/chrony/conf.d/typo.conf", "sever a\n", "chronyd -p"),
    ] {
        let reason = failures::break_with(scene, &[(path, text)])?.reason;
        let is_named = reason.contains(&format!("`{validator}"));
        ensure!(is_named, "{validator} did not refuse it");
    }

    ensure!(scene.guest.run(running)? == before, "a service was touched");
    Ok(())
}

/// The last of many steps fails.
fn undo(scene: &Scene) -> Result<()> {
    let state = "sysctl vm.swappiness kernel.msgmax; cut -d' ' -f1 /proc/modules | sort; \
                 auditctl -l; ss --no-header --listening --tcp --numeric 'sport = 2200'; \
                 systemctl list-units --all --no-legend 'rules-*'; pgrep --full 'sleep 777[7]' || true";
    let before = scene.guest.run(state)?;

    let [(good, good_text), (bad, bad_text)] = [
        ("rules-a.service", "/usr/bin/sleep 7777"),
        ("rules-z.service", "/no/such/program"),
    ]
    .map(|(name, command)| (name, rule_cases::service(command)));
    let reason = failures::break_with(
        scene,
        &[
            (SYSCTL_FILE, "vm.swappiness = 3\nkernel.msgmax = 3333\n"),
            ("/etc/modules-load.d/rules.conf", "dummy\n"),
            ("/etc/audit/rules.d/rules.rules", "-w /etc/hosts -p w\n"),
            ("/etc/ssh/sshd_config.d/rules.conf", "Port 2200\n"),
            (good, &good_text),
            (bad, &bad_text),
        ],
    )?
    .reason;
    ensure!(reason.contains(bad), "an earlier step failed");

    let after = scene.guest.run(state)?;
    ensure!(after == before, "before:\n{before}\nafter:\n{after}");
    Ok(())
}

/// An effect must not hold beforehand, unless its files stay as they are.
fn apply(scene: &Scene, cases: &[Case], disruption: &str) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    for case in cases.iter().filter(|case| case.is_new) {
        let is_there = guest.run(&case.effect).is_ok();
        ensure!(!is_there, "`{}` holds before the edit", case.effect);
    }

    let files = cases.iter().flat_map(|case| &case.files);
    let files: Vec<(&str, &str)> = files.map(|(path, text)| (*path, text.as_str())).collect();
    admin.api.apply("machineconfigs", &config(CONFIG, &files))?;
    admin.settle()?;

    let history = admin.laminate(&["history", POOL, "-o", "json"]).json()?;
    ensure!(history[0]["disruption"] == disruption, "{}", history[0]);
    expect_effects(scene, cases)
}

fn expect_effects(scene: &Scene, cases: &[Case]) -> Result<()> {
    for case in cases {
        wait_until(&case.effect, || scene.guest.run(&case.effect).map(|_| true))?;
    }

    Ok(())
}

fn repair_drift(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    guest.run(&format!(
        "echo vm.swappiness=99 >{SYSCTL_FILE}; sysctl --load {SYSCTL_FILE}"
    ))?;

    admin.laminate(&["repair", guest::NAME]).run()?;

    wait_until("the declared value", || {
        Ok(guest.run("sysctl --values vm.swappiness")? == "18")
    })?;
    admin.settle()
}

/// In a paused pool, the daemon says what a change would take.
fn meet_conditions(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let name = "46-conditions";
    admin.set_paused(true)?;
    guest.run("auditctl -e 2")?;

    for (path, text, condition) in [
        (
            "/etc/modprobe.d/loaded.conf",
            "options nbd max_part=4\n",
            "the module nbd is loaded",
        ),
        (
            "/etc/audit/rules.d/locked.rules",
            "-w /etc/group -p w\n",
            "the audit rules are locked",
        ),
    ] {
        admin.write_files(name, &[(path, text)])?;

        let prepared = admin.wait_for_daemon(path, || prepared_for(scene, path))?;
        ensure!(prepared["disruption"] == "Reboot", "{prepared}");
        ensure!(
            prepared["reason"] == format!("{path} changes, and {condition}"),
            "{prepared}"
        );
    }

    admin.api.delete("machineconfigs", name)?;
    admin.wait_for_daemon("the edit to be withdrawn", || {
        let node = admin.guest_node()?;
        let current = annotation(&node, "machineconfiguration.openshift.io/currentImage");
        let image = admin.api.get("layeredpools", POOL)?["status"]["image"].take();
        ensure!(image == current, "the pool is headed for {image}");
        Ok(())
    })?;
    admin.set_paused(false)?;
    admin.settle()
}

fn prepared_for(scene: &Scene, path: &str) -> Result<Value> {
    let report = annotation(&scene.admin.guest_node()?, "laminate.dev/report");
    let mut report: Value = serde_json::from_str(&report)?;

    let reason = report["prepared"]["reason"].as_str();
    let reason = reason.context("nothing is staged")?;
    ensure!(reason.starts_with(path), "it has staged another: {reason}");
    Ok(report["prepared"].take())
}

/// No step takes back what tmpfiles has done. The boot that does must also have each effect that
/// the live changes had.
fn undo_by_reboot(scene: &Scene, cases: &[Case]) -> Result<()> {
    let bad = rule_cases::service("/no/such/program");
    let files = [
        ("/etc/tmpfiles.d/left.conf", "d /run/left-behind\n"),
        ("rules-z.service", bad.as_str()),
    ];

    let recovery = failures::break_with(scene, &files)?;

    ensure!(recovery.has_rebooted, "the guest did not reboot");
    scene.guest.expect_absent("/run/left-behind")?;
    expect_effects(scene, cases)
}

/// A name without a slash is a unit, which is enabled if it has an `[Install]` section.
pub fn config(name: &str, entries: &[(&str, &str)]) -> Value {
    let (files, units): (Vec<_>, Vec<_>) = entries.iter().partition(|(path, _)| path.contains('/'));
    let unit = |(name, text): (&str, &str)| {
        let enabled = text.contains("[Install]").then_some(true);
        json!({"name": name, "contents": text, "enabled": enabled})
    };

    let mut config = files_config(name, POOL, &files);
    let units: Vec<Value> = units.into_iter().map(unit).collect();
    config["spec"]["config"]["systemd"] = json!({"units": units});
    config
}
