//! The signs of a Machine Config Operator (MCO) → who changes nodes.
//!
//! `cluster::mco` looks for the signs. A wrong answer either way reboots a pool, since an image for
//! the MCO has no configs in it. So a lookup that fails decides nothing.

use super::release::Release;
use crate::api::revision::ImageMode;
use crate::api::settings::Mode;

/// The API server's answer for one object that only an MCO makes.
#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    /// Its kind and name.
    pub object: String,
    pub answer: Answer,
    /// Whether it may name the release's OS image.
    pub names_base: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// With the OS images that it names.
    Exists(Option<Release>),
    Absent,
    Forbidden,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mco {
    Absent,
    Present {
        evidence: String,
        release: Release,
    },
    /// laminate may not read this object.
    Forbidden(String),
    /// The API server did not say.
    Unknown(String),
}

/// Who changes nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeUpdater {
    Daemon,
    Mco,
    /// It is not safe for anyone to.
    Nobody,
    /// It is not known whether there is an MCO.
    Undecided,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModeChoice {
    pub updater: NodeUpdater,
    pub why: String,
    pub release: Release,
}

impl Mco {
    /// Of two lookups that name a base, the first wins.
    pub fn from_lookups(lookups: &[Lookup]) -> Self {
        for lookup in lookups {
            if let Answer::Failed(error) = &lookup.answer {
                return Self::Unknown(error.clone());
            }
        }

        // One sign is proof, but half an answer could name the wrong base.
        let found = lookups
            .iter()
            .find(|lookup| matches!(lookup.answer, Answer::Exists(_)));
        let is_needed = |lookup: &&Lookup| found.is_none() || lookup.names_base;
        let mut needed = lookups.iter().filter(is_needed);
        if let Some(lookup) = needed.find(|lookup| lookup.answer == Answer::Forbidden) {
            return Self::Forbidden(lookup.object.clone());
        }

        let Some(found) = found else {
            return Self::Absent;
        };
        let release = lookups.iter().find_map(|lookup| match &lookup.answer {
            Answer::Exists(release) => release.clone(),
            _ => None,
        });

        Self::Present {
            evidence: format!("{} exists", found.object),
            release: release.unwrap_or_default(),
        }
    }
}

impl NodeUpdater {
    /// As `status.mode` shows it.
    pub fn mode(self) -> &'static str {
        match self {
            Self::Daemon => "DaemonSet",
            Self::Mco => "MachineConfig",
            Self::Nobody => "Refused",
            Self::Undecided => "Undecided",
        }
    }

    /// The kind of image that it takes. `None` if no node is changed.
    pub fn image_mode(self) -> Option<ImageMode> {
        match self {
            Self::Daemon => Some(ImageMode::DaemonSet),
            Self::Mco => Some(ImageMode::MachineConfig),
            Self::Nobody | Self::Undecided => None,
        }
    }
}

impl ModeChoice {
    /// An outage leaves the last answer standing: nothing can be written during one anyway.
    pub fn after(&self, setting: Mode, mco: &Mco) -> Self {
        if matches!(mco, Mco::Unknown(_)) && self.updater != NodeUpdater::Undecided {
            return self.clone();
        }

        choose(setting, mco)
    }
}

pub fn choose(setting: Mode, mco: &Mco) -> ModeChoice {
    const CANNOT_TELL: &str =
        "laminate cannot tell whether a Machine Config Operator (MCO) runs here";

    let (updater, why) = match (setting, mco) {
        (_, Mco::Unknown(error)) => (NodeUpdater::Undecided, format!("{CANNOT_TELL}: {error}")),
        (_, Mco::Forbidden(object)) => (
            NodeUpdater::Undecided,
            format!(
                "{CANNOT_TELL}: it may not get {object}; run `laminate install` to restore its \
                 ClusterRole"
            ),
        ),
        (Mode::MachineConfig, _) => (
            NodeUpdater::Mco,
            "the settings ask for mode MachineConfig".to_owned(),
        ),
        (Mode::DaemonSet, Mco::Absent) => (
            NodeUpdater::Daemon,
            "the settings ask for mode DaemonSet".to_owned(),
        ),
        (Mode::DaemonSetFallback, Mco::Absent) => (
            NodeUpdater::Daemon,
            "no Machine Config Operator was found".to_owned(),
        ),
        (Mode::DaemonSetFallback, Mco::Present { evidence, .. }) => (
            NodeUpdater::Mco,
            format!(
                "a live Machine Config Operator (MCO) owns the nodes and pools, so laminate \
                 writes to neither: {evidence}"
            ),
        ),
        (Mode::DaemonSet, Mco::Present { evidence, .. }) => (
            NodeUpdater::Nobody,
            format!(
                "mode DaemonSet would fight the live Machine Config Operator (MCO): {evidence}; \
                 run `laminate install --mode MachineConfig`, or remove the MCO"
            ),
        ),
    };

    let release = match mco {
        Mco::Present { release, .. } => release.clone(),
        _ => Release::default(),
    };

    ModeChoice {
        updater,
        why,
        release,
    }
}

#[cfg(test)]
mod tests {
    use super::NodeUpdater::{Daemon, Nobody, Undecided};
    use super::*;

    fn mco(config: Answer, lease: Answer) -> Mco {
        let lookup = |object: &str, answer, names_base| Lookup {
            object: object.into(),
            answer,
            names_base,
        };

        Mco::from_lookups(&[
            lookup("config", config, true),
            lookup("lease", lease, false),
        ])
    }

    #[test]
    fn the_daemon_acts_only_where_the_mco_is_known_to_be_absent() {
        let answers = [
            Answer::Absent,
            Answer::Exists(None),
            Answer::Forbidden,
            Answer::Failed("down".into()),
        ];
        let updaters = |mode| {
            answers
                .clone()
                .map(|lease| choose(mode, &mco(Answer::Absent, lease)).updater)
        };
        let by_mco = NodeUpdater::Mco;

        assert_eq!(
            updaters(Mode::DaemonSet),
            [Daemon, Nobody, Undecided, Undecided]
        );
        assert_eq!(
            updaters(Mode::DaemonSetFallback),
            [Daemon, by_mco, Undecided, Undecided]
        );
        assert_eq!(
            updaters(Mode::MachineConfig),
            [by_mco, by_mco, Undecided, Undecided]
        );
    }

    #[test]
    fn a_refused_lookup_stops_the_daemon_and_names_the_permission_but_an_outage_does_not() {
        let setting = Mode::DaemonSetFallback;
        let before = choose(setting, &Mco::Absent);

        let refused = before.after(setting, &mco(Answer::Absent, Answer::Forbidden));
        assert_eq!(refused.updater, Undecided);
        assert!(refused.why.contains("may not get lease"), "{}", refused.why);

        assert_eq!(before.after(setting, &Mco::Unknown("down".into())), before);
    }

    #[test]
    fn one_sign_is_proof_unless_the_base_is_hidden() {
        let release = Release {
            default: Some("os".into()),
            ..Release::default()
        };
        let named = Answer::Exists(Some(release.clone()));

        let present = Mco::Present {
            evidence: "config exists".into(),
            release,
        };
        assert_eq!(mco(named, Answer::Forbidden), present);
        assert_eq!(
            mco(Answer::Forbidden, Answer::Exists(None)),
            Mco::Forbidden("config".into())
        );
    }
}
