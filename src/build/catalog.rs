//! ImageStreams, BuildConfigs and Builds: OpenShift's own where it has them, else laminate's CRDs.

use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams,
};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::api::build::{self, Build, BuildConfig};
use crate::api::reference::ImageRef;
use crate::api::stream::{self, Stream, items};
use crate::api::{names, sha256_hex};
use crate::cluster::cache::Cache;
use crate::cluster::{Cluster, Wake, unless};

/// The way to the three kinds in laminate's namespace.
#[derive(Clone)]
pub struct Kinds {
    pub cluster: Cluster,
    pub is_native: bool,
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
        let service = services
            .get_opt("v1.build.openshift.io")
            .await
            .context("looking for OpenShift's build API")?;
        let is_native = service.is_some_and(|service| {
            !names::is_ours(&service.metadata) && service.data["spec"]["service"].is_object()
        });
        Ok(Self {
            cluster: cluster.clone(),
            is_native,
        })
    }

    pub fn resource(&self, kind: &str) -> ApiResource {
        let (group, version) = match kind {
            _ if !self.is_native => (names::GROUP, "v1alpha1"),
            "Build" | "BuildConfig" => ("build.openshift.io", "v1"),
            _ => ("image.openshift.io", "v1"),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
    }

    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        Api::namespaced_with(
            self.cluster.client.clone(),
            &self.cluster.namespace,
            &self.resource(kind),
        )
    }

    pub async fn list(&self, kind: &str) -> Result<Vec<DynamicObject>> {
        Ok(self
            .api(kind)
            .list(&ListParams::default())
            .await
            .with_context(|| format!("listing {kind}s"))?
            .items)
    }

    /// Makes the next Build of a BuildConfig from a BuildRequest. `whole` is its Dockerfile, with a `FROM`.
    pub async fn instantiate(
        &self,
        config: &str,
        whole: Option<&str>,
        request: &Value,
    ) -> Result<Build> {
        let (configs, context) = (self.api("BuildConfig"), || {
            format!("starting a build of BuildConfig {config}")
        });
        let found = BuildConfig(configs.get(config).await.with_context(context)?);
        // OpenShift builds a BuildConfig's text as it is, so bare instructions need a Build made here.
        if let Some(whole) = whole.filter(|whole| self.is_native && *whole != found.dockerfile()) {
            let mut build = found.instantiate(found.last_version(), request);
            build["metadata"]["name"] =
                json!(format!("{config}-{:x}", jiff::Timestamp::now().as_second()));
            build["spec"]["source"]["dockerfile"] = json!(whole);
            return self
                .api("Build")
                .create(&PostParams::default(), &serde_json::from_value(build)?)
                .await
                .map(Build)
                .with_context(context);
        } else if self.is_native {
            let body = native_request(&found, request);
            return configs
                .create_subresource("instantiate", config, &PostParams::default(), &body)
                .await
                .map(Build)
                .with_context(context);
        }
        // The Build's name is the lock. A crash before the next line only leaves a number to skip.
        let mut number = found.last_version() + 1;
        let created = loop {
            let build = serde_json::from_value(found.instantiate(number, request))?;
            match unless(
                409,
                self.api("Build")
                    .create(&PostParams::default(), &build)
                    .await,
            )
            .with_context(context)?
            {
                Some(created) => break created,
                None => number += 1,
            }
        };
        configs
            .patch(
                config,
                &PatchParams::default(),
                &Patch::Merge(json!({"status": {"lastVersion": number}})),
            )
            .await
            .with_context(context)?;
        Ok(Build(created))
    }
}

/// With `lastVersion`, OpenShift refuses a request that is sent twice.
pub fn native_request(config: &BuildConfig, request: &Value) -> Value {
    let mut body = request.clone();
    (body["apiVersion"], body["kind"]) = (json!("build.openshift.io/v1"), json!("BuildRequest"));
    (body["metadata"]["name"], body["lastVersion"]) =
        (json!(config.0.name_any()), json!(config.last_version()));
    body
}

/// OpenShift leaves a stream empty when its image is pushed to another registry, until it is told.
pub fn mapping(stream: &str, tag: &str, image: &ImageRef) -> Value {
    json!({
        "apiVersion": "image.openshift.io/v1",
        "kind": "ImageStreamMapping",
        "metadata": {"name": stream},
        "tag": tag,
        "image": {"metadata": {"name": image.digest()}, "dockerImageReference": image},
    })
}

