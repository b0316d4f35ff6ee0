//! `laminate doctor`: the installation, then each pool and its nodes.

mod node;

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::ListParams;
use serde::Serialize;

use super::completions;
use super::output::{self, BAD, BUSY, GOOD, OutputArgs, paint};
use super::pools::{self, Pool};
use crate::api::condition::holding;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPoolStatus};
use crate::api::settings::Settings;
use crate::api::stream::{items, text};
use crate::api::{describe, names, pool, some_of};
use crate::build::catalog::Kinds;
use crate::cluster::nodes::{self, SlimNode};
use crate::cluster::{Cluster, ClusterArgs};
use crate::install::objects::Shape;
use crate::install::rollouts::{self, Rollout};
use crate::install::{self, checks};
use crate::plan::mode::NodeUpdater;
use crate::plan::rollout::node::NodeView;

/// A leader renews every two seconds. The rest is room for clocks that differ.
const STALE_LEASE_SECONDS: i64 = 60;

/// Check an installation, and say how to cure what is wrong
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate doctor\n  laminate enable worker --paused && laminate doctor worker"
)]
pub struct Args {
    /// The pools to check [default: those that are layered]
    #[arg(value_name = "POOL", add = completions::pools())]
    pools: Vec<String>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    ok: bool,
    /// It is in order, but should be looked at. This does not fail the command.
    warning: bool,
    message: String,
}

impl Finding {
    fn new(check: &str, outcome: Result<String>) -> Self {
        Self {
            check: check.to_owned(),
            ok: outcome.is_ok(),
            warning: false,
            message: outcome.unwrap_or_else(|error| describe(&error)),
        }
    }

    fn warning(check: &str, message: String) -> Self {
        Self {
            warning: true,
            ..Self::new(check, Ok(message))
        }
    }

    fn row(&self) -> Vec<String> {
        let result = match (self.ok, self.warning) {
            (false, _) => paint(BAD, "FAILED"),
            (true, true) => paint(BUSY, "warning"),
            (true, false) => paint(GOOD, "ok"),
        };

        vec![self.check.clone(), result, self.message.replace('\n', " ")]
    }
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;
    let mut findings = vec![Finding::new("cluster", checks::version(&cluster).await)];

    match cluster.settings().await {
        Err(error) => findings.push(Finding::new("settings", Err(error))),
        Ok(settings) => {
            findings.extend(of_installation(&cluster, &settings).await?);
            findings.extend(of_pools(&cluster, &args.pools).await?);
        }
    }

