//! One architecture's part of a Build → the Job that runs buildah, and the ConfigMap of its files.
//!
//! The Job builds in an init container and pushes in its main one. Both run as root, with a
//! container's default capabilities and `SETFCAP`, and no token.

use serde_json::{Value, json};

use super::work::{Places, Ulimits, Work, owner};
use crate::api::build::Volume;
use crate::api::names;
use crate::plan::build::context::Files;

pub const BUILD_CONTAINER: &str = "build";
pub const PUSH_CONTAINER: &str = "push";

/// Within what every container runtime grants.
const LIMITS: Ulimits = Ulimits {
    files: 1024,
    processes: 1024,
};
const CONTEXT: &str = "context";
const AUTH_DIRECTORY: &str = "/build/auth";
/// Without options, so that the kernel's overlay is used even where the image asks for FUSE.
const BUILDAH: [&str; 3] = [
    "buildah",
    "--storage-driver=overlay",
    "--storage-opt=overlay.mountopt=nodev",
];

pub fn config_map(work: &Work<'_>) -> Value {
    json!({"metadata": metadata(work), "data": work.files()})
}

pub fn job(work: &Work<'_>, context: &Files) -> Value {
    let auth_file = format!("{AUTH_DIRECTORY}/.dockerconfigjson");
    let has_login = work.settings.registry.push_secret.is_some();
    let places = Places {
        files: "/build/files",
        context: "/build/context",
        auth_file: has_login.then_some(&auth_file),
        volumes: "/build/volumes",
        digest_file: "/dev/termination-log",
    };

    let (volumes, mounts) = volumes_and_mounts(work, &places, context);

    let build_arguments = work.build_arguments(&places, LIMITS);
    let build = container(work, &places, &mounts, BUILD_CONTAINER, &build_arguments);

    let push_arguments = work.push_arguments(&places);
    let push = container(work, &places, &mounts, PUSH_CONTAINER, &push_arguments);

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
                    "nodeSelector": node_selector(work),
                    "tolerations": work.settings.builds.tolerations,
                    "initContainers": [build],
                    "containers": [push],
                    "volumes": volumes,
                },
            },
        },
    })
}

fn node_selector(work: &Work<'_>) -> Value {
    let mut selector = match &work.build.spec.node_selector {
        Some(own) => json!(own),
        None => json!(work.settings.builds.node_selector),
    };
    selector["kubernetes.io/arch"] = json!(work.architecture);

    selector
}

fn volumes_and_mounts(
    work: &Work<'_>,
    places: &Places<'_>,
    context: &Files,
) -> (Vec<Value>, Vec<Value>) {
    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    for (index, (path, mut source)) in volume_sources(work, places).into_iter().enumerate() {
        source["name"] = json!(format!("v{index}"));
        mounts.push(json!({"name": source["name"], "mountPath": path}));
        volumes.push(source);
    }

    // The top of such a volume has the kubelet's links, and only a directory in it has plain files.
    mounts.push(json!({"name": CONTEXT, "mountPath": places.context, "subPath": CONTEXT}));
    volumes.push(context_volume(&work.build.spec.context(), context));

    (volumes, mounts)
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
