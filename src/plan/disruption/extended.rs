//! One changed path → its rule under `builtIn: Extended`, or why only a reboot will do.
//!
//! The rules for files are in `table`, and those for units and their scripts in `services`.

use std::sync::LazyLock;

use super::conditions::Condition;
use super::formats::{self, Edit};
use super::rules::Rule;
use super::table::{ChangeKind, Row, TABLE};
use super::{Contents, Side, services};
use crate::config::secrets::Patterns;
use crate::image::record::Kind;
use crate::plan::changes::Change;

/// A test holds that every row's paths are globs.
static PATTERNS: LazyLock<Vec<(Patterns, &Row)>> = LazyLock::new(|| {
    let compiled = |row: &'static Row| Some((Patterns::new(row.paths).ok()?, row));

    TABLE.iter().filter_map(compiled).collect()
});

/// `None` if no rule covers the path.
pub fn rule(change: &Change<'_>, old: Side<'_>, new: Side<'_>) -> Option<Result<Rule, String>> {
    // A directory's mode bears on all that is in it.
    if change.entries().any(|entry| entry.kind == Kind::Directory) {
        return None;
    }

    let unit = change.entries().find_map(|entry| entry.unit.as_ref());
    match (row_for(change.path), unit) {
        (Some(row), _) => Some(by_row(row, change.path, old, new)),
        (None, Some(unit)) => Some(services::rule(unit, old, new)),
        (None, None) => None,
    }
}

pub fn row_for(path: &str) -> Option<&'static Row> {
    let (_, row) = PATTERNS.iter().find(|(globs, _)| globs.matches(path))?;

    Some(*row)
}

/// Whether nothing that has read this file goes on with what it read.
pub fn is_read_at_each_use(path: &str) -> bool {
    row_for(path).is_some_and(|row| row.format.is_none() && row.unless.is_empty())
}

fn by_row(row: &Row, path: &str, old: Side<'_>, new: Side<'_>) -> Result<Rule, String> {
    let kind = match ((old.contents)(path), (new.contents)(path)) {
        (Contents::Absent, _) => ChangeKind::Added,
        (_, Contents::Absent) => ChangeKind::Removed,
        _ => ChangeKind::Changed,
    };
    if let Some((kinds, why)) = row.reboots
        && kinds.contains(&kind)
    {
        return Err(why.to_owned());
    }

    let mut rule = Rule {
        disruption: row.disruption,
        unless: row.unless.clone(),
        ..Rule::live(&row.steps)
    };
    if row.hides_base && kind != ChangeKind::Changed {
        let hidden = path.replacen("/etc/", "/usr/lib/", 1);
        rule.unless.push(Condition::Hides(hidden));
    }
    if row.format.is_none() && row.boot_words.is_empty() {
        return Ok(rule);
    }

    let (before, after) = (old.text(path)?, new.text(path)?);
    check_words(row.boot_words, &[&before, &after])?;
    if let Some(format) = row.format {
        format.read(&Edit::new(&before, &after), &mut rule)?;
    }
    Ok(rule)
}

fn check_words(words: &[&str], texts: &[&str]) -> Result<(), String> {
    let settings = formats::lines(&texts.join("\n")).join("\n").to_lowercase();

    match words
        .iter()
        .find(|word| settings.contains(&word.to_lowercase()))
    {
        Some(word) => Err(format!(
            "running containers would keep their old {word} setting"
        )),
        None => Ok(()),
    }
}
