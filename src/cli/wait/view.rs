//! A pool's status → its part of `status --watch`.
//!
//! ```text
//! worker  revision 7  [########>...............]  4 of 12, about 25m left
//!   worker-4: draining
//!   7 nodes: waiting for its turn: maxUnavailable is 1, used by worker-4
//! ```

use jiff::Timestamp;

use crate::api::condition::holding;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPoolStatus};
use crate::api::pool::DEGRADED;
use crate::api::rollout::{NodeState, NodesStatus};
use crate::api::span::{self, Span};
use crate::api::wait::HELD;
use crate::api::{count, time_between};

const BAR_WIDTH: u32 = 24;
const LISTED_NODES: usize = 8;

pub struct View {
    pub bar: String,
    /// It changes with the clock alone.
    pub time_left: Option<String>,
    pub details: Vec<String>,
}

pub fn of(pool: &str, status: &LayeredPoolStatus, now: Timestamp) -> View {
    let nodes = &status.nodes;
    let done = nodes.count(NodeState::Installed);
    let revision = status.revision.unwrap_or(0);

    View {
        bar: format!(
            "{pool}  revision {revision}  [{}]  {done} of {}",
            bar(nodes),
            nodes.total
        ),
        time_left: time_left(nodes, now).map(|left| span::age(now, left.after(now))),
        details: details(status),
    }
}

/// `#` is done, `>` in its turn, `!` failed and `.` still to go.
fn bar(nodes: &NodesStatus) -> String {
    let parts = [
        ('#', NodeState::Installed),
        ('>', NodeState::Installing),
        ('>', NodeState::Uninstalling),
        ('!', NodeState::FailedToInstall),
        ('!', NodeState::FailedToUninstall),
    ];

    let mut bar = String::new();
    let mut counted = 0;
    for (mark, state) in parts {
        counted += u64::from(nodes.count(state));

        // One node in its turn shows, however large the pool.
        let end = counted * u64::from(BAR_WIDTH) / u64::from(nodes.total.max(1));
        let is_rare = mark != '#' && nodes.count(state) > 0;
        let width = (end as usize).saturating_sub(bar.len());
        bar.extend(std::iter::repeat_n(mark, width.max(is_rare.into())));
    }

    format!("{bar:.<width$.width$}", width = BAR_WIDTH as usize)
}

/// From the time that turns have taken so far. Soaks, windows and closed gates come on top.
fn time_left(nodes: &NodesStatus, now: Timestamp) -> Option<Span> {
    let pace = nodes.pace.as_ref()?;
    let done = nodes.count(NodeState::Installed);
    let timed = done.saturating_sub(pace.done_at_start);

    let held = nodes.waits.iter().find(|wait| wait.reason == HELD);
    let to_go = nodes.count(NodeState::WaitingToInstall) + nodes.count(NodeState::Installing);
    let to_go = to_go.saturating_sub(held.map_or(0, |held| held.count));
    if timed == 0 || to_go == 0 {
        return None;
    }

    let under_way = pace.busy_since.map(|since| time_between(since, now));
    let spent =
        pace.busy_milliseconds as f64 / 1000.0 + under_way.unwrap_or_default().as_secs_f64();

    let seconds = spent / f64::from(timed) * f64::from(to_go);
    Some(Span::seconds(seconds.ceil() as u64))
}

fn details(status: &LayeredPoolStatus) -> Vec<String> {
    let nodes = &status.nodes;
    let of_node = |node: &String| {
        let message = nodes.messages.get(node).map_or("", String::as_str);
        format!("{node}: {message}")
    };

    let in_turn = nodes.installing.iter().chain(&nodes.uninstalling);
    let mut lines: Vec<String> = in_turn.take(LISTED_NODES).map(of_node).collect();

    let in_turn = nodes.count(NodeState::Installing) + nodes.count(NodeState::Uninstalling);
    let unlisted = (in_turn as usize).saturating_sub(lines.len());
    if unlisted > 0 {
        lines.push(format!("{unlisted} more in their turn"));
    }

    let mut add = |subject: String, message: &str| {
        if !lines.iter().any(|line| line.ends_with(message)) {
            lines.push(subject + message);
        }
    };
    for wait in &nodes.waits {
        let subject = count(wait.count as usize, "node");
        add(format!("{subject}: "), &wait.message);
    }

    // The bar has said how many are done.
    let progress = holding(&status.conditions, IN_PROGRESS);
    if let Some(progress) = progress.filter(|progress| progress.reason != "RollingOut") {
        add(String::new(), &progress.message);
    }
    if let Some(fault) = holding(&status.conditions, DEGRADED) {
        add("degraded: ".to_owned(), &fault.message);
    }

    lines
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn view(nodes: Value) -> View {
        let status = serde_json::from_value(json!({"revision": 7, "nodes": nodes})).unwrap();

        of("worker", &status, Timestamp::from_second(1000).unwrap())
    }

    #[test]
    fn the_estimate_comes_from_the_turns_so_far_and_leaves_held_nodes_out() {
        let view = view(json!({
            "total": 12,
            "counts": {"installed": 4, "installing": 1, "waitingToInstall": 7},
            "installing": ["a"],
            "messages": {"a": "draining"},
            "waits": [{"reason": HELD, "count": 2, "message": "b is held"}],
            "pace": {
                "doneAtStart": 1, "busyMilliseconds": 800_000, "busySince": "1970-01-01T00:15:00Z",
            },
        }));

        assert_eq!(
            view.bar,
            "worker  revision 7  [########>>..............]  4 of 12"
        );
        assert_eq!(view.time_left.unwrap(), "30m");
        assert_eq!(view.details, ["a: draining", "2 nodes: b is held"]);
    }

    #[test]
    fn one_failed_node_shows_in_a_fleet_and_no_turn_gives_no_estimate() {
        let counts = json!({"failedToInstall": 1, "waitingToInstall": 4999});

        let view = view(json!({"total": 5000, "counts": counts, "pace": {}}));

        assert!(
            view.bar.contains("[!......................."),
            "{}",
            view.bar
        );
        assert_eq!(view.time_left, None);
    }
}
