//! `status --watch`: shows each pool's `view` anew whenever it changes.
//!
//! A terminal is drawn over. A pipe or a log gets each pool's lines when they differ.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use kube::core::DeserializeGuard;

use super::decision::{self, Facts, Outcome};
use super::view::{self, View};
use super::watch::{Event, Watches};
use crate::cli::output;
use crate::cluster::Cluster;

/// How often the estimate is brought up to date while nothing happens.
const TICK: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// With `until_rest` it ends as `--wait` does, and otherwise never.
pub async fn show(cluster: &Cluster, pools: &[String], until_rest: bool) -> Result<()> {
    let mut watches = Watches::start(cluster).await?;
    let mut screen = Screen::default();
    let mut is_current = false;

    loop {
        match tokio::time::timeout(TICK, watches.next()).await {
            Ok(event) => {
                is_current = matches!(event?, Event::Changed);
                if !is_current {
                    output::progress("waiting for the API server");
                }
            }
            Err(_) => is_current &= watches.are_listed(),
        }
        if !is_current {
            continue;
        }

        let configs = watches.configs();
        let facts: Vec<Facts> = pools
            .iter()
            .map(|pool| watches.facts(pool, &configs))
            .collect();
        screen.draw(&facts)?;

        if until_rest && are_at_rest(&facts)? {
            return Ok(());
        }
    }
}

fn are_at_rest(facts: &[Facts]) -> Result<bool> {
    let mut are_at_rest = true;

    for pool in facts {
        match decision::decide(pool).outcome {
            Outcome::AtRest => {}
            Outcome::Waiting => are_at_rest = false,
            Outcome::Failed(why) => bail!(why),
        }
    }
    Ok(are_at_rest)
}

#[derive(Default)]
struct Screen {
    /// By pool: what was last shown, without the estimate.
    shown: BTreeMap<String, (String, Vec<String>)>,
}

impl Screen {
    fn draw(&mut self, facts: &[Facts]) -> Result<()> {
        let is_terminal = std::io::stdout().is_terminal();
        let mut lines = Vec::new();

        for pool in facts {
            let view = view_of(pool);
            let gist = (view.bar.clone(), view.details.clone());
            let before = self.shown.insert(pool.name.to_owned(), gist.clone());

            if is_terminal || before != Some(gist) {
                let time_left = view.time_left.map(|left| format!(", about {left} left"));
                lines.push(view.bar + &time_left.unwrap_or_default());
                lines.extend(view.details.iter().map(|detail| format!("  {detail}")));
            }
        }

        if is_terminal {
            output::print_encoded(CLEAR_SCREEN)?;
        }
        output::print(&output::lines(&lines))
    }
}

fn view_of(facts: &Facts) -> View {
    let is_held =
        matches!(facts.pool.as_deref(), Some(DeserializeGuard(Ok(pool))) if pool.is_held());
    let status = match facts.layered.as_deref() {
        Some(DeserializeGuard(Ok(layered))) if is_held => layered.status.as_ref(),
        _ => None,
    };
    if let Some(status) = status {
        return view::of(facts.name, status, Timestamp::now());
    }

    let decision = decision::decide(facts);
    let details = match decision.outcome {
        Outcome::Failed(why) => vec![why],
        _ => decision
            .lines
            .into_iter()
            .map(|line| line.message)
            .collect(),
    };
    View {
        bar: facts.name.to_owned(),
        time_left: None,
        details,
    }
}
