//! The plain manifests, Kustomize, Helm and the OLM bundle, each through its tool and the API server.

use std::fs;
use std::process::Command;

use anyhow::Result;
use laminate_e2e::{ControlPlane, Registry, Run, Sandbox, objects, require, role, tools, wait_for};
use serde_json::{Value, json};

use crate::{assert_has, manifest};

const EXTRA_KINDS: [&str; 4] = [
    "poddisruptionbudget",
    "networkpolicy",
    "servicemonitor",
    "prometheusrule",
];

#[test]
fn every_packaging_is_accepted_by_its_tool_and_by_the_api_server() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let printed = sandbox.laminate(&["install", "--dry-run"])?.run()?;
    assert!(!printed.contains("name: machineconfigs.machineconfiguration"));
    assert!(!printed.contains("kind: APIService"));

    let plane = ControlPlane::start(&sandbox)?;
    plane
        .kubectl(&["apply", "--server-side", "-f", "-"])
        .run_with(printed.as_bytes())?;

    kustomize_gives_the_same_objects(&plane)?;
    only_the_daemon_needs_a_privileged_namespace(&plane)?;
    under_olm_the_controller_creates_what_the_bundle_cannot(&plane)?;
    the_example_overlay_and_every_component_apply(&plane)
}

#[test]
fn plain_manifests_warn_of_what_only_a_cluster_could_fill_in() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let warnings = |flags: &[&str]| -> Result<String> {
        let mut install = sandbox.laminate(&["install", "--dry-run"])?;
        let output = install.args(flags).output()?;

        assert!(output.status.success());
        Ok(String::from_utf8(output.stderr)?)
    };

    assert_eq!(warnings(&[])?, "");
    assert!(warnings(&["--signing-secret", "keys"])?.contains("would take unsigned images"));
    assert!(warnings(&["--with-registry"])?.contains("without --dry-run"));
    Ok(())
}

/// The Prometheus Operator's kinds, with no schema, and OpenShift's namespace.
fn add_what_the_extras_need(plane: &ControlPlane) -> Result<()> {
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        let crd = objects::schemaless_crd("monitoring.coreos.com", kind, "Namespaced");
        plane.api.create("customresourcedefinitions", &crd)?;
    }
    plane.api.create(
        "namespaces",
        &json!({"metadata": {"name": "openshift-config"}}),
    )?;

    wait_for("the kinds", || {
        plane
            .kubectl(&["get", "servicemonitors,prometheusrules"])
            .run()
    })?;
    Ok(())
}

fn the_example_overlay_and_every_component_apply(plane: &ControlPlane) -> Result<()> {
    add_what_the_extras_need(plane)?;
    let copy = plane.sandbox.dir().join("kustomize");
    tools::command("cp")
        .arg("-r")
        .arg(manifest("kustomize"))
        .arg(&copy)
        .run()?;
    let file = copy.join("example/kustomization.yaml");
    fs::write(
        &file,
        fs::read_to_string(&file)?.replace("# - ../", "- ../"),
    )?;

    let mut apply = plane.kubectl(&["apply", "--server-side", "--force-conflicts", "-k"]);
    let applied = apply.arg(copy.join("example")).run()?;

    for kind in EXTRA_KINDS {
        assert_has(&applied, kind);
    }
    let pod = &plane.api.get("deployments", "laminate-controller")?["spec"]["template"];
    assert_eq!(pod["metadata"]["labels"]["team"], "platform");
    assert_eq!(pod["spec"]["imagePullSecrets"][0]["name"], "laminate-pull");
    assert_has(
        &pod["spec"]["containers"][0]["image"].to_string(),
        "registry.example.com/laminate:",
    );
    Ok(())
}

fn kustomize_gives_the_same_objects(plane: &ControlPlane) -> Result<()> {
    plane
        .kubectl(&["diff", "--server-side", "-k"])
        .arg(manifest("kustomize/base"))
        .run()?;

    plane
        .kubectl(&["apply", "--server-side", "-k"])
        .arg(manifest("kustomize/oc-api"))
        .run()?;
    Ok(())
}

fn only_the_daemon_needs_a_privileged_namespace(plane: &ControlPlane) -> Result<()> {
    let api = &plane.api;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let namespace = json!({"metadata": {"name": "strict", "labels": labels}});
    api.create("namespaces", &namespace)?;

    for (kind, name, expected_code) in [
        ("deployments", "laminate-controller", 201),
        ("deployments", "laminate-apiserver", 201),
        ("daemonsets", "laminate-daemon", 403),
    ] {
        let account = json!({"metadata": {"name": name}});
        api.create("strict/serviceaccounts", &account)?;
        let workload = api.get(kind, name)?;
        let pod = json!({"metadata": {"name": name}, "spec": workload["spec"]["template"]["spec"]});

        let (code, _) = api.request("POST", "/api/v1/namespaces/strict/pods", Some(&pod))?;

        assert_eq!(code, expected_code, "{name}");
    }
    Ok(())
}

