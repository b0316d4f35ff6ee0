//! `laminate plan`
//!
//! This lays the user's files over the cluster's objects, as `kubectl apply` would, and prints what
//! `preview` makes of each pool that they touch. With `--before`, `compare` makes the preview.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use kube::api::ListParams;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::compare::{BeforeArgs, Comparison};
use super::image_args::ImageArgs;
use super::input::ReadArgs;
use super::markdown;
use super::output::{self, Format};
use super::plan_nodes::NodeConfigs;
use super::pools::{self, Pool, PoolArg};
use super::preview::{Preview, Previewer, Proposal};
use super::viewer::no_such_node;
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::machine_config::{self, MachineConfig};
use crate::api::pool::{MachineConfigPool, selects};
use crate::api::revision::BuiltImage;
use crate::api::{build, names, stream};
use crate::build::builder::Builder;
use crate::build::catalog::{Catalog, Kinds};
use crate::build::render::input_of;
use crate::build::workspace::Workspace;
use crate::cluster::sealing::ClusterKey;
use crate::cluster::{Cluster, ClusterArgs, mco};
use crate::config::files::Objects;
use crate::config::{Input, documents};
use crate::install::title;
use crate::plan::build::recipe;
use crate::plan::mode::{self, ModeChoice, NodeUpdater};
use crate::plan::release::{self, McoBase};
use crate::plan::rollout::node::NodeView;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Show what a change would do to every pool and node. Writes nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  laminate plan worker -f chrony.yaml\n  \
    laminate plan worker --delete 50-motd --detailed-exitcode\n  \
    laminate plan worker --base registry.example.com/os/coreos:next\n  \
    laminate plan worker --before main/configs -f configs -o markdown")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Configs to add or replace. A NodeConfig, LayeredPool, pool or custom BuildConfig among
    /// them counts too
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// A MachineConfig to delete
    #[arg(long, value_name = "NAME")]
    delete: Vec<String>,
    /// Show what would happen to this node of POOL, with its own content
    #[arg(long, value_name = "NODE")]
    node: Option<String>,
    /// A base for POOL. With --before, the base that both sides stand on
    #[arg(long, value_name = "REF")]
    base: Option<String>,
    /// Exit with 2 if anything would change, 0 if nothing would, and 1 on an error
    #[arg(long)]
    detailed_exitcode: bool,
    #[command(flatten)]
    read: ReadArgs,
    #[command(flatten)]
    before: BeforeArgs,
    /// Print for scripts, or for a pull request
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<PlanFormat>,
    #[command(flatten)]
    images: ImageArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PlanFormat {
    Json,
    Yaml,
    Markdown,
}

/// The cluster as it would be, with the user's files applied.
struct Proposed<'a> {
    args: &'a Args,
    cluster: Cluster,
    given: Objects,
    stored: Vec<Arc<MachineConfig>>,
    configs_before: Vec<Input>,
    configs: Vec<Input>,
    node_configs: NodeConfigs,
    /// The one that was asked for comes first.
    pools: Vec<MachineConfigPool>,
    nodes: Vec<NodeView>,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let (previews, warnings) = if args.before.before.is_empty() {
        against_cluster(&args, cluster).await?
    } else {
        let preview = args.comparison().preview().await?;
        let warnings = preview.warnings.clone();
        (vec![preview], warnings)
    };
    args.read.warn(&warnings)?;

    match args.output {
        Some(PlanFormat::Json) => output::print_encoded(&Format::Json.encode(&previews)?)?,
        Some(PlanFormat::Yaml) => output::print_encoded(&Format::Yaml.encode(&previews)?)?,
        Some(PlanFormat::Markdown) => output::print(&markdown::report(&previews, &warnings))?,
        None => {
            let texts: Vec<String> = previews.iter().map(Preview::for_people).collect();
            output::print(&texts.join("\n"))?;
        }
    }

    if args.detailed_exitcode && previews.iter().any(|preview| preview.changed) {
        return Ok(ExitCode::from(2));
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn comparison(&self) -> Comparison<'_> {
        Comparison {
            pool: &self.pool.pool,
            before: &self.before,
            after: &self.files,
            read: &self.read,
            base: self.base.as_deref(),
            node: self.node.as_deref(),
            images: &self.images,
        }
    }
}

