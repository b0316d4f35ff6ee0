//! The benchmarks from a config to a published image: `laminate build` alone, and then the
//! controller, each beside crane or buildah. `nodes` goes on with the pool that this leaves.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::workload::{PACKAGES, Workload};
use super::{Samples, megabytes, row, time};
use crate::{
    Lab, Run, annotation, api, condition, files_config, kubelet, require, tools, wait_until,
};

const RUNS: usize = 15;
const TURNS: usize = 7;
const EDITS_PER_TURN: usize = 7;

/// A Node with no daemon, which shows when the controller tells a node of an image.
const LISTENER: &str = "listener";
const STAGE_IMAGE: &str = "laminate.dev/stageImage";

/// Returns the times from an edit to the first node being told.
pub fn measure(workload: &Workload) -> Result<Samples> {
    measure_first_sight(workload)?;
    let crane_append = measure_cached_builds(workload)?;

    enable_pool(workload)?;
    let told = measure_edits(workload, &crane_append)?;
    measure_undoing(workload)?;

    workload.lab.api.delete("nodes", LISTENER)?;
    Ok(told)
}

/// Edits one file of the configs, and returns the `laminate build` of them on the large base.
fn prepare_build(workload: &Workload, run: usize, cache: &str) -> Result<Command> {
    let lab = &workload.lab;
    let text = format!("{cache} {run}");
    let edit = files_config("99-edit", "worker", &[("/etc/edit", &text)]);
    fs::write(workload.configs.join("edit.json"), edit.to_string())?;

    let tag = lab.registry.reference("ours:1");
    let mut command = lab.laminate(&["build", "--base", &workload.large, "--tag", &tag]);
    command.arg(&workload.configs);
    command
        .arg("--cache-dir")
        .arg(lab.sandbox.dir().join(cache));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    Ok(command)
}

/// Builds with an empty cache, which must read the whole base.
fn measure_first_sight(workload: &Workload) -> Result<()> {
    let lab = &workload.lab;
    let mut peak_memory: f64 = 0.0;
    let builds = Samples::of(3, |run| {
        let mut command = prepare_build(workload, run, &format!("cold-{run}"))?;
        time(|| run_and_track_memory(&mut command, &mut peak_memory))
    })?;

    let manifest = lab.registry.crane(&["manifest", &workload.large]).json()?;
    let downloads = Samples::of(3, |_| time(|| download_large_base(lab, &manifest)))?;

    let baseline = "download and gzip -d";
    row("First sight of a base", &builds, baseline, &downloads);
    println!("    peak memory {peak_memory:.0} MB");

    check_packages_were_read(workload)
}

/// The cache of a first sight must give the packages with no second download.
fn check_packages_were_read(workload: &Workload) -> Result<()> {
    let lab = &workload.lab;
    let requests_before = lab.registry.requests().len();

    let listed = lab
        .laminate(&["packages", "--image", &workload.large, "-o", "json"])
        .arg("--cache-dir")
        .arg(lab.sandbox.dir().join("cold-0"))
        .json()?;

    let requests = lab.registry.requests().split_off(requests_before);
    let has_read_again = requests.iter().any(|it| it.path.contains("/blobs/"));
    require(!has_read_again, "the base was read a second time")?;

    let count = listed.as_array().map_or(0, Vec::len);
    require(count == PACKAGES, "the packages were not all read")
}

/// Raises `peak_memory` to the most that the command has used, in MB.
fn run_and_track_memory(command: &mut Command, peak_memory: &mut f64) -> Result<()> {
    let mut child = command.spawn()?;
    while child.try_wait()?.is_none() {
        let memory = megabytes(child.id(), "VmHWM").unwrap_or(0.0);
        *peak_memory = peak_memory.max(memory);
        std::thread::sleep(Duration::from_millis(10));
    }

    require(child.wait()?.success(), "the build failed")
}

fn download_large_base(lab: &Lab, manifest: &Value) -> Result<()> {
    let script = r#"crane blob "$1" | gzip -d >/dev/null"#;
    for layer in manifest["layers"].as_array().into_iter().flatten() {
        let blob = blob_reference(lab, "os/large", layer);
        lab.plane
            .command("sh", &["-c", script, "sh", &blob])
            .run()?;
    }
    Ok(())
}

