//! New machines: the tag `good`, the first-boot config, and joining with no reboot.
//!
//! A lab node has no systemd to run the config's unit, so these run the command that its script
//! runs. The guest's step `new-machine` runs the unit.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::objects::{self, items};
use laminate_e2e::watch::NodeWatch;
use laminate_e2e::{Lab, Run, kubelet, machine_config, tools, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, live, set_paused};

const CONTENT: &str = "laminate/worker-mco-content";
const CUSTOM: &str = "laminate/worker-mco-content-custom";
const ROLE: &str = "node-role.kubernetes.io/worker";
const NEEDS_REBOOT: i32 = 10;

/// No rule covers the token.
const FIRST_FILES: [(&str, &str); 4] = [
    ("/etc/site/kept", "first"),
    ("/etc/site/dropped", "first"),
    ("/usr/local/bin/dropped", "first"),
    ("/etc/token", "sesame"),
];

#[test]
fn a_machine_starts_from_the_good_image_and_joins_with_no_reboot() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let arguments = machine_config("10-kernel", "worker", json!({"kernelArguments": ["a=1"]}));
    lab.api.apply("machineconfigs", &arguments)?;
    lab.write_files("50-a", &FIRST_FILES)?;

    let mut settings = live(&["/etc/site", "/usr/local"]);
    settings["secretPaths"] = json!(["/etc/token"]);
    lab.take_over(settings)?;

    let machine = a_first_boot_reaches_the_image_despite_a_power_cut(&lab)?;
    it_joins_a_pool_that_has_moved_on_and_gets_its_secrets(&lab, &machine)?;
    a_restore_returns_to_the_image_that_it_came_with(&lab, &machine)
}

fn a_first_boot_reaches_the_image_despite_a_power_cut(lab: &Lab) -> Result<Arc<Machine>> {
    // With no role, it is in no pool.
    let mut node = kubelet::node("new");
    node["metadata"]["labels"] = json!({"kubernetes.io/hostname": "new"});
    let machine = lab.add_node(&node)?;

    // As a user's own Ignition config might have it.
    fs::create_dir(machine.path("/etc/site"))?;
    fs::write(machine.path("/etc/site/kept"), "stale")?;

    expect_good(lab, CONTENT, &current_image(lab)?)?;
    let good = lab.registry.reference(&format!("{CONTENT}:good"));
    for is_clean in [false, true] {
        let outcome = machine.first_boot(&good)?.outcome()?;
        assert_eq!(outcome.code, Some(NEEDS_REBOOT), "{}", outcome.stderr);

        machine.reboot(is_clean)?;
    }
    machine.first_boot(&good)?.run()?;

    assert_has(&machine.text("/proc/cmdline").unwrap(), "a=1");
    assert_eq!(machine.text("/etc/site/kept").unwrap(), "first");
    assert_eq!(machine.text("/usr/local/bin/dropped").unwrap(), "first");
    assert_eq!(machine.text("/etc/token"), None);

    // As on a machine that was installed from the image.
    machine.first_boot(&good)?.run()?;
    assert!(machine.sysroot.staged().is_none());
    Ok(machine)
}

fn it_joins_a_pool_that_has_moved_on_and_gets_its_secrets(
    lab: &Lab,
    machine: &Machine,
) -> Result<()> {
    let keys = objects::secret("vpn", json!({"new": "its own"}));
    let own = json!({
        "nodeNames": ["new"],
        "templates": [{"path": "/etc/site/name", "text": "{{ node.name }}"}],
        "secrets": [{"path": "/etc/vpn-key", "secret": "vpn"}],
    });
    lab.api.apply("secrets", &keys)?;
    lab.api
        .apply("nodeconfigs", &objects::node_config("own", own))?;
    lab.write_files("50-a", &[("/etc/site/kept", "second"), FIRST_FILES[3]])?;
    lab.settle("worker")?;

    let watch = NodeWatch::start(&lab.api);
    let boots = machine.boots();
    let role = json!({"metadata": {"labels": {ROLE: ""}}});
    lab.api.patch("nodes", "new", &role)?;
    wait_until("the new node", || {
        Ok(!lab.annotation("new", "mco/currentImage")?.is_empty())
    })?;

    assert_eq!(machine.boots(), boots);
    assert!(watch.seen().ever_cordoned.is_empty());
    assert_has_the_second_edit(machine);

    // The booted image seeds /var again.
    machine.reboot(false)?;
    assert_has_the_second_edit(machine);
    lab.settle("worker")
}

#[track_caller]
fn assert_has_the_second_edit(machine: &Machine) {
    for (path, expected) in [
        ("/etc/site/kept", Some("second")),
        ("/etc/site/dropped", None),
        ("/usr/local/bin/dropped", None),
        ("/etc/token", Some("sesame")),
        ("/etc/site/name", Some("new")),
        ("/etc/vpn-key", Some("its own")),
    ] {
        assert_eq!(machine.text(path).as_deref(), expected, "{path}");
    }
}

