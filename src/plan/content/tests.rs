//! A node's share of the NodeConfigs, and when they make a revision.

use std::sync::Arc;

use serde_json::{Value, json};

use super::share::{Index, Share};
use super::update::{self, Sources, Update};
use super::{Content, SecretEntry};
use crate::api::node_config::NodeConfig;
use crate::api::parsed::Parsed;
use crate::api::{describe, names, sha256_hex};
use crate::plan::rollout::node::NodeView;
use crate::plan::simulation::Machine;

/// From an object of specs, by name.
pub fn content(configs: Value) -> Content {
    Content {
        configs: serde_json::from_value(configs).unwrap(),
        ..Content::default()
    }
}

fn node(name: &str, labels: &[(&str, &str)]) -> NodeView {
    let mut machine = Machine::new(name);
    for (key, value) in labels {
        machine.label(key, value);
    }

    machine.view()
}

fn templated(text: &str) -> Value {
    json!({
        "nodeSelector": {},
        "values": {"a": {"address": "10.0.0.1", "odd": "{{ 7 * 7 }} <&>"}, "b": {"address": "2"}},
        "templates": [{"path": "/etc/a.html", "text": text}],
    })
}

fn text_of(template: &str) -> Result<String, String> {
    let content = content(json!({"net": templated(template)}));
    let node = node("a", &[("rack", "r1"), (names::STATE_LABEL, "installing")]);

    match Index::new(&content).own_configs(&node) {
        Ok(configs) => Ok(String::from_utf8_lossy(&configs[0].files[0].bytes).into_owned()),
        Err(error) => Err(describe(&error)),
    }
}

fn share(content: &Content, node: &NodeView) -> Share {
    Index::new(content).share(node, &sha256_hex)
}

/// The cause of the revision, or else `keep` or `remove`.
fn update(last: &Content, fresh: &Content, members: &[&str]) -> String {
    let members: Vec<_> = members
        .iter()
        .map(|name| Arc::new(node(name, &[])))
        .collect();

    match update::decide(last, fresh, &members, &sha256_hex) {
        Update::Keep => "keep".to_owned(),
        Update::Remove => "remove".to_owned(),
        Update::Replace(content) => content.cause,
    }
}

#[test]
fn a_template_sees_its_node_and_its_values_as_text() {
    let text = text_of("{{ node.name }} {{ node.labels.rack }} {{ values.odd }}\n");

    assert_eq!(text.unwrap(), "a r1 {{ 7 * 7 }} <&>\n");
    assert_eq!(text_of("{{ values.mtu | default(1500) }}").unwrap(), "1500");
}

#[test]
fn a_bad_template_names_its_field_and_what_is_wrong() {
    let cases = [
        ("\n{{ values.mask }}", "line 2: values.mask is undefined"),
        ("{% if values.mask %}{% endif %}", "is undefined"),
        ("{{ node.labels['laminate.dev/state'] }}", "is undefined"),
        ("{{ values.b.address }}", "is undefined"),
        (
            "{{ ['a', values.mask] | join(',') }}",
            "line 1: a name there is undefined",
        ),
        ("{{ [values.mask] }}", "is undefined"),
        (
            "{{ values.mask | upper }}",
            "line 1: a name there is undefined",
        ),
        ("{{ .Values.address }}", "line 1: syntax error"),
        ("{% include '/etc/shadow' %}", "syntax error"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "more than 50000 steps",
        ),
        ("{{ 'a' * 300000 }}", "more than 256 KiB"),
    ];

    for (template, expected) in cases {
        let error = text_of(template).unwrap_err();

        assert!(
            error.starts_with("NodeConfig net: spec.templates[0].text: "),
            "{error}"
        );
        assert!(error.contains(expected), "{template}: {error}");
    }
}

#[test]
fn a_node_must_match_all_that_a_node_config_has_and_they_merge_by_name() {
    let rack = json!({"matchLabels": {"rack": "r1"}});
    let content = content(json!({
        "both": {"nodeNames": ["a", "a"], "nodeSelector": rack},
        "all-racks": {"nodeSelector": rack},
        "named": {"nodeNames": ["a", "b"]},
    }));
    let index = Index::new(&content);
    let names_of =
        |node: NodeView| Vec::from_iter(index.configs_of(&node).iter().map(|it| it.name));

    assert_eq!(
        names_of(node("a", &[("rack", "r1")])),
        ["all-racks", "both", "named"]
    );
    assert_eq!(names_of(node("a", &[])), ["named"]);
    assert_eq!(names_of(node("c", &[("rack", "r1")])), ["all-racks"]);
    assert_eq!(share(&content, &node("c", &[])), Ok(None));
}

