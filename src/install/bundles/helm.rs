//! The Helm chart.
//!
//! Each of its templates holds objects just as `laminate install` has them, and
//! `templates/helm/_helpers.tpl` lays the [`Values`] over those.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{LocalObjectReference, Toleration};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Files, VERSION, dashed, default_shape, extras, in_directory, yaml};
use crate::api::names;
use crate::api::settings::Settings;
use crate::install::objects::{self, Shape};

const HELPERS: &str = include_str!("../../../templates/helm/_helpers.tpl");
const SETTINGS: &str = include_str!("../../../templates/helm/settings.yaml");

type Labels = BTreeMap<String, String>;

#[derive(Default, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct Values {
    /// laminate's own image.
    image: String,
    #[schemars(pattern("^(|Always|IfNotPresent|Never)$"))]
    image_pull_policy: String,
    /// For laminate's image and the builder's. With none, `settings.registry.pullSecret`.
    image_pull_secrets: Vec<LocalObjectReference>,
    /// For every object and pod.
    labels: Labels,
    controller: Controller,
    daemon: Pod,
    apiserver: Apiserver,
    /// Lets the controller read OpenShift's pull secret. On OpenShift it is on by itself.
    openshift: Switch,
    disruption_budget: Switch,
    network_policy: Switch,
    service_monitor: Monitoring,
    prometheus_rule: Monitoring,
    settings: Settings,
}

/// The daemon has no [`Placement`], since it must run on every node of a layered pool.
#[derive(Default, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Pod {
    /// Laid over the default requests.
    resources: Map<String, Value>,
    priority_class_name: String,
    pod_labels: Labels,
    pod_annotations: Labels,
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct Placement {
    node_selector: Labels,
    /// Beside the default ones.
    tolerations: Vec<Toleration>,
    affinity: Map<String, Value>,
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Controller {
    /// One leads, and the others stand by.
    replicas: u32,
    #[serde(flatten)]
    pod: Pod,
    #[serde(flatten)]
    placement: Placement,
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Apiserver {
    #[serde(flatten)]
    pod: Pod,
    #[serde(flatten)]
    placement: Placement,
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Switch {
    enabled: bool,
}

/// It needs the Prometheus Operator's CRDs.
#[derive(Default, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Monitoring {
    enabled: bool,
    /// Those that your Prometheus selects by.
    labels: Labels,
}

pub fn files() -> Files {
    let chart = json!({
        "apiVersion": "v2",
        "name": "laminate",
        "version": VERSION,
        "appVersion": VERSION,
        "kubeVersion": ">=1.30.0-0",
        "description": env!("CARGO_PKG_DESCRIPTION"),
    });

    let mut values = Values {
        image: objects::DEFAULT_IMAGE.to_owned(),
        ..Values::default()
    };
    values.controller.replicas = 1;

    let files = [
        ("Chart.yaml", yaml(&[chart])),
        ("values.yaml", yaml(&[json!(values)])),
        ("values.schema.json", schema()),
        ("crds/laminate.yaml", yaml(&default_shape().crds().unwrap())),
        ("templates/_helpers.tpl", HELPERS.to_owned()),
        ("templates/settings.yaml", SETTINGS.to_owned()),
    ];
    let mut files = in_directory("helm/laminate", files);

    for (name, condition, objects) in parts() {
        let path = format!("helm/laminate/templates/{}.yaml", dashed(name));
        files.insert(path, template(name, &condition, &objects));
    }
    files
}

/// Each with its name, and the condition under which it is installed.
fn parts() -> Vec<(&'static str, String, Vec<Value>)> {
    let mut shape = Shape::new("HELM-NAMESPACE", "HELM-IMAGE");
    shape.settings.registry.pull_secret = Some("HELM-PULL-SECRET".into());
    let part = |template: &str| shape.part(template).unwrap();

    let controller = upgrading_crds(part(objects::CONTROLLER));
    let mut parts = vec![
        ("controller", String::new(), controller),
        ("daemon", String::new(), part(objects::DAEMON)),
        (
            "apiserver",
            ".Values.settings.ocApi".to_owned(),
            part(objects::APISERVER),
        ),
    ];

    // An upgrade with `--reuse-values` has none of the newer sections.
    for (name, objects) in extras(&shape) {
        let mut condition = format!("(.Values.{name}).enabled");
        if name == "openshift" {
            condition = format!(
                "or {condition} (.Capabilities.APIVersions.Has \"config.openshift.io/v1\")"
            );
        }
        parts.push((name, condition, objects));
    }
    parts
}

/// Helm never upgrades a chart's `crds`, so here the controller does.
fn upgrading_crds(mut controller: Vec<Value>) -> Vec<Value> {
    let crds = default_shape().crds().unwrap();
    let crd_names: Vec<&Value> = crds.iter().map(|crd| &crd["metadata"]["name"]).collect();

    for object in &mut controller {
        if object["kind"] == "ClusterRole" && object["metadata"]["name"] == names::CONTROLLER {
            object["rules"].as_array_mut().unwrap().push(json!({
                "apiGroups": ["apiextensions.k8s.io"],
                "resources": ["customresourcedefinitions"],
                "resourceNames": crd_names,
                "verbs": ["patch"],
            }));
        } else if objects::is_workload(object) {
            let args = &mut object["spec"]["template"]["spec"]["containers"][0]["args"];
            args.as_array_mut().unwrap().push(json!("--upgrade-crds"));
        }
    }
    controller
}

fn template(name: &str, condition: &str, objects: &[Value]) -> String {
    let text = with_expressions(objects);
    let definition = format!("{{{{ define \"laminate.{name}\" }}}}\n{text}{{{{ end }}}}\n");

    let call = format!("{{{{ include \"laminate.objects\" (list . \"laminate.{name}\") }}}}\n");
    match condition {
        "" => definition + &call,
        _ => format!("{definition}{{{{ if {condition} }}}}\n{call}{{{{ end }}}}\n"),
    }
}

/// Helm's expressions go in last, since the YAML encoder would quote them.
fn with_expressions(objects: &[Value]) -> String {
    let mut objects = objects.to_vec();
    for object in &mut objects {
        // The helpers set these, from the values.
        if let Some(Value::Object(pod)) = object.pointer_mut("/spec/template/spec") {
            pod.remove("imagePullSecrets");
        }
    }

    let pull_secret = format!(
        "{{{{ .Values.settings.registry.pullSecret | default {:?} | quote }}}}",
        objects::DEFAULT_PULL_SECRET
    );

    // The alerts have templates of their own, which are Prometheus's to fill.
    yaml(&objects)
        .replace("{{", "{{ `{{` }}")
        .replace("HELM-NAMESPACE", "{{ .Release.Namespace }}")
        .replace("HELM-IMAGE", "{{ .Values.image | quote }}")
        .replace("HELM-PULL-SECRET", &pull_secret)
        .replace("managed-by: laminate", "managed-by: Helm")
}

fn schema() -> String {
    let generator = SchemaSettings::draft07().into_generator();
    let schema = generator.into_root_schema_for::<Values>();

    serde_json::to_string_pretty(&schema).unwrap() + "\n"
}
