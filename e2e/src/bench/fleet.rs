//! Thousands of Nodes in a real API server, whose daemons are imitated.
//!
//! The benchmarks of `scale` roll changes out to one of these, and read what that has cost.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Spender, cpu_seconds, megabytes, time};
use crate::objects::{self, MCO};
use crate::{Api, Lab, Options, annotation, api, files_config, holds, lock, wait_for, wait_within};

pub const POOLS: usize = 20;
/// The threads that create Nodes, and later answer for their daemons.
const WRITERS: usize = 8;
const LONGEST_ROLLOUT: Duration = Duration::from_secs(1800);

/// What the imitated daemons have seen and done.
#[derive(Default)]
struct Daemons {
    /// When a node was first asked to download something, since this was last emptied.
    told: Mutex<Option<Instant>>,
}

/// Node N is in pool N modulo [`POOLS`].
pub struct Fleet {
    pub lab: Lab,
    pub nodes: usize,
    daemons: Arc<Daemons>,
}

/// Of one rollout.
pub struct Cost {
    pub seconds: f64,
    /// The controller's.
    pub cpu_per_node: f64,
}

impl Fleet {
    /// Every pool is at rest on its first revision.
    pub fn start(nodes: usize) -> Result<Self> {
        let lab = Lab::start(Options {
            nodes: 0,
            has_controllers: false,
            ..Options::default()
        })?;
        let api = &lab.api;

        (0..POOLS).try_for_each(|pool| edit_pool(api, pool, "first"))?;
        create_pools(api)?;
        let pools = wait_for_pools(api, 1, 0)?;

        let rule = json!({"path": "/etc", "actions": [{"type": "None"}]});
        let is_live = json!({"spec": {"disruption": {"files": [rule]}}});
        for pool in (0..POOLS).map(pool_name) {
            api.patch("layeredpools", &pool, &is_live)?;
        }

        lab.controller.kill();
        create_nodes(api, &pools, nodes)?;
        lab.controller.start()?;
        wait_for_pools(api, 1, nodes / POOLS)?;

        let daemons = imitate_daemons(api)?;
        Ok(Self {
            lab,
            nodes,
            daemons,
        })
    }

    pub fn edit_every_pool(&self, text: &str) -> Result<()> {
        (0..POOLS).try_for_each(|pool| edit_pool(&self.lab.api, pool, text))
    }

    /// Prints what it takes until every pool has this revision, which `edit` makes.
    pub fn measure(
        &self,
        what: &str,
        revision: u64,
        edit: impl FnOnce() -> Result<()>,
    ) -> Result<Cost> {
        let api = &self.lab.api;
        let pid = self
            .lab
            .controller
            .pid()
            .context("the controller is down")?;
        let count = self.nodes;

        let before = Counters::read(api, pid)?;
        let seconds = time(|| {
            edit()?;
            wait_for_pools(api, revision, count / POOLS)
        })?;
        let after = Counters::read(api, pid)?;

        let cpu_per_node = (after.cpu_seconds - before.cpu_seconds) / count as f64;
        let writes = (after.writes - before.writes) / count as f64;
        let memory = megabytes(pid, "VmHWM").unwrap_or(0.0);
        println!(
            "{count} Nodes in {POOLS} pools, {what}: {seconds:.0} s; \
             {writes:.2} writes and {:.2} ms of CPU per node; peak memory {memory:.0} MB",
            cpu_per_node * 1000.0
        );

        Ok(Cost {
            seconds,
            cpu_per_node,
        })
    }

    /// The seconds that a live change's three writes to each Node take with no controller: the order,
    /// the daemon's answer, and the end of the turn. The fleet is of no use afterwards.
    pub fn time_writes_alone(&self) -> Result<f64> {
        let api = &self.lab.api;
        self.lab.controller.kill();

        let image = format!("registry.example.com/os@sha256:{:064}", 0);
        let order = json!({"metadata": {
            "labels": {"laminate.dev/state": "installing"},
            "annotations": {format!("{MCO}/desiredImage"): image},
        }});
        // With `stageImage` here and not in the order, the imitated daemons have nothing to add.
        let answer = json!({"metadata": {"annotations": {
            "laminate.dev/stageImage": image,
            "laminate.dev/stagedImage": image,
            "laminate.dev/report": report(&json!(image), None),
            format!("{MCO}/currentImage"): image,
        }}});
        let end = json!({"metadata": {"labels": {"laminate.dev/state": "installed"}}});

        let patch_all = |patch: &Value| {
            for_each_node(self.nodes, |number| {
                api.patch("nodes", &format!("node-{number}"), patch)
            })
        };
        time(|| [order, answer, end].iter().try_for_each(patch_all))
    }

