//! The paths and unit names that configs may use, and helpers for paths as text.
//!
//! Nothing here touches a file system: these are paths in an image or on a node, not on the
//! machine that runs this code.

use anyhow::{Result, bail, ensure};

pub const UNIT_DIRECTORY: &str = "/etc/systemd/system";
/// A unit is masked by a link to this.
pub const MASK_TARGET: &str = "/dev/null";
pub const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;
const UNIT_TYPES: [&str; 11] = [
    "service",
    "socket",
    "timer",
    "target",
    "path",
    "mount",
    "automount",
    "swap",
    "slice",
    "scope",
    "device",
];

/// An absolute path without empty or `.` parts.
pub fn clean(path: &str) -> Result<String> {
    ensure!(
        path.len() <= MAX_PATH_BYTES,
        "the path is {} bytes long, and the limit is {MAX_PATH_BYTES}",
        path.len()
    );
    ensure!(
        path.starts_with('/'),
        "{path:?} is relative; start it with /"
    );
    ensure!(
        !path.contains(char::is_control),
        "{path:?} holds a NUL or another control character; remove it"
    );

    let mut cleaned = String::with_capacity(path.len());
    for name in names(path) {
        ensure!(
            name != "..",
            "{path:?} holds \"..\"; write the path that it leads to"
        );
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "{path:?} has a name longer than the limit of {MAX_NAME_BYTES} bytes"
        );
        ensure!(
            !name.starts_with(".wh."),
            "{path:?}: in an image, a name that starts with .wh. deletes; rename it"
        );
        cleaned.extend(["/", name]);
    }

    ensure!(
        !cleaned.is_empty(),
        "{path:?} is the root directory; name something inside it"
    );

    Ok(cleaned)
}

/// The parts of a path, without empty ones and `.`.
pub fn names(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('/').filter(|name| !matches!(*name, "" | "."))
}

/// Whether `path` is `directory` or lies beneath it.
pub fn within(path: &str, directory: &str) -> bool {
    path.strip_prefix(directory.trim_end_matches('/'))
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn within_any(path: &str, directories: &[&str]) -> bool {
    directories.iter().any(|directory| within(path, directory))
}

/// The range of a sorted map's keys that lie beneath a directory.
pub fn range_beneath(directory: &str) -> std::ops::Range<String> {
    // `0` is the character after `/`.
    format!("{directory}/")..format!("{directory}0")
}

/// The last part of a path.
pub fn file_name(path: &str) -> &str {
    split(path).1
}

/// The directory that holds `path`. The root is the empty string.
pub fn parent(path: &str) -> &str {
    split(path).0
}

/// A link's target as an absolute path, which may still lead through other links.
pub fn absolute_target(link: &str, target: &str) -> String {
    if target.starts_with('/') {
        target.to_owned()
    } else {
        format!("{}/{target}", parent(link))
    }
}

/// The directory and the name. The root is the empty string.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The directories above `path`, nearest first, without the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/')
        .map(|(index, _)| &path[..index])
        .filter(|ancestor| !ancestor.is_empty())
}

/// Where `path` leads when `link_at` tells which paths are symbolic links. As in a chroot, nothing
/// leads above the root. The last name is followed only if `to_the_end`.
pub fn resolve<T: AsRef<str>>(
    path: &str,
    to_the_end: bool,
    link_at: impl Fn(&str) -> Option<T>,
) -> Result<String> {
    /// The kernel's limit.
    const MAX_LINKS: usize = 40;

    let mut resolved = String::new();
    let mut links_followed = 0;
    // A stack, with the next name on top.
    let mut pending: Vec<String> = names(path).rev().map(str::to_owned).collect();

    while let Some(name) = pending.pop() {
        if name == ".." {
            resolved.truncate(parent(&resolved).len());
            continue;
        }

        resolved.extend(["/", &name]);
        if pending.is_empty() && !to_the_end {
            break;
        }
        let Some(target) = link_at(&resolved) else {
            continue;
        };

        links_followed += 1;
        ensure!(
            links_followed <= MAX_LINKS,
            "symbolic links form a loop at {resolved}; point one of them elsewhere"
        );

        let target = target.as_ref();
        if target.starts_with('/') {
            resolved.clear();
        } else {
            resolved.truncate(parent(&resolved).len());
        }
        pending.extend(names(target).rev().map(str::to_owned));
    }

    Ok(resolved)
}

