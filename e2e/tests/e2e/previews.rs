//! `laminate plan` for a pull request: two sets of files compared with no cluster, and a pool that
//! exists only among the files.

use std::fs;
use std::process::Command;

use anyhow::Result;
use laminate_e2e::{Lab, Run, Sandbox, files_config, machine_config, objects, tools};
use serde_json::{Value, json};

use crate::{assert_has, file, ignition, live};

/// Writes the two sides into the directories `old` and `new`.
fn compare(sandbox: &Sandbox, old: &[Value], new: &[Value]) -> Result<Command> {
    sandbox.write("old/all.json", json!(old).to_string())?;
    sandbox.write("new/all.json", json!(new).to_string())?;

    let mut plan = sandbox.laminate(&["plan", "worker", "--before", "old", "-f", "new"])?;
    plan.current_dir(sandbox.dir());
    Ok(plan)
}

fn preview(plan: &mut Command) -> Result<Value> {
    Ok(plan.args(["-o", "json"]).json()?[0].take())
}

fn files(files: &[(&str, &str)]) -> Value {
    files_config("50-a", "worker", files)
}

fn settings(spec: Value) -> Value {
    objects::layered_pool("worker", spec)
}

fn switched(unit: &str, is_enabled: bool) -> Value {
    let units = json!([{"name": unit, "enabled": is_enabled}]);

    ignition("50-a", json!({"systemd": {"units": units}}))
}

/// Under which `/etc/chrony.conf` restarts its unit, and changes in two directories need nothing.
fn rules() -> Value {
    let mut spec = live(&["/etc/app", "/var/usrlocal"]);
    let restart = json!({"type": "Restart", "restart": {"serviceName": "chronyd.service"}});
    let chrony = json!({"path": "/etc/chrony.conf", "actions": [restart]});

    spec["disruption"]["files"]
        .as_array_mut()
        .unwrap()
        .push(chrony);
    spec
}

#[test]
fn a_comparison_agrees_with_the_clusters_plan() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let sandbox = &lab.plane.sandbox;
    let old = [files(&[("/etc/app/a", "1")]), settings(rules())];
    lab.api.apply("machineconfigs", &old[0])?;
    lab.take_over(rules())?;

    let argument = machine_config("50-a", "worker", json!({"kernelArguments": ["quiet"]}));
    let package = machine_config("50-a", "worker", json!({"extensions": ["usbguard"]}));
    for (config, disruption) in [
        (old[0].clone(), "None"),
        (
            files(&[("/etc/app/a", "2"), ("/etc/chrony.conf", "b")]),
            "Live",
        ),
        (files(&[("/usr/local/bin/a", "")]), "Live"),
        (files(&[("/etc/other", "")]), "Reboot"),
        (switched("chronyd.service", false), "Reboot"),
        (argument, "Reboot"),
        (package, "Reboot"),
    ] {
        let new = [config, settings(rules())];
        let assumed = preview(&mut compare(sandbox, &old, &new)?)?;
        let exact = preview(compare(sandbox, &old, &new)?.args(["--base", &lab.base.pinned]))?;
        let mut plan = lab.laminate(&["plan", "worker", "-f"]);
        let real = preview(plan.arg(sandbox.dir().join("new")))?;

        assert_eq!(real["disruption"], disruption, "{real}");
        for field in [
            "changed",
            "disruption",
            "reason",
            "actions",
            "build",
            "packages",
        ] {
            assert_eq!(assumed[field], real[field], "{field} of {real}");
            assert_eq!(exact[field], real[field], "{field} of {real}");
        }
        assert_eq!(exact["files"], real["files"]);
        assert_has(&assumed["notes"].to_string(), "without --base");
        assert!(!exact["notes"].to_string().contains("--base"));
    }

    a_pool_among_the_files_takes_its_nodes_from_another(&lab)
}

