//! The benchmarks of size: thousands of configs, and a `fleet` of thousands of Nodes. Most run at two
//! sizes, to show how their cost grows. None needs the `Workload`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fleet::{self, Cost, Fleet, POOLS, pool_name};
use super::{Samples, row, time};
use crate::objects::node_config;
use crate::prometheus::Prometheus;
use crate::{Run, Sandbox, corpus, files_config};

pub fn render() -> Result<()> {
    let sandbox = Sandbox::new()?;

    let many = time_rendering(&sandbox, 5000)?;
    let few = time_rendering(&sandbox, 500)?;

    row("Rendering 5,000 configs", &many, "500", &few);
    count_live_configs(&sandbox)
}

fn count_live_configs(sandbox: &Sandbox) -> Result<()> {
    let configs = corpus::configs_of_files_and_units(sandbox)?;
    println!("Of {} configs, added with no reboot:", configs.len());

    for built_in in ["Extended", "MCO"] {
        let live = corpus::added_live(sandbox, &configs, built_in)?;
        let drains = live.iter().filter(|plan| plan["disruption"] == "Drain");
        let conditional = live.iter().filter(|plan| plan["unless"].is_array());

        println!(
            "    {built_in}: {}, of which {} drain and {} depend on the node",
            live.len(),
            drains.count(),
            conditional.count()
        );
    }
    Ok(())
}

fn time_rendering(sandbox: &Sandbox, count: usize) -> Result<Samples> {
    let text = "some text\n".repeat(50);
    let mut documents = String::new();
    for number in 0..count {
        let own_path = format!("/etc/a/{number}");
        let files = [(own_path.as_str(), text.as_str()), ("/etc/shared", "")];
        let config = files_config(&format!("{number}-a"), "worker", &files);
        documents += &format!("---\n{config}\n");
    }
    let file = sandbox.write("configs.yaml", documents)?;

    let render = || {
        let mut command = sandbox.laminate(&["render", "-o", "json"])?;
        command.arg(&file).run()
    };
    Samples::of(7, |_| time(render))
}

pub fn nodes() -> Result<()> {
    let measure = |count: usize| -> Result<Cost> {
        let fleet = Fleet::start(count)?;
        let cost = fleet.measure("a live rollout", 2, || fleet.edit_every_pool("second"))?;

        let alone = fleet.time_writes_alone()?;
        println!("    three writes to each Node, with no controller: {alone:.1} s");
        println!("    ratio {:.2}", cost.seconds / alone);
        Ok(cost)
    };

    let few = measure(500)?;
    let many = measure(5000)?;

    let ratio = many.cpu_per_node / few.cpu_per_node;
    println!("    CPU per node at 5,000 against 500: ratio {ratio:.2}");
    Ok(())
}

/// The gate and the check each ask a real Prometheus about every node.
pub fn steered_nodes() -> Result<()> {
    let fleet = Fleet::start(5000)?;
    let prometheus = Prometheus::start(&fleet.lab)?;

    let gate = prometheus.probe("quiet", r#"ALERTS{node="$node"}"#);
    let mut check = prometheus.probe("errors", r#"web_errors{node="$node"} > 0"#);
    check["for"] = json!("5s");

    let patch = json!({"spec": {"rollout": {"gates": [gate], "checks": [check]}}});
    for pool in (0..POOLS).map(pool_name) {
        fleet.lab.api.patch("layeredpools", &pool, &patch)?;
    }

    let what = "a live rollout with a gate and a check";
    fleet
        .measure(what, 2, || fleet.edit_every_pool("second"))
        .map(drop)
}

pub fn variants() -> Result<()> {
    let small = Fleet::start(500)?;
    let few = give_each_a_variant(&small)?;
    edit_pools_beneath_variants(&small)?;
    drop(small);

    let fleet = Fleet::start(5000)?;
    let many = give_each_a_variant(&fleet)?;
    println!(
        "    time at 5,000 against 500: ratio {:.1}",
        many.seconds / few.seconds
    );

    edit_one_value(&fleet)
}

/// One NodeConfig has an address for every node of every pool.
fn give_each_a_variant(fleet: &Fleet) -> Result<Cost> {
    let value = |node: usize| {
        (
            format!("node-{node}"),
            json!({"address": format!("fd00::{node}")}),
        )
    };
    let spec = json!({
        "nodeSelector": {},
        "values": Value::from_iter((0..fleet.nodes).map(value)),
        "templates": [{"path": "/etc/address", "text": "{{ node.name }} {{ values.address }}\n"}],
    });

    let create = || {
        fleet
            .lab
            .api
            .create("nodeconfigs", &node_config("net", spec))
    };
    with_growth(fleet, "a variant for each", 2, || create().map(drop))
}

fn edit_pools_beneath_variants(fleet: &Fleet) -> Result<()> {
    let what = "an edit of each pool beneath the variants";

    with_growth(fleet, what, 3, || fleet.edit_every_pool("second")).map(drop)
}

/// Also prints what the registry is sent, and how its blobs grow before its own garbage collection.
fn with_growth(
    fleet: &Fleet,
    what: &str,
    revision: u64,
    edit: impl FnOnce() -> Result<()>,
) -> Result<Cost> {
    let registry = &fleet.lab.registry;
    let stored = || -> Result<u64> {
        let mut find = crate::tools::command("find");
        find.arg(registry.storage());

        let sizes = find.args(["-name", "data", "-printf", "%s\n"]).run()?;
        Ok(sizes
            .lines()
            .filter_map(|size| size.parse::<u64>().ok())
            .sum())
    };
    let uploads = || {
        let requests = registry.requests().into_iter();
        let uploads = requests.filter(|request| request.path.contains("per-node/blobs/uploads/"));
        uploads.filter(|request| request.method == "PUT").count()
    };

    let before = (stored()?, uploads());
    let cost = fleet.measure(what, revision, edit)?;

    let nodes = fleet.nodes as f64;
    println!(
        "    per node: {:.2} blobs uploaded, and the registry grows by {:.0} bytes",
        (uploads() - before.1) as f64 / nodes,
        stored()?.saturating_sub(before.0) as f64 / nodes
    );
    Ok(cost)
}

/// Beside an edit of that node's pool, as the first node is told of each.
fn edit_one_value(fleet: &Fleet) -> Result<()> {
    let lab = &fleet.lab;
    let at_once = json!({"spec": {"settle": "0s"}});
    lab.api.patch("layeredpools", &pool_name(0), &at_once)?;
    lab.settle(&pool_name(0))?;

    let calls_before = lab.plane.calls()?.len();
    let of_value = Samples::of(9, |run| {
        let patch = json!({"spec": {"values": {"node-0": {"address": format!("fd01::{run}")}}}});
        fleet.time_until_told(|| lab.api.patch("nodeconfigs", "net", &patch).map(drop))
    })?;

    let mut writes = lab.plane.calls()?.split_off(calls_before);
    writes.retain(|call| call.is_write() && call.resource == "nodes");
    let written: BTreeSet<String> = writes.into_iter().map(|call| call.name).collect();
    ensure!(written.iter().eq(["node-0"]), "it wrote to {written:?}");

    let of_pool = Samples::of(3, |run| {
        fleet.time_until_told(|| fleet::edit_pool(&lab.api, 0, &run.to_string()))
    })?;

    row(
        "One node's value → that Node alone is told",
        &of_value,
        "an edit of its pool",
        &of_pool,
    );
    Ok(())
}
