//! What the Deployments and the DaemonSet have in common, and their templates leave out.
//!
//! `objects` calls this for each of them. Each has one container, named after its component.

use serde_json::{Value, json};

use crate::api::names;
use crate::api::settings::Settings;

pub const NAME_LABEL: &str = "app.kubernetes.io/name";
/// The registry's image would run as root. OpenShift gives each pod a user itself.
const REGISTRY_USER: u32 = 65532;

pub fn complete(workload: &mut Value, settings: &Settings, is_openshift: bool) {
    let spec = &mut workload["spec"];
    let component = &spec["template"]["spec"]["containers"][0]["name"];
    let labels = json!({NAME_LABEL: names::MANAGER, names::COMPONENT: component});
    spec["selector"] = json!({"matchLabels": labels});
    spec["template"]["metadata"] = json!({"labels": labels});

    let pod = &mut spec["template"]["spec"];
    pod["nodeSelector"] = json!({"kubernetes.io/os": "linux"});

    let pull_secrets = settings.pod_pull_secrets();
    if !pull_secrets.is_empty() {
        pod["imagePullSecrets"] = json!(pull_secrets);
    }
    if pod["hostNetwork"] == true && needs_cluster_dns(&settings.registry.repository) {
        pod["dnsPolicy"] = json!("ClusterFirstWithHostNet");
    }

    let container = &mut pod["containers"][0];
    if container["securityContext"].is_null() {
        restrict(container, is_openshift);
    }
    complete_role(container);
}

/// Whether the registry goes by a Service's name, which a host's resolver does not know.
fn needs_cluster_dns(repository: &str) -> bool {
    let host = repository.split(['/', ':']).next().unwrap_or_default();

    host.ends_with(".svc") || host.contains(".svc.")
}

/// Meets the `restricted` Pod Security Standard.
fn restrict(container: &mut Value, is_openshift: bool) {
    container["securityContext"] = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });

    if container["name"] == "registry" && !is_openshift {
        container["securityContext"]["runAsUser"] = json!(REGISTRY_USER);
    }
}

/// Only laminate's own roles have `args`, and any other container is left alone.
fn complete_role(container: &mut Value) {
    let Some(args) = container["args"].as_array_mut() else {
        return;
    };
    args.push(json!("--namespace=$(POD_NAMESPACE)"));

    let mut environment = vec![
        variable_from_field("POD_NAMESPACE", "metadata.namespace"),
        variable_from_field("NODE_NAME", "spec.nodeName"),
    ];
    if let Some(from_template) = container["env"].as_array() {
        environment.extend_from_slice(from_template);
    }
    container["env"] = json!(environment);

    if container["ports"].is_null() {
        container["ports"] = json!([{"name": "metrics", "containerPort": 8080}]);
    }
    container["livenessProbe"] = json!({
        "httpGet": {"path": "/healthz", "port": "metrics"},
        "timeoutSeconds": 5,
        "failureThreshold": 6,
    });
    container["readinessProbe"] = json!({
        "httpGet": {"path": "/readyz", "port": "metrics"},
        "timeoutSeconds": 5,
        "periodSeconds": 5,
    });
}

fn variable_from_field(name: &str, field: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
}
