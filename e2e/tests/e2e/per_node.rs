//! NodeConfigs: variants, their secrets, and what the commands say of them.

use anyhow::Result;
use laminate_e2e::objects::{self, node_config, text};
use laminate_e2e::{Lab, Run, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, live};

const ADDRESS: &str = "/etc/net/address";
const KEY: &str = "/etc/net/key";
const VARIANTS: &str = "laminate/worker-mco-content-per-node";

fn network(addresses: [&str; 2]) -> Value {
    node_config(
        "net",
        json!({
            "nodeSelector": {"matchLabels": {"rack": "r1"}},
            "values": {"node-1": {"address": addresses[0]}, "node-2": {"address": addresses[1]}},
            "templates": [{"path": ADDRESS, "text": "{{ node.labels.rack }} {{ values.address }}\n"}],
            "secrets": [{"path": KEY, "secret": "keys"}],
        }),
    )
}

fn set_keys(lab: &Lab, keys: Value) -> Result<()> {
    lab.api
        .apply("secrets", &objects::secret("keys", keys))
        .map(drop)
}

fn set_rack(lab: &Lab, node: &str, rack: Value) -> Result<()> {
    let patch = json!({"metadata": {"labels": {"rack": rack}}});

    lab.api.patch("nodes", node, &patch).map(drop)
}

fn on_nodes(lab: &Lab, path: &str) -> Vec<String> {
    let nodes = lab.nodes();

    nodes
        .iter()
        .map(|node| node.text(path).unwrap_or_default())
        .collect()
}

#[test]
fn nodes_get_content_of_their_own() -> Result<()> {
    let lab = Lab::with_nodes(3)?;
    lab.take_over(live(&["/etc/net", "/etc/a"]))?;

    a_template_and_a_secret_arrive_live(&lab)?;
    a_daemon_can_open_only_its_own_secrets(&lab)?;
    one_nodes_edit_is_previewed_and_touches_no_other(&lab)?;
    a_pool_edit_uploads_no_layer_of_a_node(&lab)?;
    a_rollback_makes_the_variants_again_with_their_secrets(&lab)?;
    a_relabelled_node_is_named_until_it_has_its_value(&lab)?;
    kernel_arguments_reboot_one_node_and_go_with_their_config(&lab)
}

fn a_template_and_a_secret_arrive_live(lab: &Lab) -> Result<()> {
    let nobody = lab.api.apply("nodeconfigs", &node_config("net", json!({})));
    assert_has(
        &format!("{:#}", nobody.unwrap_err()),
        "give it nodeNames or nodeSelector",
    );

    set_keys(lab, json!({"node-1": "hunter-1", "node-2": "hunter-2"}))?;
    set_rack(lab, "node-1", json!("r1"))?;
    set_rack(lab, "node-2", json!("r1"))?;
    lab.api
        .apply("nodeconfigs", &network(["10.0.0.1", "10.0.0.2"]))?;
    lab.settle("worker")?;

    assert_eq!(
        on_nodes(lab, ADDRESS),
        ["r1 10.0.0.1\n", "r1 10.0.0.2\n", ""]
    );
    assert_eq!(on_nodes(lab, KEY), ["hunter-1", "hunter-2", ""]);
    assert!(lab.nodes().iter().all(|node| node.boots() == 2));

    let history = lab.history()?;
    assert_eq!(history[0]["cause"], "added NodeConfig net");
    assert_eq!(history[0]["disruption"], "Live");
    assert_eq!(history[0]["image"], history[1]["image"]);

    let status = lab.laminate(&["status", "worker", "-o", "json"]).json()?;
    let nodes = &status[0]["nodes"];
    assert_has(text(&nodes[0]["variant"]), VARIANTS);
    assert!(nodes[2]["variant"].is_null());

    let found = lab
        .laminate(&["packages", "--find", "kernel", "-o", "json"])
        .json()?;
    assert_eq!(
        (&found[0]["revision"], &found[0]["nodes"]),
        (&json!(2), &json!(3))
    );

    lab.registry
        .crane(&["validate", "--remote", text(&nodes[0]["variant"])])
        .run()
        .map(drop)
}

