//! The streams and BuildConfigs that a layered pool has.

use anyhow::Result;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::Builder;
use crate::api::pool::MachineConfigPool;
use crate::api::{build, names, stream};
use crate::plan::build::recipe;

/// The tag that a build starts from, and the one that it pushes to.
pub const FROM: &str = "from";
pub const BUILDING: &str = "building";

impl Builder {
    /// Creates what is missing, and leaves what exists as its user has edited it.
    pub async fn ensure_objects(&self, pool: &MachineConfigPool) -> Result<()> {
        let name = pool.name_any();
        let streams = stream::OF_A_POOL.map(|suffix| stream::name(&name, suffix));
        futures::future::try_join_all(
            streams
                .iter()
                .map(|stream| self.ensure_stream(stream, Some(pool))),
        )
        .await?;
        for suffix in [stream::CONTENT, stream::CUSTOM] {
            let config = build::config_name(&name, suffix);
            if self.catalog.configs.get(&config).is_none() {
                let mut object = self.object("BuildConfig", &config, Some(pool));
                object["spec"] =
                    self.config_spec(&stream::name(&name, suffix), suffix == stream::CUSTOM);
                object["status"] = json!({"lastVersion": 0});
                self.catalog.configs.create(&object).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn ensure_stream(
        &self,
        name: &str,
        pool: Option<&MachineConfigPool>,
    ) -> Result<()> {
        if self.catalog.streams.get(name).is_none() {
            let mut object = self.object("ImageStream", name, pool);
            object["spec"] = json!({"lookupPolicy": {"local": false}});
            object["status"] =
                json!({"dockerImageRepository": self.settings.registry.repository_of(name)});
            self.catalog.streams.create(&object).await?;
        }
        Ok(())
    }

    fn object(&self, kind: &str, name: &str, pool: Option<&MachineConfigPool>) -> Value {
        let mut labels = json!({names::MANAGED_BY: names::MANAGER});
        if let Some(pool) = pool {
            labels[names::POOL] = json!(pool.name_any());
        }
        let owners: Vec<_> = pool
            .and_then(|pool| pool.controller_owner_ref(&()))
            .into_iter()
            .collect();
        let api_version = self.catalog.kinds.resource(kind).api_version;
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels, "ownerReferences": owners}})
    }

    /// With no triggers: OpenShift's would build again for an image that was built before, and miss an edited Dockerfile.
    fn config_spec(&self, stream: &str, is_custom: bool) -> Value {
        let registry = &self.settings.registry;
        let secret = registry
            .push_secret
            .as_ref()
            .map(|name| json!({"name": name}));
        let below = json!({"from": {"kind": "DockerImage", "name": format!("{}:{FROM}", registry.repository_of(stream))}, "as": [recipe::BELOW], "pullSecret": secret});
        let volumes: Vec<Value> = self
            .settings
            .builds
            .volumes()
            .iter()
            .map(build::Volume::to_json)
            .collect();
        json!({
            "runPolicy": "Serial",
            "triggers": [],
            "serviceAccount": names::BUILDER,
            "source": {"type": "Dockerfile", "dockerfile": if is_custom { recipe::EMPTY_DOCKERFILE } else { "FROM configs\n" }, "images": [below]},
            "strategy": {"type": "Docker", "dockerStrategy": {"forcePull": true, "pullSecret": secret, "volumes": if self.catalog.kinds.is_native { volumes } else { Vec::new() }}},
            "output": {"to": {"kind": "DockerImage", "name": format!("{}:{BUILDING}", registry.repository_of(stream))}, "pushSecret": secret},
        })
    }
}
