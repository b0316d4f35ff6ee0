//! The extended rules for units, and for the scripts that they run.
//!
//! A plain service or timer that the configs supply is started, restarted or stopped. Of any other
//! unit, only a switch that makes no difference to this boot is live. An error is the reason for a
//! reboot.

mod declared;

use self::declared::{Declared, commands, file_of, is_script, names_program, settings};
use super::conditions::{BOOT_TARGETS, Condition};
use super::formats;
use super::rules::Rule;
use super::step::Step;
use super::{Contents, Side};
use crate::image::units::name;
use crate::plan::changes::Change;
use crate::plan::kubelet;

/// A unit with one of these has a place of its own in the boot, or a hold on other units.
pub const BOOT_KEYS: [&str; 17] = [
    "Alias",
    "Also",
    "Before",
    "ConditionFirstBoot",
    "ConditionNeedsUpdate",
    "Conflicts",
    "DefaultDependencies",
    "FailureAction",
    "JobTimeoutAction",
    "OnFailure",
    "OnSuccess",
    "RefuseManualStart",
    "RefuseManualStop",
    "RequiredBy",
    "StartLimitAction",
    "SuccessAction",
    "UpheldBy",
];
/// A unit or script with one of these might take down a node that has not been drained.
pub const REBOOT_WORDS: [&str; 4] = ["kexec", "poweroff", "reboot", "shutdown -"];
/// Starting a unit starts those under these keys too.
const PULLING_KEYS: [&str; 4] = ["BindsTo", "Requires", "Upholds", "Wants"];
/// Pulling in any other target might do anything, a reboot included.
const PASSIVE_TARGETS: [&str; 8] = [
    "basic.target",
    "local-fs.target",
    "network-online.target",
    "network.target",
    "nss-lookup.target",
    "remote-fs.target",
    "sysinit.target",
    "time-sync.target",
];
/// A timer with none of these fires once in each boot.
const REPEATING_KEYS: [&str; 3] = ["OnCalendar", "OnUnitActiveSec", "OnUnitInactiveSec"];
/// They run wherever there is a node, so pulling them in starts nothing.
const RUNTIMES: [&str; 2] = ["containerd.service", "crio.service"];

pub fn rule(unit: &str, old: Side<'_>, new: Side<'_>) -> Result<Rule, String> {
    if name::instance(unit).is_some() {
        return Err(format!("{unit} may have any number of instances"));
    }

    let (before, after) = (Declared::of(unit, old)?, Declared::of(unit, new)?);
    if before.has_file || after.has_file {
        check_own(unit, &before, old)?;
        check_own(unit, &after, new)?;
        check_needs_no_order(unit, &after, old, new)?;
        return Ok(of_own_unit(unit, &before, &after));
    }

    of_bases_unit(unit, &before, &after)
}

