//! What `images` and `nodes` measure on: a lab with two bases, one a tenth of the other's size
//! and both with an RPM database, and 50 configs from the corpus.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::packages::{Rpm, RpmDatabase};
use crate::{Lab, Options, Random, Run, machine_config, tools};

const LAYERS: usize = 8;
const LARGE_BASE_BYTES: usize = 1_400_000_000;
const CONFIGS: usize = 50;
pub const PACKAGES: usize = 600;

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
        let lower = push_database(&lab)?;
        let large = push_base(&lab, &lower, "large", LARGE_BASE_BYTES, &material)?;
        let small = push_base(&lab, &lower, "small", LARGE_BASE_BYTES / 10, &material)?;
        let configs = create_configs(&lab)?;

        Ok(Self {
            lab,
            large,
            small,
            configs,
        })
    }
}

/// Pushes the lab's base with an RPM database on top, and returns it by digest.
fn push_database(lab: &Lab) -> Result<String> {
    let mut random = Random(PACKAGES as u64);
    let packages: Vec<Rpm> = (0..PACKAGES).map(|it| package(it, &mut random)).collect();
    let database = RpmDatabase::of(&lab.sandbox, &packages)?;

    let tag = lab.registry.reference("os/packages:1");
    lab.registry
        .push_layer(&lab.base.pinned, &database.layer()?, &tag)
}

/// Most are small, and one in a hundred is like a kernel's modules. Together they own some 40,000
/// paths. Their descriptions stand for the changelogs and signatures of real ones.
fn package(number: usize, random: &mut Random) -> Rpm {
    let is_large = number.is_multiple_of(100);
    let (files, lines) = if is_large {
        (3_000, 25_000)
    } else {
        (random.below(80), random.below(2_000))
    };

    let line = |_| {
        let [change, sum] = [(); 2].map(|()| random.below(1 << 30));
        format!("- Take change {change} from upstream, with the sum {sum:x}\n")
    };
    Rpm {
        files,
        description: (0..=lines).map(line).collect(),
        ..Rpm::new(&format!("package-{number}"), "1.2.3-4")
    }
}

/// Pushes `lower` with `bytes` of filler on top, and returns it by digest.
fn push_base(lab: &Lab, lower: &str, name: &str, bytes: usize, material: &[u8]) -> Result<String> {
    let registry = &lab.registry;
    let tag = registry.reference(&format!("os/{name}:1"));
    let mut random = Random(bytes as u64);
    let scratch = tempfile::tempdir_in(lab.sandbox.dir())?;

    let mut append = registry.crane(&["append", "--base", lower, "--new_tag", &tag]);
    for layer in 0..LAYERS {
        let path = scratch.path().join(format!("{layer}.tar.gz"));
        write_layer(&path, layer, bytes / LAYERS, material, &mut random)?;
        append.arg("--new_layer").arg(path);
    }
    append.run()
}

/// Writes a gzipped tar of at least `bytes` of files, each a random piece of `material`.
fn write_layer(
    path: &Path,
    layer: usize,
    bytes: usize,
    material: &[u8],
    random: &mut Random,
) -> Result<()> {
    let mut gzip = tools::command("gzip")
        .arg("-1")
        .stdin(Stdio::piped())
        .stdout(fs::File::create(path)?)
        .spawn()?;
    let input = gzip.stdin.take().context("gzip has no input")?;
    let mut tar = tar::Builder::new(BufWriter::new(input));

    let mut written = 0;
    let mut number = 0;
    while written < bytes {
        let contents = random_piece(material, random);
        let name = format!("usr/lib/filler/{layer}/{}/file-{number}", number / 50);
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, name, contents)?;

        written += contents.len();
        number += 1;
    }

    tar.into_inner()?.flush()?;
    gzip.wait()?;
    Ok(())
}

/// Most are small and a few large, which gives the large base some 40,000 files.
fn random_piece<'a>(material: &'a [u8], random: &mut Random) -> &'a [u8] {
    let is_large = random.below(100) == 0;
    let size_limit = if is_large { 5_000_000 } else { 20_000 };
    let size = random.below(size_limit);
    let start = random.below(material.len() - size);
    &material[start..start + size]
}

/// Puts the corpus's first plain configs, by name, in the cluster and in the returned directory.
fn create_configs(lab: &Lab) -> Result<PathBuf> {
    let files = corpus_files()?;
    let objects = files
        .iter()
        .filter(|file| is_plain(lab, file))
        .filter_map(|file| read_as_json(lab, file).ok());

    for (number, mut object) in objects.take(CONFIGS).enumerate() {
        let name = format!("{number:02}-corpus");
        let config = machine_config(&name, "worker", object["spec"].take());

        let path = format!("configs/{number:02}.json");
        lab.sandbox.write(&path, config.to_string())?;
        lab.api.create("machineconfigs", &config)?;
    }
    lab.sandbox.subdir("configs")
}

fn corpus_files() -> Result<Vec<PathBuf>> {
    let corpus =
        tools::shared("corpus/machineconfigs").context("the benchmark needs the corpus")?;

    let mut files = Vec::new();
    for entry in fs::read_dir(corpus)? {
        files.push(entry?.path());
    }
    files.sort();
    Ok(files)
}

/// The config is valid, writes files, and needs no package, kernel or base of its own.
fn is_plain(lab: &Lab, file: &Path) -> bool {
    let Ok(rendered) = lab.laminate(&["render", "-o", "json"]).arg(file).json() else {
        return false;
    };

    rendered["files"] != json!({})
        && rendered["extensions"] == json!([])
        && rendered["kernelType"].is_null()
        && rendered["osImageURL"].is_null()
}

/// kubectl serves only to turn YAML into JSON.
fn read_as_json(lab: &Lab, file: &Path) -> Result<Value> {
    lab.plane
        .kubectl(&["label", "--local", "a=b", "-o", "json", "-f"])
        .arg(file)
        .json()
}
