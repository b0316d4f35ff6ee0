//! The packages that a revision changes, in the few words that the history has room for.

use super::{Change, Kind, changes, kind_of, newest_kernel};
use crate::api::count;
use crate::image::packages::{Package, installed};
use crate::plan::diff::Snapshot;

/// Such as `kernel 6.17.4 → 6.17.9, 41 more`. Empty if none changes, and `None` if that is unknown.
pub fn summary(old: &Snapshot, new: &Snapshot) -> Option<String> {
    let old = installed(old.lower.as_ref()?).ok()?;
    let new = installed(new.lower.as_ref()?).ok()?;

    Some(in_words(&old.packages, &new.packages))
}

pub(super) fn in_words(old: &[Package], new: &[Package]) -> String {
    let mut changes = changes(old, new);

    let Some(kernel) = kernel_words(old, new) else {
        return match &changes[..] {
            [] => String::new(),
            [only] => change_words(only),
            many => count(many.len(), "package") + &downgraded_among(many),
        };
    };

    changes.retain(|change| !change.is_kernel);
    match changes.len() {
        0 => kernel,
        more => format!("{kernel}, {more} more{}", downgraded_among(&changes)),
    }
}

fn kernel_words(old: &[Package], new: &[Package]) -> Option<String> {
    let from = newest_kernel(old)?;
    let to = newest_kernel(new)?;
    if from.version == to.version {
        return None;
    }

    let versions = from_to(&from.version, &to.version, kind_of(from, to));
    Some(format!("kernel {versions}"))
}

fn change_words(change: &Change) -> String {
    let name = &change.name;

    match (&change.from, &change.to) {
        (Some(from), Some(to)) => format!("{name} {}", from_to(from, to, change.kind)),
        _ => format!("{name} {}", change.kind.as_str()),
    }
}

/// The releases are left out, unless only they differ.
fn from_to(from: &str, to: &str, kind: Kind) -> String {
    let (from, to) = if without_release(from) == without_release(to) {
        (from, to)
    } else {
        (without_release(from), without_release(to))
    };

    match kind {
        Kind::Downgraded => format!("{from} → {to} (downgrade)"),
        _ => format!("{from} → {to}"),
    }
}

fn without_release(version: &str) -> &str {
    version.rsplit_once('-').map_or(version, |(start, _)| start)
}

fn downgraded_among(changes: &[Change]) -> String {
    let downgraded = changes.iter().filter(|it| it.kind == Kind::Downgraded);

    match downgraded.count() {
        0 => String::new(),
        number => format!(" ({number} downgraded)"),
    }
}
