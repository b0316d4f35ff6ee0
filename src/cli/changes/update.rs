//! Shows the packages that change and the size of the download, for `diff`, `plan` and `approve`.
//!
//! `plan::packages` works them out.

use indicatif::DecimalBytes;

use crate::api::some_of;
use crate::cli::output::{self, BAD, STRONG, paint};
use crate::plan::packages::{Change, Kind, Update};

const HEADER: [&str; 5] = ["CHANGE", "PACKAGE", "ARCH", "FROM", "TO"];
const KINDS: [Kind; 4] = [Kind::Upgraded, Kind::Downgraded, Kind::Added, Kind::Removed];
/// Beyond this many, downgrades are counted instead of named.
const NAMED: usize = 5;
const WORTH_TELLING: u64 = 1_000_000;

/// With an empty line before them. There are none if no package changes.
pub fn package_lines(update: &Update) -> Vec<String> {
    let title = if update.is_of_bases {
        "packages of the base"
    } else {
        "installed packages"
    };

    if let Some(reason) = &update.installed_unknown {
        let heading = paint(STRONG, &format!("{title}: unknown"));
        return vec![String::new(), heading, reason.clone()];
    }

    let changes = update.installed.as_deref().unwrap_or_default();
    if changes.is_empty() {
        return Vec::new();
    }

    let heading = paint(STRONG, &format!("{title}: {}", counts(changes)));
    let table = output::table(&HEADER, changes.iter().map(row).collect());

    let mut lines = vec![String::new(), heading];
    lines.extend(table.lines().map(str::to_owned));
    if !update.downgrades.is_empty() {
        let names = some_of(&update.downgrades, NAMED);
        lines.push(output::labelled_warning(&format!(
            "this downgrades {names}"
        )));
    }
    lines
}

/// `None` if the size is unknown, or that of an everyday edit.
pub fn download(update: &Update) -> Option<String> {
    let bytes = update.download_bytes?;
    if update.changes_no_package() && bytes < WORTH_TELLING {
        return None;
    }

    let size = DecimalBytes(bytes);
    Some(if update.is_of_bases {
        format!("Each node downloads {size} of the base, and what is built on it.")
    } else {
        format!("Each node downloads {size}.")
    })
}

fn counts(changes: &[Change]) -> String {
    let mut parts = Vec::new();

    for kind in KINDS {
        let number = changes.iter().filter(|change| change.kind == kind).count();
        if number > 0 {
            parts.push(format!("{number} {}", kind.as_str()));
        }
    }
    parts.join(", ")
}

fn row(change: &Change) -> Vec<String> {
    let kind = match change.kind {
        Kind::Downgraded => paint(BAD, change.kind.as_str()),
        other => other.as_str().to_owned(),
    };
    let or_dash = |version: &Option<String>| version.as_deref().unwrap_or("-").to_owned();

    vec![
        kind,
        change.name.clone(),
        change.arch.clone(),
        or_dash(&change.from),
        or_dash(&change.to),
    ]
}
