//! The one MachineConfig through which the MCO is given a pool's image, and how far it has got.
//!
//! It is called the pool's override, since its `osImageURL` overrides the release's.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::inputs;
use crate::api::machine_config::{self, MachineConfig};
use crate::api::pool::{self, MachineConfigPool, selects};
use crate::api::reference::ImageRef;
use crate::api::{condition, names};

/// The value of [`names::GENERATED`] on the override.
const OVERRIDE: &str = "os-image";
/// The annotation on what the MCO makes itself. It ignores the `osImageURL` of those.
pub const GENERATED_BY_MCO: &str =
    "machineconfiguration.openshift.io/generated-by-controller-version";

type Labels = BTreeMap<String, String>;

/// Where a config comes in the MCO's merge: worker's first, then by name. The last one wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    is_of_custom_role: bool,
    name: String,
}

#[derive(Debug)]
pub enum OverrideEdit {
    Create(Box<MachineConfig>),
    /// A merge patch.
    Patch(Value),
    Delete,
}

/// Sorts after the numbered names that MachineConfigs usually have.
pub fn name(pool: &str) -> String {
    format!("zz-laminate-{pool}")
}

pub fn is_override(config: &MachineConfig) -> bool {
    names::label(&config.metadata, names::GENERATED) == Some(OVERRIDE)
}

pub fn os_image(config: &MachineConfig) -> Option<&str> {
    config.data["spec"]["osImageURL"]
        .as_str()
        .filter(|url| !url.is_empty())
}

pub fn users_os_image(config: &MachineConfig) -> Option<&str> {
    let is_generated = config.annotations().contains_key(GENERATED_BY_MCO);

    os_image(config).filter(|_| !is_generated)
}

/// For the commands after which nothing keeps an override up to date.
pub fn left_behind(name: &str) -> String {
    format!(
        "MachineConfig {name} stays, and holds its pool on this OS image even through cluster \
         upgrades; delete it to return to the release's, which reboots the pool"
    )
}

/// The override for `pool`, or why there must be none.
pub fn machine_config(
    pool: &MachineConfigPool,
    image: &ImageRef,
    pools: &[Arc<MachineConfigPool>],
    configs: &[Arc<MachineConfig>],
) -> Result<MachineConfig, String> {
    let pool_name = pool.name_any();
    if pool
        .spec
        .os_image_stream
        .as_ref()
        .is_some_and(|stream| !stream.name.is_empty())
    {
        return Err(format!(
            "MachineConfigPool {pool_name} sets spec.osImageStream.name, and the MCO refuses an \
             osImageURL beside it; remove that field and set spec.baseImage on the LayeredPool"
        ));
    }

    let mut ours = MachineConfig::new(&name(&pool_name), &machine_config::resource());
    ours.metadata.labels = Some(labels(pool)?);
    ours.data = json!({"spec": {"osImageURL": image}});

    for other in pools.iter().filter(|other| other.name_any() != pool_name) {
        check_reach(&pool_name, &ours, other, configs)?;
    }

    let mut rivals = configs
        .iter()
        .filter(|config| inputs::is_input(pool, config) && users_os_image(config).is_some());
    if let Some(rival) = rivals.find(|config| rank(config) > rank(&ours)) {
        return Err(format!(
            "MachineConfig {} sets spec.osImageURL and merges after {}, so it would win; rename or \
             delete it",
            rival.name_any(),
            ours.name_any()
        ));
    }

    Ok(ours)
}

/// The write that makes the override as wanted, or why the name is not laminate's to use.
pub fn edit(
    wanted: MachineConfig,
    existing: Option<&MachineConfig>,
) -> Result<Option<OverrideEdit>, String> {
    let Some(existing) = existing else {
        return Ok(Some(OverrideEdit::Create(Box::new(wanted))));
    };
    if !is_override(existing) {
        return Err(format!(
            "MachineConfig {} is not laminate's; rename it",
            wanted.name_any()
        ));
    }

    let has_labels = wanted
        .labels()
        .iter()
        .all(|(key, value)| existing.labels().get(key) == Some(value));
    if has_labels && os_image(existing) == os_image(&wanted) {
        return Ok(None);
    }

    let patch = json!({"metadata": {"labels": wanted.labels()}, "spec": wanted.data["spec"]});
    Ok(Some(OverrideEdit::Patch(patch)))
}

/// Where laminate's daemon changes the nodes, the override is redundant.
pub fn withdraw(existing: Option<&MachineConfig>) -> Option<OverrideEdit> {
    let existing = existing?;
    let is_kept = existing.annotations().contains_key(names::KEEP);

    (is_override(existing) && !is_kept).then_some(OverrideEdit::Delete)
}

/// Whether the MCO has moved every node of the pool to a config with this image.
pub fn has_arrived(
    pool: &MachineConfigPool,
    image: &ImageRef,
    configs: &[Arc<MachineConfig>],
) -> bool {
    let Some(status) = &pool.status else {
        return false;
    };
    let rendered = configs
        .iter()
        .find(|config| config.name_any() == status.configuration.name);

    let is_updated = condition::holding(&status.conditions, pool::UPDATED).is_some();
    is_updated && rendered.and_then(|config| os_image(config)) == Some(image.as_str())
}

