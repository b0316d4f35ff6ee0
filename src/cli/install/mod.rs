//! `laminate install`: works out the installation, checks it, applies it and waits for its pods.
//!
//! Run again, it upgrades or changes settings: what no flag names stays as it is installed.
//! The objects and the checks are in `crate::install`.

mod flags;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use self::flags::{SettingsArgs, add_missing};
use super::output::{self, Format, OutputArgs, STRONG, paint};
use crate::api::names;
use crate::api::settings::{Mode, Settings};
use crate::api::span::Span;
use crate::cluster::{Cluster, ClusterArgs, mco, parse_settings};
use crate::install::objects::{self, Shape};
use crate::install::preview::{self, Change};
use crate::install::repositories::Repositories;
use crate::install::rollouts::{self, Rollout};
use crate::install::{self, checks};
use crate::plan::mode::{self, NodeUpdater};

const TRIAL_REGISTRY_PORT: u16 = 5000;
const ROLLOUT_POLL: Duration = Duration::from_millis(250);

const EXAMPLES: &str = "\
Examples:
  laminate install --image registry.example.com/laminate:0.1.0 \\
    --registry registry.example.com/os --base quay.io/fedora/fedora-coreos:stable
  laminate install --dry-run > laminate.yaml
  laminate install --image registry.example.com/laminate:0.2.0 --dry-run=server";

/// Install laminate, upgrade it, or change its settings
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// laminate's own image, as `make image` pushes it [default: the installed one]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// For a first try: run a registry in the cluster, from this image, and use it
    #[arg(
        long,
        value_name = "REF",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = objects::DEFAULT_REGISTRY_IMAGE
    )]
    with_registry: Option<String>,
    /// Change nothing
    #[arg(
        long,
        value_name = "WHERE",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "client"
    )]
    dry_run: Option<DryRun>,
    /// The format of --dry-run [default: yaml for client, and a diff for server]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DryRun {
    /// Print the manifests, with no cluster
    Client,
    /// Run the checks, and show what would change in the cluster
    Server,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let mut shape = Shape::new(&cluster.namespace, objects::DEFAULT_IMAGE);
    shape.registry_image = args.with_registry;

    if args.dry_run == Some(DryRun::Client) {
        shape.image = args.image.unwrap_or(shape.image);
        shape.settings = args.settings.apply(shape.settings)?;
        for gap in gaps_without_cluster(&shape) {
            output::warning(gap);
        }

        print_manifests(&shape, args.output.unwrap_or(Format::Yaml))?;
        return Ok(ExitCode::SUCCESS);
    }

    let cluster = cluster.connect().await?;
    output::progress(&checks::version(&cluster).await?);
    checks::not_elsewhere(&cluster).await?;

    shape.settings = args.settings.apply(installed_settings(&cluster).await?)?;
    let installed_image = installed_image(&cluster).await?;
    shape.image = args.image.or(installed_image).unwrap_or(shape.image);
    shape.is_openshift = checks::is_openshift(&cluster).await?;
    shape.has_openshift_config = checks::has_openshift_config(&cluster).await?;

    // Nothing is written before all of these hold.
    check_suits_cluster(&cluster, &shape).await?;
    trust_signing_keys(&cluster, &mut shape.settings).await?;
    checks::references(&cluster, &shape.settings).await?;
    check_registry(&cluster, &shape, args.skip_registry_check).await?;

    if args.dry_run == Some(DryRun::Server) {
        let changes = changes(&cluster, &shape).await?;
        let output = OutputArgs {
            output: args.output,
        };
        output.report(&changes, || for_people(&changes))?;
        return Ok(ExitCode::SUCCESS);
    }

    let applied = apply(&cluster, &mut shape).await?;
    if !args.no_wait {
        wait_for_pods(&cluster, &applied, args.timeout).await?;
    }

    output::print(&format!(
        "laminate is installed in namespace {}; hand it a pool with `laminate enable POOL`\n",
        cluster.namespace
    ))?;
    Ok(ExitCode::SUCCESS)
}

/// What only a run against the cluster would fill in.
fn gaps_without_cluster(shape: &Shape) -> Vec<&'static str> {
    let signing = &shape.settings.signing;

    let mut gaps = Vec::new();
    if signing.key_secret.is_some() && signing.public_keys.is_empty() {
        gaps.push(
            "signing.publicKeys is empty, as --dry-run cannot read the signing Secret, so nodes \
             would take unsigned images; give the public keys with --settings",
        );
    }
    if shape.registry_image.is_some() {
        gaps.push(
            "the settings do not name the registry of --with-registry, as only the cluster can \
             give it an address; run `laminate install` without --dry-run",
        );
    }
    gaps
}

fn print_manifests(shape: &Shape, format: Format) -> Result<()> {
    let all = shape.objects()?;

    let manifests = match format {
        Format::Yaml => objects::to_yaml(&all)?,
        Format::Json => {
            format.encode(&json!({"apiVersion": "v1", "kind": "List", "items": all}))?
        }
    };
    output::print_encoded(&manifests)
}

/// The defaults, on a first install.
async fn installed_settings(cluster: &Cluster) -> Result<Settings> {
    let config_maps = cluster.own::<ConfigMap>();
    let Some(config_map) = config_maps.get_opt(names::SETTINGS_CONFIG_MAP).await? else {
        return Ok(Settings::default());
    };

    parse_settings(&config_map).context("the installed settings; correct or delete that ConfigMap")
}

