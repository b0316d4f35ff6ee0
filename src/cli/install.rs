//! `laminate install`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use super::install_flags::SettingsArgs;
use super::output::{self, Format};
use crate::api::names;
use crate::api::settings::{Mode, Settings};
use crate::api::span::Span;
use crate::api::stream::text;
use crate::build::catalog::Kinds;
use crate::cluster::{Cluster, ClusterArgs, parse_settings};
use crate::install::objects::{self, Shape};
use crate::install::rollouts::{self, Rollout};
use crate::install::{self, checks};
use crate::plan::mode::NodeUpdater;

/// Install laminate, upgrade it, or change its settings
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate install --image registry.example.com/laminate:0.1.0 \\\n    --registry registry.example.com/os --base quay.io/fedora/fedora-coreos:stable\n  laminate install --dry-run > laminate.yaml"
)]
pub struct Args {
    /// laminate's own image, as `make image` pushes it [default: the installed one]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// For a first try: run a registry in the cluster, from this image, and use it
    #[arg(long, value_name = "REF", num_args = 0..=1, require_equals = true, default_missing_value = objects::DEFAULT_REGISTRY_IMAGE)]
    with_registry: Option<String>,
    /// Print the manifests, and touch no cluster
    #[arg(long)]
    dry_run: bool,
    /// The format of --dry-run
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Format,
    /// Do not try a push from here, for a registry that only the cluster can reach
    #[arg(long)]
    skip_registry_check: bool,
    /// Return without waiting for the pods
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for the pods
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    timeout: Span,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let Args {
        image,
        with_registry,
        settings: flags,
        ..
    } = args;
    let default_image = || objects::DEFAULT_IMAGE.to_owned();
    let mut shape = Shape {
        namespace: cluster.namespace.clone(),
        image: String::new(),
        settings: Settings::default(),
        registry_image: with_registry,
        is_openshift: false,
    };
    if args.dry_run {
        (shape.image, shape.settings) = (
            image.unwrap_or_else(default_image),
            flags.apply(shape.settings)?,
        );
        let all = shape.objects()?;
        let list = || {
            Format::Json
                .encode(&serde_json::json!({"apiVersion": "v1", "kind": "List", "items": all}))
        };
        return output::print(&if args.output == Format::Yaml {
            objects::to_yaml(&all)?
        } else {
            list()?
        })
        .map(|()| ExitCode::SUCCESS);
    }
    let cluster = cluster.connect().await?;
    output::progress(&checks::version(&cluster).await?);
    checks::not_elsewhere(&cluster).await?;
    let installed = cluster
        .own::<ConfigMap>()
        .get_opt(names::SETTINGS_CONFIG_MAP)
        .await?
        .as_ref()
        .map(parse_settings)
        .transpose();
    shape.settings = flags.apply(
        installed
            .context("the installed settings; correct or delete that ConfigMap")?
            .unwrap_or_default(),
    )?;
    let running = cluster
        .own::<Deployment>()
        .get_opt(names::CONTROLLER)
        .await?;
    shape.image = image
        .or_else(|| {
            running?
                .spec?
                .template
                .spec?
                .containers
                .into_iter()
                .next()?
                .image
        })
        .unwrap_or_else(default_image);
    shape.is_openshift = Kinds::detect(&cluster).await?.is_native;
    check(&cluster, &mut shape, args.skip_registry_check).await?;

    let workloads = apply(&cluster, &mut shape).await?;
    if !args.no_wait {
        wait(&cluster, &workloads, args.timeout).await?;
    }
    output::print(&format!(
        "laminate is installed in namespace {}; hand it a pool with `laminate enable POOL`\n",
        cluster.namespace
    ))?;
    Ok(ExitCode::SUCCESS)
}

/// Nothing is written before all of this holds.
async fn check(cluster: &Cluster, shape: &mut Shape, skip_registry: bool) -> Result<()> {
    let settings = &mut shape.settings;
    ensure!(
        !(settings.oc_api && shape.is_openshift),
        "this cluster has OpenShift's own APIs for oc; leave out --oc-api"
    );
    let choice =
        crate::plan::mode::choose(settings.mode, &crate::cluster::mco::look(cluster).await);
    ensure!(
        choice.updater != NodeUpdater::Nobody || settings.mode != Mode::DaemonSet,
        "{}",
        choice.why
    );
    // Earlier keys stay trusted, so that earlier revisions can still be rolled back to.
    for key in cluster
        .signer(settings)
        .await?
        .map(|signer| signer.public_keys())
        .transpose()?
        .unwrap_or_default()
    {
        settings
            .signing
            .public_keys
            .extend(Some(key).filter(|key| !settings.signing.public_keys.contains(key)));
    }
    checks::references(cluster, settings).await?;
    if shape.registry_image.is_none()
        && !checks::is_trial_registry(cluster, settings).await?
        && (!skip_registry || settings.registry.repository.is_empty())
    {
        output::progress(&checks::registry(cluster, settings).await?);
    }
    Ok(())
}

/// Returns the Deployments and the DaemonSet.
async fn apply(cluster: &Cluster, shape: &mut Shape) -> Result<Vec<Value>> {
    let mut namespace = shape.namespace_object();
    // Only a namespace that is made here is laminate's to delete later.
    if install::find(cluster, &namespace)
        .await?
        .is_none_or(|found| names::is_ours(&found.metadata))
    {
        namespace = objects::labelled(namespace);
    }
    install::apply(cluster, &namespace).await?;
    // The Service's address is the one name for it that pods and hosts share.
    for service in shape
        .part(objects::REGISTRY)?
        .iter()
        .filter(|object| shape.registry_image.is_some() && object["kind"] == "Service")
    {
        let address =
            text(&install::apply(cluster, service).await?.data["spec"]["clusterIP"]).parse()?;
        let (host, registry) = (
            std::net::SocketAddr::new(address, 5000).to_string(),
            &mut shape.settings.registry,
        );
        registry.repository = format!("{host}/laminate");
        registry
            .insecure
            .extend(Some(host).filter(|host| !registry.insecure.contains(host)));
    }
    if !shape.settings.oc_api {
        install::remove_api_services(cluster).await?;
        for object in shape.part(objects::APISERVER)?.iter().rev() {
            install::remove(cluster, object).await?;
        }
    }
    install::ensure_machine_config_crds(cluster).await?;
    let all = shape.objects()?;
    for object in all.iter().filter(|object| object["kind"] != "Namespace") {
        install::apply(cluster, object).await?;
        if object["kind"] == "CustomResourceDefinition" {
            install::wait_until_established(cluster, object).await?;
        }
    }
    output::progress(&format!("applied {} objects", all.len()));
    Ok(all
        .into_iter()
        .filter(|object| object["spec"]["template"].is_object())
        .collect())
}

async fn wait(cluster: &Cluster, workloads: &[Value], timeout: Span) -> Result<()> {
    let deadline = timeout.after(jiff::Timestamp::now());
    for workload in workloads {
        let title = install::title(workload);
        loop {
            match rollouts::observe(cluster, workload).await? {
                Rollout::Done(skipped) => {
                    skipped.iter().for_each(|node| {
                        output::warning(&format!("node {node} is NotReady, and was not waited for"))
                    });
                    break output::progress(&format!("{title} has rolled out"));
                }
                Rollout::Waiting(why) if jiff::Timestamp::now() > deadline => {
                    bail!("{title} has not rolled out within {timeout}: {why}")
                }
                Rollout::Waiting(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
    }
    Ok(())
}
