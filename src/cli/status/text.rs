//! The reports of `status` as tables and notes, for a terminal.

use super::report::{NodeReport, PoolReport};
use crate::api::condition::Condition;
use crate::api::count;
use crate::api::pool;
use crate::api::reference::ImageRef;
use crate::api::rollout::{NodeState, NodesStatus};
use crate::cli::output::{self, BAD, BUSY, GOOD, paint};

pub fn for_people(pools: &[PoolReport]) -> String {
    let mut node_rows = Vec::new();
    let mut notes = String::new();
    for pool in pools {
        node_rows.extend(pool.nodes.iter().map(|node| node.row(&pool.pool)));
        for note in pool.notes() {
            notes += &format!("{}: {}\n", pool.pool, output::indent_later_lines(&note));
        }
    }

    let header = ["POOL", "STATE", "REVISION", "IMAGE", "NODES", "MODE"];
    let pool_rows = pools.iter().map(PoolReport::row).collect();
    let mut sections = vec![output::table(&header, pool_rows)];

    if !node_rows.is_empty() {
        let header = ["NODE", "POOL", "STATE", "IMAGE", "DETAIL"];
        sections.push(output::table(&header, node_rows));
    }
    if !notes.is_empty() {
        sections.push(notes);
    }

    sections.join("\n")
}

impl PoolReport {
    fn row(&self) -> Vec<String> {
        let style = if self.degraded {
            BAD
        } else if self.ready {
            GOOD
        } else {
            BUSY
        };
        let revision = match self.revision {
            Some(number) => number.to_string(),
            None => "-".to_owned(),
        };
        let nodes = if self.layered {
            format!("{}/{}", self.installed, self.total)
        } else {
            "-".to_owned()
        };
        let mode = if self.mode.is_empty() {
            "-"
        } else {
            &self.mode
        };

        vec![
            self.pool.clone(),
            paint(style, &self.state),
            revision,
            image_cell(self.image.as_ref()),
            nodes,
            mode.to_owned(),
        ]
    }

    /// What the tables have no room for.
    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for fault in self.conditions.iter().filter(|one| is_specific_fault(one)) {
            let label = paint(BAD, &format!("{}:", fault.kind));
            notes.push(format!("{label} {}", fault.message));
        }

        let is_told = notes.iter().any(|note| note.ends_with(&self.message));
        if self.state != "UpToDate" && !is_told {
            notes.insert(0, self.message.clone());
        }

        // The status has no room for the message of each node of a large pool.
        if self.total as usize > NodesStatus::LISTED {
            for wait in &self.waits {
                let nodes = count(wait.count as usize, "node");
                notes.push(format!("{nodes}: {}", wait.message));
            }
        }

        if let Some(pin) = self.pinned_revision
            && self.state != "Pinned"
        {
            notes.push(format!("pinned to revision {pin}"));
        }
        if let Some(base) = &self.waiting_base
            && self.state != "WaitingForApproval"
        {
            notes.push(format!("the base {base} waits for `laminate approve`"));
        }
        if !self.mode.is_empty() {
            notes.push(format!("mode {}, as {}", self.mode, self.mode_reason));
        }

        for warning in &self.warnings {
            notes.push(output::labelled_warning(warning));
        }
        notes
    }
}

impl NodeReport {
    fn row(&self, pool: &str) -> Vec<String> {
        let style = if self.state.starts_with("failed") {
            BAD
        } else if self.state == NodeState::Installed.as_str() {
            GOOD
        } else {
            BUSY
        };

        let mut image = image_cell(self.current_image.as_ref());
        if self.variant.is_some() {
            image += " (variant)";
        }

        vec![
            self.name.clone(),
            pool.to_owned(),
            paint(style, &self.state),
            image,
            self.message.clone(),
        ]
    }
}

/// `Degraded` itself only repeats one of these.
fn is_specific_fault(condition: &Condition) -> bool {
    condition.holds()
        && condition.kind.ends_with(pool::DEGRADED)
        && condition.kind != pool::DEGRADED
}

fn image_cell(image: Option<&ImageRef>) -> String {
    image.map_or("-", ImageRef::short).to_owned()
}