impl Catalog {
    /// `wake` is given the pool of what changed, or the empty string for what any pool may follow.
    pub async fn start(kinds: Kinds, wake: Wake) -> Result<Self> {
        fn waker<T: 'static>(
            wake: &Wake,
            object: fn(&T) -> &DynamicObject,
        ) -> crate::cluster::cache::Changed<T> {
            let wake = Arc::clone(wake);
            Box::new(move |old, new| {
                wake(
                    new.or(old)
                        .and_then(|changed| object(changed).labels().get(names::POOL))
                        .map_or("", String::as_str),
                )
            })
        }
        let (streams, configs, builds) = tokio::try_join!(
            Cache::start(
                kinds.api("ImageStream"),
                "ImageStream",
                Stream,
                waker(&wake, |stream: &Stream| &stream.0)
            ),
            Cache::start(
                kinds.api("BuildConfig"),
                "BuildConfig",
                BuildConfig,
                waker(&wake, |config: &BuildConfig| &config.0)
            ),
            Cache::start(
                kinds.api("Build"),
                "Build",
                Build,
                waker(&wake, |build: &Build| &build.0)
            ),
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
        builds.sort_by_key(|build| {
            (
                build
                    .0
                    .creation_timestamp()
                    .filter(|_| self.kinds.is_native),
                build.number(),
            )
        });
        builds
    }

    /// Changes with all that a user can do to a pool's streams and builds. Not by generation, which
    /// also moves with the status.
    pub fn fingerprint(&self, pool: &str) -> String {
        let streams = [
            names::DEFAULT_BASE_STREAM.to_owned(),
            stream::name(pool, stream::EXTERNAL_BASE),
            stream::name(pool, stream::EXTERNAL),
        ];
        let tags = streams.map(|name| {
            self.streams
                .get(&name)
                .and_then(|stream| stream.spec_tag(stream::LATEST).cloned())
        });
        let configs =
            [stream::CONTENT, stream::CUSTOM].map(|suffix| build::config_name(pool, suffix));
        let newest = configs
            .each_ref()
            .map(|config| self.builds_of(config).last().map(|build| build.name()));
        let custom = self
            .configs
            .get(&configs[1])
            .map(|config| config.0.data["spec"].clone());
        format!(
            "{:.16}",
            sha256_hex(json!([tags, newest, custom]).to_string().as_bytes())
        )
    }

    /// Points tags at images, in one write where the kind allows it.
    pub async fn tag(&self, name: &str, tags: &[(&str, &ImageRef)]) -> Result<()> {
        if !self.kinds.is_native {
            return self
                .edit_status(name, |all| {
                    tags.iter()
                        .for_each(|(tag, image)| stream::point(all, tag, image, Timestamp::now()))
                })
                .await;
        }
        let known = self.streams.get(name);
        for (tag, image) in tags.iter().filter(|(tag, image)| {
            known
                .as_ref()
                .and_then(|stream| stream.newest(tag))
                .as_ref()
                != Some(image)
        }) {
            // The answer is a Status, which has none of an object's fields but its metadata.
            let body: DynamicObject = serde_json::from_value(mapping(name, tag, image))?;
            let mapped = self
                .kinds
                .api("ImageStreamMapping")
                .create(&PostParams::default(), &body)
                .await;
            mapped.with_context(|| format!("tagging {name}:{tag}"))?;
        }
        self.streams.refresh(name).await.map(drop)
    }

    /// Removes a tag, and these images from the history of the others.
    pub async fn untag(&self, name: &str, tag: Option<&str>, images: &[&ImageRef]) -> Result<()> {
        if !self.kinds.is_native {
            let is_gone = |item: &Value| {
                images
                    .iter()
                    .any(|image| item["dockerImageReference"] == image.as_str())
            };
            let prune = |all: &mut Vec<Value>| {
                all.iter_mut().for_each(|entry| {
                    entry["items"] = items(&entry["items"])
                        .filter(|item| !is_gone(item))
                        .cloned()
                        .collect()
                });
                all.retain(|entry| {
                    entry["tag"].as_str() != tag && items(&entry["items"]).next().is_some()
                });
            };
            return self.edit_status(name, prune).await;
        }
        // OpenShift prunes a tag's history itself.
        let Some(tag) = tag else { return Ok(()) };
        let deleted = unless(
            404,
            self.kinds
                .api("ImageStreamTag")
                .delete(&format!("{name}:{tag}"), &DeleteParams::default())
                .await,
        );
        deleted
            .map(drop)
            .with_context(|| format!("removing {name}:{tag}"))
    }

    /// Only for the CRD, whose status is laminate's to write.
    pub async fn edit_status(&self, name: &str, edit: impl Fn(&mut Vec<Value>)) -> Result<()> {
        let Some((version, stream)) = self.streams.versioned(name) else {
            return Ok(());
        };
        let mut tags: Vec<Value> = stream.status_tags().cloned().collect();
        edit(&mut tags);
        if tags.iter().ne(stream.status_tags()) {
            self.streams
                .patch(
                    name,
                    &json!({"metadata": {"resourceVersion": version}, "status": {"tags": tags}}),
                )
                .await?;
        }
        Ok(())
    }
}