/// A preview of each pool that the files touch, and all warnings.
async fn against_cluster(
    args: &Args,
    cluster: &ClusterArgs,
) -> Result<(Vec<Preview>, Vec<String>)> {
    let name = &args.pool.pool;
    let given = args.read.read(&args.files, name)?;
    let has_object = !given.configs.is_empty() || !given.others.is_empty();
    ensure!(
        args.files.is_empty() || has_object,
        "the files hold no object"
    );

    let cluster = match given.find("MachineConfigPool", name) {
        Some(_) => cluster.connect().await?,
        None => args.pool.open(cluster).await?.cluster,
    };
    let (proposed, previewer) = tokio::try_join!(
        Proposed::read(args, &cluster, given),
        previewer(args, &cluster)
    )?;

    let mut previews = Vec::new();
    let mut warnings = proposed.warnings();
    for pool in &proposed.pools {
        if proposed.is_previewed(pool) {
            let preview = proposed.preview(&previewer, pool).await?;
            warnings.extend_from_slice(&preview.warnings);
            previews.push(preview);
        }
    }

    Ok((previews, warnings))
}

async fn previewer(args: &Args, cluster: &Cluster) -> Result<Previewer> {
    let catalog = async { Catalog::start(Kinds::detect(cluster).await?, Arc::new(|_| {})).await };
    let (settings, appender, key, catalog) = tokio::try_join!(
        cluster.settings(),
        args.images.appender(cluster),
        ClusterKey::read(cluster),
        catalog
    )?;

    Ok(Previewer {
        key: key.map_or_else(ClusterKey::generate, Ok)?,
        mode: mode::choose(settings.mode, &mco::look(cluster).await),
        builder: Builder::previewing(Workspace {
            catalog,
            appender,
            settings,
        }),
    })
}

impl<'a> Proposed<'a> {
    async fn read(args: &'a Args, cluster: &Cluster, given: Objects) -> Result<Self> {
        let (node_configs, stored, mut pools, nodes) = tokio::try_join!(
            NodeConfigs::read(cluster, &given),
            list_configs(cluster),
            pools::all(cluster),
            pools::all_nodes(cluster)
        )?;

        for pool in &mut pools {
            let object = find(&given, "MachineConfigPool", &pool.name_any());
            pool.spec = overlaid(&pool.spec, pool.annotations(), object)?;
        }
        pools.extend(new_pools(&given, &pools)?);
        pools.sort_by_key(|pool| pool.name_any() != args.pool.pool);

        let configs_before: Vec<Input> = stored.iter().map(|config| input_of(config)).collect();
        let configs = applied(&configs_before, &given.configs, &args.delete)?;
        Ok(Self {
            args,
            cluster: cluster.clone(),
            given,
            stored,
            configs_before,
            configs,
            node_configs,
            pools,
            nodes,
        })
    }

    fn is_asked_for(&self, pool: &MachineConfigPool) -> bool {
        pool.name_any() == self.args.pool.pool
    }

    fn is_touched(&self, pool: &MachineConfigPool) -> bool {
        let name = pool.name_any();

        is_new(pool)
            || selected(pool, &self.configs) != selected(pool, &self.configs_before)
            || self.node_configs.is_given_for(&self.members(&name))
            || self.dockerfile(&name).is_some()
            || find(&self.given, "LayeredPool", &name).is_some()
    }

    fn is_previewed(&self, pool: &MachineConfigPool) -> bool {
        let wants_others = self.args.node.is_none();

        self.is_asked_for(pool) || (wants_others && pool.is_layered() && self.is_touched(pool))
    }

    fn members(&self, pool: &str) -> Vec<&NodeView> {
        let is_member = |node: &&NodeView| node.primary_pool(self.pools.iter()) == Ok(Some(pool));

        self.nodes.iter().filter(is_member).collect()
    }

    fn dockerfile(&self, pool: &str) -> Option<&str> {
        let config = find(
            &self.given,
            "BuildConfig",
            &build::config_name(pool, stream::CUSTOM),
        )?;

        config["spec"]["source"]["dockerfile"].as_str()
    }

