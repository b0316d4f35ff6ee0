//! What `kubectl apply` would make of the cluster's objects and the user's files.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::pool::MachineConfigPool;
use crate::config::files::Objects;
use crate::config::{Input, documents};
use crate::install::title;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The cluster's MachineConfigs as they would be.
pub fn configs(before: &[Input], given: &[Input], deleted: &[String]) -> Result<Vec<Input>> {
    let mut by_name: BTreeMap<&String, &Input> =
        before.iter().map(|config| (&config.name, config)).collect();

    for name in deleted {
        let unknown =
            || format!("--delete: there is no MachineConfig {name:?}; `kubectl get mc` lists them");
        by_name.remove(name).with_context(unknown)?;
    }
    by_name.extend(given.iter().map(|config| (&config.name, config)));

    Ok(by_name.into_values().cloned().collect())
}

/// The pools among the files that the cluster does not have.
pub fn new_pools(given: &Objects, stored: &[MachineConfigPool]) -> Result<Vec<MachineConfigPool>> {
    let mut by_name = BTreeMap::new();

    for other in &given.others {
        let metadata = &other.object["metadata"];
        let name = metadata["name"].as_str().unwrap_or_default();
        let is_stored = stored.iter().any(|pool| pool.name_any() == name);

        if documents::kind(&other.object) == "MachineConfigPool" && !is_stored {
            let mut pool = MachineConfigPool::new(name, other.spec()?);
            pool.metadata.labels = serde_json::from_value(metadata["labels"].clone())
                .with_context(|| format!("MachineConfigPool {name}: metadata.labels"))?;
            by_name.insert(name, pool);
        }
    }

    Ok(by_name.into_values().collect())
}

/// As `kubectl apply` would leave it: the fields that `object` gives replace those of `live`, and
/// those that it gave last time and no longer does are gone.
pub fn spec<T: Clone + Serialize + DeserializeOwned>(
    live: &T,
    annotations: &BTreeMap<String, String>,
    object: Option<&Value>,
) -> Result<T> {
    let Some(object) = object else {
        return Ok(live.clone());
    };
    let last: Option<Value> = annotations
        .get(LAST_APPLIED)
        .and_then(|last| serde_json::from_str(last).ok());

    let mut merged = serde_json::to_value(live)?;
    drop_removed(
        &mut merged,
        &last.unwrap_or_default()["spec"],
        &object["spec"],
    );
    if object["spec"].is_object() {
        json_patch::merge(&mut merged, &object["spec"]);
    }

    serde_json::from_value(merged).with_context(|| format!("{}: spec", title(object)))
}

fn drop_removed(live: &mut Value, last: &Value, new: &Value) {
    let Some((live, last)) = live.as_object_mut().zip(last.as_object()) else {
        return;
    };
    for (key, last) in last {
        match (new.get(key), live.get_mut(key)) {
            (Some(new), Some(live)) => drop_removed(live, last, new),
            _ => drop(live.remove(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_that_the_file_has_lost_goes_and_one_set_otherwise_stays() {
        let live = json!({
            "packages": ["a"],
            "pinnedRevision": 2,
            "rollout": {"canary": {}, "maxLive": 1},
        });
        let last = json!({"spec": {"packages": ["a"], "rollout": {"canary": {}}}}).to_string();
        let file = json!({"spec": {"rollout": {}, "settle": "1s"}});
        let merged = spec(
            &live,
            &[(LAST_APPLIED.to_owned(), last)].into(),
            Some(&file),
        )
        .unwrap();
        assert_eq!(
            merged,
            json!({"pinnedRevision": 2, "rollout": {"maxLive": 1}, "settle": "1s"})
        );
    }
}
