use std::fs;

use anyhow::Result;
use laminate_e2e::{Lab, Run, data_url, tools, wait_until};
use serde_json::json;

use crate::{assert_has, file, ignition, live, roll_out};

#[test]
fn a_planted_secret_reaches_its_nodes_and_nothing_else() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    let config = |secret: &str| {
        let files = [
            file("/etc/app/key", secret, 0o600),
            file("/var/lib/kubelet/config.json", secret, 0o600),
        ];
        ignition(
            "50-a",
            json!({"storage": {"files": files}, "passwd": {"users": [{"name": "core", "passwordHash": secret}]}}),
        )
    };
    let mut settings = live(&["/etc/app"]);
    settings["secretPaths"] = json!(["/etc/app/key"]);
    lab.api
        .apply("machineconfigs", &config("plantedplantedplanted1"))?;
    lab.take_over(settings)?;
    roll_out(&lab, &config("plantedplantedplanted2"))?;
    assert!(lab.nodes().iter().all(|node| {
        [
            "/etc/app/key",
            "/var/lib/kubelet/config.json",
            "/etc/shadow",
        ]
        .iter()
        .all(|path| node.text(path).unwrap().contains("planted2"))
    }));

    let mut seen = lab.laminate(&["diff", "worker"]).run()?;
    assert_has(&seen, "secret contents, not shown");
    seen += &lab
        .laminate(&["plan", "worker", "-f", "-"])
        .run_with(config("plantedplantedplanted3").to_string().as_bytes())?;
    seen += &lab
        .plane
        .kubectl(&[
            "get",
            "-A",
            "-o",
            "json",
            "nodes,events,configmaps,mcp,laminate",
        ])
        .run()?;
    seen += &lab
        .plane
        .kubectl(&["get", "mc", "-o", "json", "-l", "laminate.dev/generated"])
        .run()?;
    seen += &(lab.controller.log() + &lab.nodes()[0].daemon.log());
    let blobs = tools::command("find")
        .arg(lab.registry.storage())
        .args(["-name", "data", "-exec", "gzip", "-cdf", "{}", "+"])
        .run()?;
    assert_has(&blobs, "/etc/app/key");
    for form in ["planted", "cGxhbnRlZHBsYW50", &data_url("planted")[6..]] {
        assert!(!seen.contains(form) && !blobs.contains(form), "{form}");
    }

    // Every daemon can read every sealed ConfigMap, and open only those granted to its own Node's key.
    let daemon = lab
        .plane
        .account_kubeconfig("laminate-daemon", Some("node-1"))?;
    let as_daemon = |args: &[&str]| {
        let mut command = lab.plane.kubectl(args);
        command.env("KUBECONFIG", &daemon);
        command
    };
    as_daemon(&[
        "annotate",
        "node",
        "node-1",
        "machineconfiguration.openshift.io/reason=mine",
        "--overwrite",
    ])
    .run()?;
    for (args, why) in [
        (
            &[
                "annotate",
                "node",
                "node-2",
                "machineconfiguration.openshift.io/reason=theirs",
                "--overwrite",
            ][..],
            "only the Node that it runs on",
        ),
        (
            &["label", "node", "node-1", "node-role.kubernetes.io/infra="],
            "only its own annotations",
        ),
        (
            &["annotate", "node", "node-1", "laminate.dev/order-"],
            "only its own annotations",
        ),
        (&["get", "secret", "laminate-cluster-key"], "forbidden"),
        (&["get", "machineconfigs"], "forbidden"),
    ] {
        assert_has(&as_daemon(args).refusal()?, why);
    }
    Ok(())
}

#[test]
fn nodes_take_only_signed_images_from_the_configured_repositories() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let sandbox = &lab.sandbox;
    let use_key = |name: &str, install: bool| {
        let key = tools::command("openssl")
            .args([
                "genpkey",
                "-algorithm",
                "EC",
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
            ])
            .run()?;
        lab.api.apply(
            "secrets",
            &json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"a.key": key}}),
        )?;
        if install {
            let starts = lab.controller.starts();
            lab.laminate(&["install", "--no-wait", "--signing-secret", name])
                .run()?;
            wait_until("the controller to take up its settings", || {
                Ok(lab.controller.starts() > starts)
            })?;
        }
        sandbox.write(
            &format!("{name}.pub"),
            tools::command("openssl")
                .args(["pkey", "-pubout"])
                .run_with(key.as_bytes())?,
        )
    };
    let verify = |key: &std::path::Path| {
        let mut cosign = sandbox.command("cosign");
        cosign.args([
            "verify",
            "--insecure-ignore-tlog",
            "--allow-http-registry",
            "--new-bundle-format=false",
            "--key",
        ]);
        cosign
            .arg(key)
            .arg(lab.annotation("node-1", "mco/currentImage")?)
            .run()
    };
    let first = use_key("first", true)?;
    lab.take_over(json!({}))?;
    verify(&first)?;
    assert!(verify(&use_key("stranger", false)?).is_err());
    let second = use_key("second", true)?;
    laminate_e2e::wait_for("a signature by the new key", || verify(&second))?;

    // The key is replaced behind the settings' back, so the nodes do not trust it.
    use_key("second", false)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.expect("NodeDegraded", "no signature from a trusted key")?;
    assert!(
        lab.api.get("nodes", "node-1")?["spec"]["unschedulable"].is_null()
            && lab.nodes()[0].boots() == 2
    );

    lab.controller.kill();
    let digest = lab.base.pinned.split_once('@').unwrap().1;
    for (image, why) in [
        (lab.base.pinned.clone(), "is not signed"),
        (
            format!("localhost:1/os@{digest}"),
            "not one of laminate's repositories",
        ),
    ] {
        lab.api.patch(
            "nodes",
            "node-1",
            &json!({"metadata": {"annotations": {"laminate.dev/stageImage": image}}}),
        )?;
        wait_until(why, || {
            Ok(lab.annotation("node-1", "mco/reason")?.contains(why))
        })?;
    }
    assert!(fs::read_to_string(lab.nodes()[0].path("/etc/a")).is_err());
    Ok(())
}
