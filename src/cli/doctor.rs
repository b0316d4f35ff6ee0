//! `laminate doctor`

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::Serialize;

use super::output::{self, BAD, GOOD, OutputArgs, paint};
use super::pools::{self, Pool};
use crate::api::condition::holding;
use crate::api::layered_pool::IN_PROGRESS;
use crate::api::settings::Settings;
use crate::api::stream::{items, text};
use crate::api::{describe, names, pool, some_of};
use crate::build::catalog::Kinds;
use crate::cluster::{Cluster, ClusterArgs};
use crate::install::objects::Shape;
use crate::install::rollouts::{self, Rollout};
use crate::install::{self, checks};

/// A leader renews every two seconds. The rest is room for clocks that differ.
const STALE_LEASE_SECONDS: i64 = 60;

/// Check an installation, and say how to cure what is wrong
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate doctor")]
pub struct Args {
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    ok: bool,
    message: String,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let (cluster, mut findings) = (cluster.connect().await?, Vec::new());
    let mut note = |check: &str, outcome: Result<String>| {
        findings.push(Finding {
            check: check.to_owned(),
            ok: outcome.is_ok(),
            message: outcome.unwrap_or_else(|error| describe(&error)),
        });
    };
    note("cluster", checks::version(&cluster).await);
    match cluster.settings().await {
        Err(error) => note("settings", Err(error)),
        Ok(settings) => {
            note("settings", checks::references(&cluster, &settings).await);
            if !checks::is_trial_registry(&cluster, &settings).await? {
                note("registry", checks::registry(&cluster, &settings).await);
            }
            note("objects", objects(&cluster, &settings).await);
            note("leader", leader(&cluster).await);
            if settings.oc_api {
                note("oc", api_services(&cluster).await);
            }
            for object in pools::all(&cluster).await.unwrap_or_default().into_iter().filter(|pool| pool.is_layered()) {
                let pool = Pool { cluster: cluster.clone(), name: object.name_any(), object };
                note(&format!("pool {}", pool.name), health(&pool).await);
            }
        }
    }
    let rows = findings.iter().map(|finding| {
        vec![
            finding.check.clone(),
            if finding.ok { paint(GOOD, "ok") } else { paint(BAD, "FAILED") },
            finding.message.replace('\n', " "),
        ]
    });
    args.output.report(&findings, || output::table(&["CHECK", "RESULT", "DETAIL"], rows.collect()))?;
    Ok(if findings.iter().all(|finding| finding.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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
    ensure!(missing.is_empty(), "missing: {}; run `laminate install`", some_of(&missing, 5));
    for workload in all.iter().filter(|object| object["spec"]["template"].is_object()) {
        if let Rollout::Waiting(why) = rollouts::observe(cluster, workload).await? {
            bail!(
                "{}: {why}; look at its pods with `kubectl describe pods -n {}`",
                install::title(workload),
                cluster.namespace
            );
        }
    }
    Ok(format!("all {} exist, and the pods have rolled out", all.len()))
}

async fn leader(cluster: &Cluster) -> Result<String> {
    let cure = format!("read `kubectl logs -n {} deploy/{}`", cluster.namespace, names::CONTROLLER);
    let lease = cluster.own::<Lease>().get_opt(names::LEASE).await?.and_then(|lease| lease.spec).unwrap_or_default();
    let is_fresh = lease
        .renew_time
        .is_some_and(|time| jiff::Timestamp::now().duration_since(time.0).as_secs() < STALE_LEASE_SECONDS);
    Ok(format!(
        "{} leads",
        lease.holder_identity.filter(|_| is_fresh).with_context(|| format!("no controller holds the Lease; {cure}"))?
    ))
}

async fn api_services(cluster: &Cluster) -> Result<String> {
    for name in install::API_SERVICES {
        let service = cluster.dynamic("apiregistration.k8s.io/v1", "APIService", None).get_opt(name).await?;
        let is_available = service.is_some_and(|service| {
            items(&service.data["status"]["conditions"]).any(|condition| condition["status"] == "True")
        });
        ensure!(
            is_available,
            "APIService {name} is not available, which also stalls the deletion of namespaces; restart deploy/{}, or run `laminate install --oc-api=false`",
            names::APISERVER
        );
    }
    Ok("the aggregated server is available".to_owned())
}

async fn health(pool: &Pool) -> Result<String> {
    let status = pool
        .settings()
        .await?
        .and_then(|layered| layered.status)
        .context("the controller has not taken it over; see the leader's log")?;
    if let Some(fault) = holding(&status.conditions, pool::DEGRADED) {
        bail!("{}", fault.message);
    }
    match holding(&status.conditions, IN_PROGRESS) {
        Some(stuck)
            if matches!(stuck.reason.as_str(), "WaitingForBase" | "DrainBlocked" | "ImageMissing" | "Undecided") =>
        {
            bail!("{}", stuck.message)
        }
        Some(progress) => Ok(progress.message.clone()),
        None => Ok(format!("on revision {}", status.revision.unwrap_or(0))),
    }
}
