//! What the administrator does and sees.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::checks::check_files;
use super::{COLD_FILE, Contents, PINNED, SECRET_FILE, Upgrade};
use crate::node::Machine;
use crate::watch::is_cordoned_by_laminate;
use crate::{annotation, objects, wait_for, wait_until};

impl Upgrade {
    pub(super) fn declare(&self, contents: Contents) -> Result<()> {
        let files = [(SECRET_FILE, contents.secret), (COLD_FILE, contents.cold)];

        self.lab.write_files("50-app", &files)
    }

    pub(super) fn roll_out(&self, contents: Contents) -> Result<()> {
        self.declare(contents)?;
        self.lab.settle("worker")
    }

    /// Runs a pod on the node, under a PodDisruptionBudget of the node's name that allows nothing.
    pub(super) fn block_drain(&self, node: &str) -> Result<()> {
        let api = &self.lab.api;
        let labels = json!({"app": node});

        let pod = json!({
            "metadata": {"labels": labels},
            "spec": {
                "nodeSelector": {"kubernetes.io/hostname": node},
                "containers": [{"name": "app", "image": "app"}],
            },
        });
        let deployment = json!({
            "metadata": {"name": node},
            "spec": {"selector": {"matchLabels": labels}, "template": pod},
        });
        api.create("default/deployments", &deployment)?;

        let budget = json!({
            "metadata": {"name": node},
            "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}},
        });
        api.create("default/poddisruptionbudgets", &budget)?;

        wait_until("the budget to count its pod", || {
            let budget = api.get("default/poddisruptionbudgets", node)?;
            Ok(budget["status"]["currentHealthy"] == 1)
        })
    }

    /// Returns the name of a node that is cordoned, and that its budget keeps from being drained.
    pub(super) fn wait_for_blocked_node(&self) -> Result<String> {
        let api = &self.lab.api;

        wait_for("a node's drain", || {
            for budget in api.list("default/poddisruptionbudgets")? {
                let name = objects::name(&budget);
                if is_cordoned_by_laminate(&api.get("nodes", name)?) {
                    return Ok(name.to_owned());
                }
            }
            bail!("no node with a budget is cordoned")
        })
    }

    /// Waits until the node is in service on the pinned revision, and checks its files.
    pub(super) fn wait_until_done(&self, machine: &Machine) -> Result<()> {
        let pinned = self.lab.api.get("poolrevisions", "worker-3")?;

        wait_for(&format!("{} to be done", machine.name), || {
            let node = self.lab.api.get("nodes", &machine.name)?;
            let has_image = annotation(&node, "mco/currentImage") == pinned["spec"]["image"];

            let is_done = has_image && !is_cordoned_by_laminate(&node);
            ensure!(is_done, "it has {}", node["metadata"]["annotations"]);
            Ok(())
        })?;

        check_files(machine, PINNED)
    }

    pub(super) fn builds(&self) -> Result<Vec<Value>> {
        let builds = self.lab.api.list("builds")?;
        let uid = |build: &Value| build["metadata"]["uid"].clone();

        Ok(builds.iter().map(uid).collect())
    }
}
