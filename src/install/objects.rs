//! The one source of all that an installation consists of.
//!
//! Most objects come from `templates/install/`, and are completed here and in `workloads`.
//! `laminate install` applies them, and `bundles` writes them to `manifests/`.

use anyhow::Result;
use serde_json::{Value, json};

use super::crds;
use super::workloads::{self, NAME_LABEL};
use crate::api::names;
use crate::api::settings::{self, Settings};
use crate::config::documents;

pub const CONTROLLER: &str = include_str!("../../templates/install/controller.yaml");
pub const DAEMON: &str = include_str!("../../templates/install/daemon.yaml");
pub const APISERVER: &str = include_str!("../../templates/install/apiserver.yaml");
pub const OPENSHIFT: &str = include_str!("../../templates/install/openshift.yaml");
pub const REGISTRY: &str = include_str!("../../templates/install/registry.yaml");
pub const MACHINE_CONFIG_CRDS: &str =
    include_str!("../../templates/install/machine-config-crds.yaml");

pub const DEFAULT_IMAGE: &str = concat!("localhost/laminate:", env!("CARGO_PKG_VERSION"));
pub const DEFAULT_REGISTRY_IMAGE: &str = "docker.io/library/registry:3";
/// The one Secret that daemons may read, unless the settings name another.
pub const DEFAULT_PULL_SECRET: &str = "laminate-pull";

/// All that differs between two installations.
#[derive(Clone)]
pub struct Shape {
    pub namespace: String,
    pub image: String,
    pub settings: Settings,
    /// The image of the trial registry, if one is wanted.
    pub registry_image: Option<String>,
    /// OpenShift has its own streams and builds, and gives pods their user.
    pub is_openshift: bool,
    /// Whether the cluster has the namespace of OpenShift's pull secret.
    pub has_openshift_config: bool,
}

impl Shape {
    /// With the default settings, and none of the optional parts.
    pub fn new(namespace: &str, image: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            image: image.to_owned(),
            settings: Settings::default(),
            registry_image: None,
            is_openshift: false,
            has_openshift_config: false,
        }
    }

    /// In the order in which to apply them.
    pub fn objects(&self) -> Result<Vec<Value>> {
        let mut all = vec![self.namespace_object()];
        all.extend(self.crds()?);
        all.push(settings_object(&self.namespace, &self.settings)?);
        all.extend(self.part(CONTROLLER)?);
        all.extend(self.part(DAEMON)?);

        if self.has_openshift_config {
            all.extend(self.part(OPENSHIFT)?);
        }
        if self.settings.oc_api {
            all.extend(self.part(APISERVER)?);
        }
        if self.registry_image.is_some() {
            all.extend(self.part(REGISTRY)?);
        }
        Ok(all)
    }

    /// A template's objects, with what they all have in common filled in, and a binding after each
    /// role.
    pub fn part(&self, template: &str) -> Result<Vec<Value>> {
        let placeholders = self.placeholders();

        let mut objects = Vec::new();
        for mut object in documents::parse(template.as_bytes())? {
            fill(&mut object, &placeholders);
            if is_workload(&object) {
                workloads::complete(&mut object, &self.settings, self.is_openshift);
            }

            objects.push(labelled(object.clone()));
            if documents::kind(&object).ends_with("Role") {
                objects.push(labelled(self.binding(&object)));
            }
        }
        Ok(objects)
    }

    /// The daemon needs a namespace that admits privileged pods. The other pods would pass
    /// `restricted`.
    pub fn namespace_object(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {
                "name": self.namespace,
                "labels": {
                    "pod-security.kubernetes.io/enforce": "privileged",
                    "security.openshift.io/scc.podSecurityLabelSync": "false",
                },
            },
        })
    }

    pub fn crds(&self) -> Result<Vec<Value>> {
        let mut all = crds::own()?;
        if !self.is_openshift {
            all.extend(crds::mirrored());
        }

        Ok(all.into_iter().map(labelled).collect())
    }

    /// The names that templates may use, with their values.
    fn placeholders(&self) -> [(&'static str, String); 5] {
        let registry_image = self.registry_image.clone().unwrap_or_default();
        let pull_secret = self.settings.registry.pull_secret.as_deref();
        let pull_secret = pull_secret.unwrap_or(DEFAULT_PULL_SECRET);
        let daemon_annotations = json!([
            names::CURRENT_IMAGE,
            names::STAGED_IMAGE,
            names::STATE,
            names::REASON,
            names::REPORT,
        ]);

        [
            ("$NAMESPACE", self.namespace.clone()),
            ("$IMAGE", self.image.clone()),
            ("$REGISTRY_IMAGE", registry_image),
            ("$PULL_SECRET", pull_secret.to_owned()),
            ("$DAEMON_ANNOTATIONS", daemon_annotations.to_string()),
        ]
    }

    /// Gives a role to the ServiceAccount of the same name.
    fn binding(&self, role: &Value) -> Value {
        let name = &role["metadata"]["name"];

        json!({
            "apiVersion": role["apiVersion"],
            "kind": format!("{}Binding", documents::kind(role)),
            "metadata": role["metadata"],
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": role["kind"],
                "name": name,
            },
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}],
        })
    }
}

/// Whether it is a Deployment or a DaemonSet.
pub fn is_workload(object: &Value) -> bool {
    object["spec"]["template"].is_object()
}

pub fn settings_object(namespace: &str, settings: &Settings) -> Result<Value> {
    let config_map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": names::SETTINGS_CONFIG_MAP, "namespace": namespace},
        "data": {settings::KEY: serde_saphyr::to_string(settings)?},
    });

    Ok(labelled(config_map))
}

/// Marks an object as laminate's, and so as one that `uninstall` may delete.
pub fn labelled(mut object: Value) -> Value {
    let labels = &mut object["metadata"]["labels"];
    labels[NAME_LABEL] = json!(names::MANAGER);
    labels[names::MANAGED_BY] = json!(names::MANAGER);

    object
}

/// Values go into the parsed objects, so that none can change their structure.
fn fill(value: &mut Value, placeholders: &[(&str, String)]) {
    match value {
        Value::String(text) => {
            let used = placeholders.iter().find(|(name, _)| text.contains(name));
            if let Some((name, replacement)) = used {
                *text = text.replace(name, replacement);
            }
        }
        Value::Array(items) => {
            for item in items {
                fill(item, placeholders);
            }
        }
        Value::Object(fields) => {
            for field in fields.values_mut() {
                fill(field, placeholders);
            }
        }
        _ => {}
    }
}

pub fn to_yaml(objects: &[Value]) -> Result<String> {
    let mut documents = Vec::new();
    for object in objects {
        documents.push(serde_saphyr::to_string(object)?);
    }

    Ok(documents.join("---\n"))
}
