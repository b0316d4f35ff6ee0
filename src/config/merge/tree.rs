//! Checks a rendered config's entries against each other, as far as that is possible without the
//! base. `image` checks them again over the base.

use anyhow::{Context, Result, bail};

use super::suppliers::Suppliers;
use crate::config::paths;
use crate::config::rendered::{Kind, Rendered};

/// Nothing may lie beneath a file, and no link may lead to itself.
pub fn check(rendered: &Rendered, suppliers: &Suppliers) -> Result<()> {
    for (path, entry) in &rendered.entries {
        if let Some(file) = paths::ancestors(path).find(|above| is_file(rendered, above)) {
            bail!(
                "{}: it lies beneath {file}, which is declared as a file; move one of them",
                suppliers.blame(path)
            );
        }

        if matches!(entry.kind, Kind::Link(_)) {
            resolve(rendered, path).with_context(|| suppliers.blame(path))?;
        }
    }

    Ok(())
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
