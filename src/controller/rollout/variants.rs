//! What a pool's rollout task knows of per-node content: each node's share, and the variants that it
//! has lately made.
//!
//! All of it may be lost at any time. `plan::content::route` says what follows from it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;

use crate::api::revision::PoolRevision;
use crate::api::span::Span;
use crate::api::{describe, stream as streams};
use crate::build::append::variant::Workbench;
use crate::cluster::sealing::ClusterKey;
use crate::controller::context::Context;
use crate::image::Unfit;
use crate::plan::content::Content;
use crate::plan::content::route::{Shares, Variant, Variants};
use crate::plan::content::share::Index;
use crate::plan::content::update::{self, Sources};
use crate::plan::history::History;
use crate::plan::pool::facts::{ContentFacts, PoolFacts};
use crate::plan::rollout::VariantOrder;
use crate::plan::rollout::node::NodeView;
use crate::registry::signing::Signer;

const PARALLEL_PUSHES: usize = 4;
/// After this a variant is pushed again before a node is sent to it, as it may have been collected.
const VARIANT_LIFE: Span = Span::seconds(30);
/// How long a revision whose content could not be read is done without, if it is not the target.
const UNREADABLE_FOR: Span = Span::seconds(60);

#[derive(Default)]
pub struct Workshop {
    /// By the ID of the content.
    resolved: BTreeMap<String, Resolved>,
    unreadable: BTreeMap<String, Timestamp>,
    variants: Arc<Variants>,
    /// The number of the target that the variants were made under.
    target: Option<u64>,
    benches: Vec<Arc<Workbench>>,
}

struct Resolved {
    content: Arc<Content>,
    shares: Arc<Shares>,
    /// By node: the labels that its share was worked out from.
    labels: HashMap<String, u64>,
}

/// What the variants of one revision are made with.
struct Tools<'a> {
    context: &'a Context,
    pool: &'a str,
    key: &'a ClusterKey,
    signer: Option<&'a Signer>,
    bench: &'a Workbench,
    index: Index<'a>,
}

impl Workshop {
    /// Forgets what is out of date. A variant that could not be made is not tried again until the
    /// target changes, or the node's share does.
    pub fn begin_pass(&mut self, now: Timestamp) {
        Arc::make_mut(&mut self.variants).retain(|_, made| match made {
            Ok(variant) => VARIANT_LIFE.after(variant.pushed_at) > now,
            Err(_) => true,
        });

        if self.variants.is_empty() {
            self.benches.clear();
        }
        self.unreadable
            .retain(|_, at| UNREADABLE_FOR.after(*at) > now);
    }

    pub fn observe(
        &mut self,
        context: &Context,
        pool: &str,
        history: &History,
        nodes: &[Arc<NodeView>],
    ) -> ContentFacts {
        let target = history.target().map(PoolRevision::number);
        if std::mem::replace(&mut self.target, target) != target {
            Arc::make_mut(&mut self.variants).retain(|_, made| made.is_ok());
        }

        let revisions = history.target().into_iter().chain(history.last_tried());
        let revisions = revisions.chain(history.ways_back(nodes));
        let ids: BTreeSet<&str> = revisions.filter_map(PoolRevision::content_id).collect();
        self.resolved.retain(|id, _| ids.contains(id.as_str()));

        let mut shares = BTreeMap::new();
        for id in ids {
            let known = self.shares(context, pool, id, nodes);
            shares.extend(known.map(|known| (id.to_owned(), known)));
        }

        ContentFacts {
            shares,
            unreadable: self.unreadable.keys().cloned().collect(),
            newcomers: newcomers(context, pool, nodes),
            variants: Arc::clone(&self.variants),
        }
    }

    /// The pool can do without a way back, but not without its target.
    pub async fn load(&mut self, context: &Context, facts: &PoolFacts, number: u64) -> Result<()> {
        let pool = facts.name();
        let revision = facts.history().get(&pool, number)?;
        let id = revision.content_id().unwrap_or_default();

        match context.content(&pool, id).await {
            Err(error) if self.target != Some(number) => {
                tracing::warn!("{}", describe(&error));
                self.unreadable.insert(id.to_owned(), facts.now);
                Ok(())
            }
            loaded => loaded.map(drop),
        }
    }

    /// Tries every variant, and returns the first error that is not its content's own.
    pub async fn make(
        &mut self,
        context: &Context,
        facts: &PoolFacts,
        orders: &[VariantOrder],
    ) -> Result<()> {
        let pool = facts.name();
        let key = context.key().context("there is no cluster key")?;
        let signer = context.cluster.signer(context.settings()).await?;
        let numbers: BTreeSet<u64> = orders.iter().map(|order| order.revision).collect();

        let mut outcome = Ok(());
        for number in numbers {
            let revision = facts.history().get(&pool, number)?;
            let id = revision.content_id().unwrap_or_default();
            let content = context.content(&pool, id).await?;

            let tools = Tools {
                context,
                pool: &pool,
                key: &key,
                signer: signer.as_ref(),
                bench: &*self.bench(context, &pool, revision).await?,
                index: Index::new(&content),
            };
            let own = orders.iter().filter(|order| order.revision == number);
            outcome = outcome.and(self.make_with(&tools, own.collect()).await);
        }
        outcome
    }

