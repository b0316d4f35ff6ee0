//! One architecture's part of a Build → the files and arguments that buildah is given.
//!
//! Both runners use these, and so build alike. Users' text is only ever an argument or a file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::api::build::{self, Build, Volume};
use crate::api::image_name::is_loopback;
use crate::api::settings::Settings;
use crate::api::stream::CACHE_REPOSITORY;
use crate::build::context;
use crate::cluster::Cluster;
use crate::config::{paths, registries_conf};
use crate::plan::build::context::Files;
use crate::registry::access::Access;

/// A step's cache key ignores what its volumes hold, and takes in this variable.
const VOLUMES_VARIABLE: &str = "LAMINATE_VOLUMES";

const BUILD_COMMAND: [&str; 7] = [
    "build",
    "--isolation=chroot",
    "--network=host",
    "--layers",
    "--identity-label=false",
    // buildah would mount its own over these two files, and a step's changes to them would be lost.
    "--no-hosts",
    "--no-hostname",
];

pub struct Work<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub access: &'a Access,
    pub build: &'a Build,
    pub architecture: &'a str,
}

/// Where buildah finds what it is given.
pub(super) struct Places<'a> {
    /// Holds [`Work::files`].
    pub files: &'a str,
    /// Holds [`Work::context`].
    pub context: &'a str,
    pub auth_file: Option<&'a str>,
    /// Holds a directory for each of the Build's volumes, named by its index.
    pub volumes: &'a str,
    pub digest_file: &'a str,
}

/// Unless it is told these, buildah tries to raise them, which takes a capability.
#[derive(Clone, Copy)]
pub(super) struct Ulimits {
    pub files: u64,
    pub processes: u64,
}

/// The reference by which what was made for a Build goes with it.
pub fn owner(build: &Build) -> Value {
    json!({
        "apiVersion": "laminate.dev/v1alpha1",
        "kind": "Build",
        "name": build.name(),
        "uid": build.metadata.uid,
    })
}

/// What a volume holds, by file name. An error names what is missing.
pub async fn contents(cluster: &Cluster, volume: &Volume) -> Result<BTreeMap<String, Vec<u8>>> {
    let path = paths::clean(&volume.path).context("a volume's destinationPath")?;
    ensure!(
        !path.contains([':', ',']),
        "the destinationPath {path} holds a colon or a comma; choose another"
    );

    context::entries(cluster, volume).await
}

impl Work<'_> {
    /// Unique to this Build, and short enough for a label.
    pub(super) fn name(&self) -> String {
        let build = self.build.name().replace('.', "-");
        let tail = build[build.len().saturating_sub(44)..].trim_start_matches('-');
        let uid = self.build.metadata.uid.as_deref().unwrap_or_default();

        format!("{tail}-{:.8}-{uid:.5}", self.architecture)
    }

    pub(super) fn deadline_seconds(&self) -> u64 {
        let default = self.settings.builds.deadline.duration().as_secs();

        self.build
            .spec
            .completion_deadline_seconds
            .unwrap_or(default)
    }

    /// What the Containerfile can copy.
    pub(super) async fn context(&self) -> Result<Files> {
        context::read(self.cluster, &self.build.spec.context()).await
    }

    /// The Containerfile, and the settings that buildah reads from files.
    pub(super) fn files(&self) -> BTreeMap<String, String> {
        let mut plain_http = self.access.insecure.clone();
        let own_host = self
            .settings
            .registry
            .repository
            .split('/')
            .next()
            .unwrap_or_default();
        if is_loopback(own_host) {
            plain_http.push(own_host.to_owned());
        }

        let registries = registries_conf::write(self.access.mirrors.rules(), &plain_http);
        let policy = json!({"default": [{"type": "insecureAcceptAnything"}]});

        let mut files = BTreeMap::from([
            (
                "Containerfile".to_owned(),
                self.build.spec.dockerfile().to_owned(),
            ),
            ("registries.conf".to_owned(), registries),
            ("policy.json".to_owned(), policy.to_string()),
        ]);
        for (index, pem) in self.access.authorities.iter().enumerate() {
            files.insert(format!("ca-{index}.crt"), pem.clone());
        }

        files
    }

    pub(super) fn build_arguments(&self, places: &Places<'_>, limits: Ulimits) -> Vec<String> {
        let options = self.build.spec.options();
        let mut args = Vec::from(BUILD_COMMAND.map(str::to_owned));
        args.extend(self.cache_arguments());

        args.push(format!("--platform=linux/{}", self.architecture));
        args.push(format!("--tag={}", self.local_image()));
        args.push(format!("--ulimit=nofile={0}:{0}", limits.files));
        args.push(format!("--ulimit=nproc={0}:{0}", limits.processes));

        for argument in options.build_args {
            args.push(format!("--build-arg={}={}", argument.name, argument.value));
        }
        for (index, volume) in self.build.spec.volumes().iter().enumerate() {
            args.push(format!(
                "--volume={}/{index}:{}:ro",
                places.volumes, volume.path
            ));
        }

        args.extend(registry_arguments(places));
        args.push(format!("--file={}/Containerfile", places.files));
        args.push(places.context.to_owned());
        args
    }

    pub(super) fn push_arguments(&self, places: &Places<'_>) -> Vec<String> {
        let mut args = vec![
            "push".to_owned(),
            format!("--digestfile={}", places.digest_file),
        ];

        args.extend(registry_arguments(places));
        args.push(self.local_image());
        args.push(format!(
            "docker://{}-{}",
            self.build.spec.output(),
            self.architecture
        ));
        args
    }

    fn cache_arguments(&self) -> Vec<String> {
        let cache = self.settings.registry.repository_of(CACHE_REPOSITORY);
        let has_cache = self.build.annotation(build::CACHE_REFUSED).is_none();
        let mut args = Vec::new();

        // People start a build by hand to pick up fixed packages, which a cached layer would hide.
        if !self.build.is_automatic() || self.build.spec.options().no_cache == Some(true) {
            args.push("--no-cache".to_owned());
        } else if has_cache {
            args.push(format!("--cache-from={cache}"));
        }
        if has_cache {
            args.push(format!("--cache-to={cache}"));
        }

        if let Some(fingerprint) = self.build.annotation(build::VOLUMES) {
            args.push(format!("--env={VOLUMES_VARIABLE}={fingerprint}"));
        }
        args
    }

    fn local_image(&self) -> String {
        format!("localhost/{}", self.name())
    }
}

fn registry_arguments(places: &Places<'_>) -> Vec<String> {
    let files = places.files;
    let mut args = vec![
        format!("--cert-dir={files}"),
        format!("--signature-policy={files}/policy.json"),
    ];

    args.extend(places.auth_file.map(|file| format!("--authfile={file}")));
    args
}
