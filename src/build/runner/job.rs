//! buildah in a Job: root with a container's default capabilities and `SETFCAP`, and no token.
//!
//! The Job builds in an init container and pushes in its main one. `verdict` reads how it went.

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, LogParams, PostParams};
use serde_json::{Value, json};

use super::verdict::{self, Progress};
use super::work::{Places, Ulimits, Work, owner};
use crate::api::build::Volume;
use crate::api::names;
use crate::cluster::unless;
use crate::plan::build::context::Files;

/// Within what every container runtime grants.
const LIMITS: Ulimits = Ulimits {
    files: 1024,
    processes: 1024,
};
const LOG_LIMIT: i64 = 16 << 20;
const CONTEXT: &str = "context";
const AUTH_DIRECTORY: &str = "/build/auth";
/// Without options, so that the kernel's overlay is used even where the image asks for FUSE.
const BUILDAH: [&str; 3] = [
    "buildah",
    "--storage-driver=overlay",
    "--storage-opt=overlay.mountopt=nodev",
];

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

    Ok((
        verdict::of_job(&job, pod.as_ref(), &log, timeout, Timestamp::now()),
        log,
    ))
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

    let files = serde_json::from_value(json!({"metadata": metadata(work), "data": work.files()}))?;
    let created = work
        .cluster
        .own::<ConfigMap>()
        .create(&options, &files)
        .await;
    unless(409, created).with_context(|| format!("creating ConfigMap {}", work.name()))?;

    match work
        .cluster
        .own::<Job>()
        .create(&options, &serde_json::from_value(job(work, &context))?)
        .await
    {
        Ok(_) => Ok(Progress::Pending("the Job was created".to_owned())),
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 422) => {
            Ok(Progress::Failed("CannotCreateBuildPod", status.message))
        }
        Err(error) => Err(error.into()),
    }
}

async fn read_log(work: &Work<'_>, pod: &Pod) -> String {
    let mut log = String::new();

    for container in ["build", "push"] {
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

fn job(work: &Work<'_>, context: &Files) -> Value {
    let settings = &work.settings.builds;
    let auth_file = format!("{AUTH_DIRECTORY}/.dockerconfigjson");
    let has_login = work.settings.registry.push_secret.is_some();
    let places = Places {
        files: "/build/files",
        context: "/build/context",
        auth_file: has_login.then_some(&auth_file),
        volumes: "/build/volumes",
        digest_file: "/dev/termination-log",
    };

    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    for (index, (path, mut source)) in volume_sources(work, &places).into_iter().enumerate() {
        source["name"] = json!(format!("v{index}"));
        mounts.push(json!({"name": source["name"], "mountPath": path}));
        volumes.push(source);
    }

    // The top of such a volume has the kubelet's links, and only a directory in it has plain files.
    mounts.push(json!({"name": CONTEXT, "mountPath": places.context, "subPath": CONTEXT}));
    volumes.push(context_volume(&work.build.spec.context(), context));

    let mut node_selector = match &work.build.spec.node_selector {
        Some(own) => json!(own),
        None => json!(settings.node_selector),
    };
    node_selector["kubernetes.io/arch"] = json!(work.architecture);

    let build = container(
        work,
        &places,
        &mounts,
        "build",
        &work.build_arguments(&places, LIMITS),
    );
    let push = container(
        work,
        &places,
        &mounts,
        "push",
        &work.push_arguments(&places),
    );

    json!({
        "metadata": metadata(work),
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": work.deadline_seconds(),
            "template": {
                "metadata": {"labels": labels()},
                "spec": {
                    "restartPolicy": "Never",
                    "serviceAccountName": names::BUILDER,
                    "automountServiceAccountToken": false,
                    "imagePullSecrets": work.settings.pod_pull_secrets(),
                    "enableServiceLinks": false,
                    "terminationGracePeriodSeconds": 5,
                    "nodeSelector": node_selector,
                    "tolerations": settings.tolerations,
                    "initContainers": [build],
                    "containers": [push],
                    "volumes": volumes,
                },
            },
        },
    })
}

/// Each with the path that it is mounted at.
fn volume_sources(work: &Work<'_>, places: &Places<'_>) -> Vec<(String, Value)> {
    let secret = |name: &str| json!({"secret": {"secretName": name}});
    let config_map = |name: &str| json!({"configMap": {"name": name}});

    let mut sources = vec![
        ("/var/lib/containers".to_owned(), json!({"emptyDir": {}})),
        (places.files.to_owned(), config_map(&work.name())),
    ];
    if let Some(login) = &work.settings.registry.push_secret {
        sources.push((AUTH_DIRECTORY.to_owned(), secret(login)));
    }

    for (index, volume) in work.build.spec.volumes().iter().enumerate() {
        let source = if volume.is_secret {
            secret(&volume.source)
        } else {
            config_map(&volume.source)
        };
        sources.push((format!("{}/{index}", places.volumes), source));
    }

    sources
}

fn context_volume(sources: &[Volume], files: &Files) -> Value {
    if files.is_empty() {
        return json!({"name": CONTEXT, "emptyDir": {}});
    }

    let mut projections = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        let items: Vec<Value> = files
            .iter()
            .filter(|(_, file)| file.source == index)
            .map(|(path, file)| json!({"key": file.key, "path": format!("{CONTEXT}/{path}")}))
            .collect();

        let kind = if source.is_secret {
            "secret"
        } else {
            "configMap"
        };
        projections.push(json!({kind: {"name": source.source, "items": items}}));
    }

    json!({"name": CONTEXT, "projected": {"sources": projections}})
}

fn container(
    work: &Work<'_>,
    places: &Places<'_>,
    mounts: &[Value],
    name: &str,
    args: &[String],
) -> Value {
    let settings = &work.settings.builds;

    // The kubelet would expand `$(NAME)` in a user's build argument.
    let args: Vec<String> = args
        .iter()
        .map(|argument| argument.replace('$', "$$"))
        .collect();

    let mut variables = work.settings.proxy.clone();
    variables.insert(
        "CONTAINERS_REGISTRIES_CONF".to_owned(),
        format!("{}/registries.conf", places.files),
    );
    let variables: Vec<Value> = variables
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();

    let own_resources = &work.build.spec.resources;
    let resources = if own_resources.is_empty() {
        json!(settings.resources)
    } else {
        json!(own_resources)
    };

    json!({
        "name": name,
        "image": settings.image,
        "command": BUILDAH,
        "args": args,
        "env": variables,
        "resources": resources,
        "volumeMounts": mounts,
        "securityContext": security_context(),
    })
}

/// Without `SYS_ADMIN`, buildah maps root into a user namespace of its own. That takes `SETFCAP`,
/// which containerd grants by default and CRI-O does not.
fn security_context() -> Value {
    json!({"runAsUser": 0, "privileged": false, "capabilities": {"add": ["SETFCAP"]}})
}

fn metadata(work: &Work<'_>) -> Value {
    json!({"name": work.name(), "labels": labels(), "ownerReferences": [owner(work.build)]})
}

fn labels() -> Value {
    json!({names::MANAGED_BY: names::MANAGER, names::COMPONENT: "build"})
}
