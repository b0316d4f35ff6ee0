//! A connection to a cluster, and the objects in laminate's namespace that every role reads.

pub mod backoff;
pub mod cache;
mod deadline;
pub mod events;
pub mod mco;
pub mod node_secrets;
pub mod nodes;
pub mod probes;
pub mod registry;
pub mod sealing;
pub mod server;

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;

use crate::api::names;
use crate::api::settings::{self, Settings};

/// A watch is opened anew this often, which is how long a silent connection can hide a change.
pub const WATCH_SECONDS: u32 = 60;

/// Tells the controller that the named pool needs another look.
pub type Wake = Arc<dyn Fn(&str) + Send + Sync>;

/// kubectl's flags for choosing a cluster.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct ClusterArgs {
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace that laminate is installed in
    #[arg(short, long, global = true, value_name = "NAME")]
    #[arg(default_value = names::DEFAULT_NAMESPACE)]
    pub namespace: String,
}

#[derive(Clone)]
pub struct Cluster {
    /// Never retries by itself: a refused eviction would block for minutes, and every caller
    /// either observes again or tells the user.
    pub client: Client,
    pub namespace: String,
}

/// With laminate as the field manager, which a conflict of someone's server-side apply then names.
pub fn patch_params() -> PatchParams {
    PatchParams::apply(names::MANAGER)
}

impl ClusterArgs {
    pub async fn connect(&self) -> Result<Cluster> {
        self.connect_with(self.config().await?)
    }

    pub async fn config(&self) -> Result<Config> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let config = match &self.kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path)
                    .with_context(|| format!("reading {}", path.display()))?;
                Config::from_custom_kubeconfig(file, &options).await?
            }
            None if self.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.map_err(|error| {
                anyhow::anyhow!(
                    "no cluster to talk to; set KUBECONFIG or pass --kubeconfig ({error})"
                )
            })?,
        };
        Ok(config)
    }

    pub fn connect_with(&self, mut config: Config) -> Result<Cluster> {
        config.default_retry = false;
        config.connect_timeout = Some(std::time::Duration::from_secs(10));

        let client = deadline::with_deadline(Client::try_from(config)?, deadline::DEADLINE);
        Ok(Cluster {
            client,
            namespace: self.namespace.clone(),
        })
    }
}

impl Cluster {
    /// Objects of a kind in laminate's namespace.
    pub fn own<K>(&self) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Objects of a kind in the whole cluster.
    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// Objects of a kind that has no type here.
    pub fn dynamic(
        &self,
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
    ) -> Api<DynamicObject> {
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => Api::all_with(self.client.clone(), &resource),
        }
    }

    /// An object in laminate's namespace that a setting or a BuildConfig names.
    pub async fn named<K>(&self, name: &str) -> Result<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + DeserializeOwned
            + Debug,
    {
        let object = format!("{} {}/{name}", K::kind(&()), self.namespace);
        let found = self
            .own::<K>()
            .get_opt(name)
            .await
            .with_context(|| format!("reading {object}"))?;
        found.with_context(|| format!("{object} does not exist; create it, or correct the name"))
    }

    pub async fn settings(&self) -> Result<Settings> {
        let (namespace, name) = (&self.namespace, names::SETTINGS_CONFIG_MAP);
        let found = self.own::<ConfigMap>().get_opt(name).await;
        let Some(config_map) =
            found.with_context(|| format!("reading ConfigMap {namespace}/{name}"))?
        else {
            bail!(
                "ConfigMap {namespace}/{name} does not exist; run `laminate install`, or pass the \
                 right -n"
            );
        };
        parse_settings(&config_map)
            .with_context(|| format!("ConfigMap {namespace}/{name}, key {}", settings::KEY))
    }
}

pub fn parse_settings(config_map: &ConfigMap) -> Result<Settings> {
    let text = config_map
        .data
        .as_ref()
        .and_then(|data| data.get(settings::KEY))
        .context("the key is missing")?;
    let parsed: Settings = serde_saphyr::from_str(text)?;
    if parsed.version != settings::VERSION {
        bail!(
            "version is {}, and this laminate reads {}; upgrade laminate",
            parsed.version,
            settings::VERSION
        );
    }
    Ok(parsed)
}

/// The HTTP status with which the API server refused a request, if it did.
pub fn refusal(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Turns the answer with this status into `None`.
pub fn unless<T>(status: u16, answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(error) if refusal(&error) == Some(status) => Ok(None),
        other => other.map(Some),
    }
}

/// Whether the object exists already, or has changed since it was read.
pub fn is_conflict(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(refusal) == Some(409)
}

/// Whether the API server was out of reach, or out of order.
pub fn is_outage(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<kube::Error>()
        .is_some_and(|error| refusal(error).is_none_or(|status| status >= 429))
}