fn blob_reference(lab: &Lab, repository: &str, layer: &Value) -> String {
    let digest = layer["digest"].as_str().unwrap_or_default();
    format!("{}@{digest}", lab.registry.reference(repository))
}

/// Builds on a base that has been seen, by turns with `crane append` of the same files. Returns
/// crane's times.
fn measure_cached_builds(workload: &Workload) -> Result<Samples> {
    let lab = &workload.lab;
    let tree = unpack_built_layer(lab)?;
    let archive = lab.sandbox.dir().join("layer.tar");

    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for run in 0..=RUNS {
        fs::write(tree.join("etc/edit"), run.to_string())?;
        tools::command("tar")
            .arg("-cf")
            .arg(&archive)
            .arg("-C")
            .arg(&tree)
            .arg(".")
            .run()?;
        let mut command = prepare_build(workload, 100 + run, "cold-0")?;

        ours.push(time(|| command.run())?);
        theirs.push(time(|| append_with_crane(workload, &archive))?);
    }

    // The first run is left out: crane's mounts the base's layers, as laminate's has before.
    let ours = Samples::new(ours.split_off(1));
    let theirs = Samples::new(theirs.split_off(1));
    let title = "laminate build, facts cached";
    row(title, &ours, "crane append", &theirs);
    Ok(theirs)
}

/// Puts the files of the layer that laminate built into the lab's directory `layer`, which the
/// baselines of crane, buildah and ostree all use.
fn unpack_built_layer(lab: &Lab) -> Result<PathBuf> {
    let tree = lab.sandbox.subdir("layer")?;
    let image = lab.registry.reference("ours:1");
    let manifest = lab.registry.crane(&["manifest", &image]).json()?;
    let layers = manifest["layers"].as_array().context("no layer")?;
    let top_layer = layers.last().context("no layer")?;

    let script = r#"crane blob "$1" | tar -xzC "$2""#;
    let blob = blob_reference(lab, "ours", top_layer);
    lab.plane
        .command("sh", &["-c", script, "sh", &blob])
        .arg(&tree)
        .run()?;
    Ok(tree)
}

fn append_with_crane(workload: &Workload, archive: &Path) -> Result<String> {
    let registry = &workload.lab.registry;
    let tag = registry.reference("theirs:1");
    registry
        .crane(&["append", "--base", &workload.large, "--new_tag", &tag])
        .arg("--new_layer")
        .arg(archive)
        .run()
}

fn enable_pool(workload: &Workload) -> Result<()> {
    let lab = &workload.lab;
    let pool = json!({
        "apiVersion": "laminate.dev/v1alpha1",
        "kind": "LayeredPool",
        "metadata": {"name": "worker"},
        "spec": {"settle": "0s", "baseImage": workload.small},
    });

    lab.api.create("nodes", &kubelet::node(LISTENER))?;
    lab.api.create("layeredpools", &pool)?;
    lab.laminate(&["enable", "worker"]).run()?;
    Ok(())
}

/// Edits on each base. Returns the times on the large one.
fn measure_edits(workload: &Workload, crane_append: &Samples) -> Result<Samples> {
    let lab = &workload.lab;

    // The history is filled first, and the bases take turns, so that both pay alike for
    // collecting old revisions.
    time_edits(lab, &workload.small, 0..RUNS)?;
    let mut on_small = Vec::new();
    let mut on_large = Vec::new();
    for turn in 1..=TURNS {
        on_small.extend(time_edits(lab, &workload.small, values_of_turn(turn))?.0);
        on_large.extend(time_edits(lab, &workload.large, values_of_turn(turn))?.0);
    }

    let on_small = Samples::new(on_small);
    let on_large = Samples::new(on_large);
    let title = "Edit to first node told";
    row(title, &on_large, "crane append", crane_append);
    let baseline = "on a base a tenth the size";
    row("The same", &on_large, baseline, &on_small);
    Ok(on_large)
}

fn values_of_turn(turn: usize) -> Range<usize> {
    let first = 100 * turn;
    first..first + EDITS_PER_TURN
}

