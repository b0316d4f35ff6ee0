//! The extended rules for units, and for the scripts that they run.
//!
//! A plain service or timer that the configs supply is started, restarted or stopped. Of any other
//! unit, only a switch that makes no difference to this boot is live. An error is the reason for a
//! reboot.

use std::collections::BTreeSet;

use super::conditions::{BOOT_TARGETS, Condition};
use super::formats;
use super::rules::Rule;
use super::step::Step;
use super::{Contents, Side};
use crate::config::paths::{self, MASK_TARGET, UNIT_DIRECTORY};
use crate::image::record::{Entry, Kind};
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

/// What the configs of one side say of a unit.
#[derive(Default, PartialEq)]
struct Declared {
    has_file: bool,
    has_drop_ins: bool,
    /// The units that are masked or disabled with it, and those that are enabled with it.
    switched_off: BTreeSet<String>,
    switched_on: BTreeSet<String>,
    /// The directories of the links that enable it.
    wanted_in: Vec<String>,
    /// Of its file and drop-ins, in order.
    settings: Vec<(String, String)>,
}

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

impl Declared {
    fn of(unit: &str, side: Side<'_>) -> Result<Self, String> {
        let mut declared = Self::default();

        for (path, entry) in side.entries() {
            if entry.unit.as_deref() != Some(unit) {
                continue;
            }

            let directory = paths::file_name(paths::parent(path));
            let name = paths::file_name(path).to_owned();
            match &entry.kind {
                Kind::Directory | Kind::Parent => {}
                Kind::Absent => {
                    declared.switched_off.insert(name);
                }
                Kind::Link { target } if target == MASK_TARGET && *path == file_of(unit) => {
                    declared.switched_off.insert(name);
                }
                Kind::Link { .. } if !directory.ends_with(".d") && *path != file_of(unit) => {
                    declared.switched_on.insert(name);
                    declared.wanted_in.push(directory.to_owned());
                }
                _ => {
                    declared.has_file |= *path == file_of(unit);
                    declared.has_drop_ins |= *path != file_of(unit);
                    declared.settings.extend(settings(&side.text(path)?));
                }
            }
        }

        Ok(declared)
    }

    fn is_switched_off(&self) -> bool {
        !self.switched_off.is_empty()
    }

    fn is_enabled(&self) -> bool {
        !self.wanted_in.is_empty()
    }

    fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let under_key = self.settings.iter().filter(move |(known, _)| known == key);

        under_key.map(|(_, value)| value.as_str())
    }

    /// For a timer, the unit that it starts.
    fn triggers(&self, unit: &str) -> Option<String> {
        let stem = unit.strip_suffix(".timer")?;

        Some(match self.values("Unit").last() {
            Some(named) => named.to_owned(),
            None => format!("{stem}.service"),
        })
    }
}

fn file_of(unit: &str) -> String {
    format!("{UNIT_DIRECTORY}/{unit}")
}

fn is_vital(unit: &str) -> bool {
    kubelet::UNITS.contains(&unit) || RUNTIMES.contains(&unit)
}

/// Any other file that a command names may have other readers.
fn is_script(path: &str, entry: &Entry) -> bool {
    let is_file = matches!(entry.kind, Kind::File { .. } | Kind::Secret { .. });

    is_file && (entry.mode & 0o100 != 0 || path.ends_with(".sh"))
}

fn settings(text: &str) -> Vec<(String, String)> {
    let setting = |line: &String| {
        let (key, value) = line.split_once('=')?;
        Some((key.trim().to_owned(), value.trim().to_owned()))
    };

    formats::lines(text).iter().filter_map(setting).collect()
}

fn commands(settings: &[(String, String)]) -> impl Iterator<Item = &str> {
    let commands = settings.iter().filter(|(key, _)| key.starts_with("Exec"));

    commands.map(|(_, command)| command.as_str())
}

/// Whether a command names the program by one of its paths.
fn names_program(settings: &[(String, String)], names: &[&str]) -> bool {
    let is_separator = |c: char| c.is_whitespace() || "\"';&|()".contains(c);
    let words = commands(settings).flat_map(|command| command.split(is_separator));

    words
        .map(|word| word.trim_start_matches(['-', '@', '+', '!', ':']))
        .any(|word| names.contains(&word))
}
