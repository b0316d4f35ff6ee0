//! udev's rules: a new one is applied with a `change` event, where that does what a boot would.

use std::collections::BTreeSet;

use super::{Edit, is_name};
use crate::plan::disruption::rules::Rule;
use crate::plan::disruption::step::{Step, argv};

/// What a udev rule does only for a device that is new, or does beyond the device.
const BOOT_WORDS: [&str; 6] = ["GOTO", "IMPORT", "NAME", "PROGRAM", "RUN", "SYSTEMD_"];

pub fn read(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    if edit.removed().next().is_some() {
        return Err("devices would keep what the old rule gave them".to_owned());
    }

    // An old line may jump over a new one, or hand it a value.
    let mut subsystems = BTreeSet::new();
    for line in &edit.new {
        let subsystem = subsystem_of(line)
            .ok_or_else(|| format!("only a boot is sure to apply the rule {line:?}"))?;
        subsystems.insert(format!("--subsystem-match={subsystem}"));
    }

    if edit.added().next().is_some() {
        let mut trigger = argv(&["udevadm", "trigger", "--action=change", "--settle"]);
        trigger.extend(subsystems);

        let reload = argv(&["udevadm", "control", "--reload"]);
        rule.steps.extend([reload, trigger].map(Step::RunForGood));
    }
    Ok(())
}

/// `None` unless a `change` event does for the rule what a boot's `add` event would.
fn subsystem_of(line: &str) -> Option<&str> {
    let mut subsystem = None;

    for part in line.split(',').map(str::trim) {
        let value = part.split('"').nth(1)?;
        let key = part.split(['=', '!', '+', ':']).next()?.trim();
        let is_equality = part.contains("==");

        let is_on = |action| value.split('|').any(|word| word == action) == is_equality;
        match key {
            "SUBSYSTEM" if is_equality => subsystem = Some(value),
            "ACTION" if !(is_on("add") && is_on("change")) => return None,
            _ if BOOT_WORDS.iter().any(|word| key.contains(word)) => return None,
            _ => {}
        }
    }

    subsystem.filter(|name| is_name(name) && *name != "net")
}
