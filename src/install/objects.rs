//! The one source of all that an installation consists of.

use anyhow::Result;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::revision::PoolRevision;
use crate::api::settings::{self, Settings};
use crate::api::stream::text;
use crate::config::documents;

pub const CONTROLLER: &str = include_str!("../../templates/install/controller.yaml");
pub const DAEMON: &str = include_str!("../../templates/install/daemon.yaml");
pub const APISERVER: &str = include_str!("../../templates/install/apiserver.yaml");
pub const REGISTRY: &str = include_str!("../../templates/install/registry.yaml");
pub const MACHINE_CONFIG_CRDS: &str =
    include_str!("../../templates/install/machine-config-crds.yaml");

pub const DEFAULT_IMAGE: &str = concat!("localhost/laminate:", env!("CARGO_PKG_VERSION"));
pub const DEFAULT_REGISTRY_IMAGE: &str = "docker.io/library/registry:3";
/// The one Secret that daemons may read, unless the settings name another.
pub const DEFAULT_PULL_SECRET: &str = "laminate-pull";
const NAME_LABEL: &str = "app.kubernetes.io/name";

#[derive(Clone)]
pub struct Shape {
    pub namespace: String,
    pub image: String,
    pub settings: Settings,
    /// The image of the trial registry, if one is wanted.
    pub registry_image: Option<String>,
    /// OpenShift has its own streams and builds, and gives pods their user.
    pub is_openshift: bool,
}

impl Shape {
    /// In the order in which to apply them.
    pub fn objects(&self) -> Result<Vec<Value>> {
        let mut all = vec![self.namespace_object()];
        all.extend(self.crds()?);
        all.push(settings_object(&self.namespace, &self.settings)?);
        let optional = [
            (APISERVER, self.settings.oc_api),
            (REGISTRY, self.registry_image.is_some()),
        ];
        for template in [CONTROLLER, DAEMON].into_iter().chain(
            optional
                .into_iter()
                .filter(|(_, wanted)| *wanted)
                .map(|(template, _)| template),
        ) {
            all.extend(self.part(template)?);
        }
        Ok(all)
    }

    /// A template's objects, with what they all have in common filled in, and a binding after each role.
    pub fn part(&self, template: &str) -> Result<Vec<Value>> {
        let own = json!([
            names::CURRENT_IMAGE,
            names::STAGED_IMAGE,
            names::STATE,
            names::REASON,
            names::REPORT
        ])
        .to_string();
        let values = [
            ("$NAMESPACE", self.namespace.as_str()),
            ("$IMAGE", &self.image),
            (
                "$REGISTRY_IMAGE",
                self.registry_image.as_deref().unwrap_or_default(),
            ),
            (
                "$PULL_SECRET",
                self.settings
                    .registry
                    .pull_secret
                    .as_deref()
                    .unwrap_or(DEFAULT_PULL_SECRET),
            ),
            ("$DAEMON_ANNOTATIONS", &own),
        ];
        let mut objects = Vec::new();
        for mut object in documents::parse(template.as_bytes())? {
            fill(&mut object, &values);
            if object["spec"]["template"].is_object() {
                self.complete_workload(&mut object);
            }
            let binding = text(&object["kind"])
                .ends_with("Role")
                .then(|| self.binding(&object));
            objects.extend([Some(object), binding].into_iter().flatten().map(labelled));
        }
        Ok(objects)
    }

