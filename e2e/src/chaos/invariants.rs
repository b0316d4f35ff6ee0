//! What must hold whatever the faults were. `docs/proof.md` lists it.
//!
//! Two promises shape these checks. Unsure means hold: no fault by itself makes a revision, changes
//! or reboots a node, or publishes a secret. And nothing is silently ignored: what was declared is
//! on the nodes, or the status names it and the cure.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{COLD_FILE, CONFIG, Chaos, LIVE_FILE, SECRET};
use crate::node::Machine;
use crate::objects::{self, items, text};
use crate::watch::{NodeWatch, Observer};
use crate::{Run, annotation, condition, holds, lock, tools, wait_for, wait_until};

/// Every PoolRevision that has ever been seen, including those that are gone.
#[derive(Default)]
pub(super) struct Revisions {
    /// Their specs, by uid.
    specs: BTreeMap<String, Value>,
}

impl Observer for Revisions {
    fn note(&mut self, event: &Value) {
        let revision = &event["object"];

        if let Some(uid) = revision["metadata"]["uid"].as_str() {
            self.specs.insert(uid.to_owned(), revision["spec"].clone());
        }
    }
}

/// A pool at rest, before a fault.
pub(super) struct Snapshot {
    image: String,
    /// The uid of each PoolRevision, by its number.
    revisions: BTreeMap<u64, String>,
    /// How often laminate has rebooted each node.
    reboots: Vec<usize>,
    /// Begun at the snapshot, so that it sees a node that moves and comes back.
    nodes: NodeWatch,
}

/// After a fault on a pool at rest.
impl Chaos {
    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot {
            image: self.target_image()?,
            revisions: self.revision_uids()?,
            reboots: self.reboots(),
            nodes: NodeWatch::start(&self.lab.api),
        })
    }

    pub(super) fn check_nothing_moved(&self, before: &Snapshot) -> Result<()> {
        let image = self.target_image()?;
        ensure!(image == before.image, "the pool has moved to {image}");

        // If the newest revision was itself deleted, another must record the same image.
        let revisions = self.revision_uids()?;
        let newest = before.revisions.last_key_value();
        let (number, uid) = newest.context("the pool had no revision")?;
        if revisions.get(number) == Some(uid) {
            let has_later = revisions.keys().any(|other| other > number);
            ensure!(!has_later, "the fault made a revision after {number}");
        }

        let seen = before.nodes.seen();
        ensure!(seen.ever_cordoned.is_empty(), "it cordoned: {seen:?}");
        let is_same_image = seen.permitted.keys().all(|other| *other == image);
        ensure!(is_same_image, "it sent a node to another image: {seen:?}");
        ensure!(self.reboots() == before.reboots, "it rebooted a node");

        self.check_nodes(&image)
    }

    fn revision_uids(&self) -> Result<BTreeMap<u64, String>> {
        let mut uids = BTreeMap::new();

        for revision in self.lab.api.list("poolrevisions")? {
            let number = revision["spec"]["revision"].as_u64();
            let uid = text(&revision["metadata"]["uid"]).to_owned();
            uids.insert(number.context("a revision has no number")?, uid);
        }
        Ok(uids)
    }

    fn reboots(&self) -> Vec<usize> {
        let mut counts = Vec::new();

        for node in self.lab.nodes() {
            counts.push(node.commands().matches("systemctl reboot").count());
        }
        counts
    }
}

/// After every round, once the status says that the pool is at rest.
impl Chaos {
    pub(super) fn check_invariants(&self) -> Result<()> {
        let history = self.lab.history()?;
        let has_failure = history.iter().any(|entry| entry["outcome"] == "Failed");
        ensure!(!has_failure, "a fault failed a revision: {history:#?}");

        let newest = history.first().context("the history is empty")?;
        let image = text(&newest["image"]);

        self.check_budget()?;
        self.check_revisions_come_from_edits()?;
        self.check_nodes(image)?;
        self.check_image(image)?;
        self.check_no_secret_is_readable()
    }

    fn check_budget(&self) -> Result<()> {
        let seen = self.nodes.seen();
        let most = seen.most_cordoned;
        let early = seen.early_cordons;

        ensure!(most <= 1, "{most} nodes were cordoned at once");
        ensure!(early.is_empty(), "cordoned before staging: {early:?}");
        Ok(())
    }

