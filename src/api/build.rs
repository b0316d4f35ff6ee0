//! BuildConfig and Build, in the schema of `build.openshift.io/v1`.

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::stream::{self, items, text};

/// Label and annotation on a Build, with its BuildConfig's name. The label may be cut short.
pub const CONFIG_NAME: &str = "openshift.io/build-config.name";
pub const NUMBER: &str = "openshift.io/build.number";
/// Annotation with the hash of all that went into a Build.
pub const INPUTS: &str = "laminate.dev/inputs";
/// Annotation on a Build that laminate started by itself.
pub const AUTOMATIC: &str = "laminate.dev/automatic";
/// Annotation on an automatic Build: which try at its inputs it is.
pub const TRY: &str = "laminate.dev/try";
pub const ARCHITECTURES: &str = "laminate.dev/architectures";
/// Annotation on a Build that was started by hand: the version of the config layer at that time.
pub const LAYER_VERSION: &str = "laminate.dev/layer-version";
/// Annotation with what became of a finished Build: `accepted`, `unchanged` or `superseded`.
pub const VERDICT: &str = "laminate.dev/verdict";

#[derive(Clone, Debug, PartialEq)]
pub struct BuildConfig(pub DynamicObject);

#[derive(Clone, Debug, PartialEq)]
pub struct Build(pub DynamicObject);

/// A Secret or ConfigMap that a build's steps can read, and that stays out of its layers.
#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub is_secret: bool,
    pub source: String,
    pub path: String,
}

/// The BuildConfig that feeds the stream with this suffix.
pub fn config_name(pool: &str, suffix: &str) -> String {
    stream::name(pool, &format!("build-{suffix}"))
}

impl BuildConfig {
    pub fn dockerfile(&self) -> &str {
        text(&self.0.data["spec"]["source"]["dockerfile"])
    }

    pub fn strategy(&self) -> &Value {
        &self.0.data["spec"]["strategy"]["dockerStrategy"]
    }

    /// The first field that is set and that only OpenShift's builder understands.
    pub fn foreign_field(&self) -> Option<&'static str> {
        let (source, is_set) = (&self.0.data["spec"]["source"], |value: &Value| {
            value.is_object() || items(value).next().is_some()
        });
        [
            ("spec.source.git", is_set(&source["git"])),
            ("spec.source.secrets", is_set(&source["secrets"])),
            ("spec.source.configMaps", is_set(&source["configMaps"])),
            ("spec.source.images", items(&source["images"]).count() > 1),
            (
                "spec.strategy.dockerStrategy.env",
                is_set(&self.strategy()["env"]),
            ),
        ]
        .into_iter()
        .find_map(|(field, is_set)| is_set.then_some(field))
    }

    pub fn last_version(&self) -> u64 {
        self.0.data["status"]["lastVersion"].as_u64().unwrap_or(0)
    }

    /// The Build that OpenShift would make of this and a BuildRequest.
    pub fn instantiate(&self, number: u64, request: &Value) -> Value {
        let (name, spec) = (self.0.name_any(), &self.0.data["spec"]);
        let mut strategy = self.strategy().as_object().cloned().unwrap_or_default();
        let options = &request["dockerStrategyOptions"];
        let asked = || items(&options["buildArgs"]);
        let kept = items(&self.strategy()["buildArgs"])
            .filter(|own| asked().all(|argument| argument["name"] != own["name"]));
        let arguments: Vec<&Value> = kept.chain(asked()).collect();
        strategy
            .extend((!arguments.is_empty()).then(|| ("buildArgs".to_owned(), json!(arguments))));
        strategy.extend(
            options["noCache"]
                .as_bool()
                .map(|no_cache| ("noCache".to_owned(), json!(no_cache))),
        );

        let mut labels = self.0.labels().clone();
        labels.insert(
            CONFIG_NAME.to_owned(),
            format!("{name:.63}")
                .trim_end_matches(['-', '.'])
                .to_owned(),
        );
        let mut annotations = request["metadata"]["annotations"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        annotations.extend([
            (CONFIG_NAME.to_owned(), json!(name)),
            (NUMBER.to_owned(), json!(number.to_string())),
        ]);
        let api_version = self
            .0
            .types
            .as_ref()
            .map(|types| types.api_version.as_str());
        let owner = json!({"apiVersion": api_version, "kind": "BuildConfig", "name": name, "uid": self.0.uid(), "controller": true});
        json!({
            "apiVersion": api_version,
            "kind": "Build",
            "metadata": {"name": format!("{name}-{number}"), "labels": labels, "annotations": annotations, "ownerReferences": [owner]},
            "spec": {
                "source": spec["source"],
                "strategy": {"type": "Docker", "dockerStrategy": strategy},
                "output": spec["output"],
                "resources": spec["resources"],
                "nodeSelector": spec["nodeSelector"],
                "completionDeadlineSeconds": spec["completionDeadlineSeconds"],
                "triggeredBy": request["triggeredBy"],
            },
            "status": {"phase": "New", "config": {"kind": "BuildConfig", "namespace": self.0.namespace(), "name": name}},
        })
    }
}

