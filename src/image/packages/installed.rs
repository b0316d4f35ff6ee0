//! An image's facts → its packages, or why they are unknown.

use super::listing::{self, Database, Listing};
use super::{Manager, Package};
use crate::config::paths;
use crate::image::facts::Facts;

/// The first that has a database counts. rpm-ostree points `rpm` at the first, and may leave an
/// older copy in the second.
const RPM_DIRECTORIES: [&str; 3] = ["/usr/share/rpm", "/usr/lib/sysimage/rpm", "/var/lib/rpm"];
/// ostree keeps no `/var`, so its images have the database under `/usr`.
const DPKG_DIRECTORIES: [&str; 5] = [
    "/var/lib/dpkg",
    "/usr/lib/sysimage/dpkg",
    "/usr/lib/dpkg-db",
    "/usr/share/dpkg/database",
    "/usr/share/factory/var/lib/dpkg",
];
/// RPM's other formats, by the name of their file.
const OTHER_FORMATS: [(&str, &str); 2] = [("Packages", "Berkeley DB"), ("Packages.db", "NDB")];
const OS_RELEASE: [&str; 2] = ["/etc/os-release", "/usr/lib/os-release"];

#[derive(Clone, Debug, PartialEq)]
pub struct Installed {
    /// In order, and never empty.
    pub packages: Vec<Package>,
    /// `ID` and `VERSION_ID` of `os-release`.
    pub distribution: Option<String>,
    pub release: Option<String>,
}

/// Why an image's packages are not known.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Unknown(pub String);

/// An image may have both databases, and then has the packages of both.
pub fn installed(facts: &Facts) -> Result<Installed, Unknown> {
    let rpm = packages_of(facts, Manager::Rpm, &RPM_DIRECTORIES)?;
    let dpkg = packages_of(facts, Manager::Dpkg, &DPKG_DIRECTORIES)?;

    if rpm.is_none() {
        check_for_other_formats(facts)?;
    }
    if rpm.is_none() && dpkg.is_none() {
        return Err(Unknown("there is no RPM or dpkg database".to_owned()));
    }

    let mut packages: Vec<Package> = rpm.into_iter().chain(dpkg).flatten().collect();
    if packages.is_empty() {
        return Err(Unknown("the package database is empty".to_owned()));
    }
    packages.sort();

    Ok(Installed {
        packages,
        distribution: os_release(facts, "ID"),
        release: os_release(facts, "VERSION_ID"),
    })
}

/// `None` if the image has no database of this manager.
fn packages_of(
    facts: &Facts,
    manager: Manager,
    directories: &[&str],
) -> Result<Option<Vec<Package>>, Unknown> {
    for directory in directories {
        let path = resolve(facts, &format!("{directory}/{}", manager.file_name()));

        if let Some(database) = Database::at(manager, &path, |path| facts.get(path)) {
            let listed = listed(facts, &database);
            let unknown = |reason| Unknown(format!("{path} cannot be read: {reason}"));
            return listed.map(Some).map_err(unknown);
        }
    }

    Ok(None)
}

fn listed(facts: &Facts, database: &Database) -> Result<Vec<Package>, String> {
    match listing::find(facts, &database.key()) {
        Some(Listing::Packages(packages)) => Ok(packages),
        Some(Listing::Unreadable(reason)) => Err(reason),
        Some(Listing::NotRead(reason)) => Err(format!("copying it to the cache failed: {reason}")),
        None if database.log.is_some() => Err("its write-ahead log is in another layer".to_owned()),
        None => Err("no one layer has it whole and under that name".to_owned()),
    }
}

fn check_for_other_formats(facts: &Facts) -> Result<(), Unknown> {
    for directory in RPM_DIRECTORIES {
        for (name, format) in OTHER_FORMATS {
            let path = resolve(facts, &format!("{directory}/{name}"));

            if facts.get(&path).is_some() {
                return Err(Unknown(format!(
                    "{path} is in RPM's {format} format, and laminate reads only SQLite"
                )));
            }
        }
    }

    Ok(())
}

fn os_release(facts: &Facts, variable: &str) -> Option<String> {
    let content_at = |path: &&str| facts.get(&resolve(facts, path))?.content;
    let file = OS_RELEASE.iter().find_map(content_at)?;
    let text = String::from_utf8_lossy(&file);

    let prefix = format!("{variable}=");
    let quoted = text
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix(&prefix))?;

    let value = shlex::split(quoted)?.pop();
    value.filter(|value| !value.is_empty())
}

/// A path that leads into a loop stays as it is.
fn resolve(facts: &Facts, path: &str) -> String {
    paths::resolve(path, true, |path| facts.link_at(path)).unwrap_or_else(|_| path.to_owned())
}
