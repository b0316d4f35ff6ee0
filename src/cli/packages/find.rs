//! `laminate packages --find`: which versions of a package run on which nodes.
//!
//! `plan::packages::census` sorts a pool's nodes by the image that they run, and each image's own
//! database then says what it has.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use glob::Pattern;
use kube::Resource;
use kube::api::ListParams;
use serde::Serialize;

use super::Args;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::{describe, names, some_of};
use crate::build::append::Appender;
use crate::cli::output;
use crate::cli::pools::{self, Pool};
use crate::cluster::Cluster;
use crate::cluster::nodes::{self, SlimNode};
use crate::image::packages::Package;
use crate::plan::handover;
use crate::plan::packages::census::{self, Group, Running};

const HEADER: [&str; 7] = [
    "POOL", "REVISION", "PACKAGE", "VERSION", "ARCH", "COUNT", "NODES",
];
/// The table names this many nodes of a row.
const NAMED: usize = 3;

/// One package of one group of nodes, or that the group has none.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct Finding {
    pool: String,
    revision: Option<u64>,
    /// Whether the pool is on this image, or is moving to it.
    current: bool,
    image: Option<ImageRef>,
    name: Option<String>,
    version: Option<String>,
    arch: Option<String>,
    /// Why it is not known what these nodes have.
    unknown: Option<String>,
    nodes: usize,
    node_names: Vec<String>,
}

pub async fn run(args: &Args, name: &str, cluster: &Cluster) -> Result<()> {
    let pattern = Pattern::new(name).context("--find")?;
    let (pools, appender) = tokio::try_join!(pools::all(cluster), args.images.appender(cluster))?;
    let mut nodes = nodes_by_pool(cluster, &pools).await?;

    let asked = match &args.pool {
        Some(name) => vec![Pool::open(cluster.clone(), name).await?.object],
        None => pools,
    };

    let mut findings = Vec::new();
    for object in asked {
        let pool = Pool::new(cluster, object);
        let members = nodes.remove(&pool.name).unwrap_or_default();

        for group in census::groups(members, &pool.history().await?) {
            let packages = packages_of(&appender, &group).await;
            findings.extend(findings_of(&pool.name, group, packages, &pattern));
        }
    }

    for finding in &findings {
        if let Some(reason) = &finding.unknown {
            let pool = &finding.pool;
            output::warning_once(&format!("pool {pool}: some packages are unknown: {reason}"));
        }
    }

    let table = || output::table(&HEADER, findings.iter().map(row).collect());
    args.reporting().report(&findings, table)
}

async fn nodes_by_pool(
    cluster: &Cluster,
    pools: &[MachineConfigPool],
) -> Result<BTreeMap<String, Vec<Running>>> {
    let listed = cluster.all::<SlimNode>().list(&ListParams::default()).await;

    let mut by_pool: BTreeMap<String, Vec<Running>> = BTreeMap::new();
    let mut rendered_images = BTreeMap::new();
    for node in listed.context("listing Nodes")? {
        let config = names::annotation(node.meta(), names::CURRENT_CONFIG).map(str::to_owned);
        let node = nodes::view(node);

        let Ok(Some(pool)) = node.primary_pool(pools.iter()) else {
            output::warning(&format!(
                "node {} is in no one pool, and is left out",
                node.name
            ));
            continue;
        };

        // The MCO names a node's rendered config, and that names the image.
        let mut image = census::image_of(&node);
        if let (None, Some(config)) = (&image, config) {
            if !rendered_images.contains_key(&config) {
                rendered_images.insert(config.clone(), os_image(cluster, &config).await?);
            }
            image.clone_from(&rendered_images[&config]);
        }

        by_pool.entry(pool.to_owned()).or_default().push(Running {
            image,
            architecture: node.architecture().map(str::to_owned),
            own: node.own_content().cloned(),
            node: node.name,
        });
    }

    Ok(by_pool)
}

async fn os_image(cluster: &Cluster, rendered: &str) -> Result<Option<ImageRef>> {
    let configs = cluster.dynamic(
        "machineconfiguration.openshift.io/v1",
        "MachineConfig",
        None,
    );
    let config = configs.get_opt(rendered).await;
    let config = config.with_context(|| format!("reading MachineConfig {rendered}"))?;

    let url = config.as_ref().and_then(handover::os_image);
    Ok(url.and_then(|url| url.parse().ok()))
}

async fn packages_of(appender: &Appender, group: &Group) -> Result<Vec<Package>> {
    let reference = group.image.as_ref();
    let reference = reference.context("a node does not say which image it runs")?;
    let platforms = appender.platforms(reference).await?;

    let image = match &group.architecture {
        Some(architecture) => platforms
            .of_architecture(architecture)
            .with_context(|| format!("{reference} has no image for {architecture}"))?,
        None => platforms.usual()?,
    };

    let installed = appender.installed(&platforms, image).await;
    Ok(installed.with_context(|| reference.to_string())?.packages)
}

fn findings_of(
    pool: &str,
    group: Group,
    packages: Result<Vec<Package>>,
    pattern: &Pattern,
) -> Vec<Finding> {
    let without_package = Finding {
        pool: pool.to_owned(),
        revision: group.revision,
        current: group.is_target,
        image: group.image,
        name: None,
        version: None,
        arch: None,
        unknown: packages.as_ref().err().map(describe),
        nodes: group.nodes.len(),
        node_names: group.nodes,
    };

    let mut packages = packages.unwrap_or_default();
    packages.retain(|package| pattern.matches(&package.name));
    if packages.is_empty() {
        return vec![without_package];
    }

    let with = |package: Package| Finding {
        name: Some(package.name),
        version: Some(package.version),
        arch: Some(package.arch),
        ..without_package.clone()
    };
    packages.into_iter().map(with).collect()
}

fn row(finding: &Finding) -> Vec<String> {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());

    let revision = or_dash(finding.revision.map(|number| number.to_string()));
    let mark = if finding.current { " *" } else { "" };
    let version = match (&finding.version, &finding.unknown) {
        (Some(version), _) => version,
        (None, Some(_)) => "unknown",
        (None, None) => "not installed",
    };

    vec![
        finding.pool.clone(),
        revision + mark,
        or_dash(finding.name.clone()),
        version.to_owned(),
        or_dash(finding.arch.clone()),
        finding.nodes.to_string(),
        some_of(&finding.node_names, NAMED),
    ]
}
