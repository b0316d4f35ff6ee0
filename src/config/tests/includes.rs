//! The configs that a Butane or Ignition file merges, or is replaced by.

use serde_json::{Value, json};

use super::file;
use super::reading::{assert_start_with, errors, rendering, text_at};
use crate::config::data_url;
use crate::config::rendered::Kind;

const PARENT: &str = "\
variant: fcos
version: 1.1.0
ignition:
  config:
    merge:
    - local: child.ign
    - source: https://example.com/remote.ign
storage:
  files:
  - {path: /etc/a, mode: 0600, contents: {inline: parent}, append: [{inline: '1'}]}
  - {path: /etc/b, contents: {inline: parent}}
systemd:
  units: [{name: a.service, contents: parent, dropins: [{name: a.conf, contents: parent}]}]
";

/// An Ignition config with this in its `ignition.config`.
fn including(section: Value) -> Value {
    json!({"ignition": {"version": "3.4.0", "config": section}})
}

fn resource(config: &Value) -> Value {
    json!({"source": data_url::encode(config.to_string().as_bytes())})
}

#[test]
fn a_merged_config_wins_in_each_field_that_it_sets() {
    let mut changed = file("/etc/a", "child");
    changed["append"] = json!([{"source": "data:,2"}]);
    let grandchild = json!({
        "ignition": {"version": "3.6.0"},
        "storage": {"directories": [{"path": "/var/c", "mode": 0o1777}]},
    });

    let mut child = including(json!({"merge": [resource(&grandchild)]}));
    child["storage"] = json!({"files": [changed], "links": [{"path": "/etc/b", "target": "a"}]});
    child["systemd"]["units"] = json!([
        {"name": "a.service", "enabled": true, "dropins": [{"name": "b.conf", "contents": "b"}]},
    ]);

    let rendering = rendering(&[("a.bu", PARENT), ("child.ign", &child.to_string())]);

    let entries = &rendering.rendered.entries;
    assert_eq!(text_at(&rendering, "/etc/a"), "child12");
    assert_eq!(entries["/etc/a"].mode, Some(0o600));
    assert_eq!(entries["/etc/b"].kind, Kind::Link("a".to_owned()));
    assert_eq!(entries["/var/c"].mode, Some(0o1777));
    assert_eq!(entries.len(), 6, "with the unit and both drop-ins");
    assert!(rendering.rendered.enabled["a.service"]);
    assert_start_with(
        &rendering.warnings,
        &["a.bu:4: ignition.config: only a machine's first"],
    );
}

#[test]
fn a_replacement_is_all_that_is_left() {
    let mut replacement = including(json!({}));
    replacement["storage"]["files"] = json!([file("/etc/new", "")]);
    let mut config = including(json!({"replace": resource(&replacement)}));
    config["storage"]["files"] = json!([file("/etc/old", "")]);

    let rendering = rendering(&[("a.ign", &config.to_string())]);

    assert_eq!(
        rendering.rendered.entries.keys().collect::<Vec<_>>(),
        ["/etc/new"]
    );
    assert_start_with(
        &rendering.warnings,
        &["a.ign:1: ignition.config.replace: this takes"],
    );
}

#[test]
fn a_fault_in_a_merged_config_has_both_lines() {
    for (child, expected) in [
        (
            "ignition: {version: 3.4.0}\nstorage: {files: [{path: etc}]}",
            "included config:2: storage.files[0].path: \"etc\" is relative",
        ),
        ("{variant: fcos, version: 1.5.0}", "it is Butane"),
        (
            "ignition: {version: 2.2.0}",
            "it must be an Ignition config",
        ),
        ("", "it must hold one Ignition config"),
    ] {
        let errors = errors(&[("a.bu", PARENT), ("child.ign", child)]);

        assert_start_with(
            &errors,
            &[&format!("a.bu:6: ignition.config.merge[0]: {expected}")],
        );
    }
}

#[test]
fn merges_have_limits_on_their_depth_and_number() {
    let empty = including(json!({}));
    let nested = |depth| {
        let wrap = |inner, _| including(json!({"merge": [resource(&inner)]}));
        (0..depth).fold(empty.clone(), wrap).to_string()
    };
    let side_by_side =
        |count| including(json!({"merge": vec![resource(&empty); count]})).to_string();

    for (within, beyond) in [
        (nested(10), nested(11)),
        (side_by_side(1000), side_by_side(1001)),
    ] {
        assert!(rendering(&[("a.ign", &within)]).warnings.is_empty());
        assert!(errors(&[("a.ign", &beyond)])[0].contains("the limit is 1000 included configs"));
    }
}
