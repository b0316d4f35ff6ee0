//! Reading ImageStreams, BuildConfigs and Builds: OpenShift's own where it has them, else the CRDs.
//!
//! Both have one schema, and so read alike. What differs in writing them is in `backend`.

use std::sync::Arc;

use anyhow::{Context, Result};
use kube::Api;
use kube::api::{DynamicObject, ListParams, ObjectMeta};
use serde_json::json;

use crate::api::build::{self, Build, BuildConfig, Platform};
use crate::api::stream::{self, CONTENT, CUSTOM, StatusTags, Stream};
use crate::api::{names, sha256_hex};
use crate::cluster::cache::Cache;
use crate::cluster::{Cluster, Wake};

/// The way to the three kinds in laminate's namespace.
#[derive(Clone)]
pub struct Kinds {
    pub cluster: Cluster,
    pub platform: Platform,
}

/// A watched copy of them.
pub struct Catalog {
    pub kinds: Kinds,
    pub streams: Arc<Cache<Stream>>,
    pub configs: Arc<Cache<BuildConfig>>,
    pub builds: Arc<Cache<Build>>,
}

impl Kinds {
    /// Goes by the APIService, which also answers while the server behind it is down.
    pub async fn detect(cluster: &Cluster) -> Result<Self> {
        let services = cluster.dynamic("apiregistration.k8s.io/v1", "APIService", None);
        let service = services.get_opt("v1.build.openshift.io").await;
        let service = service.context("looking for OpenShift's build API")?;

        Ok(Self {
            cluster: cluster.clone(),
            platform: platform_behind(service.as_ref()),
        })
    }

    pub fn is_openshift(&self) -> bool {
        self.platform == Platform::OpenShift
    }

    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        let cluster = &self.cluster;

        Api::namespaced_with(
            cluster.client.clone(),
            &cluster.namespace,
            &self.platform.resource(kind),
        )
    }

    pub async fn list(&self, kind: &str) -> Result<Vec<DynamicObject>> {
        let listed = self.api(kind).list(&ListParams::default()).await;

        Ok(listed.with_context(|| format!("listing {kind}s"))?.items)
    }

    pub async fn build(&self, name: &str) -> Result<Build> {
        let build = self.api("Build").get(name).await;

        Ok(build
            .with_context(|| format!("reading Build {name}"))?
            .into())
    }

    pub async fn config(&self, name: &str) -> Result<BuildConfig> {
        let config = self.api("BuildConfig").get(name).await;

        Ok(config
            .with_context(|| format!("reading BuildConfig {name}"))?
            .into())
    }

    async fn watch<T>(
        &self,
        kind: &str,
        wake: &Wake,
        metadata: fn(&T) -> &ObjectMeta,
    ) -> Result<Arc<Cache<T>>>
    where
        T: From<DynamicObject> + PartialEq + Send + Sync + 'static,
    {
        let wake = Arc::clone(wake);
        let changed = move |old: Option<&T>, new: Option<&T>| {
            let pool = new
                .or(old)
                .and_then(|object| names::label(metadata(object), names::POOL));
            wake(pool.unwrap_or_default());
        };

        Cache::start(self.api(kind), kind, T::from, Box::new(changed)).await
    }
}

/// laminate's own aggregated server has an APIService of the same name.
fn platform_behind(service: Option<&DynamicObject>) -> Platform {
    let is_theirs = |service: &DynamicObject| {
        !names::is_ours(&service.metadata) && service.data["spec"]["service"].is_object()
    };

    if service.is_some_and(is_theirs) {
        Platform::OpenShift
    } else {
        Platform::Crd
    }
}

impl Catalog {
    /// `wake` is given the pool of what changed, or the empty string for what any pool may follow.
    pub async fn start(kinds: Kinds, wake: Wake) -> Result<Self> {
        let (streams, configs, builds) = tokio::try_join!(
            kinds.watch("ImageStream", &wake, |stream: &Stream| &stream.metadata),
            kinds.watch("BuildConfig", &wake, |config: &BuildConfig| &config
                .metadata),
            kinds.watch("Build", &wake, |build: &Build| &build.metadata),
        )?;

        Ok(Self {
            kinds,
            streams,
            configs,
            builds,
        })
    }

    /// Oldest first.
    pub fn builds_of(&self, config: &str) -> Vec<Arc<Build>> {
        let mut builds = self.builds.all();
        builds.retain(|build| build.annotation(build::CONFIG_NAME) == Some(config));
        builds.sort_by_key(|build| build.number());

        // There, a Build that laminate makes without `instantiate` shares its number.
        if self.kinds.is_openshift() {
            builds.sort_by_key(|build| build.metadata.creation_timestamp.clone());
        }

        builds
    }

    /// Only for the CRD, whose status is laminate's to write.
    pub async fn edit_status(&self, name: &str, edit: impl FnOnce(&mut StatusTags)) -> Result<()> {
        let Some((version, stream)) = self.streams.versioned(name) else {
            return Ok(());
        };

        let mut tags = stream.status_tags.clone();
        edit(&mut tags);
        if tags == stream.status_tags {
            return Ok(());
        }

        let patch = json!({"metadata": {"resourceVersion": version}, "status": {"tags": tags}});
        self.streams.patch(name, &patch).await.map(drop)
    }

    /// Changes with all that a user can do to a pool's streams and builds, and with each Build of
    /// laminate's own.
    pub fn fingerprint(&self, pool: &str) -> String {
        self.fingerprint_with(pool, |_| true)
    }

    /// Changes only with what a user does.
    pub fn users_fingerprint(&self, pool: &str) -> String {
        self.fingerprint_with(pool, |build| !build.is_automatic())
    }

    /// Not by generation, which also moves with the status.
    fn fingerprint_with(&self, pool: &str, counts: fn(&Build) -> bool) -> String {
        let latest = |name: &str| self.streams.get(name)?.spec_tag(stream::LATEST).cloned();
        let tags = [
            latest(names::DEFAULT_BASE_STREAM),
            latest(&stream::name(pool, stream::EXTERNAL_BASE)),
            latest(&stream::name(pool, stream::EXTERNAL)),
        ];

        let newest_builds = [CONTENT, CUSTOM].map(|suffix| {
            let builds = self.builds_of(&build::config_name(pool, suffix));
            builds
                .iter()
                .rfind(|build| counts(build))
                .map(|build| build.name().to_owned())
        });

        let custom = self.configs.get(&build::config_name(pool, CUSTOM));
        let all = json!([
            tags,
            newest_builds,
            custom.as_ref().map(|config| &config.raw_spec)
        ]);

        format!("{:.16}", sha256_hex(all.to_string().as_bytes()))
    }
}
