//! Beside an MCO: which OS image a pool would have without laminate.
//!
//! That is its base. laminate's override hides the pool from the MCO's own check of the OS image,
//! so this also says when the pool is not on its release's.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;

use super::{handover, inputs};
use crate::api::machine_config::MachineConfig;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;

/// What chose a base that is the release's default.
pub const DEFAULT_STREAM: &str = "release stream";
/// These follow no other pool.
const BUILT_IN_POOLS: [&str; 3] = ["arbiter", "master", "worker"];

/// The OS images of the cluster's release.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Release {
    pub default: Option<String>,
    /// By the name of their stream.
    pub streams: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq)]
pub struct McoBase {
    pub image: String,
    /// The same while only the release moves.
    pub chosen_by: String,
    /// Where the name is written, for an error.
    pub place: String,
}

/// The `osImageURL` that would win, or else the release's image. `None` if the MCO names none.
pub fn base_of(
    pool: &MachineConfigPool,
    pools: &[Arc<MachineConfigPool>],
    configs: &[Arc<MachineConfig>],
    release: &Release,
) -> Result<Option<McoBase>, String> {
    let of_pool = configs
        .iter()
        .filter(|config| inputs::is_input(pool, config));
    let of_users = of_pool.filter_map(|config| Some((config, handover::users_os_image(config)?)));

    let Some((config, image)) = of_users.max_by_key(|(config, _)| handover::rank(config)) else {
        return of_release(pool, pools, release);
    };
    Ok(Some(McoBase {
        image: image.to_owned(),
        chosen_by: image.to_owned(),
        place: format!("MachineConfig {}: spec.osImageURL", config.name_any()),
    }))
}

/// Why a cluster upgrade would not show on this pool's nodes, if its target has this base.
pub fn mismatch(
    pool: &MachineConfigPool,
    pools: &[Arc<MachineConfigPool>],
    release: &Release,
    base: Option<&ImageRef>,
) -> Option<String> {
    let wanted: ImageRef = of_release(pool, pools, release).ok()??.image.parse().ok()?;
    if base.is_some_and(|base| base.digest() == wanted.digest()) {
        return None;
    }

    Some(format!(
        "pool {} is not built on the release's OS image, {wanted}, and a cluster upgrade completes \
         all the same; resume, approve or mend what holds it back, or update its own base",
        pool.name_any()
    ))
}

fn of_release(
    pool: &MachineConfigPool,
    pools: &[Arc<MachineConfigPool>],
    release: &Release,
) -> Result<Option<McoBase>, String> {
    let base = |image: &String, chosen_by: String| McoBase {
        image: image.clone(),
        chosen_by,
        place: "the release's base".to_owned(),
    };

    let Some(stream) = stream_of(pool, pools) else {
        let has_worker = pools.iter().any(|other| other.name_any() == "worker");
        if !is_built_in(pool) && !has_worker && release.streams.len() > 1 {
            return Err(format!(
                "pool {} follows the OS image stream of pool worker, which does not exist; create it",
                pool.name_any()
            ));
        }

        let default = release.default.as_ref();
        return Ok(default.map(|image| base(image, DEFAULT_STREAM.to_owned())));
    };
    match release.streams.get(stream) {
        Some(image) => Ok(Some(base(image, format!("{DEFAULT_STREAM} {stream}")))),
        None => Err(format!(
            "pool {} follows the OS image stream {stream}, which OSImageStream cluster does not \
             have; correct spec.osImageStream",
            pool.name_any()
        )),
    }
}

/// A custom pool that names none has worker's.
fn stream_of<'a>(
    pool: &'a MachineConfigPool,
    pools: &'a [Arc<MachineConfigPool>],
) -> Option<&'a str> {
    let named_by = |pool: &'a MachineConfigPool| {
        let stream = pool.spec.os_image_stream.as_ref()?;
        (!stream.name.is_empty()).then_some(stream.name.as_str())
    };
    if is_built_in(pool) {
        return named_by(pool);
    }

    let worker = pools.iter().find(|other| other.name_any() == "worker");
    named_by(pool).or_else(|| named_by(worker?))
}

fn is_built_in(pool: &MachineConfigPool) -> bool {
    BUILT_IN_POOLS.contains(&pool.name_any().as_str())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pool(name: &str, stream: &str) -> Arc<MachineConfigPool> {
        let selector = json!({"matchLabels": {"role": "any"}});
        let spec = json!({"machineConfigSelector": selector, "osImageStream": {"name": stream}});

        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    fn config(name: &str, annotations: Value) -> Arc<MachineConfig> {
        let metadata = json!({"name": name, "labels": {"role": "any"}, "annotations": annotations});

        serde_json::from_value(json!({"metadata": metadata, "spec": {"osImageURL": name}})).unwrap()
    }

    fn release() -> Release {
        Release {
            default: Some(ImageRef::numbered(10).to_string()),
            streams: [("rhel-9", "nine"), ("rhel-10", "ten")]
                .map(|(name, image)| (name.into(), image.into()))
                .into(),
        }
    }

    #[test]
    fn the_users_last_os_image_wins_and_the_mcos_own_never_does() {
        let generated = config("99-generated", json!({handover::GENERATED_BY_MCO: "4"}));
        let configs = [
            generated,
            config("60-b", json!({})),
            config("50-a", json!({})),
        ];
        let base = |configs| base_of(&pool("worker", ""), &[], configs, &release());

        assert_eq!(base(&configs).unwrap().unwrap().image, "60-b");
        assert_eq!(
            base(&configs[..1]).unwrap().unwrap().chosen_by,
            DEFAULT_STREAM
        );
    }

    #[test]
    fn a_custom_pool_has_workers_stream() {
        let base =
            |name, workers| base_of(&pool(name, ""), &[pool("worker", workers)], &[], &release());

        assert_eq!(base("infra", "rhel-9").unwrap().unwrap().image, "nine");
        assert_eq!(
            base("master", "rhel-9").unwrap().unwrap().chosen_by,
            DEFAULT_STREAM
        );
        assert!(base("infra", "rhel-8").unwrap_err().contains("rhel-8"));
        assert!(base_of(&pool("infra", ""), &[], &[], &release()).is_err());
    }

    #[test]
    fn a_pool_on_another_base_than_the_releases_is_named() {
        let on = |number| {
            let base = ImageRef::numbered(number);
            mismatch(&pool("worker", ""), &[], &release(), Some(&base))
        };

        assert_eq!(on(10), None);
        assert!(on(9).unwrap().contains("cluster upgrade"));
    }
}
