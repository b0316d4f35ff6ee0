//! The flags of the commands that read images, and the way to the registry that those give.

use anyhow::Result;

use super::output::{self, transfers};
use crate::api::describe;
use crate::api::settings::Settings;
use crate::api::stream::FACTS_REPOSITORY;
use crate::build::append::Appender;
use crate::build::append::cache::CacheArgs;
use crate::cluster::Cluster;
use crate::registry::Registry;
use crate::registry::access::{Access, AccessArgs};

/// For commands that read images.
#[derive(clap::Args)]
pub struct ImageArgs {
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    access: AccessArgs,
}

impl ImageArgs {
    /// With the cluster's logins where the user may read them, and then the user's own.
    pub async fn appender(&self, cluster: &Cluster) -> Result<Appender> {
        let settings = cluster.settings().await?;

        let mut access = cluster_access(cluster, &settings).await;
        // The cluster's proxy is not this machine's.
        access.proxy.clear();
        self.access.add_to(&mut access)?;
        if let Ok(Some(logins)) = cluster.openshift_logins().await {
            access.credentials.fall_back_on(logins);
        }

        let registry = Registry::new(access, transfers::progress());
        let appender = Appender::new(registry, self.cache.open());

        match settings.registry.repository_of(FACTS_REPOSITORY).parse() {
            Ok(facts) => Ok(appender.with_shared_facts(facts, false)),
            Err(_) => Ok(appender),
        }
    }

    /// With only this machine's logins.
    pub fn offline_appender(&self) -> Result<Appender> {
        let mut access = Access::default();
        self.access.add_to(&mut access)?;

        let registry = Registry::new(access, transfers::progress());
        Ok(Appender::new(registry, self.cache.open()))
    }
}

async fn cluster_access(cluster: &Cluster, settings: &Settings) -> Access {
    let registry = &settings.registry;
    let secrets = [&registry.pull_secret, &registry.push_secret];

    match cluster.access(settings, &secrets).await {
        Ok(access) => access,
        Err(error) => {
            output::warning(&format!("{}; using your own logins", describe(&error)));
            Access {
                insecure: registry.insecure.clone(),
                ..Access::default()
            }
        }
    }
}
