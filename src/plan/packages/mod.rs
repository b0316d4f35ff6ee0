//! Two images → which packages change, and how much a node downloads.
//!
//! `diff`, `plan` and `approve` show an [`Update`]. `summary` has the few words of the history,
//! and `census` says which nodes run which image.

pub mod census;
mod summary;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::Serialize;

pub use self::summary::summary;
use crate::api::describe;
use crate::image::manifest::Descriptor;
use crate::image::packages::{Installed, Manager, Package, Unknown};

/// What a move from one image to another means for a node. The default knows nothing.
#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Update {
    /// `None` if that is unknown.
    pub installed: Option<Vec<Change>>,
    /// Why it is.
    pub installed_unknown: Option<String>,
    /// The names of the packages that go back to an earlier version.
    pub downgrades: Vec<String>,
    pub download_bytes: Option<u64>,
    /// Whether only two bases were compared, since what goes on top is not built yet.
    #[serde(skip)]
    pub is_of_bases: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub name: String,
    pub arch: String,
    pub from: Option<String>,
    pub to: Option<String>,
    #[serde(skip)]
    pub kind: Kind,
    #[serde(skip)]
    pub is_kernel: bool,
}

/// In the order that they are shown in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Downgraded,
    Upgraded,
    Added,
    Removed,
}

/// The versions of one package that only the old image has, and those that only the new one has.
#[derive(Default)]
struct Versions<'a> {
    gone: Vec<&'a Package>,
    come: Vec<&'a Package>,
}

impl Update {
    pub fn unknown(reason: impl Into<String>) -> Self {
        Self {
            installed_unknown: Some(reason.into()),
            ..Self::default()
        }
    }

    pub fn failed(error: anyhow::Error) -> Self {
        Self::unknown(describe(&error))
    }

    /// For two images with the same layers beneath their configs, whatever those hold.
    pub fn of_same_packages() -> Self {
        Self {
            installed: Some(Vec::new()),
            ..Self::default()
        }
    }

    pub fn between(old: &Result<Installed, Unknown>, new: &Result<Installed, Unknown>) -> Self {
        let (old, new) = match (old, new) {
            (Ok(old), Ok(new)) => (&old.packages, &new.packages),
            (Err(old), Err(new)) if old == new => {
                return Self::unknown(format!("in both images, {new}"));
            }
            (_, Err(new)) => return Self::unknown(format!("in the new image, {new}")),
            (Err(old), _) => return Self::unknown(format!("in the old image, {old}")),
        };

        let changes = changes(old, new);
        Self {
            downgrades: downgrades(old, new, &changes),
            installed: Some(changes),
            ..Self::default()
        }
    }

    /// Whether that is known.
    pub fn changes_no_package(&self) -> bool {
        self.installed.as_ref().is_some_and(Vec::is_empty)
    }
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Downgraded => "downgraded",
            Self::Upgraded => "upgraded",
            Self::Added => "added",
            Self::Removed => "removed",
        }
    }
}

/// The compressed size of the layers that a node lacks. One that is listed twice comes once.
pub fn download_bytes(had: &[Descriptor], wanted: &[Descriptor]) -> u64 {
    let mut sizes: BTreeMap<&str, u64> = wanted
        .iter()
        .map(|layer| (layer.digest.as_str(), layer.size))
        .collect();
    for layer in had {
        sizes.remove(layer.digest.as_str());
    }

    sizes.into_values().fold(0, u64::saturating_add)
}

/// The kernel first. Both lists must be in order.
fn changes(old: &[Package], new: &[Package]) -> Vec<Change> {
    let mut by_package: BTreeMap<(&str, &str, Manager), Versions<'_>> = BTreeMap::new();

    for package in only_in(old, new) {
        let versions = by_package.entry(identity(package)).or_default();
        versions.gone.push(package);
    }
    for package in only_in(new, old) {
        let versions = by_package.entry(identity(package)).or_default();
        versions.come.push(package);
    }

    let mut changes: Vec<Change> = by_package
        .into_values()
        .flat_map(Versions::changes)
        .collect();
    changes.sort_by_key(|change| (!change.is_kernel, change.kind));
    changes
}

fn identity(package: &Package) -> (&str, &str, Manager) {
    (&package.name, &package.arch, package.manager)
}

fn only_in<'a>(these: &'a [Package], others: &[Package]) -> Vec<&'a Package> {
    let is_among_others = |package: &Package| {
        let wanted = (identity(package), &package.version);
        let found = others.binary_search_by(|other| (identity(other), &other.version).cmp(&wanted));
        found.is_ok()
    };

    these.iter().filter(|one| !is_among_others(one)).collect()
}

/// Debian's kernels have their version in their name, so an older one may be only removed and added.
fn downgrades(old: &[Package], new: &[Package], changes: &[Change]) -> Vec<String> {
    let downgraded = changes.iter().filter(|it| it.kind == Kind::Downgraded);
    let mut names: Vec<String> = downgraded.map(|change| change.name.clone()).collect();

    let has_kernel = changes
        .iter()
        .any(|change| change.is_kernel && change.kind == Kind::Downgraded);
    if let (Some(old), Some(new)) = (newest_kernel(old), newest_kernel(new))
        && !has_kernel
        && kind_of(old, new) == Kind::Downgraded
    {
        names.insert(0, new.name.clone());
    }

    names.dedup();
    names
}

fn newest_kernel(packages: &[Package]) -> Option<&Package> {
    let kernels = packages.iter().filter(|package| package.is_kernel());

    kernels.max_by(|a, b| a.compare_version(b))
}

/// Two spellings of one version, such as 1.1 and 1.01, count as an upgrade.
fn kind_of(from: &Package, to: &Package) -> Kind {
    match from.compare_version(to) {
        Ordering::Greater => Kind::Downgraded,
        Ordering::Less | Ordering::Equal => Kind::Upgraded,
    }
}

impl Versions<'_> {
    /// RPM may install several versions side by side. The newest of each side then make a pair.
    fn changes(mut self) -> Vec<Change> {
        let mut changes = Vec::new();

        if let (Some(gone), Some(come)) = (newest(&self.gone), newest(&self.come))
            && !self.gone[gone].is_signing_key()
        {
            let from = self.gone.remove(gone);
            let to = self.come.remove(come);
            changes.push(Change {
                from: Some(from.version.clone()),
                kind: kind_of(from, to),
                ..Change::added(to)
            });
        }

        changes.extend(self.come.into_iter().map(Change::added));
        changes.extend(self.gone.into_iter().map(Change::removed));
        changes
    }
}

/// Its index.
fn newest(versions: &[&Package]) -> Option<usize> {
    (0..versions.len()).max_by(|a, b| versions[*a].compare_version(versions[*b]))
}

impl Change {
    fn added(package: &Package) -> Self {
        Self {
            name: package.name.clone(),
            arch: package.arch.clone(),
            from: None,
            to: Some(package.version.clone()),
            kind: Kind::Added,
            is_kernel: package.is_kernel(),
        }
    }

    fn removed(package: &Package) -> Self {
        Self {
            from: Some(package.version.clone()),
            to: None,
            kind: Kind::Removed,
            ..Self::added(package)
        }
    }
}
