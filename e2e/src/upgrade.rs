//! `make e2e-upgrade`: a lab on the released binary is upgraded to the one under test, in the
//! middle of a rollout.
//!
//! It runs twice, with the controller first and with the daemons first. The rollout is a pinned
//! rollback, and every node has a pod that may not be evicted, so a node moves only when this run
//! lets it: one before the upgrade, one under the mixed pair, and one after. Those three downloaded
//! their image before the upgrade. So a fourth joins under the mixed pair, and must be granted its
//! secrets by one release and open them with the other.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::node::Machine;
use crate::watch::is_cordoned_by_laminate;
use crate::{
    Lab, Options, Process, Run, Sandbox, annotation, kubelet, objects, require, tools, wait_for,
    wait_until,
};

/// Secret by `spec.secretPaths`, and applied live.
const SECRET_FILE: &str = "/etc/app/key";
/// It has no rule, so a change to it drains and reboots.
const COLD_FILE: &str = "/etc/cold";
const BUILT_FILE: &str = "/usr/share/greeting";
const LATE_NODE: &str = "node-4";

/// What a revision puts on a node.
#[derive(Clone, Copy)]
struct Contents {
    secret: &'static str,
    cold: &'static str,
}

/// Of revisions 1 and 2. The second adds the build.
const FIRST: Contents = Contents {
    secret: "first-secret",
    cold: "1",
};
/// Of revision 3, and of revision 5, which is the rollback to it.
const PINNED: Contents = Contents {
    secret: "second-secret",
    cold: "1",
};
/// Of revision 4. The MachineConfig says this throughout the upgrade.
const DECLARED: Contents = Contents {
    secret: "third-secret",
    cold: "2",
};
const EDITED: Contents = Contents {
    secret: "fourth-secret",
    cold: "2",
};

#[derive(Clone, Copy, Debug)]
enum Part {
    Controller,
    Daemons,
}

struct Upgrade {
    lab: Lab,
    released: PathBuf,
    new: PathBuf,
}

/// The cluster as the released binary left it.
struct Before {
    history: Vec<Value>,
    /// The uid of each Build.
    builds: Vec<Value>,
}

pub fn run(released: &Path, say: &dyn Fn(&str)) -> Result<()> {
    let orders = [
        [Part::Controller, Part::Daemons],
        [Part::Daemons, Part::Controller],
    ];

    for [first, second] in orders {
        say(&format!("== {first:?} first"));

        let upgrade = Upgrade::start(released)?;
        let outcome = upgrade.story(first, second, say);
        let outcome = outcome.with_context(|| upgrade.lab.logs());
        upgrade.lab.conclude(outcome)?;
    }
    Ok(())
}

/// The steps.
impl Upgrade {
    fn start(released: &Path) -> Result<Self> {
        let released = released
            .canonicalize()
            .with_context(|| format!("looking for {}", released.display()))?;
        let new = tools::laminate()?.canonicalize()?;
        ensure!(released != new, "the released binary is the one under test");

        let sandbox = Sandbox::new()?;
        sandbox.use_binary(&released);
        let lab = Lab::start(Options {
            sandbox: Some(sandbox),
            ..Options::default()
        })?;

        Ok(Self { lab, released, new })
    }

    fn story(&self, first: Part, second: Part, say: &dyn Fn(&str)) -> Result<()> {
        self.make_history()?;
        let before = self.begin_pinned_rollout()?;
        say("The release has made five revisions, and has moved one node to the pinned one.");

        self.lab.sandbox.use_binary(&self.new);
        self.lab.laminate(&["install", "--no-wait"]).run()?;
        self.replace(first)?;
        self.add_late_node(first)?;
        self.move_one_node()?;
        self.check_nothing_new(&before)?;
        say("The mixed pair has moved a second node, and has given a new one its secrets.");

        self.replace(second)?;
        self.move_one_node()?;
        self.lab.settle("worker")?;
        self.check_nothing_new(&before)?;
        self.check_finished_rollout()?;
        say("The rollout has finished, with no other revision, Build or reboot.");

        self.lab
            .laminate(&["rollback", "worker", "--to", "2"])
            .run()?;
        self.check_return(&before, 2, FIRST)?;
        say("A rollback has brought back a secret that the release had sealed.");

        self.lab.laminate(&["resume", "worker"]).run()?;
        self.check_return(&before, 4, DECLARED)?;
        say("Without the pin, the same inputs give the image that the release had made.");

        self.roll_out(EDITED)?;
        self.all_have(EDITED)?;
        self.check_history_is_whole(&before, 3)?;
        self.check_no_new_build(&before)?;
        say("An edit has reached every node, and the history is whole.");

        self.recreate_pool()?;
        self.check_history_is_whole(&before, 3)?;
        self.check_no_new_build(&before)?;
        say("What the release had made has outlived its pool.");
        Ok(())
    }

