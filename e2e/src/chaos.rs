//! Seeded faults during rollouts on the real lab, with the invariants checked after each round.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::proxy::{self, Verdict};
use crate::watch::NodeWatch;
use crate::{
    Lab, Options, Random, Registry, Run, Sandbox, annotation, lock, process, tools, wait_for,
};

pub const FAULTS: [&str; 12] = [
    "kill the controller",
    "kill a daemon",
    "cut a node's power",
    "restart the API server",
    "restart etcd",
    "expire watches",
    "fail the registry",
    "stall the registry",
    "cut transfers short",
    "fill a node's disk",
    "delete laminate's objects",
    "edit in a burst",
];
const FAULTS_PER_ROUND: usize = 6;
const SECRET: &str = "planted-secret";

struct Chaos {
    lab: Lab,
    registry: Registry,
    /// What goes wrong with the registry's next requests, one each.
    troubles: Arc<Mutex<Vec<Verdict>>>,
    random: Random,
    /// The contents of the live file and of the one that needs a reboot.
    versions: [usize; 2],
}

/// Injects at least `count` faults, each kind in turn in a shuffled order. Returns how many.
pub fn run(seed: u64, count: usize, say: &dyn Fn(&str)) -> Result<usize> {
    let mut chaos = Chaos::start(seed)?;
    let (watch, mut deck, mut injected) = (NodeWatch::start(&chaos.lab.api), Vec::new(), 0);
    while injected < count {
        let mut round = Vec::new();
        for _ in 0..FAULTS_PER_ROUND {
            if deck.is_empty() {
                deck = FAULTS.to_vec();
            }
            let fault = deck.swap_remove(chaos.random.below(deck.len()));
            chaos.edit()?;
            // Not a wait for anything: it spreads the faults over the steps of a rollout.
            std::thread::sleep(Duration::from_millis(chaos.random.below(1200) as u64));
            chaos.inject(fault).with_context(|| fault)?;
            round.push(fault);
        }
        injected += round.len();
        chaos.check(&watch).with_context(|| {
            format!(
                "seed {seed}, after: {}\n{}",
                round.join(", "),
                chaos.lab.logs()
            )
        })?;
        say(&format!(
            "{injected} faults, all invariants hold; last: {}",
            round.join(", ")
        ));
    }
    Ok(injected)
}

impl Chaos {
    fn start(seed: u64) -> Result<Self> {
        let (sandbox, troubles) = (Sandbox::new()?, Arc::<Mutex<Vec<Verdict>>>::default());
        let (registry, next) = (
            Registry::start_in(&sandbox, &json!({}))?,
            Arc::clone(&troubles),
        );
        let front = proxy::start(&sandbox, &registry.host, move |_| {
            lock(&next).pop().unwrap_or(Verdict::Pass)
        })?;
        let settings = json!({"registry": {"repository": format!("{front}/laminate")}});
        let lab = Lab::start(Options {
            settings,
            sandbox: Some(sandbox),
            ..Options::default()
        })?;
        let mut chaos = Self {
            lab,
            registry,
            troubles,
            random: Random(seed),
            versions: [0; 2],
        };
        chaos.edit()?;
        let rule = json!({"path": "/etc/live", "actions": [{"type": "None"}]});
        chaos
            .lab
            .take_over(json!({"disruption": {"files": [rule]}, "retention": {"revisions": 5}}))
            .map(|()| chaos)
    }

    fn edit(&mut self) -> Result<()> {
        self.versions[usize::from(self.random.below(3) == 0)] += 1;
        let [live, cold] = self.versions.map(|version| version.to_string());
        let files = [
            ("/etc/live", live.as_str()),
            ("/etc/cold", &cold),
            ("/var/lib/kubelet/config.json", &format!("{SECRET}{live}")),
        ];
        wait_for("the API server", || {
            self.lab.write_files("50-chaos", &files)
        })
    }

