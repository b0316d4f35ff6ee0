//! What the controller and the daemons would do with other inputs, from the functions that they
//! call.
//!
//! `plan` gathers the inputs and prints the result. Nothing is written to the cluster or the
//! registry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kube::ResourceExt;
use serde::Serialize;

use super::changes::Changes;
use super::node_groups::{self, NodeGroups};
use super::preview_nodes::{NodeComparison, NodesPreview};
use crate::api::disruption::Disruption;
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::{IMAGE_BUILD_DEGRADED, MachineConfigPool};
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, MCO_REBOOTS, PoolRevision};
use crate::api::{condition, some_of};
use crate::build::append::Recipe;
use crate::build::append::inventory::Platforms;
use crate::build::append::variant::{PoolImage, Workbench};
use crate::build::builder::Builder;
use crate::build::render::{Prepared, Renderer};
use crate::build::revision_images::RevisionImages;
use crate::cluster::sealing::ClusterKey;
use crate::config::Input;
use crate::config::rendered::Rendered;
use crate::plan::build::facts::ImageFacts;
use crate::plan::build::report::{BuildOutcome, BuildReport};
use crate::plan::content::Content;
use crate::plan::content::update::{self, Update};
use crate::plan::diff::{self, Snapshot};
use crate::plan::disruption::{self, Rules, Verdict};
use crate::plan::history::{History, Steering};
use crate::plan::mode::{ModeChoice, NodeUpdater};
use crate::plan::probe;
use crate::plan::release::McoBase;
use crate::plan::rollout::forecast;
use crate::plan::rollout::node::NodeView;

pub const BUILD_REBOOTS: &str = "a container build changes the system";

/// One pool as it would be.
pub struct Proposal<'a> {
    pub pool: &'a MachineConfigPool,
    pub layered: LayeredPool,
    pub inputs: Vec<Input>,
    pub dockerfile: Option<&'a str>,
    pub content: Arc<Content>,
    pub nodes: Vec<&'a NodeView>,
    /// Whether `nodes` is the one node that the user has asked about.
    pub is_of_one_node: bool,
    pub architectures: &'a [String],
    pub history: History,
    /// The images of other pools that its nodes may come from.
    pub elsewhere: Vec<BuiltImage>,
    pub mco_base: Option<McoBase>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub pool: String,
    /// Whether the pool would get a new revision.
    pub changed: bool,
    pub take_over: bool,
    /// The BuildConfig of the first container build that would run.
    pub build: Option<String>,
    /// Unknown until that build has run.
    pub image: Option<ImageRef>,
    pub disruption: Disruption,
    pub reason: String,
    pub actions: Vec<String>,
    /// What only a node can tell. One on which any of these holds drains and reboots instead.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unless: Vec<String>,
    /// Whether `builtIn: Extended` could spare the reboot.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub live_if_extended: bool,
    pub nodes: NodeCounts,
    /// Of the nodes with content of their own. `nodes` counts them too.
    #[serde(skip_serializing_if = "NodeGroups::is_empty")]
    pub node_groups: NodeGroups,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    #[serde(flatten)]
    pub changes: Changes,
}

#[derive(Default, Serialize)]
pub struct NodeCounts {
    pub unchanged: usize,
    pub live: usize,
    pub drain: usize,
    pub reboot: usize,
}

/// What is the same for every pool.
pub struct Previewer {
    pub builder: Builder,
    pub key: ClusterKey,
    pub mode: ModeChoice,
}

/// The image that the pool would get.
struct NextImage {
    /// `None` until `build` has run.
    image: Option<ImageRef>,
    build: Option<String>,
    images: RevisionImages,
    /// `None` likewise.
    platforms: Option<Platforms>,
    warnings: Vec<String>,
}

