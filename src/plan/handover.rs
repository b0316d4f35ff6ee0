//! The one MachineConfig through which the MCO is given a pool's image, and how far it has got.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::condition;
use crate::api::machine_config::{self, MachineConfig};
use crate::api::names;
use crate::api::pool::{self, MachineConfigPool, selects};
use crate::api::reference::ImageRef;
use crate::plan::inputs;

/// The value of [`names::GENERATED`] on the override.
const OVERRIDE: &str = "os-image";

type Labels = BTreeMap<String, String>;

/// Sorts after the numbered names that MachineConfigs usually have.
pub fn name(pool: &str) -> String {
    format!("zz-laminate-{pool}")
}

pub fn is_override(config: &MachineConfig) -> bool {
    config
        .labels()
        .get(names::GENERATED)
        .is_some_and(|value| value == OVERRIDE)
}

pub fn os_image(config: &MachineConfig) -> Option<&str> {
    config
        .data
        .pointer("/spec/osImageURL")
        .and_then(Value::as_str)
        .filter(|url| !url.is_empty())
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
            "MachineConfigPool {pool_name} sets spec.osImageStream.name, and the MCO refuses an osImageURL beside it; \
             remove that field and set spec.baseImage on the LayeredPool"
        ));
    }
    let labels = labels(pool)?;
    let ours = rank(&labels, name(&pool_name));
    for other in pools.iter().filter(|other| other.name_any() != pool_name) {
        check_reach(&pool_name, &labels, &ours, other, configs)?;
    }
    let mut rivals = configs
        .iter()
        .filter(|config| inputs::is_input(pool, config) && os_image(config).is_some());
    if let Some(rival) = rivals.find(|config| rank(config.labels(), config.name_any()) > ours) {
        return Err(format!(
            "MachineConfig {} sets spec.osImageURL and merges after {}, so it would win; rename or delete it",
            rival.name_any(),
            ours.1
        ));
    }
    let mut config = MachineConfig::new(&ours.1, &machine_config::resource());
    config.metadata.labels = Some(labels);
    Ok(config.data(json!({"spec": {"osImageURL": image}})))
}

/// Whether the MCO has moved every node of the pool to a config with this image.
pub fn arrived(
    pool: &MachineConfigPool,
    image: &ImageRef,
    rendered: Option<&MachineConfig>,
) -> bool {
    let updated = pool
        .status
        .as_ref()
        .and_then(|status| condition::holding(&status.conditions, pool::UPDATED));
    updated.is_some() && rendered.and_then(os_image) == Some(image.as_str())
}

/// Labels that the pool selects: its own role where that works, else what its selector spells out.
fn labels(pool: &MachineConfigPool) -> Result<Labels, String> {
    let selector = pool.spec.machine_config_selector.as_ref();
    let mut spelt = selector
        .and_then(|selector| selector.match_labels.clone())
        .unwrap_or_default();
    for requirement in selector
        .iter()
        .flat_map(|selector| selector.match_expressions.iter().flatten())
    {
        let values = requirement.values.as_deref().unwrap_or_default();
        let own = values
            .iter()
            .find(|value| **value != "worker")
            .or(values.first());
        match (requirement.operator.as_str(), own) {
            ("In", Some(value)) => spelt.insert(requirement.key.clone(), value.clone()),
            ("Exists", _) => spelt.insert(requirement.key.clone(), pool.name_any()),
            _ => None,
        };
    }
    let ours = [
        (names::GENERATED, OVERRIDE),
        (names::MANAGED_BY, names::MANAGER),
        (names::POOL, &pool.name_any()),
    ]
    .map(|(key, value)| (key.to_owned(), value.to_owned()));
    [Labels::from([(names::ROLE.to_owned(), pool.name_any())]), spelt]
        .into_iter()
        .map(|labels| labels.into_iter().chain(ours.clone()).collect())
        .find(|labels| selects(selector, labels))
        .ok_or_else(|| {
            format!(
                "MachineConfigPool {0}: spec.machineConfigSelector selects no labels that laminate can give its \
                 MachineConfig; make it select {1}={0}",
                pool.name_any(),
                names::ROLE
            )
        })
}

/// Another pool may select our override only if an override of its own merges later.
fn check_reach(
    pool: &str,
    labels: &Labels,
    ours: &(bool, String),
    other: &MachineConfigPool,
    configs: &[Arc<MachineConfig>],
) -> Result<(), String> {
    let other_name = other.name_any();
    if !selects(other.spec.machine_config_selector.as_ref(), labels) {
        return Ok(());
    }
    let shield = configs
        .iter()
        .find(|config| is_override(config) && config.name_any() == name(&other_name));
    let reaches =
        format!("the osImageURL MachineConfig of pool {pool} would also reach pool {other_name}");
    match shield {
        Some(shield) if rank(shield.labels(), shield.name_any()) > *ours => Ok(()),
        Some(_) => Err(format!(
            "{reaches}, and win over its own; give the two pools separate roles"
        )),
        None if other.is_layered() => Err(format!("{reaches}, which has no image of its own yet")),
        None => Err(format!(
            "{reaches}, which is not layered; run `laminate enable {other_name}` too"
        )),
    }
}

/// The MCO merges worker's configs first, then by name.
fn rank(labels: &Labels, name: String) -> (bool, String) {
    (
        labels.get(names::ROLE).is_none_or(|role| role != "worker"),
        name,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(name: &str, roles: &[&str], layered: bool) -> Arc<MachineConfigPool> {
        let selector =
            json!({"matchExpressions": [{"key": names::ROLE, "operator": "In", "values": roles}]});
        let labels = json!({names::LAYERED: layered.to_string()});
        let pool = json!({"metadata": {"name": name, "labels": labels}, "spec": {"machineConfigSelector": selector}});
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
        let rival = json!({"metadata": {"name": "zzz", "labels": {names::ROLE: "worker"}}, "spec": {"osImageURL": "x"}});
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
