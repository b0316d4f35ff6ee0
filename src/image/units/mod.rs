//! Enabling and disabling units, as the links that `systemctl` would make and remove.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::facts::Shape;
use super::record::{Entry, Kind};
use super::view::View;
use crate::config::paths::{self, UNIT_DIRECTORY};

const SEARCH_PATH: [&str; 3] = [
    UNIT_DIRECTORY,
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
];
const DEPENDENCIES: [(&str, &str); 3] = [
    ("WantedBy", "wants"),
    ("RequiredBy", "requires"),
    ("UpheldBy", "upholds"),
];

/// A unit's file, and the values of its `[Install]` section and its drop-ins'.
struct Found {
    name: String,
    path: String,
    install: BTreeMap<String, Vec<String>>,
}

/// Link → target.
type Links = BTreeMap<String, String>;

pub fn switch(view: &mut View<'_>, enabled: &BTreeMap<String, bool>) -> Result<()> {
    // Link → its unit, and its target unless it is to go.
    let mut changes: BTreeMap<String, (String, Option<String>)> = BTreeMap::new();
    // Disabling comes first, so that a link that another unit's `Also=` wants is there in the end.
    for enable in [false, true] {
        for name in enabled
            .iter()
            .filter(|(_, wanted)| **wanted == enable)
            .map(|(name, _)| name)
        {
            let (mut links, mut names) = (Links::new(), BTreeSet::new());
            let problem = collect(view, name, &mut links, &mut names);
            let rewritten = view
                .entries
                .contains_key(&format!("{UNIT_DIRECTORY}/{name}"));
            // An enabled unit with new contents drops the links of its old `[Install]` section.
            let stale = match (enable, rewritten) {
                (false, _) => existing_links(view, &names),
                (true, true) => existing_links(view, &[name.clone()].into()),
                (true, false) => Vec::new(),
            };
            match problem {
                Some(problem) if enable || stale.is_empty() => {
                    let verb = if enable { "enabled" } else { "disabled" };
                    view.warnings.push(format!("unit {name} cannot be {verb}: {problem}"));
                }
                None if enable && links.is_empty() => view.warnings.push(format!(
                    "unit {name} is enabled, but its [Install] section asks for no link; add WantedBy=multi-user.target"
                )),
                _ => {}
            }
            for link in stale {
                changes.entry(link).or_insert((name.clone(), None));
            }
            // A disabled unit's links are named even if the base lacks them, since a node may have its own.
            changes.extend(
                links
                    .into_iter()
                    .map(|(link, target)| (link, (name.clone(), enable.then_some(target)))),
            );
        }
    }
    for (link, (unit, target)) in changes {
        let link = view.resolve(&link, false)?;
        let is_masked = view
            .link_at(&link)
            .is_some_and(|target| target == "/dev/null");
        if view.entries.contains_key(&link)
            || is_masked
            || view
                .shape_at(&link)
                .is_some_and(|shape| shape != Shape::Link)
        {
            continue;
        }
        let (kind, mode) =
            target.map_or((Kind::Absent, 0), |target| (Kind::Link { target }, 0o777));
        view.put(
            link,
            Entry {
                unit: Some(unit),
                ..Entry::new(kind, mode, (0, 0))
            },
        )?;
    }
    Ok(())
}

/// Adds the links and names of a unit and of those in its `Also=`. Returns why it has none, if that is a fault.
fn collect(
    view: &View<'_>,
    name: &str,
    links: &mut Links,
    names: &mut BTreeSet<String>,
) -> Option<String> {
    if !names.insert(name.to_owned()) {
        return None;
    }
    let mut unit = match find(view, name) {
        Ok(unit) => unit,
        Err(problem) => return Some(problem.to_owned()),
    };
    names.insert(unit.name.clone());
    let given = unit.name.clone();
    if let (Some(""), Some(default)) = (
        instance(&unit.name),
        unit.install
            .get("DefaultInstance")
            .and_then(|all| all.last()),
    ) {
        unit.name = instantiate(&unit.name, &expand(default, &unit.name));
    }
    let values = |key: &str| -> Vec<String> {
        let expanded = unit
            .install
            .get(key)
            .into_iter()
            .flatten()
            .map(|value| expand(value, &unit.name));
        expanded
            .filter(|value| paths::check_unit_name(value).is_ok())
            .collect()
    };
    let mut problem = None;
    for (key, suffix) in DEPENDENCIES {
        for wanting in values(key) {
            if instance(&unit.name) == Some("") && instance(&wanting).is_none() {
                problem = Some(
                    "it is a template without a DefaultInstance; enable an instance of it"
                        .to_owned(),
                );
            } else if paths::check_unit_name(&unit.name).is_ok() {
                links.insert(
                    format!("{UNIT_DIRECTORY}/{wanting}.{suffix}/{}", unit.name),
                    unit.path.clone(),
                );
            }
        }
    }
    for alias in values("Alias") {
        let alias = match (instance(&alias), instance(&given)) {
            (Some(""), Some(own)) => instantiate(&alias, own),
            _ => alias,
        };
        if alias != given && alias.rsplit('.').next() == given.rsplit('.').next() {
            links.insert(format!("{UNIT_DIRECTORY}/{alias}"), unit.path.clone());
        }
    }
    for also in values("Also") {
        collect(view, &also, links, names);
    }
    problem
}

