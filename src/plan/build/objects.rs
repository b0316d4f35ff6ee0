//! The streams and BuildConfigs that a layered pool has, and what becomes of one that is deleted.
//!
//! A missing one is made again, and one that exists stays as its user has edited it. But the user's
//! Dockerfile or tag cannot be made again, and an image without it would reboot the pool. So the
//! empty object is marked, and the pool keeps its image until a person has had a say.

use std::sync::Arc;

use anyhow::{Result, bail};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::action::Action;
use super::facts::Streams;
use super::{base, native, recipe};
use crate::api::build::{self, BuildConfig, Platform, Volume};
use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::names::{self, RECREATED};
use crate::api::pool::MachineConfigPool;
use crate::api::revision::BuiltImage;
use crate::api::settings::Settings;
use crate::api::stream::{self, CONTENT, CUSTOM, LATEST};

/// The tag that a build starts from, and the one that it pushes to.
pub const FROM: &str = "from";
pub const BUILDING: &str = "building";

pub struct ObjectFacts<'a> {
    pub streams: Streams<'a>,
    pub configs: &'a (dyn Fn(&str) -> Option<Arc<BuildConfig>> + Sync),
    pub settings: &'a Settings,
    pub platform: Platform,
}

/// `previous` is the last image that was made from the pool's inputs.
pub fn of_pool(
    facts: &ObjectFacts<'_>,
    pool: &MachineConfigPool,
    spec: &LayeredPoolSpec,
    previous: Option<&BuiltImage>,
) -> Vec<Action> {
    let pool_name = pool.name_any();
    let mut actions = Vec::new();

    for suffix in stream::OF_A_POOL {
        let name = stream::name(&pool_name, suffix);
        match (facts.streams)(&name) {
            None => {
                let was_input = previous
                    .is_some_and(|previous| was_tagged(facts, &pool_name, suffix, previous));
                actions.push(Action::CreateStream(marked(
                    new_stream(facts, &name, Some(pool)),
                    was_input,
                )));
            }
            Some(stream) if stream.annotation(RECREATED).is_some() && has_tag(&stream) => {
                actions.push(Action::PatchStream(name, unmark()));
            }
            Some(_) => {}
        }
    }

    let per_node = stream::name(&pool_name, stream::PER_NODE);
    let has_variants = previous.is_some_and(|previous| previous.node_content.is_some());
    if has_variants && (facts.streams)(&per_node).is_none() {
        actions.push(Action::CreateStream(new_stream(
            facts,
            &per_node,
            Some(pool),
        )));
    }

    let is_in_spec = spec.dockerfile.is_some();
    for suffix in [CONTENT, CUSTOM] {
        let name = build::config_name(&pool_name, suffix);
        match (facts.configs)(&name) {
            None => {
                let was_input =
                    suffix == CUSTOM && !is_in_spec && previous.is_some_and(has_custom_build);
                actions.push(Action::CreateConfig(marked(
                    new_config(facts, pool, suffix),
                    was_input,
                )));
            }
            Some(config) if is_marked(&config) && (is_in_spec || has_dockerfile(&config)) => {
                actions.push(Action::PatchConfig(name, unmark()));
            }
            Some(config) if facts.platform == Platform::OpenShift => {
                let fresh = new_config(facts, pool, suffix);
                let patch = native::settings_patch(&config, &fresh["spec"], facts.settings);
                actions.extend(patch.map(|patch| Action::PatchConfig(name, patch)));
            }
            Some(_) => {}
        }
    }

    actions
}

/// The stream of the cluster's default base.
pub fn of_cluster(facts: &ObjectFacts<'_>) -> Option<Action> {
    let name = names::DEFAULT_BASE_STREAM;
    let is_missing = (facts.streams)(name).is_none();

    is_missing.then(|| Action::CreateStream(new_stream(facts, name, None)))
}