fn a_daemon_can_open_only_its_own_secrets(lab: &Lab) -> Result<()> {
    let kubeconfig = lab
        .plane
        .account_kubeconfig("laminate-daemon", Some("node-1"))?;
    let as_daemon = |args: &[&str]| {
        let mut kubectl = lab.plane.kubectl(args);
        kubectl.arg("--kubeconfig").arg(&kubeconfig);
        kubectl
    };

    // While the pool is paused, each node's order keeps its secrets.
    crate::set_paused(lab, true)?;
    set_keys(lab, json!({"node-1": "hunter-3", "node-2": "hunter-4"}))?;
    let order_of = |node: &str| -> Result<Value> {
        Ok(serde_json::from_str(
            &lab.annotation(node, "laminate.dev/order")?,
        )?)
    };
    wait_until("node-2's new secret", || {
        Ok(order_of("node-2")?["own"]["secrets"].is_object())
    })?;

    assert_has(
        &as_daemon(&["get", "secret", "keys"]).refusal()?,
        "Forbidden",
    );
    assert_has(&as_daemon(&["get", "nodeconfigs"]).refusal()?, "Forbidden");
    let other_key = [
        "annotate",
        "--overwrite",
        "node",
        "node-2",
        "laminate.dev/report={}",
    ];
    assert_has(
        &as_daemon(&other_key).refusal()?,
        "only the Node that it runs on",
    );
    let readable = as_daemon(&["get", "nodes", "-o", "json"]).run()?;
    assert!(!readable.contains("hunter") && !readable.contains("aHVudGVy"));

    // Even with all that node-2 was given, node-1 cannot open it.
    lab.controller.kill();
    let stolen = json!({
        "laminate.dev/order": order_of("node-2")?.to_string(),
        "laminate.dev/stageImage": lab.annotation("node-2", "laminate.dev/stageImage")?,
    });
    crate::annotate(lab, "node-1", stolen)?;
    crate::wait_for_reason(lab, "are not for this node")?;

    lab.controller.start()?;
    crate::set_paused(lab, false)?;
    wait_until("the new secrets", || {
        Ok(on_nodes(lab, KEY) == ["hunter-3", "hunter-4", ""])
    })?;
    lab.settle("worker")?;

    assert_eq!(
        lab.history()?[0]["cause"],
        "changed a Secret of NodeConfig net"
    );
    assert!(!lab.logs().contains("hunter"));
    let mut search = laminate_e2e::tools::command("find");
    search
        .arg(lab.registry.storage())
        .args(["-name", "data", "-size", "-64k"]);
    let found = search.args([
        "-exec", "zgrep", "-l", "-e", "hunter", "-e", "aHVudGVy", "{}", ";",
    ]);
    assert_eq!(found.run()?, "");
    Ok(())
}

fn one_nodes_edit_is_previewed_and_touches_no_other(lab: &Lab) -> Result<()> {
    let edit = network(["10.0.0.1", "10.0.0.22"]);
    let file = lab.sandbox.write("net.json", edit.to_string())?;
    let plan = |more: &[&str]| {
        lab.laminate(&["plan", "worker", "-f"])
            .arg(&file)
            .args(more)
            .run()
    };

    let whole = plan(&[])?;
    assert_has(&whole, "1 node will apply it live");
    assert_has(&whole, "node-2");
    assert_has(&plan(&["--node", "node-2"])?, "+r1 10.0.0.22");
    assert!(!plan(&["--node", "node-1"])?.contains(ADDRESS));

    let calls_before = lab.plane.calls()?.len();
    lab.api.apply("nodeconfigs", &edit)?;
    lab.settle("worker")?;

    let mut writes = lab.plane.calls()?.split_off(calls_before);
    writes.retain(|call| call.is_write() && call.resource == "nodes");
    assert!(
        !writes.is_empty() && writes.iter().all(|call| call.name == "node-2"),
        "{writes:?}"
    );

    let diff = lab
        .laminate(&["diff", "worker", "--node", "node-2"])
        .run()?;
    assert_has(&diff, "-r1 10.0.0.2\n+r1 10.0.0.22");
    let blame = lab
        .laminate(&["blame", "worker", ADDRESS, "--node", "node-2"])
        .run()?;
    assert_has(&blame, "NodeConfig net");
    Ok(())
}

fn a_pool_edit_uploads_no_layer_of_a_node(lab: &Lab) -> Result<()> {
    let top_layer = || -> Result<Value> {
        let variant = lab.annotation("node-1", "mco/currentImage")?;
        let manifest = lab.registry.crane(&["manifest", &variant]).json()?;
        let layers = objects::items(&manifest["layers"]);

        Ok(layers[layers.len() - 1]["digest"].clone())
    };
    let layer = top_layer()?;
    let requests_before = lab.registry.requests().len();

    lab.controller.restart()?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.settle("worker")?;

    assert_eq!(on_nodes(lab, "/etc/a"), ["1"; 3]);
    assert_eq!(top_layer()?, layer);

    let hex = text(&layer).trim_start_matches("sha256:");
    let mut uploads = lab.registry.requests().split_off(requests_before);
    uploads.retain(|request| request.method == "PUT" && request.path.contains(hex));
    assert_eq!(uploads, []);
    Ok(())
}