    async fn preview(&self, previewer: &Previewer, pool: &MachineConfigPool) -> Result<Preview> {
        let name = pool.name_any();
        let stored = Pool::new(&self.cluster, pool.clone());

        let layered = stored.settings().await?;
        let mut layered =
            layered.unwrap_or_else(|| LayeredPool::new(&name, LayeredPoolSpec::default()));
        layered.spec = overlaid(
            &layered.spec,
            layered.annotations(),
            find(&self.given, "LayeredPool", &name),
        )?;
        if self.is_asked_for(pool) && self.args.base.is_some() {
            layered.spec.base_image.clone_from(&self.args.base);
        }

        let mut nodes = self.members(&name);
        let architectures =
            recipe::architectures(&layered.spec, nodes.iter().copied(), self.nodes.iter());

        if let Some(wanted) = &self.args.node {
            nodes.retain(|node| node.name == *wanted);
            ensure!(!nodes.is_empty(), no_such_node(&name, wanted));
        }

        let history = stored.history().await?;
        let has_content = history
            .latest_built()
            .and_then(|built| built.content_id())
            .is_some();
        ensure!(
            !(has_content && self.node_configs.is_forbidden),
            "pool {name} has per-node content; give your role the right to list NodeConfigs"
        );
        let content = self
            .node_configs
            .content(&self.cluster, &layered.spec, &nodes);

        let proposal = Proposal {
            pool,
            inputs: selected(pool, &self.configs),
            dockerfile: self.dockerfile(&name),
            content: Arc::new(content.await?),
            is_of_one_node: self.args.node.is_some(),
            architectures: &architectures,
            history,
            elsewhere: self.images_of_other_pools(pool).await?,
            mco_base: self.mco_base(&previewer.mode, pool)?,
            layered,
            nodes,
        };
        let mut preview = previewer.preview(&proposal).await?;

        if is_new(pool) {
            let note = "the cluster has no such pool yet; its nodes come from other pools";
            preview.notes.insert(0, note.to_owned());
        }
        Ok(preview)
    }

    /// For a new pool, whose nodes run those.
    async fn images_of_other_pools(&self, pool: &MachineConfigPool) -> Result<Vec<BuiltImage>> {
        let mut images = Vec::new();
        if !is_new(pool) {
            return Ok(images);
        }

        for other in self.pools.iter().filter(|other| other.is_layered()) {
            let history = Pool::new(&self.cluster, other.clone()).history().await?;
            let revisions = history.newest_first();
            images.extend(revisions.map(|revision| revision.spec.product.clone()));
        }
        Ok(images)
    }

    fn mco_base(&self, mode: &ModeChoice, pool: &MachineConfigPool) -> Result<Option<McoBase>> {
        if mode.updater != NodeUpdater::Mco {
            return Ok(None);
        }

        let pools: Vec<Arc<MachineConfigPool>> = self.pools.iter().cloned().map(Arc::new).collect();
        let configs: Vec<Arc<MachineConfig>> = self
            .configs
            .iter()
            .map(|input| Arc::new(self.object_of(input)))
            .collect();

        release::base_of(pool, &pools, &configs, &mode.release).map_err(anyhow::Error::msg)
    }

    /// With the annotations that it has in the cluster.
    fn object_of(&self, input: &Input) -> MachineConfig {
        let stored = self
            .stored
            .iter()
            .find(|config| config.name_any() == input.name);

        let mut object = MachineConfig::new(&input.name, &machine_config::resource());
        object.metadata.labels = Some(input.labels.clone());
        object.metadata.annotations = stored.map(|stored| stored.annotations().clone());
        object.data(json!({"spec": input.spec}))
    }

    /// Of what the files would not bring about.
    fn warnings(&self) -> Vec<String> {
        let mut warnings = self.given.warnings.clone();

        for config in &self.given.configs {
            if !self.pools.iter().any(|pool| is_selected(pool, config)) {
                warnings.push(format!(
                    "{}: no pool selects it; label it {}: {}",
                    config.title(),
                    names::ROLE,
                    self.args.pool.pool
                ));
            }
        }

        warnings.extend(self.node_configs.warnings(&self.nodes));

        for pool in &self.pools {
            if !self.is_asked_for(pool) && !pool.is_layered() && self.is_touched(pool) {
                warnings.push(format!(
                    "pool {} selects these configs too, and is not layered",
                    pool.name_any()
                ));
            }
        }

        warnings
    }
}

async fn list_configs(cluster: &Cluster) -> Result<Vec<Arc<MachineConfig>>> {
    let configs = cluster.dynamic(
        "machineconfiguration.openshift.io/v1",
        "MachineConfig",
        None,
    );
    let listed = configs
        .list(&ListParams::default())
        .await
        .context("listing MachineConfigs")?;

    let inputs = listed
        .into_iter()
        .filter(|config| !config.labels().contains_key(names::GENERATED));
    Ok(inputs.map(Arc::new).collect())
}

