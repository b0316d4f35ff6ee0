//! `--wait`: following pools until they come to rest.
//!
//! `watch` keeps a copy of the objects, `decision` says what they mean for one pool, and this
//! module prints that and keeps the time. `live` and `view` are the same for `status --watch`.

mod decision;
mod live;
#[cfg(test)]
mod tests;
mod view;
mod watch;

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use self::decision::{Line, Outcome};
use self::watch::{Event, Watches};
use super::output;
use crate::api::span::Span;
use crate::cluster::Cluster;

#[derive(Clone, Copy, clap::Args)]
pub struct WaitArgs {
    /// Follow the rollout, and fail if it does
    #[arg(long)]
    pub wait: bool,
    #[command(flatten)]
    pub timeout: Timeout,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Timeout {
    /// Give up waiting after this long, such as 90s or 1h
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Span>,
}

impl Timeout {
    /// A timeout of zero is none.
    fn limit(self) -> Option<Span> {
        self.timeout.filter(|limit| !limit.duration().is_zero())
    }
}

impl WaitArgs {
    pub async fn follow(self, cluster: &Cluster, pool: &str) -> Result<()> {
        if !self.wait {
            return Ok(());
        }

        until_rest(cluster, &[pool.to_owned()], self.timeout).await
    }

    /// Only with `--wait` is running out of time a failure.
    pub async fn watch(self, cluster: &Cluster, pools: &[String]) -> Result<()> {
        let showing = live::show(cluster, pools, self.wait);
        let Some(limit) = self.timeout.limit() else {
            return showing.await;
        };

        match tokio::time::timeout(limit.duration(), showing).await {
            Ok(outcome) => outcome,
            Err(_) if self.wait => bail!("timed out after {limit}"),
            Err(_) => Ok(()),
        }
    }
}

/// Fails as soon as one pool does. A timeout of zero is none.
///
/// The watches start here, with a consistent list. So they hold nothing older than this call, and
/// have every edit that the command made before it.
pub async fn until_rest(cluster: &Cluster, pools: &[String], timeout: Timeout) -> Result<()> {
    let mut progress = Progress::default();
    let following = follow(cluster, pools, &mut progress);
    let Some(limit) = timeout.limit() else {
        return following.await;
    };

    match tokio::time::timeout(limit.duration(), following).await {
        Ok(outcome) => outcome,
        Err(_) => bail!("timed out after {limit}; {}", progress.last_of(pools)),
    }
}

async fn follow(cluster: &Cluster, pools: &[String], progress: &mut Progress) -> Result<()> {
    let mut watches = Watches::start(cluster).await?;
    let mut waiting = pools.to_vec();

    while !waiting.is_empty() {
        match watches.next().await? {
            Event::Changed => waiting = still_waiting(&watches, waiting, progress)?,
            Event::Outage => {
                for pool in &waiting {
                    progress.show(Line::new(pool, "waiting for the API server"));
                }
            }
        }
    }
    Ok(())
}

/// Shows where each pool stands, and returns those that are not at rest.
fn still_waiting(
    watches: &Watches,
    pools: Vec<String>,
    progress: &mut Progress,
) -> Result<Vec<String>> {
    let configs = watches.configs();
    let mut waiting = Vec::new();

    for pool in pools {
        let decision = decision::decide(&watches.facts(&pool, &configs));

        if let Some(warning) = &decision.warning {
            output::warning(warning);
        }
        for line in decision.lines {
            progress.show(line);
        }

        match decision.outcome {
            Outcome::AtRest => {}
            Outcome::Waiting => waiting.push(pool),
            Outcome::Failed(why) => bail!(why),
        }
    }
    Ok(waiting)
}

/// Prints a line only if it differs from the last one about its subject.
#[derive(Default)]
struct Progress {
    last: BTreeMap<String, String>,
}

impl Progress {
    fn show(&mut self, line: Line) {
        if self.last.get(&line.subject) == Some(&line.message) {
            return;
        }

        output::progress(&format!("{}: {}", line.subject, line.message));
        self.last.insert(line.subject, line.message);
    }

    fn last_of(&self, pools: &[String]) -> String {
        let mut lines = Vec::new();
        for pool in pools {
            if let Some(message) = self.last.get(pool) {
                lines.push(format!("{pool}: {message}"));
            }
        }
        lines.join("; ")
    }
}