    /// In the foreground, so that whatever the pool owns is gone before it is.
    fn recreate_pool(&self) -> Result<()> {
        let lab = &self.lab;
        let boots = || Vec::from_iter(lab.nodes().iter().map(|node| node.boots()));
        let config_maps = || anyhow::Ok(lab.api.list("configmaps")?.len());
        let before = (boots(), config_maps()?);

        let delete = ["delete", "mcp", "worker", "--cascade=foreground"];
        lab.plane.kubectl(&delete).run()?;
        lab.api
            .create("machineconfigpools", &objects::pool("worker"))?;
        lab.laminate(&["enable", "worker"]).run()?;
        lab.settle("worker")?;

        let after = (boots(), config_maps()?);
        ensure!(
            after == before,
            "boots and ConfigMaps were {before:?}, and are {after:?}"
        );
        Ok(())
    }

    /// Makes revisions 1 to 4, three of which reboot.
    fn make_history(&self) -> Result<()> {
        self.declare(FIRST)?;
        self.lab.take_over(json!({
            "secretPaths": [SECRET_FILE],
            "disruption": objects::no_action_for(SECRET_FILE),
        }))?;

        let dockerfile = format!("RUN echo built > {BUILT_FILE}");
        self.lab.set_dockerfile(&dockerfile)?;
        self.lab.settle("worker")?;

        self.roll_out(PINNED)?;
        self.roll_out(DECLARED)?;
        self.all_have(DECLARED)
    }

    /// Returns with one node done, one in its drain, and one waiting.
    fn begin_pinned_rollout(&self) -> Result<Before> {
        for node in self.lab.nodes() {
            self.block_drain(&node.name)?;
        }

        self.lab
            .laminate(&["rollback", "worker", "--to", "3"])
            .run()?;
        self.move_one_node()?;
        self.wait_for_blocked_node()?;

        let before = Before {
            history: self.lab.history()?,
            builds: self.builds()?,
        };
        ensure!(before.history.len() == 5, "{:#?}", before.history);
        ensure!(before.history[0]["outcome"] == "RollingOut");
        ensure!(before.builds.len() == 1);
        Ok(before)
    }

    /// The old processes are killed, since the release may panic on SIGTERM.
    fn replace(&self, part: Part) -> Result<()> {
        match part {
            Part::Controller => {
                self.lab.replace_controller()?;
                wait_until_it_runs(&self.lab.controller, &self.new)
            }
            Part::Daemons => {
                for node in self.lab.nodes() {
                    node.replace_daemon(&self.lab.plane)?;
                    wait_until_it_runs(&node.daemon, &self.new)?;
                }
                Ok(())
            }
        }
    }

    /// Adds a node whose daemon is of the same release as the others, and waits until it is done.
    fn add_late_node(&self, upgraded: Part) -> Result<()> {
        let binary = match upgraded {
            Part::Controller => &self.released,
            Part::Daemons => &self.new,
        };
        self.lab.sandbox.use_binary(binary);
        let node = self.lab.add_node(&kubelet::node(LATE_NODE))?;
        self.lab.sandbox.use_binary(&self.new);
        wait_until_it_runs(&node.daemon, binary)?;

        // Both other nodes may be stuck in their drains, and each then uses up budget.
        let room = json!({"spec": {"maxUnavailable": 3}});
        self.lab.api.patch("machineconfigpools", "worker", &room)?;

        self.wait_until_done(&node)
    }

    /// Lets one blocked node be drained, and waits until it is done.
    fn move_one_node(&self) -> Result<()> {
        let name = self.wait_for_blocked_node()?;
        self.lab.api.delete("default/poddisruptionbudgets", &name)?;

        let nodes = self.lab.nodes();
        let node = nodes.iter().find(|node| node.name == name);
        self.wait_until_done(node.context("that node is not the lab's")?)
    }
}

