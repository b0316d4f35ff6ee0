//! What the cluster's administrator does and sees: laminate's commands, and the objects of pool
//! `worker`. The steps act through this, and look at the host itself through `guest`.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::{guest, registry};
use crate::{
    Api, Run, Sandbox, annotation, base, files_config, holds, objects, require, wait_within,
};

/// For anything that the guest does. Software emulation is some twenty times slower than a machine.
pub const PATIENCE: Duration = Duration::from_mins(25);

pub const POOL: &str = "worker";

pub struct Admin {
    pub api: Api,
    pub sandbox: Sandbox,
}

impl Admin {
    /// The lab's own copy of the binary under test, laid out as `hack/image.sh` wants it.
    pub fn binary(&self) -> PathBuf {
        let platform = base::platform();
        let architecture = platform.trim_start_matches("linux/");
        let dist = self.sandbox.dir().join("dist");
        dist.join(architecture).join("laminate")
    }

    /// Any program, with the cluster's kubeconfig and trust in the registry.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>, args: &[&str]) -> Command {
        let mut command = self.sandbox.command(program);
        command.args(args);
        command.env("KUBECONFIG", self.sandbox.dir().join("kubeconfigs/admin"));
        command.env("SSL_CERT_FILE", registry::authority_file(&self.sandbox));
        command
    }

    pub fn laminate(&self, args: &[&str]) -> Command {
        self.command(self.binary(), args)
    }

    /// Runs a command of laminate's that waits for the pool, and lets it show its progress.
    pub fn follow(&self, args: &[&str]) -> Result<()> {
        let mut command = self.laminate(args);
        command.args(["--timeout", &format!("{}s", PATIENCE.as_secs())]);
        command.stdout(Stdio::null());

        ensure!(
            command.status()?.success(),
            "`laminate {}` failed",
            args.join(" ")
        );
        Ok(())
    }

    /// Waits until the pool has come to rest on its inputs, with the guest in service.
    pub fn settle(&self) -> Result<()> {
        self.follow(&["status", POOL, "--wait"])?;
        self.expect_guest_in_service()
    }

    pub fn expect_guest_in_service(&self) -> Result<()> {
        let node = self.guest_node()?;
        ensure!(holds(&node, "Ready"), "the guest is not Ready");
        ensure!(
            node["spec"]["unschedulable"].is_null(),
            "the guest is still cordoned"
        );
        Ok(())
    }

    pub fn guest_node(&self) -> Result<Value> {
        self.api.get("nodes", guest::NAME)
    }

    /// Why the guest's daemon says that it is not where it was sent, or null.
    pub fn guest_failure(&self) -> Result<Value> {
        let report = annotation(&self.guest_node()?, "laminate.dev/report");
        let mut report: Value = serde_json::from_str(&report)?;
        Ok(report["failure"].take())
    }

    /// Applies a MachineConfig of these files.
    pub fn write_files(&self, name: &str, files: &[(&str, &str)]) -> Result<()> {
        let config = files_config(name, POOL, files);
        self.api.apply("machineconfigs", &config)?;
        Ok(())
    }

    pub fn configure(&self, spec: Value) -> Result<()> {
        let patch = json!({"spec": spec});
        self.api.patch("layeredpools", POOL, &patch)?;
        Ok(())
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        let patch = json!({"spec": {"paused": is_paused}});
        self.api.patch("machineconfigpools", POOL, &patch)?;
        Ok(())
    }

    pub fn newest_revision(&self) -> Result<u64> {
        let history = self.laminate(&["history", POOL, "-o", "json"]).json()?;
        history[0]["revision"]
            .as_u64()
            .context("the pool has no revision")
    }

    /// The status of a revision: its `outcome` and `message`.
    pub fn revision_status(&self, number: u64) -> Result<Value> {
        let revisions = self.api.list("poolrevisions")?;
        let revision = revisions
            .iter()
            .find(|revision| revision["spec"]["revision"] == number)
            .with_context(|| format!("there is no revision {number}"))?;
        Ok(revision["status"].clone())
    }

    /// Waits until a revision has succeeded or failed, and returns its status.
    pub fn verdict(&self, number: u64) -> Result<Value> {
        self.wait_for_daemon(&format!("the verdict on revision {number}"), || {
            let status = self.revision_status(number)?;
            ensure!(
                status["outcome"] == "Succeeded" || status["outcome"] == "Failed",
                "its status is {status}"
            );
            Ok(status)
        })
    }

    /// Calls `probe` until it succeeds, and gives up as soon as the daemon says that it cannot
    /// download or deploy.
    pub fn wait_for_daemon<T>(
        &self,
        what: &str,
        mut probe: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        // An outer error means "not yet", and an inner one ends the wait.
        wait_within(PATIENCE, what, || {
            let failure = self.guest_failure()?;
            if failure["kind"] == "Pull" || failure["kind"] == "Host" {
                return Ok(Err(anyhow!(
                    "while waiting for {what}, the daemon reported {failure}"
                )));
            }
            probe().map(Ok)
        })?
    }

    /// The pod on a node whose name has this prefix, unless it is being deleted.
    pub fn pod(&self, prefix: &str, node: &str) -> Result<Value> {
        let is_wanted = |pod: &Value| {
            objects::name(pod).starts_with(prefix)
                && pod["spec"]["nodeName"] == node
                && pod["metadata"]["deletionTimestamp"].is_null()
        };

        let pods = self.api.list("pods")?;
        pods.into_iter()
            .find(is_wanted)
            .with_context(|| format!("{node} has no pod {prefix}"))
    }

    pub fn wait_for_pod(&self, prefix: &str, node: &str) -> Result<()> {
        wait_within(PATIENCE, &format!("{prefix} to run on {node}"), || {
            require(holds(&self.pod(prefix, node)?, "Ready"), "it is not Ready")
        })
    }

    pub fn delete_daemon_pod(&self) -> Result<()> {
        let pod = self.pod("laminate-daemon", guest::NAME)?;
        self.api.delete("pods", objects::name(&pod))
    }
}
