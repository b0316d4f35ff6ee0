//! Where to pull an image from, by `registries.conf`.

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
        let repository = name.repository();
        let length = matched_length(rule, name).unwrap_or_default();

        let moved = |location: &str| {
            let location = if location.is_empty() {
                &repository[..length]
            } else {
                location
            };
            Ok(format!("{location}{}", &repository[length..])
                .parse::<Name>()?
                .at(&name.reference))
        };
        let mirrors = rule
            .mirror
            .iter()
            .filter(|mirror| match mirror.pull_from_mirror.as_str() {
                _ if rule.is_digest_only(mirror) => name.is_pinned(),
                "tag-only" => !name.is_pinned(),
                _ => true,
            });
        let own = Some(rule.location.as_str()).filter(|_| !rule.blocked);
        let sources: Vec<Name> = mirrors
            .map(|mirror| mirror.location.as_str())
            .chain(own)
            .map(moved)
            .collect::<Result<_>>()?;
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
            (rule.insecure && is_host(&rule.location))
                || rule
                    .mirror
                    .iter()
                    .any(|mirror| mirror.insecure && is_host(&mirror.location))
        })
    }
}

/// How much of the name's repository the rule stands for.
fn matched_length(rule: &Rule, name: &Name) -> Option<usize> {
    match rule.prefix().strip_prefix('*') {
        Some(domain) => name.host.ends_with(domain).then_some(name.host.len()),
        None => within(&name.repository(), rule.prefix()).then_some(rule.prefix().len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_prefixes_digest_only_mirrors_and_blocks() {
        let mirrors = Mirrors::parse(
            "[[registry]]\nlocation = 'a.example/os'\nmirror = [{location = 'm.example/copy', pull-from-mirror = 'digest-only'}]\n\
             [[registry]]\nprefix = '*.bad.example'\nblocked = true\n",
        );
        let mirrors = mirrors.unwrap();
        let sources = |image: &str| {
            Ok::<Vec<_>, anyhow::Error>(
                mirrors
                    .sources(&image.parse()?)?
                    .iter()
                    .map(Name::repository)
                    .collect(),
            )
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
        assert!(
            sources("x.bad.example/os")
                .unwrap_err()
                .to_string()
                .contains("blocks")
        );
    }
}