    /// Each revision is of the one MachineConfig, and each edit of that has at most one image.
    fn check_revisions_come_from_edits(&self) -> Result<()> {
        let revisions = lock(&self.revisions);
        ensure!(!revisions.specs.is_empty(), "no revision has been seen");

        let mut images_by_sources: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
        for spec in revisions.specs.values() {
            let sources = &spec["sources"];
            let is_of_config = matches!(items(sources), [only] if only["name"] == CONFIG);
            ensure!(is_of_config, "a revision lacks the config: {spec:#}");

            let images = images_by_sources.entry(sources.to_string()).or_default();
            images.insert(text(&spec["image"]));
            ensure!(images.len() == 1, "one edit made {images:?}: {spec:#}");
        }

        let edits = self.live_edits + self.cold_edits;
        let images = images_by_sources.len();
        ensure!(images <= edits, "{edits} edits made {images} images");
        Ok(())
    }

    fn check_nodes(&self, image: &str) -> Result<()> {
        for machine in self.lab.nodes() {
            let node = self.lab.api.get("nodes", &machine.name)?;
            let has_image = annotation(&node, "mco/currentImage") == image;
            let is_schedulable = node["spec"]["unschedulable"].is_null();
            if !has_image || !is_schedulable {
                bail!("{} is not done: {node}", objects::name(&node));
            }

            self.check_files(&machine)?;
        }
        Ok(())
    }

    fn check_files(&self, machine: &Machine) -> Result<()> {
        let name = &machine.name;

        for (path, declared) in self.files() {
            let found = machine.text(path);
            if found.as_ref() != Some(&declared) {
                bail!("{name} is done, and {path} is {found:?} instead of {declared:?}");
            }
        }

        // ostree keeps the booted image's own /etc under /usr.
        let booted = machine.text(&format!("/usr{COLD_FILE}"));
        if booted != machine.text(COLD_FILE) {
            bail!("{name} took a change that needs a reboot without one");
        }

        if machine.sysroot.unlocked().is_some() && !self.boots_as_declared(machine) {
            bail!("{name} would boot an earlier revision beneath its files");
        }
        Ok(())
    }

    /// With no further edit.
    pub(super) fn check_hosts_catch_up(&self) -> Result<()> {
        wait_until("every host to stage its revision", || {
            let nodes = self.lab.nodes();
            Ok(nodes.iter().all(|node| self.boots_as_declared(node)))
        })
    }

    fn boots_as_declared(&self, machine: &Machine) -> bool {
        machine.text_of_next_boot(LIVE_FILE) == Some(self.live_edits.to_string())
    }

    fn check_image(&self, image: &str) -> Result<()> {
        wait_for("the registry to have the pool's image", || {
            self.registry.crane(&["manifest", image]).run()
        })?;

        let plan = self
            .lab
            .laminate(&["plan", "worker", "-o", "json"])
            .json()?;
        if plan[0]["image"] != image {
            bail!("another process makes another digest of the same config: {plan}");
        }
        Ok(())
    }

    fn check_no_secret_is_readable(&self) -> Result<()> {
        let blobs = self.small_blobs()?;
        let has_layers = blobs.contains(LIVE_FILE.trim_start_matches('/'));
        ensure!(has_layers, "no config layer was found to search");
        ensure!(!blobs.contains(SECRET), "a secret is in the registry");

        let kinds = "nodes,events,configmaps,mcp,laminate";
        let mut get = self.lab.plane.kubectl(&["get", "-A", "-o", "json", kinds]);
        ensure!(!get.run()?.contains(SECRET), "a secret is in an object");

        let mut logs = self.lab.controller.log();
        for node in self.lab.nodes() {
            logs += &node.daemon.log();
        }
        ensure!(!logs.contains(SECRET), "a secret is in a log");
        Ok(())
    }

    /// All that was ever pushed, unpacked, apart from the base's large layer.
    fn small_blobs(&self) -> Result<String> {
        let mut find = tools::command("find");
        find.arg(self.registry.storage());
        find.args(["-name", "data", "-size", "-20k"]);

        // One gzip for each, since it stops at the first file that ends too soon.
        find.args(["-exec", "gzip", "-cdf", "{}", ";"]);

        // An upload that was cut short does not unpack, which is no failure.
        Ok(find.outcome()?.stdout)
    }
}

/// Reading the status.
impl Chaos {
    /// The image that the pool is moving to, or is at rest on.
    pub(super) fn target_image(&self) -> Result<String> {
        let pool = self.lab.api.get("layeredpools", "worker")?;
        let image = pool["status"]["image"].as_str();

        Ok(image.context("the pool has no image")?.to_owned())
    }

    /// Waits until a condition of the pool's `resource` holds for this reason. Returns its message.
    pub(super) fn wait_for_reason(
        &self,
        resource: &str,
        kind: &str,
        reason: &str,
    ) -> Result<String> {
        wait_for(&format!("{kind} with the reason {reason}"), || {
            let pool = self.lab.api.get(resource, "worker")?;
            let found = condition(&pool, kind);

            let says_so = holds(&pool, kind) && found["reason"] == reason;
            ensure!(says_so, "it is {found}");
            Ok(text(&found["message"]).to_owned())
        })
    }
}
