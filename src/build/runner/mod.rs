//! Runs a Build with buildah: in a Job, or as a child of the controller.

mod job;
mod local;
mod verdict;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use serde_json::{Value, json};

use self::local::Local;
use crate::api::build::{self, Build};
use crate::api::build_settings;
use crate::api::image_name::is_loopback;
use crate::api::settings::Settings;
use crate::api::stream::text;
use crate::cluster::Cluster;
use crate::config::{paths, registries_conf};
use crate::registry::access::Access;

/// The repository, beside the image streams', that holds buildah's layer cache.
const CACHE_REPOSITORY: &str = "laminate-cache";

pub enum Runner {
    Job,
    Local(Local),
}

/// One architecture's part of a Build.
pub struct Work<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub access: &'a Access,
    pub build: &'a Build,
    pub architecture: &'a str,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Pending(String),
    Running,
    /// With the digest.
    Pushed(String),
    /// With one of OpenShift's reasons, or one in their style.
    Failed(&'static str, String),
}

/// Where buildah finds what it is given.
struct Places<'a> {
    /// Holds [`Work::files`].
    context: &'a str,
    auth_file: Option<&'a str>,
    /// Holds a directory for each of the Build's volumes, named by its index.
    volumes: &'a str,
    digest_file: &'a str,
}

impl Runner {
    pub fn new(kind: build_settings::Runner, storage: std::path::PathBuf) -> Self {
        match kind {
            build_settings::Runner::Job => Self::Job,
            build_settings::Runner::Local => Self::Local(Local::new(storage)),
        }
    }

    /// Starts the work unless it runs, which is how a restarted controller adopts it. Also returns its log.
    pub async fn poll(&self, work: &Work<'_>) -> Result<(Progress, String)> {
        match self {
            Self::Job => job::poll(work).await,
            Self::Local(local) => local.poll(work).await,
        }
    }

    /// Ends the work, and removes what it ran in.
    pub async fn clean_up(&self, work: &Work<'_>) -> Result<()> {
        match self {
            Self::Job => job::remove(work).await,
            Self::Local(local) => {
                local.remove(work);
                Ok(())
            }
        }
    }
}

pub fn owner(build: &Build) -> Value {
    json!({"apiVersion": "laminate.dev/v1alpha1", "kind": "Build", "name": build.name(), "uid": build.0.uid()})
}

/// What a volume holds, by file name. An error names what is missing.
pub async fn contents(
    cluster: &Cluster,
    volume: &build::Volume,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let path = paths::clean(&volume.path).context("a volume's destinationPath")?;
    ensure!(
        !path.contains([':', ',']),
        "the destinationPath {path} holds a colon or a comma; choose another"
    );
    if volume.is_secret {
        return cluster.secret(&volume.source).await;
    }
    Ok(cluster
        .config_map(&volume.source)
        .await?
        .into_iter()
        .map(|(name, text)| (name, text.into_bytes()))
        .collect())
}

impl Work<'_> {
    /// Unique to this Build, and short enough for a label.
    fn name(&self) -> String {
        let build = self.build.name().replace('.', "-");
        let tail = build[build.len().saturating_sub(44)..].trim_start_matches('-');
        format!(
            "{tail}-{:.8}-{:.5}",
            self.architecture,
            self.build.0.uid().unwrap_or_default()
        )
    }

    /// The Containerfile, and the settings that buildah reads from files.
    fn files(&self) -> BTreeMap<String, String> {
        let own = self
            .settings
            .registry
            .repository
            .split('/')
            .next()
            .filter(|host| is_loopback(host));
        let plain: Vec<String> = self
            .access
            .insecure
            .iter()
            .cloned()
            .chain(own.map(str::to_owned))
            .collect();
        let mut files = BTreeMap::from([
            (
                "Containerfile".to_owned(),
                text(&self.build.spec()["source"]["dockerfile"]).to_owned(),
            ),
            (
                "registries.conf".to_owned(),
                registries_conf::write(self.access.mirrors.rules(), &plain),
            ),
            (
                "policy.json".to_owned(),
                json!({"default": [{"type": "insecureAcceptAnything"}]}).to_string(),
            ),
        ]);
        files.extend(
            self.access
                .authorities
                .iter()
                .enumerate()
                .map(|(index, pem)| (format!("ca-{index}.crt"), pem.clone())),
        );
        files
    }

    /// The arguments of `buildah build` and of `buildah push`.
    fn commands(&self, places: &Places<'_>, limits: [u64; 2]) -> [Vec<String>; 2] {
        let (context, image) = (places.context, format!("localhost/{}", self.name()));
        let mut shared = vec![
            format!("--cert-dir={context}"),
            format!("--signature-policy={context}/policy.json"),
        ];
        shared.extend(places.auth_file.map(|file| format!("--authfile={file}")));
        let cache = self.settings.registry.repository_of(CACHE_REPOSITORY);
        let mut build: Vec<String> = [
            "build",
            "--isolation=chroot",
            "--network=host",
            "--layers",
            "--identity-label=false",
        ]
        .map(str::to_owned)
        .into();
        // buildah would mount its own over these two files, and a step's changes to them would be lost.
        build.extend(["--no-hosts", "--no-hostname"].map(str::to_owned));
        // People start a build by hand to pick up fixed packages, which a cached layer would hide.
        let is_fresh = self.build.annotation(build::AUTOMATIC).is_none()
            || self.build.spec()["strategy"]["dockerStrategy"]["noCache"] == true;
        build.push(if is_fresh {
            "--no-cache".to_owned()
        } else {
            format!("--cache-from={cache}")
        });
        build.extend([
            format!("--cache-to={cache}"),
            format!("--platform=linux/{}", self.architecture),
            format!("--tag={image}"),
        ]);
        // Unless it is told the limits, buildah tries to raise them, which takes a capability.
        build.extend(
            ["nofile", "nproc"]
                .iter()
                .zip(limits)
                .map(|(name, limit)| format!("--ulimit={name}={limit}:{limit}")),
        );
        build.extend(
            self.build
                .arguments()
                .iter()
                .map(|argument| format!("--build-arg={argument}")),
        );
        let volumes = self.build.volumes().into_iter().enumerate();
        build.extend(volumes.map(|(index, volume)| {
            format!("--volume={}/{index}:{}:ro", places.volumes, volume.path)
        }));
        build.extend(shared.clone());
        build.extend([
            format!("--file={context}/Containerfile"),
            context.to_owned(),
        ]);
        let target = format!(
            "docker://{}-{}",
            text(&self.build.spec()["output"]["to"]["name"]),
            self.architecture
        );
        let push = [
            "push".to_owned(),
            format!("--digestfile={}", places.digest_file),
        ]
        .into_iter()
        .chain(shared)
        .chain([image, target]);
        [build, push.collect()]
    }
}
