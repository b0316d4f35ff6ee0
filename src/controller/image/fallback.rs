//! Keeps a pool's edits going while its build has failed.
//!
//! `plan::failed_build` says which edits. This remembers the configs as they were at the failure,
//! and reads the last good ones back from the registry. After a restart, all that the pool's last
//! image lacks counts as having come with the build.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use super::Job;
use crate::api::describe;
use crate::api::revision::BuiltImage;
use crate::build::render::Prepared;
use crate::config::rendered::Rendered;
use crate::config::secrets::{self, Secrets};
use crate::controller::context::Context;
use crate::image::record::Record;
use crate::plan::build::report::BuildReport;
use crate::plan::failed_build::{self, Versions};

#[derive(Default)]
pub struct Fallback {
    failure: Option<Failure>,
}

struct Failure {
    /// See [`BuildReport::failure_id`].
    id: String,
    good_image: BuiltImage,
    /// The configs as they were when last looked at.
    configs: Arc<Prepared>,
    /// Once the good image has been read.
    on_good: Option<OnGoodBuild>,
}

struct OnGoodBuild {
    /// The good image's config, and its record.
    rendered: Rendered,
    record: Record,
    /// That config, with the edits that have gone out since.
    merged: Arc<Prepared>,
    has_edits: bool,
}

impl Fallback {
    /// If the stages have failed, puts the last good build in their place, and returns the config to
    /// publish. `good_image` is `None` where the pool has no image to build on.
    pub(super) async fn apply(
        &mut self,
        context: &Context,
        job: &Job<'_>,
        good_image: Option<&BuiltImage>,
        prepared: Arc<Prepared>,
        report: &mut BuildReport,
    ) -> Arc<Prepared> {
        let Some(failure) = self.follow(good_image, &prepared, report) else {
            return prepared;
        };

        if failure.on_good.is_none() {
            match read(context, &failure.good_image).await {
                Ok(on_good) => failure.on_good = Some(on_good),
                Err(error) => report.warnings.push(format!(
                    "edits wait for the build, since the last good image cannot be read: {}",
                    describe(&error)
                )),
            }
        }

        failure.take_edits(&job.pool.name_any(), prepared, report)
    }

    /// A failure is remembered while the same build is tried again.
    fn follow(
        &mut self,
        good_image: Option<&BuiltImage>,
        prepared: &Arc<Prepared>,
        report: &BuildReport,
    ) -> Option<&mut Failure> {
        if report.has_image() {
            self.failure = None;
        }

        let id = report.failure_id.as_ref()?;
        self.failure.take_if(|known| known.id != *id);

        if self.failure.is_none() {
            self.failure = Some(Failure {
                id: id.clone(),
                good_image: good_image?.clone(),
                configs: Arc::clone(prepared),
                on_good: None,
            });
        }
        self.failure.as_mut()
    }
}

impl Failure {
    /// Until an edit has gone out, there is nothing to publish, and the report stays a failure.
    fn take_edits(
        &mut self,
        pool: &str,
        now: Arc<Prepared>,
        report: &mut BuildReport,
    ) -> Arc<Prepared> {
        let Some(on_good) = &mut self.on_good else {
            return now;
        };

        let versions = Versions {
            good: on_good.merged.as_ref(),
            before: self.configs.as_ref(),
            now: now.as_ref(),
        };
        let (merged, waiting) = merge(pool, versions);
        report.warnings.push(failed_build::warning(&waiting));

        on_good.has_edits |= merged.name != on_good.merged.name;
        on_good.merged = Arc::new(merged);
        self.configs = now;

        if on_good.has_edits {
            let rendered = &on_good.merged.rendered;
            let on_top = failed_build::on_top(rendered, &on_good.rendered, &on_good.record);
            report.fall_back_on(&self.good_image, on_top);
        }
        Arc::clone(&on_good.merged)
    }
}

/// With the items that wait.
fn merge(pool: &str, versions: Versions<'_, Prepared>) -> (Prepared, Vec<String>) {
    let merged = failed_build::merge(versions.part(|prepared| &prepared.rendered));

    let mut known = versions.good.secrets.clone();
    known.extend(versions.now.secrets.clone());

    let prepared = Prepared {
        name: merged.rendered.name(pool),
        secrets: secrets::named_in(&merged.rendered, known),
        sources: failed_build::merge_sources(versions.part(|prepared| &prepared.sources)),
        suppliers: failed_build::merge_suppliers(versions.part(|prepared| &prepared.suppliers)),
        rendered: merged.rendered,
        warnings: versions.now.warnings.clone(),
    };
    (prepared, merged.waiting)
}

async fn read(context: &Context, image: &BuiltImage) -> Result<OnGoodBuild> {
    let appender = context.appender();
    let stored = image.rendered_image.as_ref();
    let stored = stored.context("its rendered config was not stored")?;

    let (rendered, suppliers, layer, secrets) = tokio::try_join!(
        appender.load_rendered(stored),
        appender.suppliers_of(image),
        appender.layer_of(&image.image),
        read_secrets(context, image),
    )?;

    let prepared = Prepared {
        name: image.rendered_config.clone(),
        sources: image.sources.clone(),
        warnings: Vec::new(),
        rendered: rendered.clone(),
        secrets,
        suppliers,
    };
    Ok(OnGoodBuild {
        rendered,
        record: layer.context("it has no config layer")?.record,
        merged: Arc::new(prepared),
        has_edits: false,
    })
}

async fn read_secrets(context: &Context, image: &BuiltImage) -> Result<Secrets> {
    let Some(name) = &image.secrets else {
        return Ok(Secrets::new());
    };

    let key = context.key().context("there is no cluster key")?;
    let sealed = context.cluster.named::<ConfigMap>(name).await?;

    key.open(&sealed)
        .with_context(|| format!("opening ConfigMap {name}"))
}
