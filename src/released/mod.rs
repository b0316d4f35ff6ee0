//! Names and hashes as the release at commit 041488a computed them.
//!
//! Clusters hold these values. If one of them moved, an upgrade by itself would make a revision,
//! start a build or stall a rollout. Never update a value here to make a test pass.

mod formats;

use serde_json::json;

use crate::api::build::tests::read;
use crate::api::build::{BuildConfig, Volume};
use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::reference::ImageRef;
use crate::config::Input;
use crate::config::rendered::Rendered;
use crate::config::secrets::{self, Patterns};
use crate::config::tests::{file, ignition, input, render};
use crate::image::archive::Blob;
use crate::image::manifest::Image;
use crate::image::tests::made;
use crate::plan::build::inputs::Inputs;
use crate::plan::build::recipe;

/// Something of each kind that a config can declare.
fn configs() -> Vec<Input> {
    let unit = "[Service]\nExecStart=/usr/local/bin/a\n[Install]\nWantedBy=multi-user.target\n";
    let config = json!({
        "storage": {
            "files": [
                file("/etc/chrony.conf", "server a\n"),
                file("/etc/yum.repos.d/a.repo", "[a]\n"),
                file("/usr/local/bin/a", "#!/bin/sh\n"),
                file("/usr/share/a", "a"),
            ],
            "directories": [{"path": "/var/lib/a", "mode": 0o700, "user": {"name": "core"}}],
            "links": [{"path": "/etc/localtime", "target": "../usr/share/zoneinfo/UTC"}],
        },
        "systemd": {"units": [
            {"name": "a.service", "contents": unit, "enabled": true},
            {
                "name": "old.service",
                "enabled": false,
                "dropins": [{"name": "a.conf", "contents": "#"}],
            },
            {"name": "masked.service", "mask": true},
        ]},
        "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAA"]}]},
    });

    vec![
        ignition("50-a", config),
        input("60-b", json!({"kernelArguments": ["a=1", "b"]})),
    ]
}

#[test]
fn rendered_names_are_as_released() {
    let plain = render(&configs()).unwrap().rendered;
    let mut with_secret = plain.clone();
    let secret_paths = Patterns::new(&["/etc/chrony.conf"]).unwrap();
    secrets::take(&mut with_secret, &secret_paths, &[7; 32]).unwrap();

    assert_eq!(
        [plain.name("worker"), with_secret.name("worker")],
        [
            "rendered-worker-d9b39317773d33d47f9e81a40f14080a",
            "rendered-worker-aff798c75bb334807349563018cc69c2"
        ]
    );
}

/// A release may correct what a layer holds, since recorded images are reused. It must then raise
/// `layer::VERSION`, and should leave alone the configs that it has no correction for.
#[test]
fn an_image_that_needs_no_correction_has_its_released_digest() {
    let lower = Image::of_parts(
        Blob::new(json!({"rootfs": {"diff_ids": []}}).to_string()),
        &[],
    );
    let layer = made(&configs()).unwrap();

    let image = lower
        .append(&layer.packed, "worker", "rendered-worker-1")
        .unwrap();

    assert_eq!(
        [layer.layer.record.lower, image.manifest.blob.digest.clone()],
        [
            "00013a9bcaa48bce0b1fcee9093ec553235ca8a4e8183093642bba4b4f36545d",
            "sha256:0a773266377bf5d7ef9f7b503a9e3d2d69e833814612102ea03741ef5ccfa8c4"
        ]
    );
}

#[test]
fn build_inputs_hash_as_released() {
    let rendered = render(&configs()).unwrap().rendered;
    let visible = recipe::visible(&LayeredPoolSpec::default(), &rendered).unwrap();
    let packages =
        recipe::packages_dockerfile(&["tcpdump".into()], Some("registry.example/ext:1")).unwrap();
    let packages = Inputs {
        context: None,
        below: &ImageRef::numbered(1),
        dockerfile: packages.as_deref(),
        visible: &visible,
        config: None,
        volumes: &[Volume {
            is_secret: false,
            source: "repos".into(),
            path: "/etc/yum.repos.d".into(),
        }],
    };

    let strategy = json!({
        "dockerStrategy": {"buildArgs": [{"name": "A", "value": "1"}], "volumes": [{"name": "v"}]},
    });
    let config: BuildConfig = read(json!({"metadata": {}, "spec": {"strategy": strategy}}));
    let custom = recipe::custom_dockerfile("RUN echo a >/usr/share/a").unwrap();
    let custom = Inputs {
        context: None,
        below: &ImageRef::numbered(2),
        dockerfile: custom.as_deref(),
        visible: &Rendered::default(),
        config: Some(&config),
        volumes: &[],
    };

    assert_eq!(
        [packages.hash(), custom.hash()],
        [
            "b5da5a333c74e513c2e1ae5c33721919",
            "dc5b18143c974c99c03ded60c8306a2d"
        ]
    );
}

#[test]
fn node_settings_have_their_released_fingerprints() {
    let restart = json!([{"type": "Restart", "restart": {"serviceName": "chronyd.service"}}]);
    let spec = json!({
        "disruption": {
            "files": [{"path": "/etc/chrony.conf", "actions": restart}],
            "units": [{"name": "a.timer", "actions": [{"type": "None"}]}],
            "sshkey": {"actions": [{"type": "Drain"}]},
        },
        "rollout": {"healthyUnits": ["kubelet.service", "crio.service"], "nodeTimeout": "90s"},
        "drift": "Repair",
    });
    let specs = [
        LayeredPoolSpec::default(),
        serde_json::from_value(spec).unwrap(),
    ];

    assert_eq!(
        specs.map(|spec| spec.node_settings().fingerprint()),
        ["0cccd7756c7b", "2567b78dd77d"]
    );
}
