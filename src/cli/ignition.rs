//! `laminate ignition`: a config that brings a new machine to its pool's last good image.
//!
//! It holds the unit and the script of `templates/first-boot`, and the cluster's way to the registry
//! as files beside that script. It names the image by its tag, and so outlasts the pool's edits.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, json};

use super::output::{self, Format};
use super::pools::{self, Pool, PoolArg};
use crate::api::image_name::{Name, is_loopback};
use crate::api::names;
use crate::api::node::Report;
use crate::api::revision::ImageMode;
use crate::api::settings::Settings;
use crate::api::stream;
use crate::cluster::{Cluster, ClusterArgs};
use crate::config::{data_url, registries_conf};
use crate::host::environment_file;
use crate::install::checks;
use crate::plan::publish::GOOD;
use crate::plan::rollout::node::NodeView;
use crate::registry::access::Access;

/// Every CoreOS that can boot a container image reads this.
const IGNITION_VERSION: &str = "3.2.0";
/// In `/var`, since the stock deployment keeps its copy of `/etc`, and a login would stay there.
const DIRECTORY: &str = "/var/lib/laminate-first-boot";
const UNIT_NAME: &str = "laminate-first-boot.service";
const UNIT: &str = include_str!("../../templates/first-boot/laminate-first-boot.service");
const SCRIPT: &str = include_str!("../../templates/first-boot/run.sh");

const EXAMPLES: &str = "\
Examples:
  laminate ignition worker > laminate.ign
  laminate ignition worker --with-credentials > laminate.ign";

/// Print a first-boot config that moves a new machine to a pool's last good image
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Include the nodes' registry logins, and a proxy's password
    #[arg(long)]
    with_credentials: bool,
}

/// All that a machine is told.
struct FirstBoot {
    own_image: Name,
    pool_image: Name,
    access: Access,
    public_keys: Vec<String>,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let cluster = &pool.cluster;
    pool.layered().await?;

    ensure!(
        !runs_release_without_first_boot(&pools::all_nodes(cluster).await?),
        "the cluster's nodes run an older laminate, which has no first-boot command; upgrade the \
         cluster with `laminate install --image IMAGE`, and wait for its daemons"
    );

    let settings = cluster.settings().await?;
    let first_boot = FirstBoot {
        pool_image: pool_image(&pool, &settings).await?,
        own_image: own_image(cluster).await?,
        access: access(cluster, &settings, args.with_credentials).await?,
        public_keys: settings.signing.public_keys.clone(),
    };

    let is_trial = checks::is_trial_registry(cluster, &settings).await;
    if is_trial.unwrap_or(false) {
        output::warning(
            "the registry runs in the cluster, where a machine cannot reach it before it has \
             joined; install with a --registry outside it",
        );
    }

    output::print_encoded(&Format::Json.encode(&first_boot.config())?)?;
    Ok(ExitCode::SUCCESS)
}

/// No object names the cluster's release. But the one that brought `first-boot` also brought
/// variants, and its daemons report that they know those as soon as they report their key.
///
/// One such daemon is enough, since a node that is down keeps its last report.
fn runs_release_without_first_boot(nodes: &[NodeView]) -> bool {
    let reports: Vec<&Report> = nodes
        .iter()
        .filter_map(|node| node.annotations.report.as_ref())
        .filter(|report| !report.public_key.is_empty())
        .collect();
    let knows_variants = |report: &&Report| report.variant_version.is_some();

    !reports.is_empty() && !reports.iter().any(knows_variants)
}

async fn pool_image(pool: &Pool, settings: &Settings) -> Result<Name> {
    let name = &pool.name;
    let history = pool.history().await?;

    let found = history.for_new_machines().zip(history.followed_stream());
    let (good, followed) = found.with_context(|| {
        format!("pool {name} has no good revision yet; see `laminate status {name}`")
    })?;
    ensure!(
        good.suits(ImageMode::DaemonSet),
        "the MCO changes the nodes of pool {name}, and gives new machines their image itself"
    );

    if good.spec.product.is_external() {
        output::warning(&format!(
            "pool {name} runs an image that was built elsewhere, so a machine may reboot once more \
             after it has joined"
        ));
    }

    let repository = settings
        .registry
        .repository_of(&stream::name(name, followed));
    let repository: Name = repository
        .parse()
        .context("the setting registry.repository")?;
    Ok(repository.at(GOOD))
}

async fn own_image(cluster: &Cluster) -> Result<Name> {
    let daemons = cluster.named::<DaemonSet>(names::DAEMON).await?;

    let pod = daemons.spec.and_then(|spec| spec.template.spec);
    let image = pod.and_then(|pod| pod.containers.into_iter().next()?.image);
    image
        .unwrap_or_default()
        .parse()
        .with_context(|| format!("the image of DaemonSet {}", names::DAEMON))
}