impl Previewer {
    pub async fn preview(&self, proposal: &Proposal<'_>) -> Result<Preview> {
        let name = proposal.pool.name_any();
        let rules = Rules::new(&proposal.layered.spec.disruption)
            .with_context(|| format!("LayeredPool {name}"))?;
        probe::settings::check(&proposal.layered.spec.rollout)
            .with_context(|| format!("LayeredPool {name}"))?;

        let prepared = self.render(proposal).await?;
        let report = self
            .builder
            .build_stages(self.image_facts(proposal, &prepared), &self.key)
            .await?;
        let last_content = self.content_of(proposal.built()).await?;
        let (content, has_new_content) = self.next_content(proposal, &last_content);
        let next = self
            .next_image(proposal, &prepared, &report, content)
            .await?;

        let built = proposal.built();
        let built_image = built.map(|built| &built.image);
        let content_warning = self.content_warning(proposal, &report);
        let is_changed =
            next.differs_from(built_image) || (has_new_content && content_warning.is_none());

        // What failed is still in the configs. It goes out again with any other edit, and not alone.
        let rolled_back = proposal.rolled_back();
        let (built, nodes) = match (rolled_back, proposal.history.target()) {
            (Some(_), Some(target)) if is_changed => (Some(&target.spec.product), &*proposal.nodes),
            (Some(_), _) => (built, &[][..]),
            (None, _) => (built, &*proposal.nodes),
        };

        let old = self.open(proposal, built, last_content).await?;
        let own = self.own_nodes(&old, built, &next, nodes, &rules).await?;
        let moving = self.nodes_by_image(proposal, nodes, &own.groups);
        let old = old.of_pool;

        // A pool with no image yet costs what its nodes do.
        let mut worst = match built {
            None if !moving.is_empty() => Verdict::nothing(),
            _ => self.verdict(&next, &old, built.map(|built| &built.image), &rules),
        };
        let mut counts = NodeCounts {
            unchanged: proposal.nodes.len() - moving.values().sum::<usize>(),
            ..NodeCounts::default()
        };
        for (runs, count) in moving {
            let mut images = proposal
                .history
                .newest_first()
                .map(|revision| &revision.spec.product)
                .chain(&proposal.elsewhere);
            let from = self
                .snapshot(images.find(|built| Some(&built.image) == runs))
                .await?;

            let theirs = self.verdict(&next, &from, runs, &rules);
            counts.add(theirs.disruption, count);
            if theirs.disruption > worst.disruption {
                worst = theirs;
            }
        }

        let mut warnings = [
            prepared.warnings,
            report.warnings.clone(),
            next.warnings.clone(),
        ]
        .concat();
        warnings.extend(disruption::unknown_units(
            &worst.steps,
            &next.images.of_pool,
        ));
        warnings.extend(own.warnings);
        warnings.extend(content_warning);

        let mut notes = self.notes(proposal, &report);
        let files = match own.first {
            Some((_, files)) if proposal.is_of_one_node => files,
            Some((node, files)) if !next.differs_from(built.map(|built| &built.image)) => {
                notes.push(node_groups::note_on_shown(&node));
                files
            }
            _ => diff::between(&old, &next.images.of_pool),
        };
        let base = report.base.as_ref();
        let appender = &self.builder.workspace.appender;
        let changes = Changes {
            update: appender
                .revision_update(built, base, next.platforms.as_ref())
                .await,
            ..Changes::new(built, base, &report.packages, files)
        };

        let mut preview = Preview {
            pool: name,
            changed: is_changed,
            take_over: !proposal.pool.is_layered(),
            build: next.build,
            image: next.image,
            disruption: worst.disruption,
            unless: worst.conditions(),
            live_if_extended: worst.is_live_if_extended,
            reason: worst.reason,
            actions: worst.steps.iter().map(ToString::to_string).collect(),
            nodes: counts,
            node_groups: NodeGroups::default(),
            notes,
            warnings,
            changes,
        };
        for group in own.groups.iter() {
            preview.nodes.unchanged -= group.nodes.len();
            preview.nodes.add(group.disruption, group.nodes.len());
        }
        preview.add_groups(own.groups);

        if is_changed && !self.is_mcos() {
            let spec = &proposal.layered.spec.rollout;
            let forecast = forecast::notes(spec, &proposal.nodes, preview.disruption);
            preview.notes.extend(forecast);
        }
        Ok(preview)
    }

    async fn content_of(&self, built: Option<&BuiltImage>) -> Result<Arc<Content>> {
        let appender = &self.builder.workspace.appender;

        match built {
            Some(built) => appender.content_of(built, &self.key).await.map(Arc::new),
            None => Ok(Arc::default()),
        }
    }

    /// Also returns whether that is a change.
    fn next_content(&self, proposal: &Proposal<'_>, last: &Arc<Content>) -> (Arc<Content>, bool) {
        let fingerprint = |bytes: &[u8]| self.key.fingerprint(bytes);
        let update = update::decide(last, &proposal.content, &proposal.members(), &fingerprint);

        match update {
            Update::Keep => (Arc::clone(last), false),
            Update::Remove => (Arc::default(), true),
            Update::Replace(_) => (Arc::clone(&proposal.content), true),
        }
    }

