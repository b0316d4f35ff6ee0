//! A preview in words, for a terminal. `markdown` shows the same facts.

use super::Preview;
use crate::api::count;
use crate::api::disruption::Disruption;
use crate::cli::output::{self, STRONG, paint};

const EXTENDED_HINT: &str = "spec.disruption.builtIn: Extended could spare this reboot";

impl Preview {
    pub fn for_people(&self) -> String {
        let take_over = if self.take_over {
            " (not yet layered; this is its take-over)"
        } else {
            ""
        };
        let heading = paint(STRONG, &format!("Pool {}{take_over}", self.pool));

        let changes = if self.changed {
            self.changes.for_people()
        } else {
            "\nNo changes.".to_owned()
        };

        let notes = self.notes.iter().map(|note| ("Note", note.clone()));
        let mut lines = Vec::new();
        for (label, text) in self.facts().into_iter().chain(notes) {
            lines.push(format!("{:<7} {text}", format!("{label}:")));
        }

        format!("{heading}\n{changes}\n{}", output::lines(&lines))
    }

    /// What would happen, each with its label.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = Vec::new();

        if self.changed {
            let build = match &self.build {
                Some(config) => format!("a container build of {config} will run"),
                None => "none, only the config layer".to_owned(),
            };
            facts.push(("Build", build));
        }

        facts.extend(self.node_facts().into_iter().map(|fact| ("Nodes", fact)));
        for group in self.node_groups.iter() {
            let fate = if group.fails {
                "not be changed, since its content is at fault".to_owned()
            } else {
                what_a_node_does(group.disruption, &group.actions)
            };
            facts.push(("Own", format!("{} will {fate}", group.names())));
        }
        if !self.unless.is_empty() {
            let conditions = self.unless.join(", or ");
            facts.push(("Unless", format!("{conditions}; such a node reboots")));
        }
        if self.changed {
            facts.push(("Why", self.reason.clone()));
        }
        if self.live_if_extended {
            facts.push(("Hint", EXTENDED_HINT.to_owned()));
        }

        facts
    }

    fn node_facts(&self) -> Vec<String> {
        let nodes = &self.nodes;
        let disturbed = nodes.reboot + nodes.drain + nodes.live;
        if !self.changed && disturbed == 0 {
            return Vec::new();
        }

        // As with no cluster.
        if disturbed + nodes.unchanged == 0 {
            if !self.node_groups.is_empty() {
                let at_most = what_a_node_does(self.disruption, &self.actions);
                return vec![format!("at worst, a node will {at_most}")];
            }

            return vec![format!(
                "each will {}",
                what_a_node_does(self.disruption, &self.actions)
            )];
        }

        let groups = [
            (nodes.reboot, Disruption::Reboot),
            (nodes.drain, Disruption::Drain),
            (nodes.live, Disruption::Live),
            (nodes.unchanged, Disruption::None),
        ];
        let fact = |(number, disruption)| {
            let nodes = count(number, "node");
            format!(
                "{nodes} will {}",
                what_a_node_does(disruption, &self.actions)
            )
        };

        let groups = groups.into_iter().filter(|(number, _)| *number > 0);
        groups.map(fact).collect()
    }
}

fn what_a_node_does(disruption: Disruption, actions: &[String]) -> String {
    let mut live = "apply it live".to_owned();
    if !actions.is_empty() {
        live += &format!(" ({})", actions.join(", "));
    }

    match disruption {
        Disruption::Reboot => "drain and reboot".to_owned(),
        Disruption::Drain => format!("drain, then {live}"),
        Disruption::Live => live,
        Disruption::None => "not be disturbed".to_owned(),
    }
}
