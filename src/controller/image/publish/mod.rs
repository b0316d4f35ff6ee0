//! Putting an image, and all that belongs to it, where nodes and people find them.
//!
//! [`Publisher::push`] does what a node needs, and so comes before the revision. [`Publisher::tag`]
//! does the rest while the rollout starts. `plan::publish` has the names and the limits.

mod external;
mod own_image;
mod tags;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use kube::ResourceExt;
use serde_json::json;

pub use self::tags::set_tag;
use crate::api::image_name::Name;
use crate::api::names::{OPENSHIFT_CONFIG, OPENSHIFT_PULL_SECRET};
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, ImageMode};
use crate::build::append::Recipe;
use crate::build::render::Prepared;
use crate::controller::context::Context;
use crate::plan::build::report::{BuildOutcome, BuildReport};
use crate::plan::history::History;
use crate::plan::publish;
use crate::registry::access::Access;
use crate::registry::{Registry, logged_progress};

/// How soon a deleted ConfigMap of secrets is made good.
const SEAL_EVERY: Duration = Duration::from_secs(20);

/// Remembers what is out there, so that a pass with nothing to do writes nothing.
#[derive(Default)]
pub struct Publisher {
    last: Option<Published>,
}

struct Published {
    /// All that the image was made of.
    key: String,
    image: BuiltImage,
    warnings: Vec<String>,
    /// Once it is tagged: the warnings of that.
    tagged: Option<Vec<String>>,
    sealed_at: Instant,
}

/// What an image of laminate's own is made of.
pub struct Parts<'a> {
    pub pool: &'a MachineConfigPool,
    pub history: &'a History,
    pub mode: ImageMode,
    pub prepared: &'a Prepared,
    pub report: &'a BuildReport,
}

impl Publisher {
    /// When this returns an image, a node can pull, verify and complete it. With it come its
    /// warnings.
    pub async fn push(
        &mut self,
        context: &Context,
        parts: &Parts<'_>,
    ) -> Result<Option<(BuiltImage, Vec<String>)>> {
        let Some(key) = parts.key() else {
            return Ok(None);
        };

        if self.last.as_ref().is_none_or(|last| last.key != key) {
            let started = Instant::now();
            let (image, warnings) = match parts.push(context).await {
                Ok(pushed) => pushed,
                // A login may have been rotated since it was read, or its Secret be missing, which
                // says more.
                Err(error) => return Err(context.refresh_logins().await.err().unwrap_or(error)),
            };

            if publish::is_new_to_mco(parts.mode, parts.history, &image.image) {
                check_mco_can_pull(context, &image.image).await?;
            }

            sign(context, &image.image).await?;
            context.metrics.appended(started.elapsed());
            self.last = Some(Published {
                key,
                image,
                warnings,
                tagged: None,
                sealed_at: started,
            });
        }

        Ok(self
            .last
            .as_ref()
            .map(|last| (last.image.clone(), last.warnings.clone())))
    }

    /// Shows the last image in the registry's tags, the pool's streams and a rendered
    /// MachineConfig. Returns warnings.
    pub async fn tag(
        &mut self,
        context: &Context,
        pool: &MachineConfigPool,
        prepared: &Prepared,
    ) -> Result<Vec<String>> {
        let Some(last) = &mut self.last else {
            return Ok(Vec::new());
        };
        let BuiltImage {
            image,
            rendered_image: Some(rendered),
            lower: Some(lower),
            mode,
            ..
        } = &last.image
        else {
            return Ok(Vec::new());
        };

        let mut warnings = Vec::new();
        if last.tagged.is_none() {
            let own_tag = publish::own_tag(&prepared.name, lower);
            warnings = tags::in_registry(context, image, own_tag, rendered).await?;
        }
        tags::in_streams(context, &pool.name_any(), image, &prepared.name, rendered).await?;

        if last.tagged.is_none() {
            if *mode == Some(ImageMode::DaemonSet) {
                let shown = tags::show_rendered(context, pool, prepared).await;
                warnings.extend(shown.err());
            }
            last.tagged = Some(warnings);
        }

        if last.sealed_at.elapsed() > SEAL_EVERY {
            own_image::seal(context, pool, prepared).await?;
            last.sealed_at = Instant::now();
        }

        Ok(last.tagged.clone().unwrap_or_default())
    }
}

impl Parts<'_> {
    /// `None` if the stages have not given an image.
    fn key(&self) -> Option<String> {
        let Self {
            prepared,
            report,
            mode,
            ..
        } = self;

        match &report.outcome {
            BuildOutcome::External(image) => Some(image.to_string()),
            BuildOutcome::Lower { image, stream, .. } => {
                let parts = json!([
                    image,
                    stream,
                    prepared.name,
                    prepared.sources,
                    mode,
                    report.base,
                    report.is_rebuilt
                ]);
                Some(parts.to_string())
            }
            BuildOutcome::Failed | BuildOutcome::Waiting(_) | BuildOutcome::Building { .. } => None,
        }
    }

    async fn push(&self, context: &Context) -> Result<(BuiltImage, Vec<String>)> {
        let pool = self.pool.name_any();

        match &self.report.outcome {
            BuildOutcome::Lower {
                image,
                stream,
                rendered,
            } => {
                let recipe = Recipe {
                    lower: image,
                    base: self.report.base.as_ref(),
                    architectures: &[],
                    rendered,
                    pool: &pool,
                    rendered_name: &self.prepared.name,
                };
                self.append(context, stream, recipe).await
            }
            BuildOutcome::External(image) => external::adopt(context, &pool, image).await,
            _ => anyhow::bail!("there is no image to append to"),
        }
    }
}

/// An index is signed with each of its images, since a host checks the one that it pulls.
pub async fn sign(context: &Context, image: &ImageRef) -> Result<()> {
    let Some(signer) = context.cluster.signer(context.settings()).await? else {
        return Ok(());
    };

    let (_, parts) = context.appender().images(image).await?;
    let mut digests: BTreeSet<&str> = parts
        .iter()
        .map(|(_, part)| part.manifest.blob.digest.as_str())
        .collect();
    digests.insert(image.digest());

    for digest in digests {
        signer
            .sign(context.registry(), &Name::from(image).pinned(digest)?)
            .await?;
    }
    Ok(())
}

/// The MCO pulls after the drain, and with the cluster's logins alone.
async fn check_mco_can_pull(context: &Context, image: &ImageRef) -> Result<()> {
    let Some(credentials) = context.cluster.openshift_logins().await? else {
        return Ok(());
    };
    let access = Access {
        credentials,
        pushes_to: None,
        copies: None,
        ..context.registry().access()
    };

    let registry = Registry::new(access, logged_progress());
    registry.manifest(&image.into()).await.with_context(|| {
        format!(
            "the MCO could not pull {image}; add a login for its registry to Secret \
             {OPENSHIFT_CONFIG}/{OPENSHIFT_PULL_SECRET}"
        )
    })?;
    Ok(())
}
