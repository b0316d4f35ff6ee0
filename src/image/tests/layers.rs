//! How files, directories and links are fitted to a base, and what the layer then holds.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::json;

use super::{base_with, flattened, made, made_on};
use crate::api::sha256_hex;
use crate::config::Input;
use crate::config::tests::{file, files, ignition, links, seeded};
use crate::image::Unfit;
use crate::image::archive::Blob;
use crate::image::facts::Shape;
use crate::image::layer::{ConfigLayer, Needs};
use crate::image::manifest::{Image, Manifest};
use crate::image::record::{self, Kind};

#[test]
fn appending_gives_the_bases_bytes_and_one_copy() {
    let append_to = |path| {
        let file = json!({"path": path, "append": [{"source": "data:,more"}]});
        made(&[files("a", json!([file]))])
    };

    let layer = append_to("/etc/chrony.conf").unwrap().layer;
    assert_eq!(layer.content("/etc/chrony.conf").unwrap(), "pool a\nmore");

    let not_among_facts = append_to("/usr/bin/tool").err().unwrap();
    assert!(not_among_facts.is::<Needs>());
}

#[test]
fn paths_follow_the_bases_links_and_keep_its_directories() {
    let base = base_with(&[]);
    let mut script = file("/usr/local/bin/x", "v1");
    script["user"] = json!({"name": "core"});
    let config = files("a", json!([script, file("/etc/private/a", "")]));

    let made = made_on(&base, &[config]).unwrap();

    let image = flattened(&base, &made);
    assert_eq!(image.get("/usr/local").unwrap().shape, Shape::Link);

    let carried = image.get("/usr/lib/laminate/var/usrlocal/bin/x").unwrap();
    assert_eq!(carried.owner, (1000, 0));

    let directory = image.get("/etc/private").unwrap();
    assert_eq!(directory.mode, 0o750);
    assert_eq!(directory.owner, (0, 7));

    let recorded = &made.layer.record.entries["/var/usrlocal/bin/x"];
    assert_eq!(recorded.declared.as_deref(), Some("/usr/local/bin/x"));
}

#[test]
fn what_does_not_fit_the_base_is_refused() {
    let files_at = |paths: &[&str]| files("a", paths.iter().map(|path| file(path, "")).collect());
    let unknown_owner = json!([{"path": "/etc/a", "user": {"name": "nobody"}}]);
    let link_back = json!([{"path": "/var/usrlocal", "target": "/usr/local"}]);

    for (config, expected) in [
        (
            files_at(&["/etc/chrony.conf/b"]),
            "/etc/chrony.conf is a file",
        ),
        (files_at(&["/etc/private"]), "is a directory in the base"),
        (files_at(&["/usr/local"]), "would break the host"),
        (
            files_at(&["/usr/local/a", "/var/usrlocal/a"]),
            "same path on the host",
        ),
        (files("a", unknown_owner), "no user \"nobody\""),
        (links("a", link_back), "form a loop"),
    ] {
        let error = made(&[config]).err().unwrap();

        assert!(error.is::<Unfit>(), "{error}");
        assert!(error.to_string().contains(expected), "{expected}: {error}");
    }
}

#[test]
fn an_anchor_that_the_base_cannot_compile_is_named() {
    let anchor = file("/etc/pki/ca-trust/source/anchors/a.crt", "");
    let configs = [files("a", json!([anchor]))];

    let warnings = made(&configs).unwrap().warnings;
    assert!(warnings[0].contains("no update-ca-trust"));

    let with_program = base_with(&[("/usr/bin/update-ca-trust", "")]);
    let warnings = made_on(&with_program, &configs).unwrap().warnings;
    assert!(warnings.is_empty());
}

#[test]
fn the_digest_of_a_known_image_never_changes_and_unknown_fields_survive() {
    let lower_config = json!({
        "rootfs": {"diff_ids": []},
        "config": {"Labels": {"a": "b"}, "Healthcheck": {}},
        "odd": 1,
    });
    let lower = Image::of_parts(Blob::new(lower_config.to_string()), &[]);
    let large = file("/etc/a", &"text ".repeat(50_000));
    let layer = made(&[files("a", json!([large]))]).unwrap().packed;

    let image = lower.append(&layer, "worker", "rendered-worker-1").unwrap();

    let config = image.config_json().unwrap();
    assert_eq!(config["odd"], 1);
    assert_eq!(config["config"]["Labels"]["a"], "b");

    let top = image.config_layer().unwrap().unwrap();
    assert_eq!(top.digest, layer.gzip.digest);

    let manifest = Manifest::parse(image.manifest.blob).unwrap();
    assert_eq!(
        manifest.blob.digest,
        "sha256:2514e350137435c2c5ddadfa5096268b6d38781d443acec9080aeb4cfb8d2722"
    );
}

/// A file or a link.
#[derive(Debug)]
struct Sample {
    text: String,
    mode: u32,
    uid: u32,
    is_link: bool,
}

impl Sample {
    /// Untidy, and often too long for a tar header.
    fn target(&self) -> String {
        format!("/x//{}", self.text.repeat(5))
    }
}

/// By path.
fn samples() -> impl Strategy<Value = BTreeMap<String, Sample>> {
    let path = "/(etc|etc/private|usr/local|usr/share)/[a-b ]{1,120}/[a-z%\"]\\.x";
    let fields = ("[ -~]{0,30}", 0u32..256, 0u32..3_000_000, any::<bool>());
    let sample = fields.prop_map(|(text, mode, uid, is_link)| Sample {
        text,
        mode,
        uid,
        is_link,
    });

    prop::collection::btree_map(path, sample, 0..8)
}

fn config_of(samples: &BTreeMap<String, Sample>) -> Input {
    let mut files = Vec::new();
    let mut links = Vec::new();

    for (path, sample) in samples {
        let mut node = if sample.is_link {
            json!({"path": path, "target": sample.target()})
        } else {
            file(path, &sample.text)
        };
        node["mode"] = json!(sample.mode);
        node["user"] = json!({"id": sample.uid});

        if sample.is_link {
            links.push(node);
        } else {
            files.push(node);
        }
    }

    ignition("a", json!({"storage": {"files": files, "links": links}}))
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_flattened_layer_has_what_was_declared(samples in samples()) {
        let base = base_with(&[]);

        let made = made_on(&base, &[config_of(&samples)]).unwrap();

        let reopened = ConfigLayer::open(&made.packed.gzip.bytes).unwrap();
        prop_assert_eq!(&reopened.record, &made.layer.record);

        let image = flattened(&base, &made);
        for (path, sample) in &samples {
            let on_host = path.replace("/usr/local", "/var/usrlocal");
            let fact = image.get(&record::carried_at(&on_host)).unwrap();
            let recorded = made.layer.record.entries[&on_host].kind.clone();

            prop_assert_eq!(fact.owner, (sample.uid, 0));
            if sample.is_link {
                prop_assert_eq!(&fact.detail, &sample.target());
                prop_assert_eq!(recorded, Kind::Link { target: fact.detail });
            } else {
                prop_assert_eq!(fact.mode, sample.mode);
                prop_assert_eq!(&fact.detail, &sha256_hex(sample.text.as_bytes()));
                prop_assert_eq!(recorded, Kind::File { sha256: fact.detail });
            }
        }
    }
}
