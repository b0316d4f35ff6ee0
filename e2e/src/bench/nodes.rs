//! The benchmarks from an edit to a node that is done, with a real daemon and real ostree. They
//! use the pool that `images` leaves on the large base.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::workload::Workload;
use super::{Samples, megabytes, row, time};
use crate::node::Machine;
use crate::{Lab, Run, annotation, api, kubelet, wait_until};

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

pub fn measure(workload: &Workload) -> Result<()> {
    let lab = &workload.lab;
    let rule = json!({"path": "/etc/edit", "actions": [{"type": "None"}]});
    lab.configure(json!({"disruption": {"files": [rule]}}))?;
    let mut events = NodeEvents::watch(lab)?;
    let machine = lab.add_node(&kubelet::node("node-1"))?;

    measure_first_cordon(lab, &mut events)?;
    let on_large_base = measure_live_edits(lab, &machine, &mut events)?;
    measure_idling(lab, &machine)?;

    lab.configure(json!({"baseImage": lab.base.pinned}))?;
    let on_tiny_base = Samples::of(RUNS, |run| time_live_edit(lab, &mut events, RUNS + run))?;
    row(
        "Edit to node Done, on the large base",
        &on_large_base,
        "on a tiny one",
        &on_tiny_base,
    );
    Ok(())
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

fn measure_live_edits(lab: &Lab, machine: &Machine, events: &mut NodeEvents) -> Result<Samples> {
    let mut to_done = Vec::new();
    let mut ostree_alone = Vec::new();
    for run in 0..RUNS {
        to_done.push(time_live_edit(lab, events, run)?);
        ostree_alone.push(time_commit_and_checkout(lab, machine)?);
    }

    let to_done = Samples::new(to_done);
    row(
        "Edit to node Done, applied live",
        &to_done,
        "ostree's own commit and checkout",
        &Samples::new(ostree_alone),
    );
    Ok(to_done)
}

fn time_live_edit(lab: &Lab, events: &mut NodeEvents, run: usize) -> Result<f64> {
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
    let done = events.until(|node| {
        is_new(node, "mco/currentImage") && annotation(node, "mco/state") == "Done"
    })?;

    Ok((done - started).as_secs_f64())
}

/// What ostree itself must do to stage such an image: commit the layer over the base, and check
/// the result out.
fn time_commit_and_checkout(lab: &Lab, machine: &Machine) -> Result<f64> {
    let sysroot = &machine.sysroot;
    let booted = sysroot.booted()?;
    let copy = lab.sandbox.dir().join("checkout");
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
    wait_until("the host's tool to catch up", || {
        Ok(machine.text_of_next_boot("/etc/edit") == machine.text("/etc/edit"))
    })?;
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
    let private = daemon_memory(machine, "RssAnon")?;
    println!("    the daemon has {total:.1} MB, of which {private:.1} MB are private");
    Ok(())
}

fn daemon_memory(machine: &Machine, field: &str) -> Result<f64> {
    let pid = machine.daemon.pid().context("the daemon is down")?;
    megabytes(pid, field).context("the daemon is down")
}