fn under_olm_the_controller_creates_what_the_bundle_cannot(plane: &ControlPlane) -> Result<()> {
    let kinds = "daemonset,validatingadmissionpolicy,validatingadmissionpolicybinding";
    plane.kubectl(&["delete", kinds, "laminate-daemon"]).run()?;
    grant_the_bundles_permissions(plane)?;

    let daemon_image = ["--daemon-image", "image"];
    let controller = role(plane, "controller", "controller", &daemon_image)?;

    controller.wait_for("it makes the DaemonSet and the pool's CRD", || {
        let daemon_set = plane.api.get("daemonsets", "laminate-daemon");
        let pools = plane.api.get("machineconfigpools", "");
        daemon_set.and(pools)
    })?;
    controller.kill();
    Ok(())
}

/// Replaces the controller's rules by those of the ClusterServiceVersion.
fn grant_the_bundles_permissions(plane: &ControlPlane) -> Result<()> {
    let path = manifest("olm/manifests/laminate.clusterserviceversion.yaml");
    let yaml = fs::read_to_string(path)?;
    // kubectl serves only to turn YAML into JSON.
    let converted = plane
        .kubectl(&["label", "--local", "-f", "-", "a=b", "-o", "json"])
        .run_with(yaml.as_bytes())?;
    let csv: Value = serde_json::from_str(&converted)?;

    for (kind, field) in [
        ("role", "permissions"),
        ("clusterrole", "clusterPermissions"),
    ] {
        let patch = json!({"rules": csv["spec"]["install"]["spec"][field][0]["rules"]});
        plane
            .kubectl(&["patch", kind, "laminate-controller", "--type=merge"])
            .args(["-p", &patch.to_string()])
            .run()?;
    }
    Ok(())
}

#[test]
fn the_helm_chart_passes_its_values_on_and_upgrades_its_crds() -> Result<()> {
    let plane = ControlPlane::start(&Sandbox::new()?)?;

    helm_installs_the_settings(&plane)?;
    every_value_arrives(&plane)?;
    the_schema_refuses_a_misspelt_value(&plane)?;
    the_controller_upgrades_the_crds(&plane)?;
    the_release_script_publishes_the_chart(&plane)
}

fn helm_upgrade(plane: &ControlPlane, values: &Value) -> Result<Command> {
    let file = plane.sandbox.write("values.json", values.to_string())?;

    let mut helm = plane.command(
        "helm",
        &["upgrade", "laminate", "-n", "laminate", "--values"],
    );
    helm.arg(file).arg(manifest("helm/laminate"));
    Ok(helm)
}