    /// The daemon needs a namespace that admits privileged pods. The other pods would pass `restricted`.
    pub fn namespace_object(&self) -> Value {
        let labels = json!({"pod-security.kubernetes.io/enforce": "privileged", "security.openshift.io/scc.podSecurityLabelSync": "false"});
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace, "labels": labels}})
    }

    pub fn crds(&self) -> Result<Vec<Value>> {
        let mut crds = vec![
            serde_json::to_value(LayeredPool::crd())?,
            serde_json::to_value(PoolRevision::crd())?,
        ];
        let mirrored: [(&str, &[(&str, &str)]); 3] = [
            (
                "ImageStream",
                &[
                    ("Repository", ".status.dockerImageRepository"),
                    (
                        "Latest",
                        ".status.tags[?(@.tag==\"latest\")].items[0].image",
                    ),
                ],
            ),
            ("BuildConfig", &[("Latest", ".status.lastVersion")]),
            (
                "Build",
                &[("Phase", ".status.phase"), ("Reason", ".status.reason")],
            ),
        ];
        crds.extend(
            mirrored
                .into_iter()
                .filter(|_| !self.is_openshift)
                .map(|(kind, columns)| mirrored_crd(kind, columns)),
        );
        Ok(crds.into_iter().map(labelled).collect())
    }

    fn binding(&self, role: &Value) -> Value {
        let name = &role["metadata"]["name"];
        json!({
            "apiVersion": role["apiVersion"],
            "kind": format!("{}Binding", text(&role["kind"])),
            "metadata": role["metadata"],
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role["kind"], "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}],
        })
    }

    /// Whether the registry goes by a Service's name, which a host's resolver does not know.
    fn needs_cluster_dns(&self) -> bool {
        let host = self
            .settings
            .registry
            .repository
            .split(['/', ':'])
            .next()
            .unwrap_or_default();

        host.ends_with(".svc") || host.contains(".svc.")
    }

    fn complete_workload(&self, workload: &mut Value) {
        let spec = &mut workload["spec"];
        let labels = json!({NAME_LABEL: names::MANAGER, names::COMPONENT: spec["template"]["spec"]["containers"][0]["name"]});
        spec["selector"] = json!({"matchLabels": labels});
        spec["template"]["metadata"] = json!({"labels": labels});
        let pod = &mut spec["template"]["spec"];
        pod["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
        if pod["hostNetwork"] == true && self.needs_cluster_dns() {
            pod["dnsPolicy"] = json!("ClusterFirstWithHostNet");
        }
        let container = &mut pod["containers"][0];
        if container["securityContext"].is_null() {
            container["securityContext"] = json!({
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            });
            if container["name"] == "registry" && !self.is_openshift {
                container["securityContext"]["runAsUser"] = json!(65532);
            }
        }
        // The rest is for laminate's own roles.
        let Some(args) = container["args"].as_array_mut() else {
            return;
        };
        args.push(json!("--namespace=$(POD_NAMESPACE)"));
        let from = |name: &str, field: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}});
        let mut environment = vec![
            from("POD_NAMESPACE", "metadata.namespace"),
            from("NODE_NAME", "spec.nodeName"),
        ];
        environment.extend(container["env"].as_array().cloned().unwrap_or_default());
        container["env"] = json!(environment);
        if container["ports"].is_null() {
            container["ports"] = json!([{"name": "metrics", "containerPort": 8080}]);
        }
        container["livenessProbe"] = json!({"httpGet": {"path": "/healthz", "port": "metrics"}, "timeoutSeconds": 5, "failureThreshold": 6});
        container["readinessProbe"] = json!({"httpGet": {"path": "/readyz", "port": "metrics"}, "timeoutSeconds": 5, "periodSeconds": 5});
    }
}

pub fn settings_object(namespace: &str, settings: &Settings) -> Result<Value> {
    let metadata = json!({"name": names::SETTINGS_CONFIG_MAP, "namespace": namespace});
    Ok(labelled(
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {settings::KEY: serde_saphyr::to_string(settings)?}}),
    ))
}

/// As on OpenShift, these have no status subresource: `oc cancel-build` writes the status with the object.
fn mirrored_crd(kind: &str, columns: &[(&str, &str)]) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let columns = columns
        .iter()
        .map(|(name, path)| json!({"name": name, "type": "string", "jsonPath": path}));
    let columns: Vec<Value> = columns
        .chain([json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"})])
        .collect();
    let free = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"type": "object", "description": format!("OpenShift's {kind}, for clusters without it."), "properties": {"spec": free, "status": free}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{}", names::GROUP)},
        "spec": {
            "group": names::GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase(), "categories": ["laminate"]},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}

pub fn labelled(mut object: Value) -> Value {
    let labels = &mut object["metadata"]["labels"];
    (labels[NAME_LABEL], labels[names::MANAGED_BY]) =
        (json!(names::MANAGER), json!(names::MANAGER));
    object
}

/// Values go into the parsed objects, so that none can change their structure.
fn fill(value: &mut Value, values: &[(&str, &str)]) {
    match value {
        Value::String(text) => {
            if let Some((name, replacement)) = values.iter().find(|(name, _)| text.contains(name)) {
                *text = text.replace(name, replacement);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill(item, values)),
        Value::Object(fields) => fields.values_mut().for_each(|field| fill(field, values)),
        _ => {}
    }
}

pub fn to_yaml(objects: &[Value]) -> Result<String> {
    let documents = objects
        .iter()
        .map(|object| Ok(serde_saphyr::to_string(object)?))
        .collect::<Result<Vec<String>>>()?;
    Ok(documents.join("---\n"))
}
