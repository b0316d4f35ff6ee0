//! What the controller and the daemons would do with a [`Proposal`], from the functions that they
//! call. Nothing is written to the cluster or the registry.

mod next_image;
mod nodes;
mod notes;
mod proposal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use kube::ResourceExt;

use self::next_image::NextImage;
use self::nodes::NodeComparison;
pub use self::proposal::Proposal;
use super::preview::node_groups::{self, NodeGroups, NodesPreview};
use super::preview::{BUILD_REBOOTS, NodeCounts, Preview};
use crate::api::layered_pool::LayeredPool;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, MCO_REBOOTS};
use crate::build::append::Appender;
use crate::build::builder::Builder;
use crate::build::render::{Prepared, Renderer};
use crate::build::revision_images::RevisionImages;
use crate::cli::changes::Changes;
use crate::cluster::sealing::ClusterKey;
use crate::plan::build::facts::ImageFacts;
use crate::plan::build::report::{BuildOutcome, BuildReport};
use crate::plan::content::Content;
use crate::plan::content::update::{self, Update};
use crate::plan::diff::{self, Diff, Snapshot};
use crate::plan::disruption::{self, Rules, Verdict};
use crate::plan::mode::{ModeChoice, NodeUpdater};
use crate::plan::probe;
use crate::plan::rollout::forecast;
use crate::plan::rollout::node::NodeView;

/// What is the same for every pool.
pub struct Previewer {
    pub builder: Builder,
    pub key: ClusterKey,
    pub mode: ModeChoice,
}

impl Previewer {
    pub async fn preview(&self, proposal: &Proposal<'_>) -> Result<Preview> {
        let name = proposal.pool.name_any();
        let rules =
            checked_rules(&proposal.layered).with_context(|| format!("LayeredPool {name}"))?;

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

        let has_new_image = next.differs_from(proposal.built().map(|built| &built.image));
        let content_warning = self.content_warning(proposal, &report);
        let is_changed = has_new_image || (has_new_content && content_warning.is_none());
        let (built, nodes) = proposal.starting_point(is_changed);
        let built_image = built.map(|built| &built.image);

        let old = self.open(proposal, built, last_content).await?;
        let own = self.own_nodes(&old, built, &next, nodes, &rules).await?;
        let moving = self.nodes_by_image(proposal, nodes, &own.groups);
        let old = old.of_pool;

        // A pool with no image yet costs what its nodes do.
        let mut worst = match built {
            None if !moving.is_empty() => Verdict::nothing(),
            _ => self.verdict(&next, &old, built_image, &rules),
        };
        let mut counts = NodeCounts {
            unchanged: proposal.nodes.len() - moving.values().sum::<usize>(),
            ..NodeCounts::default()
        };
        for (runs, count) in moving {
            let from = self.snapshot(proposal.product_of(runs)).await?;

            let theirs = self.verdict(&next, &from, runs, &rules);
            counts.add(theirs.disruption, count);
            if theirs.disruption > worst.disruption {
                worst = theirs;
            }
        }

        let mut warnings = prepared.warnings;
        warnings.extend_from_slice(&report.warnings);
        warnings.extend_from_slice(&next.warnings);
        warnings.extend(disruption::unknown_units(
            &worst.steps,
            &next.images.of_pool,
        ));
        warnings.extend(own.warnings);
        warnings.extend(content_warning);

        let mut notes = notes::of(proposal, &report, self.is_mcos());
        let files = match own.first {
            Some((_, files)) if proposal.is_of_one_node => files,
            Some((node, files)) if !next.differs_from(built_image) => {
                notes.push(node_groups::note_on_shown(&node));
                files
            }
            _ => diff::between(&old, &next.images.of_pool),
        };
        let changes = self.changes(built, &report, &next, files).await;

        let mut preview = Preview {
            changed: is_changed,
            take_over: !proposal.pool.is_layered(),
            build: next.build,
            image: next.image,
            nodes: counts,
            notes,
            warnings,
            ..Preview::new(name, worst, changes)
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

    async fn changes(
        &self,
        built: Option<&BuiltImage>,
        report: &BuildReport,
        next: &NextImage,
        files: Diff,
    ) -> Changes {
        let base = report.base.as_ref();
        let update = self
            .appender()
            .revision_update(built, base, next.platforms.as_ref());

        Changes {
            update: update.await,
            ..Changes::new(built, base, &report.packages, files)
        }
    }

    fn appender(&self) -> &Appender {
        &self.builder.workspace.appender
    }

    async fn content_of(&self, built: Option<&BuiltImage>) -> Result<Arc<Content>> {
        match built {
            Some(built) => self
                .appender()
                .content_of(built, &self.key)
                .await
                .map(Arc::new),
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
            appender: self.appender(),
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

        let appender = self.appender();
        RevisionImages::with_content(appender, &proposal.pool.name_any(), built, content).await
    }

    async fn snapshot(&self, built: Option<&BuiltImage>) -> Result<Snapshot> {
        match built {
            Some(built) => self.appender().snapshot(built).await,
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
}

/// Fails for the settings that the controller would refuse.
fn checked_rules(layered: &LayeredPool) -> Result<Rules> {
    let rules = Rules::new(&layered.spec.disruption)?;
    probe::settings::check(&layered.spec.rollout)?;

    Ok(rules)
}