fn every_value_arrives(plane: &ControlPlane) -> Result<()> {
    add_what_the_extras_need(plane)?;
    let on = json!({"enabled": true});
    let toleration = json!({"key": "infra", "operator": "Exists"});
    let term = json!({"matchExpressions": [{"key": "zone", "operator": "Exists"}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});

    let values = json!({
        "imagePullPolicy": "Always",
        "imagePullSecrets": [{"name": "own"}],
        "labels": {"team": "platform"},
        "controller": {
            "replicas": 2,
            "resources": {"limits": {"memory": "1Gi"}},
            "nodeSelector": {"infra": "true"},
            "tolerations": [toleration],
            "affinity": affinity,
            "priorityClassName": "high",
        },
        "daemon": {"podAnnotations": {"a": "1"}},
        "openshift": on,
        "disruptionBudget": on,
        "networkPolicy": on,
        "serviceMonitor": on,
        "prometheusRule": {"enabled": true, "labels": {"release": "prometheus"}},
        "settings": {"registry": {"repository": "registry.os.svc:5000/os"}},
    });
    helm_upgrade(plane, &values)?.run()?;

    let controller = &plane.api.get("deployments", "laminate-controller")?["spec"];
    let pod = &controller["template"]["spec"];
    assert_eq!(controller["replicas"], 2);
    assert_eq!(
        pod["nodeSelector"],
        json!({"infra": "true", "kubernetes.io/os": "linux"})
    );
    assert_eq!(pod["tolerations"][3], toleration);
    assert_eq!(pod["affinity"], affinity);
    assert_eq!(pod["priorityClassName"], "high");
    assert_eq!(pod["containers"][0]["imagePullPolicy"], "Always");
    assert_eq!(pod["containers"][0]["resources"]["limits"]["memory"], "1Gi");

    let daemon = &plane.api.get("daemonsets", "laminate-daemon")?["spec"]["template"];
    assert_eq!(daemon["metadata"]["annotations"]["a"], "1");
    assert_eq!(daemon["metadata"]["labels"]["team"], "platform");
    assert_eq!(
        daemon["spec"]["imagePullSecrets"],
        values["imagePullSecrets"]
    );
    assert_eq!(daemon["spec"]["dnsPolicy"], "ClusterFirstWithHostNet");

    let settings = plane.api.get("configmaps", "laminate-settings")?;
    assert_has(
        objects::text(&settings["data"]["settings.yaml"]),
        "imagePullSecrets:\n- own",
    );
    plane
        .api
        .get("openshift-config/roles", "laminate-controller")?;

    let get = [
        "get",
        &EXTRA_KINDS.join(","),
        "-l",
        "team=platform",
        "-o",
        "yaml",
    ];
    let extras = plane.kubectl(&get).run()?;
    for words in [
        "PodDisruptionBudget",
        "NetworkPolicy",
        "ServiceMonitor",
        "release: prometheus",
        "{{ $labels.pool }}",
    ] {
        assert_has(&extras, words);
    }
    Ok(())
}

fn the_schema_refuses_a_misspelt_value(plane: &ControlPlane) -> Result<()> {
    for (values, words) in [
        (json!({"controller": {"nodeSelecter": {}}}), "nodeSelecter"),
        (json!({"settings": {"registry": {"repo": "a"}}}), "repo"),
        (json!({"settings": {"mode": "Daemon"}}), "mode"),
    ] {
        assert_has(&helm_upgrade(plane, &values)?.refusal()?, words);
    }
    Ok(())
}

fn the_controller_upgrades_the_crds(plane: &ControlPlane) -> Result<()> {
    let crd = "layeredpools.laminate.dev";
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/dockerfile";
    let removal = json!([{"op": "remove", "path": field}]).to_string();
    plane
        .kubectl(&["patch", "crd", crd, "--type=json", "-p", &removal])
        .run()?;

    let deployment = plane.api.get("deployments", "laminate-controller")?;
    assert_has(&deployment["spec"].to_string(), "--upgrade-crds");
    let controller = role(plane, "controller", "controller", &["--upgrade-crds"])?;

    controller.wait_for("it puts the field back", || {
        let stored = plane.api.get("customresourcedefinitions", crd)?;
        require(stored.pointer(field).is_some(), "not yet")
    })?;
    controller.kill();
    Ok(())
}

fn the_release_script_publishes_the_chart(plane: &ControlPlane) -> Result<()> {
    let registry = Registry::start_in(&plane.sandbox, &json!({}))?;
    let charts = format!("oci://{}/charts", registry.host);
    let script = tools::repository().join("hack/chart.sh");

    let mut publish = plane.command(script, &["example.com/laminate:2", &charts]);
    publish.env("DIST", plane.sandbox.dir()).run()?;

    let chart = format!("{charts}/laminate");
    let values = plane
        .command("helm", &["show", "values", "--plain-http", &chart])
        .run()?;
    assert_has(&values, "image: \"example.com/laminate:2\"");
    Ok(())
}

fn helm_installs_the_settings(plane: &ControlPlane) -> Result<()> {
    let chart = manifest("helm/laminate");
    plane
        .command("helm", &["lint", "--strict"])
        .arg(&chart)
        .run()?;

    let settings = "settings.ocApi=true,settings.registry.pullSecret=pull";
    plane
        .command("helm", &["install", "laminate", "-n", "os"])
        .args(["--create-namespace", "--set", settings])
        .arg(&chart)
        .run()?;

    let doctor = plane
        .command(tools::laminate()?, &["doctor", "-n", "os"])
        .outcome()?;
    assert_has(&doctor.stdout, "Secret os/pull does not exist");

    let daemon_role = plane
        .kubectl(&["get", "role", "laminate-daemon", "-n", "os", "-o", "yaml"])
        .run()?;
    assert_has(&daemon_role, "- pull\n");

    // The later steps find it in the lab's own namespace.
    plane
        .command("helm", &["uninstall", "laminate", "-n", "os"])
        .run()?;
    let install = [
        "install",
        "laminate",
        "-n",
        "laminate",
        "--create-namespace",
    ];
    plane.command("helm", &install).arg(&chart).run()?;
    Ok(())
}
