//! From a config to a published image.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::json;

use super::workload::Workload;
use super::{Samples, megabytes, row, time};
use crate::{Lab, Run, annotation, api, files_config, kubelet, tools, wait_until};

const RUNS: usize = 15;
const TURNS: usize = 7;
const EDITS_PER_TURN: usize = 7;

/// Returns the times from an edit to the first node being told.
pub fn measure(workload: &Workload) -> Result<Samples> {
    let (
        Workload {
            lab,
            large,
            small,
            configs,
        },
        registry,
    ) = (workload, &workload.lab.registry);
    let build = |run: usize, cache: &str| {
        fs::write(
            configs.join("edit.json"),
            files_config(
                "99-edit",
                "worker",
                &[("/etc/edit", &format!("{cache} {run}"))],
            )
            .to_string(),
        )?;
        let mut command = lab.laminate(&[
            "build",
            "--base",
            large,
            "--tag",
            &registry.reference("ours:1"),
        ]);
        command
            .arg(configs)
            .arg("--cache-dir")
            .arg(lab.sandbox.dir().join(cache))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        anyhow::Ok(command)
    };
    let mut peak: f64 = 0.0;
    let first_sight = Samples::of(3, |run| {
        let mut command = build(run, &format!("cold-{run}"))?;
        time(|| {
            let mut child = command.spawn()?;
            while child.try_wait()?.is_none() {
                peak = peak.max(megabytes(child.id(), "VmHWM").unwrap_or(0.0));
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            crate::require(child.wait()?.success(), "the build failed")
        })
    })?;
    let manifest = registry.crane(&["manifest", large]).json()?;
    let download = || {
        manifest["layers"]
            .as_array()
            .into_iter()
            .flatten()
            .try_for_each(|layer| {
                let blob = format!(
                    "{}@{}",
                    registry.reference("os/large"),
                    layer["digest"].as_str().unwrap_or_default()
                );
                lab.plane
                    .command(
                        "sh",
                        &["-c", r#"crane blob "$1" | gzip -d >/dev/null"#, "sh", &blob],
                    )
                    .run()
                    .map(drop)
            })
    };
    row(
        "First sight of a base",
        &first_sight,
        "download and gzip -d",
        &Samples::of(3, |_| time(download))?,
    );
    println!("    peak memory {peak:.0} MB");

    let (tree, archive) = (
        lab.sandbox.subdir("layer")?,
        lab.sandbox.dir().join("layer.tar"),
    );
    let top = registry
        .crane(&["manifest", &registry.reference("ours:1")])
        .json()?["layers"]
        .as_array()
        .and_then(|layers| layers.last().cloned())
        .context("no layer")?;
    let blob = format!(
        "{}@{}",
        registry.reference("ours"),
        top["digest"].as_str().unwrap_or_default()
    );
    lab.plane
        .command(
            "sh",
            &["-c", r#"crane blob "$1" | tar -xzC "$2""#, "sh", &blob],
        )
        .arg(&tree)
        .run()?;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for run in 0..=RUNS {
        fs::write(tree.join("etc/edit"), run.to_string())?;
        tools::command("tar")
            .arg("-cf")
            .arg(&archive)
            .arg("-C")
            .arg(&tree)
            .arg(".")
            .run()?;
        let mut command = build(100 + run, "cold-0")?;
        ours.push(time(|| command.run())?);
        theirs.push(time(|| {
            registry
                .crane(&[
                    "append",
                    "--base",
                    large,
                    "--new_tag",
                    &registry.reference("theirs:1"),
                    "--new_layer",
                ])
                .arg(&archive)
                .run()
        })?);
    }
    // crane's first run mounts the base's layers, as laminate's has before.
    let crane = Samples::new(theirs.split_off(1));
    row(
        "laminate build, facts cached",
        &Samples::new(ours.split_off(1)),
        "crane append",
        &crane,
    );

    lab.api.create("nodes", &kubelet::node("listener"))?;
    lab.api.create("layeredpools", &json!({"apiVersion": "laminate.dev/v1alpha1", "kind": "LayeredPool", "metadata": {"name": "worker"}, "spec": {"settle": "0s", "baseImage": small}}))?;
    lab.laminate(&["enable", "worker"]).run()?;
    // The history is filled first, and the bases take turns, so that both pay alike for collecting old revisions.
    edits(lab, small, 0..RUNS)?;
    let (mut on_small, mut on_large) = (Vec::new(), Vec::new());
    for turn in 1..=TURNS {
        let values = 100 * turn..100 * turn + EDITS_PER_TURN;
        on_small.extend(edits(lab, small, values.clone())?.0);
        on_large.extend(edits(lab, large, values)?.0);
    }
    let (on_small, on_large) = (Samples::new(on_small), Samples::new(on_large));
    row("Edit to first node told", &on_large, "crane append", &crane);
    row(
        "The same",
        &on_large,
        "on a base a tenth the size",
        &on_small,
    );
    let (before, undone) = (
        registry.requests().len(),
        edits(lab, large, 100 * TURNS + 2..100 * TURNS + EDITS_PER_TURN)?,
    );
    let uploads = registry
        .requests()
        .split_off(before)
        .iter()
        .filter(|request| request.path.contains("/uploads"))
        .count();
    println!(
        "Undo to first node told: {undone}\n    {uploads} uploads, {} builds",
        lab.api.list("builds")?.len()
    );
    lab.api.delete("nodes", "listener").map(|()| on_large)
}

/// Writes the values, timing each until a Node's `stageImage` changes.
fn edits(lab: &Lab, base: &str, values: Range<usize>) -> Result<Samples> {
    let is_at_rest = || {
        let status = lab.api.get("layeredpools", "worker")?["status"].take();
        Ok(status["base"] == base
            && status["image"] == lab.annotation("listener", "laminate.dev/stageImage")?
            && crate::condition(&json!({"status": status}), "InProgress")["reason"] == "RollingOut")
    };
    lab.configure(json!({"baseImage": base}))?;
    Samples::of(values.len(), |run| {
        wait_until("the pool to rest", is_at_rest)?;
        let mut told = lab
            .api
            .watch(&api::path("nodes", ""))?
            .map(|event| annotation(&event["object"], "laminate.dev/stageImage"));
        let before = told.next();
        lab.write_files(
            "99-edit",
            &[("/etc/edit", &(values.start + run).to_string())],
        )?;
        time(|| {
            told.find(|image| Some(image) != before.as_ref())
                .context("the watch ended")
        })
    })
}

/// The same files, as a `COPY` on the same base.
pub fn against_buildah(workload: &Workload, told: &Samples) -> Result<()> {
    let (lab, context) = (&workload.lab, workload.lab.sandbox.dir());
    fs::write(
        context.join("Containerfile"),
        format!("FROM {}\nCOPY . /\n", workload.large),
    )?;
    let build = |storage: &Path, driver: &str, run: usize| {
        fs::write(context.join("layer/etc/edit"), format!("{driver} {run}"))?;
        let buildah = |args: &[&str]| {
            lab.plane
                .command("buildah", &["--storage-driver", driver, "--root"])
                .arg(storage)
                .arg("--runroot")
                .arg(storage.join("run"))
                .args(args)
                .current_dir(context)
                .run()
        };
        let layers = format!("--layers={}", driver == "overlay");
        time(|| {
            buildah(&[
                "build",
                "--tls-verify=false",
                "--isolation=chroot",
                "--network=host",
                &layers,
                "-t",
                "built",
                "-f",
                "Containerfile",
                "layer",
            ])?;
            buildah(&[
                "push",
                "--tls-verify=false",
                "built",
                &format!("docker://{}", lab.registry.reference("os/large:built")),
            ])
        })
    };
    let warm = context.join("overlay");
    build(&warm, "overlay", 99)?;
    row(
        "Edit to first node told",
        told,
        "buildah, overlay, warm cache",
        &Samples::of(5, |run| build(&warm, "overlay", run))?,
    );
    row(
        "The same",
        told,
        "buildah, vfs, no cache",
        &Samples::of(1, |run| {
            build(tempfile::tempdir_in(context)?.path(), "vfs", run)
        })?,
    );
    Ok(())
}