fn a_pool_among_the_files_takes_its_nodes_from_another(lab: &Lab) -> Result<()> {
    let role = json!({"metadata": {"labels": {"node-role.kubernetes.io/infra": ""}}});
    lab.api.patch("nodes", "node-1", &role)?;

    let mut pool = objects::pool("infra");
    pool["metadata"]["labels"] = json!({"machineconfiguration.openshift.io/layered": ""});
    let config = files_config("60-b", "infra", &[("/etc/app/b", "b")]);
    let given = json!([pool, config, objects::layered_pool("infra", rules())]);

    let mut plan = lab.laminate(&["plan", "infra", "-f", "-"]);
    let text = plan.run_with(given.to_string().as_bytes())?;

    assert_has(&text, "added /etc/app/b");
    assert_has(&text, "1 node will apply it live");
    assert_has(&text, "the cluster has no such pool yet");
    assert!(lab.api.find("machineconfigpools", "infra")?.is_none());
    Ok(())
}

#[test]
fn without_a_base_what_it_might_hold_is_assumed() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let nothing = [files(&[])];

    for is_enabled in [true, false] {
        let unit = [switched("zincati.service", is_enabled)];
        for (old, new) in [(&nothing, &unit), (&unit, &nothing)] {
            assert_eq!(
                preview(&mut compare(&sandbox, old, new)?)?["disruption"],
                "Reboot"
            );
        }
    }

    let mut owned = file("/etc/app/a", "a", 0o640);
    owned["group"] = json!({"name": "chrony"});
    let link = json!({"path": "/etc/app/b", "target": "/usr/bin/true", "hard": true});
    let config = json!({
        "storage": {"files": [owned], "links": [link]},
        "passwd": {"users": [{"name": "admin", "sshAuthorizedKeys": ["key"]}]},
    });
    let new = [ignition("50-a", config), settings(rules())];

    let text = compare(&sandbox, &nothing, &new)?.arg("--strict").run()?;

    assert_has(&text, "owner 0:chrony");
    assert_has(
        &text,
        "added /var/home/admin/.ssh/authorized_keys.d/ignition",
    );
    assert_has(&text, "Nodes:  each will apply it live");
    Ok(())
}

#[test]
fn a_change_beneath_the_config_names_the_first_build_that_runs() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let side = |base: &str, context: &str, repository: &str| {
        let spec = json!({
            "baseImage": base,
            "packages": ["tcpdump"],
            "dockerfile": "COPY a /usr/share/a",
            "buildContext": [{"configMap": "site"}],
        });
        let site =
            json!({"kind": "ConfigMap", "metadata": {"name": "site"}, "data": {"a": context}});

        [
            settings(spec),
            site,
            files(&[("/etc/yum.repos.d/a.repo", repository)]),
        ]
    };

    for (new, build) in [
        (side("a", "a", "a"), json!(null)),
        (side("b", "a", "a"), json!("worker-build-mco-content")),
        (
            side("a", "b", "a"),
            json!("worker-build-mco-content-custom"),
        ),
        (side("a", "a", "b"), json!("worker-build-mco-content")),
    ] {
        let preview = preview(&mut compare(&sandbox, &side("a", "a", "a"), &new)?)?;

        assert_eq!(preview["build"], build);
        assert_eq!(preview["changed"], !build.is_null());
    }

    let without_builds = [settings(json!({"baseImage": "a"})), files(&[])];
    let preview = preview(&mut compare(
        &sandbox,
        &side("a", "a", "a"),
        &without_builds,
    )?)?;
    assert_eq!(preview["build"], json!(null));
    assert_eq!(preview["reason"], "the base or its packages change");
    Ok(())
}

#[test]
fn every_example_renders_strictly_and_costs_what_its_readme_says() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let examples = tools::repository().join("examples");
    let readme = fs::read_to_string(examples.join("README.md"))?;
    let laminate = |args: &[&str]| {
        let mut command = sandbox.laminate(args)?;
        command.current_dir(&examples).arg("--strict");
        anyhow::Ok(command)
    };

    laminate(&["render", "."])?.run()?;
    laminate(&["render", "pool.yaml"])?.run()?;

    let mut checked = 0;
    for entry in fs::read_dir(&examples)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if matches!(name.as_str(), "README.md" | "pool.yaml") {
            continue;
        }
        laminate(&["render", &name])?.run()?;

        let plan = [
            "plan",
            "worker",
            "--before",
            "pool.yaml",
            "-f",
            "pool.yaml",
            &name,
        ];
        let preview = preview(&mut laminate(&plan)?)?;
        let row = readme
            .lines()
            .find(|line| line.starts_with(&format!("| [`{name}`]")));
        let disruption = objects::text(&preview["disruption"]);
        assert_has(row.unwrap_or(&name), &format!("| {disruption} |"));
        checked += 1;
    }

    assert_eq!(readme.matches("\n| [`").count(), checked);
    Ok(())
}

