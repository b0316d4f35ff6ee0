//! A build's Job and pod → how far it has got, or why it failed.
//!
//! The reason decides whether the same build is tried again; see `Build::may_pass`.

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{Job, JobCondition};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};

use super::job_objects::PUSH_CONTAINER;
use crate::api::span::Span;

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Pending(String),
    Running,
    /// With the digest.
    Pushed(String),
    /// With one of OpenShift's reasons, or one in their style.
    Failed(&'static str, String),
}

/// A step of the Containerfile failed, unless buildah never had an image to run it in.
pub fn of_build_step(log: &str) -> Progress {
    match log.lines().rfind(|line| line.starts_with("Error")) {
        Some(line) if line.contains("creating build container") => Progress::Failed(
            "FetchImageContentFailed",
            "an image could not be pulled".to_owned(),
        ),
        Some(line) if line.contains("checking on sources under") => Progress::Failed(
            "DockerBuildFailed",
            "a file to copy is missing; supply it in spec.buildContext of the LayeredPool"
                .to_owned(),
        ),
        _ => Progress::Failed(
            "DockerBuildFailed",
            "a step failed; correct the Dockerfile or the packages, or start the build again"
                .to_owned(),
        ),
    }
}

pub fn refused_push() -> Progress {
    Progress::Failed(
        "PushImageToRegistryFailed",
        "the registry did not take the image; check registry.pushSecret, and that the tags buil* may move".to_owned(),
    )
}

pub fn out_of_time() -> Progress {
    Progress::Failed(
        "DeadlineExceeded",
        "the build ran out of time; raise the setting builds.deadline".to_owned(),
    )
}

pub fn of_job(
    job: &Job,
    pod: Option<&Pod>,
    log: &str,
    pending_timeout: Span,
    now: Timestamp,
) -> Progress {
    let failure = failure_of(job);
    if failure.is_some_and(|failure| failure.reason.as_deref() == Some("DeadlineExceeded")) {
        return out_of_time();
    }

    let created = job.metadata.creation_timestamp.as_ref();
    let is_late = created.is_some_and(|created| pending_timeout.after(created.0) < now);
    let waiting = |reason: &'static str, message: String| {
        if is_late {
            Progress::Failed(reason, message)
        } else {
            Progress::Pending(message)
        }
    };
    let deleted = Progress::Failed("BuildPodDeleted", "the build's pod was deleted".to_owned());

    let Some(Pod {
        metadata,
        status: Some(status),
        ..
    }) = pod
    else {
        let no_pod = "the Job has no pod; look at its events, and at quotas and Pod Security";
        return if failure.is_some() {
            deleted
        } else {
            waiting("CannotCreateBuildPod", no_pod.to_owned())
        };
    };

    if let Some(why) = eviction(status) {
        return Progress::Failed(
            "BuildPodEvicted",
            format!("the build's pod was evicted: {why}"),
        );
    }
    if let Some(why) = pod_condition(status, "PodScheduled", "False") {
        return waiting(
            "BuildPodUnschedulable",
            format!("the pod cannot be scheduled: {why}"),
        );
    }
    if metadata.deletion_timestamp.is_some() {
        return deleted;
    }

    let mut containers = status
        .init_container_statuses
        .iter()
        .chain(&status.container_statuses)
        .flatten();
    let progress = containers.find_map(|container| of_container(container, log));

    progress
        .unwrap_or_else(|| waiting("CannotCreateBuildPod", "the pod has not started".to_owned()))
}

/// The condition by which a Job has failed, or is about to.
fn failure_of(job: &Job) -> Option<&JobCondition> {
    let conditions = job.status.as_ref()?.conditions.as_ref()?;

    conditions.iter().find(|condition| {
        matches!(condition.type_.as_str(), "Failed" | "FailureTarget") && condition.status == "True"
    })
}

/// Why the pod was evicted, if it was.
fn eviction(status: &PodStatus) -> Option<&str> {
    let disruption = pod_condition(status, "DisruptionTarget", "True");
    if status.reason.as_deref() != Some("Evicted") && disruption.is_none() {
        return None;
    }

    Some(status.message.as_deref().or(disruption).unwrap_or_default())
}

/// The condition's message, if it has this status.
fn pod_condition<'a>(status: &'a PodStatus, kind: &str, wanted: &str) -> Option<&'a str> {
    let mut conditions = status.conditions.iter().flatten();
    let condition =
        conditions.find(|condition| condition.type_ == kind && condition.status == wanted)?;

    Some(condition.message.as_deref().unwrap_or_default())
}

