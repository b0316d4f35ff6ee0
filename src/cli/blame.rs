//! `laminate blame`

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::output::OutputArgs;
use super::pools::{ImageArgs, PoolArg};
use crate::api::revision::{PoolRevision, Trigger};
use crate::cluster::ClusterArgs;
use crate::config::paths;
use crate::image::record::Record;
use crate::plan::changes;

/// Show which MachineConfig supplies a path, and which revision last changed it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate blame worker /etc/chrony.conf")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// A path on the pool's nodes
    path: String,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    images: ImageArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let (pool, asked) = (args.pool.open(cluster).await?, paths::clean(&args.path)?);
    let (history, appender) =
        tokio::try_join!(pool.history(), args.images.appender(&pool.cluster))?;
    let target = history.target().with_context(|| pool.has_no_revision())?;
    let record = async |revision: &PoolRevision| {
        anyhow::Ok(
            appender
                .layer_of(revision.image())
                .await?
                .map(|layer| layer.record)
                .unwrap_or_default(),
        )
    };
    let current: Record = record(target).await?;
    let Some((path, entry)) = current
        .entries
        .iter()
        .find(|(path, entry)| **path == asked || entry.declared.as_ref() == Some(&asked))
    else {
        let in_base = appender
            .snapshot(&target.spec.product)
            .await?
            .lower
            .is_some_and(|lower| lower.get(&asked).is_some());
        bail!(
            "no MachineConfig of pool {} supplies {asked}; {}",
            pool.name,
            if in_base {
                "it comes from the base or a build"
            } else {
                "check the path"
            }
        );
    };
    let suppliers = &target.spec.product.suppliers;
    // An enablement link is the doing of whoever names its unit.
    let of_unit = || {
        suppliers.get(&format!(
            "{}/{}",
            paths::UNIT_DIRECTORY,
            entry.unit.as_ref()?
        ))
    };
    let of_keys = || {
        suppliers
            .get(crate::config::SSH_KEYS)
            .filter(|_| entry.ssh_keys)
    };
    let mut configs = suppliers
        .get(entry.declared.as_ref().unwrap_or(path))
        .or_else(of_unit)
        .or_else(of_keys)
        .cloned()
        .unwrap_or_default();
    let supplier = configs.pop();
    let (mut changed, mut is_known) = (target, false);
    for earlier in history
        .newest_first()
        .filter(|earlier| earlier.number() < target.number() && !earlier.spec.held)
    {
        if changes::paths(&record(earlier).await?, &current)
            .iter()
            .any(|change| change.path == path)
        {
            is_known = true;
            break;
        }
        changed = earlier;
    }
    // The revision that changed it may have been collected.
    let is_known = is_known || changed.spec.trigger == Trigger::TakeOver;
    let cause = if is_known {
        changed.spec.cause.as_str()
    } else {
        "or earlier; older revisions were collected"
    };
    let shown = json!({"exact": is_known, "path": asked, "machineConfig": supplier, "overrides": configs, "revision": changed.number(), "changedAt": changed.spec.created_at, "cause": cause});
    args.output.report(&shown, || {
        let overrides = if configs.is_empty() {
            String::new()
        } else {
            format!("overrides     {}\n", configs.join(", "))
        };
        let (number, spec) = (changed.number(), &changed.spec);
        format!(
            "{asked}\nsupplied by   {}\n{overrides}last changed  revision {number}, {}: {}\n",
            supplier.as_deref().unwrap_or("another unit's Also="),
            spec.created_at,
            cause
        )
    })?;
    Ok(ExitCode::SUCCESS)
}
