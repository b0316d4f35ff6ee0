//! The MachineConfig kind of `machineconfiguration.openshift.io/v1`.
//!
//! It is the MCO's kind, and laminate's main input.

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};

/// Untyped, because no CRD checks the spec: `config` decodes it and names what is wrong.
pub type MachineConfig = DynamicObject;

pub fn resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(
        "machineconfiguration.openshift.io",
        "v1",
        "MachineConfig",
    ))
}
