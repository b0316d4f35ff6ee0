//! Which unit runs the kubelet.
//!
//! In `healthyUnits` and in disruption rules, `kubelet.service` means that unit, whatever a
//! distribution calls it.

use super::health::Units;

pub const KUBELET: &str = "kubelet.service";

/// kubeadm and OpenShift, k3s, RKE2, k0s, and MicroShift.
pub const UNITS: [&str; 8] = [
    KUBELET,
    "k3s.service",
    "k3s-agent.service",
    "rke2-server.service",
    "rke2-agent.service",
    "k0sworker.service",
    "k0scontroller.service",
    "microshift.service",
];

/// The one that runs, else one that is starting, else one that is installed. RKE2 installs two.
pub fn unit(units: &Units) -> Option<&'static str> {
    let known = UNITS
        .into_iter()
        .filter_map(|name| Some((name, units.get(name)?)));
    let installed = known.filter(|(_, state)| state.exists());

    let (name, _) = installed.min_by_key(|(_, state)| match state.active.as_str() {
        "active" => 0,
        "activating" => 1,
        _ => 2,
    })?;
    Some(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::health::tests::units;

    #[test]
    fn each_distributions_kubelet_is_found() {
        for name in UNITS {
            assert_eq!(unit(&units(&[(name, "active", 0)])), Some(name));
        }
    }

    #[test]
    fn a_unit_that_runs_beats_one_that_is_only_installed() {
        let agent = units(&[
            (KUBELET, "inactive", 0),
            ("rke2-server.service", "inactive", 0),
            ("rke2-agent.service", "active", 0),
        ]);
        let crashing = units(&[
            ("k3s.service", "inactive", 0),
            ("k3s-agent.service", "activating", 9),
        ]);

        assert_eq!(unit(&agent), Some("rke2-agent.service"));
        assert_eq!(unit(&crashing), Some("k3s-agent.service"));
        assert_eq!(unit(&units(&[(KUBELET, "not-found", 0)])), None);
    }
}