#[test]
fn a_changed_config_that_the_pool_does_not_select_is_named() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let old = [files(&[]), files_config("same", "master", &[])];
    let misspelt = files_config("new", "wroker", &[]);

    let text = compare(&sandbox, &old, &[&old[..], &[misspelt]].concat())?.run()?;

    assert_has(&text, "No changes.");
    assert_has(
        &text,
        "does not select these configs, which change too: new",
    );

    let mut pool = objects::pool("worker");
    pool["spec"]["machineConfigSelector"] = json!({"matchLabels": {"site": "a"}});
    let outcome = compare(&sandbox, &old, &[files(&[]), pool])?.outcome()?;
    assert_has(&outcome.stderr, "machineConfigSelector wants other labels");
    Ok(())
}

#[test]
fn no_format_prints_a_secret() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let password = |hash: &str| {
        let users = json!([{"name": "core", "passwordHash": hash}]);
        ignition("60-b", json!({"passwd": {"users": users}}))
    };
    let old = [
        files(&[
            ("/var/lib/kubelet/config.json", "hunter1"),
            ("/etc/moved", "hunter2"),
            ("/etc/keys/deleted", "hunter3"),
        ]),
        password("hunter4"),
    ];
    let new = [
        files(&[
            ("/var/lib/kubelet/config.json", "hunter5"),
            ("/etc/keys/moved", "hunter2"),
            ("/etc/motd", "hello"),
        ]),
        password("hunter6"),
        settings(json!({"secretPaths": ["/etc/keys/**"]})),
    ];

    for format in [
        &[][..],
        &["-o", "json"],
        &["-o", "yaml"],
        &["-o", "markdown"],
    ] {
        let outcome = compare(&sandbox, &old, &new)?.args(format).outcome()?;
        let printed = outcome.stdout + &outcome.stderr;

        assert_has(&printed, "+hello");
        assert_eq!(printed.matches("secret contents, not shown").count(), 4);
        assert!(!printed.contains("hunter"), "{printed}");
    }
    Ok(())
}

#[test]
fn each_side_has_its_own_local_files() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let butane = "{variant: fcos, version: 1.5.0, storage: {files: [\
                  {path: /etc/motd, contents: {local: motd}}]}}";
    for tree in ["main", "branch"] {
        sandbox.write(&format!("{tree}/configs/a.bu"), butane)?;
        sandbox.write(&format!("{tree}/files/motd"), format!("{tree}\n"))?;
    }
    sandbox.write("shared/motd", "shared")?;

    let plan = |flags: &[&str]| {
        let mut plan =
            sandbox.laminate(&["plan", "infra", "--detailed-exitcode", "-o", "markdown"])?;
        plan.args(["--before", "../main/configs", "-f", "configs"]);
        plan.args(flags)
            .current_dir(sandbox.dir().join("branch"))
            .outcome()
    };

    let inferred = plan(&["-d", "files"])?;
    assert_eq!(inferred.code, Some(2));
    assert_has(&inferred.stdout, "### Pool `infra`: a drain and a reboot\n");
    assert_has(&inferred.stdout, "\n-main\n+branch\n```\n");

    let shared = plan(&["-d", "../shared"])?;
    assert_eq!(shared.code, Some(0));
    assert_has(&shared.stdout, "give --before-files-dir");

    let named = plan(&["-d", "files", "--before-files-dir", "../shared"])?;
    assert_has(&named.stdout, "\n-shared\n");
    Ok(())
}
