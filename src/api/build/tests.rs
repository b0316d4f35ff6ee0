//! Reading and instantiating builds, and the helper with which other modules' tests read one.

use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::*;

pub fn read<T: From<DynamicObject>>(object: Value) -> T {
    serde_json::from_value::<DynamicObject>(object)
        .unwrap()
        .into()
}

#[test]
fn a_dockerfile_that_is_not_text_is_named_and_not_taken_for_none() {
    let spec = json!({"source": {"dockerfile": ["RUN a"]}});

    let config: BuildConfig = read(json!({"metadata": {"name": "a"}, "spec": spec}));

    let problem = config.problem.unwrap();
    assert!(
        problem.starts_with("BuildConfig a cannot be read: spec.source.dockerfile"),
        "{problem}"
    );
}

#[test]
fn a_build_keeps_the_unknown_fields_of_its_config_and_takes_the_requests_arguments() {
    let arguments = json!([{"name": "A", "value": "own"}, {"name": "B", "value": "own"}]);
    let strategy = json!({"dockerStrategy": {"buildArgs": arguments, "unknown": 1}});
    let config: BuildConfig = read(json!({"metadata": {}, "spec": {"strategy": strategy}}));
    let mut request = BuildRequest::default();
    request.docker_strategy_options.build_args = vec![BuildArg {
        name: "A".into(),
        value: "asked".into(),
    }];

    let build = config.instantiate(1, &request);

    let arguments = json!([{"name": "B", "value": "own"}, {"name": "A", "value": "asked"}]);
    assert_eq!(
        build["spec"]["strategy"]["dockerStrategy"],
        json!({"buildArgs": arguments, "unknown": 1})
    );
}

#[test]
fn a_volume_reads_back_as_it_was_written() {
    for is_secret in [true, false] {
        let volume = Volume {
            is_secret,
            source: "a".into(),
            path: "/run/a".into(),
        };
        let strategy = json!({"dockerStrategy": {"volumes": [volume.to_json()]}});

        let build: Build = read(json!({"metadata": {}, "spec": {"strategy": strategy}}));

        assert_eq!(build.spec.volumes(), [volume]);
    }
}