    let rows = findings.iter().map(Finding::row);
    args.output.report(&findings, || {
        output::table(&["CHECK", "RESULT", "DETAIL"], rows.collect())
    })?;
    Ok(if findings.iter().all(|finding| finding.ok) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

async fn of_installation(cluster: &Cluster, settings: &Settings) -> Result<Vec<Finding>> {
    let mut findings = vec![Finding::new(
        "settings",
        checks::references(cluster, settings).await,
    )];

    if !checks::is_trial_registry(cluster, settings).await? {
        findings.push(Finding::new(
            "registry",
            checks::registry(cluster, settings).await,
        ));
    }
    findings.push(Finding::new("objects", objects(cluster, settings).await));
    findings.push(Finding::new("leader", leader(cluster).await));
    if settings.oc_api {
        findings.push(Finding::new("oc", api_services(cluster).await));
    }

    Ok(findings)
}

async fn of_pools(cluster: &Cluster, named: &[String]) -> Result<Vec<Finding>> {
    let all = pools::all(cluster).await.unwrap_or_default();
    let layered: Vec<String> = all
        .iter()
        .filter(|pool| pool.is_layered())
        .map(ResourceExt::name_any)
        .collect();
    let names = if named.is_empty() { &layered } else { named };
    if names.is_empty() {
        return Ok(Vec::new());
    }

    let listed = cluster
        .all::<SlimNode>()
        .list(&ListParams::default())
        .await
        .context("listing Nodes")?;
    let all_nodes: Vec<NodeView> = listed.into_iter().map(nodes::view).collect();

    let mut findings = Vec::new();
    for name in names {
        let pool = Pool::open(cluster.clone(), name).await?;
        let members: Vec<&NodeView> = all_nodes
            .iter()
            .filter(|node| node.primary_pool(all.iter()) == Ok(Some(name)))
            .collect();
        findings.extend(of_pool(&pool, &members).await?);
    }

    Ok(findings)
}

async fn of_pool(pool: &Pool, members: &[&NodeView]) -> Result<Vec<Finding>> {
    let name = &pool.name;
    let check = format!("pool {name}");
    let status = pool.settings().await?.and_then(|layered| layered.status);

    let outcome = if pool.object.is_layered() {
        health(status.as_ref())
    } else {
        Ok(String::new())
    };
    if outcome.is_ok() && members.is_empty() {
        return Ok(vec![Finding::warning(&check, pool::no_nodes(name))]);
    }
    if !pool.object.is_layered() {
        let advice = format!(
            "it is not layered; `laminate enable {name} --paused` lets its nodes be checked, and disturbs none"
        );
        return Ok(vec![Finding::warning(&check, advice)]);
    }

    let mut findings = vec![Finding::new(&check, outcome)];
    // Beside an MCO the nodes have no daemon to ask.
    if status.is_none_or(|status| status.mode != NodeUpdater::Mco.mode()) {
        findings.extend(members.iter().map(|member| node::finding(member)));
    }

    Ok(findings)
}

async fn objects(cluster: &Cluster, settings: &Settings) -> Result<String> {
    let is_openshift = Kinds::detect(cluster).await?.is_native;
    let shape = Shape {
        namespace: cluster.namespace.clone(),
        image: String::new(),
        settings: settings.clone(),
        registry_image: None,
        is_openshift,
    };
    let (all, mut missing, mut is_olms) = (shape.objects()?, Vec::new(), false);
    for object in &all {
        match install::find(cluster, object).await? {
            None => missing.push(object),
            Some(found) => is_olms |= found.labels().contains_key("olm.owner"),
        }
    }
    // OLM makes roles and bindings under names of its own.
    let missing: Vec<String> = missing
        .into_iter()
        .filter(|object| !is_olms || !text(&object["kind"]).contains("Role"))
        .map(install::title)
        .collect();
    ensure!(
        missing.is_empty(),
        "missing: {}; run `laminate install`",
        some_of(&missing, 5)
    );
    for workload in all
        .iter()
        .filter(|object| object["spec"]["template"].is_object())
    {
        if let Rollout::Waiting(why) = rollouts::observe(cluster, workload).await? {
            bail!(
                "{}: {why}; look at its pods with `kubectl describe pods -n {}`",
                install::title(workload),
                cluster.namespace
            );
        }
    }
    Ok(format!(
        "all {} exist, and the pods have rolled out",
        all.len()
    ))
}

async fn leader(cluster: &Cluster) -> Result<String> {
    let cure = format!(
        "read `kubectl logs -n {} deploy/{}`",
        cluster.namespace,
        names::CONTROLLER
    );
    let lease = cluster
        .own::<Lease>()
        .get_opt(names::LEASE)
        .await?
        .and_then(|lease| lease.spec)
        .unwrap_or_default();
    let is_fresh = lease.renew_time.is_some_and(|time| {
        jiff::Timestamp::now().duration_since(time.0).as_secs() < STALE_LEASE_SECONDS
    });
    Ok(format!(
        "{} leads",
        lease
            .holder_identity
            .filter(|_| is_fresh)
            .with_context(|| format!("no controller holds the Lease; {cure}"))?
    ))
}

async fn api_services(cluster: &Cluster) -> Result<String> {
    for name in install::API_SERVICES {
        let service = cluster
            .dynamic("apiregistration.k8s.io/v1", "APIService", None)
            .get_opt(name)
            .await?;
        let is_available = service.is_some_and(|service| {
            items(&service.data["status"]["conditions"])
                .any(|condition| condition["status"] == "True")
        });
        ensure!(
            is_available,
            "APIService {name} is not available, which also stalls the deletion of namespaces; restart deploy/{}, or run `laminate install --oc-api=false`",
            names::APISERVER
        );
    }
    Ok("the aggregated server is available".to_owned())
}

fn health(status: Option<&LayeredPoolStatus>) -> Result<String> {
    let status = status.context("the controller has not taken it over; see the leader's log")?;
    if let Some(fault) = holding(&status.conditions, pool::DEGRADED) {
        bail!("{}", fault.message);
    }
    match holding(&status.conditions, IN_PROGRESS) {
        Some(stuck)
            if matches!(
                stuck.reason.as_str(),
                "WaitingForBase" | "DrainBlocked" | "ImageMissing" | "Undecided"
            ) =>
        {
            bail!("{}", stuck.message)
        }
        Some(progress) => Ok(progress.message.clone()),
        None => Ok(format!("on revision {}", status.revision.unwrap_or(0))),
    }
}
