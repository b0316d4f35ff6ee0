//! `laminate blame`: who supplies a path, and when it last changed.
//!
//! The MachineConfigs' names come from the PoolRevision. The change is found by comparing the
//! records in the revisions' images, newest first.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::image_args::ImageArgs;
use super::output::{self, OutputArgs};
use super::pools::PoolArg;
use super::viewer::{NodeArg, Viewer, predecessors};
use crate::api::revision::{Outcome, PoolRevision, Trigger};
use crate::build::append::Appender;
use crate::cluster::ClusterArgs;
use crate::config::{SSH_KEYS, paths};
use crate::image::Unfit;
use crate::image::record::{Entry, Record};
use crate::plan::changes;
use crate::plan::history::History;
use crate::plan::publish::Suppliers;

/// Show which MachineConfig supplies a path, and which revision last changed it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate blame worker /etc/chrony.conf")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// A path on the pool's nodes
    path: String,
    #[command(flatten)]
    node: NodeArg,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    images: ImageArgs,
}

/// What the command has found out about a path.
struct Blame<'a> {
    path: &'a str,
    /// Those that declare it, in merge order. NodeConfigs come after MachineConfigs.
    machine_configs: &'a [String],
    node_configs: &'a [String],
    change: LastChange<'a>,
}

struct LastChange<'a> {
    revision: &'a PoolRevision,
    /// False if the revision that made the change may have been collected.
    is_exact: bool,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let asked = paths::clean(&args.path)?;
    let (history, appender) =
        tokio::try_join!(pool.history(), args.images.appender(&pool.cluster))?;

    let target = history.target().with_context(|| pool.has_no_revision())?;
    let viewer = args.node.viewer(&pool, &appender).await?;
    let (record, own_suppliers) = record_for(&viewer, target).await?;
    let Some((path, entry)) = find_entry(&record, &asked) else {
        if let Some(why) = only_in_configs(&appender, &history, &asked).await? {
            bail!("{why}; see `laminate status {}`", pool.name);
        }

        let advice = advice_for_unmanaged(&appender, target, &asked).await?;
        bail!(
            "no MachineConfig of pool {} supplies {asked}; {advice}",
            pool.name
        );
    };

    let by_path = appender.suppliers_of(&target.spec.product).await?;
    let blame = Blame {
        path: &asked,
        machine_configs: suppliers(&by_path, path, entry),
        node_configs: suppliers(&own_suppliers, path, entry),
        change: last_change(&viewer, &history, target, &record, path).await?,
    };
    args.output
        .report(&blame.to_json(), || blame.for_people())?;
    Ok(ExitCode::SUCCESS)
}

impl Blame<'_> {
    fn to_json(&self) -> Value {
        let (supplier, overridden) = self.supplier_and_overridden();
        let node_config = self.node_configs.last();
        let revision = self.change.revision;

        json!({
            "exact": self.change.is_exact,
            "path": self.path,
            "machineConfig": supplier.filter(|_| node_config.is_none()),
            "nodeConfig": node_config,
            "overrides": overridden,
            "revision": revision.number(),
            "changedAt": revision.spec.created_at,
            "cause": self.change.cause(),
        })
    }

    fn for_people(&self) -> String {
        let (supplier, overridden) = self.supplier_and_overridden();
        let supplier = supplier.as_deref().unwrap_or("another unit's Also=");

        let mut lines = vec![self.path.to_owned(), format!("supplied by   {supplier}")];
        if !overridden.is_empty() {
            lines.push(format!("overrides     {}", overridden.join(", ")));
        }

        let number = self.change.revision.number();
        let changed_at = self.change.revision.spec.created_at;
        let cause = self.change.cause();
        lines.push(format!(
            "last changed  revision {number}, {changed_at}: {cause}"
        ));

        output::lines(&lines)
    }

    /// The config that wins, and those before it.
    fn supplier_and_overridden(&self) -> (Option<String>, Vec<String>) {
        let mut configs = self.machine_configs.to_vec();
        for name in self.node_configs {
            configs.push(format!("NodeConfig {name}"));
        }

        let supplier = configs.pop();
        (supplier, configs)
    }
}