/// The cluster's MachineConfigs as they would be.
fn applied(before: &[Input], given: &[Input], deleted: &[String]) -> Result<Vec<Input>> {
    let mut by_name: BTreeMap<&String, &Input> =
        before.iter().map(|config| (&config.name, config)).collect();

    for name in deleted {
        let unknown =
            || format!("--delete: there is no MachineConfig {name:?}; `kubectl get mc` lists them");
        by_name.remove(name).with_context(unknown)?;
    }
    by_name.extend(given.iter().map(|config| (&config.name, config)));

    Ok(by_name.into_values().cloned().collect())
}

/// The last such object among the files.
fn find<'a>(given: &'a Objects, kind: &str, name: &str) -> Option<&'a Value> {
    given.find(kind, name).map(|found| &found.object)
}

/// The pools among the files that the cluster does not have.
fn new_pools(given: &Objects, stored: &[MachineConfigPool]) -> Result<Vec<MachineConfigPool>> {
    let mut by_name = BTreeMap::new();

    for other in &given.others {
        let metadata = &other.object["metadata"];
        let name = metadata["name"].as_str().unwrap_or_default();
        let is_stored = stored.iter().any(|pool| pool.name_any() == name);

        if documents::kind(&other.object) == "MachineConfigPool" && !is_stored {
            let mut pool = MachineConfigPool::new(name, other.spec()?);
            pool.metadata.labels = serde_json::from_value(metadata["labels"].clone())
                .with_context(|| format!("MachineConfigPool {name}: metadata.labels"))?;
            by_name.insert(name, pool);
        }
    }

    Ok(by_name.into_values().collect())
}

/// Whether it exists only among the files.
fn is_new(pool: &MachineConfigPool) -> bool {
    pool.uid().is_none()
}

fn is_selected(pool: &MachineConfigPool, config: &Input) -> bool {
    selects(pool.spec.machine_config_selector.as_ref(), &config.labels)
}

fn selected(pool: &MachineConfigPool, configs: &[Input]) -> Vec<Input> {
    configs
        .iter()
        .filter(|config| is_selected(pool, config))
        .cloned()
        .collect()
}

/// As `kubectl apply` would leave it: the fields that `object` gives replace those of `spec`, and
/// those that it gave last time and no longer does are gone.
fn overlaid<T: Clone + Serialize + DeserializeOwned>(
    spec: &T,
    annotations: &BTreeMap<String, String>,
    object: Option<&Value>,
) -> Result<T> {
    let Some(object) = object else {
        return Ok(spec.clone());
    };
    let last: Option<Value> = annotations
        .get(LAST_APPLIED)
        .and_then(|last| serde_json::from_str(last).ok());

    let mut merged = serde_json::to_value(spec)?;
    drop_removed(
        &mut merged,
        &last.unwrap_or_default()["spec"],
        &object["spec"],
    );
    if object["spec"].is_object() {
        json_patch::merge(&mut merged, &object["spec"]);
    }

    serde_json::from_value(merged).with_context(|| format!("{}: spec", title(object)))
}

fn drop_removed(live: &mut Value, last: &Value, new: &Value) {
    let Some((live, last)) = live.as_object_mut().zip(last.as_object()) else {
        return;
    };
    for (key, last) in last {
        match (new.get(key), live.get_mut(key)) {
            (Some(new), Some(live)) => drop_removed(live, last, new),
            _ => drop(live.remove(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_that_the_file_has_lost_goes_and_one_set_otherwise_stays() {
        let live = json!({
            "packages": ["a"],
            "pinnedRevision": 2,
            "rollout": {"canary": {}, "maxLive": 1},
        });
        let last = json!({"spec": {"packages": ["a"], "rollout": {"canary": {}}}}).to_string();
        let file = json!({"spec": {"rollout": {}, "settle": "1s"}});
        let merged = overlaid(
            &live,
            &[(LAST_APPLIED.to_owned(), last)].into(),
            Some(&file),
        )
        .unwrap();
        assert_eq!(
            merged,
            json!({"pinnedRevision": 2, "rollout": {"maxLive": 1}, "settle": "1s"})
        );
    }
}
