//! What is found in files, and the helpers with which other tests read one.

use std::collections::BTreeMap;

use super::render;
use crate::config::files::{Objects, Reader};
use crate::config::rendered::Kind;
use crate::config::{Errors, Rendering};

/// Each file's name and text. All of them are local files too, but only the first `given` are read.
fn gather(files: &[(&str, &str)], given: usize) -> Result<Objects, Errors> {
    let mut local: BTreeMap<&str, &[u8]> = files
        .iter()
        .map(|(name, text)| (*name, text.as_bytes()))
        .collect();
    let mut reader = Reader::new(&mut local, "worker");

    Objects::gather(files[..given].iter().map(|(name, text)| {
        let (stem, _) = name.rsplit_once('.').unwrap();
        reader.read(name, stem, text.as_bytes())
    }))
}

fn render_given(files: &[(&str, &str)], given: usize) -> Result<Rendering, Errors> {
    let objects = gather(files, given)?;
    let mut rendering =
        render(&objects.configs).map_err(|error| error.downcast::<Errors>().unwrap())?;

    rendering.warnings.extend(objects.warnings);
    Ok(rendering)
}

/// Of the first file. The others are local files.
#[track_caller]
pub fn rendering(files: &[(&str, &str)]) -> Rendering {
    render_given(files, 1).unwrap()
}

/// Of the first file. The others are local files.
#[track_caller]
pub fn errors(files: &[(&str, &str)]) -> Vec<String> {
    render_given(files, 1).unwrap_err().messages().to_vec()
}

#[track_caller]
pub fn text_at<'a>(rendering: &'a Rendering, path: &str) -> &'a str {
    match &rendering.rendered.entries[path].kind {
        Kind::File(bytes) | Kind::Appended(bytes) => std::str::from_utf8(bytes).unwrap(),
        other => panic!("{path} is {other:?}"),
    }
}

/// There is one message for each of `starts`, in that order.
#[track_caller]
pub fn assert_start_with(messages: &[String], starts: &[&str]) {
    assert_eq!(messages.len(), starts.len(), "{messages:#?}");

    for (message, start) in messages.iter().zip(starts) {
        assert!(message.starts_with(start), "{start}\n{message}");
    }
}

const ARGUMENT: &str = "{kind: MachineConfig, metadata: {name: a}, spec: {kernelArguments: [b]}}";

#[test]
fn a_file_is_known_by_its_content() {
    let butane = "variant: fcos\nversion: 1.5.0";
    let ignition = r#"{"ignition": {"version": "3.6.0"}}"#;
    let files = [
        ("50_My Config.json", butane),
        ("b.bu", ignition),
        ("c.ign", ARGUMENT),
    ];

    let configs = gather(&files, 3).unwrap().configs;

    let names: Vec<&str> = configs.iter().map(|config| config.name.as_str()).collect();
    assert_eq!(names, ["50-my-config", "b", "a"]);
    assert_eq!(configs[0].spec["config"]["ignition"]["version"], "3.4.0");
    assert_eq!(configs[1].labels.values().collect::<Vec<_>>(), ["worker"]);
}

#[test]
fn one_run_finds_the_errors_of_all_files_with_their_lines() {
    let wrapped = "\
kind: List
items:
- kind: MachineConfig
  metadata: {name: b}
  spec:
    kernelType: fast
    config:
      ignition: {version: 3.4.0}
      storage:
        files:
        - path: [etc]
          mode: 644
        - {path: /etc/a}
        - {path: /etc/a}
";
    let ignition = "{\n\"ignition\": {\"version\": \"3.4.0\"},\n\"systemd\": {\"units\": 1}\n}";
    let files = [
        ("a.yaml", "a: [\n"),
        ("b.yaml", wrapped),
        ("c.ign", ignition),
    ];

    let errors = render_given(&files, 3).unwrap_err();

    assert_start_with(
        errors.messages(),
        &[
            "a.yaml: not valid YAML: ",
            "c.ign:3: systemd.units: it is 1, and must be a list",
            "b.yaml:11: MachineConfig b: spec.config.storage.files[0].path: it is a list",
            "b.yaml:12: MachineConfig b: spec.config.storage.files[0].mode: 644 is read as",
            "b.yaml:14: MachineConfig b: spec.config.storage: /etc/a is a duplicate",
            "b.yaml:6: MachineConfig b: spec.kernelType: \"fast\" is unknown",
        ],
    );
}

#[test]
fn the_errors_of_a_merge_have_lines_too() {
    let config = "\
ignition: {version: 3.4.0}
storage:
  links:
  - path: /etc/a
  files:
  - path: /etc/b
  - path: /etc/b/c
";

    assert_start_with(
        &errors(&[("a.ign", config)]),
        &[
            "a.ign:4: /etc/a: the link has no target",
            "a.ign:7: /etc/b/c: it lies beneath /etc/b",
        ],
    );
}