    fn content_warning(&self, proposal: &Proposal<'_>, report: &BuildReport) -> Option<String> {
        let is_external = matches!(report.outcome, BuildOutcome::External(_));
        let why = update::why_not(self.is_mcos(), is_external)?;

        update::warning(&proposal.content, &proposal.members(), why)
    }

    async fn own_nodes(
        &self,
        old: &RevisionImages,
        built: Option<&BuiltImage>,
        next: &NextImage,
        nodes: &[&NodeView],
        rules: &Rules,
    ) -> Result<NodesPreview> {
        let comparison = NodeComparison {
            appender: &self.builder.workspace.appender,
            key: &self.key,
            old,
            new: &next.images,
            has_new_pool_image: next.differs_from(built.map(|built| &built.image)),
        };
        let judge = |from: &Snapshot, to: &Snapshot| match next.build {
            Some(_) => Verdict::reboot(BUILD_REBOOTS),
            None => disruption::between(from, to, rules),
        };

        comparison.preview(nodes, judge).await
    }

    fn is_mcos(&self) -> bool {
        self.mode.updater == NodeUpdater::Mco
    }

    async fn render(&self, proposal: &Proposal<'_>) -> Result<Prepared> {
        let inputs = if self.is_mcos() {
            &[][..]
        } else {
            &proposal.inputs
        };
        let renderer = Renderer::new(self.builder.workspace.settings.remote_sources.clone());

        renderer
            .prepare(
                &proposal.pool.name_any(),
                &proposal.layered.spec,
                inputs,
                &self.key,
            )
            .await
    }

