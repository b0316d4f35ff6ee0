//! Fingerprints of what a pool's status depends on.
//!
//! The controller puts them in the status once it has come to rest. `--wait` works them out too,
//! and so can tell that a status is current. A client may be of another release, so they keep
//! their values.

use std::borrow::Borrow;
use std::sync::Arc;

use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde_json::json;

use super::mode::ModeChoice;
use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::MachineConfig;
use crate::api::pool::{MachineConfigPool, selects};
use crate::api::revision::ImageMode;
use crate::api::{names, sha256_hex};

/// All that a pool's image is made from, in a form that is cheap to get and to compare.
#[derive(Clone, Debug, PartialEq)]
pub struct ObservedInputs {
    /// Rises with every change to any MachineConfig or NodeConfig.
    pub config_epoch: u64,
    /// See [`of_settings`].
    pub settings: String,
    /// The fingerprint of the pool's streams and builds.
    pub builds: String,
    pub mode: ModeChoice,
}

/// The value of `status.observedInputs` once the controller has seen all of these.
/// `configs` comes from [`of_configs`].
pub fn fingerprint(pool: &MachineConfigPool, layered: &LayeredPool, configs: &str) -> String {
    let annotations =
        [names::RESUME, names::APPROVED_BASE].map(|name| layered.annotations().get(name));
    let labels = [names::LAYERED, names::SELECTED_IMAGE_STREAM].map(|name| pool.labels().get(name));

    // Not the pool's generation, which the controller's own writes move.
    let inputs = json!([
        [pool.uid(), layered.uid()],
        annotations,
        labels,
        [pool.spec.paused],
        [&pool.spec.max_unavailable],
        [&pool.spec.node_selector],
        [layered.metadata.generation],
        [configs],
    ]);

    short_hash(&inputs.to_string())
}

/// As [`fingerprint`], with the selector in place of the configs that it selects.
pub fn of_settings(pool: &MachineConfigPool, layered: &LayeredPool) -> String {
    let selector = json!(pool.spec.machine_config_selector).to_string();

    fingerprint(pool, layered, &selector)
}

/// Changes when a MachineConfig that the pool selects comes, goes or is edited.
pub fn of_configs(pool: &MachineConfigPool, configs: &[impl Borrow<MachineConfig>]) -> String {
    let describe = |config: &MachineConfig| {
        let role = config.labels().get(names::ROLE);
        format!(
            "{:?} {:?} {role:?}",
            config.metadata.uid, config.metadata.generation
        )
    };

    let selected = configs
        .iter()
        .map(Borrow::borrow)
        .filter(|config| is_input(pool, config));
    let mut lines: Vec<String> = selected.map(describe).collect();
    lines.sort();

    short_hash(&lines.join("\n"))
}

/// Changes when any NodeConfig comes, goes or is edited. Empty while there is none.
pub fn of_node_configs<'a>(configs: impl Iterator<Item = &'a ObjectMeta>) -> String {
    let describe = |config: &ObjectMeta| format!("{:?} {:?}", config.uid, config.generation);
    let mut lines: Vec<String> = configs.map(describe).collect();
    if lines.is_empty() {
        return String::new();
    }

    lines.sort();
    short_hash(&lines.join("\n"))
}

/// The configs that go into the pool's image. Beside an MCO, files, extensions and kernels stay its
/// own.
pub fn for_image(
    pool: &MachineConfigPool,
    mode: ImageMode,
    mut configs: Vec<Arc<MachineConfig>>,
) -> Vec<Arc<MachineConfig>> {
    configs.retain(|config| mode == ImageMode::DaemonSet && is_input(pool, config));

    configs
}

pub fn warning_of_none(
    pool: &str,
    mode: ImageMode,
    configs: &[Arc<MachineConfig>],
) -> Option<String> {
    let has_none = mode == ImageMode::DaemonSet && configs.is_empty();

    has_none
        .then(|| format!("pool {pool} selects no MachineConfig, so its image is the base alone"))
}

pub fn is_input(pool: &MachineConfigPool, config: &MachineConfig) -> bool {
    let is_generated = config.labels().contains_key(names::GENERATED);

    !is_generated && selects(pool.spec.machine_config_selector.as_ref(), config.labels())
}

fn short_hash(text: &str) -> String {
    format!("{:.16}", sha256_hex(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn config(uid: &str, generation: i64, labels: Value) -> MachineConfig {
        let metadata = json!({"uid": uid, "generation": generation, "labels": labels});

        serde_json::from_value(json!({"metadata": metadata})).unwrap()
    }

    #[test]
    fn only_the_pools_own_configs_move_it() {
        let spec = json!({"machineConfigSelector": {"matchLabels": {"role": "worker"}}});
        let pool = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let layered = LayeredPool::new("worker", Default::default());
        let of =
            |configs: &[MachineConfig]| fingerprint(&pool, &layered, &of_configs(&pool, configs));

        let ours = config("a", 1, json!({"role": "worker"}));
        let others = config("b", 1, json!({"role": "master"}));
        let generated = config("c", 1, json!({"role": "worker", names::GENERATED: "true"}));
        let alone = of(std::slice::from_ref(&ours));

        assert_eq!(alone, of(&[others, ours, generated]));
        assert_ne!(alone, of(&[config("a", 2, json!({"role": "worker"}))]));
        assert_ne!(alone, of(&[]));
    }
}
