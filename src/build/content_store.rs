//! Keeps a revision's per-node content in the registry, encrypted under the cluster key.
//!
//! It lies beside the rendered configs, under a tag with its ID. So it can be stored again after a
//! loss without a change to any revision.

use anyhow::{Context, Result};

use super::append::Appender;
use super::workspace::Workspace;
use crate::api::image_name::Name;
use crate::api::revision::BuiltImage;
use crate::api::stream;
use crate::cluster::sealing::ClusterKey;
use crate::plan::content::Content;

/// Its name carries the format's version.
const FILE: &str = "/node-content.v1.sealed";

impl Workspace {
    pub fn content_tag(&self, pool: &str, id: &str) -> Result<Name> {
        let repository = self.repository(&stream::name(pool, stream::RENDERED))?;

        Ok(tag_in(&repository, id))
    }

    /// Does nothing if the registry has it.
    pub async fn store_content(
        &self,
        pool: &str,
        id: &str,
        content: &Content,
        key: &ClusterKey,
    ) -> Result<()> {
        let tag = self.content_tag(pool, id)?;
        if self.appender.registry.exists(&tag).await? {
            return Ok(());
        }

        let sealed = key.seal_content(id, content.pack()?)?;
        self.appender
            .store(&tag, FILE, sealed.into())
            .await
            .map(drop)
    }

    pub async fn load_content(&self, pool: &str, id: &str, key: &ClusterKey) -> Result<Content> {
        let tag = self.content_tag(pool, id)?;

        self.appender.load_content(&tag, id, key).await
    }
}

impl Appender {
    /// Empty for an image that has none.
    pub async fn content_of(&self, built: &BuiltImage, key: &ClusterKey) -> Result<Content> {
        let (Some(id), Some(rendered)) = (built.content_id(), &built.rendered_image) else {
            return Ok(Content::default());
        };

        self.load_content(&tag_in(&rendered.into(), id), id, key)
            .await
    }

    async fn load_content(&self, tag: &Name, id: &str, key: &ClusterKey) -> Result<Content> {
        let load = async {
            let sealed = self.load(tag, FILE).await?;
            Content::unpack(&key.open_content(id, &sealed)?)
        };

        load.await
            .with_context(|| format!("reading the revision's NodeConfigs from {tag}"))
    }
}

fn tag_in(repository: &Name, id: &str) -> Name {
    repository.at(&format!("nodes-{id}"))
}
