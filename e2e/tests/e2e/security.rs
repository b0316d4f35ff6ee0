//! Who can see and do what: where secret contents go, what a daemon's account may change, and
//! which images a node accepts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use laminate_e2e::{Lab, Run, data_url, tools, wait_for, wait_until};
use serde_json::{Value, json};

use crate::{annotate, assert_has, file, ignition, live, roll_out, wait_for_reason};

#[test]
fn a_planted_secret_reaches_its_nodes_and_nothing_else() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    let mut settings = live(&["/etc/app"]);
    settings["secretPaths"] = json!(["/etc/app/key"]);
    let first = config_with_secret("plantedplantedplanted1");
    lab.api.apply("machineconfigs", &first)?;
    lab.take_over(settings)?;

    a_new_secret_reaches_every_node(&lab)?;
    the_secret_is_in_no_output_object_log_or_blob(&lab)?;
    a_daemon_may_change_only_its_own_annotations(&lab)
}

/// It puts the secret in a path that the settings name, in one that is always secret, and in a
/// password.
fn config_with_secret(secret: &str) -> Value {
    let files = [
        file("/etc/app/key", secret, 0o600),
        file("/var/lib/kubelet/config.json", secret, 0o600),
    ];
    let user = json!({"name": "core", "passwordHash": secret});
    let sections = json!({"storage": {"files": files}, "passwd": {"users": [user]}});
    ignition("50-a", sections)
}

fn a_new_secret_reaches_every_node(lab: &Lab) -> Result<()> {
    roll_out(lab, &config_with_secret("plantedplantedplanted2"))?;

    for node in lab.nodes() {
        for path in [
            "/etc/app/key",
            "/var/lib/kubelet/config.json",
            "/etc/shadow",
        ] {
            assert_has(&node.text(path).unwrap(), "planted2");
        }
    }
    Ok(())
}

fn the_secret_is_in_no_output_object_log_or_blob(lab: &Lab) -> Result<()> {
    let diff = lab.laminate(&["diff", "worker"]).run()?;
    assert_has(&diff, "secret contents, not shown");
    let next_config = config_with_secret("plantedplantedplanted3").to_string();
    let plan = lab
        .laminate(&["plan", "worker", "-f", "-"])
        .run_with(next_config.as_bytes())?;

    let kubectl = |args: &[&str]| lab.plane.kubectl(args).run();
    let kinds = "nodes,events,configmaps,mcp,laminate";
    let objects = kubectl(&["get", "-A", "-o", "json", kinds])?;
    let rendered = kubectl(&["get", "mc", "-o", "json", "-l", "laminate.dev/generated"])?;
    let logs = lab.controller.log() + &lab.nodes()[0].daemon.log();
    let visible = [diff, plan, objects, rendered, logs].concat();

    let blobs = tools::command("find")
        .arg(lab.registry.storage())
        .args(["-name", "data", "-exec", "gzip", "-cdf", "{}", "+"])
        .run()?;
    assert_has(&blobs, "/etc/app/key");

    let in_base64 = "cGxhbnRlZHBsYW50";
    let in_data_url = &data_url("planted")["data:,".len()..];
    for form in ["planted", in_base64, in_data_url] {
        assert!(!visible.contains(form), "{form}");
        assert!(!blobs.contains(form), "{form}");
    }
    Ok(())
}

/// Every daemon can read every sealed ConfigMap, and open only those granted to its own Node's
/// key. So it must reach neither another Node, nor another pool, nor the secrets' sources.
fn a_daemon_may_change_only_its_own_annotations(lab: &Lab) -> Result<()> {
    let kubeconfig = lab
        .plane
        .account_kubeconfig("laminate-daemon", Some("node-1"))?;
    let as_daemon = |args: &[&str]| {
        let mut command = lab.plane.kubectl(args);
        command.env("KUBECONFIG", &kubeconfig);
        command
    };

    let mine = "machineconfiguration.openshift.io/reason=mine";
    as_daemon(&["annotate", "node", "node-1", mine, "--overwrite"]).run()?;

    let theirs = "machineconfiguration.openshift.io/reason=theirs";
    let refusal = as_daemon(&["annotate", "node", "node-2", theirs, "--overwrite"]).refusal()?;
    assert_has(&refusal, "only the Node that it runs on");

    let role = "node-role.kubernetes.io/infra=";
    let refusal = as_daemon(&["label", "node", "node-1", role]).refusal()?;
    assert_has(&refusal, "only its own annotations");

    let refusal = as_daemon(&["annotate", "node", "node-1", "laminate.dev/order-"]).refusal()?;
    assert_has(&refusal, "only its own annotations");

    let refusal = as_daemon(&["get", "secret", "laminate-cluster-key"]).refusal()?;
    assert_has(&refusal, "forbidden");

    let refusal = as_daemon(&["get", "machineconfigs"]).refusal()?;
    assert_has(&refusal, "forbidden");
    Ok(())
}

