//! Checks a rendered config's entries against each other, as far as that is possible without the
//! base. `image` checks them again over the base.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::suppliers::Suppliers;
use crate::api::clip;
use crate::config::budget::{Budget, PathBudget};
use crate::config::errors::Errors;
use crate::config::paths;
use crate::config::rendered::{Kind, Rendered};

pub fn check(
    rendered: &Rendered,
    suppliers: &Suppliers,
    budget: &mut Budget,
) -> Result<(), Errors> {
    let alone = |error| Errors::from(format!("{error:#}"));

    count_paths(rendered, suppliers).map_err(alone)?;
    check_nesting(rendered, suppliers)?;

    count_hard_links(rendered, suppliers, budget).map_err(alone)
}

fn count_paths(rendered: &Rendered, suppliers: &Suppliers) -> Result<()> {
    let mut budget = PathBudget::default();

    for path in rendered.entries.keys() {
        // The path at fault is often thousands of bytes long.
        budget
            .spend(path)
            .with_context(|| clip(&suppliers.blame(path), 500))?;
    }

    Ok(())
}

/// A link to a file of the base counts for nothing here, since its size is not known yet.
fn count_hard_links(rendered: &Rendered, suppliers: &Suppliers, budget: &mut Budget) -> Result<()> {
    // A hard link may lead to an earlier one.
    let mut link_sizes: BTreeMap<&str, usize> = BTreeMap::new();

    for (path, entry) in &rendered.entries {
        let Kind::HardLink(target) = &entry.kind else {
            continue;
        };
        let Ok(target) = resolve(rendered, &paths::absolute_target(path, target)) else {
            continue;
        };

        let size = match kind_at(rendered, &target) {
            Some(Kind::File(bytes) | Kind::Appended(bytes)) => bytes.len(),
            _ => link_sizes.get(target.as_str()).copied().unwrap_or(0),
        };
        budget
            .spend_on_hard_link(size)
            .with_context(|| suppliers.blame(path))?;
        link_sizes.insert(path, size);
    }

    Ok(())
}

/// Nothing may lie beneath a file, and no link may lead to itself.
fn check_nesting(rendered: &Rendered, suppliers: &Suppliers) -> Result<(), Errors> {
    let mut errors = Errors::default();

    for (path, entry) in &rendered.entries {
        if errors.is_full() {
            break;
        }

        if let Some(file) = paths::ancestors(path).find(|above| is_file(rendered, above)) {
            errors.add(format!(
                "{}: it lies beneath {file}, which is declared as a file; move one of them",
                suppliers.blame(path)
            ));
        } else if matches!(entry.kind, Kind::Link(_))
            && let Err(error) = resolve(rendered, path)
        {
            errors.add(format!("{}: {error:#}", suppliers.blame(path)));
        }
    }

    errors.into_result()
}

/// Where `path` leads by the declared links alone.
fn resolve(rendered: &Rendered, path: &str) -> Result<String> {
    paths::resolve(path, true, |path| match kind_at(rendered, path) {
        Some(Kind::Link(target)) => Some(target),
        _ => None,
    })
}

fn is_file(rendered: &Rendered, path: &str) -> bool {
    matches!(
        kind_at(rendered, path),
        Some(Kind::File(_) | Kind::Appended(_) | Kind::HardLink(_))
    )
}

fn kind_at<'a>(rendered: &'a Rendered, path: &str) -> Option<&'a Kind> {
    rendered.entries.get(path).map(|entry| &entry.kind)
}
