//! The `registries.conf` of the container tools, as far as laminate needs it.
//!
//! It gives the mirrors for laminate's own pulls and builds, and `plan` asks whether a node can
//! take a change to it without a drain.

use std::collections::BTreeMap;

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

/// The older format, with the tables `registries.search`, `.insecure` and `.block`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct FirstFormat {
    registries: BTreeMap<String, RegistryList>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RegistryList {
    registries: Vec<String>,
}

/// A `registries.conf` of these rules, under which these hosts need no TLS.
pub fn write(rules: &[Rule], plain_hosts: &[String]) -> String {
    let mut rules = rules.to_vec();
    for host in plain_hosts {
        let has_rule = rules.iter().any(|rule| rule.prefix() == host);
        if !has_rule {
            rules.push(Rule {
                location: host.clone(),
                ..Rule::default()
            });
        }
    }

    let is_plain = |location: &str| {
        let host = location.split('/').next().unwrap_or_default();
        plain_hosts.iter().any(|plain| plain == host)
    };
    for rule in &mut rules {
        rule.insecure |= is_plain(&rule.location);
        for mirror in &mut rule.mirror {
            mirror.insecure |= is_plain(&mirror.location);
        }
    }

    let file = BTreeMap::from([("registry", rules)]);
    toml::to_string(&file).unwrap_or_default()
}

impl RegistriesConf {
    pub fn parse(text: &str) -> Result<Self> {
        const MALFORMED: &str = "it is not a registries.conf";
        let mut conf: Self = toml::from_str(text).context(MALFORMED)?;
        let FirstFormat { mut registries } = toml::from_str(text).context(MALFORMED)?;
        let mut list = |table: &str| registries.remove(table).unwrap_or_default().registries;

        conf.unqualified_search_registries.extend(list("search"));
        for location in list("block") {
            conf.rule_at(location).blocked = true;
        }
        for location in list("insecure") {
            conf.rule_at(location).insecure = true;
        }
        Ok(conf)
    }

    /// It is added if there is none.
    fn rule_at(&mut self, location: String) -> &mut Rule {
        let found = self
            .registry
            .iter()
            .position(|rule| rule.prefix() == location);
        let index = found.unwrap_or(self.registry.len());

        if found.is_none() {
            self.registry.push(Rule {
                location,
                ..Rule::default()
            });
        }
        &mut self.registry[index]
    }

    /// Whether every image name still means the same image under `new`, so that running pods can
    /// stay.
    pub fn is_safe_change_to(&self, new: &Self) -> bool {
        let old_search = &self.unqualified_search_registries;
        let keeps_search_order = new.unqualified_search_registries.starts_with(old_search);

        let keeps_rules = self.registry.iter().all(|old| {
            new.rule_for(old.prefix())
                .is_some_and(|rule| old.is_safe_change_to(rule))
        });

        let is_added = |rule: &&Rule| self.rule_for(rule.prefix()).is_none();
        let mut added = new.registry.iter().filter(is_added);

        keeps_search_order && keeps_rules && added.all(Rule::is_safe_to_add)
    }

    fn rule_for(&self, prefix: &str) -> Option<&Rule> {
        self.registry.iter().find(|rule| rule.prefix() == prefix)
    }
}

impl Rule {
    pub fn prefix(&self) -> &str {
        let prefix = if self.prefix.is_empty() {
            &self.location
        } else {
            &self.prefix
        };

        prefix.trim_end_matches('/')
    }

    pub fn is_digest_only(&self, mirror: &Mirror) -> bool {
        self.mirror_by_digest_only || mirror.pull_from_mirror == "digest-only"
    }

    /// A pull by digest gives the same image from any mirror.
    fn is_safe_to_add(&self) -> bool {
        if self.blocked {
            return false;
        }
        if self.mirror.is_empty() {
            return self.mirror_by_digest_only;
        }

        self.mirror.iter().all(|mirror| self.is_digest_only(mirror))
    }

    fn is_safe_change_to(&self, new: &Self) -> bool {
        let keeps_registry = self.location == new.location
            && self.blocked == new.blocked
            && self.insecure == new.insecure;
        let keeps_mirrors = self
            .mirror
            .iter()
            .all(|old| new.has_mirror_at(&old.location));
        let redirects_tags = new
            .mirror
            .iter()
            .any(|mirror| !new.is_digest_only(mirror) && !self.pulls_tags_from(mirror));

        keeps_registry && keeps_mirrors && !redirects_tags
    }

    fn has_mirror_at(&self, location: &str) -> bool {
        self.mirror.iter().any(|mirror| mirror.location == location)
    }

    fn pulls_tags_from(&self, mirror: &Mirror) -> bool {
        self.mirror.contains(mirror) && !self.is_digest_only(mirror)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_builder_gets_the_mirrors_and_the_plain_hosts() {
        let text = "[[registry]]\nlocation = 'a'\nmirror = [{location = 'm/a'}]";
        let given = RegistriesConf::parse(text).unwrap();

        let written = write(&given.registry, &["m".into(), "m".into()]);

        let rules = RegistriesConf::parse(&written).unwrap().registry;
        let insecure: Vec<_> = rules
            .iter()
            .map(|rule| (rule.prefix(), rule.insecure))
            .collect();
        assert_eq!(insecure, [("a", false), ("m", true)]);
        assert!(rules[0].mirror[0].insecure);
    }

    #[test]
    fn only_changes_that_cannot_redirect_a_tag_are_safe() {
        let conf = |search: &str, rules: &[&str]| {
            let rules = rules.join(", ");
            let text = format!("unqualified-search-registries = [{search}]\nregistry = [{rules}]");
            RegistriesConf::parse(&text).unwrap()
        };
        let rule = "{location = 'a', mirror = [{location = 'm'}]}";
        let old = conf("'x'", &[rule]);

        assert!(old.is_safe_change_to(&conf("'x', 'y'", &[rule])));
        assert!(!old.is_safe_change_to(&conf("'y', 'x'", &[rule])));

        let is_safe = |rules: &[&str]| old.is_safe_change_to(&conf("'x'", rules));
        let no_mirror = "{location = 'a'}";
        let blocked = "{location = 'a', blocked = true, mirror = [{location = 'm'}]}";
        let second_mirror = "{location = 'a', mirror = [{location = 'm'}, {location = 'n'}]}";
        let by_digest =
            "{location = 'a', mirror = [{location = 'm', pull-from-mirror = 'digest-only'}]}";
        assert!(!is_safe(&[]));
        assert!(!is_safe(&[no_mirror]));
        assert!(!is_safe(&[blocked]));
        assert!(!is_safe(&[second_mirror]));
        assert!(is_safe(&[by_digest]));

        let added_by_tag = "{location = 'b', mirror = [{location = 'n'}]}";
        let added_by_digest =
            "{location = 'b', mirror = [{location = 'n', pull-from-mirror = 'digest-only'}]}";
        assert!(!is_safe(&[rule, added_by_tag]));
        assert!(is_safe(&[rule, added_by_digest]));
    }
}
