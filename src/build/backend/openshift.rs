//! Builds and streams on OpenShift, whose own controllers do the work.
//!
//! It starts a Build as soon as that exists, from the BuildConfig's text and the `from` tag as they
//! are then. So laminate keeps that tag current, and notes afterwards which inputs a Build had.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use futures::future::{BoxFuture, ok};
use futures::stream::{self, BoxStream};
use futures::{AsyncReadExt, FutureExt, StreamExt, TryStreamExt};
use jiff::Timestamp;
use kube::api::{DeleteParams, DynamicObject, PostParams};
use serde_json::{Value, json};

use super::{Builds, Done};
use crate::api::build::{self, Build, BuildConfig, BuildRequest, Verdict};
use crate::api::lock;
use crate::api::reference::ImageRef;
use crate::build::catalog::{Catalog, Kinds};
use crate::build::workspace::{StageRun, Workspace};
use crate::cluster::unless;
use crate::image::Unfit;
use crate::plan::build::action::Cancellation;

const LOG_PIECE: usize = 16 << 10;

pub struct OpenShift {
    kinds: Kinds,
    /// By stream: the inputs that its `from` tag is for.
    prepared: Mutex<HashMap<String, String>>,
}

impl OpenShift {
    pub fn new(kinds: Kinds) -> Self {
        Self {
            kinds,
            prepared: Mutex::default(),
        }
    }

    async fn start(
        &self,
        config: &str,
        whole: Option<&str>,
        request: &BuildRequest,
    ) -> Result<Build> {
        let config = self.kinds.config(config).await?;
        let options = PostParams::default();

        let created: DynamicObject = match own_build(&config, whole, request, Timestamp::now()) {
            Some(build) => {
                self.kinds
                    .api("Build")
                    .create(&options, &serde_json::from_value(build)?)
                    .await?
            }
            None => {
                let configs = self.kinds.api("BuildConfig");
                let body = request_body(&config, request);
                configs
                    .create_subresource("instantiate", config.name(), &options, &body)
                    .await?
            }
        };

        Ok(created.into())
    }
}

impl Builds for OpenShift {
    fn instantiate<'a>(
        &'a self,
        config: &'a str,
        whole: Option<&'a str>,
        request: BuildRequest,
    ) -> BoxFuture<'a, Result<Build>> {
        Box::pin(async move {
            let started = self.start(config, whole, &request).await;
            started.with_context(|| format!("starting a build of BuildConfig {config}"))
        })
    }

    fn log(&self, build: &str, follow: bool) -> BoxStream<'static, Result<Vec<u8>>> {
        let url = format!(
            "{}/{build}/log?follow={follow}",
            self.kinds.api("Build").resource_url()
        );
        let client = self.kinds.cluster.client.clone();

        let open = async move {
            let request = http::Request::get(url).body(Vec::new())?;
            let reader = Box::pin(client.request_stream(request).await?);

            anyhow::Ok(stream::try_unfold(reader, |mut reader| async move {
                let mut piece = vec![0; LOG_PIECE];
                let length = reader.read(&mut piece).await?;
                piece.truncate(length);

                Ok((length > 0).then_some((piece, reader)))
            }))
        };

        stream::once(open).try_flatten().boxed()
    }

    fn prepare<'a>(&'a self, workspace: &'a Workspace, run: StageRun<'a>) -> Done<'a> {
        let stream = &run.stage.stream;
        if lock(&self.prepared)
            .get(stream)
            .is_some_and(|last| last == run.inputs)
        {
            return ok(()).boxed();
        }

        Box::pin(async move {
            let from = workspace.push_from_image(run).await?;
            check_architectures(run, &from.architectures)?;

            lock(&self.prepared).insert(stream.clone(), run.inputs.to_owned());
            Ok(())
        })
    }

    fn create<'a>(
        &'a self,
        run: StageRun<'a>,
        mut request: BuildRequest,
    ) -> BoxFuture<'a, Result<Build>> {
        request
            .annotations
            .insert(build::INPUTS, run.inputs.to_owned());
        request.context.clone_from(&run.stage.context);

        self.instantiate(&run.stage.config, run.stage.dockerfile.as_deref(), request)
    }

    fn advance<'a>(
        &'a self,
        workspace: &'a Workspace,
        run: StageRun<'a>,
        build: &'a Build,
    ) -> Done<'a> {
        patch_build(
            workspace,
            build,
            adoption(build, run.stage.dockerfile.as_deref(), run.inputs),
        )
    }

    fn cancel<'a>(
        &'a self,
        workspace: &'a Workspace,
        build: &'a Build,
        why: Cancellation,
    ) -> Done<'a> {
        patch_build(workspace, build, cancellation(build, why))
    }

    fn skip<'a>(&'a self, _: &'a Workspace, _: &'a Build) -> Done<'a> {
        ok(()).boxed()
    }

    fn fail<'a>(&'a self, _: &'a Workspace, _: &'a Build, _: &'a str) -> Done<'a> {
        ok(()).boxed()
    }

    fn tag<'a>(
        &'a self,
        catalog: &'a Catalog,
        stream: &'a str,
        tags: &'a [(&'a str, &'a ImageRef)],
    ) -> Done<'a> {
        let known = catalog.streams.get(stream).unwrap_or_default();
        let mut moved = tags.to_vec();
        moved.retain(|(tag, image)| known.newest(tag).as_ref() != Some(image));

        Box::pin(async move {
            for (tag, image) in moved {
                // The answer is a Status, which has none of an object's fields but its metadata.
                let body: DynamicObject = serde_json::from_value(mapping(stream, tag, image))?;
                let mapped = self
                    .kinds
                    .api("ImageStreamMapping")
                    .create(&PostParams::default(), &body)
                    .await;
                mapped.with_context(|| format!("tagging {stream}:{tag}"))?;
            }

            catalog.streams.refresh(stream).await.map(drop)
        })
    }

    /// OpenShift prunes a tag's history itself.
    fn untag<'a>(
        &'a self,
        _: &'a Catalog,
        stream: &'a str,
        tag: Option<&'a str>,
        _: &'a [&'a ImageRef],
    ) -> Done<'a> {
        let Some(tag) = tag else {
            return ok(()).boxed();
        };
        let name = format!("{stream}:{tag}");

        Box::pin(async move {
            let deleted = self
                .kinds
                .api("ImageStreamTag")
                .delete(&name, &DeleteParams::default())
                .await;
            unless(404, deleted).with_context(|| format!("removing {name}"))?;
            Ok(())
        })
    }

    fn needs_import(&self) -> bool {
        false
    }

    fn forget(&self) {
        lock(&self.prepared).clear();
    }
}

