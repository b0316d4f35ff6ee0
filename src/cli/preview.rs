//! What the controller and the daemons would do with other inputs, from the functions that they call.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::ResourceExt;
use serde::Serialize;

use super::diff::Changes;
use crate::api::disruption::Disruption;
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::some_of;
use crate::build::append::Recipe;
use crate::build::builder::{BuildOutcome, Builder, ImageFacts};
use crate::build::render::Renderer;
use crate::cluster::sealing::ClusterKey;
use crate::config::Input;
use crate::plan::diff::{self, Snapshot};
use crate::plan::disruption::{self, Rules, Verdict};
use crate::plan::history::History;
use crate::plan::mode::{ModeChoice, NodeUpdater};
use crate::plan::rollout::node::NodeView;

/// One pool as it would be.
pub struct Proposal<'a> {
    pub pool: &'a MachineConfigPool,
    pub layered: LayeredPool,
    pub inputs: Vec<Input>,
    pub dockerfile: Option<&'a str>,
    pub nodes: Vec<&'a NodeView>,
    pub architectures: &'a [String],
    pub history: History,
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
    pub nodes: NodeCounts,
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

pub async fn preview(
    builder: &Builder,
    key: &ClusterKey,
    choice: &ModeChoice,
    proposal: Proposal<'_>,
) -> Result<Preview> {
    let Proposal {
        pool,
        layered,
        mut inputs,
        dockerfile,
        nodes,
        architectures,
        history,
    } = proposal;
    let (name, appender, is_mcos) = (
        pool.name_any(),
        &builder.appender,
        choice.updater == NodeUpdater::Mco,
    );
    let rules = Rules::new(&layered.spec.disruption)
        .map_err(|error| error.context(format!("LayeredPool {name}")))?;
    inputs.retain(|_| !is_mcos);
    let mut prepared = Renderer::new(builder.settings.remote_sources.clone())
        .prepare(&name, &layered.spec, &inputs, key)
        .await?;
    let built = history
        .latest_built()
        .map(|built| &built.spec.product)
        .filter(|_| pool.is_layered());
    let (release_base, previous_base) = (
        choice.release_base.as_deref(),
        built.and_then(|built| built.base.as_ref()),
    );
    let climb = builder
        .preview(ImageFacts {
            pool,
            layered: &layered,
            rendered: &prepared.rendered,
            release_base,
            previous_base,
            architectures,
            dockerfile,
        })
        .await?;
    let old = match built {
        Some(built) => appender.snapshot(built).await?,
        None => Snapshot::default(),
    };
    let (mut build, mut notes) = (None, node_notes(&nodes, &climb.packages));
    let (image, new) = match &climb.top {
        BuildOutcome::Lower {
            image: lower,
            stream,
            rendered,
        } => {
            let recipe = Recipe {
                lower,
                base: climb.base.as_ref(),
                architectures: &[],
                rendered,
                pool: &name,
                rendered_name: &prepared.name,
            };
            let output = builder.output(stream, recipe, &climb, &history).await?;
            prepared.warnings.extend(output.warnings);

            let layer = match output.assembled {
                Some(assembled) => Some(assembled.layer),
                None => appender.layer_of(&output.image).await?,
            };
            (
                Some(output.image),
                appender.snapshot_over(layer, Some(lower)).await?,
            )
        }
        BuildOutcome::External(image) => {
            notes.push(
                "the pool follows an image built elsewhere, so its MachineConfigs are not applied"
                    .to_owned(),
            );
            (
                Some(image.clone()),
                appender
                    .snapshot_over(appender.layer_of(image).await?, None)
                    .await?,
            )
        }
        // The files are shown over the image that is there, since the one to come is not.
        BuildOutcome::Building(config) => {
            build = Some(config.clone());
            let lower = built
                .and_then(|built| built.lower.as_ref())
                .or(climb.base.as_ref());
            let lower = lower.context("the pool has no base")?;
            let base = built.and_then(|built| built.base.as_ref());
            let recipe = Recipe {
                lower,
                base,
                architectures,
                rendered: &prepared.rendered,
                pool: &name,
                rendered_name: &prepared.name,
            };

            let assembled = appender.assemble(recipe).await?;
            prepared.warnings.extend(assembled.warnings);
            (
                None,
                appender
                    .snapshot_over(Some(assembled.layer), Some(lower))
                    .await?,
            )
        }
        BuildOutcome::Waiting(why) => anyhow::bail!("pool {name} would wait: {why}"),
        BuildOutcome::Stuck => anyhow::bail!("pool {name} cannot be built"),
    };
    let is_new = |other: Option<&ImageRef>| {
        image.is_none() || image.as_ref().map(ImageRef::digest) != other.map(ImageRef::digest)
    };
    let verdict = |from: &Snapshot, runs: Option<&ImageRef>| match &build {
        _ if !is_new(runs) => Verdict::nothing(),
        Some(_) => Verdict::reboot("a container build changes the system"),
        None if is_mcos => Verdict::reboot("the MCO reboots for every new image"),
        None => disruption::between(from, &new, &rules),
    };
    // Nodes in mid-rollout, or held by a pin, start from another image than the newest.
    let mut groups: BTreeMap<Option<&ImageRef>, usize> = BTreeMap::new();
    for node in nodes {
        *groups
            .entry(if is_mcos {
                built.map(|built| &built.image)
            } else {
                node.annotations.current_image.as_ref()
            })
            .or_default() += 1;
    }
    let (mut counts, mut worst) = (
        NodeCounts::default(),
        verdict(&old, built.map(|built| &built.image)),
    );
    for (runs, count) in groups {
        let from = match history
            .newest_first()
            .find(|revision| Some(revision.image()) == runs)
        {
            Some(revision) => appender.snapshot(&revision.spec.product).await?,
            None => Snapshot::default(),
        };
        let theirs = verdict(&from, runs);
        *match theirs.disruption {
            Disruption::None => &mut counts.unchanged,
            Disruption::Live => &mut counts.live,
            Disruption::Drain => &mut counts.drain,
            Disruption::Reboot => &mut counts.reboot,
        } += count;
        if theirs.disruption > worst.disruption {
            worst = theirs;
        }
    }
    notes.extend(
        layered.spec.pinned_revision.map(|pin| {
            format!("the pool is pinned to revision {pin}, so nodes move only after `laminate resume {name}`")
        }),
    );
    notes.extend(pool.spec.paused.then(|| "the pool is paused".to_owned()));
    notes.extend(is_mcos.then(|| {
        "the MCO applies MachineConfigs here; this shows only the base, packages and Dockerfile"
            .to_owned()
    }));
    notes.extend(
        climb
            .waiting_base
            .as_ref()
            .map(|base| format!("the base {base} waits for `laminate approve {name}`")),
    );
    Ok(Preview {
        changed: is_new(built.map(|built| &built.image)),
        take_over: !pool.is_layered(),
        disruption: worst.disruption,
        reason: worst.reason,
        actions: worst.steps.iter().map(ToString::to_string).collect(),
        changes: Changes::new(
            built,
            climb.base.as_ref(),
            &climb.packages,
            diff::between(&old, &new),
        ),
        pool: name,
        warnings: prepared.warnings,
        nodes: counts,
        build,
        image,
        notes,
    })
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