    fn image_facts<'a>(
        &'a self,
        proposal: &'a Proposal<'_>,
        prepared: &'a Prepared,
    ) -> ImageFacts<'a> {
        ImageFacts {
            pool: proposal.pool,
            layered: &proposal.layered,
            rendered: &prepared.rendered,
            mco_base: proposal.mco_base.as_ref(),
            previous: proposal.built(),
            architectures: proposal.architectures,
            dockerfile: proposal.dockerfile,
            is_earlier_making_image: false,
        }
    }

    async fn next_image(
        &self,
        proposal: &Proposal<'_>,
        prepared: &Prepared,
        report: &BuildReport,
        content: Arc<Content>,
    ) -> Result<NextImage> {
        let pool = proposal.pool.name_any();
        let appender = &self.builder.workspace.appender;
        let recipe = |lower, base, architectures, rendered| Recipe {
            lower,
            base,
            architectures,
            rendered,
            pool: &pool,
            rendered_name: &prepared.name,
        };

        let has_content = !content.configs.is_empty() && !self.is_mcos();
        let parts = |image, lower, rendered: &Rendered| PoolImage {
            pool: &pool,
            image,
            lower,
            rendered_name: &prepared.name,
            rendered: rendered.clone(),
        };
        let images = |of_pool: Snapshot, bench: Option<Workbench>| RevisionImages {
            of_pool,
            content: bench
                .as_ref()
                .map_or_else(Arc::default, |_| content.clone()),
            bench,
        };

        match &report.outcome {
            BuildOutcome::Lower {
                image: lower,
                stream,
                rendered,
            } => {
                let recipe = recipe(lower, report.base.as_ref(), &[], rendered);
                let output = self
                    .builder
                    .output(stream, recipe, report, &proposal.history)
                    .await?;

                let platforms = match &output.assembled {
                    Some(assembled) => assembled.platforms(),
                    None => appender.platforms(&output.image).await?,
                };
                let bench = match (&output.assembled, proposal.built()) {
                    _ if !has_content => None,
                    (Some(assembled), _) => {
                        let parts = parts(&output.image, lower, rendered);
                        Some(appender.workbench_for(parts, assembled).await?)
                    }
                    (None, Some(built)) => Some(appender.workbench(&pool, built).await?),
                    (None, None) => None,
                };
                let layer = match output.assembled {
                    Some(assembled) => Some(assembled.layer),
                    None => appender.layer_of(&output.image).await?,
                };
                let snapshot = appender.snapshot_over(layer, Some(lower)).await?;

                Ok(NextImage {
                    image: Some(output.image),
                    build: None,
                    images: images(snapshot, bench),
                    platforms: Some(platforms),
                    warnings: output.warnings,
                })
            }
            BuildOutcome::External(image) => {
                let snapshot = appender
                    .snapshot(&BuiltImage::external(image.clone()))
                    .await?;

                Ok(NextImage {
                    image: Some(image.clone()),
                    build: None,
                    images: images(snapshot, None),
                    platforms: Some(appender.platforms(image).await?),
                    warnings: Vec::new(),
                })
            }
            // The files are shown over the image that is there, since the one to come is not.
            BuildOutcome::Building { config, .. } => {
                let built = proposal.built();
                let lower = built
                    .and_then(|built| built.lower.as_ref())
                    .or(report.base.as_ref());
                let lower = lower.context("the pool has no base")?;
                let base = built.and_then(|built| built.base.as_ref());

                let assembled = appender
                    .assemble(recipe(
                        lower,
                        base,
                        proposal.architectures,
                        &prepared.rendered,
                    ))
                    .await?;
                let bench = if has_content {
                    let parts = parts(lower, lower, &prepared.rendered);
                    Some(appender.workbench_for(parts, &assembled).await?)
                } else {
                    None
                };
                let snapshot = appender
                    .snapshot_over(Some(assembled.layer), Some(lower))
                    .await?;

                Ok(NextImage {
                    image: None,
                    build: Some(config.clone()),
                    images: images(snapshot, bench),
                    platforms: None,
                    warnings: assembled.warnings,
                })
            }
            BuildOutcome::Waiting(why) => bail!("pool {pool} would wait: {why}"),
            BuildOutcome::Failed => {
                let why = report.fault.as_deref().unwrap_or_default();
                bail!("pool {pool} cannot be built: {why}")
            }
        }
    }

    /// `last_content` is that of the image which was built last.
    async fn open(
        &self,
        proposal: &Proposal<'_>,
        built: Option<&BuiltImage>,
        last_content: Arc<Content>,
    ) -> Result<RevisionImages> {
        let Some(built) = built else {
            return Ok(RevisionImages::default());
        };

        let is_last = built.content_id() == proposal.built().and_then(BuiltImage::content_id);
        let content = if is_last {
            last_content
        } else {
            self.content_of(Some(built)).await?
        };

        let appender = &self.builder.workspace.appender;
        RevisionImages::with_content(appender, &proposal.pool.name_any(), built, content).await
    }

    async fn snapshot(&self, built: Option<&BuiltImage>) -> Result<Snapshot> {
        match built {
            Some(built) => self.builder.workspace.appender.snapshot(built).await,
            None => Ok(Snapshot::default()),
        }
    }

    /// For a node that runs the image `runs`, whose contents are `from`.
    fn verdict(
        &self,
        next: &NextImage,
        from: &Snapshot,
        runs: Option<&ImageRef>,
        rules: &Rules,
    ) -> Verdict {
        if !next.differs_from(runs) {
            Verdict::nothing()
        } else if next.build.is_some() {
            Verdict::reboot(BUILD_REBOOTS)
        } else if self.is_mcos() {
            Verdict::reboot(MCO_REBOOTS)
        } else {
            disruption::between(from, &next.images.of_pool, rules)
        }
    }

    /// Nodes in mid-rollout, or held by a pin, start from another image than the newest. Those in a
    /// group are left out.
    fn nodes_by_image<'a>(
        &self,
        proposal: &'a Proposal<'_>,
        nodes: &[&'a NodeView],
        groups: &NodeGroups,
    ) -> BTreeMap<Option<&'a ImageRef>, usize> {
        let newest = proposal.built().map(|built| &built.image);
        let mut counts = BTreeMap::new();

        let grouped: BTreeSet<&String> = groups.iter().flat_map(|group| &group.nodes).collect();
        for node in nodes.iter().filter(|node| !grouped.contains(&node.name)) {
            let runs = if self.is_mcos() {
                newest
            } else {
                node.annotations.current_image.as_ref()
            };
            *counts.entry(runs).or_default() += 1;
        }

        counts
    }

    fn notes(&self, proposal: &Proposal<'_>, report: &BuildReport) -> Vec<String> {
        let pool = proposal.pool.name_any();
        let mut notes = node_notes(&proposal.nodes, &report.packages);

        if matches!(report.outcome, BuildOutcome::External(_)) {
            notes.push(
                "the pool follows an image built elsewhere, so its MachineConfigs are not applied"
                    .to_owned(),
            );
        }
        if let Some(pin) = proposal.layered.spec.pinned_revision {
            notes.push(format!(
                "the pool is pinned to revision {pin}, so nodes move only after \
                `laminate resume {pool}`"
            ));
        }
        if let Some(failed) = proposal.rolled_back() {
            let first = proposal.history.latest_built().unwrap_or(failed);
            notes.push(format!(
                "revision {} ({}) failed, so that change is in the configs and not on the nodes; \
                 unless it is undone, it goes out with the next edit",
                failed.number(),
                first.spec.cause
            ));
        }
        if let Some(fault) = proposal.build_fault() {
            notes.push(format!(
                "while its build fails, only later edits go out, on the last good build: {}",
                fault.lines().next().unwrap_or_default()
            ));
        }
        if proposal.pool.spec.paused {
            notes.push("the pool is paused".to_owned());
        }
        if self.is_mcos() {
            notes.push(
                "the MCO applies MachineConfigs here; this shows only the base, packages \
                and Dockerfile"
                    .to_owned(),
            );
        }
        notes.extend(report.fault.clone());
        if let Some(base) = &report.waiting_base {
            notes.push(format!(
                "the base {base} waits for `laminate approve {pool}`"
            ));
        }

        notes
    }
}

