//! Looking for the signs of a Machine Config Operator. `plan::mode` says what they mean.
//!
//! Its CRDs and annotations prove nothing, since laminate has those too. These objects are its own.

use futures::future::join_all;
use serde_json::Value;

use super::{Cluster, refusal};
use crate::api::describe;
use crate::plan::mode::{Answer, Lookup, Mco};
use crate::plan::release::Release;

const MCO_NAMESPACE: Option<&str> = Some("openshift-machine-config-operator");
const MCO_GROUP: &str = "machineconfiguration.openshift.io";

/// A cluster object, by the parts of its URL.
struct Sign {
    group: &'static str,
    kind: &'static str,
    namespace: Option<&'static str>,
    name: &'static str,
    /// Finds the release's OS images in it.
    release: Option<fn(&Value) -> Release>,
}

const SIGNS: [Sign; 5] = [
    Sign {
        group: MCO_GROUP,
        kind: "ControllerConfig",
        namespace: None,
        name: "machine-config-controller",
        release: Some(of_controller_config),
    },
    Sign {
        group: "apps",
        kind: "DaemonSet",
        namespace: MCO_NAMESPACE,
        name: "machine-config-daemon",
        release: None,
    },
    Sign {
        group: "coordination.k8s.io",
        kind: "Lease",
        namespace: MCO_NAMESPACE,
        name: "machine-config",
        release: None,
    },
    Sign {
        group: "coordination.k8s.io",
        kind: "Lease",
        namespace: MCO_NAMESPACE,
        name: "machine-config-controller",
        release: None,
    },
    Sign {
        group: "config.openshift.io",
        kind: "ClusterOperator",
        namespace: None,
        name: "machine-config",
        release: None,
    },
];

/// Newer releases name their OS image here. It is worth a request only where there is an MCO.
const OS_IMAGE_STREAM: Sign = Sign {
    group: MCO_GROUP,
    kind: "OSImageStream",
    namespace: None,
    name: "cluster",
    release: Some(of_streams),
};

pub async fn look(cluster: &Cluster) -> Mco {
    let mut lookups = join_all(SIGNS.iter().map(|sign| sign.look_up(cluster))).await;

    if matches!(Mco::from_lookups(&lookups), Mco::Present { .. }) {
        lookups.insert(0, OS_IMAGE_STREAM.look_up(cluster).await);
    }

    Mco::from_lookups(&lookups)
}

impl Sign {
    async fn look_up(&self, cluster: &Cluster) -> Lookup {
        let api = cluster.dynamic(&format!("{}/v1", self.group), self.kind, self.namespace);

        // Not `get_opt`: a group that is not served answers 404 without the reason that it expects.
        let answer = match api.get(self.name).await {
            Ok(object) => Answer::Exists(self.release_in(&object.data)),
            Err(error) => match refusal(&error) {
                Some(404) => Answer::Absent,
                Some(403) => Answer::Forbidden,
                _ => Answer::Failed(describe(&error.into())),
            },
        };

        Lookup {
            object: self.title(),
            answer,
            names_base: self.release.is_some(),
        }
    }

    fn release_in(&self, object: &Value) -> Option<Release> {
        let release = self.release?(object);

        release.default.is_some().then_some(release)
    }

    fn title(&self) -> String {
        match self.namespace {
            Some(namespace) => format!("{} {namespace}/{}", self.kind, self.name),
            None => format!("{} {}", self.kind, self.name),
        }
    }
}

fn of_controller_config(config: &Value) -> Release {
    Release {
        default: text(&config["spec"]["baseOSContainerImage"]),
        ..Release::default()
    }
}

fn of_streams(object: &Value) -> Release {
    let status = &object["status"];

    let mut release = Release::default();
    for entry in status["availableStreams"].as_array().into_iter().flatten() {
        release
            .streams
            .extend(text(&entry["name"]).zip(text(&entry["osImage"])));
    }

    let default = text(&status["defaultStream"]).unwrap_or_default();
    release.default = release.streams.get(&default).cloned();
    release
}

fn text(field: &Value) -> Option<String> {
    field
        .as_str()
        .filter(|text| !text.is_empty())
        .map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_base_is_that_of_the_default_stream_or_of_the_controller_config() {
        let streams = json!([
            {"name": "rhel-9", "osImage": "nine"},
            {"name": "rhel-10", "osImage": "ten"},
        ]);
        let stream = json!({"status": {"defaultStream": "rhel-10", "availableStreams": streams}});
        let config = |image| json!({"spec": {"baseOSContainerImage": image}});

        let release = OS_IMAGE_STREAM.release_in(&stream).unwrap();
        assert_eq!(release.default.unwrap(), "ten");
        assert_eq!(release.streams["rhel-9"], "nine");
        assert_eq!(OS_IMAGE_STREAM.release_in(&json!({})), None);
        assert_eq!(of_controller_config(&config("old")).default.unwrap(), "old");
        assert_eq!(SIGNS[0].release_in(&config("")), None);
    }
}
