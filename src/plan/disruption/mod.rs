//! What a node runs and what it is to run → the least disruption that is safe.
//!
//! The daemon, the history and `laminate plan` all ask here, and so agree.

mod rules;
mod units;

use std::collections::BTreeSet;

use self::rules::Rule;
pub use self::rules::{REGISTRIES_CONF, Rules, Step};
pub use self::units::unknown_units;
use super::changes::{self, Change};
use super::diff::Snapshot;
use crate::api::disruption::Disruption;
use crate::config::registries_conf::RegistriesConf;
use crate::image::record::{self, Entry, Record};

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub disruption: Disruption,
    /// Which change needs that.
    pub reason: String,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Default)]
pub struct Side<'a> {
    /// `None` for an image that laminate did not make.
    pub record: Option<&'a Record>,
    /// The bytes of [`REGISTRIES_CONF`], managed or not.
    pub registries: &'a [u8],
}

impl Verdict {
    pub fn reboot(reason: impl Into<String>) -> Self {
        Self {
            disruption: Disruption::Reboot,
            reason: reason.into(),
            steps: Vec::new(),
        }
    }

    pub fn nothing() -> Self {
        Self {
            disruption: Disruption::None,
            reason: "nothing on the host changes".to_owned(),
            steps: Vec::new(),
        }
    }

    fn raise(&mut self, disruption: Disruption, reason: impl FnOnce() -> String) {
        if disruption > self.disruption {
            self.disruption = disruption;
            self.reason = reason();
        }
    }

    /// A step that two rules share runs once, at its later place, so that it still follows what
    /// either puts first.
    fn add_steps(&mut self, steps: &[Step]) {
        self.steps.retain(|step| !steps.contains(step));
        self.steps.extend_from_slice(steps);
    }
}

/// `altered` are paths where the node differs from its image, so that even a formal change moves
/// them.
pub fn decide(old: Side<'_>, new: Side<'_>, rules: &Rules, altered: &BTreeSet<&str>) -> Verdict {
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
        let Some(rule) = rule_for(change, rules) else {
            return Verdict::reboot(format!("{path} changes, and no disruption rule covers it"));
        };
        if rule.disruption == Disruption::Reboot {
            return Verdict::reboot(format!("the rule for {path} says to reboot"));
        }

        if rule.drains_if_unsafe && !is_safe_registries_change(old.registries, new.registries) {
            verdict.raise(Disruption::Drain, || {
                format!("the change to {path} could redirect the images of running pods")
            });
        }
        verdict.raise(rule.disruption, || format!("{path} changes"));
        verdict.add_steps(&rule.steps);
    }

    if !changes::passwords(from, to).is_empty() {
        verdict.raise(Disruption::Live, || "a password changes".to_owned());
    }

    let steps = with_reload(verdict.steps, &changed);
    verdict.steps = units::stopping_removed(steps, &changed);
    verdict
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
    };
    let new = Side {
        record: new.record(),
        registries: &new.bytes(REGISTRIES_CONF).unwrap_or_default(),
    };

    decide(old, new, rules, &BTreeSet::new())
}

