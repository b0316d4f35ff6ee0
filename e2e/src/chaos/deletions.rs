//! The faults that delete one of laminate's objects.
//!
//! A running controller puts back whatever is deleted. A new one cannot know three of them: the
//! LayeredPool, the cluster key and the settings. It must then hold and say so, and the run plays
//! the administrator who reads that and restores the object.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Chaos;
use crate::objects::{self, text};
use crate::{condition, require, wait_for, wait_until};

const CLUSTER_KEY: &str = "laminate-cluster-key";
const SETTINGS: &str = "laminate-settings";

#[derive(Clone, Copy, Debug)]
pub(super) enum Victim {
    LayeredPool,
    ClusterKey,
    Settings,
    SealedSecrets,
    PoolRevision,
    ImageStream,
    BuildConfig,
    Lease,
}

const VICTIMS: [Victim; 8] = [
    Victim::LayeredPool,
    Victim::ClusterKey,
    Victim::Settings,
    Victim::SealedSecrets,
    Victim::PoolRevision,
    Victim::ImageStream,
    Victim::BuildConfig,
    Victim::Lease,
];

impl Victim {
    fn resource(self) -> &'static str {
        match self {
            Self::LayeredPool => "layeredpools",
            Self::ClusterKey => "secrets",
            Self::Settings | Self::SealedSecrets => "configmaps",
            Self::PoolRevision => "poolrevisions",
            Self::ImageStream => "imagestreams",
            Self::BuildConfig => "buildconfigs",
            Self::Lease => "leases",
        }
    }

    fn includes(self, name: &str) -> bool {
        match self {
            Self::ClusterKey => name == CLUSTER_KEY,
            Self::Settings => name == SETTINGS,
            Self::SealedSecrets => name.starts_with("worker-secrets-"),
            _ => true,
        }
    }

    /// Whether only a running controller, or a backup, knows what it held.
    fn is_irreplaceable(self) -> bool {
        matches!(self, Self::LayeredPool | Self::ClusterKey | Self::Settings)
    }
}

impl Chaos {
    pub(super) fn delete_object(&mut self) -> Result<()> {
        let victim = self.random.take(&mut VICTIMS.to_vec());
        let starts = self.lab.controller.starts();
        self.wait_for_leader()?;

        let deleted = self.delete_any(victim)?;
        if !victim.is_irreplaceable() {
            return Ok(());
        }

        // On a busy machine the controller can lose its Lease, and its memory, at any time.
        let _obstruction = self.lab.plane.exits.obstruct();
        wait_until("the controller to put it back", || {
            let has_restarted = self.lab.controller.starts() > starts;
            Ok(has_restarted || self.exists(victim, &deleted)?)
        })?;
        self.restore(victim, &deleted)
    }

    pub(super) fn delete_object_and_restart(&mut self) -> Result<()> {
        if self.victims.is_empty() {
            self.victims = VICTIMS.to_vec();
        }
        let victim = self.random.take(&mut self.victims);

        // It may have to put back what an earlier fault deleted, so that there is one to delete.
        self.wait_for_leader()?;
        wait_for("a victim", || self.candidates(victim))?;
        self.lab.controller.kill();
        let deleted = self.delete_any(victim)?;

        match victim {
            Victim::LayeredPool => {
                self.restart_into_hold(victim, &deleted, "machineconfigpools", "SettingsMissing")
            }
            Victim::ClusterKey => {
                self.restart_into_hold(victim, &deleted, "layeredpools", "ClusterKeyMissing")
            }
            Victim::Settings => self.restart_without_settings(&deleted),
            _ => self.lab.controller.start(),
        }
    }

    /// The controller must mark `resource` as degraded for `reason`, until the object is back.
    fn restart_into_hold(
        &self,
        victim: Victim,
        deleted: &Value,
        resource: &str,
        reason: &str,
    ) -> Result<()> {
        self.lab.controller.start()?;

        let message = self.wait_for_reason(resource, "Degraded", reason)?;
        let words = message.to_lowercase();
        let names_cure = words.contains("apply") || words.contains("restore");
        ensure!(names_cure, "{reason} names no cure: {message}");
        self.check_not_made_up(victim, deleted)?;

        self.restore(victim, deleted)?;
        wait_until(&format!("{reason} to end"), || {
            let pool = self.lab.api.get(resource, "worker")?;
            Ok(condition(&pool, "Degraded")["reason"] != reason)
        })
    }

    /// The controller must end with an error that names the ConfigMap.
    fn restart_without_settings(&self, deleted: &Value) -> Result<()> {
        let controller = &self.lab.controller;
        let is_complaint = |line: &&str| line.contains("ERROR") && line.contains(SETTINGS);
        let complaints = || controller.log().lines().filter(is_complaint).count();
        let before = complaints();

        let _obstruction = self.lab.plane.exits.obstruct();
        controller.start()?;
        wait_until("the controller's error", || Ok(complaints() > before))?;
        self.check_not_made_up(Victim::Settings, deleted)?;

        self.restore(Victim::Settings, deleted)?;
        self.wait_for_leader()
    }

    fn check_not_made_up(&self, victim: Victim, deleted: &Value) -> Result<()> {
        let exists = self.exists(victim, deleted)?;

        ensure!(!exists, "a controller that never saw {victim:?} made it up");
        Ok(())
    }

    /// Never empty.
    fn candidates(&self, victim: Victim) -> Result<Vec<Value>> {
        let mut objects = self.lab.api.list(victim.resource())?;
        objects.retain(|object| victim.includes(objects::name(object)));

        ensure!(!objects.is_empty(), "there is no {victim:?}");
        Ok(objects)
    }

    /// Returns the object as it was. One that laminate has just removed by itself does not count.
    fn delete_any(&mut self, victim: Victim) -> Result<Value> {
        wait_for("an object to delete", || {
            let mut candidates = self.candidates(victim)?;
            let object = self.random.take(&mut candidates);

            let name = objects::name(&object);
            self.lab.api.delete(victim.resource(), name)?;
            Ok(object)
        })
    }

    fn exists(&self, victim: Victim, object: &Value) -> Result<bool> {
        let name = objects::name(object);

        Ok(self.lab.api.find(victim.resource(), name)?.is_some())
    }

    /// Creates the object again, as from a backup, unless it is back already.
    fn restore(&self, victim: Victim, deleted: &Value) -> Result<()> {
        let mut backup = deleted.clone();
        backup["metadata"] = json!({
            "name": text(&deleted["metadata"]["name"]),
            "labels": deleted["metadata"]["labels"],
        });

        wait_for("the object to be back", || {
            if !self.exists(victim, deleted)? {
                self.lab.api.create(victim.resource(), &backup)?;
            }
            require(self.exists(victim, deleted)?, "it is gone again")
        })
    }
}