/// The units, of either side, that run the program which changes.
pub fn running<'a>(change: &Change<'_>, sides: [Side<'a>; 2]) -> Vec<&'a str> {
    let mut units = Vec::new();
    if !change.entries().any(|entry| is_script(change.path, entry)) {
        return units;
    }

    for side in sides {
        for (path, entry) in side.entries() {
            if let Some(unit) = entry.unit.as_deref()
                && !units.contains(&unit)
                && let Contents::Text(text) = (side.contents)(path)
                && names_program(&settings(&text), &[change.path, change.declared()])
            {
                units.push(unit);
            }
        }
    }
    units
}

/// The rule for a script of this unit's.
pub fn rule_for_script(unit: &str, old: Side<'_>, new: Side<'_>) -> Result<Rule, String> {
    if !Declared::of(unit, old)?.has_file && !Declared::of(unit, new)?.has_file {
        return Err(format!("it is run by {unit}, which is the base's"));
    }

    rule(unit, old, new)
}

fn of_own_unit(unit: &str, before: &Declared, after: &Declared) -> Rule {
    let owned = || unit.to_owned();
    let not_running = Condition::NotRunning(vec![owned()]);

    // One that has ended may have left the node changed, as a one-shot does.
    let (step, condition) = match (before.is_enabled(), after.is_enabled()) {
        (false, true) => (Some(Step::Start(owned())), Condition::Running(owned())),
        (true, true) => (Some(Step::Restart(owned())), not_running),
        (true, false) => (Some(Step::Stop(owned())), not_running),
        (false, false) => (None, Condition::Running(owned())),
    };

    let awaited = Condition::Awaited {
        unit: owned(),
        triggers: before.triggers(unit),
    };
    let hides = Condition::Hides(format!("/usr/lib/systemd/system/{unit}"));
    Rule {
        unless: vec![hides, condition, awaited],
        ..Rule::live(step.as_slice())
    }
}

fn of_bases_unit(unit: &str, before: &Declared, after: &Declared) -> Result<Rule, String> {
    if before.has_drop_ins || after.has_drop_ins {
        return Err(format!("{unit} is the base's, and has a drop-in"));
    }
    if before.is_switched_off() {
        return Err(format!("a boot might now start {unit}"));
    }

    let mut unless = Vec::new();
    let no_longer_on = before.switched_on.difference(&after.switched_on);
    for name in no_longer_on.chain(&after.switched_off) {
        unless.push(Condition::HasRun(name.clone()));
    }
    for name in after.switched_on.difference(&before.switched_on) {
        unless.push(Condition::NotRunning(vec![name.clone()]));
    }

    Ok(Rule {
        unless,
        ..Rule::live(&[])
    })
}

/// Whether this side's unit can be started and stopped at any time.
fn check_own(unit: &str, declared: &Declared, side: Side<'_>) -> Result<(), String> {
    if !declared.has_file {
        let has_other = (side.contents)(&file_of(unit)) != Contents::Absent;
        if has_other && !declared.is_switched_off() {
            return Err(format!("the base or the node has a {unit} of its own"));
        }
        return Ok(());
    }

    if !["service", "timer"].contains(&name::unit_type(unit)) || is_vital(unit) {
        return Err(format!("{unit} is not a plain service or timer"));
    }
    check_place_in_boot(unit, declared)?;
    check_never_reboots(unit, declared, side)?;

    let is_one_shot = declared.values("Type").last() == Some("oneshot");
    let ends = is_one_shot || declared.values("RemainAfterExit").count() > 0;
    if (declared.is_enabled() && ends) || is_fired_once(unit, side)? {
        return Err(format!(
            "{unit} runs once at boot, and nothing else takes back what it does"
        ));
    }

    match declared.triggers(unit) {
        Some(service) => check_triggered(unit, &service, side),
        None => Ok(()),
    }
}

/// Whether a timer of the configs' starts this unit once in each boot.
fn is_fired_once(unit: &str, side: Side<'_>) -> Result<bool, String> {
    let units = side
        .entries()
        .filter_map(|(_, entry)| entry.unit.as_deref());

    for name in units.filter(|name| name::unit_type(name) == "timer") {
        let timer = Declared::of(name, side)?;
        let repeats = REPEATING_KEYS
            .iter()
            .any(|key| timer.values(key).count() > 0);

        if timer.is_enabled() && !repeats && timer.triggers(name).as_deref() == Some(unit) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Units are started one by one, so only a boot honours an order between two that change.
fn check_needs_no_order(
    unit: &str,
    declared: &Declared,
    old: Side<'_>,
    new: Side<'_>,
) -> Result<(), String> {
    for other in declared.values("After").flat_map(str::split_whitespace) {
        if Declared::of(other, old)? != Declared::of(other, new)? {
            return Err(format!("{unit} starts after {other}, which changes too"));
        }
    }

    Ok(())
}

fn check_place_in_boot(unit: &str, declared: &Declared) -> Result<(), String> {
    let is_harmless = |other: &str| {
        PASSIVE_TARGETS.contains(&other) || BOOT_TARGETS.contains(&other) || is_vital(other)
    };

    for (key, value) in &declared.settings {
        let pulls_in_others =
            PULLING_KEYS.contains(&key.as_str()) && !value.split_whitespace().all(is_harmless);

        if BOOT_KEYS.contains(&key.as_str()) || pulls_in_others {
            return Err(format!("{unit} has {key}={value}"));
        }
    }

    for directory in &declared.wanted_in {
        let target = directory.strip_suffix(".wants");
        if !target.is_some_and(|target| BOOT_TARGETS.contains(&target)) {
            return Err(format!("{unit} is enabled in {directory}"));
        }
    }
    Ok(())
}

fn check_never_reboots(unit: &str, declared: &Declared, side: Side<'_>) -> Result<(), String> {
    let mut texts: Vec<String> = commands(&declared.settings).map(str::to_owned).collect();
    for (path, entry) in side.entries() {
        let names = [path, entry.declared.as_deref().unwrap_or(path)];
        if is_script(path, entry) && names_program(&declared.settings, &names) {
            texts.extend(formats::lines(&side.text(path)?));
        }
    }

    let is_used = |word: &&str| texts.iter().any(|text| text.contains(word));
    match REBOOT_WORDS.into_iter().find(is_used) {
        Some(word) => Err(format!("{unit} might run {word:?}")),
        None => Ok(()),
    }
}

/// A timer may fire the moment that it starts.
fn check_triggered(timer: &str, service: &str, side: Side<'_>) -> Result<(), String> {
    let declared = Declared::of(service, side)?;
    if !declared.has_file || name::unit_type(service) != "service" {
        return Err(format!(
            "{timer} starts {service}, which is no service of the configs'"
        ));
    }

    check_own(service, &declared, side)
}

fn is_vital(unit: &str) -> bool {
    kubelet::UNITS.contains(&unit) || RUNTIMES.contains(&unit)
}
