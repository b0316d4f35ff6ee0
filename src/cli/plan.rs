//! `laminate plan`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;

use super::input::{self, Objects};
use super::output::{self, OutputArgs, STRONG, paint};
use super::pools::{self, ImageArgs, Pool, PoolArg};
use super::preview::{Preview, Proposal, preview};
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::pool::{MachineConfigPool, selects};
use crate::api::{build, count, names, stream};
use crate::build::builder::Builder;
use crate::build::catalog::{Catalog, Kinds};
use crate::build::render::input_of;
use crate::cluster::nodes::{self, SlimNode};
use crate::cluster::sealing::ClusterKey;
use crate::cluster::{Cluster, ClusterArgs};
use crate::config::{Input, documents};
use crate::plan::build::recipe;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Show what a change would do to every pool and node. Writes nothing
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate plan worker -f chrony.yaml\n  laminate plan worker --delete 50-motd --detailed-exitcode\n  laminate plan worker --base registry.example.com/os/coreos:next"
)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// MachineConfigs to add or replace. A LayeredPool, pool or custom BuildConfig among them counts too
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// A MachineConfig to delete
    #[arg(long, value_name = "NAME")]
    delete: Vec<String>,
    /// A base for POOL
    #[arg(long, value_name = "REF")]
    base: Option<String>,
    /// Exit with 2 if anything would change, 0 if nothing would, and 1 on an error
    #[arg(long)]
    detailed_exitcode: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    images: ImageArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let given = input::read(&args.files)?;
    ensure!(
        args.files.is_empty() || !given.configs.is_empty() || !given.others.is_empty(),
        "the files hold no object"
    );
    let cluster = args.pool.open(cluster).await?.cluster;
    let (before, after) = configs(&cluster, &given, &args.delete).await?;
    let (settings, appender, key, mut all, listed) = tokio::try_join!(
        cluster.settings(),
        args.images.appender(&cluster),
        ClusterKey::read(&cluster),
        pools::all(&cluster),
        async {
            cluster
                .all::<SlimNode>()
                .list(&ListParams::default())
                .await
                .context("listing Nodes")
        },
    )?;
    let (key, nodes): (_, Vec<_>) = (
        key.map_or_else(ClusterKey::generate, Ok)?,
        listed.into_iter().map(nodes::view).collect(),
    );
    let choice =
        crate::plan::mode::choose(settings.mode, &crate::cluster::mco::look(&cluster).await);
    let catalog = Catalog::start(Kinds::detect(&cluster).await?, Arc::new(|_| {})).await?;
    let builder = Builder::new(
        catalog,
        Arc::new(appender),
        settings,
        PathBuf::new(),
        Box::new(|_| {}),
    );
    let other = |kind: &str, name: &str| {
        given
            .others
            .iter()
            .rfind(|object| documents::kind(object) == kind && object["metadata"]["name"] == name)
    };
    for pool in &mut all {
        pool.spec = overlaid(
            &pool.spec,
            pool.annotations(),
            other("MachineConfigPool", &pool.name_any()),
        )?;
    }
    all.sort_by_key(|pool| pool.name_any() != args.pool.pool);

    let (mut previews, mut unlayered) = (Vec::new(), Vec::new());
    for pool in &all {
        let (name, inputs) = (pool.name_any(), selected(pool, &after));
        let dockerfile = other("BuildConfig", &build::config_name(&name, stream::CUSTOM))
            .and_then(|config| config["spec"]["source"]["dockerfile"].as_str());
        let is_touched = inputs != selected(pool, &before)
            || dockerfile.is_some()
            || other("LayeredPool", &name).is_some();
        if name != args.pool.pool && !(is_touched && pool.is_layered()) {
            unlayered.extend(is_touched.then_some(name));
            continue;
        }
        let opened = Pool {
            cluster: cluster.clone(),
            name: name.clone(),
            object: pool.clone(),
        };
        let mut layered = opened
            .settings()
            .await?
            .unwrap_or_else(|| LayeredPool::new(&name, LayeredPoolSpec::default()));
        layered.spec = overlaid(
            &layered.spec,
            layered.annotations(),
            other("LayeredPool", &name),
        )?;
        layered.spec.base_image = args
            .base
            .clone()
            .filter(|_| name == args.pool.pool)
            .or(layered.spec.base_image);
        let members: Vec<_> = nodes
            .iter()
            .filter(|node| node.primary_pool(all.iter()) == Ok(Some(&name)))
            .collect();
        let architectures =
            &recipe::architectures(&layered.spec, members.iter().copied(), nodes.iter());
        previews.push(
            preview(
                &builder,
                &key,
                &choice,
                Proposal {
                    pool,
                    layered,
                    inputs,
                    dockerfile,
                    nodes: members,
                    architectures,
                    history: opened.history().await?,
                },
            )
            .await?,
        );
    }
    for config in given.configs.iter().filter(|config| {
        all.iter()
            .all(|pool| selected(pool, std::slice::from_ref(config)).is_empty())
    }) {
        output::warning(&format!(
            "{}: no pool selects it; label it {}: {}",
            config.title(),
            names::ROLE,
            args.pool.pool
        ));
    }
    unlayered.iter().for_each(|name| {
        output::warning(&format!(
            "pool {name} selects these configs too, and is not layered"
        ))
    });
    previews
        .iter()
        .flat_map(|preview| &preview.warnings)
        .for_each(|warning| output::warning(warning));
    args.output.report(&previews, || {
        previews
            .iter()
            .map(for_people)
            .collect::<Vec<_>>()
            .join("\n")
    })?;
    Ok(ExitCode::from(
        if args.detailed_exitcode && previews.iter().any(|preview| preview.changed) {
            2
        } else {
            0
        },
    ))
}

