//! The rules for live changes: the MCO's defaults, with a pool's own laid over them.
//!
//! A pool's policy is checked once, into [`Rules`]. The parent module looks up each changed path
//! here, and then in `extended` if the pool asks for that.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::conditions::Condition;
use super::step::Step;
use crate::api::disruption::{Action, ActionKind, BuiltIn, Disruption, Policy, Service, is_glob};
use crate::config::paths;
use crate::config::secrets::Patterns;
use crate::image::sshd;
use crate::plan::changes::Change;

pub const REGISTRIES_CONF: &str = "/etc/containers/registries.conf";

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub disruption: Disruption,
    pub steps: Vec<Step>,
    /// It reboots a node on which one of these holds.
    pub unless: Vec<Condition>,
    /// Drains too, unless the change to `registries.conf` is safe.
    pub drains_if_unsafe: bool,
}

impl Rule {
    pub fn live(steps: &[Step]) -> Self {
        Self {
            disruption: Disruption::Live,
            steps: steps.to_vec(),
            unless: Vec::new(),
            drains_if_unsafe: false,
        }
    }
}

pub struct Rules {
    pub built_in: BuiltIn,
    own: RuleSet,
    defaults: RuleSet,
    ssh: Rule,
}

#[derive(Default)]
struct RuleSet {
    files: BTreeMap<String, FileRule>,
    units: BTreeMap<String, Rule>,
}

struct FileRule {
    glob: Option<Patterns>,
    rule: Rule,
}

/// A rule that covers a path.
struct Match<'a> {
    /// How much of the path the rule does not spell out.
    distance: usize,
    is_glob: bool,
    rule: &'a Rule,
}

impl Rules {
    pub fn new(policy: &Policy) -> Result<Self> {
        let mut rules = Self::without_own(policy.built_in);

        for (index, file) in policy.files.iter().enumerate() {
            let place = |field: &str| format!("spec.disruption.files[{index}].{field}");
            let path = if file.path == "/" {
                String::new()
            } else {
                paths::clean(&file.path).with_context(|| place("path"))?
            };
            let glob = is_glob(&path).then(|| Patterns::new(&[&path]));
            let glob = glob.transpose().with_context(|| place("path"))?;

            let rule = rule(&file.actions).with_context(|| place("actions"))?;
            rules.own.files.insert(path, FileRule { glob, rule });
        }

        for (index, unit) in policy.units.iter().enumerate() {
            let place = |field: &str| format!("spec.disruption.units[{index}].{field}");
            check_unit_pattern(&unit.name).with_context(|| place("name"))?;
            let rule = rule(&unit.actions).with_context(|| place("actions"))?;
            rules.own.units.insert(unit.name.clone(), rule);
        }

        if let Some(ssh) = &policy.sshkey {
            rules.ssh = rule(&ssh.actions).context("spec.disruption.sshkey.actions")?;
        }

        Ok(rules)
    }

    /// Malformed rules, which the controller reports, cover nothing. The extended ones might
    /// cover what those were meant to, so they are off too.
    pub fn or_defaults(policy: &Policy) -> Self {
        Self::new(policy).unwrap_or_else(|_| Self::without_own(BuiltIn::Mco))
    }

    /// The pool's own rule for a change, or else the MCO's.
    pub fn for_change(&self, change: &Change<'_>, built_in: BuiltIn) -> Option<&Rule> {
        if change.entries().any(|entry| entry.ssh_keys) {
            return Some(&self.ssh);
        }

        let units = || change.entries().filter_map(|entry| entry.unit.as_deref());
        if let Some(rule) = units().find_map(|unit| self.own.for_unit(unit)) {
            return Some(rule);
        }

        let names = [change.path, change.declared()];
        let own = self.own.for_file(&names);
        if let Some(own) = &own
            && (own.is_glob || built_in == BuiltIn::Extended)
        {
            return Some(own.rule);
        }

        // As in the MCO, a default with a longer path beats a pool's plain one.
        if let Some(rule) = units().find_map(|unit| self.defaults.for_unit(unit)) {
            return Some(rule);
        }
        let both = own.into_iter().chain(self.defaults.for_file(&names));
        Some(both.min_by_key(|found| found.distance)?.rule)
    }

    pub fn has_own_for_unit(&self, unit: &str) -> bool {
        self.own.for_unit(unit).is_some()
    }

    fn without_own(built_in: BuiltIn) -> Self {
        Self {
            built_in,
            own: RuleSet::default(),
            defaults: RuleSet::of_mco(),
            ssh: Rule::live(&[]),
        }
    }
}

impl RuleSet {
    /// The rule with the longest path that is one of `names`, or a directory above it. Of a glob,
    /// only what is spelt out counts.
    fn for_file(&self, names: &[&str]) -> Option<Match<'_>> {
        let mut matches = Vec::new();

        for (path, FileRule { glob, rule }) in &self.files {
            for name in names {
                let is_globbed = glob.as_ref().is_some_and(|glob| glob.matches(name));
                if is_globbed || paths::within(name, path) {
                    matches.push(Match {
                        distance: name.len().saturating_sub(spelt_out(path)),
                        is_glob: glob.is_some(),
                        rule,
                    });
                }
            }
        }

