//! The names that users and other programs rely on, by the object that carries them.
//!
//! None may change once released.

use kube::api::ObjectMeta;

pub const GROUP: &str = "laminate.dev";
pub const DEFAULT_NAMESPACE: &str = "laminate";
/// The field manager of every write, and the value of [`MANAGED_BY`].
pub const MANAGER: &str = "laminate";

// On everything that laminate creates.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// Label on a pool's nodes and on the objects made for it.
pub const POOL: &str = "laminate.dev/pool";
/// Kubernetes' limit on a label's value.
pub const MAX_POOL_NAME: usize = 63;

// On a MachineConfigPool.
pub const LAYERED: &str = "machineconfiguration.openshift.io/layered";
pub const SELECTED_IMAGE_STREAM: &str = "machineconfiguration.openshift.io/selected-image-stream";
pub const NEWEST_IMAGE: &str = "machineconfiguration.openshift.io/newestImage";
pub const NEWEST_IMAGE_CONFIG: &str =
    "machineconfiguration.openshift.io/newestImageEquivalentConfig";
/// Annotation that asks for nodes to return to what they ran before, once the label is gone.
pub const RESTORE: &str = "laminate.dev/restore";
/// Annotation by which a pool knows that it was restored from a backup. Its name has its version.
pub const CHECKPOINT: &str = "laminate.dev/checkpoint.v1";
/// Holds a pool until its nodes have been let go.
pub const FINALIZER: &str = "laminate.dev/nodes";

// On a LayeredPool.
/// Annotation whose every new value lets failed images be tried again.
pub const RESUME: &str = "laminate.dev/resume";

/// Annotation with the pinned revision that may skip windows and the canary.
pub const ROLLBACK_NOW: &str = "laminate.dev/rollback-now";

/// Annotation with the digest of a moved base that may be used.
pub const APPROVED_BASE: &str = "laminate.dev/approved-base";

// On a PoolRevision.
/// Annotation with a copy of its last status, which a backup keeps. Its name has its version.
pub const SAVED_STATUS: &str = "laminate.dev/status.v1";

// On a MachineConfig.
pub const ROLE: &str = "machineconfiguration.openshift.io/role";
/// Label on MachineConfigs that laminate wrote. They are never an input.
pub const GENERATED: &str = "laminate.dev/generated";
/// Annotation that stops laminate from removing its `osImageURL` MachineConfig.
pub const KEEP: &str = "laminate.dev/keep";

// On an ImageStream or a BuildConfig.
/// Annotation on one that was deleted while the pool's image depended on it, and was made again
/// empty. The pool keeps its image until the object is filled, or this is removed.
pub const RECREATED: &str = "laminate.dev/recreated";

// On a Node, written by the controller.
pub const DESIRED_IMAGE: &str = "machineconfiguration.openshift.io/desiredImage";
pub const STAGE_IMAGE: &str = "laminate.dev/stageImage";
pub const ORDER: &str = "laminate.dev/order";
/// Annotation on a node whose turn it is: `true` if laminate cordoned it, `kept` if someone else
/// had.
pub const CORDONED: &str = "laminate.dev/cordoned";
/// Annotation with the state of its gates and checks, on their Jobs too. Its name has its version.
pub const TURN: &str = "laminate.dev/turn.v1";
/// Label with the node's place in the rollout.
pub const STATE_LABEL: &str = "laminate.dev/state";
/// Taint that keeps evicted pods off a node which is drained next.
pub const WAITING_TAINT: &str = "laminate.dev/drained-soon";
/// The two annotations and the label that keep a node from being removed or fenced.
pub const PROTECTIONS: [&str; 3] = [
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter.sh/do-not-disrupt",
    NO_REMEDIATION,
];
pub const NO_REMEDIATION: &str = "remediation.medik8s.io/exclude-from-remediation";
/// Annotation that lists those of the [`PROTECTIONS`] which laminate has set.
pub const PROTECTED: &str = "laminate.dev/protected";
// Removed by the controller once the node is done.
pub const DESIRED_CONFIG: &str = "machineconfiguration.openshift.io/desiredConfig";
pub const CURRENT_CONFIG: &str = "machineconfiguration.openshift.io/currentConfig";
/// cluster-autoscaler knows the second for a startup taint.
pub const UNCONFIGURED_TAINTS: [&str; 2] = [
    "laminate.dev/unconfigured",
    "startup-taint.cluster-autoscaler.kubernetes.io/laminate",
];

// On a Node, written by its daemon.
pub const CURRENT_IMAGE: &str = "machineconfiguration.openshift.io/currentImage";
pub const STAGED_IMAGE: &str = "laminate.dev/stagedImage";
pub const STATE: &str = "machineconfiguration.openshift.io/state";
pub const REASON: &str = "machineconfiguration.openshift.io/reason";
pub const REPORT: &str = "laminate.dev/report";

// On a Node, written by `laminate repair`.
pub const REPAIR: &str = "laminate.dev/repair";

/// What goes from a node when laminate lets it go, besides [`CORDONED`].
pub const NODE_ANNOTATIONS: [&str; 10] = [
    TURN,
    DESIRED_IMAGE,
    STAGE_IMAGE,
    ORDER,
    CURRENT_IMAGE,
    STAGED_IMAGE,
    STATE,
    REASON,
    REPORT,
    REPAIR,
];

// On a Node, written by whatever installed the cluster.
pub const CONTROL_PLANE_ROLES: [&str; 2] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
];

// On a Node, written by an administrator.
/// Annotation that lets the daemon take a host that the MCO once managed.
pub const ADOPT: &str = "laminate.dev/adopt";
/// Annotation that keeps the node from having a turn. Its value is shown as the reason.
pub const HOLD: &str = "laminate.dev/hold";

// On an image.
pub const IMAGE_CONFIG_LABEL: &str = "machineconfig";
pub const IMAGE_POOL_LABEL: &str = "io.openshift.machineconfig.pool";
/// The diff ID of the config layer.
pub const IMAGE_LAYER_LABEL: &str = "laminate.dev/config-layer";

// Objects in laminate's namespace.
pub const SETTINGS_CONFIG_MAP: &str = "laminate-settings";
/// The namespace and the name of the Secret with which OpenShift's nodes pull.
pub const OPENSHIFT_CONFIG: &str = "openshift-config";
pub const OPENSHIFT_PULL_SECRET: &str = "pull-secret";
pub const CLUSTER_KEY_SECRET: &str = "laminate-cluster-key";
pub const LEASE: &str = "laminate-controller";
pub const CONTROLLER: &str = "laminate-controller";
pub const DAEMON: &str = "laminate-daemon";
pub const APISERVER: &str = "laminate-apiserver";
pub const DEFAULT_BASE_STREAM: &str = "coreos";
pub const BUILDER: &str = "laminate-builder";
pub const REGISTRY: &str = "laminate-registry";

/// Whether laminate created the object.
pub fn is_ours(metadata: &ObjectMeta) -> bool {
    label(metadata, MANAGED_BY) == Some(MANAGER)
}

/// Whether it can be the value of [`POOL`].
pub fn is_pool_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);

    (1..=MAX_POOL_NAME).contains(&name.len()) && name.chars().all(is_allowed)
}

pub fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.labels.as_ref()?.get(key).map(String::as_str)
}

pub fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(key).map(String::as_str)
}
