//! LayeredPool: a layered pool's settings and detailed status.
//!
//! It has the name of its MachineConfigPool. The doc comments of its fields become the CRD's.

use jiff::Timestamp;
use kube::CustomResource;
use kube::api::DynamicObject;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::condition::Condition;
use super::disruption::Policy;
use super::parsed::{Parsed, field_or_default};
use super::reference::ImageRef;
use super::rollout::{NodesStatus, RolloutSpec};
use super::span::Span;

// Condition types, beside the pool's own `Degraded` family.
/// Work is under way or waiting; the reason says which.
pub const IN_PROGRESS: &str = "InProgress";
/// Every node runs the target, and the target reflects the inputs or the pin.
pub const READY: &str = "Ready";
/// `InProgress` and `Degraded` under the names that Flux and kstatus read. At most one is true.
pub const RECONCILING: &str = "Reconciling";
pub const STALLED: &str = "Stalled";
/// Beside an MCO: the pool's base is not the OS image of the cluster's release.
pub const OFF_RELEASE: &str = "OffRelease";

/// Settings for the MachineConfigPool of the same name.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "laminate.dev",
    version = "v1alpha1",
    kind = "LayeredPool",
    shortname = "lp",
    category = "laminate",
    doc = "Settings and detailed status of the layered MachineConfigPool of the same name.",
    status = "LayeredPoolStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Revision","type":"integer","jsonPath":".status.revision"}"#,
    printcolumn = r#"{"name":"Nodes","type":"integer","jsonPath":".status.nodes.total"}"#,
    printcolumn = r#"{"name":"Installed","type":"integer","jsonPath":".status.nodes.counts.installed"}"#,
    printcolumn = r#"{"name":"Failed","type":"integer","jsonPath":".status.nodes.counts.failedToInstall"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"InProgress\")].reason"}"#,
    printcolumn = r#"{"name":"Pinned","type":"integer","jsonPath":".spec.pinnedRevision"}"#,
    printcolumn = r#"{"name":"Mode","type":"string","jsonPath":".status.mode","priority":1}"#,
    printcolumn = r#"{"name":"Image","type":"string","jsonPath":".status.image","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct LayeredPoolSpec {
    /// The pool's own base, instead of the cluster's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_image: Option<String>,
    pub base_updates: BaseUpdates,
    /// Who must have signed a base, or an image built elsewhere, before the pool takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_verification: Option<BaseVerification>,
    /// Packages to install, beside the MachineConfigs' extensions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<String>,
    /// The custom build: bare instructions, or a whole file whose last stage is `FROM configs`. The
    /// pool's custom BuildConfig must then have the same one, or none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dockerfile: Option<String>,
    /// The files that the custom build can copy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub build_context: Vec<ContextSource>,
    /// What container builds are made for. With none, the architectures of the pool's nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern("^(amd64|arm64|ppc64le|riscv64|s390x)$")))]
    pub architectures: Vec<String>,
    /// Globs of config files that container builds may see, besides repositories and PKI.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub build_inputs: Vec<String>,
    /// Globs of files to keep out of images, besides known credential files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secret_paths: Vec<String>,
    /// Edits this close together make one revision.
    pub settle: Span,
    pub disruption: Policy,
    /// When and in which order nodes take a revision, and what makes it fail.
    pub rollout: RolloutSpec,
    pub drift: Drift,
    pub retention: Retention,
    /// Attaches an SPDX document of each image's packages to it, as an OCI referrer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub attach_sbom: bool,
    /// Holds the pool on this revision. Set by `laminate rollback`, cleared by `laminate resume`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pinned_revision: Option<u64>,
}

impl Default for LayeredPoolSpec {
    fn default() -> Self {
        Self {
            base_image: None,
            base_updates: BaseUpdates::Automatic,
            base_verification: None,
            packages: Vec::new(),
            dockerfile: None,
            build_context: Vec::new(),
            architectures: Vec::new(),
            build_inputs: Vec::new(),
            secret_paths: Vec::new(),
            settle: Span::seconds(2),
            disruption: Policy::default(),
            rollout: RolloutSpec::default(),
            drift: Drift::Report,
            retention: Retention::default(),
            attach_sbom: false,
            pinned_revision: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BaseVerification {
    /// P-256 keys in PEM, as `cosign.pub` is. A signature by any one of them will do.
    #[schemars(length(min = 1))]
    pub public_keys: Vec<String>,
}

/// A ConfigMap or a Secret in laminate's namespace, each of whose keys becomes a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ContextSource {
    /// The name of a ConfigMap. Give this or `secret`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_map: Option<String>,
    /// The name of a Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The files' directory within the context.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub path: String,
}

/// Whether a moved base tag is followed at once, or waits for `laminate approve`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BaseUpdates {
    Automatic,
    Manual,
}

/// What a node does when a managed file is changed on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Drift {
    Report,
    Repair,
}