    async fn make_with(&mut self, tools: &Tools<'_>, orders: Vec<&VariantOrder>) -> Result<()> {
        let mut makings = Vec::new();
        for order in orders {
            makings.push(async move { (order, tools.make(&order.node).await) }.boxed());
        }

        let made = stream::iter(makings).buffer_unordered(PARALLEL_PUSHES);
        let made: Vec<(&VariantOrder, Result<Variant>)> = made.collect().boxed().await;

        let mut outcome = Ok(());
        for (order, variant) in made {
            let variant = match variant {
                Ok(variant) => Ok(variant),
                Err(error) if error.is::<Unfit>() => Err(describe(&error)),
                Err(error) => {
                    let error = error.context(format!("making the image of {}", order.node.name));
                    outcome = outcome.and(Err(error));
                    continue;
                }
            };
            Arc::make_mut(&mut self.variants).insert(order.key.clone(), variant);
        }
        outcome
    }

    async fn bench(
        &mut self,
        context: &Context,
        pool: &str,
        revision: &PoolRevision,
    ) -> Result<Arc<Workbench>> {
        let mut benches = self.benches.iter();
        if let Some(bench) = benches.find(|bench| bench.image() == revision.image()) {
            return Ok(Arc::clone(bench));
        }

        let bench = context.appender().workbench(pool, &revision.spec.product);
        let bench = Arc::new(bench.await?);

        self.benches.insert(0, Arc::clone(&bench));
        self.benches.truncate(2);
        Ok(bench)
    }

    /// `None` until the content has been loaded.
    fn shares(
        &mut self,
        context: &Context,
        pool: &str,
        id: &str,
        nodes: &[Arc<NodeView>],
    ) -> Option<Arc<Shares>> {
        let key = context.key()?;

        if !self.resolved.contains_key(id) {
            let resolved = Resolved {
                content: context.contents.get(pool, id)?,
                shares: Arc::default(),
                labels: HashMap::new(),
            };
            self.resolved.insert(id.to_owned(), resolved);
        }

        let resolved = self.resolved.get_mut(id)?;
        resolved.bring_up_to_date(nodes, &key);
        Some(Arc::clone(&resolved.shares))
    }
}

fn newcomers(context: &Context, pool: &str, nodes: &[Arc<NodeView>]) -> BTreeSet<String> {
    let runs_foreign_variant = |node: &&Arc<NodeView>| {
        let runs = node.annotations.current_image.as_ref();

        runs.is_some_and(|image| streams::is_variant(image) && !streams::is_variant_of(pool, image))
    };

    let mut newcomers: Vec<&Arc<NodeView>> = nodes.iter().filter(runs_foreign_variant).collect();
    if newcomers.is_empty() {
        return BTreeSet::new();
    }

    // While some NodeConfig cannot be read, it may be for any of them.
    let now = update::gather(&Sources {
        configs: &context.caches.node_configs.all(),
        secret_paths: &[],
        is_elsewhere: &|_| false,
    });
    if let Ok(now) = now {
        let index = Index::new(&now);
        newcomers.retain(|node| !index.configs_of(node).is_empty());
    }

    newcomers
        .into_iter()
        .map(|node| node.name.clone())
        .collect()
}

impl Resolved {
    fn bring_up_to_date(&mut self, nodes: &[Arc<NodeView>], key: &ClusterKey) {
        let is_stale =
            |node: &&Arc<NodeView>| self.labels.get(&node.name) != Some(&node.labels_key);
        let stale: Vec<&Arc<NodeView>> = nodes.iter().filter(is_stale).collect();
        if stale.is_empty() {
            return;
        }

        let shares = Arc::make_mut(&mut self.shares);
        tokio::task::block_in_place(|| {
            let index = Index::new(&self.content);

            for node in stale {
                let share = index.share(node, &|bytes| key.fingerprint(bytes));
                shares.insert(node.name.clone(), share);
                self.labels.insert(node.name.clone(), node.labels_key);
            }
        });

        if shares.len() > nodes.len() {
            let names: BTreeSet<&String> = nodes.iter().map(|node| &node.name).collect();
            shares.retain(|name, _| names.contains(name));
            self.labels.retain(|name, _| names.contains(name));
        }
    }
}

impl Tools<'_> {
    /// When this returns, a node can pull and verify the variant.
    async fn make(&self, node: &NodeView) -> Result<Variant> {
        let context = self.context;
        let appender = context.appender();

        let made = appender.variant(self.bench, &self.index, node, self.key);
        let made = made.await?;

        let stream = streams::name(self.pool, streams::PER_NODE);
        let repository = context.builder.workspace.repository(&stream)?;
        let digest = &made.assembled.top.blob.digest;
        let image = repository.pinned(digest)?;
        context.contents.note_push(&image);

        let tag = repository.at(&streams::tag_of_variant(digest));
        for pushed in appender.push_variant(&made.assembled, &tag).await? {
            if let Some(signer) = self.signer {
                signer.sign(context.registry(), &pushed).await?;
            }
        }

        Ok(Variant {
            image,
            secrets: Arc::new(made.merged.secrets),
            warnings: made.assembled.warnings,
            pushed_at: Timestamp::now(),
        })
    }
}
