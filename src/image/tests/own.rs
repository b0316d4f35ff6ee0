//! A node's own layer, on top of its pool's.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::{base_with, made, scanned};
use crate::api::describe;
use crate::config::own::{self, Merged, OwnConfig, OwnFile};
use crate::config::tests::{file, ignition, render};
use crate::config::{Input, secrets};
use crate::image::facts::Facts;
use crate::image::layer::own::{self as own_layer, OwnLayer};
use crate::image::record::Kind;

const KEY: &[u8] = b"key";
const UNIT: &str = "[Install]\nWantedBy=multi-user.target\n";

fn pool(motd: &str) -> Input {
    let mut private = file("/etc/site/private", "pool");
    private["mode"] = json!(0o640);

    let mut config = ignition(
        "pool",
        json!({
            "storage": {
                "files": [file("/etc/motd", motd), private, file("/usr/local/bin/a", "pool")],
                "directories": [{"path": "/etc/site", "mode": 0o710}],
            },
            "systemd": {"units": [
                {"name": "web.service", "contents": UNIT, "enabled": true},
                {"name": "old.service", "enabled": false},
            ]},
            "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 POOL"]}]},
        }),
    );
    config.spec["kernelArguments"] = json!(["quiet"]);
    config
}

fn own_config<'a>(config: &'a Value, files: Vec<OwnFile<'a>>) -> OwnConfig<'a> {
    OwnConfig {
        name: "own",
        is_by_name: true,
        config,
        kernel_arguments: &[],
        files,
    }
}

fn own_file(path: &str, text: &'static str, is_from_secret: bool) -> OwnFile<'static> {
    OwnFile {
        field: "spec.templates[0]".to_owned(),
        path: path.to_owned().leak(),
        mode: None,
        bytes: text.into(),
        is_from_secret,
    }
}

fn layer_over(pool: &Input, config: OwnConfig<'_>) -> Result<(OwnLayer, Merged)> {
    let mut rendered = render(std::slice::from_ref(pool))?.rendered;
    secrets::take(&mut rendered, &secrets::Patterns::new(&[""; 0])?, KEY)?;
    let merged = own::merge_over(&rendered, &[config], &[], KEY)?;

    let base = base_with(&[]);
    let place = |rendered| own_layer::place(rendered, &base, &BTreeMap::new());
    let layer = place(&merged.rendered)
        .and_then(|node| own_layer::between(&place(&rendered)?, node, &base));

    Ok((layer.map_err(|error| merged.blame(error))?, merged))
}

/// Every path of the image outside laminate's own records, with its shape, mode, owner and bytes.
fn tree_of(layers: &[&[u8]]) -> Vec<String> {
    let mut all = vec![base_with(&[])];
    all.extend(layers.iter().map(|layer| scanned(layer)));
    let facts = Facts::open(Facts::flatten(&all)).unwrap();

    let paths = ["/etc", "/usr/lib/laminate/var"].map(|directory| facts.beneath(directory));
    let described = paths.into_iter().flatten().map(|(path, _)| {
        let fact = facts.get(path).unwrap();
        format!(
            "{path} {:?} {:o} {:?} {}",
            fact.shape, fact.mode, fact.owner, fact.detail
        )
    });
    described.collect()
}

#[test]
fn a_variant_is_what_the_same_config_would_make_as_a_later_machine_config() {
    let append = json!({"path": "/etc/motd", "append": [{"source": "data:,more"}]});
    let cases = [
        json!({"storage": {"files": [file("/etc/site/new", "a"), file("/usr/local/bin/a", "b")]}}),
        json!({"storage": {"files": [file("/etc/site/private", "own"), append]}}),
        json!({"storage": {"files": [{"path": "/etc/motd", "mode": 0o600}]}}),
        json!({"storage": {"directories": [{"path": "/etc/site", "mode": 0o700}]}}),
        json!({"storage": {"links": [{"path": "/etc/motd", "target": "/run/motd"}]}}),
        json!({"systemd": {"units": [{"name": "web.service", "enabled": false}]}}),
        json!({"systemd": {"units": [{"name": "web.service", "mask": true}]}}),
        json!({"systemd": {"units": [{"name": "web.service", "mask": false}]}}),
        json!({"systemd": {"units": [{"name": "old.service", "enabled": true}]}}),
        json!({"systemd": {"units": [{"name": "web.service", "dropins": [
            {"name": "a.conf", "contents": "[Service]\n"},
        ]}]}}),
        json!({"passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 OWN"]}]}}),
    ];
    let of_pool = made(&[pool("hello")]).unwrap();

    for case in cases {
        let mut later = ignition("zz", case.clone());
        later.spec["kernelArguments"] = json!(["isolcpus=2"]);
        let whole = made(&[pool("hello"), later.clone()]).unwrap();

        let config = OwnConfig {
            kernel_arguments: &["isolcpus=2".to_owned()],
            ..own_config(&later.spec["config"], Vec::new())
        };
        let (own, _) = layer_over(&pool("hello"), config).unwrap();

        assert_eq!(
            tree_of(&[&of_pool.packed.gzip.bytes, &own.packed.gzip.bytes]),
            tree_of(&[&whole.packed.gzip.bytes]),
            "{case}"
        );
        assert_eq!(
            own.record.over(of_pool.layer.record.clone()),
            whole.layer.record,
            "{case}"
        );
    }
}

