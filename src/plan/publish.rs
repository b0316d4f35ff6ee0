//! What goes into the registry and the cluster beside a pool's image, and under which names.
//!
//! `controller::image::publish` does the pushing. A Kubernetes object holds about a megabyte and a
//! config may be far larger, so what grows with the config has a limit here.

use std::collections::BTreeMap;

use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::history::History;
use crate::api::names;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::ImageMode;
use crate::api::settings::Settings;
use crate::config::rendered::Rendered;
use crate::image::record::Record;

/// The registry's tag for the image that new machines start from.
pub const GOOD: &str = "good";

/// A controller holds every PoolRevision in memory, so this is well below what etcd takes.
const SUPPLIERS_LIMIT: usize = 256 << 10;
/// etcd takes 1.5 MiB by default.
const MACHINE_CONFIG_LIMIT: usize = 1 << 20;
/// A tag has at most 128 characters.
const TAG_NAME_LIMIT: usize = 100;
const INTERNAL_REGISTRY: &str = "image-registry.openshift-image-registry.svc";

/// For each declared path, the MachineConfigs that name it.
pub type Suppliers = BTreeMap<String, Vec<String>>;

/// Whether they go into the PoolRevision. If not, they go into the registry.
pub fn fit_in_revision(suppliers: &Suppliers) -> bool {
    // Each string has two quotes and a separator.
    let size = |text: &String| text.len() + 3;
    let sizes = suppliers
        .iter()
        .map(|(path, configs)| size(path) + configs.iter().map(size).sum::<usize>());

    sizes.sum::<usize>() <= SUPPLIERS_LIMIT
}

/// Nodes take only laminate's own and trusted repositories, and signatures go beside the image.
pub fn must_be_copied(external: &ImageRef, settings: &Settings) -> bool {
    !settings.registry.accepts(external.repository()) || settings.signing.key_secret.is_some()
}

/// Why an image that laminate made for another pool cannot be promoted to this stream.
pub fn refusal(stream: &str, image: &ImageRef, record: &Record) -> Option<String> {
    record.secret_ids().next()?;

    Some(format!(
        "ImageStream {stream}: {image} needs the secrets of the pool that it was made for, which \
         no other node may read; remove the tag, and give this pool the same MachineConfigs"
    ))
}

/// Whether the MCO is yet to show that it can pull this image. OpenShift's nodes have a login of
/// their own for its internal registry.
pub fn is_new_to_mco(mode: ImageMode, history: &History, image: &ImageRef) -> bool {
    let is_internal = image.repository().starts_with(INTERNAL_REGISTRY);
    let is_known = history
        .newest_first()
        .any(|revision| revision.image() == image);

    mode == ImageMode::MachineConfig && !is_internal && !is_known
}

/// The tag that keeps a registry from collecting the image.
pub fn own_tag(rendered_config: &str, lower: &ImageRef) -> String {
    let start = rendered_config.len().saturating_sub(TAG_NAME_LIMIT);
    let name = rendered_config[start..].trim_start_matches(['-', '.']);

    format!("{name}-{}", lower.short())
}

/// An earlier release's image of the same inputs keeps its tag, as a rollback may need it.
pub fn free_tag(own_tag: String, tagged: Option<&ImageRef>, image: &ImageRef) -> String {
    match tagged {
        Some(other) if other != image => format!("{own_tag}-{}", image.short()),
        _ => own_tag,
    }
}

/// The rendered config as an object for people to read, or the warning that there is none.
pub fn rendered_machine_config(
    pool: &MachineConfigPool,
    name: &str,
    rendered: &Rendered,
) -> Result<Value, String> {
    let pool_name = pool.name_any();
    let spec = json!(rendered.to_spec());

    if spec.to_string().len() > MACHINE_CONFIG_LIMIT {
        return Err(format!(
            "the rendered config is too large for a MachineConfig, so there is no {name}; nodes do \
             not need it, and `laminate diff {pool_name}` shows what changes"
        ));
    }

    Ok(json!({
        "apiVersion": "machineconfiguration.openshift.io/v1",
        "kind": "MachineConfig",
        "metadata": {
            "name": name,
            "labels": {
                names::GENERATED: "rendered",
                names::MANAGED_BY: names::MANAGER,
                names::POOL: pool_name,
            },
            "ownerReferences": [pool.controller_owner_ref(&())],
        },
        "spec": spec,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::{file, files, render};

    #[test]
    fn the_suppliers_of_many_paths_stay_out_of_the_revision() {
        let of = |paths: usize| -> Suppliers {
            (0..paths)
                .map(|path| (format!("/{path:049}"), vec!["50-a".into()]))
                .collect()
        };

        assert!(fit_in_revision(&of(2_000)));
        assert!(!fit_in_revision(&of(20_000)));
    }

    #[test]
    fn a_rendered_config_that_etcd_would_refuse_becomes_a_warning() {
        let of = |bytes: usize| {
            let config = files("a", json!([file("/etc/a", &"a".repeat(bytes))]));
            let rendered = render(&[config]).unwrap().rendered;
            rendered_machine_config(&MachineConfigPool::default(), "rendered-1", &rendered)
        };

        assert_eq!(of(1000).unwrap()["metadata"]["name"], "rendered-1");
        assert!(of(1 << 20).unwrap_err().contains("there is no rendered-1"));
    }

    #[test]
    fn a_tag_is_not_taken_from_another_image() {
        let [ours, other] = [1, 2].map(ImageRef::numbered);
        let tag = |tagged| free_tag("a".into(), tagged, &ours);

        assert_eq!([tag(None), tag(Some(&ours))], ["a", "a"]);
        assert_eq!(tag(Some(&other)), format!("a-{}", ours.short()));
    }
}