/// Unless it is asked for, no Secret is read.
async fn access(cluster: &Cluster, settings: &Settings, with_credentials: bool) -> Result<Access> {
    let for_pods = settings.image_pull_secrets.iter().cloned().map(Some);
    let mut secrets = vec![settings.registry.pull_secret.clone()];
    secrets.extend(for_pods);

    if with_credentials {
        return cluster.access(settings, &Vec::from_iter(&secrets)).await;
    }

    if secrets.iter().any(Option::is_some) {
        output::warning(
            "the config has no registry login; give machines one in /etc/ostree/auth.json, or add \
             --with-credentials",
        );
    }

    let mut access = cluster.access(settings, &[]).await?;
    access.proxy.retain(|name, url| {
        let has_login = url.contains('@');
        if has_login {
            output::warning(&format!(
                "the config has no {name}, as that holds a login; set it in a drop-in of \
                 {UNIT_NAME}, or add --with-credentials"
            ));
        }
        !has_login
    });
    Ok(access)
}

impl FirstBoot {
    fn config(&self) -> Value {
        let file = |(name, text): (String, String)| {
            json!({
                "path": format!("{DIRECTORY}/{name}"),
                "mode": 0o600,
                "contents": {"source": data_url::encode(text.as_bytes())},
            })
        };
        let files: Vec<Value> = self.files().into_iter().map(file).collect();

        json!({
            "ignition": {"version": IGNITION_VERSION},
            "storage": {"files": files},
            "systemd": {"units": [{"name": UNIT_NAME, "enabled": true, "contents": UNIT}]},
        })
    }

    /// By the names under which the script looks for them.
    fn files(&self) -> BTreeMap<String, String> {
        let access = &self.access;

        let mut variables = access.proxy.clone();
        variables.insert("LAMINATE_IMAGE".into(), self.own_image.to_string());
        variables.insert("POOL_IMAGE".into(), self.pool_image.to_string());

        let mut files = BTreeMap::from([
            ("run.sh".to_owned(), SCRIPT.to_owned()),
            ("environment".to_owned(), environment_file(&variables)),
        ]);

        let plain_hosts = self.plain_hosts();
        if !access.mirrors.rules().is_empty() || !plain_hosts.is_empty() {
            let text = registries_conf::write(access.mirrors.rules(), &plain_hosts);
            files.insert("registries.conf".into(), text);
        }
        if !access.authorities.is_empty() {
            files.insert("certs/ca.crt".into(), access.authorities.join("\n"));
        }
        if !access.credentials.is_empty() {
            files.insert("auth.json".into(), access.credentials.to_json());
        }
        for (index, key) in self.public_keys.iter().enumerate() {
            files.insert(format!("key-{index}.pub"), key.clone());
        }

        files
    }

    /// Unlike laminate, skopeo must be told of those on loopback too.
    fn plain_hosts(&self) -> Vec<String> {
        let hosts = [&self.own_image.host, &self.pool_image.host];
        let on_loopback = hosts.into_iter().filter(|host| is_loopback(host));

        let plain = self.access.insecure.iter().chain(on_loopback);
        plain.cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::node::VARIANT_VERSION;
    use crate::cluster::nodes;
    use crate::plan::kubelet;

    fn node_of_older_release() -> NodeView {
        let sample = include_str!("../released/samples/node.json");

        nodes::view(serde_json::from_str(sample).unwrap())
    }

    #[test]
    fn a_release_without_first_boot_is_known_by_its_reports() {
        assert!(runs_release_without_first_boot(&[node_of_older_release()]));
    }

    #[test]
    fn a_node_that_missed_the_upgrade_does_not_stop_the_config() {
        let mut upgraded = node_of_older_release();
        let report = upgraded.annotations.report.as_mut().unwrap();
        report.variant_version = Some(VARIANT_VERSION);

        assert!(!runs_release_without_first_boot(&[
            node_of_older_release(),
            upgraded
        ]));
    }

    #[test]
    fn a_daemon_that_has_reported_no_key_says_nothing_of_its_release() {
        let mut starting = NodeView::default();
        starting.annotations.report = Some(Report::default());

        assert!(!runs_release_without_first_boot(&[]));
        assert!(!runs_release_without_first_boot(&[
            NodeView::default(),
            starting
        ]));
    }

    #[test]
    fn the_unit_holds_every_distributions_kubelet() {
        for key in ["Before=", "RequiredBy="] {
            let lists = UNIT.lines().filter_map(|line| line.strip_prefix(key));
            let named: Vec<&str> = lists.flat_map(str::split_whitespace).collect();

            for unit in kubelet::UNITS {
                assert!(named.contains(&unit), "{key} lacks {unit}");
            }
        }
    }
}