#[test]
fn an_edit_of_the_pool_leaves_the_nodes_layer_as_it_was() {
    let digest = |motd: &str| {
        let files = vec![own_file("/etc/site/address", "10.0.0.1", false)];
        let (layer, _) = layer_over(&pool(motd), own_config(&Value::Null, files)).unwrap();

        layer.packed.gzip.digest
    };

    assert_eq!(digest("one"), digest("two"));
}

#[test]
fn a_file_from_a_secret_is_in_no_layer_and_takes_its_owner_from_the_config() {
    let owner = json!({"path": "/etc/vpn/[key]", "user": {"name": "core"}});
    let config = ignition("", json!({"storage": {"files": [owner]}}));
    let config = OwnConfig {
        is_by_name: false,
        ..own_config(
            &config.spec["config"],
            vec![own_file("/etc/vpn/[key]", "hunter2", true)],
        )
    };

    let (layer, merged) = layer_over(&pool(""), config).unwrap();

    let entry = &layer.record.entries["/etc/vpn/[key]"];
    assert!(matches!(entry.kind, Kind::Secret { .. }) && entry.uid == 1000);
    assert_eq!(Vec::from_iter(merged.secrets.values()), ["hunter2"]);
    assert!(layer.contents.values().all(|bytes| bytes != "hunter2"));
}

#[test]
fn what_cannot_be_done_names_the_node_config_and_the_field() {
    let key = "-----BEGIN EC PRIVATE KEY-----\nhunter2\n";
    let remote = json!({"path": "/etc/a", "contents": {"source": "https://example.com/a"}});
    let remote = ignition("", json!({"storage": {"files": [remote]}}));
    let password = json!({"passwd": {"users": [{"name": "core", "passwordHash": "hunter2"}]}});
    let password = ignition("", password);

    let file =
        |path, text, is_secret| own_config(&Value::Null, vec![own_file(path, text, is_secret)]);
    let by_label = |config| OwnConfig {
        is_by_name: false,
        ..config
    };
    let cases = [
        (file("etc/a", "", false), "spec.templates[0]: path"),
        (
            file("/usr/bin/tool/a", "", false),
            "spec.templates[0]: /usr/bin/tool/a: ",
        ),
        (
            file("/etc/motd/a", "", false),
            "spec.templates[0]: /etc/motd/a: ",
        ),
        (file("/etc/site", "", false), "spec.templates[0]: "),
        (
            file("/usr/share/key", "hunter2", true),
            "only /etc and /var",
        ),
        (
            own_config(&remote.spec["config"], Vec::new()),
            "takes no remote source",
        ),
        (
            by_label(file("/etc/a", key, false)),
            "/etc/a is secret, and a kubelet",
        ),
        (
            by_label(own_config(&password.spec["config"], Vec::new())),
            "add spec.nodeNames",
        ),
    ];

    for (config, expected) in cases {
        let error = describe(&layer_over(&pool(""), config).err().expect(expected));

        assert!(error.starts_with("NodeConfig own: "), "{error}");
        assert!(
            error.contains(expected) && !error.contains("hunter2"),
            "{expected}: {error}"
        );
    }
}
