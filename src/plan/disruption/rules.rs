//! The rules for live changes: the MCO's defaults, with a pool's own laid over them.
//!
//! A pool's policy is checked once, into [`Rules`]. The parent module looks up each changed path.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::api::disruption::{Action, ActionKind, Disruption, Policy, Service};
use crate::config::paths;
use crate::image::sshd;

pub const REGISTRIES_CONF: &str = "/etc/containers/registries.conf";

/// Something to do once the files are written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Step {
    DaemonReload,
    Reload(String),
    Restart(String),
    /// The defaults name crio and other units that not every host has.
    ReloadIfPresent(String),
    RestartIfPresent(String),
    /// For a unit whose file the change removes or masks, unless the base has another.
    StopIfGone(String),
    /// After an undo, such a unit is back and stopped.
    ReloadOrStartIfPresent(String),
}

impl Step {
    pub fn is_restart(&self) -> bool {
        matches!(self, Self::Restart(_) | Self::RestartIfPresent(_))
    }

    /// This step, with `to` in place of the unit `from`.
    pub fn renamed(mut self, from: &str, to: &str) -> Self {
        if let Self::Reload(unit)
        | Self::ReloadIfPresent(unit)
        | Self::Restart(unit)
        | Self::RestartIfPresent(unit)
        | Self::ReloadOrStartIfPresent(unit)
        | Self::StopIfGone(unit) = &mut self
            && unit == from
        {
            to.clone_into(unit);
        }

        self
    }

    /// This step, for a unit that may be gone by then.
    pub fn if_present(self) -> Self {
        match self {
            Self::Reload(unit) => Self::ReloadOrStartIfPresent(unit),
            Self::Restart(unit) => Self::RestartIfPresent(unit),
            other => other,
        }
    }

    pub fn unit(&self) -> Option<&str> {
        match self {
            Self::DaemonReload => None,
            Self::Reload(unit)
            | Self::ReloadIfPresent(unit)
            | Self::Restart(unit)
            | Self::RestartIfPresent(unit)
            | Self::ReloadOrStartIfPresent(unit)
            | Self::StopIfGone(unit) => Some(unit),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub disruption: Disruption,
    pub steps: Vec<Step>,
    /// Drains too, unless the change to `registries.conf` is safe.
    pub drains_if_unsafe: bool,
}

impl Rule {
    fn live(steps: &[Step]) -> Self {
        Self {
            disruption: Disruption::Live,
            steps: steps.to_vec(),
            drains_if_unsafe: false,
        }
    }
}

pub struct Rules {
    pub files: BTreeMap<String, Rule>,
    pub units: BTreeMap<String, Rule>,
    pub ssh: Rule,
}

impl Rules {
    pub fn new(policy: &Policy) -> Result<Self> {
        let mut rules = Self::defaults();

        for (index, file) in policy.files.iter().enumerate() {
            let place = |field: &str| format!("spec.disruption.files[{index}].{field}");
            let path = if file.path == "/" {
                String::new()
            } else {
                paths::clean(&file.path).with_context(|| place("path"))?
            };
            let rule = rule(&file.actions).with_context(|| place("actions"))?;
            rules.files.insert(path, rule);
        }

        for (index, unit) in policy.units.iter().enumerate() {
            let place = |field: &str| format!("spec.disruption.units[{index}].{field}");
            paths::check_unit_name(&unit.name).with_context(|| place("name"))?;
            let rule = rule(&unit.actions).with_context(|| place("actions"))?;
            rules.units.insert(unit.name.clone(), rule);
        }

        if let Some(ssh) = &policy.sshkey {
            rules.ssh = rule(&ssh.actions).context("spec.disruption.sshkey.actions")?;
        }

        Ok(rules)
    }

    /// Malformed rules, which the controller reports, cover nothing.
    pub fn or_defaults(policy: &Policy) -> Self {
        Self::new(policy).unwrap_or_else(|_| Self::defaults())
    }

    /// The rule with the longest path that is one of `names`, or a directory above it.
    pub fn for_file(&self, names: &[&str]) -> Option<&Rule> {
        let distance = |path: &str| {
            let beneath = names.iter().filter(|name| paths::within(name, path));
            beneath.map(|name| name.len() - path.len()).min()
        };

        let covering = self
            .files
            .iter()
            .filter_map(|(path, rule)| Some((distance(path)?, rule)));
        let (_, nearest) = covering.min_by_key(|(distance, _)| *distance)?;
        Some(nearest)
    }

    fn defaults() -> Self {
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
            files: files.map(|(path, rule)| (path.to_owned(), rule)).into(),
            units: [(
                "iri-registry.service".to_owned(),
                live(&[restart("iri-registry")]),
            )]
            .into(),
            ssh: live(&[]),
        }
    }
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

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::DaemonReload => f.write_str("daemon-reload"),
            Self::Reload(unit) | Self::ReloadIfPresent(unit) => write!(f, "reload {unit}"),
            Self::Restart(unit) | Self::RestartIfPresent(unit) => write!(f, "restart {unit}"),
            Self::ReloadOrStartIfPresent(unit) => write!(f, "reload or start {unit}"),
            Self::StopIfGone(unit) => write!(f, "stop {unit} if it is gone"),
        }
    }
}