/// How much history to keep. What is in use is kept whatever these say.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Retention {
    /// How many of the newest revisions to keep.
    #[schemars(range(min = 1))]
    pub revisions: u32,
    /// Older revisions go, even within that number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_age: Option<Span>,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            revisions: 20,
            max_age: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LayeredPoolStatus {
    /// The generation of the spec that this status reflects.
    pub observed_generation: i64,
    /// A fingerprint of the inputs that this status reflects, so that a client can tell it is
    /// current.
    pub observed_inputs: String,
    /// The same for the pool's BuildConfigs, streams and Builds.
    pub observed_build_inputs: String,
    /// The same for the cluster's NodeConfigs.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub observed_node_configs: String,
    /// Who changes the nodes: `DaemonSet` for laminate's daemon, `MachineConfig` for the MCO.
    pub mode: String,
    /// Why that mode was chosen.
    pub mode_reason: String,
    /// The revision that the pool is on or is moving to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    /// That revision's image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageRef>,
    /// The highest revision number given out.
    pub last_revision: u64,
    /// The base in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<ImageRef>,
    /// A moved base that waits for `laminate approve`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_base: Option<ImageRef>,
    /// What the configs ask for that is unknown, looks mistaken or cannot be carried.
    pub warnings: Vec<String>,
    pub nodes: NodesStatus,
    /// Since when no node has failed, or been unhealthy outside its turn. A pool that comes after
    /// this one counts its soak from then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub well_since: Option<Timestamp>,
    /// Whether the pool is ready, at work or in need of a person.
    pub conditions: Vec<Condition>,
}

const ASKS_FOR_GLOBS: &str = "?globs";

/// The settings that a node acts on. None of them is in the image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeSettings {
    pub disruption: Policy,
    pub healthy_units: Vec<String>,
    pub node_timeout: Span,
    pub drift: Drift,
}

impl LayeredPool {
    pub fn parse(object: DynamicObject) -> Parsed<Self> {
        let status = field_or_default(&object, "LayeredPool", "status").unwrap_or_default();
        let spec = field_or_default(&object, "LayeredPool", "spec");
        let metadata = object.metadata;

        match spec {
            Ok(spec) => Parsed::whole(Self {
                metadata,
                spec,
                status,
            }),
            Err(problem) => Parsed::salvaged(
                Self {
                    metadata,
                    spec: LayeredPoolSpec::default(),
                    status,
                },
                problem,
            ),
        }
    }
}

impl LayeredPoolSpec {
    pub fn node_settings(&self) -> NodeSettings {
        NodeSettings {
            disruption: self.disruption.clone(),
            healthy_units: self.rollout.healthy_units.clone(),
            node_timeout: self.rollout.node_timeout,
            drift: self.drift,
        }
    }
}

impl NodeSettings {
    /// Lets controller and daemon agree that they decide from the same settings.
    pub fn fingerprint(&self) -> String {
        let mut hash = super::sha256_hex(&serde_json::to_vec(self).unwrap_or_default());
        hash.truncate(12);

        if self.disruption.has_globs() {
            hash.push_str(ASKS_FOR_GLOBS);
        }
        hash
    }
}

/// How a daemon's report names the settings of this fingerprint.
///
/// An earlier daemon takes a rule's glob for a plain path, and so might follow a laxer rule. It
/// cannot give this answer, and its node then gets no turn.
pub fn answer_to(fingerprint: &str) -> String {
    fingerprint.replace(ASKS_FOR_GLOBS, "+globs")
}

/// Refuses what a package manager would read as an option, a file or more than one package.
pub fn check_package(name: &str) -> anyhow::Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._+-:~^".contains(c);
    anyhow::ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.len() <= 255
            && name.chars().all(allowed),
        "{name:?} is not a package name; give one name for each entry, such as tcpdump"
    );
    Ok(())
}
