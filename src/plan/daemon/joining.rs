//! A machine that comes with one of laminate's images booted → what its first change takes.
//!
//! It is compared with the target as any node is, from the record of that image. But the record
//! counts only as far as the host bears it out, and no image has a secret in it.

use std::collections::BTreeSet;

use super::journal::Revision;
use crate::api::disruption::Disruption;
use crate::api::node::Goal;
use crate::image::record::{self, Entry, Kind, Record};
use crate::plan::disruption::{self, Rules, Side, Verdict};
use crate::plan::host::{FileState, Files, Meta};

/// What the host has of the image that it has booted.
pub struct Facts<'a> {
    pub checksum: &'a str,
    pub record: Record,
    /// Those of [`declared`] that it has just so.
    pub files: Files,
    /// Those of the record's `built` at which it has anything.
    pub built: BTreeSet<String>,
    pub command_line: &'a [String],
}

/// What the record puts in `/etc` and `/var`, apart from the secrets.
pub fn declared(record: &Record) -> Files {
    let writable = record
        .entries
        .iter()
        .filter(|(path, _)| record::is_writable(path));

    writable
        .filter_map(|(path, entry)| Some((path.clone(), state_of(entry)?)))
        .collect()
}

/// Whatever the host lacks is left out, and so is a change if the target has it.
pub fn revision(facts: Facts<'_>) -> Revision {
    let Facts {
        mut record, files, ..
    } = facts;

    record
        .entries
        .retain(|path, _| files.contains_key(path) || !record::is_writable(path));
    record.built.retain(|path, _| facts.built.contains(path));
    record.passwords.clear();
    record
        .kernel_arguments
        .retain(|argument| facts.command_line.contains(argument));

    Revision {
        goal: Goal::Original,
        checksum: facts.checksum.to_owned(),
        kernel_arguments: record.kernel_arguments.clone(),
        record: Some(record),
        files,
        released: Files::new(),
        displaced: Files::new(),
        restored: Files::new(),
        built: Files::new(),
        warnings: Vec::new(),
        is_void: false,
    }
}

/// As [`disruption::decide`], but for the secrets, which can only come after the first boot. One
/// that the host has already is no change, and one that no rule covers is simply written.
pub fn verdict(
    joined: &Revision,
    host: Side<'_>,
    new: Side<'_>,
    rules: &Rules,
    differing: &BTreeSet<&str>,
) -> Verdict {
    let mut running = joined.record.clone().unwrap_or_default();
    let mut arrives_unannounced = None;

    let entries = new.record.iter().flat_map(|record| &record.entries);
    for (path, entry) in entries.filter(|(_, entry)| matches!(entry.kind, Kind::Secret { .. })) {
        let arrives = differing.contains(path.as_str());
        if arrives && !needs_no_action(path, entry, new, rules) {
            continue;
        }

        running.entries.insert(path.clone(), entry.clone());
        if arrives {
            arrives_unannounced = Some(path);
        }
    }

    let old = Side {
        record: Some(&running),
        ..host
    };
    let verdict = disruption::decide(old, new, rules, differing);

    match arrives_unannounced {
        Some(path) if verdict.disruption == Disruption::None => Verdict {
            disruption: Disruption::Live,
            reason: format!("the secret {path} arrives"),
            ..verdict
        },
        _ => verdict,
    }
}

/// A unit has started without its secret, and so goes by the rules.
fn needs_no_action(path: &str, entry: &Entry, new: Side<'_>, rules: &Rules) -> bool {
    entry.unit.is_none() && !disruption::has_rule(path, entry, new, rules)
}