#[test]
fn a_share_changes_only_with_what_its_node_gets() {
    let mut content = content(json!({"net": templated("{{ values.address }}")}));
    let before = ["a", "b"].map(|name| share(&content, &node(name, &[])));

    let values = &mut content.configs.get_mut("net").unwrap().values;
    values
        .get_mut("b")
        .unwrap()
        .insert("address".into(), "3".into());
    values
        .get_mut("a")
        .unwrap()
        .insert("unused".into(), "3".into());

    assert_eq!(share(&content, &node("a", &[("new", "label")])), before[0]);
    assert_ne!(share(&content, &node("b", &[])), before[1]);
}

#[test]
fn a_node_gets_only_the_entry_with_its_name() {
    let secrets = json!([{"path": "/etc/key", "secret": "keys"}]);
    let mut content = content(json!({"vpn": {"nodeSelector": {}, "secrets": secrets}}));
    let imposter = node("b", &[("kubernetes.io/hostname", "a")]);

    let error = share(&content, &imposter).unwrap_err();
    assert!(
        error.contains("spec.secrets[0]: there is no Secret keys"),
        "{error}"
    );

    let entries = [("a".to_owned(), SecretEntry("hunter2".into()))];
    content.secrets.insert("keys".into(), entries.into());

    let error = share(&content, &imposter).unwrap_err();
    assert!(error.contains("Secret keys has no entry b"), "{error}");
    assert!(share(&content, &node("a", &[])).is_ok());
}

#[test]
fn only_news_about_one_of_its_nodes_makes_a_revision_of_a_pool() {
    let with = |b: &str| {
        let values = json!({"a": {"x": "1"}, "b": {"x": b}});
        content(json!({"net": {"nodeNames": ["a", "b"], "values": values}}))
    };
    let none = Content::default();

    assert_eq!(update(&none, &with("1"), &["c"]), "keep");
    assert_eq!(update(&none, &with("1"), &["a"]), "added NodeConfig net");
    assert_eq!(update(&with("1"), &with("2"), &["a"]), "keep");
    assert_eq!(update(&with("1"), &with("1"), &["a", "b"]), "keep");
    assert_eq!(
        update(&with("1"), &with("2"), &["a", "b"]),
        "edited NodeConfig net"
    );
    assert_eq!(update(&with("1"), &none, &[]), "keep");
    assert_eq!(update(&with("1"), &none, &["a"]), "remove");
}

#[test]
fn what_is_said_of_other_pools_nodes_is_left_out_and_a_config_for_nobody_is_refused() {
    let gather = |specs: Value| {
        let configs = content(specs).configs.into_iter();
        let configs =
            configs.map(|(name, spec)| Arc::new(Parsed::whole(NodeConfig::new(&name, spec))));

        update::gather(&Sources {
            configs: &Vec::from_iter(configs),
            secret_paths: &[],
            is_elsewhere: &|node| node == "b",
        })
    };

    let gathered = gather(json!({"net": templated(""), "theirs": {"nodeNames": ["b"]}})).unwrap();
    assert_eq!(Vec::from_iter(gathered.configs.keys()), ["net"]);
    assert_eq!(Vec::from_iter(gathered.configs["net"].values.keys()), ["a"]);

    let error = gather(json!({"nobody": {}})).err().unwrap();
    assert!(describe(&error).contains("NodeConfig nobody: it is for no node"));
}

#[test]
fn stored_content_opens_as_it_was() {
    let mut stored = content(json!({"net": templated("a")}));
    let entries = [("a".to_owned(), SecretEntry(vec![0, 255].into()))];
    stored.secrets.insert("keys".into(), entries.into());

    assert!(Content::unpack(&stored.pack().unwrap()).unwrap() == stored);
}

#[test]
fn a_misspelt_node_is_named() {
    let slips =
        |spec: Value| content(json!({"net": spec})).slips(|node| ["a", "b"].contains(&node));
    let values = json!({"a": {}, "b": {}});

    assert_eq!(slips(json!({"nodeSelector": {}, "values": values})), None);
    assert!(
        slips(json!({"nodeNames": ["a", "c"]}))
            .unwrap()
            .contains("net names c,")
    );
    assert!(
        slips(json!({"nodeNames": ["a"], "values": values}))
            .unwrap()
            .contains("net names b,")
    );
}
