//! Reads what the configs say of a unit: its files, its links, its settings and its programs.

use std::collections::BTreeSet;

use crate::config::paths::{self, MASK_TARGET, UNIT_DIRECTORY};
use crate::image::record::{Entry, Kind};
use crate::plan::disruption::{Side, formats};

/// What the configs of one side say of a unit.
#[derive(Default, PartialEq)]
pub struct Declared {
    pub has_file: bool,
    pub has_drop_ins: bool,
    /// The units that are masked or disabled with it, and those that are enabled with it.
    pub switched_off: BTreeSet<String>,
    pub switched_on: BTreeSet<String>,
    /// The directories of the links that enable it.
    pub wanted_in: Vec<String>,
    /// Of its file and drop-ins, in order.
    pub settings: Vec<(String, String)>,
}

impl Declared {
    pub fn of(unit: &str, side: Side<'_>) -> Result<Self, String> {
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

    pub fn is_switched_off(&self) -> bool {
        !self.switched_off.is_empty()
    }

    pub fn is_enabled(&self) -> bool {
        !self.wanted_in.is_empty()
    }

    pub fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let under_key = self.settings.iter().filter(move |(known, _)| known == key);

        under_key.map(|(_, value)| value.as_str())
    }

    /// For a timer, the unit that it starts.
    pub fn triggers(&self, unit: &str) -> Option<String> {
        let stem = unit.strip_suffix(".timer")?;

        Some(match self.values("Unit").last() {
            Some(named) => named.to_owned(),
            None => format!("{stem}.service"),
        })
    }
}

pub fn file_of(unit: &str) -> String {
    format!("{UNIT_DIRECTORY}/{unit}")
}

/// Any other file that a command names may have other readers.
pub fn is_script(path: &str, entry: &Entry) -> bool {
    let is_file = matches!(entry.kind, Kind::File { .. } | Kind::Secret { .. });

    is_file && (entry.mode & 0o100 != 0 || path.ends_with(".sh"))
}

pub fn settings(text: &str) -> Vec<(String, String)> {
    let setting = |line: &String| {
        let (key, value) = line.split_once('=')?;
        Some((key.trim().to_owned(), value.trim().to_owned()))
    };

    formats::lines(text).iter().filter_map(setting).collect()
}

pub fn commands(settings: &[(String, String)]) -> impl Iterator<Item = &str> {
    let commands = settings.iter().filter(|(key, _)| key.starts_with("Exec"));

    commands.map(|(_, command)| command.as_str())
}

/// Whether a command names the program by one of its paths.
pub fn names_program(settings: &[(String, String)], names: &[&str]) -> bool {
    let is_separator = |c: char| c.is_whitespace() || "\"';&|()".contains(c);
    let words = commands(settings).flat_map(|command| command.split(is_separator));

    words
        .map(|word| word.trim_start_matches(['-', '@', '+', '!', ':']))
        .any(|word| names.contains(&word))
}