fn patch_build<'a>(workspace: &'a Workspace, build: &'a Build, patch: Option<Value>) -> Done<'a> {
    let Some(patch) = patch else {
        return ok(()).boxed();
    };

    Box::pin(async move {
        workspace
            .catalog
            .builds
            .patch(build.name(), &patch)
            .await
            .map(drop)
    })
}

fn check_architectures(run: StageRun<'_>, architectures: &[String]) -> Result<()> {
    const SEVERAL: &str = "OpenShift builds one architecture, and the pool has several; name one \
        in spec.architectures";

    ensure!(
        architectures.len() == 1 || run.stage.dockerfile.is_none(),
        Unfit(SEVERAL.to_owned())
    );
    Ok(())
}

/// OpenShift builds a BuildConfig as it is. Bare instructions, and a Dockerfile or a context from
/// the LayeredPool, need a Build made here.
fn own_build(
    config: &BuildConfig,
    whole: Option<&str>,
    request: &BuildRequest,
    now: Timestamp,
) -> Option<Value> {
    let whole = whole?;
    if whole == config.spec.dockerfile() && request.context.is_empty() {
        return None;
    }

    let mut build = config.instantiate(config.last_version, request);
    build["metadata"]["name"] = json!(format!("{}-{:x}", config.name(), now.as_second()));
    build["spec"]["source"]["dockerfile"] = json!(whole);
    build::add_context(&mut build["spec"]["source"], &request.context);

    Some(build)
}

/// The patch for a Build that someone else has started: its inputs, or its end.
pub(super) fn adoption(build: &Build, dockerfile: Option<&str>, inputs: &str) -> Option<Value> {
    if build.annotation(build::INPUTS).is_some() {
        return None;
    }

    // A clone of an old Build has the text of its day.
    if dockerfile.map(str::trim) != Some(build.spec.dockerfile().trim()) {
        return cancellation(
            build,
            Cancellation::Superseded("it is not a build of the current Dockerfile"),
        );
    }

    Some(json!({"metadata": {"annotations": {build::INPUTS: inputs}}}))
}

fn cancellation(build: &Build, why: Cancellation) -> Option<Value> {
    if build.status.cancelled {
        return None;
    }

    let mut patch = json!({"status": {"cancelled": true}});
    if why != Cancellation::Requested {
        patch["metadata"] = json!({"annotations": {build::VERDICT: Verdict::Superseded.as_str()}});
    }
    Some(patch)
}

/// With `lastVersion`, OpenShift refuses a request that is sent twice.
pub(super) fn request_body(config: &BuildConfig, request: &BuildRequest) -> Value {
    json!({
        "apiVersion": "build.openshift.io/v1",
        "kind": "BuildRequest",
        "metadata": {"name": config.name(), "annotations": request.annotations},
        "lastVersion": config.last_version,
        "dockerStrategyOptions": request.docker_strategy_options,
        "triggeredBy": request.triggered_by,
    })
}

/// OpenShift leaves a stream empty when its image is pushed to another registry, until it is told.
pub(super) fn mapping(stream: &str, tag: &str, image: &ImageRef) -> Value {
    json!({
        "apiVersion": "image.openshift.io/v1",
        "kind": "ImageStreamMapping",
        "metadata": {"name": stream},
        "tag": tag,
        "image": {"metadata": {"name": image.digest()}, "dockerImageReference": image},
    })
}
