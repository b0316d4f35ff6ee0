//! Paths and names that configs may use.

use anyhow::{Result, bail, ensure};

pub const UNIT_DIRECTORY: &str = "/etc/systemd/system";
const MAX_PATH_BYTES: usize = 4095;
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
    for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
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

/// Whether `path` is `directory` or lies beneath it.
pub fn within(path: &str, directory: &str) -> bool {
    path.strip_prefix(directory.trim_end_matches('/'))
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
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
    let names = |path: &str| {
        path.rsplit('/')
            .filter(|name| !matches!(*name, "" | "."))
            .map(str::to_owned)
            .collect()
    };
    let (mut resolved, mut followed) = (String::new(), 0);
    let mut pending: Vec<String> = names(path);
    while let Some(name) = pending.pop() {
        if name == ".." {
            resolved.truncate(split(&resolved).0.len());
            continue;
        }
        let next = format!("{resolved}/{name}");
        match link_at(&next).filter(|_| to_the_end || !pending.is_empty()) {
            None => resolved = next,
            Some(target) => {
                followed += 1;
                ensure!(
                    followed <= MAX_LINKS,
                    "symbolic links form a loop at {next}; point one of them elsewhere"
                );
                if target.as_ref().starts_with('/') {
                    resolved.clear();
                }
                pending.extend::<Vec<String>>(names(target.as_ref()));
            }
        }
    }
    Ok(resolved)
}

/// Whether the host makes this path anew at every boot.
pub fn is_volatile(path: &str) -> bool {
    ["/tmp", "/run", "/var/run", "/proc", "/sys", "/dev"]
        .iter()
        .any(|directory| within(path, directory))
}

/// Refuses what belongs to the machinery that delivers configs.
pub fn check_not_reserved(path: &str) -> Result<()> {
    let owner = match path {
        "/run/machine-config-daemon-force" => {
            bail!("{path} would force an update after every update; remove it")
        }
        _ if within(path, "/usr/etc") => {
            bail!("{path} is in ostree's copy of /etc; declare it under /etc")
        }
        _ if within(path, "/sysroot") || within(path, "/ostree") => "ostree",
        _ if within(path, "/usr/lib/laminate") || within(path, "/var/lib/laminate") => "laminate",
        _ if path
            .strip_prefix(UNIT_DIRECTORY)
            .is_some_and(|rest| rest.contains("/laminate-guard")) =>
        {
            "laminate"
        }
        _ => return Ok(()),
    };
    bail!("{path} belongs to {owner} itself; choose another path")
}

pub fn check_unit_name(name: &str) -> Result<()> {
    ensure!(
        !name.contains('/'),
        "{name:?} holds a slash; give the unit's name alone, such as chronyd.service"
    );
    let (stem, kind) = name.rsplit_once('.').unwrap_or_default();
    ensure!(
        UNIT_TYPES.contains(&kind),
        "{name:?} does not end in a unit type; add one, such as .service"
    );
    let allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
    ensure!(
        !stem.is_empty()
            && !stem.starts_with('@')
            && name.len() <= MAX_NAME_BYTES
            && name.chars().all(allowed),
        "{name:?} is not a unit name; use up to {MAX_NAME_BYTES} letters, digits and the characters :-_.\\@"
    );
    Ok(())
}

/// The unit that a path in the unit directory is the file, drop-in, mask or enablement link of.
pub fn unit_of(path: &str) -> Option<&str> {
    let rest = path.strip_prefix(UNIT_DIRECTORY)?.strip_prefix('/')?;
    let name = match rest.split_once('/') {
        Some((directory, inside)) => directory.strip_suffix(".d").unwrap_or(inside),
        None => rest,
    };
    check_unit_name(name).is_ok().then_some(name)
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
        assert!(within("/etc/a/b", "/etc/a/") && within("/etc/a", "/etc/a") && within("/etc", "/"));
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