/// Labels that the pool selects: its own role where that works, else what its selector spells out.
fn labels(pool: &MachineConfigPool) -> Result<Labels, String> {
    let name = pool.name_any();
    let selector = pool.spec.machine_config_selector.as_ref();
    let own_role = Labels::from([(names::ROLE.to_owned(), name.clone())]);
    let spelt = selector.map(|selector| spelt_out(selector, &name));

    for mut labels in [own_role].into_iter().chain(spelt) {
        labels.insert(names::GENERATED.to_owned(), OVERRIDE.to_owned());
        labels.insert(names::MANAGED_BY.to_owned(), names::MANAGER.to_owned());
        labels.insert(names::POOL.to_owned(), name.clone());

        if selects(selector, &labels) {
            return Ok(labels);
        }
    }

    Err(format!(
        "MachineConfigPool {name}: spec.machineConfigSelector selects no labels that laminate can \
         give its MachineConfig; make it select {}={name}",
        names::ROLE
    ))
}

/// Where there is a choice, not `worker`, which other pools select too.
fn spelt_out(selector: &LabelSelector, pool: &str) -> Labels {
    let mut labels = selector.match_labels.clone().unwrap_or_default();

    for requirement in selector.match_expressions.iter().flatten() {
        let values = requirement.values.as_deref().unwrap_or_default();
        let value = match requirement.operator.as_str() {
            "In" => values
                .iter()
                .find(|value| *value != "worker")
                .or(values.first())
                .cloned(),
            "Exists" => Some(pool.to_owned()),
            _ => None,
        };

        labels.extend(value.map(|value| (requirement.key.clone(), value)));
    }

    labels
}

/// Another pool may select our override only if an override of its own merges later.
fn check_reach(
    pool: &str,
    ours: &MachineConfig,
    other: &MachineConfigPool,
    configs: &[Arc<MachineConfig>],
) -> Result<(), String> {
    if !selects(other.spec.machine_config_selector.as_ref(), ours.labels()) {
        return Ok(());
    }

    let other_name = other.name_any();
    let theirs = configs
        .iter()
        .find(|config| is_override(config) && config.name_any() == name(&other_name));

    let why = match theirs {
        Some(theirs) if rank(theirs) > rank(ours) => return Ok(()),
        Some(_) => "and win over its own; give the two pools separate roles".to_owned(),
        None if other.is_layered() => "which has no image of its own yet".to_owned(),
        None => format!("which is not layered; run `laminate enable {other_name}` too"),
    };

    Err(format!(
        "the osImageURL MachineConfig of pool {pool} would also reach pool {other_name}, {why}"
    ))
}

pub fn rank(config: &MachineConfig) -> Rank {
    Rank {
        is_of_custom_role: names::label(&config.metadata, names::ROLE) != Some("worker"),
        name: config.name_any(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(name: &str, roles: &[&str], layered: bool) -> Arc<MachineConfigPool> {
        let selector =
            json!({"matchExpressions": [{"key": names::ROLE, "operator": "In", "values": roles}]});
        let labels = json!({names::LAYERED: layered.to_string()});
        let pool = json!({
            "metadata": {"name": name, "labels": labels},
            "spec": {"machineConfigSelector": selector},
        });
        Arc::new(serde_json::from_value(pool).unwrap())
    }

    #[test]
    fn workers_override_is_refused_until_each_custom_pool_has_its_own() {
        let (worker, image) = (pool("worker", &["worker"], true), ImageRef::numbered(1));
        let refusal = machine_config(
            &worker,
            &image,
            &[pool("infra", &["worker", "infra"], false)],
            &[],
        )
        .unwrap_err();
        assert!(
            refusal.contains("pool infra, which is not layered"),
            "{refusal}"
        );

        let pools = [worker.clone(), pool("infra", &["worker", "infra"], true)];
        assert!(machine_config(&worker, &image, &pools, &[]).is_err());
        let infra = machine_config(&pools[1], &image, &pools, &[]).unwrap();
        assert_eq!(infra.labels()[names::ROLE], "infra");
        let ours = machine_config(&worker, &image, &pools, &[Arc::new(infra)]).unwrap();
        assert_eq!(os_image(&ours), Some(image.as_str()));
        assert!(
            !inputs::is_input(&worker, &ours),
            "its own override would feed back into the image"
        );
    }

    #[test]
    fn a_pool_named_unlike_its_role_gets_that_role() {
        let config = machine_config(
            &pool("gpu-pool", &["worker", "gpu"], true),
            &ImageRef::numbered(1),
            &[],
            &[],
        );
        assert_eq!(config.unwrap().labels()[names::ROLE], "gpu");
    }

    #[test]
    fn a_later_os_image_is_named() {
        let rival = json!({
            "metadata": {"name": "zzz", "labels": {names::ROLE: "worker"}},
            "spec": {"osImageURL": "x"},
        });
        let configs = [Arc::new(serde_json::from_value(rival).unwrap())];
        let refusal = machine_config(
            &pool("worker", &["worker"], true),
            &ImageRef::numbered(1),
            &[],
            &configs,
        );
        assert!(refusal.unwrap_err().starts_with("MachineConfig zzz"));
    }
}
