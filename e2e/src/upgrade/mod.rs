//! `make e2e-upgrade`: a lab on the released binary is upgraded to the one under test, in the
//! middle of a rollout.
//!
//! It runs twice, with the controller first and with the daemons first. The rollout is a pinned
//! rollback, and every node has a pod that may not be evicted, so a node moves only when this run
//! lets it: one before the upgrade, one under the mixed pair, and one after. Those three downloaded
//! their image before the upgrade. So a fourth joins under the mixed pair, and must be granted its
//! secrets by one release and open them with the other.

mod admin;
mod checks;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Lab, Options, Process, Run, Sandbox, kubelet, objects, require, tools, wait_for};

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

fn wait_until_it_runs(process: &Process, binary: &Path) -> Result<()> {
    wait_for(&format!("{} to run", binary.display()), || {
        let pid = process.pid().context("the process is down")?;
        let running = fs::read_link(format!("/proc/{pid}/exe"))?;

        require(running == binary, "another program runs")
    })
}