fn state_of(entry: &Entry) -> Option<FileState> {
    let meta = Meta::of(entry);

    Some(match entry.kind.clone() {
        Kind::File { sha256 } => FileState::File { sha256, meta },
        Kind::Link { target } => FileState::Link { target, meta },
        Kind::Directory => FileState::Directory { meta },
        Kind::Parent => FileState::Parent { meta },
        Kind::Absent => FileState::Absent,
        Kind::Secret { .. } => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::disruption::Step;

    const SECRETS: [&str; 3] = ["/etc/token", "/etc/agent/token", "/etc/disk/token"];

    /// Paths that end in `token` are secrets.
    fn record(paths: &[&str]) -> Record {
        let entry = |path: &&str| {
            let kind = if path.ends_with("token") {
                Kind::Secret { id: "1".into() }
            } else {
                Kind::File { sha256: "1".into() }
            };
            (path.to_string(), Entry::new(kind, 0o600, (0, 0)))
        };

        Record {
            entries: paths.iter().map(entry).collect(),
            ..Record::default()
        }
    }

    /// The host has no kernel argument, no build's file, and none of `lacking`.
    fn first_verdict(booted: &Record, target: &Record, lacking: &[&str]) -> Verdict {
        let mut files = declared(booted);
        files.retain(|path, _| !lacking.contains(&path.as_str()));
        let joined = revision(Facts {
            checksum: "",
            record: booted.clone(),
            files,
            built: BTreeSet::new(),
            command_line: &[],
        });

        let restart = json!({"type": "Restart", "restart": {"serviceName": "agent.service"}});
        let policy = json!({"files": [
            {"path": "/etc/agent", "actions": [restart]},
            {"path": "/etc/disk", "actions": [{"type": "Reboot"}]},
        ]});
        let rules = Rules::new(&serde_json::from_value(policy).unwrap()).unwrap();
        let new = Side {
            record: Some(target),
            registries: &[],
            contents: &|_| disruption::Contents::Unknown,
        };

        verdict(
            &joined,
            new,
            new,
            &rules,
            &lacking.iter().copied().collect(),
        )
    }

    #[test]
    fn a_secret_goes_by_its_rule_and_needs_no_reboot_without_one() {
        let [plain, restarting, rebooting] = SECRETS.map(|path| {
            let image = record(&[path]);
            first_verdict(&image, &image, &[path])
        });

        assert_eq!((plain.disruption, plain.steps), (Disruption::Live, vec![]));
        assert_eq!(restarting.steps, [Step::Restart("agent.service".into())]);
        assert_eq!(rebooting.disruption, Disruption::Reboot);
    }

    #[test]
    fn a_machine_that_has_everything_needs_nothing() {
        let image = record(&[&SECRETS[..], &["/etc/a", "/usr/b"]].concat());

        assert_eq!(first_verdict(&image, &image, &[]), Verdict::nothing());
    }

    #[test]
    fn what_the_host_lacks_of_its_image_is_a_change() {
        let file = record(&["/etc/a"]);
        let built = Record {
            built: record(&["/var/opt/a"]).entries,
            ..Record::default()
        };
        let argument = Record {
            kernel_arguments: vec!["a".into()],
            ..Record::default()
        };
        let mut unit = record(&["/etc/token"]);
        unit.entries.get_mut("/etc/token").unwrap().unit = Some("a.service".into());

        for (image, lacking, words) in [
            (file, "/etc/a", "/etc/a changes"),
            (built, "", "a build put in /var"),
            (argument, "", "kernel arguments"),
            (unit, "/etc/token", "/etc/token changes"),
        ] {
            let verdict = first_verdict(&image, &image, &[lacking]);

            assert_eq!(verdict.disruption, Disruption::Reboot, "{words}");
            assert!(verdict.reason.contains(words), "{}", verdict.reason);
        }
    }

    #[test]
    fn a_newer_target_costs_what_it_cost_the_other_nodes() {
        let booted = record(&["/etc/agent/old"]);
        let cost = |path: &str| first_verdict(&booted, &record(&[path]), &[path]).disruption;

        assert_eq!(cost("/etc/agent/new"), Disruption::Live);
        assert_eq!(cost("/etc/uncovered"), Disruption::Reboot);
    }
}
