//! What `laminate doctor` finds about each pool, from its status. `node` adds a line for each node.

use anyhow::{Context, Result, bail};
use kube::ResourceExt;

use super::{Finding, node, probes};
use crate::api::condition::holding;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool};
use crate::api::pool::{self, MachineConfigPool};
use crate::cli::pools::{self, Pool, Unreadable};
use crate::cluster::Cluster;
use crate::plan::mode::NodeUpdater;
use crate::plan::rollout::node::NodeView;

/// The reasons for waiting that time alone does not end.
const STUCK_REASONS: [&str; 5] = [
    "NoAnswer",
    "WaitingForBase",
    "DrainBlocked",
    "ImageMissing",
    "Undecided",
];

/// Of the named pools, or else of those that are layered.
pub(super) async fn findings(cluster: &Cluster, named: &[String]) -> Result<Vec<Finding>> {
    let all = pools::all(cluster).await.unwrap_or_default();

    let mut names = named.to_vec();
    if names.is_empty() {
        let layered = all.iter().filter(|pool| pool.is_layered());
        names.extend(layered.map(ResourceExt::name_any));
    }
    if names.is_empty() {
        return Ok(Vec::new());
    }

    let all_nodes = pools::all_nodes(cluster).await?;

    let mut findings = Vec::new();
    for name in &names {
        let members: Vec<&NodeView> = all_nodes
            .iter()
            .filter(|node| node.primary_pool(all.iter()) == Ok(Some(name)))
            .collect();

        match of_pool(cluster, name, &members).await {
            Err(error) if error.is::<Unreadable>() => {
                findings.push(Finding::new(&check_name(name), Err(error)));
            }
            found => findings.extend(found?),
        }
    }

    Ok(findings)
}

async fn of_pool(cluster: &Cluster, name: &str, members: &[&NodeView]) -> Result<Vec<Finding>> {
    let pool = Pool::open(cluster.clone(), name).await?;
    let check = check_name(name);
    let no_nodes = Finding::warning(&check, pool::no_nodes(name));

    if !pool.object.is_layered() {
        if members.is_empty() {
            return Ok(vec![no_nodes]);
        }

        let advice = format!(
            "it is not layered; `laminate enable {name} --paused` lets its nodes be checked, and \
             disturbs none"
        );
        return Ok(vec![Finding::warning(&check, advice)]);
    }

    let layered = pool.settings().await?;
    let health = health(&pool.object, layered.as_ref());
    if health.is_ok() && members.is_empty() {
        return Ok(vec![no_nodes]);
    }

    let mut findings = vec![Finding::new(&check, health)];
    // Beside an MCO no gate is asked, and the nodes have no daemon.
    let status = layered.as_ref().and_then(|layered| layered.status.as_ref());
    if status.is_none_or(|status| status.mode != NodeUpdater::Mco.mode()) {
        if let Some(layered) = &layered {
            findings.extend(probes::findings(cluster, name, layered, members).await);
        }
        findings.extend(members.iter().map(|member| node::finding(member)));
    }

    Ok(findings)
}

fn check_name(pool: &str) -> String {
    format!("pool {pool}")
}

fn health(pool: &MachineConfigPool, layered: Option<&LayeredPool>) -> Result<String> {
    if layered.is_none()
        && let Some(fault) = pools::settings_missing(pool)
    {
        bail!("{}", fault.message);
    }

    let status = layered
        .and_then(|layered| layered.status.as_ref())
        .context("the controller has not taken it over; see the leader's log")?;
    if let Some(fault) = holding(&status.conditions, pool::DEGRADED) {
        bail!("{}", fault.message);
    }

    let Some(progress) = holding(&status.conditions, IN_PROGRESS) else {
        return Ok(format!("on revision {}", status.revision.unwrap_or(0)));
    };
    if STUCK_REASONS.contains(&progress.reason.as_str()) {
        bail!("{}", progress.message);
    }

    Ok(progress.message.clone())
}