        matches
            .into_iter()
            .min_by_key(|found| (found.distance, found.is_glob))
    }

    fn for_unit(&self, unit: &str) -> Option<&Rule> {
        let covers = |name: &str| glob::Pattern::new(name).is_ok_and(|glob| glob.matches(unit));

        let covering = self.units.iter().filter(|(name, _)| covers(name));
        let (_, rule) = covering.max_by_key(|(name, _)| (!is_glob(name), spelt_out(name)))?;
        Some(rule)
    }

    fn of_mco() -> Self {
        let live = Rule::live;
        let restart = |unit: &str| Step::RestartIfPresent(format!("{unit}.service"));
        let reload_crio = live(&[Step::ReloadIfPresent("crio.service".to_owned())]);
        let reload_sshd = live(&[
            Step::ReloadIfPresent("sshd.service".to_owned()),
            Step::ReloadIfPresent("ssh.service".to_owned()),
        ]);

        let files = [
            ("/var/lib/kubelet/config.json", live(&[])),
            ("/etc/nmstate/openshift", live(&[])),
            // It comes and goes with the SSH keys, which need no reboot.
            (sshd::DROP_IN, reload_sshd),
            ("/etc/containers/policy.json", reload_crio.clone()),
            ("/etc/containers/registries.d", reload_crio.clone()),
            ("/etc/crio/policies", reload_crio.clone()),
            (
                "/etc/machine-config-daemon/no-reboot/containers-gpg.pub",
                reload_crio.clone(),
            ),
            (
                REGISTRIES_CONF,
                Rule {
                    drains_if_unsafe: true,
                    ..reload_crio
                },
            ),
            (
                "/etc/pki/ca-trust/source/anchors/openshift-config-user-ca-bundle.crt",
                live(&[restart("coreos-update-ca-trust"), restart("crio")]),
            ),
            (
                "/etc/kubernetes/credential-providers",
                live(&[restart("kubelet")]),
            ),
            (
                "/etc/systemd/system/kubelet.service.d/\
                 40-kubelet-crio-image-credential-provider.conf",
                live(&[restart("kubelet")]),
            ),
            ("/etc/iri-registry", live(&[restart("iri-registry")])),
            (
                "/usr/local/bin/load-registry-image.sh",
                live(&[restart("iri-registry")]),
            ),
            (
                "/etc/pki/ca-trust/source/anchors/iri-root-ca.crt",
                live(&[restart("coreos-update-ca-trust")]),
            ),
        ];
        Self {
            files: files
                .map(|(path, rule)| (path.to_owned(), FileRule { glob: None, rule }))
                .into(),
            units: [(
                "iri-registry.service".to_owned(),
                live(&[restart("iri-registry")]),
            )]
            .into(),
        }
    }
}

fn spelt_out(pattern: &str) -> usize {
    pattern.len() - pattern.matches(['*', '?']).count()
}

fn check_unit_pattern(name: &str) -> Result<()> {
    if !is_glob(name) {
        return paths::check_unit_name(name);
    }

    let example = name.replace(['*', '?'], "x");
    ensure!(
        paths::check_unit_name(&example).is_ok() && glob::Pattern::new(name).is_ok(),
        "{name:?} is not a glob of units; use * and ?, and end in a type, as in backup-*.timer"
    );
    Ok(())
}

fn rule(actions: &[Action]) -> Result<Rule> {
    ensure!(
        !actions.is_empty(),
        "the list is empty; write `type: None` for no action"
    );

    let mut rule = Rule::live(&[]);
    for action in actions {
        match action.kind {
            ActionKind::Reboot | ActionKind::None if actions.len() > 1 => {
                bail!("{:?} must stand alone; remove the others", action.kind)
            }
            ActionKind::Reboot => rule.disruption = Disruption::Reboot,
            ActionKind::Drain => rule.disruption = Disruption::Drain,
            ActionKind::Reload => {
                let unit = unit_name(action.reload.as_ref(), "reload")?;
                rule.steps.push(Step::Reload(unit));
            }
            ActionKind::Restart => {
                let unit = unit_name(action.restart.as_ref(), "restart")?;
                rule.steps.push(Step::Restart(unit));
            }
            ActionKind::Start => {
                let unit = unit_name(action.start.as_ref(), "start")?;
                rule.steps.push(Step::Start(unit));
            }
            ActionKind::Stop => {
                let unit = unit_name(action.stop.as_ref(), "stop")?;
                rule.steps.push(Step::Stop(unit));
            }
            ActionKind::DaemonReload => rule.steps.push(Step::DaemonReload),
            ActionKind::None => {}
        }
    }

    Ok(rule)
}

fn unit_name(service: Option<&Service>, field: &str) -> Result<String> {
    let Some(service) = service else {
        bail!("{field}.serviceName is missing; name the unit");
    };

    let name = &service.service_name;
    paths::check_unit_name(name).with_context(|| format!("{field}.serviceName"))?;
    Ok(name.clone())
}
