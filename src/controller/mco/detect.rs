//! Whether a Machine Config Operator runs here, and so who changes nodes.

use futures::future::join_all;
use serde_json::Value;

use crate::api::describe;
use crate::api::settings::Mode;
use crate::cluster::{Cluster, refusal};

const MCO_NAMESPACE: &str = "openshift-machine-config-operator";
const MCO_GROUP: &str = "machineconfiguration.openshift.io";

/// A cluster object, by the parts of its URL.
struct Marker {
    group: &'static str,
    kind: &'static str,
    namespace: Option<&'static str>,
    name: &'static str,
}

/// Objects that only the MCO makes. Its CRDs and annotations prove nothing: laminate has those too.
const MARKERS: [Marker; 5] = [
    CONTROLLER_CONFIG,
    Marker { group: "apps", kind: "DaemonSet", namespace: Some(MCO_NAMESPACE), name: "machine-config-daemon" },
    Marker { group: "coordination.k8s.io", kind: "Lease", namespace: Some(MCO_NAMESPACE), name: "machine-config" },
    Marker {
        group: "coordination.k8s.io",
        kind: "Lease",
        namespace: Some(MCO_NAMESPACE),
        name: "machine-config-controller",
    },
    Marker { group: "config.openshift.io", kind: "ClusterOperator", namespace: None, name: "machine-config" },
];
const CONTROLLER_CONFIG: Marker =
    Marker { group: MCO_GROUP, kind: "ControllerConfig", namespace: None, name: "machine-config-controller" };
const OS_IMAGE_STREAM: Marker = Marker { group: MCO_GROUP, kind: "OSImageStream", namespace: None, name: "cluster" };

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
pub enum Driver {
    Daemon,
    Mco,
    /// It is not safe for anyone to.
    Nobody,
    /// The API server has not said whether there is an MCO.
    Undecided,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub driver: Driver,
    pub why: String,
    pub release_base: Option<String>,
}

impl Driver {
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

pub fn choose(mode: Mode, mco: &Mco) -> Choice {
    let (driver, why) = match (mode, mco) {
        (Mode::MachineConfig, _) => (Driver::Mco, "the settings ask for mode MachineConfig".to_owned()),
        (Mode::DaemonSet, Mco::Absent) => (Driver::Daemon, "the settings ask for mode DaemonSet".to_owned()),
        (Mode::DaemonSetFallback, Mco::Absent) => (Driver::Daemon, "no Machine Config Operator was found".to_owned()),
        (Mode::DaemonSetFallback, Mco::Present { evidence, .. }) => (
            Driver::Mco,
            format!(
                "a live Machine Config Operator (MCO) owns the nodes and pools, so laminate writes to neither: {evidence}"
            ),
        ),
        (Mode::DaemonSet, Mco::Present { evidence, .. }) => (
            Driver::Nobody,
            format!(
                "mode DaemonSet would fight the live Machine Config Operator (MCO): {evidence}; \
                 run `laminate install --mode MachineConfig`, or remove the MCO"
            ),
        ),
        (_, Mco::Unknown(error)) => (
            Driver::Undecided,
            format!("laminate cannot tell yet whether a Machine Config Operator (MCO) runs here: {error}"),
        ),
    };
    let release_base = match mco {
        Mco::Present { base, .. } => base.clone(),
        Mco::Absent | Mco::Unknown(_) => None,
    };
    Choice { driver, why, release_base }
}

pub async fn look(cluster: &Cluster) -> Mco {
    let answers = join_all(MARKERS.iter().map(|marker| marker.get(cluster))).await;
    let evidence = MARKERS.iter().zip(&answers).find_map(|(marker, answer)| match answer {
        Ok(Some(_)) => Some(format!("{} exists", marker.describe())),
        Err(error) if refusal(error) == Some(403) => Some(format!("laminate may not look for {}", marker.describe())),
        _ => None,
    });
    let controller_config = answers.first().and_then(|answer| answer.as_ref().ok()?.clone());
    let failed = |error: &kube::Error| refusal(error) != Some(403);
    // Half an answer could name the wrong base, and so reboot the pool.
    if let Some(error) = answers.into_iter().filter_map(Result::err).find(failed) {
        return Mco::Unknown(describe(&error.into()));
    }
    let Some(evidence) = evidence else { return Mco::Absent };
    match OS_IMAGE_STREAM.get(cluster).await {
        Err(error) if failed(&error) => Mco::Unknown(describe(&error.into())),
        stream => Mco::Present { evidence, base: release_base(stream.ok().flatten(), controller_config) },
    }
}

fn release_base(stream: Option<Value>, controller_config: Option<Value>) -> Option<String> {
    let from_stream = stream.and_then(|stream| {
        let status = stream.get("status")?;
        let streams = status.get("availableStreams")?.as_array()?;
        streams.iter().find(|entry| entry.get("name") == status.get("defaultStream"))?.get("osImage").cloned()
    });
    let image = from_stream.or_else(|| controller_config?.pointer("/spec/baseOSContainerImage").cloned())?;
    image.as_str().filter(|image| !image.is_empty()).map(str::to_owned)
}

impl Marker {
    async fn get(&self, cluster: &Cluster) -> kube::Result<Option<Value>> {
        let api = cluster.dynamic(&format!("{}/v1", self.group), self.kind, self.namespace);
        // Not `get_opt`: a group that is not served answers 404 without the reason that it expects.
        match api.get(self.name).await {
            Ok(object) => Ok(Some(object.data)),
            Err(error) if refusal(&error) == Some(404) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn describe(&self) -> String {
        match self.namespace {
            Some(namespace) => format!("{} {namespace}/{}", self.kind, self.name),
            None => format!("{} {}", self.kind, self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_daemon_drives_only_where_the_mco_is_known_to_be_absent() {
        let present = Mco::Present { evidence: String::new(), base: None };
        let drivers = |mode| [&Mco::Absent, &present, &Mco::Unknown(String::new())].map(|mco| choose(mode, mco).driver);
        assert_eq!(drivers(Mode::DaemonSet), [Driver::Daemon, Driver::Nobody, Driver::Undecided]);
        assert_eq!(drivers(Mode::DaemonSetFallback), [Driver::Daemon, Driver::Mco, Driver::Undecided]);
        assert_eq!(drivers(Mode::MachineConfig), [Driver::Mco; 3]);
    }

    #[test]
    fn the_default_stream_wins_over_the_controller_config() {
        let streams = json!([{"name": "rhel-9", "osImage": "nine"}, {"name": "rhel-10", "osImage": "ten"}]);
        let stream = json!({"status": {"defaultStream": "rhel-10", "availableStreams": streams}});
        let config = json!({"spec": {"baseOSContainerImage": "old"}});
        assert_eq!(release_base(Some(stream), Some(config.clone())).as_deref(), Some("ten"));
        assert_eq!(release_base(Some(json!({})), Some(config)).as_deref(), Some("old"));
        assert_eq!(release_base(None, None), None);
    }
}