fn find(view: &View<'_>, name: &str) -> Result<Found, &'static str> {
    let spellings = [name.to_owned(), instantiate(name, "")];
    let in_directories = |name: &String| SEARCH_PATH.map(|directory| format!("{directory}/{name}"));
    let exists = |path: &String| {
        view.resolve(path, false)
            .is_ok_and(|path| view.shape_at(&path).is_some())
    };
    let missing =
        "it exists neither in the base nor in a config; check its name, or give its contents";
    let mut path = spellings
        .iter()
        .flat_map(in_directories)
        .find(exists)
        .ok_or(missing)?;
    let mut name = name.to_owned();
    if view.link_at(&path).is_some() {
        path = view.resolve(&path, true).map_err(|_| missing)?;
        if path == "/dev/null" {
            return Err("it is masked; set mask: false");
        }
        name = instantiate(paths::split(&path).1, instance(&name).unwrap_or_default());
    }
    let mut install = BTreeMap::new();
    read_install(&view.text(&path).ok_or(missing)?, &mut install);
    // Of two drop-ins with one name, the one earlier in the search path wins.
    let mut dropins: BTreeMap<String, String> = BTreeMap::new();
    for directory in [name.clone(), instantiate(&name, "")]
        .iter()
        .flat_map(in_directories)
    {
        for file in view
            .beneath(&format!("{directory}.d"))
            .into_iter()
            .filter(|file| file.ends_with(".conf"))
        {
            dropins
                .entry(paths::split(&file).1.to_owned())
                .or_insert(file);
        }
    }
    dropins
        .values()
        .filter_map(|file| view.text(file))
        .for_each(|text| read_install(&text, &mut install));
    Ok(Found {
        name,
        path,
        install,
    })
}

/// The base's links that enable any of these units, or an instance of one.
fn existing_links(view: &View<'_>, names: &BTreeSet<String>) -> Vec<String> {
    let is_named = |path: &str| {
        let name = paths::split(path).1;
        names.contains(name) || names.contains(&instantiate(name, ""))
    };
    let links = view
        .base
        .beneath(UNIT_DIRECTORY)
        .filter(|(_, fact)| fact.shape == Shape::Link);
    links
        .filter(|(path, fact)| is_named(path) || names.contains(paths::split(&fact.detail).1))
        .map(|(path, _)| path.to_owned())
        .collect()
}

fn read_install(text: &str, install: &mut BTreeMap<String, Vec<String>>) {
    let (mut inside, mut line) = (false, String::new());
    let parts = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|part| !part.starts_with(['#', ';']));
    for part in parts.chain([""]) {
        if let Some(continued) = part.strip_suffix('\\') {
            line.extend([continued, " "]);
            continue;
        }
        let whole = std::mem::take(&mut line) + part;
        if whole.starts_with('[') {
            inside = whole == "[Install]";
        } else if let Some((key, value)) = whole.split_once('=').filter(|_| inside) {
            let values = install.entry(key.trim().to_owned()).or_default();
            if value.trim().is_empty() {
                values.clear();
            }
            values.extend(
                value
                    .split_ascii_whitespace()
                    .map(|word| word.trim_matches(['"', '\'']).to_owned()),
            );
        }
    }
}

/// The empty string for a template, `None` for a plain unit.
fn instance(name: &str) -> Option<&str> {
    Some(name.rsplit_once('.')?.0.split_once('@')?.1)
}

/// A plain unit's name stays as it is.
fn instantiate(name: &str, instance: &str) -> String {
    match (name.split_once('@'), name.rsplit_once('.')) {
        (Some((prefix, _)), Some((_, kind))) => format!("{prefix}@{instance}.{kind}"),
        _ => name.to_owned(),
    }
}

fn expand(value: &str, name: &str) -> String {
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let prefix = stem.split('@').next().unwrap_or(stem);
    let last = prefix.rsplit('-').next().unwrap_or(prefix);
    let specifiers = [
        ("%n", name),
        ("%N", stem),
        ("%p", prefix),
        ("%j", last),
        ("%i", instance(name).unwrap_or_default()),
    ];
    specifiers
        .iter()
        .fold(value.to_owned(), |value, (specifier, meaning)| {
            value.replace(specifier, meaning)
        })
}
