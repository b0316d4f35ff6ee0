//! The OLM bundle. What a bundle cannot hold, its controller creates.

use serde_json::{Value, json};

use super::{Files, VERSION, default_shape, in_directory, yaml};
use crate::api::names;
use crate::install::objects::{self, Shape};

pub fn files() -> Files {
    let shape = default_shape();
    let csv = cluster_service_version(&shape);
    let builder = json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": names::BUILDER},
    });
    let annotations = json!({"annotations": {
        "operators.operatorframework.io.bundle.channels.v1": "alpha",
        "operators.operatorframework.io.bundle.manifests.v1": "manifests/",
        "operators.operatorframework.io.bundle.mediatype.v1": "registry+v1",
        "operators.operatorframework.io.bundle.metadata.v1": "metadata/",
        "operators.operatorframework.io.bundle.package.v1": "laminate",
    }});

    let files = [
        (
            "manifests/laminate.clusterserviceversion.yaml",
            yaml(&[csv]),
        ),
        ("manifests/builder.serviceaccount.yaml", yaml(&[builder])),
        ("metadata/annotations.yaml", yaml(&[annotations])),
    ];
    let mut files = in_directory("olm", files);

    for crd in shape.crds().unwrap() {
        let plural = crd["spec"]["names"]["plural"].as_str().unwrap();
        let path = format!("olm/manifests/{plural}.crd.yaml");
        files.insert(path, yaml(&[crd]));
    }
    files
}

fn cluster_service_version(shape: &Shape) -> Value {
    let owned: Vec<Value> = shape.crds().unwrap().iter().map(owned_crd).collect();

    json!({
        "apiVersion": "operators.coreos.com/v1alpha1",
        "kind": "ClusterServiceVersion",
        "metadata": {
            "name": format!("laminate.v{VERSION}"),
            "annotations": {"operatorframework.io/suggested-namespace": names::DEFAULT_NAMESPACE},
        },
        "spec": {
            "displayName": "laminate",
            "description": env!("CARGO_PKG_DESCRIPTION"),
            "version": VERSION,
            "minKubeVersion": "1.30.0",
            "provider": {"name": "laminate"},
            "installModes": [
                {"type": "OwnNamespace", "supported": true},
                {"type": "SingleNamespace", "supported": false},
                {"type": "MultiNamespace", "supported": false},
                {"type": "AllNamespaces", "supported": false},
            ],
            "customresourcedefinitions": {"owned": owned},
            "install": {"strategy": "deployment", "spec": olm_install_spec(shape)},
        },
    })
}

fn owned_crd(crd: &Value) -> Value {
    let kind = &crd["spec"]["names"]["kind"];
    let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];

    json!({
        "name": crd["metadata"]["name"],
        "kind": kind,
        "version": "v1alpha1",
        "displayName": kind,
        "description": schema["description"],
    })
}

/// Under OLM the controller creates the DaemonSet and its policy, and needs the rights to.
fn olm_install_spec(shape: &Shape) -> Value {
    let mut all = shape.part(objects::CONTROLLER).unwrap();
    all.extend(shape.part(objects::DAEMON).unwrap());

    // A bundle can ask for rights only in its own namespace, or in all.
    for object in &mut all {
        if object["kind"] == "Role" && object["metadata"]["namespace"] == "kube-system" {
            object["kind"] = json!("ClusterRole");
        }
    }

    let deployment = all.iter().find(|object| object["kind"] == "Deployment");
    let mut spec = deployment.unwrap()["spec"].clone();
    let args = &mut spec["template"]["spec"]["containers"][0]["args"];
    let daemon_image = format!("--daemon-image={}", shape.image);
    args.as_array_mut().unwrap().push(json!(daemon_image));

    let daemon_set_rule = operand_rule("apps", &["daemonsets"]);
    let policy_rule = operand_rule(
        "admissionregistration.k8s.io",
        &[
            "validatingadmissionpolicies",
            "validatingadmissionpolicybindings",
        ],
    );

    json!({
        "deployments": [{"name": names::CONTROLLER, "spec": spec}],
        "permissions": permissions(&all, "Role", &daemon_set_rule),
        "clusterPermissions": permissions(&all, "ClusterRole", &policy_rule),
    })
}

fn operand_rule(group: &str, resources: &[&str]) -> Value {
    json!({
        "apiGroups": [group],
        "resources": resources,
        "resourceNames": [names::DAEMON],
        "verbs": ["get", "create", "patch"],
    })
}

/// The roles of one kind as OLM lists them, with one more rule for the controller.
fn permissions(objects: &[Value], kind: &str, controller_rule: &Value) -> Vec<Value> {
    let mut permissions = Vec::new();
    for role in objects.iter().filter(|object| object["kind"] == kind) {
        let name = &role["metadata"]["name"];
        let mut rules = role["rules"].as_array().unwrap().clone();
        if name == names::CONTROLLER {
            rules.push(controller_rule.clone());
        }

        permissions.push(json!({"serviceAccountName": name, "rules": rules}));
    }
    permissions
}