impl Build {
    pub fn name(&self) -> String {
        self.0.name_any()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0.annotations().get(key).map(String::as_str)
    }

    pub fn number(&self) -> u64 {
        self.annotation(NUMBER)
            .and_then(|number| number.parse().ok())
            .unwrap_or(0)
    }

    pub fn tries(&self) -> u32 {
        self.annotation(TRY)
            .and_then(|tries| tries.parse::<u16>().ok())
            .map_or(1, u32::from)
    }

    pub fn spec(&self) -> &Value {
        &self.0.data["spec"]
    }

    pub fn status(&self, field: &str) -> &Value {
        &self.0.data["status"][field]
    }

    pub fn phase(&self) -> &str {
        self.status("phase").as_str().unwrap_or("New")
    }

    pub fn is_finished(&self) -> bool {
        !matches!(self.phase(), "New" | "Pending" | "Running")
    }

    pub fn time(&self, field: &str) -> Option<Timestamp> {
        text(self.status(field)).parse().ok()
    }

    /// The digest that it pushed, if it says.
    pub fn digest(&self) -> Option<&str> {
        self.status("output")["to"]["imageDigest"].as_str()
    }

    /// Whether the same build might succeed if it is tried again.
    pub fn may_pass(&self) -> bool {
        const PASSING: [&str; 9] = [
            "BuildPodDeleted",
            "BuildPodEvicted",
            "BuildPodUnschedulable",
            "CannotCreateBuildPod",
            "FetchImageContentFailed",
            "MissingInput",
            "MissingPushSecret",
            "PullBuilderImageFailed",
            "PushImageToRegistryFailed",
        ];
        PASSING.contains(&text(self.status("reason")))
    }

    /// How it ended badly, for a pool's condition.
    pub fn failure(&self) -> String {
        let said = [
            self.status("reason"),
            self.status("message"),
            self.status("logSnippet"),
        ]
        .map(text);
        let said: Vec<&str> = said.into_iter().filter(|part| !part.is_empty()).collect();
        format!(
            "Build {} ended as {}: {}",
            self.name(),
            self.phase(),
            said.join(": ")
        )
    }

    pub fn arguments(&self) -> Vec<String> {
        let arguments = items(&self.spec()["strategy"]["dockerStrategy"]["buildArgs"]);
        arguments
            .map(|argument| format!("{}={}", text(&argument["name"]), text(&argument["value"])))
            .collect()
    }

    pub fn volumes(&self) -> Vec<Volume> {
        let mut volumes = Vec::new();
        for volume in items(&self.spec()["strategy"]["dockerStrategy"]["volumes"]) {
            let secret = volume["source"]["secret"]["secretName"].as_str();
            let source = secret.unwrap_or(text(&volume["source"]["configMap"]["name"]));
            let mounts =
                items(&volume["mounts"]).map(|mount| text(&mount["destinationPath"]).to_owned());
            volumes.extend(mounts.map(|path| Volume {
                is_secret: secret.is_some(),
                source: source.to_owned(),
                path,
            }));
        }
        volumes
    }
}

impl Volume {
    pub fn to_json(&self) -> Value {
        let source = match self.is_secret {
            true => json!({"type": "Secret", "secret": {"secretName": self.source}}),
            false => json!({"type": "ConfigMap", "configMap": {"name": self.source}}),
        };
        let name = format!("v-{:.12}", super::sha256_hex(self.path.as_bytes()));
        json!({"name": name, "source": source, "mounts": [{"destinationPath": self.path}]})
    }
}
