//! The units that a live change's steps name, and that may not be there to take them.
//!
//! The parent module adapts the steps of a change that removes one, and `laminate plan` warns of
//! one that never existed.

use super::Step;
use crate::config::paths::{self, MASK_TARGET, UNIT_DIRECTORY};
use crate::image::record::Kind;
use crate::image::units::{self, name};
use crate::plan::changes::Change;
use crate::plan::diff::Snapshot;
use crate::plan::kubelet::KUBELET;

/// A unit that the change takes away is stopped, where its rule would restart or reload it. That
/// comes first, while systemd still knows its `ExecStop`.
pub fn stopping_removed(steps: Vec<Step>, changed: &[Change<'_>]) -> Vec<Step> {
    let is_removed = |unit: &str| changed.iter().any(|change| removes(change, unit));
    let (mut stops, mut others) = (Vec::new(), Vec::new());

    for step in steps {
        match step.unit() {
            Some(unit) if is_removed(unit) && !step.is_before_files() => {
                stops.push(Step::StopIfGone(unit.to_owned()));
                others.push(step.if_present());
            }
            _ => others.push(step),
        }
    }
    [stops, others].concat()
}

/// A warning for each step that would fail for want of its unit.
pub fn unknown_units(steps: &[Step], image: &Snapshot) -> Vec<String> {
    let mut warnings = Vec::new();

    for step in steps {
        let (Step::Reload(unit) | Step::Restart(unit) | Step::Start(unit)) = step else {
            continue;
        };

        // The kubelet's name stands for whichever unit runs it.
        if unit != KUBELET && !units::candidates(unit).iter().any(|path| image.has(path)) {
            warnings.push(format!(
                "spec.disruption would {step}, which the image does not have; correct the name, \
                 unless the nodes have that unit of their own"
            ));
        }
    }
    warnings
}

fn removes(change: &Change<'_>, unit: &str) -> bool {
    let (directory, file) = paths::split(change.path);
    let is_its_file = directory == UNIT_DIRECTORY && (file == unit || file == name::template(unit));

    let is_gone = match change.new.map(|entry| &entry.kind) {
        None | Some(Kind::Absent) => true,
        Some(Kind::Link { target }) => target == MASK_TARGET,
        Some(_) => false,
    };
    let was_mask = change
        .old
        .is_some_and(|old| matches!(&old.kind, Kind::Link { target } if target == MASK_TARGET));

    is_its_file && is_gone && !was_mask
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::tests::units;
    use crate::image::tests::{base, facts, made};
    use crate::plan::changes;

    fn snapshot(declared: Value) -> Snapshot {
        Snapshot {
            layer: Some(made(&[units("a", declared)]).unwrap().layer),
            lower: Some(facts(&[&base()])),
        }
    }

    fn restart(unit: &str) -> Vec<Step> {
        vec![Step::Restart(unit.into())]
    }

    #[test]
    fn a_unit_that_is_deleted_or_masked_is_stopped() {
        let bar = |contents| json!([{"name": "bar@.service", "contents": contents}]);
        let old = snapshot(bar("[Service]"));
        let steps_to = |declared| {
            let new = snapshot(declared);
            let changed = changes::paths(old.record().unwrap(), new.record().unwrap());
            stopping_removed(restart("bar@a.service"), &changed)
        };
        let stop =
            [Step::StopIfGone, Step::RestartIfPresent].map(|step| step("bar@a.service".into()));

        assert_eq!(steps_to(json!([])), stop);
        assert_eq!(
            steps_to(json!([{"name": "bar@.service", "mask": true}])),
            stop
        );
        assert_eq!(steps_to(bar("[Unit]")), restart("bar@a.service"));
    }

    #[test]
    fn a_unit_that_is_neither_in_the_base_nor_in_a_config_is_named() {
        let image = snapshot(json!([{"name": "new@.service", "contents": "[Service]"}]));
        let warnings = |unit| unknown_units(&restart(unit), &image).len();

        assert_eq!(
            ["old.service", "new@a.service", KUBELET].map(warnings),
            [0; 3]
        );
        assert_eq!(warnings("typo.service"), 1);
    }
}
