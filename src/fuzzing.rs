//! What the targets in `fuzz/` call. They live here because the parsers are private to the crate.
//!
//! Each gives bytes to one of laminate's own parsers, which may refuse them but must not panic.

use std::collections::BTreeMap;
use std::io::Cursor;

use anyhow::Result;
use bytes::Bytes;
use serde_json::json;

use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::span::Span;
use crate::config::files::{Objects, Reader};
use crate::config::source::Fetched;
use crate::config::{self, Input, data_url, kernel_arguments, paths};
use crate::image::facts::Facts;
use crate::image::manifest::{Image, canonical};
use crate::image::packages::{self, Installed, Package, dpkg, header, spdx};
use crate::image::{layer, scan};
use crate::plan::build::recipe;
use crate::plan::packages::Update;
use crate::registry::auth::Challenge;
use crate::registry::credentials::Credentials;

/// A file of MachineConfigs, all the way to a layer.
pub fn machine_configs(bytes: &[u8]) {
    if let Ok(configs) = read_configs(bytes) {
        let _ = make_layer(&configs);
    }
}

/// A Butane or Ignition file, which means the same once `convert` has printed it.
pub fn butane(bytes: &[u8]) {
    let meaning = |configs: &[Input]| {
        let rendering = config::check(configs).ok()?.merge(&Fetched::new()).ok()?;
        Some(rendering.rendered.to_bytes())
    };

    for config in read_configs(bytes).unwrap_or_default() {
        let object = json!({"kind": "MachineConfig", "spec": config.spec});
        let Some(expected) = meaning(&[config]) else {
            continue;
        };

        let printed = serde_saphyr::to_string(&object).expect("a config can be printed");
        let again = read_configs(printed.as_bytes()).expect("a printed config can be read");
        assert_eq!(meaning(&again), Some(expected));
    }
}

pub fn data_url(text: &str) {
    let Ok(bytes) = data_url::decode(&format!("data:{text}")) else {
        return;
    };

    let encoded = data_url::encode(&bytes);
    assert_eq!(data_url::decode(&encoded).ok(), Some(bytes));
}

/// The first line is the unit's name, and the rest its file.
pub fn unit_file(text: &str) {
    let (name, contents) = text.split_once('\n').unwrap_or_default();
    let spec = json!({
        "config": {
            "ignition": {"version": "3.4.0"},
            "systemd": {"units": [{"name": name, "enabled": true, "contents": contents}]},
        },
    });
    let input = Input {
        name: "name".to_owned(),
        spec,
        ..Input::default()
    };

    let _ = make_layer(&[input]);
}

/// As a layer's tar, and as stored facts.
pub fn layer_facts(bytes: &[u8]) {
    if let Ok(scanned) = scan::layer(bytes, Cursor::new(Vec::new()), &std::env::temp_dir()) {
        use_facts(scanned);
    }

    use_facts(Bytes::copy_from_slice(bytes));
}

/// Two rows of RPM's database, one from each half.
pub fn rpm_header(bytes: &[u8]) {
    let (first, second) = bytes.split_at(bytes.len() / 2);
    let found = [first, second].map(header::package);

    use_packages(found.into_iter().flatten().collect());
}

pub fn dpkg_status(bytes: &[u8]) {
    use_packages(dpkg::read(bytes).unwrap_or_default());
}

/// The small parsers of text: kernel arguments, paths, image names, durations, logins and
/// Dockerfiles.
pub fn words(text: &str) {
    let arguments = kernel_arguments::split(text);
    let line = kernel_arguments::replace(&[], &[], &arguments);
    assert!(kernel_arguments::satisfied(&line, &[], &arguments));

    if let Ok(path) = paths::clean(text) {
        assert!(path.split('/').all(|name| name != ".."));
        assert!(paths::clean(&path).is_ok_and(|again| again == path));
    }

    if let Ok(image) = text.parse::<ImageRef>() {
        assert_eq!(format!("{}@{}", image.repository(), image.digest()), text);
    }

    let _ = text.parse::<Name>();
    let _ = text.parse::<Span>();
    let _ = Credentials::parse(text.as_bytes());
    let _ = Challenge::parse(text);
    let _ = recipe::custom_dockerfile(text);
}

fn read_configs(bytes: &[u8]) -> Result<Vec<Input>> {
    let child = br#"{"ignition": {"version": "3.4.0"}, "storage": {"files": [{"path": "/a"}]}}"#;
    let mut local: BTreeMap<&str, &[u8]> = BTreeMap::from([
        ("a", &b"text\n"[..]),
        ("child", child),
        ("tree/b", b"#!/bin/sh\n"),
        ("tree/c/d", b"\xff"),
    ]);

    let found = Reader::new(&mut local, "worker").read("file", "name", bytes);
    Ok(Objects::gather([found])?.configs)
}

/// Orders their versions, compares each with the next, and makes their SBOM.
fn use_packages(packages: Vec<Package>) {
    let installed = |packages: &[Package]| Installed {
        packages: packages.to_vec(),
        distribution: None,
        release: None,
    };

    for pair in packages.windows(2) {
        let order = pair[0].compare_version(&pair[1]);
        assert_eq!(order, pair[1].compare_version(&pair[0]).reverse());

        Update::between(&Ok(installed(&pair[..1])), &Ok(installed(&pair[1..])));
    }

    let image = Image::of_parts(canonical(json!({})), &[]);
    let _ = spdx::document("example.com/os", &image, &installed(&packages));
}

fn use_facts(stored: Bytes) {
    let Ok(facts) = Facts::open(stored) else {
        return;
    };

    facts.get("/etc/passwd");
    let _ = packages::installed(&facts);
    Facts::flatten(&[facts.clone(), facts]);
}

fn make_layer(inputs: &[Input]) -> Result<layer::Made> {
    let rendering = config::check(inputs)?.merge(&Fetched::new())?;
    let empty_base = Facts::open(Facts::flatten(&[]))?;
    let reader = layer::Reader::Node { built_on: None };

    layer::make(reader, &rendering.rendered, &empty_base, &BTreeMap::new())
}