/// Refuses to build while an input is known to be lost.
pub fn check_none_lost(facts: &ObjectFacts<'_>, pool: &str, spec: &LayeredPoolSpec) -> Result<()> {
    let lost = |kind: &str, name: &str, what: &str| {
        bail!(
            "{kind} {name} was deleted, and {what} with it; put that back, or to go on without it \
             run `kubectl annotate {kind} {name} {RECREATED}-` in laminate's namespace"
        )
    };

    for suffix in [stream::EXTERNAL, stream::EXTERNAL_BASE] {
        let name = stream::name(pool, suffix);
        if (facts.streams)(&name)
            .is_some_and(|stream| stream.annotation(RECREATED).is_some() && !has_tag(&stream))
        {
            return lost("ImageStream", &name, "the tag that the pool followed");
        }
    }

    let name = build::config_name(pool, CUSTOM);
    let is_empty = |config: Arc<BuildConfig>| is_marked(&config) && !has_dockerfile(&config);
    if spec.dockerfile.is_none() && (facts.configs)(&name).is_some_and(is_empty) {
        return lost("BuildConfig", &name, "the pool's Dockerfile");
    }

    Ok(())
}

/// An input that was deleted after [`of_pool`] looked. Its absence would read as an empty one.
pub fn just_deleted(facts: &ObjectFacts<'_>, pool: &str) -> Option<String> {
    let streams =
        [stream::EXTERNAL, stream::EXTERNAL_BASE].map(|suffix| stream::name(pool, suffix));
    let config = build::config_name(pool, CUSTOM);

    if (facts.configs)(&config).is_none() {
        return Some(config);
    }
    streams
        .into_iter()
        .find(|name| (facts.streams)(name).is_none())
}

/// Whether the pool's image came from a tag that a user had set in this stream.
fn was_tagged(facts: &ObjectFacts<'_>, pool: &str, suffix: &str, previous: &BuiltImage) -> bool {
    let own_base = (facts.streams)(&stream::name(pool, stream::BASE));
    let chosen_by = own_base
        .as_ref()
        .and_then(|own| own.annotation(base::CHOSEN_BY));

    match suffix {
        stream::EXTERNAL => previous.is_external(),
        stream::EXTERNAL_BASE => chosen_by == Some(&stream::name(pool, suffix)),
        _ => false,
    }
}

fn has_custom_build(image: &BuiltImage) -> bool {
    image.lower.as_ref().is_some_and(|lower| {
        Some(lower) != image.base.as_ref() && lower.repository().ends_with(CUSTOM)
    })
}

fn has_tag(stream: &stream::Stream) -> bool {
    stream.spec_tag(LATEST).is_some() || stream.newest(LATEST).is_some()
}

fn has_dockerfile(config: &BuildConfig) -> bool {
    !matches!(
        recipe::custom_dockerfile(config.spec.dockerfile()),
        Ok(None)
    )
}

fn is_marked(config: &BuildConfig) -> bool {
    names::annotation(&config.metadata, RECREATED).is_some()
}

fn marked(mut object: Value, was_input: bool) -> Value {
    if was_input {
        object["metadata"]["annotations"] = json!({RECREATED: "true"});
    }
    object
}

fn unmark() -> Value {
    json!({"metadata": {"annotations": {RECREATED: null}}})
}

fn new_stream(facts: &ObjectFacts<'_>, name: &str, pool: Option<&MachineConfigPool>) -> Value {
    let mut stream = new_object(facts, "ImageStream", name, pool);

    stream["spec"] = json!({"lookupPolicy": {"local": false}});
    stream["status"] =
        json!({"dockerImageRepository": facts.settings.registry.repository_of(name)});
    stream
}

