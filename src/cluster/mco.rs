//! Whether a Machine Config Operator runs here, and so who changes nodes.

use futures::future::join_all;
use serde_json::Value;

use crate::api::describe;
use crate::cluster::{Cluster, refusal};
use crate::plan::mode::Mco;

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
    Marker {
        group: "apps",
        kind: "DaemonSet",
        namespace: Some(MCO_NAMESPACE),
        name: "machine-config-daemon",
    },
    Marker {
        group: "coordination.k8s.io",
        kind: "Lease",
        namespace: Some(MCO_NAMESPACE),
        name: "machine-config",
    },
    Marker {
        group: "coordination.k8s.io",
        kind: "Lease",
        namespace: Some(MCO_NAMESPACE),
        name: "machine-config-controller",
    },
    Marker {
        group: "config.openshift.io",
        kind: "ClusterOperator",
        namespace: None,
        name: "machine-config",
    },
];
const CONTROLLER_CONFIG: Marker = Marker {
    group: MCO_GROUP,
    kind: "ControllerConfig",
    namespace: None,
    name: "machine-config-controller",
};
const OS_IMAGE_STREAM: Marker = Marker {
    group: MCO_GROUP,
    kind: "OSImageStream",
    namespace: None,
    name: "cluster",
};

pub async fn look(cluster: &Cluster) -> Mco {
    let answers = join_all(MARKERS.iter().map(|marker| marker.get(cluster))).await;
    let evidence = MARKERS
        .iter()
        .zip(&answers)
        .find_map(|(marker, answer)| match answer {
            Ok(Some(_)) => Some(format!("{} exists", marker.describe())),
            Err(error) if refusal(error) == Some(403) => {
                Some(format!("laminate may not look for {}", marker.describe()))
            }
            _ => None,
        });
    let controller_config = answers
        .first()
        .and_then(|answer| answer.as_ref().ok()?.clone());
    let failed = |error: &kube::Error| refusal(error) != Some(403);
    // Half an answer could name the wrong base, and so reboot the pool.
    if let Some(error) = answers.into_iter().filter_map(Result::err).find(failed) {
        return Mco::Unknown(describe(&error.into()));
    }
    let Some(evidence) = evidence else {
        return Mco::Absent;
    };
    match OS_IMAGE_STREAM.get(cluster).await {
        Err(error) if failed(&error) => Mco::Unknown(describe(&error.into())),
        stream => Mco::Present {
            evidence,
            base: release_base(stream.ok().flatten(), controller_config),
        },
    }
}

fn release_base(stream: Option<Value>, controller_config: Option<Value>) -> Option<String> {
    let from_stream = stream.and_then(|stream| {
        let status = stream.get("status")?;
        let streams = status.get("availableStreams")?.as_array()?;
        streams
            .iter()
            .find(|entry| entry.get("name") == status.get("defaultStream"))?
            .get("osImage")
            .cloned()
    });
    let image = from_stream.or_else(|| {
        controller_config?
            .pointer("/spec/baseOSContainerImage")
            .cloned()
    })?;
    image
        .as_str()
        .filter(|image| !image.is_empty())
        .map(str::to_owned)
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
    fn the_default_stream_wins_over_the_controller_config() {
        let streams =
            json!([{"name": "rhel-9", "osImage": "nine"}, {"name": "rhel-10", "osImage": "ten"}]);
        let stream = json!({"status": {"defaultStream": "rhel-10", "availableStreams": streams}});
        let config = json!({"spec": {"baseOSContainerImage": "old"}});
        assert_eq!(
            release_base(Some(stream), Some(config.clone())).as_deref(),
            Some("ten")
        );
        assert_eq!(
            release_base(Some(json!({})), Some(config)).as_deref(),
            Some("old")
        );
        assert_eq!(release_base(None, None), None);
    }
}
