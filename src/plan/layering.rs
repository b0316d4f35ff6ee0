//! What was layered on a host with rpm-ostree, and an image → what the host would lose.
//!
//! The layering goes with the node's first image, and may hold its kubelet. So the image must have
//! all of it first. Packages are named `NAME-[EPOCH:]VERSION-RELEASE.ARCH`.

use std::collections::BTreeSet;

/// What a person asked of rpm-ostree, in the booted deployment or one that is pending.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Requests {
    /// Each is a name, a whole package, or something that a package provides.
    pub packages: BTreeSet<String>,
    pub removals: BTreeSet<String>,
    pub replacements: BTreeSet<String>,
    /// Whether `apply-live` has changed the running system.
    pub is_live: bool,
}

pub struct Packages {
    /// With the layering.
    pub host: BTreeSet<String>,
    /// Without it.
    pub base: BTreeSet<String>,
    pub image: BTreeSet<String>,
}

impl Requests {
    /// The names to add to `spec.packages`.
    pub fn missing_packages(&self, packages: &Packages) -> Vec<String> {
        // What a request does not name is told by what the layering added, dependencies included.
        let added = || &names(&packages.host) - &names(&packages.base);

        let mut needed = BTreeSet::new();
        if self.is_live && self.packages.is_empty() {
            needed.extend(added());
        }
        for request in &self.packages {
            let mut installed = packages.host.iter();
            match installed.find(|package| is_named(package, request)) {
                Some(package) => needed.extend([name(package)]),
                None => needed.extend(added()),
            }
        }

        let missing = &needed - &names(&packages.image);
        missing.into_iter().map(str::to_owned).collect()
    }

    /// The overrides that the image does not repeat.
    pub fn missing_overrides(&self, packages: &Packages) -> Vec<String> {
        let mut missing = Vec::new();

        let in_image = names(&packages.image);
        for removed in &self.removals {
            if in_image.contains(removed.as_str()) {
                missing.push(format!("removed {removed}"));
            }
        }

        // A replacement counts only in the very version that the host has.
        for replaced in &self.replacements {
            let mut in_both = packages.host.intersection(&packages.image);
            if !in_both.any(|package| is_named(package, replaced)) {
                missing.push(format!("replaced {replaced}"));
            }
        }

        missing
    }
}

fn name(package: &str) -> &str {
    package.rsplitn(3, '-').last().unwrap_or(package)
}

fn names(packages: &BTreeSet<String>) -> BTreeSet<&str> {
    packages.iter().map(|package| name(package)).collect()
}

/// By its name, with or without the start of its version.
fn is_named(package: &str, request: &str) -> bool {
    package.starts_with(request) && request.len() >= name(package).len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(words: &str) -> BTreeSet<String> {
        words.split_whitespace().map(str::to_owned).collect()
    }

    fn packages(image: &str) -> Packages {
        Packages {
            host: set(
                "bash-5.2-1.x86_64 cri-o-1.34.0-1.x86_64 kubelet-1.34.3-1.x86_64 \
                 socat-1.8-1.x86_64 podman-5:5.9-2.x86_64",
            ),
            base: set("bash-5.2-1.x86_64 podman-5:5.1-1.x86_64 moby-1-1.x86_64"),
            image: set(image),
        }
    }

    #[test]
    fn what_was_asked_for_must_be_in_the_image_in_any_version() {
        let requests = Requests {
            packages: set("bash cri-o-1.34.0-1.x86_64 kubelet-1.34"),
            ..Requests::default()
        };

        assert_eq!(
            requests.missing_packages(&packages("bash-6-1.x86_64")),
            ["cri-o", "kubelet"]
        );

        let complete = packages("bash-6-1.x86_64 cri-o-2-1.x86_64 kubelet-2-1.x86_64");
        assert!(requests.missing_packages(&complete).is_empty());
    }

    #[test]
    fn a_request_by_path_or_a_live_change_needs_all_that_was_added() {
        let by_path = Requests {
            packages: set("/usr/bin/kubelet"),
            ..Requests::default()
        };
        let live = Requests {
            is_live: true,
            ..Requests::default()
        };

        for requests in [by_path, live] {
            assert_eq!(
                requests.missing_packages(&packages("socat-2-1.x86_64")),
                ["cri-o", "kubelet"]
            );
        }
    }

    #[test]
    fn overrides_must_be_repeated_exactly() {
        let requests = Requests {
            removals: set("moby"),
            replacements: set("podman"),
            ..Requests::default()
        };

        assert_eq!(
            requests.missing_overrides(&packages("moby-2-1.x86_64 podman-5:5.2-1.x86_64")),
            ["removed moby", "replaced podman"]
        );

        let repeated = packages("podman-5:5.9-2.x86_64");
        assert!(requests.missing_overrides(&repeated).is_empty());
    }
}