#[test]
fn nodes_take_only_signed_images_from_the_configured_repositories() -> Result<()> {
    let lab = Lab::with_nodes(1)?;

    images_are_signed_by_the_installed_key(&lab)?;
    a_new_key_signs_the_current_image(&lab)?;
    an_untrusted_signature_disturbs_no_node(&lab)?;
    images_that_the_controller_did_not_make_are_refused(&lab)
}

fn images_are_signed_by_the_installed_key(lab: &Lab) -> Result<()> {
    let first = install_new_key(lab, "first")?;

    lab.take_over(json!({}))?;

    verify_current_image(lab, &first)?;
    let stranger = store_new_key(lab, "stranger")?;
    assert!(verify_current_image(lab, &stranger).is_err());
    Ok(())
}

fn a_new_key_signs_the_current_image(lab: &Lab) -> Result<()> {
    let second = install_new_key(lab, "second")?;

    wait_for("a signature by the new key", || {
        verify_current_image(lab, &second)
    })
}

fn an_untrusted_signature_disturbs_no_node(lab: &Lab) -> Result<()> {
    // The key is replaced behind the settings' back, so the nodes do not trust it.
    store_new_key(lab, "second")?;

    lab.write_files("50-a", &[("/etc/a", "1")])?;

    lab.expect("NodeDegraded", "no signature from a trusted key")?;
    assert!(lab.api.get("nodes", "node-1")?["spec"]["unschedulable"].is_null());
    assert_eq!(lab.nodes()[0].boots(), 2);
    Ok(())
}

fn images_that_the_controller_did_not_make_are_refused(lab: &Lab) -> Result<()> {
    lab.controller.kill();
    let unsigned = &lab.base.pinned;
    let (_, digest) = unsigned.split_once('@').unwrap();
    let foreign = format!("localhost:1/os@{digest}");

    annotate(lab, "node-1", json!({"laminate.dev/stageImage": unsigned}))?;
    wait_for_reason(lab, "is not signed")?;

    annotate(lab, "node-1", json!({"laminate.dev/stageImage": foreign}))?;
    wait_for_reason(lab, "not one of laminate's repositories")?;

    assert!(fs::read_to_string(lab.nodes()[0].path("/etc/a")).is_err());
    Ok(())
}

/// Puts a new signing key in a Secret, and returns the file of its public key.
fn store_new_key(lab: &Lab, name: &str) -> Result<PathBuf> {
    let private_key = apply_key_secret(lab, name)?;
    write_public_key(lab, name, &private_key)
}

/// As `store_new_key`, and makes it the key of laminate's settings.
fn install_new_key(lab: &Lab, name: &str) -> Result<PathBuf> {
    let private_key = apply_key_secret(lab, name)?;

    let starts = lab.controller.starts();
    lab.laminate(&["install", "--no-wait", "--signing-secret", name])
        .run()?;
    wait_until("the controller to take up its settings", || {
        Ok(lab.controller.starts() > starts)
    })?;

    write_public_key(lab, name, &private_key)
}

/// Returns the private key that it generated.
fn apply_key_secret(lab: &Lab, name: &str) -> Result<String> {
    let private_key = tools::command("openssl")
        .args(["genpkey", "-algorithm", "EC"])
        .args(["-pkeyopt", "ec_paramgen_curve:P-256"])
        .run()?;

    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name},
        "stringData": {"a.key": private_key},
    });
    lab.api.apply("secrets", &secret)?;
    Ok(private_key)
}

fn write_public_key(lab: &Lab, name: &str, private_key: &str) -> Result<PathBuf> {
    let public_key = tools::command("openssl")
        .args(["pkey", "-pubout"])
        .run_with(private_key.as_bytes())?;
    lab.sandbox.write(&format!("{name}.pub"), public_key)
}

fn verify_current_image(lab: &Lab, public_key: &Path) -> Result<()> {
    let image = lab.annotation("node-1", "mco/currentImage")?;

    let mut cosign = lab.sandbox.command("cosign");
    cosign.args(["verify", "--insecure-ignore-tlog", "--allow-http-registry"]);
    cosign.args(["--new-bundle-format=false", "--key"]);
    cosign.arg(public_key).arg(image).run()?;
    Ok(())
}