/// Edits back to values of the last turn, whose images the registry still has.
fn measure_undoing(workload: &Workload) -> Result<()> {
    let lab = &workload.lab;
    let last_turn = values_of_turn(TURNS);
    let requests_before = lab.registry.requests().len();

    let times = time_edits(lab, &workload.large, last_turn.start + 2..last_turn.end)?;

    let requests = lab.registry.requests().split_off(requests_before);
    let uploads = requests
        .iter()
        .filter(|request| request.path.contains("/uploads"))
        .count();
    let builds = lab.api.list("builds")?.len();
    println!("Undo to first node told: {times}");
    println!("    {uploads} uploads, {builds} builds");
    Ok(())
}

/// Writes the values, timing each until a Node's `stageImage` changes.
fn time_edits(lab: &Lab, base: &str, values: Range<usize>) -> Result<Samples> {
    lab.configure(json!({"baseImage": base}))?;

    Samples::of(values.len(), |run| {
        let rested = wait_until("the pool to rest", || is_waiting_for_listener(lab, base));
        lab.with_logs(rested)?;

        let events = lab.api.watch(&api::path("nodes", ""))?;
        let mut images = events.map(|event| annotation(&event["object"], STAGE_IMAGE));
        let old_image = images.next();

        let text = (values.start + run).to_string();
        lab.write_files("99-edit", &[("/etc/edit", &text)])?;

        time(|| {
            let new_image = images.find(|image| Some(image) != old_image.as_ref());
            new_image.context("the watch ended")
        })
    })
}

/// The pool has its image on this base, and has told the listener, which never answers.
fn is_waiting_for_listener(lab: &Lab, base: &str) -> Result<bool> {
    let pool = lab.api.get("layeredpools", "worker")?;

    // It has no kubelet, which the controller manager notices after a minute or so.
    let reason = &condition(&pool, "InProgress")["reason"];
    let is_waiting = reason == "RollingOut" || reason == "NodeNotReady";

    Ok(pool["status"]["base"] == base
        && pool["status"]["image"] == lab.annotation(LISTENER, STAGE_IMAGE)?
        && is_waiting)
}

/// The same files, as a `COPY` on the same base.
pub fn against_buildah(workload: &Workload, told: &Samples) -> Result<()> {
    let lab = &workload.lab;
    let context = lab.sandbox.dir();
    let containerfile = format!("FROM {}\nCOPY . /\n", workload.large);
    fs::write(context.join("Containerfile"), containerfile)?;

    let warm_storage = context.join("overlay");
    time_buildah(lab, &warm_storage, "overlay", 99)?;
    let warm = Samples::of(5, |run| time_buildah(lab, &warm_storage, "overlay", run))?;
    let baseline = "buildah, overlay, warm cache";
    row("Edit to first node told", told, baseline, &warm);

    let cold = Samples::of(1, |run| {
        let empty_storage = tempfile::tempdir_in(context)?;
        time_buildah(lab, empty_storage.path(), "vfs", run)
    })?;
    row("The same", told, "buildah, vfs, no cache", &cold);
    Ok(())
}

/// Edits one file, and times a build and a push.
fn time_buildah(lab: &Lab, storage: &Path, driver: &str, run: usize) -> Result<f64> {
    let context = lab.sandbox.dir();
    fs::write(context.join("layer/etc/edit"), format!("{driver} {run}"))?;

    let layers = format!("--layers={}", driver == "overlay");
    let buildah = |subcommand: &str| {
        let mut command = lab.plane.command("buildah", &["--storage-driver", driver]);
        command.arg("--root").arg(storage);
        command.arg("--runroot").arg(storage.join("run"));
        command.args([subcommand, "--tls-verify=false"]);
        command.current_dir(context);
        command
    };

    time(|| {
        buildah("build")
            .args(["--isolation=chroot", "--network=host", &layers])
            .args(["-t", "built", "-f", "Containerfile", "layer"])
            .run()?;

        let destination = format!("docker://{}", lab.registry.reference("os/large:built"));
        buildah("push").args(["built", &destination]).run()
    })
}