    /// The seconds from when `edit` is accepted until a node is told. The first pool then finishes.
    pub fn time_until_told(&self, edit: impl FnOnce() -> Result<()>) -> Result<f64> {
        *lock(&self.daemons.told) = None;
        edit()?;
        let accepted = Instant::now();

        let told = wait_for("a node to be told", || {
            lock(&self.daemons.told).context("none has been")
        })?;
        self.lab.settle(&pool_name(0))?;

        Ok(told.saturating_duration_since(accepted).as_secs_f64())
    }
}

pub fn pool_name(number: usize) -> String {
    format!("pool-{number}")
}

pub fn edit_pool(api: &Api, number: usize, text: &str) -> Result<()> {
    let pool = pool_name(number);
    let config = files_config(&pool, &pool, &[("/etc/a", text)]);

    api.apply("machineconfigs", &config).map(drop)
}

fn create_pools(api: &Api) -> Result<()> {
    for name in (0..POOLS).map(pool_name) {
        let mut pool = objects::pool(&name);
        pool["metadata"]["labels"] = json!({format!("{MCO}/layered"): ""});
        api.create("machineconfigpools", &pool)?;
    }
    Ok(())
}

/// Waits until every pool has this revision on this many nodes, and returns the LayeredPools.
fn wait_for_pools(api: &Api, revision: u64, nodes: usize) -> Result<Vec<Value>> {
    let is_done = |pool: &&Value| {
        pool["status"]["revision"] == revision
            && holds(pool, "Ready")
            && pool["status"]["nodes"]["counts"]["installed"] == nodes
    };

    wait_within(LONGEST_ROLLOUT, "the pools", || {
        let pools = api.list("layeredpools")?;
        let done = pools.iter().filter(is_done).count();
        ensure!(done == POOLS, "not all are done");
        Ok(pools)
    })
}

fn create_nodes(api: &Api, pools: &[Value], count: usize) -> Result<()> {
    for_each_node(count, |number| {
        let pool = pool_name(number % POOLS);
        api.create("nodes", &node(number, &pool, image_of(pools, &pool)))
    })
}

/// `write` is given the node's number, on one of [`WRITERS`] threads.
fn for_each_node(count: usize, write: impl Fn(usize) -> Result<Value> + Sync) -> Result<()> {
    let write_share = |writer: usize| -> Result<()> {
        for number in (writer..count).step_by(WRITERS) {
            write(number)?;
        }
        Ok(())
    };

    thread::scope(|scope| {
        let writers: Vec<_> = (0..WRITERS)
            .map(|writer| scope.spawn(move || write_share(writer)))
            .collect();
        for writer in writers {
            let outcome = writer.join().ok().context("a writer panicked")?;
            outcome?;
        }
        Ok(())
    })
}

fn image_of<'a>(pools: &'a [Value], name: &str) -> &'a Value {
    match pools.iter().find(|pool| objects::name(pool) == name) {
        Some(pool) => &pool["status"]["image"],
        None => &Value::Null,
    }
}

/// About 7 kB, as a kubelet with 30 images reports it, and already on `image`.
fn node(number: usize, pool: &str, image: &Value) -> Value {
    let mut labels = json!({
        format!("node-role.kubernetes.io/{pool}"): "",
        "topology.kubernetes.io/zone": (number % 3).to_string(),
    });
    for label in 0..12 {
        labels[format!("example.com/label-{label}")] = json!("a-value-of-usual-length");
    }
    let images: Vec<Value> = (0..30).map(container_image).collect();

    json!({
        "metadata": {
            "name": format!("node-{number}"),
            "labels": labels,
            "annotations": {
                format!("{MCO}/currentImage"): image,
                format!("{MCO}/state"): "Done",
                "laminate.dev/report": report(image, None),
                "laminate.dev/stagedImage": image,
            },
        },
        "status": {"conditions": [{"type": "Ready", "status": "True"}], "images": images},
    })
}