/// What to run after putting these paths back as `record` has them. A repair never drains or
/// reboots.
pub fn repair_steps(record: &Record, paths: &[String], rules: &Rules) -> Vec<Step> {
    let changed: Vec<Change<'_>> = paths
        .iter()
        .map(|path| Change {
            path,
            old: None,
            new: record.entries.get(path),
        })
        .collect();
    let mut verdict = Verdict::nothing();
    for change in &changed {
        if let Some(rule) = rule_for(change, rules)
            && rule.disruption == Disruption::Live
        {
            verdict.add_steps(&rule.steps);
        }
    }

    with_reload(verdict.steps, &changed)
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

fn rule_for<'a>(change: &Change<'_>, rules: &'a Rules) -> Option<&'a Rule> {
    if change.entries().any(|entry| entry.ssh_keys) {
        return Some(&rules.ssh);
    }

    let of_unit = change
        .entries()
        .find_map(|entry| rules.units.get(entry.unit.as_ref()?));
    of_unit.or_else(|| rules.for_file(&[change.path, change.declared()]))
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::Input;
    use crate::config::tests::{file, files, ignition, input, units};
    use crate::image::tests::made;

    fn verdict(to: Input, policy: Value) -> Verdict {
        let old = made(&[]).unwrap().layer;
        let new = made(&[to]).unwrap().layer;
        let rules = Rules::new(&serde_json::from_value(policy).unwrap()).unwrap();
        let base: &[u8] = b"unqualified-search-registries = ['a']";

        let old = Side {
            record: Some(&old.record),
            registries: base,
        };
        let new = Side {
            record: Some(&new.record),
            registries: new.content(REGISTRIES_CONF).map_or(base, |bytes| bytes),
        };
        decide(old, new, &rules, &BTreeSet::new())
    }

    fn rule(path: &str, kind: &str) -> Value {
        json!({
            "path": path,
            "actions": [{"type": kind, "restart": {"serviceName": "a.service"}}],
        })
    }

    #[test]
    fn the_longest_rule_decides_and_an_uncovered_path_reboots() {
        let policy = json!({"files": [
            rule("/", "None"),
            rule("/etc/a", "Reboot"),
            rule("/etc/a/b/", "Restart"),
            rule("/usr/local/bin", "Drain"),
        ]});

        for (path, expected) in [
            ("/etc/a/b/c", Disruption::Live),
            ("/etc/a/bc", Disruption::Reboot),
            ("/usr/local/bin/x", Disruption::Drain),
            ("/usr/share/x", Disruption::Reboot),
        ] {
            assert_eq!(
                verdict(files("a", json!([file(path, "x")])), policy.clone()).disruption,
                expected,
                "{path}"
            );
        }

        let uncovered = verdict(files("a", json!([file("/etc/x", "")])), json!({}));
        assert_eq!(
            uncovered,
            Verdict::reboot("/etc/x changes, and no disruption rule covers it")
        );
    }

    #[test]
    fn a_unit_rule_covers_drop_ins_and_reloads_systemd_first() {
        let policy =
            json!({"units": [{"name": "old.service", "actions": rule("", "Restart")["actions"]}]});
        let dropin = units(
            "a",
            json!([{"name": "old.service", "dropins": [{"name": "a.conf", "contents": "x"}]}]),
        );
        assert_eq!(
            verdict(dropin, policy).steps,
            [Step::DaemonReload, Step::Restart("a.service".into())]
        );
    }

    #[test]
    fn defaults_need_no_rule() {
        let keys = json!({"passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["k"]}]}});
        let registries = |search: &str| {
            let text = format!("unqualified-search-registries = {search}");
            files("a", json!([file(REGISTRIES_CONF, &text)]))
        };

        for (to, expected) in [
            (ignition("a", keys), Disruption::Live),
            (registries("['a', 'b']"), Disruption::Live),
            (registries("['b']"), Disruption::Drain),
            (
                files("a", json!([file("/etc/chrony.conf", "pool a\n")])),
                Disruption::None,
            ),
            (
                units("a", json!([{"name": "old.service", "enabled": true}])),
                Disruption::None,
            ),
            (
                input("a", json!({"kernelArguments": ["a"]})),
                Disruption::Reboot,
            ),
        ] {
            assert_eq!(
                verdict(to.clone(), json!({})).disruption,
                expected,
                "{to:?}"
            );
        }
    }

    #[test]
    fn a_malformed_rule_is_named() {
        let policy = json!({"files": [{"path": "/etc/a", "actions": [{"type": "Reload"}]}]});
        let policy = serde_json::from_value(policy).unwrap();

        let error = format!("{:#}", Rules::new(&policy).err().unwrap());

        assert!(
            error.starts_with("spec.disruption.files[0].actions: reload.serviceName is missing"),
            "{error}"
        );
    }
}
