//! The benchmarks from an edit to a node that is done, with a real daemon and real ostree. They
//! use the pool that `images` leaves on the large base.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::workload::Workload;
use super::{Samples, megabytes, row, time};
use crate::node::Machine;
use crate::{Lab, Run, annotation, api, kubelet};

const RUNS: usize = 15;
const IDLE: Duration = Duration::from_secs(25);

/// One watch on the Nodes, which lasts through all the measurements.
struct NodeEvents(Box<dyn Iterator<Item = Value>>);

impl NodeEvents {
    fn watch(lab: &Lab) -> Result<Self> {
        let events = lab.api.watch(&api::path("nodes", ""))?;
        Ok(Self(Box::new(events)))
    }

    /// Reads on until a Node is as wanted, and returns when that was seen.
    fn until(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Result<Instant> {
        let event = self.0.find(|event| is_wanted(&event["object"]));
        event.context("the watch ended")?;
        Ok(Instant::now())
    }
}

/// Seconds from an edit.
struct LiveEdit {
    to_desired_image: f64,
    to_done: f64,
}

pub fn measure(workload: &Workload) -> Result<()> {
    let lab = &workload.lab;
    let rule = json!({"path": "/etc/edit", "actions": [{"type": "None"}]});
    lab.configure(json!({"disruption": {"files": [rule]}}))?;
    let mut events = NodeEvents::watch(lab)?;
    let machine = lab.add_node(&kubelet::node("node-1"))?;

    measure_first_cordon(lab, &mut events)?;
    measure_live_edits(lab, &machine, &mut events)?;
    measure_idling(lab, &machine)
}

/// How long the node that has just joined is out of service for its new base.
fn measure_first_cordon(lab: &Lab, events: &mut NodeEvents) -> Result<()> {
    let asked = events.until(|node| !annotation(node, "laminate.dev/stageImage").is_empty())?;
    let cordoned = events.until(|node| node["spec"]["unschedulable"] == true)?;
    let requests_before = lab.registry.requests().len();
    let uncordoned = events.until(|node| node["spec"]["unschedulable"].is_null())?;

    let requests = lab.registry.requests().split_off(requests_before);
    let downloads = requests
        .iter()
        .filter(|request| request.path.contains("/blobs/"))
        .count();
    let cordon = (uncordoned - cordoned).as_secs_f64();
    let with_staging = (uncordoned - asked).as_secs_f64();
    println!("Cordoned for a new base: {cordon:.1} s, with {downloads} downloads");
    println!("    with the staging inside it: {with_staging:.1} s");
    Ok(())
}

fn measure_live_edits(lab: &Lab, machine: &Machine, events: &mut NodeEvents) -> Result<()> {
    let mut to_desired_image = Vec::new();
    let mut to_done = Vec::new();
    let mut ostree_alone = Vec::new();
    for run in 0..RUNS {
        let edit = time_live_edit(lab, events, run)?;
        to_desired_image.push(edit.to_desired_image);
        to_done.push(edit.to_done);
        ostree_alone.push(time_commit_and_checkout(lab, machine)?);
    }

    row(
        "Edit to node Done, applied live",
        &Samples::new(to_done),
        "ostree's own commit and checkout",
        &Samples::new(ostree_alone),
    );
    println!("Edit to desiredImage: {}", Samples::new(to_desired_image));
    Ok(())
}

fn time_live_edit(lab: &Lab, events: &mut NodeEvents, run: usize) -> Result<LiveEdit> {
    lab.settle("worker")?;
    let old_image = lab.annotation("node-1", "mco/currentImage")?;
    let is_new = |node: &Value, key: &str| {
        let image = annotation(node, key);
        !image.is_empty() && image != old_image
    };

    lab.write_files("99-edit", &[("/etc/edit", &format!("live {run}"))])?;
    let started = Instant::now();

    // Events from before this edit are passed over.
    events.until(|node| {
        annotation(node, "mco/currentImage") == old_image && is_new(node, "laminate.dev/stageImage")
    })?;
    let desired = events.until(|node| is_new(node, "mco/desiredImage"))?;
    let done = events.until(|node| {
        is_new(node, "mco/currentImage") && annotation(node, "mco/state") == "Done"
    })?;

    Ok(LiveEdit {
        to_desired_image: (desired - started).as_secs_f64(),
        to_done: (done - started).as_secs_f64(),
    })
}

/// What ostree itself must do to stage such an image: commit the layer over the base, and check
/// the result out.
fn time_commit_and_checkout(lab: &Lab, machine: &Machine) -> Result<f64> {
    let sysroot = &machine.sysroot;
    let booted = sysroot.booted()?;
    let copy = sysroot.deployment("copy");
    let layer = format!("--tree=dir={}", lab.sandbox.dir().join("layer").display());

    time(|| {
        let _ = std::fs::remove_dir_all(&copy);

        // A deployment's name starts with the checksum of its commit.
        let base = format!("--base={booted:.64}");
        let commit = sysroot
            .repository(&["commit", "--orphan", &base, &layer])
            .run()?;
        sysroot.repository(&["checkout", &commit]).arg(&copy).run()
    })
}

fn measure_idling(lab: &Lab, machine: &Machine) -> Result<()> {
    lab.settle("worker")?;
    let calls_before = lab.plane.calls()?.len();

    std::thread::sleep(IDLE);

    let calls = lab.plane.calls()?.split_off(calls_before);
    let writes = calls
        .iter()
        .filter(|call| call.is_write() && call.resource != "leases")
        .count();
    let seconds = IDLE.as_secs();
    println!("Idle for {seconds} s: {writes} writes besides the Lease");

    let total = daemon_memory(machine, "VmRSS")?;
    let program = daemon_memory(machine, "RssFile")?;
    println!("    the daemon has {total:.1} MB, of which {program:.1} MB are its program's pages");
    Ok(())
}

fn daemon_memory(machine: &Machine, field: &str) -> Result<f64> {
    let pid = machine.daemon.pid().context("the daemon is down")?;
    megabytes(pid, field).context("the daemon is down")
}
