//! Creates, polls and removes the Job that a build runs in.
//!
//! `job_objects` says what the Job is, and `verdict` reads how it went.

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, LogParams, PostParams};

use super::job_objects::{self, BUILD_CONTAINER, PUSH_CONTAINER};
use super::verdict::{self, Progress};
use super::work::Work;
use crate::cluster::unless;

const LOG_LIMIT: i64 = 16 << 20;

pub async fn poll(work: &Work<'_>) -> Result<(Progress, String)> {
    let name = work.name();
    let job = work.cluster.own::<Job>().get_opt(&name).await;
    let Some(job) = job.with_context(|| format!("reading Job {name}"))? else {
        return Ok((create(work).await?, String::new()));
    };

    let selector = format!(
        "batch.kubernetes.io/controller-uid={}",
        job.uid().unwrap_or_default()
    );
    let pods = work
        .cluster
        .own::<Pod>()
        .list(&ListParams::default().labels(&selector))
        .await;
    let pod = pods.context("listing the build's pod")?.items.pop();

    let log = match &pod {
        Some(pod) => read_log(work, pod).await,
        None => String::new(),
    };

    let timeout = work.settings.builds.pending_timeout;
    let progress = verdict::of_job(&job, pod.as_ref(), &log, timeout, Timestamp::now());

    Ok((progress, log))
}

pub async fn remove(work: &Work<'_>) -> Result<()> {
    let name = work.name();
    let with_pods = DeleteParams::background();

    let deleted = work.cluster.own::<Job>().delete(&name, &with_pods).await;
    unless(404, deleted).with_context(|| format!("deleting Job {name}"))?;

    let deleted = work
        .cluster
        .own::<ConfigMap>()
        .delete(&name, &with_pods)
        .await;
    unless(404, deleted).with_context(|| format!("deleting ConfigMap {name}"))?;

    Ok(())
}

async fn create(work: &Work<'_>) -> Result<Progress> {
    let options = PostParams::default();
    let context = work.context().await?;

    let files = serde_json::from_value(job_objects::config_map(work))?;
    let created = work
        .cluster
        .own::<ConfigMap>()
        .create(&options, &files)
        .await;
    unless(409, created).with_context(|| format!("creating ConfigMap {}", work.name()))?;

    let job = serde_json::from_value(job_objects::job(work, &context))?;
    match work.cluster.own::<Job>().create(&options, &job).await {
        Ok(_) => Ok(Progress::Pending("the Job was created".to_owned())),
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 422) => {
            Ok(Progress::Failed("CannotCreateBuildPod", status.message))
        }
        Err(error) => Err(error.into()),
    }
}

async fn read_log(work: &Work<'_>, pod: &Pod) -> String {
    let mut log = String::new();

    for container in [BUILD_CONTAINER, PUSH_CONTAINER] {
        let options = LogParams {
            container: Some(container.to_owned()),
            limit_bytes: Some(LOG_LIMIT),
            ..LogParams::default()
        };

        // A container that has not started has no log.
        log += &work
            .cluster
            .own::<Pod>()
            .logs(&pod.name_any(), &options)
            .await
            .unwrap_or_default();
    }

    log
}
