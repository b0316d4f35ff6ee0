//! The kinds of fault, and how each is injected.
//!
//! Each returns once its cause is gone, or will go by itself; laminate may still be recovering when
//! the next one strikes. To add a kind, add it to [`Fault`] and [`FAULTS`], and keep the Makefile's
//! `FAULTS` a multiple of their number.

use std::fs;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{CONTROLLER, Chaos, DAEMON, LIVE_FILE};
use crate::node::Machine;
use crate::objects::{items, text};
use crate::proxy::Verdict;
use crate::{Process, Run, annotation, kubelet, lock, process, tools, wait_for, wait_until};

// How long faults last. The run sleeps for these, and waits for nothing by it.
const FULL_DISK: Duration = Duration::from_millis(1500);
/// Longer than the controller's pause between two looks for an MCO.
const REFUSAL: Duration = Duration::from_secs(4);
const PRESSURE: Duration = Duration::from_secs(2);
const STALL: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillController,
    KillDaemon,
    CutPower,
    /// A node goes down once it has an edit's files, cleanly or not, before its tool has staged them.
    RebootBeforeStaging,
    RestartApiServer,
    RestartEtcd,
    ExpireWatches,
    /// A rule of the controller's or the daemon's roles is gone for some seconds.
    ForbidCalls,
    /// One call of the controller or of a daemon is never answered.
    HangCall,
    FailRegistry,
    StallRegistry,
    CutTransfers,
    /// The registry loses laminate's repositories. The base stays.
    WipeRegistry,
    FillDisk,
    /// Every node reports DiskPressure or MemoryPressure.
    NodePressure,
    /// One of laminate's objects is deleted under the running controller.
    DeleteObject,
    /// One is deleted while no controller runs, so that none remembers it.
    DeleteObjectAndRestart,
    EditInBurst,
}

pub const FAULTS: [Fault; 18] = [
    Fault::KillController,
    Fault::KillDaemon,
    Fault::CutPower,
    Fault::RebootBeforeStaging,
    Fault::RestartApiServer,
    Fault::RestartEtcd,
    Fault::ExpireWatches,
    Fault::ForbidCalls,
    Fault::HangCall,
    Fault::FailRegistry,
    Fault::StallRegistry,
    Fault::CutTransfers,
    Fault::WipeRegistry,
    Fault::FillDisk,
    Fault::NodePressure,
    Fault::DeleteObject,
    Fault::DeleteObjectAndRestart,
    Fault::EditInBurst,
];

/// One rule of one of laminate's roles.
struct Rule {
    /// `roles` or `clusterroles`.
    resource: &'static str,
    /// The name of the role, and of the ServiceAccount that has it.
    account: &'static str,
    all_rules: Vec<Value>,
    index: usize,
}

impl Chaos {
    pub(super) fn inject(&mut self, fault: Fault) -> Result<()> {
        let node = self.any_node();
        let plane = &self.lab.plane;

        match fault {
            Fault::KillController => self.lab.controller.interrupt(),
            Fault::KillDaemon => node.daemon.interrupt(),
            Fault::CutPower => node.reboot(false)?,
            Fault::RebootBeforeStaging => self.reboot_before_staging(&node)?,
            Fault::RestartApiServer => plane.restart(&plane.apiserver)?,
            Fault::RestartEtcd => plane.restart(&plane.etcd)?,
            Fault::ExpireWatches => self.expire_watches()?,
            Fault::ForbidCalls => self.forbid_calls(&node)?,
            Fault::HangCall => self.hang_call(&node)?,
            Fault::FailRegistry => {
                self.trouble_registry(8, Verdict::Answer(500, String::new(), String::new()));
            }
            Fault::StallRegistry => self.trouble_registry(3, Verdict::Stall(STALL)),
            Fault::CutTransfers => self.trouble_registry(8, Verdict::Cut(100)),
            Fault::WipeRegistry => self.wipe_registry()?,
            Fault::FillDisk => self.fill_disk(&node)?,
            Fault::NodePressure => self.put_nodes_under_pressure()?,
            Fault::DeleteObject => self.delete_object()?,
            Fault::DeleteObjectAndRestart => self.delete_object_and_restart()?,
            Fault::EditInBurst => {
                for _ in 0..8 {
                    self.edit()?;
                }
            }
        }
        Ok(())
    }

    fn any_node(&mut self) -> Arc<Machine> {
        self.random.take(&mut self.lab.nodes())
    }

    /// The controller's process, or the daemon's on this node.
    fn process_of<'a>(&'a self, account: &str, node: &'a Machine) -> &'a Process {
        match account {
            CONTROLLER => &self.lab.controller,
            _ => &node.daemon,
        }
    }

    fn reboot_before_staging(&mut self, node: &Machine) -> Result<()> {
        self.converge()?;
        self.edit_live_files()?;

        let text = self.live_edits.to_string();
        wait_until("the live write", || {
            Ok(node.text(LIVE_FILE).as_ref() == Some(&text))
        })?;

        node.reboot(self.random.one_in(3))
    }

    /// A restarted API server has no history, so it tells a watch that was frozen meanwhile that
    /// it is too old.
    fn expire_watches(&mut self) -> Result<()> {
        let controller = wait_for_pid(&self.lab.controller)?;
        process::send("STOP", &controller)?;

        self.edit()?;
        self.lab.plane.restart(&self.lab.plane.apiserver)?;

        process::send("CONT", &controller)
    }

