//! Gives a pool's newest image its per-node content: the NodeConfigs, and the Secrets that they name.
//!
//! `plan::content::update` says whether those have changed for this pool. The content is stored
//! before any revision names it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;

use super::Job;
use crate::api::describe;
use crate::api::revision::{BuiltImage, NodeContent};
use crate::cluster::sealing::ClusterKey;
use crate::controller::context::Context;
use crate::plan::content::Content;
use crate::plan::content::update::{self, Sources, Update};
use crate::plan::rollout::node::NodeView;

/// How soon an edit of a Secret is noticed.
const SECRET_POLL: Duration = Duration::from_secs(3);
/// How soon content that the registry has lost is stored again.
const STORE_EVERY: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
pub struct Gathered {
    pub content: Option<NodeContent>,
    /// Why the pool keeps the content that it had.
    pub fault: Option<String>,
    pub warning: Option<String>,
    pub poll: Option<Duration>,
}

/// Remembers its last answer, since most passes have nothing new for it.
#[derive(Default)]
pub struct Gatherer {
    last: Option<Last>,
}

struct Last {
    inputs: String,
    secret_names: BTreeSet<String>,
    secret_versions: BTreeMap<String, String>,
    gathered: Gathered,
    stored_at: Instant,
}

impl Gatherer {
    /// `node_configs` is their fingerprint.
    pub(super) async fn gather(
        &mut self,
        context: &Context,
        job: &Job<'_>,
        image: &BuiltImage,
        node_configs: &str,
        key: &ClusterKey,
    ) -> Result<Gathered> {
        let pool = job.pool.name_any();
        let previous = job.previous().and_then(|built| built.node_content.as_ref());
        if node_configs.is_empty() && previous.is_none() {
            return Ok(Gathered::default());
        }

        let members = context.members.of(&pool, &context.caches.nodes);
        let labels = members.iter().map(|node| (&node.name, node.labels_key));
        let inputs = json!([
            node_configs,
            Vec::from_iter(labels),
            job.layered.spec.secret_paths,
            update::why_not_applied(image),
            previous.map(|previous| &previous.id),
        ]);
        let inputs = key.fingerprint(inputs.to_string().as_bytes());

        if let Some(last) = self.last.as_mut().filter(|last| last.inputs == inputs) {
            let secrets = context
                .node_secrets
                .read(&context.cluster, &last.secret_names);
            if secrets.await?.versions == last.secret_versions {
                if last.stored_at.elapsed() > STORE_EVERY {
                    store(context, &pool, &last.gathered, key).await?;
                    last.stored_at = Instant::now();
                }
                return Ok(last.gathered.clone());
            }
        }

        let mut last = Last {
            inputs,
            secret_names: BTreeSet::new(),
            secret_versions: BTreeMap::new(),
            gathered: Gathered::default(),
            stored_at: Instant::now(),
        };
        last.gathered = anew(context, job, image, &members, key, &mut last).await?;
        store(context, &pool, &last.gathered, key).await?;

        Ok(self.last.insert(last).gathered.clone())
    }
}

/// Notes in `last` which Secrets it has read.
async fn anew(
    context: &Context,
    job: &Job<'_>,
    image: &BuiltImage,
    members: &[Arc<NodeView>],
    key: &ClusterKey,
    last: &mut Last,
) -> Result<Gathered> {
    let pool = job.pool.name_any();
    let previous = job.previous().and_then(|built| built.node_content.clone());
    let why_not = update::why_not_applied(image);

    let elsewhere = context.members.elsewhere(&pool);
    let is_elsewhere = |node: &str| elsewhere.contains(node);
    let gathered = update::gather(&Sources {
        configs: &context.caches.node_configs.all(),
        secret_paths: &job.layered.spec.secret_paths,
        is_elsewhere: &is_elsewhere,
    });

    let mut fresh = match (gathered, why_not) {
        (Ok(fresh), None) => fresh,
        (Ok(fresh), Some(why)) => {
            return Ok(Gathered {
                warning: update::warning(&fresh, members, why),
                ..Gathered::default()
            });
        }
        (Err(error), _) => {
            return Ok(Gathered {
                content: previous.filter(|_| why_not.is_none()),
                fault: Some(describe(&error)),
                ..Gathered::default()
            });
        }
    };

    last.secret_names = fresh.secret_names();
    let secrets = context
        .node_secrets
        .read(&context.cluster, &last.secret_names);
    let secrets = secrets.await?;
    last.secret_versions.clone_from(&secrets.versions);
    fresh.secrets = secrets.entries(&is_elsewhere);

    let names: BTreeSet<&str> = members.iter().map(|node| node.name.as_str()).collect();
    let warning = fresh.slips(|node| names.contains(node));

    let old = last_content(context, &pool, previous.as_ref()).await?;
    let fingerprint = |bytes: &[u8]| key.fingerprint(bytes);
    let is_lost = old.is_none();

    let content = match update::decide(&old.unwrap_or_default(), &fresh, members, &fingerprint) {
        Update::Keep if !is_lost => previous,
        Update::Keep | Update::Remove => None,
        Update::Replace(content) => {
            context.contents.put(&pool, &content.id, Arc::new(fresh));
            Some(content)
        }
    };

    Ok(Gathered {
        content,
        warning,
        poll: (!last.secret_names.is_empty()).then_some(SECRET_POLL),
        ..Gathered::default()
    })
}

/// `None` if the registry answers, and what it has cannot be read. The NodeConfigs as they are now
/// then take its place.
async fn last_content(
    context: &Context,
    pool: &str,
    previous: Option<&NodeContent>,
) -> Result<Option<Arc<Content>>> {
    let Some(previous) = previous else {
        return Ok(Some(Arc::default()));
    };

    match context.content(pool, &previous.id).await {
        Ok(content) => Ok(Some(content)),
        Err(error) => {
            let tag = context.builder.workspace.content_tag(pool, &previous.id)?;
            context.registry().exists(&tag).await?;

            tracing::warn!("{}", describe(&error));
            Ok(None)
        }
    }
}

async fn store(context: &Context, pool: &str, gathered: &Gathered, key: &ClusterKey) -> Result<()> {
    let Some(NodeContent { id, .. }) = &gathered.content else {
        return Ok(());
    };
    let Some(content) = context.contents.get(pool, id) else {
        return Ok(());
    };

    let workspace = &context.builder.workspace;
    workspace.store_content(pool, id, &content, key).await
}