/// Whether the host makes this path anew at every boot.
pub fn is_volatile(path: &str) -> bool {
    within_any(path, &["/tmp", "/run", "/var/run", "/proc", "/sys", "/dev"])
}

/// Whether a host should have this path and may not: most ostree hosts keep only three trees.
pub fn is_dropped_by_ostree(path: &str) -> bool {
    !is_volatile(path) && !within_any(path, &["/etc", "/usr", "/var"])
}

/// Refuses what belongs to the machinery that delivers configs.
pub fn check_not_reserved(path: &str) -> Result<()> {
    if path == "/run/machine-config-daemon-force" {
        bail!("{path} would force an update after every update; remove it");
    }
    if within(path, "/usr/etc") {
        bail!("{path} is in ostree's copy of /etc; declare it under /etc");
    }
    if within_any(path, &["/sysroot", "/ostree"]) {
        bail!("{path} belongs to ostree itself; choose another path");
    }

    let is_guard_unit = path.starts_with(UNIT_DIRECTORY) && path.contains("/laminate-guard");
    if is_guard_unit || within_any(path, &["/usr/lib/laminate", "/var/lib/laminate"]) {
        bail!("{path} belongs to laminate itself; choose another path");
    }

    Ok(())
}

pub fn check_unit_name(name: &str) -> Result<()> {
    ensure!(
        !name.contains('/'),
        "{name:?} holds a slash; give the unit's name alone, such as chronyd.service"
    );

    let (stem, unit_type) = name.rsplit_once('.').unwrap_or_default();
    ensure!(
        UNIT_TYPES.contains(&unit_type),
        "{name:?} does not end in a unit type; add one, such as .service"
    );

    let has_prefix = !stem.is_empty() && !stem.starts_with('@');
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
    ensure!(
        has_prefix && name.len() <= MAX_NAME_BYTES && name.chars().all(is_allowed),
        "{name:?} is not a unit name; \
         use up to {MAX_NAME_BYTES} letters, digits and the characters :-_.\\@"
    );

    Ok(())
}

/// The unit that a path in the unit directory is the file, drop-in, mask or enablement link of.
pub fn unit_of(path: &str) -> Option<&str> {
    let relative = path.strip_prefix(UNIT_DIRECTORY)?.strip_prefix('/')?;
    let name = match relative.split_once('/') {
        // `a.service.d/x.conf`, or else `b.target.wants/a.service`.
        Some((directory, inside)) => directory.strip_suffix(".d").unwrap_or(inside),
        None => relative,
    };
    check_unit_name(name).ok()?;

    Some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cleans_harmless_spellings_and_refuses_the_rest() {
        assert_eq!(clean("//etc/./a/").unwrap(), "/etc/a");
        for bad in [
            "etc/a",
            "",
            "/",
            "/etc/../a",
            "/etc/a\0",
            "/etc/a\nb",
            "/etc/.wh.passwd",
        ] {
            assert!(clean(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_sibling_with_the_same_prefix_is_not_within() {
        assert!(within("/etc/a/b", "/etc/a/"));
        assert!(within("/etc/a", "/etc/a"));
        assert!(within("/etc", "/"));
        assert!(!within("/etc/ab", "/etc/a"));
    }

    #[test]
    fn finds_the_unit_behind_a_path() {
        for rest in [
            "a.service",
            "a.service.d/10-x.conf",
            "multi-user.target.wants/a.service",
        ] {
            assert_eq!(
                unit_of(&format!("{UNIT_DIRECTORY}/{rest}")),
                Some("a.service")
            );
        }
        assert_eq!(unit_of("/etc/systemd/system/notes.txt"), None);
    }
}
