//! What a node runs and what it is to run → the least disruption that is safe.
//!
//! The daemon, the history and `laminate plan` all ask here, and so agree.

mod conditions;
mod extended;
pub mod formats;
mod procedure;
mod rules;
pub mod services;
mod side;
mod step;
pub mod table;
#[cfg(test)]
mod tests;
mod units;
mod verdict;

use std::collections::BTreeSet;

pub use self::conditions::{Facts, is_running, settle};
pub use self::procedure::Procedure;
use self::rules::Rule;
pub use self::rules::{REGISTRIES_CONF, Rules};
use self::side::contents_in;
pub use self::side::{Contents, Side};
pub use self::step::{SYSTEMD_SYSCTL, Step};
pub use self::units::unknown_units;
pub use self::verdict::Verdict;
use super::changes::{self, Change};
use super::diff::Snapshot;
use crate::api::disruption::{BuiltIn, Disruption};
use crate::config::registries_conf::RegistriesConf;
use crate::image::record::{self, Entry, Record};

/// `altered` are paths where the node differs from its image, so that even a formal change moves
/// them.
pub fn decide(old: Side<'_>, new: Side<'_>, rules: &Rules, altered: &BTreeSet<&str>) -> Verdict {
    decide_with(rules.built_in, old, new, rules, altered)
}

fn decide_with(
    built_in: BuiltIn,
    old: Side<'_>,
    new: Side<'_>,
    rules: &Rules,
    altered: &BTreeSet<&str>,
) -> Verdict {
    let Some(to) = new.record else {
        return Verdict::reboot("the image was not made by laminate");
    };
    let Some(from) = old.record else {
        return Verdict::reboot("the node is not yet on an image that laminate made");
    };
    if let Some(reason) = system_change(from, to) {
        return Verdict::reboot(reason);
    }

    let changed = changes_in_order(from, to, altered);
    let mut verdict = Verdict::nothing();
    for change in &changed {
        let path = change.declared();
        if !record::is_writable(change.path) {
            return Verdict::reboot(format!("{path} is outside /etc and /var"));
        }
        let covering = match rules_for(change, built_in, rules, [old, new]) {
            Ok(covering) => covering,
            Err(why) => return Verdict::reboot(format!("{path} changes, and {why}")),
        };

        for rule in covering {
            if rule.disruption == Disruption::Reboot {
                return Verdict::reboot(format!("the rule for {path} says to reboot"));
            }

            if rule.drains_if_unsafe && !is_safe_registries_change(old.registries, new.registries) {
                verdict.raise(Disruption::Drain, || {
                    format!("the change to {path} could redirect the images of running pods")
                });
            }
            verdict.add_rule(path, rule);
        }
    }

    if !changes::passwords(from, to).is_empty() {
        verdict.raise(Disruption::Live, || "a password changes".to_owned());
    }

    let steps = with_reload(verdict.steps, &changed);
    verdict.steps = step::in_order(units::stopping_removed(steps, &changed));
    verdict
}

/// Whether drift could alter this verdict. Looking for drift means reading every managed file.
pub fn minds_drift(verdict: &Verdict, rules: &Rules) -> bool {
    let is_live = matches!(verdict.disruption, Disruption::Live | Disruption::Drain);

    is_live && rules.built_in == BuiltIn::Extended
}

/// Any change also puts back the `drifted` files, and takes no step for those. What was set by hand
/// may be in effect, so the extended rules leave that to a boot.
pub fn with_drift(verdict: Verdict, old: Side<'_>, drifted: &[String], rules: &Rules) -> Verdict {
    if !minds_drift(&verdict, rules) {
        return verdict;
    }

    let is_file = |key: &&String| key.starts_with('/');
    let may_be_in_effect = |path: &&String| {
        let has_other_rule = rules
            .for_change(&old.repair(path), rules.built_in)
            .is_some();
        !has_other_rule && !extended::is_read_at_each_use(path)
    };
    match drifted.iter().filter(is_file).find(may_be_in_effect) {
        Some(path) => Verdict::reboot(format!(
            "{path} was changed on the node, and that may be in effect; `laminate repair` spares \
             this reboot"
        )),
        None => verdict,
    }
}

/// A change that needs a reboot whatever the rules say.
fn system_change(from: &Record, to: &Record) -> Option<&'static str> {
    if from.lower != to.lower {
        Some("the base or its packages change")
    } else if from.kernel_arguments != to.kernel_arguments {
        Some("the kernel arguments change")
    } else if from.built != to.built {
        Some("the files that a build put in /var change")
    } else {
        None
    }
}

