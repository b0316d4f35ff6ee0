//! The second story of `make demo`: a bad edit that leaves nodes Ready stops in staging.
//!
//! Pool `worker` stands for production. Its nodes are the lab's own, and two more are added for
//! pool `staging`, which selects the same configs.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Story;
use crate::objects::{self, MCO, text};
use crate::prometheus::{Prometheus, SERVICE_CONFIG};
use crate::watch::NodeWatch;
use crate::{Lab, Run, kubelet, wait_until};

const GOOD: &str = "workers 4\n";
const BAD: &str = "workers typo\n";

/// The lab's pool must not be layered yet. Returns the Prometheus that the pools' settings name.
pub fn tell(lab: &Lab, say: &dyn Fn(&str)) -> Result<Prometheus> {
    let story = Story { lab, say };

    lab.conclude(tell_steps(&story))
}

fn tell_steps(story: &Story<'_>) -> Result<Prometheus> {
    story.heading("7. Production comes after staging, and staging checks each node for alerts.");
    let prometheus = set_up(story)?;
    let watch = NodeWatch::start(&story.lab.api);

    story.heading("8. A bad edit leaves its first node Ready, and fires an alert.");
    apply_bad_edit(story)?;

    story.heading("9. Staging has gone back by itself, and production never began.");
    read_what_happened(story, &watch)?;
    Ok(prometheus)
}

fn set_up(story: &Story<'_>) -> Result<Prometheus> {
    let lab = story.lab;
    add_staging(lab)?;
    let prometheus = Prometheus::start(lab)?;
    lab.write_files("50-web", &[(SERVICE_CONFIG, GOOD)])?;

    for pool in ["staging", "worker"] {
        let spec = json!({"settle": "0s", "disruption": objects::no_action_for(SERVICE_CONFIG)});
        lab.api
            .create("layeredpools", &objects::layered_pool(pool, spec))?;
        lab.laminate(&["enable", pool]).run()?;
    }
    lab.settle("staging")?;
    lab.settle("worker")?;

    let mut check = prometheus.probe("errors", r#"ALERTS{alertname="WebErrors",node="$node"}"#);
    check["for"] = json!("10s");
    let settings = [
        ("staging", json!({"checks": [check], "nodeTimeout": "12s"})),
        (
            "worker",
            json!({"after": {"pool": "staging", "soak": "5s"}}),
        ),
    ];

    for (pool, rollout) in settings {
        let patch = json!({"spec": {"rollout": rollout}}).to_string();
        let args = ["patch", "layeredpool", pool, "--type=merge", "-p", &patch];
        story.show(lab.plane.kubectl(&args))?;
    }
    Ok(prometheus)
}

fn add_staging(lab: &Lab) -> Result<()> {
    let mut pool = objects::pool("staging");
    let roles =
        json!({"key": format!("{MCO}/role"), "operator": "In", "values": ["worker", "staging"]});
    pool["spec"]["machineConfigSelector"] = json!({"matchExpressions": [roles]});
    lab.api.create("machineconfigpools", &pool)?;

    for name in ["staging-1", "staging-2"] {
        let mut node = kubelet::node(name);
        node["metadata"]["labels"]["node-role.kubernetes.io/staging"] = json!("");
        lab.add_node(&node)?;
    }
    Ok(())
}

fn apply_bad_edit(story: &Story<'_>) -> Result<()> {
    let lab = story.lab;
    lab.write_files("50-web", &[(SERVICE_CONFIG, BAD)])?;

    wait_for_state(lab, "staging", "WebErrors")?;
    story.laminate(&["status"])?;

    wait_for_state(lab, "worker", "its revision 2 failed")?;
    wait_until("staging to be back", || {
        Ok(lab.api.get("poolrevisions", "staging-3")?["status"]["outcome"] == "Succeeded")
    })
}

fn read_what_happened(story: &Story<'_>, watch: &NodeWatch) -> Result<()> {
    let history = story.laminate(&["history", "staging"])?;
    ensure!(history.contains(r#"check errors failed: ALERTS{alertname="WebErrors""#));
    story.laminate(&["status", "worker"])?;
    story.all_have(SERVICE_CONFIG, Some(GOOD))?;

    let permitted = watch.seen().permitted;
    for (revision, nodes) in [("staging-2", 1), ("worker-2", 0)] {
        let bad = story.lab.api.get("poolrevisions", revision)?;
        let reached = permitted.get(text(&bad["spec"]["image"]));

        let count = reached.map_or(0, |reached| reached.len());
        ensure!(count == nodes, "{revision} has reached {reached:?}");
    }
    Ok(())
}

fn wait_for_state(lab: &Lab, pool: &str, words: &str) -> Result<()> {
    wait_until(words, || {
        let layered = lab.api.get("layeredpools", pool)?;

        Ok(text(&objects::condition(&layered, "InProgress")["message"]).contains(words))
    })
}