    fn inject(&mut self, fault: &str) -> Result<()> {
        let (lab, plane) = (&self.lab, &self.lab.plane);
        let node = lab.nodes().swap_remove(self.random.below(3));
        let trouble = |verdict: &dyn Fn() -> Verdict, count: usize| {
            lock(&self.troubles).extend((0..count).map(|_| verdict()))
        };
        match fault {
            "kill the controller" => lab.controller.interrupt(),
            "kill a daemon" => node.daemon.interrupt(),
            "cut a node's power" => node.reboot(false)?,
            "restart the API server" => plane
                .apiserver
                .restart()
                .and_then(|()| plane.wait_until_ready())?,
            "restart etcd" => plane
                .etcd
                .restart()
                .and_then(|()| plane.wait_until_ready())?,
            // A restarted API server has no history, so a watch that was frozen meanwhile is told that it is too old.
            "expire watches" => {
                let frozen = wait_for("the controller", || {
                    lab.controller.pid().context("it is down")
                })?
                .to_string();
                process::send("STOP", &frozen)?;
                let restarted = self
                    .edit()
                    .and_then(|()| self.lab.plane.apiserver.restart())
                    .and_then(|()| self.lab.plane.wait_until_ready());
                process::send("CONT", &frozen).and(restarted)?;
            }
            "fail the registry" => {
                trouble(&|| Verdict::Answer(500, String::new(), String::new()), 8)
            }
            "stall the registry" => trouble(&|| Verdict::Stall(Duration::from_secs(3)), 3),
            "cut transfers short" => trouble(&|| Verdict::Cut(100), 8),
            // For one edit, no file of the daemon's may grow: its writes fail as on a full disk.
            "fill a node's disk" => {
                let pid =
                    wait_for("the daemon", || node.daemon.pid().context("it is down"))?.to_string();
                let limit = |bytes: &str| {
                    tools::command("prlimit")
                        .args(["--pid", &pid, &format!("--fsize={bytes}:")])
                        .outcome()
                };
                limit("0").and_then(|_| self.edit())?;
                std::thread::sleep(Duration::from_millis(1500));
                limit("unlimited")?;
            }
            "delete laminate's objects" => {
                let kinds = [
                    "imagestreams",
                    "buildconfigs",
                    "layeredpools",
                    "leases",
                    "secrets",
                    "configmaps",
                    "poolrevisions",
                ];
                let kind = kinds[self.random.below(kinds.len())];
                // What only the running controller remembers is not taken while none runs.
                wait_for("a leader", || {
                    let is_observed =
                        lab.api.get("layeredpools", "worker")?["status"]["observedInputs"]
                            .is_string();
                    crate::require(is_observed && self.is_leading()?, "no controller leads")
                })?;
                let all = lab.api.list(kind)?;
                lab.api.delete(
                    kind,
                    crate::objects::name(&all[self.random.below(all.len())]),
                )?;
                let needed = [
                    ("layeredpools", "worker"),
                    ("secrets", "laminate-cluster-key"),
                    ("configmaps", "laminate-settings"),
                ];
                needed.iter().try_for_each(|(kind, name)| {
                    wait_for(name, || lab.api.get(kind, name).map(drop))
                })?;
            }
            _ => (0..8).try_for_each(|_| self.edit())?,
        }
        Ok(())
    }

    /// Whether the controller's present process has got as far as serving a pool.
    fn is_leading(&self) -> Result<bool> {
        Ok(crate::scrape(&self.lab.metrics)?.contains("laminate_pool_nodes{"))
    }

    fn check(&self, watch: &NodeWatch) -> Result<()> {
        let lab = &self.lab;
        // Once faults stop, the pool converges with no human step.
        wait_for("the pool to converge", || {
            lab.laminate(&["status", "worker", "--wait", "--timeout", "60s"])
                .run()
        })?;
        lock(&self.troubles).clear();
        let (history, seen) = (lab.history()?, watch.seen());
        ensure!(
            history.iter().all(|entry| entry["outcome"] != "Failed"),
            "a fault counted against a revision: {history:#?}"
        );
        ensure!(
            seen.most_cordoned <= 1 && seen.early_cordons.is_empty(),
            "the budget or the order of staging was broken: {seen:?}"
        );
        let image = &history[0]["image"];
        for machine in lab.nodes() {
            let node: Value = lab.api.get("nodes", &machine.name)?;
            ensure!(
                annotation(&node, "mco/currentImage") == *image
                    && node["spec"]["unschedulable"].is_null(),
                "{} is not done: {node}",
                machine.name
            );
            let found = ["/etc/live", "/etc/cold", "/var/lib/kubelet/config.json"]
                .map(|path| machine.text(path).unwrap_or_default());
            let [live, cold] = self.versions.map(|version| version.to_string());
            ensure!(
                found == [live.clone(), cold.clone(), format!("{SECRET}{live}")],
                "{} is done, and has {found:?}",
                machine.name
            );
            ensure!(
                machine.text("/usr/etc/cold") == Some(cold),
                "{} took a change that needs a reboot without one",
                machine.name
            );
            ensure!(
                !machine.daemon.log().contains(SECRET)
                    && !machine.daemon.log().contains("panicked"),
                "{}'s log has a secret or a panic",
                machine.name
            );
        }
        let planned = lab.laminate(&["plan", "worker", "-o", "json"]).json()?;
        ensure!(
            planned[0]["image"] == *image,
            "another process makes another digest of the same config: {planned}"
        );
        let blobs = tools::command("find")
            .arg(self.registry.storage())
            .args([
                "-name", "data", "-size", "-20k", "-exec", "gzip", "-cdf", "{}", "+",
            ])
            .outcome()?
            .stdout;
        let shown = lab
            .plane
            .kubectl(&["get", "-A", "-o", "json", "nodes,events,mcp,laminate"])
            .run()?
            + &fs::read_to_string(lab.controller.log_path())?;
        ensure!(
            !blobs.contains(SECRET) && !shown.contains(SECRET) && !shown.contains("panicked"),
            "a secret is readable, or the controller panicked"
        );
        Ok(())
    }
}
