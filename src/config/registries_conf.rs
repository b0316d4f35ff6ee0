//! `registries.conf`: mirrors for laminate's own pulls, and whether a node can take a change to it undrained.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct RegistriesConf {
    pub unqualified_search_registries: Vec<String>,
    pub registry: Vec<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Rule {
    #[serde(skip_serializing_if = "String::is_empty")]
    prefix: String,
    pub location: String,
    pub blocked: bool,
    pub insecure: bool,
    mirror_by_digest_only: bool,
    pub mirror: Vec<Mirror>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Mirror {
    pub location: String,
    pub insecure: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pull_from_mirror: String,
}

/// A `registries.conf` of these rules, under which these hosts need no TLS.
pub fn write(rules: &[Rule], plain_hosts: &[String]) -> String {
    let mut registry = rules.to_vec();
    for host in plain_hosts {
        if registry.iter().all(|rule| rule.prefix() != host) {
            registry.push(Rule {
                location: host.clone(),
                ..Rule::default()
            });
        }
    }
    let is_plain = |location: &str| {
        plain_hosts
            .iter()
            .any(|host| location.split('/').next() == Some(host))
    };
    for rule in &mut registry {
        rule.insecure |= is_plain(&rule.location);
        rule.mirror
            .iter_mut()
            .for_each(|mirror| mirror.insecure |= is_plain(&mirror.location));
    }
    toml::to_string(&std::collections::BTreeMap::from([("registry", registry)])).unwrap_or_default()
}

impl RegistriesConf {
    pub fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).context("it is not a registries.conf")
    }

    /// Whether every image name still means the same image under `new`, so that running pods can stay.
    pub fn is_safe_change_to(&self, new: &Self) -> bool {
        let kept = |old: &Rule| new.find(old).is_some_and(|new| old.is_safe_change_to(new));
        let harmless = |rule: &Rule| match &rule.mirror[..] {
            _ if rule.blocked => false,
            [] => rule.mirror_by_digest_only,
            mirrors => mirrors.iter().all(|mirror| rule.is_digest_only(mirror)),
        };
        new.unqualified_search_registries
            .starts_with(&self.unqualified_search_registries)
            && self.registry.iter().all(kept)
            && new
                .registry
                .iter()
                .filter(|rule| self.find(rule).is_none())
                .all(harmless)
    }

    fn find(&self, like: &Rule) -> Option<&Rule> {
        self.registry
            .iter()
            .find(|rule| rule.prefix() == like.prefix())
    }
}

impl Rule {
    pub fn prefix(&self) -> &str {
        if self.prefix.is_empty() {
            &self.location
        } else {
            &self.prefix
        }
        .trim_end_matches('/')
    }

    pub fn is_digest_only(&self, mirror: &Mirror) -> bool {
        self.mirror_by_digest_only || mirror.pull_from_mirror == "digest-only"
    }

    fn is_safe_change_to(&self, new: &Self) -> bool {
        let unchanged =
            |mirror: &Mirror| self.mirror.contains(mirror) && !self.is_digest_only(mirror);
        (&self.location, self.blocked, self.insecure) == (&new.location, new.blocked, new.insecure)
            && self.mirror.iter().all(|old| {
                new.mirror
                    .iter()
                    .any(|mirror| mirror.location == old.location)
            })
            && new
                .mirror
                .iter()
                .all(|mirror| new.is_digest_only(mirror) || unchanged(mirror))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_builder_gets_the_mirrors_and_the_plain_hosts() {
        let rules =
            RegistriesConf::parse("[[registry]]\nlocation = 'a'\nmirror = [{location = 'm/a'}]")
                .unwrap()
                .registry;
        let written = RegistriesConf::parse(&write(&rules, &["m".into(), "m".into()]))
            .unwrap()
            .registry;
        let flags: Vec<_> = written
            .iter()
            .map(|rule| (rule.prefix(), rule.insecure))
            .collect();
        assert_eq!(
            (flags, written[0].mirror[0].insecure),
            (vec![("a", false), ("m", true)], true)
        );
    }

    #[test]
    fn only_changes_that_cannot_redirect_a_tag_are_safe() {
        let conf = |search: &str, rules: &str| {
            RegistriesConf::parse(&format!(
                "unqualified-search-registries = [{search}]\nregistry = [{rules}]"
            ))
            .unwrap()
        };
        let rule = "{location = 'a', mirror = [{location = 'm'}]}";
        let digest_only = "mirror = [{location = 'n', pull-from-mirror = 'digest-only'}]";
        for (search, rules, safe) in [
            ("'x', 'y'", rule.to_owned(), true),
            ("'y', 'x'", rule.to_owned(), false),
            ("'x'", String::new(), false),
            ("'x'", "{location = 'a'}".to_owned(), false),
            (
                "'x'",
                "{location = 'a', blocked = true, mirror = [{location = 'm'}]}".to_owned(),
                false,
            ),
            (
                "'x'",
                "{location = 'a', mirror = [{location = 'm'}, {location = 'n'}]}".to_owned(),
                false,
            ),
            (
                "'x'",
                "{location = 'a', mirror = [{location = 'm', pull-from-mirror = 'digest-only'}]}"
                    .to_owned(),
                true,
            ),
            (
                "'x'",
                format!("{rule}, {{location = 'b', {digest_only}}}"),
                true,
            ),
            (
                "'x'",
                format!("{rule}, {{location = 'b', mirror = [{{location = 'n'}}]}}"),
                false,
            ),
        ] {
            assert_eq!(
                conf("'x'", rule).is_safe_change_to(&conf(search, &rules)),
                safe,
                "{search} {rules}"
            );
        }
    }
}