fn a_rollback_makes_the_variants_again_with_their_secrets(lab: &Lab) -> Result<()> {
    let repository = lab.registry.reference(VARIANTS);
    wait_until("old variants to be collected", || {
        Ok(lab
            .registry
            .crane(&["ls", &repository])
            .run()?
            .lines()
            .count()
            <= 4)
    })?;

    lab.controller.restart()?;
    lab.laminate(&["rollback", "worker", "--to", "2"]).run()?;
    lab.settle("worker")?;

    assert_eq!(
        on_nodes(lab, ADDRESS),
        ["r1 10.0.0.1\n", "r1 10.0.0.2\n", ""]
    );
    assert_eq!(on_nodes(lab, KEY), ["hunter-1", "hunter-2", ""]);

    lab.laminate(&["resume", "worker"]).run()?;
    lab.settle("worker")
}

fn a_relabelled_node_is_named_until_it_has_its_value(lab: &Lab) -> Result<()> {
    let revisions = lab.history()?.len();

    set_rack(lab, "node-3", json!("r1"))?;
    let message = lab.expect("Degraded", "node-3: NodeConfig net: spec.templates[0].text")?;
    assert_has(&message, "values.address is undefined");

    set_rack(lab, "node-3", Value::Null)?;
    set_rack(lab, "node-2", json!("r2"))?;
    wait_until("node-2 to lose its content", || {
        Ok(lab.nodes()[1].text(KEY).is_none())
    })?;
    lab.settle("worker")?;

    assert_eq!(lab.history()?.len(), revisions);
    assert_eq!(
        lab.annotation("node-2", "mco/currentImage")?,
        lab.history()?[0]["image"]
    );
    Ok(())
}

fn kernel_arguments_reboot_one_node_and_go_with_their_config(lab: &Lab) -> Result<()> {
    let has_argument = || on_nodes(lab, "/proc/cmdline")[2].contains("isolcpus=2-7");
    let spec = json!({"nodeNames": ["node-3"], "kernelArguments": ["isolcpus=2-7"]});

    lab.api.apply("nodeconfigs", &node_config("cpus", spec))?;
    lab.settle("worker")?;
    assert!(has_argument());

    lab.api.delete("nodeconfigs", "cpus")?;
    lab.settle("worker")?;
    assert!(!has_argument());

    let boots: Vec<u32> = lab.nodes().iter().map(|node| node.boots()).collect();
    assert_eq!(boots, [2, 2, 4]);
    Ok(())
}

#[test]
fn with_no_cluster_the_nodes_among_the_files_are_checked_and_grouped() -> Result<()> {
    let sandbox = laminate_e2e::Sandbox::new()?;
    let node = |name: &str| {
        let metadata = json!({"name": name, "labels": {"rack": "r1"}});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    };
    let write = |name: &str, addresses: [&str; 2], nodes: &[&str]| {
        let mut items = vec![network(addresses)];
        items.extend(nodes.iter().map(|name| node(name)));

        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        sandbox.write(name, list.to_string())
    };
    let laminate = |args: &str| -> Result<std::process::Command> {
        let mut command = laminate_e2e::tools::command(laminate_e2e::tools::laminate()?);
        command.current_dir(sandbox.dir()).args(args.split(' '));
        Ok(command)
    };

    sandbox.write("pool.bu", "variant: fcos\nversion: 1.7.0\n")?;
    write("old.json", ["10.0.0.1", "10.0.0.2"], &["node-1", "node-2"])?;
    write("new.json", ["10.0.0.1", "10.0.0.22"], &["node-1", "node-2"])?;
    write("more.json", ["10.0.0.1", "10.0.0.2"], &["node-3"])?;

    let plan = "plan worker --before pool.bu old.json -f pool.bu new.json";
    let whole = laminate(plan)?.run()?;
    assert_has(&whole, "node-1 will not be disturbed");
    assert_has(&whole, "node-2 will drain and reboot");
    assert_has(&whole, "-r1 10.0.0.2\n+r1 10.0.0.22");
    assert_has(
        &laminate(&format!("{plan} --node node-1"))?.run()?,
        "No changes.",
    );

    assert_has(
        &laminate("render pool.bu new.json --node node-2")?.run()?,
        ADDRESS,
    );
    assert!(
        !laminate("render pool.bu new.json")?
            .run()?
            .contains(ADDRESS)
    );
    assert_has(
        &laminate("render pool.bu more.json")?.refusal()?,
        "node-3: NodeConfig net: spec.templates[0].text",
    );
    Ok(())
}
