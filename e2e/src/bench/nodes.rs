//! From an edit to a node that is done, on the large base.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::workload::Workload;
use super::{Samples, megabytes, row, time};
use crate::{Run, annotation, api, kubelet};

const RUNS: usize = 15;
const IDLE: Duration = Duration::from_secs(25);

pub fn measure(workload: &Workload) -> Result<()> {
    let lab = &workload.lab;
    lab.configure(
        json!({"disruption": {"files": [{"path": "/etc/edit", "actions": [{"type": "None"}]}]}}),
    )?;
    let mut events = lab
        .api
        .watch(&api::path("nodes", ""))?
        .map(|mut event| event["object"].take());
    let mut until = |holds: &dyn Fn(&Value) -> bool| {
        events
            .find(|node| holds(node))
            .map(|_| Instant::now())
            .context("the watch ended")
    };
    let node = lab.add_node(&kubelet::node("node-1"))?;
    let asked = until(&|node| !annotation(node, "laminate.dev/stageImage").is_empty())?;
    let cordoned = until(&|node| node["spec"]["unschedulable"] == true)?;
    let before = lab.registry.requests().len();
    let back = until(&|node| node["spec"]["unschedulable"].is_null())?;
    let downloads = lab
        .registry
        .requests()
        .split_off(before)
        .iter()
        .filter(|request| request.path.contains("/blobs/"))
        .count();
    println!(
        "Cordoned for a new base: {:.1} s, with {downloads} downloads\n    with the staging inside it: {:.1} s",
        (back - cordoned).as_secs_f64(),
        (back - asked).as_secs_f64()
    );

    let (mut permitted, mut rebases) = (Vec::new(), Vec::new());
    let done = Samples::of(RUNS, |run| {
        lab.settle("worker")?;
        let old = lab.annotation("node-1", "mco/currentImage")?;
        lab.write_files("99-edit", &[("/etc/edit", &format!("live {run}"))])?;
        let (started, is_new) = (Instant::now(), |node: &Value, key: &str| {
            ![old.as_str(), ""].contains(&annotation(node, key).as_str())
        });
        // Events from before this edit are passed over.
        until(&|node| {
            annotation(node, "mco/currentImage") == old && is_new(node, "laminate.dev/stageImage")
        })?;
        permitted.push((until(&|node| is_new(node, "mco/desiredImage"))? - started).as_secs_f64());
        let done = (until(&|node| {
            is_new(node, "mco/currentImage") && annotation(node, "mco/state") == "Done"
        })? - started)
            .as_secs_f64();
        // What ostree itself must do to stage that image: commit the layer over the base, and check the result out.
        let (booted, copy) = (node.sysroot.booted()?, node.sysroot.deployment("copy"));
        let layer = format!("--tree=dir={}", lab.sandbox.dir().join("layer").display());
        rebases.push(time(|| {
            let _ = std::fs::remove_dir_all(&copy);
            let commit = node
                .sysroot
                .repository(&[
                    "commit",
                    "--orphan",
                    &format!("--base={:.64}", booted),
                    &layer,
                ])
                .run()?;
            node.sysroot
                .repository(&["checkout", &commit])
                .arg(&copy)
                .run()
        })?);
        Ok(done)
    })?;
    row(
        "Edit to node Done, applied live",
        &done,
        "ostree's own commit and checkout",
        &Samples::new(rebases),
    );
    println!("Edit to desiredImage: {}", Samples::new(permitted));

    lab.settle("worker")?;
    let before = lab.plane.calls()?.len();
    std::thread::sleep(IDLE);
    let writes = lab
        .plane
        .calls()?
        .split_off(before)
        .into_iter()
        .filter(|call| call.is_write() && call.resource != "leases")
        .count();
    let memory = |field: &str| {
        node.daemon
            .pid()
            .and_then(|pid| megabytes(pid, field))
            .context("the daemon is down")
    };
    println!(
        "Idle for {} s: {writes} writes besides the Lease",
        IDLE.as_secs()
    );
    println!(
        "    the daemon has {:.1} MB, of which {:.1} MB are its program's pages",
        memory("VmRSS")?,
        memory("RssFile")?
    );
    Ok(())
}
