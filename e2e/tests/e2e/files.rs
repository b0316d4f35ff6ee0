//! People's files on a real disk: Butane's local files, `convert`, `--strict`, and errors.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use anyhow::Result;
use laminate_e2e::{Lab, Run, Sandbox, tools};
use serde_json::json;

use crate::{assert_has, live};

const HEADER: &str = "variant: fcos\nversion: 1.7.0\n";

/// Runs in the sandbox's directory.
fn laminate(sandbox: &Sandbox, words: &str) -> Result<Command> {
    let mut command = sandbox.laminate(&words.split(' ').collect::<Vec<_>>())?;
    command.current_dir(sandbox.dir());

    Ok(command)
}

/// A directory `site` with a Butane config, and beside it all that this takes in.
fn write_site(sandbox: &Sandbox) -> Result<()> {
    let config = "\
ignition: {config: {merge: [{local: child.ign}]}}
storage:
  trees: [{local: tree, path: /etc/app}]
  files:
  - {path: /etc/app/switch, contents: {inline: on}}
";
    let child = json!({
        "ignition": {"version": "3.4.0"},
        "storage": {"files": [{"path": "/etc/app/switch", "append": [{"source": "data:,!"}]}]},
    });

    sandbox.write("site/50_App.bu", format!("{HEADER}{config}"))?;
    sandbox.write("site/child.ign", child.to_string())?;
    sandbox.write("site/tree/values.yaml", "{{ not YAML }}\n".repeat(1000))?;

    let script = sandbox.write("site/tree/run", "#!/bin/sh\n")?;
    fs::set_permissions(script, fs::Permissions::from_mode(0o700))?;
    symlink("/etc/hostname", sandbox.dir().join("site/tree/name"))?;
    Ok(())
}

#[test]
fn what_convert_prints_is_applied_and_reaches_a_node() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let sandbox = &lab.plane.sandbox;
    write_site(sandbox)?;
    lab.take_over(live(&["/etc/app"]))?;

    let converted = laminate(sandbox, "convert site -d site --strict")?.run()?;
    let mut apply = lab.plane.kubectl(&["apply", "-f", "-"]);
    assert_has(&apply.run_with(converted.as_bytes())?, "/50-app created");
    lab.settle("worker")?;

    let node = &lab.nodes()[0];
    assert_eq!(node.text("/etc/app/switch").unwrap(), "on!");
    assert_eq!(node.text("/etc/app/values.yaml").unwrap().len(), 15_000);

    let mut plan = lab.laminate(&["plan", "worker", "-f", "site", "-d", "site"]);
    assert_has(&plan.current_dir(sandbox.dir()).run()?, "No changes.");
    Ok(())
}

#[test]
fn a_tree_keeps_its_links_and_tells_programs_from_other_files() -> Result<()> {
    let sandbox = Sandbox::new()?;
    write_site(&sandbox)?;

    let rendered = laminate(&sandbox, "render site -d site --pool infra -o json")?.json()?;

    assert_eq!(rendered["files"]["/etc/app/run"]["mode"], "0755");
    assert_eq!(rendered["files"]["/etc/app/values.yaml"]["mode"], "0644");
    assert_eq!(rendered["links"], json!({"/etc/app/name": "/etc/hostname"}));
    Ok(())
}

#[test]
fn no_local_path_leaves_its_directory() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let secret = sandbox.write("files-private/secret", "hunter2")?;
    sandbox.write("files/inside/plain", "plain")?;

    let files = sandbox.dir().join("files");
    symlink(&secret, files.join("absolute"))?;
    symlink("../files-private", files.join("relative"))?;
    symlink("inside/plain", files.join("harmless"))?;
    tools::command("mkfifo").arg(files.join("pipe")).run()?;

    let convert = |body: &str, flags: &str| {
        sandbox.write("a.bu", format!("{HEADER}{body}"))?;
        laminate(&sandbox, &format!("convert a.bu{flags}"))
    };
    let file = |path| format!("storage: {{files: [{{path: /a, contents: {{local: {path}}}}}]}}");

    for path in [
        "../files-private/secret",
        "inside/../../absent",
        "absolute",
        "relative/secret",
    ] {
        for body in [
            file(path),
            format!("storage: {{trees: [{{local: {path}}}]}}"),
            format!("systemd: {{units: [{{name: a.service, contents_local: {path}}}]}}"),
            format!("passwd: {{users: [{{name: core, ssh_authorized_keys_local: [{path}]}}]}}"),
            format!("ignition: {{config: {{merge: [{{local: {path}}}]}}}}"),
        ] {
            let refusal = convert(&body, " -d files")?.refusal()?;
            assert_has(&refusal, &format!("{path:?} leads out of --files-dir"));
        }
    }

    for (path, flags, words) in [
        (secret.to_str().unwrap(), " -d files", "No such file"),
        ("pipe", " -d files", "it is not a plain file"),
        (
            "harmless",
            "",
            "name the directory that holds it with --files-dir",
        ),
    ] {
        assert_has(&convert(&file(path), flags)?.refusal()?, words);
    }

    for path in ["harmless", "/inside/plain", "inside/../harmless"] {
        assert_has(&convert(&file(path), " -d files")?.run()?, "cGxhaW4=");
    }
    Ok(())
}

#[test]
fn every_error_is_printed_and_strict_fails_for_a_warning() -> Result<()> {
    let sandbox = Sandbox::new()?;
    sandbox.write(
        "bad/a.bu",
        format!("{HEADER}storage: {{files: [{{path: a}}]}}"),
    )?;
    sandbox.write("bad/b.yaml", "\nkind: MachineConfg")?;
    sandbox.write("odd.bu", format!("{HEADER}colour: red"))?;

    let refusal = laminate(&sandbox, "render bad absent.yaml")?.refusal()?;

    assert_eq!(refusal.lines().count(), 3, "{refusal}");
    assert_has(&refusal, "error: bad/a.bu:3: storage.files[0].path: ");
    assert_has(&refusal, "error: bad/b.yaml:2: kind \"MachineConfg\"");
    assert_has(&refusal, "error: reading absent.yaml: ");

    for command in ["render odd.bu", "convert odd.bu"] {
        laminate(&sandbox, command)?.run()?;

        let strict = laminate(&sandbox, &format!("{command} --strict"))?.outcome()?;
        assert_eq!((strict.code, strict.stdout.as_str()), (Some(1), ""));
        assert_has(&strict.stderr, "warning: odd.bu:3: colour: unknown field");
    }
    Ok(())
}

#[test]
fn convert_refuses_what_a_cluster_would_lose() -> Result<()> {
    let sandbox = Sandbox::new()?;
    sandbox.write(
        "a/config.bu",
        format!("{HEADER}systemd: {{units: [{{name: a.service}}]}}"),
    )?;
    sandbox.write("b/config.bu", HEADER)?;
    sandbox.write("b/My File.yaml", "kind: MachineConfig")?;

    let refusal = laminate(&sandbox, "convert a b")?.refusal()?;

    assert_has(&refusal, "a/config.bu has a config named config too");
    assert_has(&refusal, "Kubernetes takes no name \"My File\"");
    Ok(())
}
