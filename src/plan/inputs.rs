//! Fingerprints of what a pool's status depends on, so that a client can tell it is current.

use std::borrow::Borrow;

use kube::ResourceExt;
use serde_json::json;

use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::MachineConfig;
use crate::api::pool::{MachineConfigPool, selects};
use crate::api::{names, sha256_hex};

/// The value of `status.observedInputs` once the controller has seen all of these.
/// `configs` comes from [`of_configs`].
pub fn fingerprint(pool: &MachineConfigPool, layered: &LayeredPool, configs: &str) -> String {
    // Not the pool's generation, which the controller's own writes move.
    let spec = &pool.spec;
    let inputs = json!([
        [pool.uid(), layered.uid()],
        ([names::RESUME, names::APPROVED_BASE].map(|name| layered.annotations().get(name))),
        ([names::LAYERED, names::SELECTED_IMAGE_STREAM].map(|name| pool.labels().get(name))),
        [spec.paused],
        [&spec.max_unavailable],
        [&spec.node_selector],
        [layered.metadata.generation],
        [configs],
    ]);
    short_hash(inputs.to_string().as_bytes())
}

/// Changes when a MachineConfig that the pool selects comes, goes or is edited.
pub fn of_configs(pool: &MachineConfigPool, configs: &[impl Borrow<MachineConfig>]) -> String {
    let mut lines: Vec<String> = configs
        .iter()
        .map(Borrow::borrow)
        .filter(|config| is_input(pool, config))
        .map(|config| {
            let role = config.labels().get(names::ROLE);
            format!(
                "{:?} {:?} {role:?}",
                config.metadata.uid, config.metadata.generation
            )
        })
        .collect();
    lines.sort();
    short_hash(lines.join("\n").as_bytes())
}

pub fn is_input(pool: &MachineConfigPool, config: &MachineConfig) -> bool {
    !config.labels().contains_key(names::GENERATED)
        && selects(pool.spec.machine_config_selector.as_ref(), config.labels())
}

fn short_hash(bytes: &[u8]) -> String {
    sha256_hex(bytes).chars().take(16).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(uid: &str, generation: i64, labels: serde_json::Value) -> MachineConfig {
        serde_json::from_value(
            json!({"metadata": {"uid": uid, "generation": generation, "labels": labels}}),
        )
        .unwrap()
    }

    #[test]
    fn only_the_pools_own_configs_move_it() {
        let pool = json!({"metadata": {}, "spec": {"machineConfigSelector": {"matchLabels": {"role": "worker"}}}});
        let pool: MachineConfigPool = serde_json::from_value(pool).unwrap();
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
