//! Whether the registry has what laminate needs: its repositories, and both logins.
//!
//! Everything is asked from where the command runs. Some registries, such as ECR, make no
//! repository by a push, so each one is tried by name.

use anyhow::{Context, Result, anyhow, ensure};

use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::settings::Settings;
use crate::api::stream::{self, BASES_REPOSITORY, CACHE_REPOSITORY, FACTS_REPOSITORY};
use crate::api::{describe, names};
use crate::cluster::Cluster;
use crate::registry::access::Access;
use crate::registry::{Registry, logged_progress};

/// The repositories that all pools share, and what is lost without each.
pub const SHARED: [(&str, &str); 3] = [
    (BASES_REPOSITORY, "no base is kept"),
    (CACHE_REPOSITORY, "builds have no layer cache"),
    (FACTS_REPOSITORY, "each new controller reads the base again"),
];

pub struct Repositories<'a> {
    settings: &'a Settings,
    as_controller: Registry,
    as_node: Registry,
}

impl<'a> Repositories<'a> {
    pub async fn new(cluster: &Cluster, settings: &'a Settings) -> Result<Self> {
        let mut of_controller = cluster.controller_access(settings).await?;
        let of_openshift = cluster.openshift_logins().await?;
        of_controller
            .credentials
            .fall_back_on(of_openshift.unwrap_or_default());

        let of_node = Access {
            copies: None,
            ..cluster
                .access(settings, &[&settings.registry.pull_secret])
                .await?
        };

        Ok(Self {
            settings,
            as_controller: Registry::new(of_controller, logged_progress()),
            as_node: Registry::new(of_node, logged_progress()),
        })
    }

    /// What `install` needs, before any pool is known. Returns a line to show.
    pub async fn check_settings(&self) -> Result<String> {
        let repository = &self.settings.registry.repository;
        ensure!(
            !repository.is_empty(),
            "no registry is set; pass --registry HOST/PATH, or --with-registry for a first try"
        );
        let name = self.name(BASES_REPOSITORY)?;
        ensure!(
            name.repository().starts_with(repository.as_str()),
            "--registry {repository} has no host; write it like registry.example.com/laminate"
        );

        // The first release asked for `coreos` alone, so that may be the only one there is.
        if let Err(error) = self.check_push(BASES_REPOSITORY).await {
            let other = self.check_push(names::DEFAULT_BASE_STREAM).await;
            other.map_err(|_| error)?;
        }
        self.check_nodes_login(&name).await?;

        if let Some(base) = &self.settings.base {
            let base = base.parse().context("--base")?;
            self.as_controller.manifest(&base).await.context("--base")?;
        }
        Ok(format!("{repository} accepts a push"))
    }

    pub async fn check_push(&self, stream: &str) -> Result<()> {
        self.as_controller.check_push(&self.name(stream)?).await
    }

    /// Those that the pool's next image needs. `image` is its last.
    pub async fn check_pool(&self, pool: &str, image: Option<&ImageRef>) -> Result<()> {
        let custom = stream::name(pool, stream::CUSTOM);
        let has_custom = image.is_some_and(|image| image.repository().ends_with(&custom));

        self.check_push(&stream::name(pool, stream::RENDERED))
            .await?;
        self.check_push(&stream::name(pool, stream::CONTENT))
            .await?;
        if has_custom {
            self.check_push(&custom).await?;
        }
        Ok(())
    }

    /// With `registry.pullSecret` alone.
    pub async fn check_pull(&self, image: &ImageRef) -> Result<()> {
        let Err(error) = self.as_node.manifest(&image.into()).await else {
            return Ok(());
        };

        Err(match &self.settings.registry.pull_secret {
            Some(secret) => error.context(format!("with the nodes' Secret {secret}")),
            None => anyhow!(
                "no registry.pullSecret is set, so the hosts need a login of their own: {}",
                describe(&error)
            ),
        })
    }

    /// Without one for this registry, nodes go by their hosts' own.
    async fn check_nodes_login(&self, name: &Name) -> Result<()> {
        if self.as_node.access().credentials.find(name).await.is_none() {
            return Ok(());
        }

        let checked = self.as_node.check_login(name).await;
        checked.with_context(|| format!("logging in to {} with --pull-secret", name.host))
    }

    fn name(&self, stream: &str) -> Result<Name> {
        let repository = self.settings.registry.repository_of(stream);

        repository.parse().context("--registry")
    }
}
