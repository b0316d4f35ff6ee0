//! The settings → patches that keep OpenShift's own BuildConfigs current.
//!
//! OpenShift copies a BuildConfig into each Build, so whatever the settings say must stand there.
//! Users edit the same object. A field is laminate's while it is empty or has the value that
//! laminate last gave it, which an annotation records.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::action::Action;
use super::objects::ObjectFacts;
use crate::api::build::{BuildConfig, Platform, Volume};
use crate::api::build_settings::{ENTITLEMENT_PATH, REPOSITORIES_PATH};
use crate::api::names;
use crate::api::settings::Settings;

/// Its name carries the format's version.
const APPLIED: &str = "laminate.dev/applied.v1";

/// `fresh` is the spec that a new BuildConfig would get.
pub fn settings_patch(config: &BuildConfig, fresh: &Value, settings: &Settings) -> Option<Value> {
    if config.problem.is_some() {
        return None;
    }

    let mut spec = config.raw_spec.clone();
    set_registry(&mut spec, fresh);

    let wanted = pod_settings(settings);
    let recorded = names::annotation(&config.metadata, APPLIED).unwrap_or_default();
    let applied: Value = serde_json::from_str(recorded).unwrap_or_default();

    // Only when a setting changes, since the server may write a quantity in another form.
    for (field, value) in wanted.as_object().into_iter().flatten() {
        let is_ours = is_empty(&spec[field]) || spec[field] == applied[field];
        if is_ours && applied[field] != *value {
            spec[field] = value.clone();
        }
    }

    if spec == config.raw_spec && applied == wanted {
        return None;
    }
    Some(json!({
        "metadata": {
            "resourceVersion": config.metadata.resource_version,
            "annotations": {APPLIED: wanted.to_string()},
        },
        "spec": merge_patch(&config.raw_spec, &spec),
    }))
}

/// Replaces the volumes that stand for settings, and keeps the user's.
pub fn volumes_patch(facts: &ObjectFacts<'_>, name: &str) -> Option<Action> {
    if facts.platform != Platform::OpenShift {
        return None;
    }
    let config = (facts.configs)(name)?;

    let own_names = [REPOSITORIES_PATH, ENTITLEMENT_PATH].map(Volume::name_at);
    let is_own = |volume: &Value| own_names.iter().any(|name| volume["name"] == *name);
    let stored = config.raw_strategy()["volumes"].as_array();
    let (own, users): (Vec<Value>, Vec<Value>) =
        stored.into_iter().flatten().cloned().partition(is_own);

    // A user's volume at the same path wins.
    let mut wanted = facts.settings.builds.volumes();
    wanted.retain(|volume| {
        let mut mounts = users.iter().map(|other| &other["mounts"][0]);
        !mounts.any(|mount| mount["destinationPath"] == volume.path)
    });
    let wanted: Vec<Value> = wanted.iter().map(Volume::to_json).collect();

    if own.iter().map(source_of).eq(wanted.iter().map(source_of)) {
        return None;
    }

    let volumes = [wanted, users].concat();
    let patch = json!({
        "metadata": {"resourceVersion": config.metadata.resource_version},
        "spec": {"strategy": {"dockerStrategy": {"volumes": volumes}}},
    });
    Some(Action::PatchConfig(name.to_owned(), patch))
}

/// Without the defaults that the server adds.
fn source_of(volume: &Value) -> [&Value; 2] {
    let source = &volume["source"];

    [
        &source["secret"]["secretName"],
        &source["configMap"]["name"],
    ]
}

fn pod_settings(settings: &Settings) -> Value {
    let builds = &settings.builds;

    json!({
        "resources": builds.resources,
        // An empty selector would override the cluster's default for builds.
        "nodeSelector": (!builds.node_selector.is_empty()).then_some(&builds.node_selector),
        "completionDeadlineSeconds": builds.deadline.duration().as_secs(),
    })
}

/// Where a build starts from and pushes to, and with which login. The image that it starts from is
/// always laminate's, and so shows what laminate last wrote in the other fields.
fn set_registry(spec: &mut Value, fresh: &Value) {
    let fresh_image = &fresh["source"]["images"][0];
    let new_secret = &fresh_image["pullSecret"];

    let images = spec
        .pointer_mut("/source/images")
        .and_then(Value::as_array_mut);
    let Some(image) = images
        .into_iter()
        .flatten()
        .find(|image| image["as"] == fresh_image["as"])
    else {
        return;
    };
    let old_image = image.clone();
    set(image, "from", &fresh_image["from"]);
    set(image, "pullSecret", new_secret);

    if repository(&spec["output"]["to"]) == repository(&old_image["from"]) {
        set(&mut spec["output"], "to", &fresh["output"]["to"]);
    }

    for (path, field) in [
        ("/output", "pushSecret"),
        ("/strategy/dockerStrategy", "pullSecret"),
    ] {
        if let Some(object) = spec.pointer_mut(path)
            && object[field] == old_image["pullSecret"]
        {
            set(object, field, new_secret);
        }
    }
}

