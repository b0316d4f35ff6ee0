//! What the targets in `fuzz/` call. Each gives bytes to one of laminate's own parsers, which must not panic.

use std::collections::BTreeMap;
use std::io::Cursor;

use crate::config::source::Fetched;
use crate::config::{self, Input, data_url, documents, kernel_arguments, paths};
use crate::image::facts::Facts;
use crate::image::{layer, scan};

/// A file of MachineConfigs, all the way to a layer.
pub fn machine_configs(bytes: &[u8]) {
    let objects = documents::parse(bytes).unwrap_or_default();
    to_layer(
        &objects
            .into_iter()
            .filter_map(|object| documents::input(object, "file", "name").ok())
            .collect::<Vec<_>>(),
    );
}

pub fn data_url(text: &str) {
    if let Ok(bytes) = data_url::decode(&format!("data:{text}")) {
        assert_eq!(
            data_url::decode(&data_url::encode(&bytes)).ok(),
            Some(bytes)
        );
    }
}

/// The first line is the unit's name, and the rest its file.
pub fn unit_file(text: &str) {
    let (name, contents) = text.split_once('\n').unwrap_or_default();
    let units = serde_json::json!([{"name": name, "enabled": true, "contents": contents}]);
    let spec = serde_json::json!({"config": {"ignition": {"version": "3.4.0"}, "systemd": {"units": units}}});
    to_layer(&[Input {
        name: "name".to_owned(),
        origin: None,
        labels: BTreeMap::new(),
        spec,
        strays: Vec::new(),
    }]);
}

/// As a layer's tar, and as stored facts.
pub fn layer_facts(bytes: &[u8]) {
    let scanned = scan::layer(bytes, Cursor::new(Vec::new())).ok();
    for facts in [scanned, Some(bytes.to_vec().into())]
        .into_iter()
        .flatten()
        .filter_map(|stored| Facts::open(stored).ok())
    {
        facts.get("/etc/passwd");
        Facts::flatten(&[facts.clone(), facts]);
    }
}

/// The small parsers of text: kernel arguments, paths, image names, durations, logins and Dockerfiles.
pub fn words(text: &str) {
    let arguments = kernel_arguments::split(text);
    assert!(kernel_arguments::satisfied(
        &kernel_arguments::replace(&[], &[], &arguments),
        &[],
        &arguments
    ));
    if let Ok(path) = paths::clean(text) {
        assert!(
            !path.split('/').any(|name| name == "..")
                && paths::clean(&path).is_ok_and(|again| again == path)
        );
    }
    if let Ok(image) = text.parse::<crate::api::reference::ImageRef>() {
        assert_eq!(format!("{}@{}", image.repository(), image.digest()), text);
    }
    let _ = (
        text.parse::<crate::api::image_name::Name>(),
        text.parse::<crate::api::span::Span>(),
    );
    let _ = (
        crate::registry::credentials::Credentials::parse(text.as_bytes()),
        crate::registry::auth::Challenge::parse(text),
    );
    let _ = crate::plan::build::recipe::custom_dockerfile(text);
}

fn to_layer(inputs: &[Input]) {
    let rendering = config::check(inputs).and_then(|checked| checked.merge(&Fetched::new()));
    if let (Ok(rendering), Ok(base)) = (rendering, Facts::open(Facts::flatten(&[]))) {
        let _ = layer::make(
            layer::Reader::Node { built_on: None },
            &rendering.rendered,
            &base,
            &BTreeMap::new(),
        );
    }
}