impl LastChange<'_> {
    fn cause(&self) -> &str {
        if self.is_exact {
            &self.revision.spec.cause
        } else {
            "or earlier; older revisions were collected"
        }
    }
}

/// Also returns the NodeConfigs that supply the node's own paths.
async fn record_for(viewer: &Viewer<'_>, revision: &PoolRevision) -> Result<(Record, Suppliers)> {
    let Some(variant) = viewer.variant(revision).await? else {
        return Ok((
            record_of(viewer.appender, revision).await?,
            Suppliers::new(),
        ));
    };

    let record = variant.snapshot.layer.unwrap_or_default().record;
    Ok((record, variant.suppliers))
}

/// Empty for an image that was built elsewhere.
async fn record_of(appender: &Appender, revision: &PoolRevision) -> Result<Record> {
    let layer = appender.layer_of(revision.image()).await?;

    Ok(layer.map(|layer| layer.record).unwrap_or_default())
}

/// By its path on the host, or as a config spelt it.
fn find_entry<'a>(record: &'a Record, asked: &str) -> Option<(&'a String, &'a Entry)> {
    let mut entries = record.entries.iter();

    entries.find(|(path, entry)| *path == asked || entry.declared.as_deref() == Some(asked))
}

/// For a path that the target lacks: who supplies it in the pool's newest image, if anyone does.
async fn only_in_configs(
    appender: &Appender,
    history: &History,
    asked: &str,
) -> Result<Option<String>> {
    let Some(built) = history.latest_built() else {
        return Ok(None);
    };
    let record = record_of(appender, built).await?;
    let Some((path, entry)) = find_entry(&record, asked) else {
        return Ok(None);
    };

    let by_path = appender.suppliers_of(&built.spec.product).await?;
    let supplier = suppliers(&by_path, path, entry).last();
    let fate = match built.outcome() {
        Outcome::Failed => "failed",
        _ => "the pool is pinned away from",
    };

    Ok(Some(format!(
        "{} supplies {asked} in revision {}, which {fate}, so it is not on the nodes",
        supplier.map_or("a MachineConfig", String::as_str),
        built.number()
    )))
}

async fn advice_for_unmanaged(
    appender: &Appender,
    revision: &PoolRevision,
    path: &str,
) -> Result<&'static str> {
    let snapshot = appender.snapshot(&revision.spec.product).await?;

    if snapshot
        .lower
        .is_some_and(|lower| lower.get(path).is_some())
    {
        Ok("it comes from the base or a build")
    } else {
        Ok("check the path")
    }
}

/// The MachineConfigs that declare an entry, in merge order. The last one wins.
fn suppliers<'a>(by_path: &'a Suppliers, path: &str, entry: &Entry) -> &'a [String] {
    let declared = entry.declared.as_deref().unwrap_or(path);
    if let Some(configs) = by_path.get(declared) {
        return configs;
    }

    // An enablement link is the doing of whoever names its unit.
    if let Some(unit) = &entry.unit
        && let Some(configs) = by_path.get(&format!("{}/{unit}", paths::UNIT_DIRECTORY))
    {
        return configs;
    }

    if entry.ssh_keys
        && let Some(configs) = by_path.get(SSH_KEYS)
    {
        return configs;
    }

    &[]
}

/// The oldest revision since which `path` has been as it is in `record`, the target's.
async fn last_change<'a>(
    viewer: &Viewer<'_>,
    history: &'a History,
    target: &'a PoolRevision,
    record: &Record,
    path: &str,
) -> Result<LastChange<'a>> {
    let mut revision = target;

    for earlier in predecessors(history, target) {
        let earlier_record = match record_for(viewer, earlier).await {
            // The node never got that revision.
            Err(error) if error.is::<Unfit>() => continue,
            opened => opened?.0,
        };
        let changes = changes::paths(&earlier_record, record);
        if changes.iter().any(|change| change.path == path) {
            return Ok(LastChange {
                revision,
                is_exact: true,
            });
        }
        revision = earlier;
    }

    Ok(LastChange {
        revision,
        is_exact: revision.spec.trigger == Trigger::TakeOver,
    })
}