/// The cluster's MachineConfigs as they are, and as they would be.
async fn configs(
    cluster: &Cluster,
    given: &Objects,
    deleted: &[String],
) -> Result<(Vec<Input>, Vec<Input>)> {
    let listed = cluster
        .dynamic(
            "machineconfiguration.openshift.io/v1",
            "MachineConfig",
            None,
        )
        .list(&ListParams::default())
        .await;
    let before: Vec<Input> = listed
        .context("listing MachineConfigs")?
        .iter()
        .filter(|config| !config.labels().contains_key(names::GENERATED))
        .map(input_of)
        .collect();
    let mut after = before.clone();
    for name in deleted {
        let index = after.iter().position(|config| config.name == *name);
        after.remove(index.with_context(|| {
            format!("--delete: there is no MachineConfig {name:?}; `kubectl get mc` lists them")
        })?);
    }
    for config in &given.configs {
        after.retain(|other| other.name != config.name);
        after.push(config.clone());
    }
    after.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((before, after))
}

fn selected(pool: &MachineConfigPool, configs: &[Input]) -> Vec<Input> {
    configs
        .iter()
        .filter(|config| selects(pool.spec.machine_config_selector.as_ref(), &config.labels))
        .cloned()
        .collect()
}

/// As `kubectl apply` would leave it: the fields that `object` gives replace those of `spec`, and
/// those that it gave last time and no longer does are gone.
fn overlaid<T: serde::Serialize + serde::de::DeserializeOwned>(
    spec: &T,
    annotations: &BTreeMap<String, String>,
    object: Option<&Value>,
) -> Result<T> {
    let mut merged = serde_json::to_value(spec)?;
    if let Some(object) = object {
        let last = annotations
            .get(LAST_APPLIED)
            .and_then(|last| serde_json::from_str::<Value>(last).ok())
            .unwrap_or_default();
        drop_removed(&mut merged, &last["spec"], &object["spec"]);
        if object["spec"].is_object() {
            json_patch::merge(&mut merged, &object["spec"]);
        }
    }
    serde_json::from_value(merged).with_context(|| {
        format!(
            "{}: spec",
            object.map(crate::install::title).unwrap_or_default()
        )
    })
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

fn for_people(preview: &Preview) -> String {
    let mut text = paint(
        STRONG,
        &format!(
            "Pool {}{}",
            preview.pool,
            if preview.take_over {
                " (not yet layered; this is its take-over)"
            } else {
                ""
            }
        ),
    );
    if preview.changed {
        text += &format!("\n{}\n", preview.changes.for_people());
        text += &preview.build.as_ref().map_or_else(
            || "Build:  none, only the config layer\n".to_owned(),
            |config| format!("Build:  a container build of {config} will run\n"),
        );
    } else {
        text += "\n\nNo changes.\n";
    }
    let nodes = &preview.nodes;
    let actions = if preview.actions.is_empty() {
        String::new()
    } else {
        format!(" ({})", preview.actions.join(", "))
    };
    let groups = [
        (nodes.reboot, "will drain and reboot".to_owned()),
        (
            nodes.drain,
            format!("will drain, then apply it live{actions}"),
        ),
        (nodes.live, format!("will apply it live{actions}")),
        (nodes.unchanged, "will not be disturbed".to_owned()),
    ];
    for (number, what) in groups.iter().filter(|(number, _)| {
        *number > 0 && (preview.changed || nodes.reboot + nodes.drain + nodes.live > 0)
    }) {
        text += &format!("Nodes:  {} {what}\n", count(*number, "node"));
    }
    if preview.changed {
        text += &format!("Why:    {}\n", preview.reason);
    }
    preview
        .notes
        .iter()
        .fold(text, |text, note| format!("{text}Note:   {note}\n"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_that_the_file_has_lost_goes_and_one_set_otherwise_stays() {
        let live = json!({"packages": ["a"], "pinnedRevision": 2, "rollout": {"canary": {}, "maxLive": 1}});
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