    fn forbid_calls(&mut self, node: &Machine) -> Result<()> {
        let rule = self.any_rule()?;
        let mut other_rules = rule.all_rules.clone();
        other_rules.remove(rule.index);

        let _obstruction = self.lab.plane.exits.obstruct();
        self.set_rules(&rule, &other_rules)?;

        // Only a process that is starting asks to list and to watch.
        if self.random.one_in(2) {
            self.process_of(rule.account, node).interrupt();
        }
        self.edit()?;

        if rule.is_for_finding_mco() {
            self.wait_for_reason("layeredpools", "InProgress", "Undecided")?;
        }
        thread::sleep(REFUSAL);

        self.set_rules(&rule, &rule.all_rules)
    }

    fn any_rule(&mut self) -> Result<Rule> {
        let mut rules = Vec::new();
        for resource in ["clusterroles", "roles"] {
            for account in [CONTROLLER, DAEMON] {
                let role = wait_for("the API server", || self.lab.api.get(resource, account))?;
                let all_rules = items(&role["rules"]);

                rules.extend((0..all_rules.len()).map(|index| Rule {
                    resource,
                    account,
                    all_rules: all_rules.to_vec(),
                    index,
                }));
            }
        }

        // A wrong guess about the MCO does the most harm, so its few rules get more than a share.
        if self.random.one_in(4) {
            rules.retain(Rule::is_for_finding_mco);
        }
        ensure!(!rules.is_empty(), "no role has such a rule");
        Ok(self.random.take(&mut rules))
    }

    fn set_rules(&self, rule: &Rule, rules: &[Value]) -> Result<()> {
        let patch = json!({"rules": rules});

        wait_for("the API server", || {
            self.lab.api.patch(rule.resource, rule.account, &patch)
        })?;
        Ok(())
    }

    /// Returns once a call hangs. That its caller gives up is checked at the end of the round.
    fn hang_call(&mut self, node: &Machine) -> Result<()> {
        let account = self.random.take(&mut vec![CONTROLLER, DAEMON]);
        let spared_writes = self.random.below(3);

        let obstruction = self.lab.plane.exits.obstruct();
        let relay = self.lab.plane.relay(account)?;
        relay.arm(spared_writes, obstruction);

        // Either gives the victim a reason to call.
        if self.is_at_rest {
            self.process_of(account, node).interrupt();
        } else {
            self.edit()?;
        }

        let relay = self.lab.plane.relay(account)?;
        wait_until("a call to hang", || Ok(!relay.is_armed()))
    }

    fn trouble_registry(&self, requests: usize, verdict: Verdict) {
        lock(&self.troubles).extend(vec![verdict; requests]);
    }

    /// The blobs stay on disk, where no request finds them and the search for secrets still does.
    fn wipe_registry(&self) -> Result<()> {
        let storage = self.registry.storage();
        let repositories = storage.join("docker/registry/v2/repositories/laminate");
        wait_until("a repository", || Ok(repositories.exists()))?;

        // In one step, since an upload may be adding files.
        let bin = tempfile::tempdir_in(self.lab.sandbox.dir())?;
        Ok(fs::rename(repositories, bin.path().join("wiped"))?)
    }

    /// For one edit, no file of the daemon's may grow: its writes fail as on a full disk.
    fn fill_disk(&mut self, node: &Machine) -> Result<()> {
        let daemon = wait_for_pid(&node.daemon)?;

        limit_file_size(&daemon, "0")?;
        self.edit()?;
        thread::sleep(FULL_DISK);
        limit_file_size(&daemon, "unlimited")
    }

    /// It lasts until every node could be drained, which the budget must then prevent.
    fn put_nodes_under_pressure(&mut self) -> Result<()> {
        let kind = self
            .random
            .take(&mut vec!["DiskPressure", "MemoryPressure"]);
        self.set_on_all_nodes(kind, "True")?;

        if !self.is_at_rest {
            let earlier = wait_for("the pool's image", || self.target_image())?;
            self.edit_cold_file()?;
            self.wait_until_all_have_staged_after(&earlier)?;
        }
        thread::sleep(PRESSURE);

        self.set_on_all_nodes(kind, "False")
    }

    fn set_on_all_nodes(&self, kind: &str, status: &str) -> Result<()> {
        for node in self.lab.nodes() {
            wait_for("the Node to take the condition", || {
                kubelet::set_condition(&self.lab.api, &node.name, kind, status)
            })?;
        }
        Ok(())
    }

    fn wait_until_all_have_staged_after(&self, earlier: &str) -> Result<()> {
        wait_for("every node to download the edit", || {
            let target = self.target_image()?;
            ensure!(target != earlier, "there is no new image");

            for node in self.lab.api.list("nodes")? {
                let staged = annotation(&node, "laminate.dev/stagedImage");
                ensure!(staged == target, "one has {staged:?}");
            }
            Ok(())
        })
    }
}

impl Rule {
    /// Such rules name the MCO's objects, which are called `machine-config…`.
    fn is_for_finding_mco(&self) -> bool {
        let mut names = items(&self.all_rules[self.index]["resourceNames"]).iter();

        self.account == CONTROLLER && names.any(|name| text(name).starts_with("machine-config"))
    }
}

fn wait_for_pid(process: &Process) -> Result<String> {
    let pid = wait_for("a process", || process.pid().context("it is down"))?;

    Ok(pid.to_string())
}

/// Does nothing if the process has gone with a reboot.
fn limit_file_size(pid: &str, bytes: &str) -> Result<()> {
    let mut prlimit = tools::command("prlimit");
    prlimit.args(["--pid", pid, &format!("--fsize={bytes}:")]);

    prlimit.outcome()?;
    Ok(())
}