fn a_restore_returns_to_the_image_that_it_came_with(lab: &Lab, machine: &Machine) -> Result<()> {
    lab.laminate(&["disable", "worker", "--restore", "--timeout", "150s"])
        .run()?;

    assert_has(&machine.text("/proc/cmdline").unwrap(), "a=1");
    for (path, text) in &FIRST_FILES[..3] {
        assert_eq!(machine.text(path).as_deref(), Some(*text), "{path}");
    }
    for path in ["/etc/token", "/etc/site/name", "/etc/vpn-key"] {
        assert_eq!(machine.text(path), None, "{path}");
    }
    Ok(())
}

#[test]
fn the_tag_good_names_what_nodes_have_run_and_the_config_names_that_tag() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let refusal = lab.laminate(&["ignition", "worker"]).refusal()?;
    assert_has(&refusal, "laminate enable worker");

    lab.take_over(json!({"retention": {"revisions": 1}}))?;
    let first = current_image(&lab)?;
    expect_good(&lab, CONTENT, &first)?;

    the_tag_waits_for_the_nodes_and_outlives_a_wiped_registry(&lab, &first)?;
    the_tag_is_in_the_new_stream_and_stays_current_in_the_old(&lab, &first)?;
    the_config_is_valid_and_has_credentials_only_if_asked(&lab)
}

fn the_tag_waits_for_the_nodes_and_outlives_a_wiped_registry(lab: &Lab, first: &str) -> Result<()> {
    set_paused(lab, true)?;
    edit(lab, "1")?;
    edit(lab, "2")?;

    let writes = lab
        .registry
        .requests()
        .into_iter()
        .filter(|request| request.method == "PUT" && request.path.ends_with("/manifests/good"));
    assert_eq!(writes.count(), 1);

    let repositories = lab
        .registry
        .storage()
        .join("docker/registry/v2/repositories");
    fs::rename(repositories.join(CONTENT), lab.sandbox.dir().join("wiped"))?;
    lab.controller.restart()?;
    expect_good(lab, CONTENT, first)
}

fn the_tag_is_in_the_new_stream_and_stays_current_in_the_old(lab: &Lab, first: &str) -> Result<()> {
    lab.set_dockerfile("RUN echo hello > /usr/share/greeting")?;
    expect_good(lab, CUSTOM, first)?;

    set_paused(lab, false)?;
    lab.settle("worker")?;
    let built = current_image(lab)?;
    expect_good(lab, CUSTOM, &built)?;
    expect_good(lab, CONTENT, &built)?;

    lab.laminate(&["rollback", "worker"]).run()?;
    expect_good(lab, CUSTOM, first)
}

fn the_config_is_valid_and_has_credentials_only_if_asked(lab: &Lab) -> Result<()> {
    const LOGIN: &str = "bm9kZTpzZXNhbWU=";
    let secret = objects::login_secret("pull", "registry.example.com", LOGIN);
    lab.api.apply("secrets", &secret)?;
    lab.change_settings(&json!({
        "registry": {"pullSecret": "pull"},
        "proxy": {"HTTPS_PROXY": "http://me:sesame@proxy.example.com", "NO_PROXY": "*"},
    }))?;

    let plain = files_of_config(lab, &[])?;
    assert_has(&plain, &lab.registry.reference(&format!("{CUSTOM}:good")));
    assert_has(&plain, "NO_PROXY=\"*\"");

    let asked = files_of_config(lab, &["--with-credentials"])?;
    for credential in [LOGIN, "me:sesame"] {
        assert!(!plain.contains(credential), "{plain}");
        assert_has(&asked, credential);
    }
    Ok(())
}

/// All their text, once Ignition's validator has found nothing to say.
fn files_of_config(lab: &Lab, flags: &[&str]) -> Result<String> {
    let printed = lab.laminate(&["ignition", "worker"]).args(flags).run()?;

    let mut validator = tools::command("ignition-validate");
    let verdict = validator.arg("-").outcome_with(printed.as_bytes())?;
    assert_eq!(verdict.stdout + &verdict.stderr, "");
    assert_eq!(verdict.code, Some(0));

    let config: Value = serde_json::from_str(&printed)?;
    let files = items(&config["storage"]["files"]);
    files.iter().map(objects::file_contents).collect()
}

/// Waits for its revision alone.
fn edit(lab: &Lab, text: &str) -> Result<()> {
    let newest = || anyhow::Ok(lab.history()?[0]["revision"].as_u64());
    let before = newest()?;

    lab.write_files("50-a", &[("/etc/a", text)])?;
    wait_until("the revision", || Ok(newest()? > before))
}

fn current_image(lab: &Lab) -> Result<String> {
    lab.annotation("node-1", "mco/currentImage")
}

fn expect_good(lab: &Lab, repository: &str, image: &str) -> Result<()> {
    let tag = lab.registry.reference(&format!("{repository}:good"));

    wait_until(&format!("{tag} to name {image}"), || {
        let digest = lab.registry.crane(&["digest", &tag]).run();
        Ok(digest.is_ok_and(|digest| image.ends_with(&digest)))
    })
}