#[test]
fn a_misspelt_kind_is_quoted() {
    for (object, expected) in [
        (
            "kind: MachineConifg",
            "kind \"MachineConifg\" is unknown; write MachineConfig",
        ),
        (
            "kind: machineconfig",
            "kind \"machineconfig\" is unknown; write MachineConfig",
        ),
        (
            "kind: LayerdPool",
            "kind \"LayerdPool\" is unknown; write LayeredPool",
        ),
        (
            "{kind: MC, apiVersion: machineconfiguration.openshift.io/v1, \
             spec: {config: {ignition: {}}}}",
            "kind \"MC\" is unknown; write MachineConfig",
        ),
        (
            "{Kind: LayeredPool, apiVersion: laminate.dev/v1alpha1}",
            "this object has no kind",
        ),
        (
            "{version: 1.5.0, storage: {files: []}}",
            "this config has no header",
        ),
    ] {
        assert_start_with(
            &errors(&[("a.yaml", object)]),
            &[&format!("a.yaml:1: {expected}")],
        );
    }
}

#[test]
fn what_was_meant_for_nodes_and_is_not_read_is_named() {
    let objects = "\
{kind: KubeletConfig, metadata: {name: pods}}
---
{kind: MachineOSConfig, metadata: {name: os}}
---
{kind: KubeletCfg, apiVersion: machineconfiguration.openshift.io/v1}
---
{kind: ImagePolicy, apiVersion: image.toolkit.fluxcd.io/v1}
---
{kind: Deployment, apiVersion: apps/v1}
---
storage: {size: 1Gi}
";

    let warnings = gather(&[("a.yaml", objects)], 1).unwrap().warnings;

    assert_start_with(
        &warnings,
        &[
            "a.yaml:1: KubeletConfig pods is skipped: only the MCO applies that kind; put its",
            "a.yaml:3: MachineOSConfig os is skipped: only the MCO applies that kind; put the",
            "a.yaml:5: KubeletCfg is skipped: laminate reads no kind \"KubeletCfg\"",
        ],
    );
}

#[test]
fn a_layered_pool_is_checked_against_its_schema() {
    let layered = "\
kind: LayeredPool
metadata: {name: a}
spec:
  secretPath: [/etc/key]
  packages: null
  disruption:
    files:
    - {path: /etc/a, actions: [{type: Restart, restart: {serviceName: a, now: true}}]}
    - {path: /etc/b, actions: [{type: Bounce}]}
";

    assert_start_with(
        &gather(&[("a.yaml", layered)], 1).unwrap().warnings,
        &[
            "a.yaml:8: LayeredPool a: spec.disruption.files[0].actions[0].restart.now: unknown",
            "a.yaml:4: LayeredPool a: spec.secretPath: unknown field",
            "a.yaml:9: LayeredPool a: spec.disruption.files[1].actions[0].type: unknown variant",
        ],
    );
}

#[test]
fn the_objects_in_a_config_map_are_found() {
    let config_map = format!(
        "\
kind: ConfigMap
metadata: {{name: tuning}}
data:
  config: |
    {ARGUMENT}
    ---
    {{kind: MachineConfig, spec: {{kernelArguments: [c]}}}}
  kubelet: '{{kind: KubeletConfig, apiVersion: machineconfiguration.openshift.io/v1}}'
  notes: Ask before you edit a MachineConfig.
  torn: 'apiVersion: [machineconfiguration.openshift.io/v1'
"
    );

    let rendering = rendering(&[("a.yaml", &config_map)]);

    assert_eq!(rendering.order, ["a", "tuning"]);
    assert_eq!(rendering.rendered.kernel_arguments, ["b", "c"]);
    assert_start_with(
        &rendering.warnings,
        &[
            "a.yaml:8: KubeletConfig is skipped",
            "a.yaml:10: ConfigMap tuning: data.torn seems to hold a config, and is skipped",
        ],
    );
}

#[test]
fn a_key_that_is_given_twice_is_named() {
    let config = "kind: MachineConfig\nspec: {extensions: [a]}\nspec: {extensions: [b]}";
    let butane = "variant: fcos\nversion: 1.5.0\nstorage: {}\nstorage: {}";

    let rendering = rendering(&[("a.yaml", config)]);

    assert_eq!(rendering.written.extensions, ["b"]);
    assert_start_with(
        &rendering.warnings,
        &["a.yaml:3: spec is given twice, and only"],
    );
    assert_eq!(
        errors(&[("a.bu", butane)]),
        ["a.bu:4: storage is given twice; join the two"]
    );
}

#[test]
fn butane_beside_what_was_made_of_it_counts_once() {
    let with = |section: &str| {
        let butane = format!("{{variant: openshift, version: 4.18.0, {section}}}");
        let rendering = render_given(&[("a.bu", &butane), ("a.yaml", ARGUMENT)], 2).unwrap();

        assert_eq!(rendering.rendered.kernel_arguments, ["b"]);
        rendering.warnings
    };
    let skipped = "a.bu: skipped, since a.yaml has a config named a too, and the two";

    assert!(with("openshift: {kernel_arguments: [b]}").is_empty());
    assert_start_with(
        &with("openshift: {kernel_arguments: [c]}"),
        &[&format!("{skipped} differ")],
    );
    assert_start_with(
        &with("storage: {files: [{path: /a, contents: {local: absent}}]}"),
        &[&format!(
            "{skipped} cannot be compared: a.bu:1: storage.files[0] (/a): contents.local"
        )],
    );
}
