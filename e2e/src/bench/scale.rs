//! Thousands of configs, and thousands of Nodes whose daemons are imitated.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Samples, megabytes, row, time};
use crate::objects::{self, MCO};
use crate::{Api, Lab, Options, Run, Sandbox, annotation, api, files_config, lock, wait_within};

const POOLS: usize = 20;
const WRITERS: usize = 8;

pub fn render() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let measure = |count: usize| {
        let config = |number: usize| {
            files_config(
                &format!("{number}-a"),
                "worker",
                &[
                    (&format!("/etc/a/{number}"), &"some text\n".repeat(50)),
                    ("/etc/shared", ""),
                ],
            )
            .to_string()
        };
        let file = sandbox.write(
            "configs.yaml",
            (0..count)
                .map(|number| format!("---\n{}\n", config(number)))
                .collect::<String>(),
        )?;
        Samples::of(7, |_| {
            time(|| {
                sandbox
                    .laminate(&["render", "-o", "json"])?
                    .arg(&file)
                    .run()
            })
        })
    };
    row(
        "Rendering 5,000 configs",
        &measure(5000)?,
        "500",
        &measure(500)?,
    );
    Ok(())
}

pub fn nodes() -> Result<()> {
    let (few, many) = (rollout(500)?, rollout(5000)?);
    println!(
        "    CPU per node at 5,000 against 500: ratio {:.2}",
        many / few
    );
    Ok(())
}

/// About 7 kB, as a kubelet with 30 images reports it, and already on `image`.
fn node(number: usize, image: &Value) -> Value {
    let mut labels = json!({format!("node-role.kubernetes.io/pool-{}", number % POOLS): "", "topology.kubernetes.io/zone": (number % 3).to_string()});
    (0..12).for_each(|label| {
        labels[format!("example.com/label-{label}")] = json!("a-value-of-usual-length")
    });
    let images = (0..30).map(|index| json!({"names": [format!("registry.example.com/team/app-{index}@sha256:{:064}", index), format!("registry.example.com/team/app-{index}:v1.2.3")], "sizeBytes": 100_000_000}));
    json!({
        "metadata": {"name": format!("node-{number}"), "labels": labels, "annotations": {format!("{MCO}/currentImage"): image, format!("{MCO}/state"): "Done"}},
        "status": {"conditions": [{"type": "Ready", "status": "True"}], "images": images.collect::<Vec<_>>()},
    })
}

/// The two writes that a real daemon makes for a live change.
fn answer(api: &Api, node: &Value) -> Result<()> {
    let [asked, staged, desired, current] = [
        "laminate.dev/stageImage",
        "laminate.dev/stagedImage",
        "mco/desiredImage",
        "mco/currentImage",
    ]
    .map(|key| annotation(node, key));
    let order: Value =
        serde_json::from_str(&annotation(node, "laminate.dev/order")).unwrap_or_default();
    let changes = match () {
        () if asked == current || asked.is_empty() => return Ok(()),
        () if asked != staged => {
            let prepared = json!({"goal": asked, "disruption": "Live", "reason": "", "settings": order["settings"]});
            json!({"laminate.dev/stagedImage": asked, "laminate.dev/report": json!({"version": 1, "atRestFor": asked, "prepared": prepared}).to_string()})
        }
        () if desired == asked => {
            json!({format!("{MCO}/currentImage"): asked, "laminate.dev/report": json!({"version": 1, "atRestFor": asked}).to_string()})
        }
        () => return Ok(()),
    };
    api.patch(
        "nodes",
        objects::name(node),
        &json!({"metadata": {"annotations": changes}}),
    )
    .map(drop)
}

/// Returns the controller's CPU seconds per node.
fn rollout(count: usize) -> Result<f64> {
    let lab = Lab::start(Options {
        nodes: 0,
        has_controllers: false,
        ..Options::default()
    })?;
    let (api, names) = (
        &lab.api,
        (0..POOLS)
            .map(|number| format!("pool-{number}"))
            .collect::<Vec<_>>(),
    );
    let edit = |text: &str| {
        names.iter().try_for_each(|pool| {
            api.apply(
                "machineconfigs",
                &files_config(pool, pool, &[("/etc/a", text)]),
            )
            .map(drop)
        })
    };
    let settled = |revision: u64, nodes: usize| {
        wait_within(Duration::from_secs(1800), "the pools", || {
            let pools = api.list("layeredpools")?;
            let is_done = |pool: &&Value| {
                pool["status"]["revision"] == revision
                    && crate::holds(pool, "Ready")
                    && pool["status"]["nodes"]["counts"]["installed"] == nodes
            };
            ensure!(
                pools.iter().filter(is_done).count() == POOLS,
                "not all are done"
            );
            Ok(pools)
        })
    };
    edit("1")?;
    for name in &names {
        let mut pool = objects::pool(name);
        pool["metadata"]["labels"] = json!({format!("{MCO}/layered"): ""});
        api.create("machineconfigpools", &pool)?;
    }
    let pools = settled(1, 0)?;
    let image = |number: usize| {
        pools
            .iter()
            .find(|pool| objects::name(pool) == names[number % POOLS])
            .map_or(&Value::Null, |pool| &pool["status"]["image"])
    };
    lab.controller.kill();
    std::thread::scope(|scope| {
        let share = |writer: usize| {
            (writer..count)
                .step_by(WRITERS)
                .try_for_each(|number| api.create("nodes", &node(number, image(number))).map(drop))
        };
        let writers: Vec<_> = (0..WRITERS)
            .map(|writer| scope.spawn(move || share(writer)))
            .collect();
        writers
            .into_iter()
            .try_for_each(|writer| writer.join().ok().context("a writer panicked")?)
    })?;
    lab.controller.start()?;
    settled(1, count / POOLS)?;

    let (events, (queue, work)) = (
        api.watch(&api::path("nodes", ""))?,
        mpsc::channel::<Value>(),
    );
    std::thread::spawn(move || {
        events
            .into_iter()
            .try_for_each(|mut event| queue.send(event["object"].take()))
    });
    let work = Arc::new(Mutex::new(work));
    for (api, work) in (0..WRITERS).map(|_| (api.clone(), Arc::clone(&work))) {
        std::thread::spawn(move || {
            std::iter::from_fn(|| lock(&work).recv().ok())
                .for_each(|node| answer(&api, &node).unwrap_or_default())
        });
    }
    let pid = lab.controller.pid().context("the controller is down")?;
    // Every write by anyone raises etcd's revision, which a fresh write reveals.
    let counters = || {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let ticks: f64 = stat
            .split(' ')
            .skip(13)
            .take(2)
            .filter_map(|field| field.parse::<f64>().ok())
            .sum();
        let probe = api.create(
            "configmaps",
            &json!({"metadata": {"generateName": "probe-"}}),
        )?;
        anyhow::Ok((
            ticks / 100.0,
            probe["metadata"]["resourceVersion"]
                .as_str()
                .unwrap_or_default()
                .parse::<f64>()?,
        ))
    };
    let before = counters()?;
    let seconds = time(|| edit("2").and_then(|()| settled(2, count / POOLS)))?;
    let (after, nodes) = (counters()?, count as f64);
    let (cpu, writes, memory) = (
        (after.0 - before.0) / nodes,
        (after.1 - before.1) / nodes,
        megabytes(pid, "VmHWM").unwrap_or(0.0),
    );
    println!(
        "{count} Nodes in {POOLS} pools: a live rollout in {seconds:.0} s; {writes:.2} writes and {:.2} ms of CPU per node; peak memory {memory:.0} MB",
        cpu * 1000.0
    );
    Ok(cpu)
}
