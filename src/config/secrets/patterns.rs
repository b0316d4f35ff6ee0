//! Path patterns, as in a LayeredPool's `secretPaths` and `buildInputs`.

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};

/// CoreOS's links into `/var`. A pattern covers a file under either name.
const ALIASES: [(&str, &str); 5] = [
    ("/usr/local/", "/var/usrlocal/"),
    ("/opt/", "/var/opt/"),
    ("/home/", "/var/home/"),
    ("/root/", "/var/roothome/"),
    ("/srv/", "/var/srv/"),
];

/// Path patterns, in which `*` stays within one directory and `**` does not.
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self> {
        let mut globs = Vec::new();

        for pattern in patterns.iter().map(AsRef::as_ref) {
            ensure!(
                pattern.starts_with('/'),
                "{pattern:?} is relative; start it with /"
            );
            ensure!(
                !pattern.contains('{'),
                "{pattern:?} has braces, which are not expanded; list each path"
            );
            let compile = |glob: &str| {
                Pattern::new(glob).with_context(|| format!("{pattern:?} is not a glob"))
            };

            // A directory stands for all that is in it.
            if !pattern.ends_with('*') {
                let directory = pattern.trim_end_matches('/');
                globs.push(compile(&format!("{directory}/**"))?);
            }
            globs.push(compile(pattern)?);
        }

        Ok(Self(globs))
    }

    /// These paths too, each exactly as it is spelt.
    pub fn and_paths(mut self, paths: impl Iterator<Item = String>) -> Self {
        let exact = paths.flat_map(|path| Pattern::new(&Pattern::escape(&path)));

        self.0.extend(exact);
        self
    }

    pub fn matches(&self, path: &str) -> bool {
        self.matches_as_spelt(path) || alias(path).is_some_and(|path| self.matches_as_spelt(&path))
    }

    fn matches_as_spelt(&self, path: &str) -> bool {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };

        self.0.iter().any(|glob| glob.matches_with(path, options))
    }
}

/// The other name of a path, if it has one.
fn alias(path: &str) -> Option<String> {
    for (link, target) in ALIASES {
        if let Some(rest) = path.strip_prefix(link) {
            return Some(format!("{target}{rest}"));
        }
        if let Some(rest) = path.strip_prefix(target) {
            return Some(format!("{link}{rest}"));
        }
    }

    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stays_in_its_directory() {
        let patterns = Patterns::new(&["/etc/a/*", "/etc/b/**"]).unwrap();

        assert!(patterns.matches("/etc/a/x"));
        assert!(patterns.matches("/etc/b/x/y"));
        assert!(!patterns.matches("/etc/a/x/y"));
    }

    #[test]
    fn braces_and_broken_globs_are_refused() {
        assert!(Patterns::new(&["/etc/{a,b}"]).is_err());
        assert!(Patterns::new(&["/etc/[a"]).is_err());
    }
}
