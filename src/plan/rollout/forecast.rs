//! What each node would wait for in the rollout of a change that has not been made.
//!
//! `laminate plan` shows this. It reads the settings and the Nodes, and asks no gate.

use super::node::NodeView;
use super::order::Groups;
use crate::api::disruption::Disruption;
use crate::api::probe::Role;
use crate::api::rollout::RolloutSpec;
use crate::api::some_of;
use crate::plan::probe::{self, Occasion};

/// Nodes of one group that would all wait for the same.
struct Alike<'a> {
    group: usize,
    /// In the order in which they would.
    waits: Vec<String>,
    nodes: Vec<&'a str>,
}

/// In the order of the groups, with held nodes last. Nodes that wait for nothing are left out.
pub fn notes(spec: &RolloutSpec, nodes: &[&NodeView], disruption: Disruption) -> Vec<String> {
    let groups = Groups::new(spec);
    let mut nodes: Vec<(usize, &NodeView)> =
        nodes.iter().map(|node| (groups.of(node), *node)).collect();
    nodes.sort_by_key(|(group, node)| (node.hold.is_some(), *group));

    let first_group = nodes.first().map(|(group, _)| *group);
    let mut sets: Vec<Alike<'_>> = Vec::new();

    for (group, node) in nodes {
        let waits = waits(spec, node, Some(group) > first_group, disruption);
        let is_alike = |set: &&mut Alike<'_>| set.group == group && set.waits == waits;

        match sets.iter_mut().find(is_alike) {
            Some(set) => set.nodes.push(&node.name),
            None if waits.is_empty() => {}
            None => sets.push(Alike {
                group,
                waits,
                nodes: vec![&node.name],
            }),
        }
    }

    let note = |set: &Alike<'_>| {
        let nodes = some_of(&set.nodes, 3);
        format!("{nodes} would wait for {}", set.waits.join(", then "))
    };
    sets.iter().map(note).collect()
}

fn waits(
    spec: &RolloutSpec,
    node: &NodeView,
    is_in_later_group: bool,
    disruption: Disruption,
) -> Vec<String> {
    match node.hold.as_deref() {
        Some("") => return vec!["`laminate release`".to_owned()],
        Some(reason) => return vec![format!("`laminate release` ({reason})")],
        None => {}
    }

    let mut waits = Vec::new();
    if let Some(after) = &spec.after {
        waits.push(format!(
            "pool {} to try what it shares of this, and soak for {}",
            after.pool, after.soak
        ));
    }
    if disruption == Disruption::None {
        return waits;
    }

    if is_in_later_group && !node.is_broken() {
        waits.push("the earlier groups of the order".to_owned());
    }

    let occasion = Occasion {
        drains: disruption.needs_drain(),
        is_going_back: false,
    };
    if !node.skips_gates() {
        let gates = occasion.gates(spec);
        waits.extend(gates.map(|gate| probe::title(Role::Gate, gate)));
    }
    let checks = occasion.checks(spec);
    waits.extend(checks.map(|check| probe::title(Role::Check, &check.probe)));

    waits
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::simulation::{Machine, job, pods};

    #[test]
    fn nodes_are_grouped_by_what_they_would_wait_for() {
        let mut drain_only = job("ceph");
        drain_only["only"] = json!("Drain");
        let order = json!([{"matchLabels": {"tier": "test"}}]);
        let spec = json!({"order": order, "gates": [drain_only], "checks": [pods("smoke")]});
        let spec = serde_json::from_value(spec).unwrap();

        let mut machines = ["a", "b", "c", "d"].map(Machine::new);
        machines[0].hold();
        machines[3].label("tier", "test");
        let nodes = machines.each_ref().map(Machine::view);

        assert_eq!(
            notes(&spec, &nodes.each_ref(), Disruption::Live),
            [
                "d would wait for check smoke",
                "b, c would wait for the earlier groups of the order, then check smoke",
                "a would wait for `laminate release` (new disk)",
            ]
        );
    }
}
