//! How `diff` and `blame` look at revisions: at the pool's image, or with `--node` at one node's
//! variant.

use anyhow::{Context, Result};

use super::pools::Pool;
use crate::api::names;
use crate::api::revision::PoolRevision;
use crate::build::append::Appender;
use crate::build::revision_images::{NodeImage, RevisionImages};
use crate::cluster::sealing::ClusterKey;
use crate::plan::content::share::Index;
use crate::plan::history::History;
use crate::plan::rollout::node::NodeView;

#[derive(clap::Args)]
pub struct NodeArg {
    /// Include this node's own content
    #[arg(long, value_name = "NODE")]
    node: Option<String>,
}

/// Opens revisions as the pool has them, or as one of its nodes does.
pub struct Viewer<'a> {
    pub appender: &'a Appender,
    pool: &'a str,
    node: Option<(NodeView, ClusterKey)>,
}

impl NodeArg {
    pub async fn viewer<'a>(&self, pool: &'a Pool, appender: &'a Appender) -> Result<Viewer<'a>> {
        let node = match &self.node {
            Some(name) => Some((member(pool, name).await?, key(pool).await?)),
            None => None,
        };

        Ok(Viewer {
            appender,
            pool: &pool.name,
            node,
        })
    }
}

impl Viewer<'_> {
    pub fn is_of_node(&self) -> bool {
        self.node.is_some()
    }

    /// `None` if there is no node, or the revision has no per-node content.
    pub async fn variant(&self, revision: &PoolRevision) -> Result<Option<NodeImage>> {
        let built = &revision.spec.product;
        let Some((node, key)) = self.node.as_ref().filter(|_| built.node_content.is_some()) else {
            return Ok(None);
        };

        let images = RevisionImages::open(self.appender, self.pool, built, key).await?;
        let index = Index::new(&images.content);

        let image = images.of_node(self.appender, &index, node, key).await;
        image.map(Some).with_context(|| node.name.clone())
    }
}

/// The revisions that the pool was on before, newest first. One that a pin held back does not count.
pub fn predecessors<'a>(
    history: &'a History,
    revision: &PoolRevision,
) -> impl Iterator<Item = &'a PoolRevision> {
    let number = revision.number();

    history
        .newest_first()
        .filter(move |earlier| earlier.number() < number && !earlier.spec.held)
}

async fn member(pool: &Pool, name: &str) -> Result<NodeView> {
    let mut members = pool.nodes().await?.into_iter();

    let member = members.find(|node| node.name == name);
    member.with_context(|| no_such_node(&pool.name, name))
}

pub fn no_such_node(pool: &str, node: &str) -> String {
    format!("--node: pool {pool} has no node {node}; `laminate status {pool}` lists its nodes")
}

async fn key(pool: &Pool) -> Result<ClusterKey> {
    let key = ClusterKey::read(&pool.cluster).await?;

    key.with_context(|| format!("there is no Secret {}", names::CLUSTER_KEY_SECRET))
}
