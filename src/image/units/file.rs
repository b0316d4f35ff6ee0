//! Finds a unit's file as systemd would, and reads the `[Install]` section that says which links
//! enable it.

use std::collections::BTreeMap;

use super::name;
use crate::config::paths::{self, MASK_TARGET, UNIT_DIRECTORY};
use crate::image::view::View;

const SEARCH_PATH: [&str; 3] = [
    UNIT_DIRECTORY,
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
];

const MISSING: Problem =
    "it exists neither in the base nor in a config; check its name, or give its contents";
const MASKED: Problem = "it is masked; set mask: false";

/// Why a unit cannot be enabled, and the cure.
pub type Problem = &'static str;

pub struct UnitFile {
    /// The unit's own name, even if it was found by an alias.
    pub name: String,
    pub path: String,
    /// The values of its `[Install]` section and its drop-ins', by key.
    install: BTreeMap<String, Vec<String>>,
}

impl UnitFile {
    pub fn find(view: &View<'_>, name: &str) -> Result<Self, Problem> {
        let path = first_candidate(view, name).ok_or(MISSING)?;

        let mut unit = Self {
            name: name.to_owned(),
            path,
            install: BTreeMap::new(),
        };
        if view.link_at(&unit.path).is_some() {
            unit.follow_link(view)?;
        }

        let text = view.text(&unit.path).ok_or(MISSING)?;
        unit.read_install(&text);
        for dropin in dropins(view, &unit.name) {
            if let Some(text) = view.text(&dropin) {
                unit.read_install(&text);
            }
        }

        Ok(unit)
    }

    /// The name that its links get. For a template, that is its default instance if it has one.
    pub fn name_when_enabled(&self) -> String {
        match self.values("DefaultInstance").last() {
            Some(default) if name::is_template(&self.name) => {
                let instance = name::expand_specifiers(default, &self.name);
                name::with_instance(&self.name, &instance)
            }
            _ => self.name.clone(),
        }
    }

    /// The valid unit names under a key such as `WantedBy`.
    pub fn units_under(&self, key: &str) -> Vec<String> {
        let own_name = self.name_when_enabled();

        self.values(key)
            .iter()
            .map(|value| name::expand_specifiers(value, &own_name))
            .filter(|value| paths::check_unit_name(value).is_ok())
            .collect()
    }

    fn values(&self, key: &str) -> &[String] {
        self.install.get(key).map_or(&[], Vec::as_slice)
    }

    /// A link in the place of a unit's file is a mask or an alias.
    fn follow_link(&mut self, view: &View<'_>) -> Result<(), Problem> {
        self.path = file_behind(view, &self.path)?;

        let instance = name::instance(&self.name).unwrap_or_default();
        self.name = name::with_instance(paths::file_name(&self.path), instance);

        // An alias stands for a name, which may have another file earlier in the search path.
        if let Some(path) = first_candidate(view, &self.name) {
            self.path = file_behind(view, &path)?;
        }
        Ok(())
    }

    fn read_install(&mut self, text: &str) {
        let mut is_in_install = false;

        for line in logical_lines(text) {
            if line.starts_with('[') {
                is_in_install = line == "[Install]";
            } else if is_in_install && let Some((key, value)) = line.split_once('=') {
                self.assign(key.trim(), value.trim());
            }
        }
    }

    /// A value adds to the key's list, and an empty one resets it.
    fn assign(&mut self, key: &str, value: &str) {
        let values = self.install.entry(key.to_owned()).or_default();

        if value.is_empty() {
            values.clear();
        }
        for word in value.split_ascii_whitespace() {
            values.push(word.trim_matches(['"', '\'']).to_owned());
        }
    }
}

fn first_candidate(view: &View<'_>, name: &str) -> Option<String> {
    let exists = |path: &String| {
        view.resolve(path, false)
            .is_ok_and(|path| view.exists(&path))
    };

    candidates(name).into_iter().find(exists)
}

fn file_behind(view: &View<'_>, path: &str) -> Result<String, Problem> {
    match view.resolve(path, true) {
        Ok(path) if path == MASK_TARGET => Err(MASKED),
        Ok(path) => Ok(path),
        Err(_) => Err(MISSING),
    }
}

/// Where a unit's file may be, in the order that systemd looks.
pub fn candidates(name: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for file_name in [name, &name::template(name)] {
        paths.extend(SEARCH_PATH.map(|directory| format!("{directory}/{file_name}")));
    }

    paths
}

/// The paths of a unit's drop-ins, in the order of their names. Of two with one name, the one
/// earlier in the search path wins.
fn dropins(view: &View<'_>, name: &str) -> Vec<String> {
    let mut by_name = BTreeMap::new();

    for unit_path in candidates(name) {
        for path in view.beneath(&format!("{unit_path}.d")) {
            if path.ends_with(".conf") {
                let file_name = paths::file_name(&path).to_owned();
                by_name.entry(file_name).or_insert(path);
            }
        }
    }

    by_name.into_values().collect()
}

/// The lines without comments. One that ends in a backslash is joined to the next.
pub fn logical_lines(text: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let mut current = String::new();

    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if line.starts_with(['#', ';']) {
            continue;
        }

        if let Some(start) = line.strip_suffix('\\') {
            current.extend([start, " "]);
        } else {
            current.push_str(line);
            lines.push(std::mem::take(&mut current));
        }
    }
    lines.push(current);

    lines
}
