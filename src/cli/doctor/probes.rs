//! `laminate doctor` tries each gate and check of a pool, for one of its nodes.
//!
//! It starts no Job. It asks from where it runs, which may not reach a Service of the cluster; the
//! controller's own trial is in the pool's status.

use anyhow::anyhow;

use super::Finding;
use crate::api::layered_pool::LayeredPool;
use crate::api::probe::{Probe, Role};
use crate::cluster::Cluster;
use crate::cluster::probes::Prober;
use crate::plan::probe::{self, Question, Reply, settings};
use crate::plan::rollout::node::NodeView;

/// None for settings that are not valid, which the pool's own finding names.
pub(super) async fn findings(
    cluster: &Cluster,
    pool: &str,
    layered: &LayeredPool,
    members: &[&NodeView],
) -> Vec<Finding> {
    let spec = &layered.spec.rollout;
    let Some(node) = members.first().filter(|_| settings::check(spec).is_ok()) else {
        return Vec::new();
    };

    let prober = Prober::default();
    let mut findings = Vec::new();

    for (role, probe) in probe::all(spec) {
        let questions = Vec::from_iter(Question::of(probe, &node.name));

        for (_, reply) in prober.ask(cluster, &questions).await {
            let name = format!("pool {pool} {}", probe::title(role, probe));
            let is_silent_there_too = has_warning(layered, role, probe);

            findings.push(match reply {
                Reply::Unavailable(why) if is_silent_there_too => {
                    Finding::new(&name, Err(anyhow!(why)))
                }
                reply => finding(&name, probe, &node.name, reply),
            });
        }
    }

    findings
}

fn finding(name: &str, probe: &Probe, node: &str, reply: Reply) -> Finding {
    match (reply, &probe.job) {
        (Reply::Quiet, Some(job)) => Finding::new(
            name,
            Ok(format!("Jobs can be made from CronJob {}", job.cron_job)),
        ),
        (Reply::Quiet, None) => Finding::new(name, Ok(format!("quiet for {node}"))),
        (Reply::Objects(seen), _) => {
            Finding::warning(name, format!("objects for {node}: {}", seen.in_full()))
        }
        (Reply::Refused(why), _) => Finding::new(name, Err(anyhow!(why))),
        (Reply::Unavailable(why), _) => Finding::warning(
            name,
            format!("no answer here, though the controller reports no trouble: {why}"),
        ),
    }
}

fn has_warning(layered: &LayeredPool, role: Role, probe: &Probe) -> bool {
    let field = settings::field(role, probe);
    let mut warnings = layered.status.iter().flat_map(|status| &status.warnings);

    warnings.any(|warning| warning.contains(&field))
}