fn repository(reference: &Value) -> Option<&str> {
    let (repository, _tag) = reference["name"].as_str()?.rsplit_once(':')?;

    Some(repository)
}

/// A missing field is not made a null one.
fn set(object: &mut Value, field: &str, value: &Value) {
    if object[field] != *value {
        object[field] = value.clone();
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == json!({})
}

/// The JSON merge patch that makes `old` into `new`.
fn merge_patch(old: &Value, new: &Value) -> Value {
    let (Some(old_fields), Some(new_fields)) = (old.as_object(), new.as_object()) else {
        return new.clone();
    };

    let names: BTreeSet<&String> = old_fields.keys().chain(new_fields.keys()).collect();
    let changed = names.into_iter().filter(|name| old[name] != new[name]);

    changed
        .map(|name| (name.clone(), merge_patch(&old[name], &new[name])))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::api::build::tests::read;
    use crate::api::pool::MachineConfigPool;
    use crate::api::stream::CUSTOM;
    use crate::plan::build::objects::new_config;

    fn with_facts<T>(
        config: &Value,
        settings: Value,
        ask: impl FnOnce(&ObjectFacts<'_>) -> T,
    ) -> T {
        let config = Arc::new(read::<BuildConfig>(config.clone()));

        ask(&ObjectFacts {
            streams: &|_| None,
            configs: &|_| Some(Arc::clone(&config)),
            settings: &serde_json::from_value(settings).unwrap(),
            platform: Platform::OpenShift,
        })
    }

    fn made(facts: &ObjectFacts<'_>) -> Value {
        new_config(
            facts,
            &MachineConfigPool::new("worker", Default::default()),
            CUSTOM,
        )
    }

    /// Applies every patch that these settings ask for, after which they must ask for none.
    fn follow(config: &mut Value, settings: Value) {
        let patches = |config: &Value| {
            with_facts(config, settings.clone(), |facts| {
                let stored = (facts.configs)("").unwrap();
                let mut patches = Vec::from_iter(settings_patch(
                    &stored,
                    &made(facts)["spec"],
                    facts.settings,
                ));
                if let Some(Action::PatchConfig(_, patch)) = volumes_patch(facts, "") {
                    patches.push(patch);
                }
                patches
            })
        };

        for patch in patches(config) {
            json_patch::merge(config, &patch);
        }
        assert_eq!(patches(config), [Value::Null; 0]);
    }

    fn first_day() -> Value {
        let settings = json!({"registry": {"repository": "old.example/os", "pushSecret": "old"}});

        with_facts(&json!({"metadata": {}}), settings, made)
    }

    #[test]
    fn later_settings_reach_the_build_config() {
        let mut config = first_day();
        let builds =
            json!({"entitlementSecret": "e", "nodeSelector": {"a": "1"}, "deadline": "2h"});
        let registry = json!({"repository": "new.example/os", "pushSecret": "new"});

        follow(&mut config, json!({"registry": registry, "builds": builds}));

        let spec = &config["spec"];
        assert!(!spec.to_string().contains("old"), "{spec}");
        assert_eq!(spec["completionDeadlineSeconds"], 7200);
        assert_eq!(
            source_of(&spec["strategy"]["dockerStrategy"]["volumes"][0])[0],
            "e"
        );

        follow(&mut config, json!({"builds": {"nodeSelector": {"b": "2"}}}));

        let spec = &config["spec"];
        assert_eq!(spec["nodeSelector"], json!({"b": "2"}));
        assert_eq!(spec["strategy"]["dockerStrategy"]["volumes"], json!([]));
    }

    #[test]
    fn what_the_user_has_set_stays() {
        let mut config = first_day();
        let volume = json!({"name": "mine", "mounts": [{"destinationPath": ENTITLEMENT_PATH}]});
        let strategy = json!({"pullSecret": {"name": "mine"}, "volumes": [volume]});
        let edit = json!({
            "nodeSelector": {"mine": ""},
            "output": {"pushSecret": {"name": "mine"}},
            "strategy": {"dockerStrategy": strategy},
        });
        json_patch::merge(&mut config["spec"], &edit);

        let builds = json!({"entitlementSecret": "e", "nodeSelector": {"a": "1"}});
        follow(&mut config, json!({"builds": builds}));

        let mut edited_again = config["spec"].clone();
        json_patch::merge(&mut edited_again, &edit);
        assert_eq!(config["spec"], edited_again);
        assert_eq!(config["spec"]["nodeSelector"], json!({"mine": ""}));
    }
}