async fn installed_image(cluster: &Cluster) -> Result<Option<String>> {
    let deployments = cluster.own::<Deployment>();
    let controller = deployments.get_opt(names::CONTROLLER).await?;
    let pod = controller.and_then(|deployment| deployment.spec?.template.spec);

    Ok(pod.and_then(|pod| pod.containers.first()?.image.clone()))
}

/// The settings compete with neither OpenShift's APIs nor a live MCO.
async fn check_suits_cluster(cluster: &Cluster, shape: &Shape) -> Result<()> {
    let settings = &shape.settings;
    if settings.oc_api && shape.is_openshift {
        bail!("this cluster has OpenShift's own APIs for oc; leave out --oc-api");
    }

    let choice = mode::choose(settings.mode, &mco::look(cluster).await);
    if settings.mode == Mode::DaemonSet && choice.updater == NodeUpdater::Nobody {
        bail!("{}", choice.why);
    }
    Ok(())
}

/// Earlier keys stay trusted, so that earlier revisions can still be rolled back to.
async fn trust_signing_keys(cluster: &Cluster, settings: &mut Settings) -> Result<()> {
    if let Some(signer) = cluster.signer(settings).await? {
        add_missing(&mut settings.signing.public_keys, signer.public_keys()?);
    }
    Ok(())
}

async fn check_registry(cluster: &Cluster, shape: &Shape, skip: bool) -> Result<()> {
    let settings = &shape.settings;
    if shape.registry_image.is_some() || checks::is_trial_registry(cluster, settings).await? {
        return Ok(());
    }

    // Having no registry at all is a mistake that the flag does not excuse.
    if skip && !settings.registry.repository.is_empty() {
        return Ok(());
    }

    let repositories = Repositories::new(cluster, settings).await?;
    output::progress(&repositories.check_settings().await?);
    Ok(())
}

/// What [`apply`] would do.
async fn changes(cluster: &Cluster, shape: &Shape) -> Result<Vec<Change>> {
    let mut all = shape.objects()?;
    all.retain(|object| object["kind"] != "Namespace");
    all.insert(0, namespace(cluster, shape).await?);

    let mut changes = Vec::new();
    for object in &all {
        changes.extend(preview::of_apply(cluster, object).await?);
    }

    if !shape.settings.oc_api {
        for object in shape.part(objects::APISERVER)? {
            changes.extend(preview::of_removal(cluster, &object).await?);
        }
    }
    Ok(changes)
}

fn for_people(changes: &[Change]) -> String {
    if changes.is_empty() {
        return "No changes.\n".to_owned();
    }

    let mut text = String::new();
    for change in changes {
        let heading = format!("{} {} would be {}", change.kind, change.name, change.change);
        text += &format!("{}\n", paint(STRONG, &heading));
        text += change.diff.as_deref().unwrap_or_default();
    }
    text
}

/// Returns the objects that it applied.
async fn apply(cluster: &Cluster, shape: &mut Shape) -> Result<Vec<Value>> {
    install::apply(cluster, &namespace(cluster, shape).await?).await?;
    if shape.registry_image.is_some() {
        use_trial_registry(cluster, shape).await?;
    }
    if !shape.settings.oc_api {
        remove_apiserver(cluster, shape).await?;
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
    Ok(all)
}

async fn namespace(cluster: &Cluster, shape: &Shape) -> Result<Value> {
    let mut namespace = shape.namespace_object();

    // Only a namespace that is made here is laminate's to delete later.
    let existing = install::find(cluster, &namespace).await?;
    if existing.is_none_or(|found| names::is_ours(&found.metadata)) {
        namespace = objects::labelled(namespace);
    }

    Ok(namespace)
}

/// Applies the registry's Service, and points the settings at its address, which is the one name
/// for it that pods and hosts share.
async fn use_trial_registry(cluster: &Cluster, shape: &mut Shape) -> Result<()> {
    let parts = shape.part(objects::REGISTRY)?;

    for service in parts.iter().filter(|object| object["kind"] == "Service") {
        let applied = install::apply(cluster, service).await?;
        let address = applied.data["spec"]["clusterIP"]
            .as_str()
            .unwrap_or_default();
        let host = SocketAddr::new(address.parse()?, TRIAL_REGISTRY_PORT).to_string();

        let registry = &mut shape.settings.registry;
        registry.repository = format!("{host}/laminate");
        add_missing(&mut registry.insecure, vec![host]);
    }
    Ok(())
}

async fn remove_apiserver(cluster: &Cluster, shape: &Shape) -> Result<()> {
    install::remove_api_services(cluster).await?;

    for object in shape.part(objects::APISERVER)?.iter().rev() {
        install::remove(cluster, object).await?;
    }
    Ok(())
}

async fn wait_for_pods(cluster: &Cluster, applied: &[Value], timeout: Span) -> Result<()> {
    let deadline = timeout.after(Timestamp::now());

    for workload in applied.iter().filter(|object| objects::is_workload(object)) {
        let title = install::title(workload);

        let skipped_nodes = loop {
            match rollouts::observe(cluster, workload).await? {
                Rollout::Done(skipped_nodes) => break skipped_nodes,
                Rollout::Waiting(why) if Timestamp::now() > deadline => {
                    bail!("{title} has not rolled out within {timeout}: {why}")
                }
                Rollout::Waiting(_) => tokio::time::sleep(ROLLOUT_POLL).await,
            }
        };

        for node in skipped_nodes {
            output::warning(&format!("node {node} is NotReady, and was not waited for"));
        }
        output::progress(&format!("{title} has rolled out"));
    }
    Ok(())
}