/// An entry of a Node's `status.images`.
fn container_image(index: usize) -> Value {
    let repository = format!("registry.example.com/team/app-{index}");
    json!({
        "names": [format!("{repository}@sha256:{index:064}"), format!("{repository}:v1.2.3")],
        "sizeBytes": 100_000_000,
    })
}

/// Starts threads that answer every change of a Node, until the API server ends the watch.
fn imitate_daemons(api: &Api) -> Result<Arc<Daemons>> {
    let events = api.watch(&api::path("nodes", ""))?;
    let (sender, receiver) = mpsc::channel::<Value>();
    let daemons = Arc::new(Daemons::default());

    let watching = Arc::clone(&daemons);
    thread::spawn(move || {
        for mut event in events {
            let asked = annotation(&event["object"], "laminate.dev/stageImage");
            if asked != annotation(&event["object"], "mco/currentImage") {
                lock(&watching.told).get_or_insert_with(Instant::now);
            }

            if sender.send(event["object"].take()).is_err() {
                return;
            }
        }
    });

    let receiver = Arc::new(Mutex::new(receiver));
    for _ in 0..WRITERS {
        let api = api.clone();
        let receiver = Arc::clone(&receiver);
        thread::spawn(move || {
            // The lock ends with each call, so that the writers answer side by side.
            let next_node = || lock(&receiver).recv();
            while let Ok(node) = next_node() {
                let _ = answer(&api, &node);
            }
        });
    }
    Ok(daemons)
}

/// Writes what a real daemon does at the end of a pass, for a live change that restarts nothing. With
/// a permission it has applied the change by then, and otherwise only staged it.
fn answer(api: &Api, node: &Value) -> Result<()> {
    let asked = annotation(node, "laminate.dev/stageImage");
    if asked.is_empty() || asked == annotation(node, "mco/currentImage") {
        return Ok(());
    }

    let is_permitted = asked == annotation(node, "mco/desiredImage");
    if !is_permitted && asked == annotation(node, "laminate.dev/stagedImage") {
        return Ok(());
    }

    let asked = json!(asked);
    let mut annotations = json!({"laminate.dev/stagedImage": asked});
    if is_permitted {
        annotations[format!("{MCO}/currentImage")] = asked.clone();
        annotations["laminate.dev/report"] = report(&asked, None);
    } else {
        let order: Value = serde_json::from_str(&annotation(node, "laminate.dev/order"))?;
        let prepared = json!({
            "goal": asked,
            "disruption": "Live",
            "reason": "",
            "settings": order["settings"],
        });
        annotations["laminate.dev/report"] = report(&asked, Some(prepared));
    }

    let patch = json!({"metadata": {"annotations": annotations}});
    api.patch("nodes", objects::name(node), &patch).map(drop)
}

/// The annotation of a daemon that is applying nothing.
fn report(asked: &Value, prepared: Option<Value>) -> Value {
    let report =
        json!({"version": 1, "variantVersion": 1, "atRestFor": asked, "prepared": prepared});

    json!(report.to_string())
}

/// Totals that only grow, to be read before and after a rollout.
struct Counters {
    /// The controller's, in user and kernel mode.
    cpu_seconds: f64,
    /// To the API server, by anyone.
    writes: f64,
}

impl Counters {
    fn read(api: &Api, controller_pid: u32) -> Result<Self> {
        // Every write raises etcd's revision, which a fresh write reveals.
        let probe = json!({"metadata": {"generateName": "probe-"}});
        let created = api.create("configmaps", &probe)?;
        let revision = created["metadata"]["resourceVersion"].as_str();

        Ok(Self {
            cpu_seconds: cpu_seconds(controller_pid, Spender::Itself)?,
            writes: revision.unwrap_or_default().parse()?,
        })
    }
}
