//! A CronJob → the Job of one turn, and that Job → how it has gone.
//!
//! The CronJob is only a template, which `kubectl create job --from` can try by hand.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::batch::v1::{CronJob, Job, JobSpec};
use k8s_openapi::api::core::v1::{Container, EnvVar};
use kube::ResourceExt;

use super::jobs::{JobOrder, JobState, TurnJob};
use crate::api::probe::Role;
use crate::api::span::Span;
use crate::api::turn::JobRecord;
use crate::api::{clip, names};

/// The controller collects Jobs itself. This is for those that outlive their pool. A template's own
/// value could remove a Job before its verdict was read.
pub const LIFE_SECONDS: i32 = 7 * 24 * 3600;
const REASON_LIMIT: usize = 300;

/// The template's spec, if Jobs can be made from it.
pub fn spec_of(cron_job: &CronJob) -> Result<&JobSpec> {
    let name = cron_job.name_any();
    let spec = &cron_job.spec;
    let spec = spec
        .as_ref()
        .with_context(|| format!("CronJob {name} has no spec"))?;

    ensure!(
        spec.suspend == Some(true),
        "CronJob {name} would also run on its schedule, for no node; set its spec.suspend to true"
    );

    let template = spec.job_template.spec.as_ref();
    template.with_context(|| format!("CronJob {name} has no spec.jobTemplate.spec"))
}

pub fn job(cron_job: &CronJob, order: &JobOrder, node_timeout: Span) -> Result<Job> {
    let record = &order.record;

    let mut spec = spec_of(cron_job)?.clone();
    spec.active_deadline_seconds = Some(deadline(&spec, record.role, node_timeout));

    // A Job that records a debt gets its time to live once that is paid.
    spec.ttl_seconds_after_finished = record.owed.is_empty().then_some(LIFE_SECONDS);

    if let Some(pod) = &mut spec.template.spec {
        let init_containers = pod.init_containers.iter_mut().flatten();
        for container in init_containers.chain(&mut pod.containers) {
            set_variables(container, record);
        }
    }

    let template = cron_job.spec.as_ref().map(|spec| &spec.job_template);
    let mut job = Job {
        metadata: template
            .and_then(|template| template.metadata.clone())
            .unwrap_or_default(),
        spec: Some(spec),
        status: None,
    };
    job.metadata.name = Some(order.name());

    let labels = [
        (names::MANAGED_BY, names::MANAGER),
        (names::COMPONENT, record.role.as_str()),
        (names::POOL, &record.pool),
    ];
    job.labels_mut()
        .extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
    job.annotations_mut()
        .insert(names::TURN.to_owned(), serde_json::to_string(record)?);

    Ok(job)
}

/// `None` for a Job that is not a turn's.
pub fn read(job: Job) -> Option<TurnJob> {
    let record = names::annotation(&job.metadata, names::TURN)?;

    Some(TurnJob {
        record: serde_json::from_str(record).ok()?,
        state: state(&job),
        created: job.creation_timestamp()?.0,
        name: job.name_any(),
    })
}

/// A gate may be given longer by its template. A check has `nodeTimeout` at most.
fn deadline(spec: &JobSpec, role: Role, node_timeout: Span) -> i64 {
    let timeout = i64::try_from(node_timeout.duration().as_secs()).unwrap_or(i64::MAX);
    let timeout = timeout.max(1);

    match (spec.active_deadline_seconds, role) {
        (Some(own), Role::Gate) => own,
        (Some(own), Role::Check) => own.min(timeout),
        (None, _) => timeout,
    }
}

/// They come first, so that the template's own variables can refer to them.
fn set_variables(container: &mut Container, record: &JobRecord) {
    let revision = record.revision.map(|number| number.to_string());
    let ours = [
        ("LAMINATE_NODE", record.node.clone()),
        ("LAMINATE_POOL", record.pool.clone()),
        ("LAMINATE_REVISION", revision.unwrap_or_default()),
    ];

    let mut theirs = container.env.take().unwrap_or_default();
    theirs.retain(|variable| ours.iter().all(|(name, _)| *name != variable.name));

    let ours = ours.map(|(name, value)| EnvVar {
        name: name.to_owned(),
        value: Some(value),
        value_from: None,
    });
    container.env = Some(ours.into_iter().chain(theirs).collect());
}

fn state(job: &Job) -> JobState {
    let conditions = job.status.iter().flat_map(|status| &status.conditions);
    let holding = conditions
        .flatten()
        .filter(|condition| condition.status == "True");

    for condition in holding {
        if condition.type_ == "Complete" {
            return JobState::Succeeded;
        }
        if condition.type_ == "Failed" {
            let name = job.name_any();
            let namespace = job.namespace().unwrap_or_default();
            let why = condition.message.as_deref().unwrap_or("no reason is given");

            return JobState::Failed(format!(
                "Job {name} failed ({}); see `kubectl -n {namespace} logs job/{name}`",
                clip(why, REASON_LIMIT)
            ));
        }
    }

    JobState::Running
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn made(role: Role, suspend: bool, mut spec: Value) -> Result<Value> {
        let env = json!([{"name": "LAMINATE_NODE", "value": "x"}, {"name": "OWN", "value": "y"}]);
        spec["template"] = json!({"spec": {"containers": [{"name": "a", "env": env}]}});
        let spec =
            json!({"schedule": "@yearly", "suspend": suspend, "jobTemplate": {"spec": spec}});
        let cron_job = serde_json::from_value(json!({"metadata": {"name": "c"}, "spec": spec}))?;

        let record = json!({
            "turn": "t", "pool": "worker", "node": "node-0", "revision": 7, "role": role,
            "probe": "p".repeat(63),
        });
        let order = JobOrder {
            cron_job: "c".to_owned(),
            record: serde_json::from_value(record)?,
        };
        Ok(json!(job(&cron_job, &order, Span::seconds(900))?))
    }

    #[test]
    fn a_job_knows_its_turn_and_outlives_its_templates_time_to_live() {
        let job = made(Role::Check, true, json!({"ttlSecondsAfterFinished": 0})).unwrap();

        let env = job["spec"]["template"]["spec"]["containers"][0]["env"].as_array();
        let values: Vec<&Value> = env.unwrap().iter().map(|one| &one["value"]).collect();
        assert_eq!(values, ["node-0", "worker", "7", "y"]);
        assert_eq!(job["spec"]["ttlSecondsAfterFinished"], LIFE_SECONDS);
        assert!(job["metadata"]["name"].as_str().unwrap().len() <= 63);
    }

    #[test]
    fn every_job_has_a_deadline_and_only_a_gates_may_exceed_node_timeout() {
        let deadline = |role, own: Option<u32>| {
            let job = made(role, true, json!({"activeDeadlineSeconds": own})).unwrap();
            job["spec"]["activeDeadlineSeconds"].clone()
        };

        assert_eq!(deadline(Role::Gate, None), 900);
        assert_eq!(deadline(Role::Gate, Some(7200)), 7200);
        assert_eq!(deadline(Role::Check, Some(7200)), 900);
        assert_eq!(deadline(Role::Check, Some(60)), 60);
    }

    #[test]
    fn a_cron_job_that_is_not_suspended_is_refused() {
        let error = made(Role::Gate, false, json!({})).unwrap_err();

        assert!(error.to_string().contains("set its spec.suspend"));
    }
}