/// Files, then units, then SSH keys, as in the MCO.
fn changes_in_order<'a>(
    from: &'a Record,
    to: &'a Record,
    altered: &BTreeSet<&str>,
) -> Vec<Change<'a>> {
    let rank = |entry: &Entry| (entry.ssh_keys, entry.unit.is_some());

    let mut changed = changes::paths(from, to);
    changed.retain(|change| !change.is_formal() || altered.contains(change.path));
    changed.sort_by_key(|change| change.entries().map(rank).max());
    changed
}

/// [`decide`], for a node that is just as its image says.
pub fn between(old: &Snapshot, new: &Snapshot, rules: &Rules) -> Verdict {
    let old = Side {
        record: old.record(),
        registries: &old.bytes(REGISTRIES_CONF).unwrap_or_default(),
        contents: &|path| contents_in(old, path),
    };
    let new = Side {
        record: new.record(),
        registries: &new.bytes(REGISTRIES_CONF).unwrap_or_default(),
        contents: &|path| contents_in(new, path),
    };
    let altered = BTreeSet::new();

    let mut verdict = decide(old, new, rules, &altered);
    if verdict.disruption == Disruption::Reboot && rules.built_in == BuiltIn::Mco {
        let extended = decide_with(BuiltIn::Extended, old, new, rules, &altered);
        verdict.is_live_if_extended = extended.disruption != Disruption::Reboot;
    }
    verdict
}

/// What to run after putting these paths back as `current` has them. A repair never drains or
/// reboots, so a rule that would on this node is left out.
pub fn repair_steps(
    current: Side<'_>,
    paths: &[String],
    rules: &Rules,
    facts: &dyn Facts,
) -> Vec<Step> {
    let changed: Vec<Change<'_>> = paths.iter().map(|path| current.repair(path)).collect();

    // What the drifted files held is not known, so each of their lines counts as new.
    let drifted = Side {
        contents: &|path| {
            if paths.iter().any(|repaired| repaired == path) {
                Contents::Absent
            } else {
                (current.contents)(path)
            }
        },
        ..current
    };

    let mut all = Verdict::nothing();
    for change in &changed {
        let covering = rules_for(change, rules.built_in, rules, [drifted, current]);
        for rule in covering.unwrap_or_default() {
            let mut one = Verdict::nothing();
            one.add_rule(change.path, rule);

            let one = settle(one, facts);
            if one.disruption == Disruption::Live {
                all.add_steps(&one.steps);
            }
        }
    }

    step::in_order(with_reload(all.steps, &changed))
}

/// systemd must know a changed unit before anything restarts it.
fn with_reload(mut steps: Vec<Step>, changed: &[Change<'_>]) -> Vec<Step> {
    let mut entries = changed.iter().flat_map(Change::entries);
    if entries.any(|entry| entry.unit.is_some()) {
        steps.retain(|step| *step != Step::DaemonReload);
        steps.insert(0, Step::DaemonReload);
    }
    steps
}

/// Whether any rule is for this file, whatever it then says.
pub fn has_rule(path: &str, entry: &Entry, side: Side<'_>, rules: &Rules) -> bool {
    let change = Change {
        path,
        old: None,
        new: Some(entry),
    };
    let is_extended = rules.built_in == BuiltIn::Extended
        && (extended::row_for(path).is_some() || !services::running(&change, [side; 2]).is_empty());

    is_extended || rules.for_change(&change, rules.built_in).is_some()
}

/// One rule, or for a script one for each unit that runs it. An error is the reason for a reboot.
fn rules_for(
    change: &Change<'_>,
    built_in: BuiltIn,
    rules: &Rules,
    [old, new]: [Side<'_>; 2],
) -> Result<Vec<Rule>, String> {
    const UNCOVERED: &str = "no disruption rule covers it";

    if let Some(rule) = rules.for_change(change, built_in) {
        return Ok(vec![rule.clone()]);
    }
    if built_in == BuiltIn::Mco {
        return Err(UNCOVERED.to_owned());
    }
    if let Some(rule) = extended::rule(change, old, new) {
        return Ok(vec![rule?]);
    }

    // A unit that the pool has a rule for is the pool's to restart.
    let units = services::running(change, [old, new]);
    if units.is_empty() || units.iter().any(|unit| rules.has_own_for_unit(unit)) {
        return Err(UNCOVERED.to_owned());
    }
    units
        .into_iter()
        .map(|unit| services::rule_for_script(unit, old, new))
        .collect()
}

/// A file that cannot be read is not safe.
fn is_safe_registries_change(old: &[u8], new: &[u8]) -> bool {
    let parse = |bytes: &[u8]| {
        let text = std::str::from_utf8(bytes).ok()?;
        RegistriesConf::parse(text).ok()
    };

    match (parse(old), parse(new)) {
        (Some(old), Some(new)) => old.is_safe_change_to(&new),
        _ => false,
    }
}
