//! Where to pull an image from, by `registries.conf`.
//!
//! `config::registries_conf` parses the file. This applies its rules to a name, and `pull` tries
//! the sources in turn.

use anyhow::{Result, ensure};

use crate::api::image_name::Name;
use crate::config::paths::within;
use crate::config::registries_conf::{RegistriesConf, Rule};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mirrors(Vec<Rule>);

impl Mirrors {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self(RegistriesConf::parse(text)?.registry))
    }

    pub fn rules(&self) -> &[Rule] {
        &self.0
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// The rule with the longest prefix that matches.
    pub fn rule_for(&self, name: &Name) -> Option<&Rule> {
        let matching = self
            .0
            .iter()
            .rev()
            .filter(|rule| matched_length(rule, name).is_some());

        matching.max_by_key(|rule| rule.prefix().len())
    }

    /// The places to try in turn. The last is the registry itself.
    pub fn sources(&self, name: &Name) -> Result<Vec<Name>> {
        let Some(rule) = self.rule_for(name) else {
            return Ok(vec![name.clone()]);
        };

        let mut sources = Vec::new();
        for mirror in &rule.mirror {
            let serves_name = if rule.is_digest_only(mirror) {
                name.is_pinned()
            } else if mirror.pull_from_mirror == "tag-only" {
                !name.is_pinned()
            } else {
                true
            };
            if serves_name {
                sources.push(relocate(name, rule, &mirror.location)?);
            }
        }
        sources.retain(|mirror| !self.rule_for(mirror).is_some_and(|own| own.blocked));

        if !rule.blocked {
            sources.push(relocate(name, rule, &rule.location)?);
        }

        ensure!(
            !sources.is_empty(),
            "registries.conf blocks {}; unblock it, or add a mirror",
            rule.prefix()
        );
        Ok(sources)
    }

    pub fn is_insecure(&self, host: &str) -> bool {
        let is_host = |location: &str| location.split('/').next() == Some(host);

        self.0.iter().any(|rule| {
            let is_own_location = rule.insecure && is_host(&rule.location);
            let mut mirrors = rule.mirror.iter();
            is_own_location || mirrors.any(|mirror| mirror.insecure && is_host(&mirror.location))
        })
    }
}

/// How much of the name's repository the rule stands for.
fn matched_length(rule: &Rule, name: &Name) -> Option<usize> {
    let prefix = rule.prefix();

    match prefix.strip_prefix('*') {
        Some(domain) if name.host.ends_with(domain) => Some(name.host.len()),
        None if within(&name.repository(), prefix) => Some(prefix.len()),
        _ => None,
    }
}

/// The name with `location` in place of what the rule matched. An empty location moves nothing.
fn relocate(name: &Name, rule: &Rule, location: &str) -> Result<Name> {
    let repository = name.repository();
    let length = matched_length(rule, name).unwrap_or_default();
    let (matched, rest) = repository.split_at(length);

    let location = if location.is_empty() {
        matched
    } else {
        location
    };
    let moved: Name = format!("{location}{rest}").parse()?;
    Ok(moved.at(&name.reference))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_holds_in_the_older_format_and_for_a_mirror() {
        let sources = |text| Mirrors::parse(text)?.sources(&"a.example/os".parse()?);

        assert!(sources("[registries.block]\nregistries = ['a.example']").is_err());

        let blocked_mirror = "registry = [
            {location = 'a.example', mirror = [{location = 'm.example'}]},
            {location = 'm.example', blocked = true},
        ]";
        assert_eq!(sources(blocked_mirror).unwrap().len(), 1);
    }

    #[test]
    fn follows_prefixes_digest_only_mirrors_and_blocks() {
        let text = "
            [[registry]]
            location = 'a.example/os'
            mirror = [{location = 'm.example/copy', pull-from-mirror = 'digest-only'}]

            [[registry]]
            prefix = '*.bad.example'
            blocked = true
        ";
        let mirrors = Mirrors::parse(text).unwrap();
        let sources = |image: &str| -> Result<Vec<String>> {
            let sources = mirrors.sources(&image.parse()?)?;
            Ok(sources.iter().map(Name::repository).collect())
        };

        let pinned = format!("a.example/os/core@sha256:{}", "a".repeat(64));
        assert_eq!(
            sources(&pinned).unwrap(),
            ["m.example/copy/core", "a.example/os/core"]
        );
        assert_eq!(
            sources("a.example/os/core:tag").unwrap(),
            ["a.example/os/core"]
        );

        let error = sources("x.bad.example/os").unwrap_err();
        assert!(error.to_string().contains("blocks"));
    }
}
