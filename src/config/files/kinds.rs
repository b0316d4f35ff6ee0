//! Tells by its content what an object in a file is, and whether it may be passed over.

use serde_json::Value;

use crate::api::clip;
use crate::config::documents;
use crate::config::input::Form;

const MCO_GROUP: &str = "machineconfiguration.openshift.io";
const OWN_GROUP: &str = "laminate.dev";

/// The kinds that commands read from files, besides MachineConfig.
const READ: [&str; 5] = [
    "MachineConfigPool",
    "NodeConfig",
    "LayeredPool",
    "BuildConfig",
    "ConfigMap",
];
/// What a backup holds besides. They declare nothing for nodes.
const RECORDS: [&str; 5] = [
    "PoolRevision",
    "ImageStream",
    "Build",
    "ControllerConfig",
    "MachineConfigNode",
];
/// A kind within this many edits of a known one is taken for a slip.
const MAX_EDITS: usize = 2;

/// The lists of which a Butane or Ignition config has at least one, if it says anything.
const CONFIG_LISTS: [&str; 6] = [
    "/storage/files",
    "/storage/directories",
    "/storage/links",
    "/storage/trees",
    "/systemd/units",
    "/passwd/users",
];

pub enum Class {
    Config(Form),
    /// It is not meant for nodes, or commands look it up by its kind.
    Other,
    /// It is meant for nodes, and laminate does not apply it. With the reason and the cure.
    Skipped(String),
    /// It was meant as something that laminate reads. With the problem and the cure.
    Mistaken(String),
}

pub fn classify(object: &Value) -> Class {
    match documents::kind(object) {
        "MachineConfig" => Class::Config(Form::MachineConfig),
        "" => without_kind(object),
        kind if READ.contains(&kind) || RECORDS.contains(&kind) => Class::Other,
        kind => unknown_kind(kind, object),
    }
}

fn without_kind(object: &Value) -> Class {
    let has_config_list = CONFIG_LISTS
        .iter()
        .any(|list| object.pointer(list).is_some_and(Value::is_array));
    let has_ignition_header = object["ignition"]["version"].is_string()
        || (object["ignition"].is_object() && has_config_list && object["version"].is_null());

    if object["variant"].is_string() {
        Class::Config(Form::Butane)
    } else if has_ignition_header {
        Class::Config(Form::Ignition)
    } else if has_config_list {
        let problem = "this config has no header; start it with `variant: fcos` and \
                       `version: 1.7.0` for Butane, or give ignition.version for Ignition";
        Class::Mistaken(problem.to_owned())
    } else if is_in_known_group(object) || holds_ignition(object) {
        Class::Mistaken("this object has no kind; add one, such as MachineConfig".to_owned())
    } else {
        Class::Other
    }
}

fn unknown_kind(kind: &str, object: &Value) -> Class {
    if let Some(cure) = instead_of(kind, group(object)) {
        return Class::Skipped(format!("only the MCO applies that kind; {cure}"));
    }

    let shown = clip(kind, 80);
    if let Some(meant) = meant_kind(&shown, object) {
        return Class::Mistaken(format!("kind {shown:?} is unknown; write {meant}"));
    }

    if is_in_known_group(object) || holds_ignition(object) {
        Class::Skipped(format!(
            "laminate reads no kind {shown:?}; check its spelling"
        ))
    } else {
        Class::Other
    }
}

/// What to write instead of a kind that only the MCO acts on.
fn instead_of(kind: &str, group: &str) -> Option<&'static str> {
    let cure = match kind {
        "KubeletConfig" => {
            "put its settings in a file in the kubelet's --config-dir, with a MachineConfig"
        }
        "ContainerRuntimeConfig" => {
            "put its settings in a file in /etc/crio/crio.conf.d, with a MachineConfig"
        }
        "ImageContentSourcePolicy" | "ImageDigestMirrorSet" | "ImageTagMirrorSet" => {
            "put its mirrors in a file in /etc/containers/registries.conf.d, with a MachineConfig"
        }
        "ClusterImagePolicy" | "ImagePolicy" if group == "config.openshift.io" => {
            "write /etc/containers/policy.json with a MachineConfig"
        }
        "MachineOSConfig" | "MachineOSBuild" => {
            "put the Containerfile in the LayeredPool's spec.dockerfile"
        }
        "MachineConfiguration" if group == "operator.openshift.io" => {
            "put its nodeDisruptionPolicy in the LayeredPool's spec.disruption"
        }
        "PinnedImageSet" => "pull those images with a unit in a MachineConfig",
        _ => return None,
    };

    Some(cure)
}

fn meant_kind(kind: &str, object: &Value) -> Option<&'static str> {
    let edits = |known: &&str| {
        strsim::damerau_levenshtein(&known.to_lowercase(), &kind.trim().to_lowercase())
    };
    let nearest = READ
        .into_iter()
        .chain(["MachineConfig"])
        .min_by_key(edits)?;

    if edits(&nearest) <= MAX_EDITS {
        Some(nearest)
    } else if is_in_known_group(object) && holds_ignition(object) {
        Some("MachineConfig")
    } else {
        None
    }
}

fn group(object: &Value) -> &str {
    let api_version = object["apiVersion"].as_str().unwrap_or_default();

    api_version.split('/').next().unwrap_or_default()
}

fn is_in_known_group(object: &Value) -> bool {
    [MCO_GROUP, OWN_GROUP].contains(&group(object))
}

fn holds_ignition(object: &Value) -> bool {
    object["spec"]["config"]["ignition"].is_object()
}
