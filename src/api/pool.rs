//! The MachineConfigPool kind of `machineconfiguration.openshift.io/v1`: the fields laminate uses.
//!
//! A pool selects MachineConfigs and nodes. laminate's own settings for it are in the LayeredPool.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::DynamicObject;
use kube::core::{Selector, SelectorExt};
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};

use super::condition::Condition;
use super::names;
use super::parsed::{Parsed, field_or_default};

// Condition types.
pub const UPDATED: &str = "Updated";
pub const UPDATING: &str = "Updating";
pub const DEGRADED: &str = "Degraded";
pub const NODE_DEGRADED: &str = "NodeDegraded";
pub const RENDER_DEGRADED: &str = "RenderDegraded";
pub const IMAGE_BUILD_DEGRADED: &str = "ImageBuildDegraded";
/// A revision failed on nodes, or a pinned one cannot be found.
pub const REVISION_DEGRADED: &str = "RevisionDegraded";
/// The configs ask for something that is unknown, looks mistaken or cannot be carried.
pub const CONFIG_WARNINGS: &str = "ConfigWarnings";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "machineconfiguration.openshift.io",
    version = "v1",
    kind = "MachineConfigPool",
    status = "PoolStatus",
    schema = "disabled",
    derive = "PartialEq",
    derive = "Default"
)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolSpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_config_selector: Option<LabelSelector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    pub paused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unavailable: Option<IntOrString>,
    pub configuration: Configuration,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub os_image_stream: Option<ObjectName>,
}

/// What a pool runs: kind `Image` and a digest reference when layered, else a rendered config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Configuration {
    pub kind: String,
    pub name: String,
    pub source: Vec<ObjectName>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectName {
    pub api_version: String,
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolStatus {
    pub observed_generation: i64,
    pub configuration: Configuration,
    pub machine_count: u32,
    pub updated_machine_count: u32,
    pub ready_machine_count: u32,
    pub unavailable_machine_count: u32,
    pub degraded_machine_count: u32,
    pub conditions: Vec<Condition>,
}

impl PoolSpec {
    /// A selector that makes no sense would select nothing, and so empty the pool or its image.
    fn checked(self, pool: &str) -> Result<Self, String> {
        let selectors = [
            ("machineConfigSelector", &self.machine_config_selector),
            ("nodeSelector", &self.node_selector),
        ];

        for (field, selector) in selectors {
            if let Some(Err(error)) = selector.clone().map(Selector::try_from) {
                return Err(format!(
                    "MachineConfigPool {pool} cannot be read: spec.{field}: {error}; correct that \
                     field"
                ));
            }
        }

        Ok(self)
    }
}

impl MachineConfigPool {
    /// Of a spec that cannot be read, the node selector is kept if that can.
    pub fn parse(object: DynamicObject) -> Parsed<Self> {
        const KIND: &str = "MachineConfigPool";

        let status = field_or_default(&object, KIND, "status").unwrap_or_default();
        let spec = field_or_default::<PoolSpec>(&object, KIND, "spec");
        let spec = spec.and_then(|spec| spec.checked(&object.name_any()));

        match spec {
            Ok(spec) => Parsed::whole(Self {
                metadata: object.metadata,
                spec,
                status,
            }),
            Err(problem) => {
                let selector =
                    LabelSelector::deserialize(&object.data["spec"]["nodeSelector"]).ok();
                let node_selector =
                    selector.filter(|selector| Selector::try_from(selector.clone()).is_ok());
                let spec = PoolSpec {
                    node_selector,
                    ..PoolSpec::default()
                };

                Parsed::salvaged(
                    Self {
                        metadata: object.metadata,
                        spec,
                        status,
                    },
                    problem,
                )
            }
        }
    }

    /// Whether its nodes are to return to their original image, once it is not layered.
    pub fn wants_restore(&self) -> bool {
        self.annotations().contains_key(names::RESTORE)
    }

    /// Whether laminate has marked the pool's nodes, and not yet let them all go.
    pub fn has_finalizer(&self) -> bool {
        self.finalizers()
            .iter()
            .any(|finalizer| finalizer == names::FINALIZER)
    }

    /// Whether it is layered, or still leaving.
    pub fn is_held(&self) -> bool {
        self.is_layered() || self.has_finalizer()
    }

    /// Whether the administrator has handed this pool to laminate.
    pub fn is_layered(&self) -> bool {
        self.metadata.deletion_timestamp.is_none()
            && self
                .labels()
                .get(names::LAYERED)
                .is_some_and(|value| value != "false")
    }
}

/// Whether a pool's selector picks these labels. As in the MCO, an absent or empty one picks
/// nothing.
pub fn selects(selector: Option<&LabelSelector>, labels: &BTreeMap<String, String>) -> bool {
    selector
        .and_then(|selector| Selector::try_from(selector.clone()).ok())
        .is_some_and(|selector| !selector.selects_all() && selector.matches(labels))
}

/// Few distributions give workers a role label, so this is a common first mistake.
pub fn no_nodes(pool: &str) -> String {
    format!(
        "pool {pool} selects no node; compare its spec.nodeSelector with `kubectl get nodes \
         --show-labels`"
    )
}
