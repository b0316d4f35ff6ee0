//! Bases and images that come from elsewhere: who must have signed them, and what happens when
//! their registry drops them.

use std::fs;
use std::process::Command;

use anyhow::Result;
use laminate_e2e::{Lab, Registry, Run, wait_for, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, ignition, live, push_marked_base, roll_out, settle_on_mark};

const EXTERNAL: &str = "worker-mco-content-external";

fn cosign(lab: &Lab, args: &[&str]) -> Command {
    let mut cosign = lab.sandbox.command("cosign");
    cosign
        .args(args)
        .env("COSIGN_PASSWORD", "")
        .current_dir(lab.sandbox.dir());

    cosign
}

/// Returns the public key.
fn generate_key(lab: &Lab, name: &str) -> Result<String> {
    cosign(lab, &["generate-key-pair", "--output-key-prefix", name]).run()?;

    Ok(fs::read_to_string(
        lab.sandbox.dir().join(format!("{name}.pub")),
    )?)
}

/// With no transparency log.
fn sign(lab: &Lab, key: &str, image: &str, as_bundle: bool) -> Result<()> {
    cosign(
        lab,
        &[
            "sign",
            "--yes",
            "--allow-http-registry",
            "--key",
            &format!("{key}.key"),
        ],
    )
    .args(["--use-signing-config=false", "--tlog-upload=false"])
    .args([&format!("--new-bundle-format={as_bundle}"), image])
    .run()?;
    Ok(())
}

fn follow_external(lab: &Lab, image: &Value) -> Result<()> {
    let tag = json!({"name": "latest", "from": {"kind": "DockerImage", "name": image}});

    lab.api
        .patch("imagestreams", EXTERNAL, &json!({"spec": {"tags": [tag]}}))?;
    Ok(())
}

fn wait_for_file(lab: &Lab, path: &str, text: &str) -> Result<()> {
    wait_until(path, || {
        Ok(lab.nodes()[0].text(path).as_deref() == Some(text))
    })
}

#[test]
fn a_pool_takes_only_signed_bases_in_either_of_cosigns_formats() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let trusted = generate_key(&lab, "trusted")?;
    generate_key(&lab, "stranger")?;

    let mut settings = live(&["/etc/a"]);
    settings["baseVerification"] = json!({"publicKeys": [trusted]});
    sign(&lab, "trusted", &lab.base.pinned, false)?;
    lab.take_over(settings)?;

    let moved = push_marked_base(&lab, "moved", &lab.base.reference)?;
    lab.expect("ImageBuildDegraded", &format!("{moved} is not signed"))?;
    sign(&lab, "stranger", &moved, true)?;
    lab.expect("ImageBuildDegraded", "no signature from a trusted key")?;

    lab.write_files("50-a", &[("/etc/a", "edited")])?;
    wait_for_file(&lab, "/etc/a", "edited")?;
    assert_eq!(lab.nodes()[0].text("/usr/share/mark"), None);

    sign(&lab, "trusted", &moved, true)?;
    wait_for_file(&lab, "/usr/share/mark", "moved")?;
    lab.settle("worker")?;

    let external = push_marked_base(&lab, "external", &lab.registry.reference("elsewhere:1"))?;
    follow_external(&lab, &json!(external))?;
    lab.expect("ImageBuildDegraded", &format!("{external} is not signed"))?;

    sign(&lab, "trusted", &external, true)?;
    wait_for_file(&lab, "/usr/share/mark", "external")?;
    settle_on_mark(&lab, "external")
}

#[test]
fn edits_go_on_after_the_base_is_gone_from_its_registry() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let upstream = Registry::start()?;
    let base = upstream.push_base()?.pinned;

    let mut settings = live(&["/etc/a"]);
    settings["baseImage"] = json!(base);
    lab.take_over(settings)?;

    let (_, digest) = base.split_once('@').unwrap();
    let copy = lab
        .registry
        .reference(&format!("laminate/laminate-bases@{digest}"));
    wait_for("the copy", || {
        lab.registry.crane(&["validate", "--remote", &copy]).run()
    })?;

    // As a new pod, it has no cache.
    upstream.crane(&["delete", &base]).run()?;
    lab.controller.kill();
    fs::remove_dir_all(lab.sandbox.dir().join("home/.cache"))?;
    lab.controller.start()?;

    lab.write_files("50-a", &[("/etc/a", "edited")])?;
    lab.settle("worker")?;
    assert_has(&lab.laminate(&["diff", "worker"]).run()?, "+edited");

    an_image_with_secrets_is_not_promoted(&lab)
}

fn an_image_with_secrets_is_not_promoted(lab: &Lab) -> Result<()> {
    let user = json!({"name": "core", "passwordHash": "$6$hash"});
    roll_out(
        lab,
        &ignition("60-core", json!({"passwd": {"users": [user]}})),
    )?;
    let history = lab.history()?;

    follow_external(lab, &history[0]["image"])?;

    lab.expect(
        "Degraded",
        "needs the secrets of the pool that it was made for",
    )?;
    assert_eq!(lab.history()?, history);
    Ok(())
}