/// With no triggers: OpenShift's would build again for an image that was built before, and miss an
/// edited Dockerfile.
pub(super) fn new_config(facts: &ObjectFacts<'_>, pool: &MachineConfigPool, suffix: &str) -> Value {
    let registry = &facts.settings.registry;
    let repository = registry.repository_of(&stream::name(&pool.name_any(), suffix));
    let image = |tag: &str| json!({"kind": "DockerImage", "name": format!("{repository}:{tag}")});
    let secret = registry
        .push_secret
        .as_ref()
        .map(|name| json!({"name": name}));

    let dockerfile = if suffix == CUSTOM {
        recipe::EMPTY_DOCKERFILE
    } else {
        recipe::NO_PACKAGES
    };

    // laminate's own runner adds the settings' volumes as each Build starts.
    let volumes: Vec<Value> = match facts.platform {
        Platform::OpenShift => facts
            .settings
            .builds
            .volumes()
            .iter()
            .map(Volume::to_json)
            .collect(),
        Platform::Crd => Vec::new(),
    };

    let name = build::config_name(&pool.name_any(), suffix);
    let mut config = new_object(facts, "BuildConfig", &name, Some(pool));
    config["status"] = json!({"lastVersion": 0});
    config["spec"] = json!({
        "runPolicy": "Serial",
        "triggers": [],
        "serviceAccount": names::BUILDER,
        "source": {
            "type": "Dockerfile",
            "dockerfile": dockerfile,
            "images": [{"from": image(FROM), "as": [recipe::BELOW], "pullSecret": secret}],
        },
        "strategy": {
            "type": "Docker",
            "dockerStrategy": {"forcePull": true, "pullSecret": secret, "volumes": volumes},
        },
        "output": {"to": image(BUILDING), "pushSecret": secret},
    });

    config
}

fn new_object(
    facts: &ObjectFacts<'_>,
    kind: &str,
    name: &str,
    pool: Option<&MachineConfigPool>,
) -> Value {
    let mut labels = json!({names::MANAGED_BY: names::MANAGER});
    if let Some(pool) = pool {
        labels[names::POOL] = json!(pool.name_any());
    }

    json!({
        "apiVersion": facts.platform.resource(kind).api_version,
        "kind": kind,
        "metadata": {"name": name, "labels": labels},
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::build::tests::read;
    use crate::api::reference::ImageRef;
    use crate::plan::history::tests::product;

    /// With no stream, and the custom BuildConfig given.
    fn with_config<T>(config: Option<&Value>, ask: impl Fn(&ObjectFacts<'_>) -> T) -> T {
        let config = config.map(|config| Arc::new(read::<BuildConfig>(config.clone())));

        ask(&ObjectFacts {
            streams: &|_| None,
            configs: &|_| config.clone(),
            settings: &Settings::default(),
            platform: Platform::Crd,
        })
    }

    fn last_action(config: Option<&Value>, previous: &BuiltImage) -> Action {
        let pool = MachineConfigPool::new("worker", Default::default());

        with_config(config, |facts| {
            of_pool(facts, &pool, &LayeredPoolSpec::default(), Some(previous))
                .pop()
                .unwrap()
        })
    }

    fn check(config: &Value) -> Result<()> {
        with_config(Some(config), |facts| {
            check_none_lost(facts, "worker", &LayeredPoolSpec::default())
        })
    }

    #[test]
    fn a_deleted_build_config_that_had_no_dockerfile_is_simply_made_again() {
        let Action::CreateConfig(config) = last_action(None, &product(1)) else {
            panic!("it is not made")
        };

        check(&config).unwrap();
    }

    #[test]
    fn an_input_that_goes_during_a_pass_is_not_taken_for_an_empty_one() {
        let deleted = |config| with_config(config, |facts| just_deleted(facts, "worker")).unwrap();

        assert_eq!(deleted(None), "worker-build-mco-content-custom");
        assert_eq!(
            deleted(Some(&json!({"metadata": {}}))),
            "worker-mco-content-external"
        );
    }

    #[test]
    fn a_deleted_dockerfile_holds_the_pool_until_one_is_put_back() {
        let lower = ImageRef::new(
            "example.com/worker-mco-content-custom",
            ImageRef::numbered(2).digest(),
        );
        let previous = BuiltImage {
            lower: lower.ok(),
            ..product(1)
        };
        let Action::CreateConfig(mut config) = last_action(None, &previous) else {
            panic!("it is not made")
        };

        assert!(
            check(&config)
                .unwrap_err()
                .to_string()
                .contains("the pool's Dockerfile")
        );

        config["spec"]["source"]["dockerfile"] = json!("RUN a");
        check(&config).unwrap();
        assert!(matches!(
            last_action(Some(&config), &previous),
            Action::PatchConfig(..)
        ));
    }
}
