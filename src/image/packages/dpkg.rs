//! dpkg's status file, which has a paragraph for each package that dpkg has heard of.

use anyhow::{Context, Result, anyhow};
use deb822_fast::{Deb822, Paragraph};

use super::{Manager, Package, collect};

/// In these states a package has no files on disk, apart from its settings.
const ABSENT: [&str; 2] = ["not-installed", "config-files"];

pub fn read(status: &[u8]) -> Result<Vec<Package>> {
    let text = String::from_utf8_lossy(status);

    let entries = Deb822::iter_paragraphs_from_reader(text.as_bytes()).map(|paragraph| {
        let paragraph = paragraph.map_err(|error| anyhow!("it is malformed: {error}"))?;
        package(&paragraph)
    });

    collect(entries.filter_map(Result::transpose))
}

/// `None` if it is not installed.
fn package(paragraph: &Paragraph) -> Result<Option<Package>> {
    let field = |name| paragraph.get(name).map(|value| value.trim().to_owned());

    let name = field("Package").context("a paragraph names no package")?;
    let status = field("Status").with_context(|| format!("{name} has no Status"))?;

    // What is wanted and a flag come before the state.
    if ABSENT.iter().any(|state| status.ends_with(state)) {
        return Ok(None);
    }

    Ok(Some(Package {
        version: field("Version").with_context(|| format!("{name} has no Version"))?,
        name,
        arch: field("Architecture").unwrap_or_default(),
        manager: Manager::Dpkg,
        source: field("Source").unwrap_or_default(),
    }))
}