/// `None` if it has not started yet, or has handed over to the next.
fn of_container(container: &ContainerStatus, log: &str) -> Option<Progress> {
    const PULL_FAILURES: [&str; 3] = ["ErrImagePull", "ImagePullBackOff", "InvalidImageName"];

    let state = container.state.as_ref()?;
    let is_push = container.name == PUSH_CONTAINER;

    if let Some(waiting) = &state.waiting {
        if PULL_FAILURES.contains(&waiting.reason.as_deref().unwrap_or_default()) {
            let said = waiting.message.as_deref().unwrap_or_default();
            let message = format!("the setting builds.image cannot be pulled: {said}");
            return Some(Progress::Failed("PullBuilderImageFailed", message));
        }

        return (is_push && !log.is_empty()).then_some(Progress::Running);
    }

    let Some(ended) = &state.terminated else {
        return state.running.as_ref().map(|_| Progress::Running);
    };
    if ended.exit_code == 0 {
        let digest = ended.message.as_deref().unwrap_or_default().trim();
        return is_push.then(|| Progress::Pushed(digest.to_owned()));
    }

    if ended.reason.as_deref() == Some("OOMKilled") {
        let message = "the build ran out of memory; raise the setting builds.resources";
        return Some(Progress::Failed("OutOfMemoryKilled", message.to_owned()));
    }

    Some(if is_push {
        refused_push()
    } else {
        of_build_step(log)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reason(job_status: Value, pod_status: Value, log: &str, seconds: i64) -> String {
        let job = json!({
            "metadata": {"creationTimestamp": "1970-01-01T00:00:00Z"},
            "status": job_status,
        });
        let pod: Option<Pod> = pod_status
            .is_object()
            .then(|| serde_json::from_value(json!({"status": pod_status})).unwrap());
        match of_job(
            &serde_json::from_value(job).unwrap(),
            pod.as_ref(),
            log,
            Span::seconds(60),
            Timestamp::from_second(seconds).unwrap(),
        ) {
            Progress::Failed(reason, _) => reason.into(),
            Progress::Pending(_) => "Pending".into(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn each_way_to_fail_has_its_reason() {
        let container = |name, state: Value| {
            json!([{
                "name": name,
                "state": state,
                "image": "",
                "imageID": "",
                "ready": false,
                "restartCount": 0,
            }])
        };
        let build = |state| json!({"initContainerStatuses": container("build", state)});
        let unschedulable = json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
        let failed = |reason| {
            json!({
                "conditions": [{"type": "Failed", "status": "True", "reason": reason}],
            })
        };
        let exit = |code| json!({"terminated": {"exitCode": code}});
        for (job, pod, log, seconds, expected) in [
            (
                json!({}),
                build(exit(1)),
                "Error: building at STEP",
                1,
                "DockerBuildFailed",
            ),
            (
                json!({}),
                build(exit(125)),
                "Error: creating build container: no",
                1,
                "FetchImageContentFailed",
            ),
            (
                json!({}),
                build(json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}})),
                "",
                1,
                "OutOfMemoryKilled",
            ),
            (
                json!({}),
                build(json!({"waiting": {"reason": "ImagePullBackOff"}})),
                "",
                1,
                "PullBuilderImageFailed",
            ),
            (json!({}), build(json!({"running": {}})), "", 999, "Running"),
            (
                json!({}),
                json!({"containerStatuses": container("push", exit(125))}),
                "",
                1,
                "PushImageToRegistryFailed",
            ),
            (
                json!({}),
                json!({"reason": "Evicted"}),
                "",
                1,
                "BuildPodEvicted",
            ),
            (json!({}), unschedulable.clone(), "", 59, "Pending"),
            (json!({}), unschedulable, "", 61, "BuildPodUnschedulable"),
            (json!({}), Value::Null, "", 61, "CannotCreateBuildPod"),
            (
                failed("BackoffLimitExceeded"),
                Value::Null,
                "",
                1,
                "BuildPodDeleted",
            ),
            (
                failed("DeadlineExceeded"),
                Value::Null,
                "",
                1,
                "DeadlineExceeded",
            ),
        ] {
            assert_eq!(reason(job, pod, log, seconds), expected);
        }
    }
}
