//! What the administrator does and sees.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{CUSTOM, Cluster};
use crate::real_node::RealNode;
use crate::{Run, condition, files_config, objects, tools, wait_until};

impl Cluster {
    pub(super) fn laminate(&self, args: &[&str]) -> Result<Command> {
        Ok(self.plane.command(tools::laminate()?, args))
    }

    pub(super) fn kubectl(&self, args: &[&str]) -> Command {
        self.plane.kubectl(args)
    }

    pub(super) fn write_file(&self, text: &str) -> Result<()> {
        let config = files_config("50-a", "worker", &[("/etc/a", text)]);

        self.api.apply("machineconfigs", &config)?;
        Ok(())
    }

    pub(super) fn set_dockerfile(&self, text: &str) -> Result<()> {
        let patch = json!({"spec": {"source": {"dockerfile": text}}});

        self.api.patch("buildconfigs", CUSTOM, &patch)?;
        Ok(())
    }

    pub(super) fn set_paused(&self, is_paused: bool) -> Result<()> {
        let patch = json!({"spec": {"paused": is_paused}});

        self.api.patch("machineconfigpools", "worker", &patch)?;
        Ok(())
    }

    pub(super) fn kill_leader(&self) -> Result<()> {
        let mut delete = self.kubectl(&["delete", "pods"]);
        delete.args(["-l", "app.kubernetes.io/component=controller"]);
        delete.args(["--force", "--grace-period=0"]);

        delete.run()?;
        Ok(())
    }

    pub(super) fn settle(&self) -> Result<()> {
        let mut status = self.laminate(&["status", "worker", "--wait", "--timeout", "10m"])?;

        status.run()?;
        Ok(())
    }

    /// Waits until a condition of the LayeredPool has these words.
    pub(super) fn expect(&self, kind: &str, words: &str) -> Result<()> {
        wait_until(words, || {
            let pool = self.api.get("layeredpools", "worker")?;
            let message = objects::text(&condition(&pool, kind)["message"]);
            Ok(message.contains(words))
        })
    }

    pub(super) fn revision(&self) -> Result<Value> {
        let pool = self.api.get("layeredpools", "worker")?;

        Ok(pool["status"]["revision"].clone())
    }

    pub(super) fn build_log(&self) -> Result<String> {
        self.laminate(&["logs", "worker"])?.run()
    }

    pub(super) fn all_have(&self, path: &str, text: &str) -> Result<()> {
        for RealNode { machine, .. } in &self.nodes {
            let found = machine.text(path);
            let name = &machine.name;
            ensure!(
                found.as_deref() == Some(text),
                "{name}: {path} is {found:?}"
            );
        }
        Ok(())
    }

    /// For a failure's message.
    pub(super) fn overview(&self) -> String {
        let mut get = self.kubectl(&["get", "pods,builds.laminate.dev,lp", "-A", "-o", "wide"]);

        get.outcome().map(|got| got.stdout).unwrap_or_default()
    }
}
