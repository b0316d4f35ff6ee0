//! buildah in a Job: root with a container's default capabilities and `SETFCAP`, and no token.

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, LogParams, PostParams};
use serde_json::{Value, json};

use super::{Places, Progress, Work, owner, verdict};
use crate::api::names;
use crate::cluster::unless;

/// Within what every container runtime grants.
const LIMITS: [u64; 2] = [1024, 1024];
const LOG_LIMIT: i64 = 16 << 20;

pub async fn poll(work: &Work<'_>) -> Result<(Progress, String)> {
    let (name, jobs, pods) = (
        work.name(),
        work.cluster.own::<Job>(),
        work.cluster.own::<Pod>(),
    );
    let Some(job) = jobs
        .get_opt(&name)
        .await
        .with_context(|| format!("reading Job {name}"))?
    else {
        let files = json!({"metadata": metadata(work), "data": work.files()});
        let created = work
            .cluster
            .own::<ConfigMap>()
            .create(&PostParams::default(), &serde_json::from_value(files)?)
            .await;
        unless(409, created).with_context(|| format!("creating ConfigMap {name}"))?;
        return Ok(
            match jobs
                .create(&PostParams::default(), &serde_json::from_value(job(work))?)
                .await
            {
                Err(kube::Error::Api(status)) if matches!(status.code, 403 | 422) => (
                    Progress::Failed("CannotCreateBuildPod", status.message),
                    String::new(),
                ),
                created => created.map(|_| {
                    (
                        Progress::Pending("the Job was created".to_owned()),
                        String::new(),
                    )
                })?,
            },
        );
    };
    let selector = format!(
        "batch.kubernetes.io/controller-uid={}",
        job.uid().unwrap_or_default()
    );
    let pod = pods
        .list(&ListParams::default().labels(&selector))
        .await
        .context("listing the build's pod")?
        .items
        .pop();
    let mut log = String::new();
    for (pod, container) in pod.iter().flat_map(|pod| [(pod, "build"), (pod, "push")]) {
        let options = LogParams {
            container: Some(container.to_owned()),
            limit_bytes: Some(LOG_LIMIT),
            ..LogParams::default()
        };
        // A container that has not started has no log.
        log += &pods
            .logs(&pod.name_any(), &options)
            .await
            .unwrap_or_default();
    }
    Ok((
        verdict::of_job(
            &job,
            pod.as_ref(),
            &log,
            work.settings.builds.pending_timeout,
            Timestamp::now(),
        ),
        log,
    ))
}

pub async fn remove(work: &Work<'_>) -> Result<()> {
    let (name, with_pods) = (work.name(), DeleteParams::background());
    unless(
        404,
        work.cluster.own::<Job>().delete(&name, &with_pods).await,
    )
    .with_context(|| format!("deleting Job {name}"))?;
    unless(
        404,
        work.cluster
            .own::<ConfigMap>()
            .delete(&name, &with_pods)
            .await,
    )
    .with_context(|| format!("deleting ConfigMap {name}"))?;
    Ok(())
}

fn metadata(work: &Work<'_>) -> Value {
    json!({"name": work.name(), "labels": labels(), "ownerReferences": [owner(work.build)]})
}

fn labels() -> Value {
    json!({names::MANAGED_BY: names::MANAGER, names::COMPONENT: "build"})
}

/// Without `SYS_ADMIN`, buildah maps root into a user namespace of its own. That takes `SETFCAP`,
/// which containerd grants by default and CRI-O does not.
fn security_context() -> Value {
    json!({"runAsUser": 0, "privileged": false, "capabilities": {"add": ["SETFCAP"]}})
}

fn job(work: &Work<'_>) -> Value {
    let (settings, spec) = (&work.settings.builds, work.build.spec());
    let push_secret = work.settings.registry.push_secret.as_deref();
    let places = Places {
        context: "/build/context",
        auth_file: push_secret.map(|_| "/build/auth/.dockerconfigjson"),
        volumes: "/build/volumes",
        digest_file: "/dev/termination-log",
    };
    let mut volumes = vec![
        ("/var/lib/containers".to_owned(), json!({"emptyDir": {}})),
        (
            places.context.to_owned(),
            json!({"configMap": {"name": work.name()}}),
        ),
    ];
    volumes.extend(push_secret.map(|name| {
        (
            "/build/auth".to_owned(),
            json!({"secret": {"secretName": name}}),
        )
    }));
    volumes.extend(
        work.build
            .volumes()
            .iter()
            .enumerate()
            .map(|(index, volume)| {
                let source = if volume.is_secret {
                    json!({"secret": {"secretName": volume.source}})
                } else {
                    json!({"configMap": {"name": volume.source}})
                };
                (format!("{}/{index}", places.volumes), source)
            }),
    );
    let (mounts, volumes): (Vec<Value>, Vec<Value>) = (volumes.into_iter().enumerate())
        .map(|(index, (path, mut source))| {
            source["name"] = json!(format!("v{index}"));
            (json!({"name": source["name"], "mountPath": path}), source)
        })
        .unzip();
    let mut environment = work.settings.proxy.clone();
    environment.insert(
        "CONTAINERS_REGISTRIES_CONF".to_owned(),
        format!("{}/registries.conf", places.context),
    );
    let environment: Vec<Value> = environment
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    let own_resources = spec["resources"]
        .as_object()
        .filter(|resources| !resources.is_empty());
    let container = |name: &str, args: Vec<String>| {
        // The kubelet would expand `$(NAME)` in a user's build argument.
        let args: Vec<String> = args
            .iter()
            .map(|argument| argument.replace('$', "$$"))
            .collect();
        json!({
            "name": name,
            "image": settings.image,
            // Without options, so that the kernel's overlay is used even where the image asks for FUSE.
            "command": ["buildah", "--storage-driver=overlay", "--storage-opt=overlay.mountopt=nodev"],
            "args": args,
            "env": environment,
            "resources": own_resources.map_or_else(|| json!(settings.resources), |resources| json!(resources)),
            "volumeMounts": mounts,
            "securityContext": security_context(),
        })
    };
    let mut node_selector = spec["nodeSelector"]
        .as_object()
        .cloned()
        .map_or_else(|| json!(settings.node_selector), Value::Object);
    node_selector["kubernetes.io/arch"] = json!(work.architecture);
    let [build, push] = work.commands(&places, LIMITS);
    json!({
        "metadata": metadata(work),
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": spec["completionDeadlineSeconds"].as_u64().unwrap_or(settings.deadline.duration().as_secs()),
            "template": {
                "metadata": {"labels": labels()},
                "spec": {
                    "restartPolicy": "Never",
                    "serviceAccountName": names::BUILDER,
                    "automountServiceAccountToken": false,
                    "enableServiceLinks": false,
                    "terminationGracePeriodSeconds": 5,
                    "nodeSelector": node_selector,
                    "tolerations": settings.tolerations,
                    "initContainers": [container("build", build)],
                    "containers": [container("push", push)],
                    "volumes": volumes,
                },
            },
        },
    })
}
