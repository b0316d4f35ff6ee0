//! Tests of rendering as a whole, and the helpers with which other modules' tests make configs.

mod butane;
mod includes;
mod limits;
mod merging;
mod messages;
mod reading;
mod spelling;

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::source::Fetched;
use super::{Input, Rendering, check, data_url};

/// Settings for a property test that tries the same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn input(name: &str, spec: Value) -> Input {
    Input {
        name: name.into(),
        spec,
        ..Input::default()
    }
}

/// A MachineConfig that holds only an Ignition config, of this version.
pub fn versioned(name: &str, version: &str, mut config: Value) -> Input {
    config["ignition"] = json!({"version": version});

    input(name, json!({"config": config}))
}

pub fn ignition(name: &str, config: Value) -> Input {
    versioned(name, "3.4.0", config)
}

pub fn files(name: &str, files: Value) -> Input {
    ignition(name, json!({"storage": {"files": files}}))
}

pub fn links(name: &str, links: Value) -> Input {
    ignition(name, json!({"storage": {"links": links}}))
}

/// Hard links at `/etc/link-0000` and so on.
pub fn hard_links(name: &str, target: &str, count: usize) -> Input {
    let link = |index| {
        let path = format!("/etc/link-{index:04}");
        json!({"path": path, "target": target, "hard": true})
    };

    links(name, (0..count).map(link).collect())
}

pub fn units(name: &str, units: Value) -> Input {
    ignition(name, json!({"systemd": {"units": units}}))
}

/// An item for [`files`].
pub fn file(path: &str, text: &str) -> Value {
    json!({"path": path, "contents": {"source": data_url::encode(text.as_bytes())}})
}

pub fn render(inputs: &[Input]) -> Result<Rendering> {
    check(inputs)?.merge(&Fetched::new())
}

/// The message with which these configs are refused.
fn refusal(inputs: &[Input]) -> String {
    let Err(error) = render(inputs) else {
        panic!("the configs were accepted");
    };

    format!("{error:#}")
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();

    encoder.finish().unwrap()
}

/// A file's `contents`, from bytes that are already compressed.
fn gzip_contents(compressed: &[u8]) -> Value {
    json!({"source": data_url::encode(compressed), "compression": "gzip"})
}