/// The checks.
impl Upgrade {
    fn check_nothing_new(&self, before: &Before) -> Result<()> {
        self.check_history_is_whole(before, 0)?;
        self.check_no_new_build(before)
    }

    /// Each entry still says all that the release said of it, and only `added` have been added.
    fn check_history_is_whole(&self, before: &Before, added: usize) -> Result<()> {
        let history = self.lab.history()?;
        let expected = before.history.len() + added;
        ensure!(history.len() == expected, "the history is {history:#?}");

        for (old, new) in before.history.iter().zip(&history[added..]) {
            let mut old = old.as_object().context("an entry is no object")?.clone();
            if added > 0 {
                old.remove("current");
            }
            if old["outcome"] == "RollingOut" {
                for progress in ["outcome", "finishedAt", "message"] {
                    old.remove(progress);
                }
            }

            for (field, value) in &old {
                let is_same = new.get(field) == Some(value);
                ensure!(is_same, "{field} was {value}, and the entry is now {new:#}");
            }
        }
        Ok(())
    }

    fn check_no_new_build(&self, before: &Before) -> Result<()> {
        let builds = self.builds()?;

        ensure!(builds == before.builds, "the Builds are now {builds:?}");
        Ok(())
    }

    fn check_finished_rollout(&self) -> Result<()> {
        let newest = &self.lab.history()?[0];
        ensure!(newest["outcome"] == "Succeeded", "{newest:#}");
        self.all_have(PINNED)?;

        for node in self.lab.nodes() {
            // Its first boot, and one for each of revisions 1, 2, 4 and 5 that it was there for.
            let expected = if node.name == LATE_NODE { 2 } else { 5 };
            let boots = node.boots();
            ensure!(boots == expected, "{} has booted {boots} times", node.name);
        }
        Ok(())
    }

    /// Waits for the pool, which must come to rest on the very image of this old revision.
    fn check_return(&self, before: &Before, revision: u64, contents: Contents) -> Result<()> {
        self.lab.settle("worker")?;

        let mut old_entries = before.history.iter();
        let old = old_entries.find(|entry| entry["revision"] == revision);
        let old = old.context("there was no such revision")?;

        let newest = &self.lab.history()?[0];
        ensure!(
            newest["image"] == old["image"],
            "{newest:#}\nis not {old:#}"
        );
        self.all_have(contents)
    }

    fn all_have(&self, contents: Contents) -> Result<()> {
        for node in self.lab.nodes() {
            check_files(&node, contents)?;
        }
        Ok(())
    }
}

/// What the administrator does and sees.
impl Upgrade {
    fn declare(&self, contents: Contents) -> Result<()> {
        let files = [(SECRET_FILE, contents.secret), (COLD_FILE, contents.cold)];

        self.lab.write_files("50-app", &files)
    }

    fn roll_out(&self, contents: Contents) -> Result<()> {
        self.declare(contents)?;
        self.lab.settle("worker")
    }

    /// Runs a pod on the node, under a PodDisruptionBudget of the node's name that allows nothing.
    fn block_drain(&self, node: &str) -> Result<()> {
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
    fn wait_for_blocked_node(&self) -> Result<String> {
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
    fn wait_until_done(&self, machine: &Machine) -> Result<()> {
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

    fn builds(&self) -> Result<Vec<Value>> {
        let builds = self.lab.api.list("builds")?;
        let uid = |build: &Value| build["metadata"]["uid"].clone();

        Ok(builds.iter().map(uid).collect())
    }
}

fn check_files(node: &Machine, contents: Contents) -> Result<()> {
    let files = [
        (SECRET_FILE, contents.secret),
        (COLD_FILE, contents.cold),
        (BUILT_FILE, "built\n"),
    ];

    for (path, wanted) in files {
        let found = node.text(path);
        if found.as_deref() != Some(wanted) {
            bail!("{path} on {} is {found:?}, not {wanted:?}", node.name);
        }
    }
    Ok(())
}

fn wait_until_it_runs(process: &Process, binary: &Path) -> Result<()> {
    wait_for(&format!("{} to run", binary.display()), || {
        let pid = process.pid().context("the process is down")?;
        let running = fs::read_link(format!("/proc/{pid}/exe"))?;

        require(running == binary, "another program runs")
    })
}
