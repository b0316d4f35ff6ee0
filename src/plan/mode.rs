//! Who changes nodes.

use crate::api::settings::Mode;

#[derive(Clone, Debug, PartialEq)]
pub enum Mco {
    Absent,
    Present {
        evidence: String,
        /// The OS image of the cluster's release.
        base: Option<String>,
    },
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
    /// The API server has not said whether there is an MCO.
    Undecided,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModeChoice {
    pub updater: NodeUpdater,
    pub why: String,
    pub release_base: Option<String>,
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
}

pub fn choose(mode: Mode, mco: &Mco) -> ModeChoice {
    let (driver, why) = match (mode, mco) {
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
                "a live Machine Config Operator (MCO) owns the nodes and pools, so laminate writes to neither: {evidence}"
            ),
        ),
        (Mode::DaemonSet, Mco::Present { evidence, .. }) => (
            NodeUpdater::Nobody,
            format!(
                "mode DaemonSet would fight the live Machine Config Operator (MCO): {evidence}; \
                 run `laminate install --mode MachineConfig`, or remove the MCO"
            ),
        ),
        (_, Mco::Unknown(error)) => (
            NodeUpdater::Undecided,
            format!(
                "laminate cannot tell yet whether a Machine Config Operator (MCO) runs here: {error}"
            ),
        ),
    };
    let release_base = match mco {
        Mco::Present { base, .. } => base.clone(),
        Mco::Absent | Mco::Unknown(_) => None,
    };
    ModeChoice {
        updater: driver,
        why,
        release_base,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemon_drives_only_where_the_mco_is_known_to_be_absent() {
        let present = Mco::Present {
            evidence: String::new(),
            base: None,
        };
        let drivers = |mode| {
            [&Mco::Absent, &present, &Mco::Unknown(String::new())]
                .map(|mco| choose(mode, mco).updater)
        };
        assert_eq!(
            drivers(Mode::DaemonSet),
            [
                NodeUpdater::Daemon,
                NodeUpdater::Nobody,
                NodeUpdater::Undecided
            ]
        );
        assert_eq!(
            drivers(Mode::DaemonSetFallback),
            [
                NodeUpdater::Daemon,
                NodeUpdater::Mco,
                NodeUpdater::Undecided
            ]
        );
        assert_eq!(drivers(Mode::MachineConfig), [NodeUpdater::Mco; 3]);
    }
}