impl Preview {
    /// The preview then costs what its worst node does.
    pub fn add_groups(&mut self, groups: NodeGroups) {
        if let Some(worst) = groups.worst()
            && worst.disruption > self.disruption
        {
            self.disruption = worst.disruption;
            self.reason.clone_from(&worst.reason);
            self.actions.clone_from(&worst.actions);
            self.live_if_extended = true;
        }

        for group in groups.iter() {
            self.live_if_extended &=
                group.disruption != Disruption::Reboot || group.live_if_extended;
            for condition in &group.unless {
                if !self.unless.contains(condition) {
                    self.unless.push(condition.clone());
                }
            }
        }
        if self.disruption == Disruption::Reboot {
            self.unless.clear();
        } else {
            self.live_if_extended = false;
        }

        self.warnings.extend(groups.warnings());
        self.node_groups = groups;
    }
}

impl Proposal<'_> {
    fn members(&self) -> Vec<Arc<NodeView>> {
        self.nodes.iter().copied().cloned().map(Arc::new).collect()
    }

    fn rolled_back(&self) -> Option<&PoolRevision> {
        let failed = self.history.rolled_back(Steering::of(&self.layered))?;

        self.pool.is_layered().then_some(failed)
    }

    fn build_fault(&self) -> Option<&str> {
        let conditions = &self.layered.status.as_ref()?.conditions;

        condition::holding(conditions, IMAGE_BUILD_DEGRADED).map(|fault| fault.message.as_str())
    }

    /// The last image that was made from the pool's inputs, while it is layered.
    fn built(&self) -> Option<&BuiltImage> {
        let built = self.history.latest_built()?;

        self.pool.is_layered().then_some(&built.spec.product)
    }
}

impl NextImage {
    fn differs_from(&self, other: Option<&ImageRef>) -> bool {
        self.image
            .as_ref()
            .is_none_or(|image| Some(image.digest()) != other.map(ImageRef::digest))
    }
}

impl NodeCounts {
    fn add(&mut self, disruption: Disruption, count: usize) {
        match disruption {
            Disruption::None => self.unchanged += count,
            Disruption::Live => self.live += count,
            Disruption::Drain => self.drain += count,
            Disruption::Reboot => self.reboot += count,
        }
    }
}

/// Names the packages that nodes have layered, and that neither the image nor `packages` has.
fn node_notes(nodes: &[&NodeView], packages: &[String]) -> Vec<String> {
    let mut lacking: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
    for node in nodes {
        let Some(report) = &node.annotations.report else {
            continue;
        };
        let missing = report
            .missing_packages
            .iter()
            .filter(|name| !packages.contains(name));

        lacking
            .entry(missing.map(String::as_str).collect())
            .or_default()
            .push(&node.name);
    }
    lacking.remove(&Vec::new());

    let note = |(packages, nodes): (Vec<&str>, Vec<&str>)| {
        format!(
            "{} will refuse an image without the packages layered there; add {} to spec.packages",
            some_of(&nodes, 3),
            packages.join(", ")
        )
    };
    lacking.into_iter().map(note).collect()
}
