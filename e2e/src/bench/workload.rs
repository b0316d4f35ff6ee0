//! Two bases, one a tenth of the other's size, and 50 configs from the corpus.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Lab, Options, Random, Run, tools};

const LAYERS: usize = 8;
const BYTES: usize = 1_400_000_000;
const CONFIGS: usize = 50;

pub struct Workload {
    pub lab: Lab,
    pub large: String,
    pub small: String,
    /// A directory of the configs, which the lab's pool selects too.
    pub configs: PathBuf,
}

impl Workload {
    pub fn new() -> Result<Self> {
        let lab = Lab::start(Options {
            nodes: 0,
            ..Options::default()
        })?;
        // Pieces of a real program compress as an operating system's files do.
        let material = fs::read(tools::find("kube-apiserver")?)?;
        let (large, small) = (
            base(&lab, "large", BYTES, &material)?,
            base(&lab, "small", BYTES / 10, &material)?,
        );
        Ok(Self {
            configs: configs(&lab)?,
            lab,
            large,
            small,
        })
    }
}

fn base(lab: &Lab, name: &str, bytes: usize, material: &[u8]) -> Result<String> {
    let (reference, mut random) = (
        lab.registry.reference(&format!("os/{name}:1")),
        Random(bytes as u64),
    );
    let (scratch, mut append) = (
        tempfile::tempdir_in(lab.sandbox.dir())?,
        lab.registry.crane(&[
            "append",
            "--base",
            &lab.base.reference,
            "--new_tag",
            &reference,
        ]),
    );
    for layer in 0..LAYERS {
        let path = scratch.path().join(format!("{layer}.tar.gz"));
        let mut gzip = tools::command("gzip")
            .arg("-1")
            .stdin(std::process::Stdio::piped())
            .stdout(fs::File::create(&path)?)
            .spawn()?;
        let (mut tar, mut written, mut number) = (
            tar::Builder::new(BufWriter::new(
                gzip.stdin.take().context("gzip has no input")?,
            )),
            0,
            0,
        );
        while written < bytes / LAYERS {
            // Mostly small files and a few large ones: some 40,000 in all.
            let largest = if random.below(100) == 0 {
                5_000_000
            } else {
                20_000
            };
            let size = random.below(largest);
            let (start, mut header) = (random.below(material.len() - size), tar::Header::new_gnu());
            header.set_size(size as u64);
            header.set_mode(0o644);
            tar.append_data(
                &mut header,
                format!("usr/lib/filler/{layer}/{}/file-{number}", number / 50),
                &material[start..start + size],
            )?;
            (written, number) = (written + size, number + 1);
        }
        tar.into_inner()?.flush()?;
        gzip.wait()?;
        append.arg("--new_layer").arg(path);
    }
    append.run()
}

/// The first, by name, that write files and need no package.
fn configs(lab: &Lab) -> Result<PathBuf> {
    let corpus =
        tools::shared("corpus/machineconfigs").context("the benchmark needs the corpus")?;
    let mut files: Vec<PathBuf> = fs::read_dir(corpus)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<_>>()?;
    files.sort();
    let is_plain = |rendered: Value| {
        rendered["files"] != serde_json::json!({})
            && rendered["extensions"] == serde_json::json!([])
            && rendered["kernelType"].is_null()
            && rendered["osImageURL"].is_null()
    };
    let plain = files.iter().filter(|file| {
        lab.laminate(&["render", "-o", "json"])
            .arg(file)
            .json()
            .is_ok_and(is_plain)
    });
    let objects = plain.filter_map(|file| {
        lab.plane
            .kubectl(&["label", "--local", "a=b", "-o", "json", "-f"])
            .arg(file)
            .json()
            .ok()
    });
    for (number, mut object) in objects.take(CONFIGS).enumerate() {
        let config = crate::machine_config(
            &format!("{number:02}-corpus"),
            "worker",
            object["spec"].take(),
        );
        lab.sandbox
            .write(&format!("configs/{number:02}.json"), config.to_string())?;
        lab.api.create("machineconfigs", &config)?;
    }
    lab.sandbox.subdir("configs")
}
