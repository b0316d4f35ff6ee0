//! The writes that keep a pool's own objects true: its settings, sources, target and finalizer.
//!
//! Each function returns nothing when there is nothing to write.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::checkpoint;
use super::facts::PoolFacts;
use super::step::PoolStep;
use crate::api::condition::{self, Condition};
use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::pool::{Configuration, MachineConfigPool, ObjectName, PoolStatus};
use crate::api::revision::{BuiltImage, PoolRevision};

const IMAGE: &str = "Image";
pub const NOT_LAYERED: &str = "NotLayered";
pub const NOT_MANAGED: &str = "laminate does not manage this pool";

/// A new pool gets the defaults. One that lost its settings gets them back, if this process saw
/// them.
pub fn create_settings(facts: &PoolFacts) -> Option<PoolStep> {
    if !facts.objects.lacks_settings() {
        return None;
    }

    let Some(last) = &facts.last_settings else {
        return (!facts.objects.has_past()).then_some(PoolStep::CreateSettings);
    };

    let mut layered = LayeredPool::new(&facts.name(), last.spec.clone());
    layered.metadata.labels.clone_from(&last.metadata.labels);
    layered
        .metadata
        .annotations
        .clone_from(&last.metadata.annotations);

    Some(PoolStep::PutSettingsBack(Box::new(layered)))
}

/// A renamed or respelt config makes no revision, so the entries that stand for its image take the
/// new names.
pub fn update_sources(facts: &PoolFacts) -> Vec<PoolStep> {
    let Some(newest) = facts.newest() else {
        return Vec::new();
    };

    let history = facts.history();
    let moved = history
        .target()
        .filter(|target| target.spec.trigger.is_move());
    let standing = history.latest_built().into_iter().chain(moved);

    let update = |revision: &PoolRevision| {
        let patch = sources_patch(revision, newest.product)?;
        Some(PoolStep::UpdateSources {
            revision: revision.number(),
            patch,
        })
    };
    standing.filter_map(update).collect()
}

fn sources_patch(revision: &PoolRevision, new: &BuiltImage) -> Option<Value> {
    let old = &revision.spec.product;
    let is_same = old.sources == new.sources
        && old.suppliers == new.suppliers
        && old.suppliers_image == new.suppliers_image
        && revision.mode() == new.mode;
    if old.identity() != new.identity() || is_same {
        return None;
    }

    let paths = old.suppliers.keys().chain(new.suppliers.keys());
    let suppliers: Value = paths
        .map(|path| (path, json!(new.suppliers.get(path))))
        .collect();

    Some(json!({"spec": {
        "sources": new.sources,
        "suppliers": suppliers,
        "suppliersImage": new.suppliers_image,
        "mode": new.mode,
    }}))
}

/// A revision as a pool's `spec.configuration` and `status.configuration` show it.
pub fn configuration(revision: &PoolRevision) -> Configuration {
    let sources = revision
        .spec
        .product
        .sources
        .iter()
        .map(|source| ObjectName {
            api_version: "machineconfiguration.openshift.io/v1".to_owned(),
            kind: "MachineConfig".to_owned(),
            name: source.name.clone(),
        });

    Configuration {
        kind: IMAGE.to_owned(),
        name: revision.image().to_string(),
        source: sources.collect(),
    }
}

/// Shows the newest image and the target on the pool, and holds it with the finalizer.
pub fn show_target(facts: &PoolFacts) -> Option<PoolStep> {
    let pool = facts.pool();
    let mut patch = json!({});

    let newest = facts
        .history()
        .latest_built()
        .map(|built| &built.spec.product);
    let config = newest
        .map(|newest| newest.rendered_config.as_str())
        .filter(|name| !name.is_empty());
    set_annotation(
        &mut patch,
        pool,
        names::NEWEST_IMAGE,
        newest.map(|newest| newest.image.as_str()),
    );
    set_annotation(&mut patch, pool, names::NEWEST_IMAGE_CONFIG, config);
    set_annotation(&mut patch, pool, names::RESTORE, None);

    let checkpoint = checkpoint::of(pool, facts.history());
    set_annotation(&mut patch, pool, names::CHECKPOINT, Some(&checkpoint));

    if let Some(wanted) = facts.history().target().map(configuration)
        && wanted != pool.spec.configuration
    {
        patch["spec"] = json!({"configuration": wanted});
    }

    set_finalizer(&mut patch, pool, true);
    unless_empty(patch)
}

/// Removes the finalizer, these annotations, and an image that the nodes no longer run.
pub fn let_go(pool: &MachineConfigPool, annotations: &[&str]) -> Option<PoolStep> {
    let mut patch = json!({});

    for name in annotations {
        set_annotation(&mut patch, pool, name, None);
    }
    if pool.wants_restore() && pool.spec.configuration.kind == IMAGE {
        patch["spec"] = json!({"configuration": null});
    }
    set_finalizer(&mut patch, pool, false);

    unless_empty(patch)
}

/// The last status of a pool that laminate lets go: nothing is under way, no fault stands, and no
/// node is counted.
pub fn clear_conditions(facts: &PoolFacts) -> PoolStep {
    let pool = facts.pool();
    let old = pool.status.clone().unwrap_or_default();

    let cleared = old
        .conditions
        .iter()
        .map(|old| Condition::new(&old.kind, false, NOT_LAYERED, NOT_MANAGED));
    let mut status = PoolStatus {
        observed_generation: old.observed_generation,
        conditions: condition::merge(&old.conditions, cleared.collect(), facts.now),
        ..PoolStatus::default()
    };
    if !pool.wants_restore() {
        status.configuration = old.configuration;
    }

    PoolStep::ClearConditions(json!({
        "metadata": {"resourceVersion": pool.resource_version()},
        "status": status,
    }))
}

fn set_annotation(patch: &mut Value, pool: &MachineConfigPool, name: &str, value: Option<&str>) {
    if names::annotation(&pool.metadata, name) != value {
        patch["metadata"]["annotations"][name] = json!(value);
    }
}

/// The list is written whole, and so only to the pool as it was seen.
fn set_finalizer(patch: &mut Value, pool: &MachineConfigPool, is_wanted: bool) {
    if is_wanted == pool.has_finalizer() {
        return;
    }

    let mut finalizers = pool.finalizers().to_vec();
    finalizers.retain(|finalizer| finalizer != names::FINALIZER);
    if is_wanted {
        finalizers.push(names::FINALIZER.to_owned());
    }

    patch["metadata"]["finalizers"] = json!(finalizers);
    patch["metadata"]["resourceVersion"] = json!(pool.resource_version());
}

fn unless_empty(patch: Value) -> Option<PoolStep> {
    (patch != json!({})).then_some(PoolStep::EditPool(patch))
}
