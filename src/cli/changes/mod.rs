//! What differs between two images, as `diff` and `plan` show it.
//!
//! `update` shows the installed packages and the download.

pub mod update;

use std::fmt::Display;

use serde::Serialize;

use super::output::{self, BAD, GOOD, STRONG, paint};
use crate::api::count;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::plan::diff::{Diff, FileDiff, Pair};
use crate::plan::packages::Update;

/// What differs between two images, in and beneath their config layers.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    pub base: Option<Pair<Option<ImageRef>>>,
    pub packages: Option<Pair<Vec<String>>>,
    #[serde(flatten)]
    pub diff: Diff,
    #[serde(flatten)]
    pub update: Update,
}

impl Changes {
    pub fn new(
        old: Option<&BuiltImage>,
        base: Option<&ImageRef>,
        packages: &[String],
        diff: Diff,
    ) -> Self {
        let old_packages = old.map(|old| old.packages.clone()).unwrap_or_default();

        Self {
            base: old.and_then(|old| Pair::if_different(old.base.clone(), base.cloned())),
            packages: Pair::if_different(old_packages, packages.to_vec()),
            diff,
            update: Update::default(),
        }
    }

    pub fn for_people(&self) -> String {
        let mut lines = self.system_lines();
        for user in &self.diff.passwords {
            lines.extend(heading(&format!("password of {user}: changed, not shown")));
        }
        for file in &self.diff.files {
            lines.extend(file_lines(file));
        }

        if lines.is_empty() {
            lines.extend([
                String::new(),
                "No file, unit or setting differs.".to_owned(),
            ]);
        }
        if let Some(download) = update::download(&self.update) {
            lines.extend([String::new(), download]);
        }

        output::lines(&lines)
    }

    /// What lies beneath the config layer, and the kernel arguments.
    fn system_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();

        if let Some(Pair { from, to }) = &self.base {
            lines.extend(heading("base"));
            lines.extend(from.iter().map(removed));
            lines.extend(to.iter().map(added));
        }

        if let Some(Pair { from, to }) = &self.packages {
            lines.extend(heading("packages"));
            lines.extend(from.iter().filter(|name| !to.contains(name)).map(removed));
            lines.extend(to.iter().filter(|name| !from.contains(name)).map(added));
        }

        lines.extend(update::package_lines(&self.update));

        if self.diff.system_paths > 0 {
            let paths = count(self.diff.system_paths, "changed path");
            lines.extend(heading(&format!("{paths} beneath the config layer")));
        }

        if let Some(Pair { from, to }) = &self.diff.kernel_arguments {
            lines.extend(heading("kernel arguments"));
            if !from.is_empty() {
                lines.push(removed(from.join(" ")));
            }
            if !to.is_empty() {
                lines.push(added(to.join(" ")));
            }
        }
        lines
    }
}

fn heading(title: &str) -> Vec<String> {
    vec![String::new(), paint(STRONG, title)]
}

fn removed(what: impl Display) -> String {
    paint(BAD, &format!("-{what}"))
}

fn added(what: impl Display) -> String {
    paint(GOOD, &format!("+{what}"))
}

fn file_lines(file: &FileDiff) -> Vec<String> {
    let mut title = format!("{} {}", file.change, file.path);
    if let Some(unit) = &file.unit {
        title += &format!(" (unit {unit})");
    }

    let mut lines = heading(&title);
    lines.extend(attribute_line("mode", file.mode.as_ref()));
    lines.extend(attribute_line("owner", file.owner.as_ref()));
    lines.extend(file.summary.clone());

    if let Some(hunks) = &file.diff
        && !hunks.is_empty()
    {
        lines.extend(unified_lines(file, hunks));
    }
    lines
}

/// That a new file is root's goes without saying.
fn attribute_line(what: &str, change: Option<&Pair<Option<String>>>) -> Option<String> {
    let change = change?;
    let to = change.to.as_ref()?;

    match &change.from {
        Some(from) => Some(format!("{what} {from} → {to}")),
        None if to == "0:0" => None,
        None => Some(format!("{what} {to}")),
    }
}

fn unified_lines(file: &FileDiff, hunks: &str) -> Vec<String> {
    let old_name = match file.change {
        "added" => "/dev/null".to_owned(),
        _ => format!("a{}", file.path),
    };
    let new_name = match file.change {
        "removed" => "/dev/null".to_owned(),
        _ => format!("b{}", file.path),
    };
    let mut lines = vec![format!("--- {old_name}"), format!("+++ {new_name}")];

    // Printing would drop colours and carriage returns, which may be the very change.
    let hunks = hunks.replace(output::steers_terminal, "\u{fffd}");
    for line in hunks.lines() {
        lines.push(match line.chars().next() {
            Some('+') => paint(GOOD, line),
            Some('-') => paint(BAD, line),
            _ => line.to_owned(),
        });
    }
    lines
}
