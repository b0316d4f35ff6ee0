//! BuildConfig and Build, in the schema of `build.openshift.io/v1`: the fields that laminate uses.
//!
//! Every write is a merge patch, and a new Build copies its BuildConfig's JSON, so the fields that
//! are not listed here survive.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::parsed::{field_or_default, or_empty};
use super::{names, stream};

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
/// Annotation on a Build that runs without the registry's layer cache, with the registry's words.
pub const CACHE_REFUSED: &str = "laminate.dev/cache-refused";
/// Annotation on a Build, with a fingerprint of the ConfigMaps that it mounts.
pub const VOLUMES: &str = "laminate.dev/volumes";
/// Annotation on a Build that was started by hand: the version of the config layer at that time.
pub const LAYER_VERSION: &str = "laminate.dev/layer-version";
/// Annotation with the [`Verdict`] on a finished Build.
pub const VERDICT: &str = "laminate.dev/verdict";

/// The reasons for which the same build might succeed if it is tried again.
const PASSING_REASONS: [&str; 9] = [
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

/// Whose kinds the streams and builds are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// Its own controllers run each Build at once, and import each tag.
    OpenShift,
    /// laminate's CRDs, on which nothing acts but laminate.
    Crd,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BuildConfig {
    pub api_version: String,
    pub metadata: ObjectMeta,
    pub spec: BuildSpec,
    /// The spec as it is stored, for copying and hashing.
    pub raw_spec: Value,
    pub last_version: u64,
    /// Why `spec` cannot be read. It then looks empty, and must not be taken for that.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Build {
    pub metadata: ObjectMeta,
    pub spec: BuildSpec,
    pub status: BuildStatus,
}

/// The part of the spec that both kinds have.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildSpec {
    #[serde(deserialize_with = "or_empty")]
    source: Source,
    #[serde(deserialize_with = "or_empty")]
    strategy: Strategy,
    #[serde(deserialize_with = "or_empty")]
    output: Output,
    /// Passed to the build's pod as they are.
    #[serde(deserialize_with = "or_empty")]
    pub resources: Map<String, Value>,
    pub node_selector: Option<BTreeMap<String, String>>,
    pub completion_deadline_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    #[serde(deserialize_with = "or_empty")]
    dockerfile: String,
    git: Option<Value>,
    #[serde(deserialize_with = "or_empty")]
    secrets: Vec<Value>,
    #[serde(deserialize_with = "or_empty")]
    config_maps: Vec<Value>,
    #[serde(deserialize_with = "or_empty")]
    images: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    #[serde(deserialize_with = "or_empty")]
    docker_strategy: DockerStrategy,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerStrategy {
    #[serde(deserialize_with = "or_empty")]
    build_args: Vec<BuildArg>,
    no_cache: Option<bool>,
    #[serde(deserialize_with = "or_empty")]
    volumes: Vec<StrategyVolume>,
    #[serde(deserialize_with = "or_empty")]
    env: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BuildArg {
    pub name: String,
    #[serde(deserialize_with = "or_empty")]
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct StrategyVolume {
    source: VolumeSource,
    #[serde(deserialize_with = "or_empty")]
    mounts: Vec<VolumeMount>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSource {
    secret: Option<Named>,
    config_map: Option<Named>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    destination_path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Named {
    #[serde(alias = "secretName")]
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Output {
    to: Option<OutputImage>,
}

/// A spec has the name, and a status the digest.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OutputImage {
    name: String,
    image_digest: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigStatus {
    last_version: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildStatus {
    pub phase: Phase,
    /// Whether someone has asked for it to be cancelled.
    pub cancelled: bool,
    pub reason: String,
    pub message: String,
    pub log_snippet: String,
    pub start_timestamp: Option<Timestamp>,
    pub completion_timestamp: Option<Timestamp>,
    /// In nanoseconds.
    pub duration: u64,
    /// Empty until it has started.
    pub output_docker_image_reference: String,
    #[serde(deserialize_with = "or_empty")]
    output: Output,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    New,
    Pending,
    Running,
    Complete,
    Failed,
    Cancelled,
    #[serde(other)]
    Error,
}

/// What became of a finished Build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Its image is now the result of its inputs.
    Accepted,
    /// Its files are those of the result so far, which stays.
    Unchanged,
    /// It says nothing about its inputs.
    Superseded,
}

/// What is asked of a BuildConfig for one Build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildRequest {
    /// laminate's own say what an image may be used for, so none is taken from a client.
    #[serde(skip)]
    pub annotations: BTreeMap<&'static str, String>,
    /// The pool's `buildContext`, which its BuildConfig does not have.
    #[serde(skip)]
    pub context: Vec<Volume>,
    #[serde(deserialize_with = "or_empty")]
    pub docker_strategy_options: StrategyOptions,
    #[serde(deserialize_with = "or_empty")]
    pub triggered_by: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StrategyOptions {
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub build_args: Vec<BuildArg>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_cache: Option<bool>,
}

/// A Secret or ConfigMap for a build, with where it is mounted or lies in the context.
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

/// Adds these to the context of a Build's `spec.source`.
pub fn add_context(source: &mut Value, context: &[Volume]) {
    for volume in context {
        let (list, field) = if volume.is_secret {
            ("secrets", "secret")
        } else {
            ("configMaps", "configMap")
        };

        let mut entries = source[list].as_array().cloned().unwrap_or_default();
        entries.push(json!({field: {"name": volume.source}, "destinationDir": volume.path}));
        source[list] = json!(entries);
    }
}

impl Platform {
    pub fn resource(self, kind: &str) -> ApiResource {
        let (group, version) = match (self, kind) {
            (Self::Crd, _) => (names::GROUP, "v1alpha1"),
            (Self::OpenShift, "Build" | "BuildConfig") => ("build.openshift.io", "v1"),
            (Self::OpenShift, _) => ("image.openshift.io", "v1"),
        };

        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
    }
}

impl From<DynamicObject> for BuildConfig {
    fn from(mut object: DynamicObject) -> Self {
        let spec = field_or_default::<BuildSpec>(&object, "BuildConfig", "spec");
        let status = field_or_default::<ConfigStatus>(&object, "BuildConfig", "status");

        Self {
            api_version: object.types.unwrap_or_default().api_version,
            metadata: object.metadata,
            problem: spec.as_ref().err().cloned(),
            spec: spec.unwrap_or_default(),
            raw_spec: object
                .data
                .get_mut("spec")
                .map(Value::take)
                .unwrap_or_default(),
            last_version: status.unwrap_or_default().last_version,
        }
    }
}

impl From<DynamicObject> for Build {
    /// One that cannot be read counts as ended, with that for its error.
    fn from(object: DynamicObject) -> Self {
        let spec = field_or_default::<BuildSpec>(&object, "Build", "spec");
        let status = field_or_default::<BuildStatus>(&object, "Build", "status");
        let metadata = object.metadata;

        match (spec, status) {
            (Ok(spec), Ok(status)) => Self {
                metadata,
                spec,
                status,
            },
            (Err(message), _) | (_, Err(message)) => {
                let status = BuildStatus {
                    phase: Phase::Error,
                    message,
                    ..BuildStatus::default()
                };
                Self {
                    metadata,
                    spec: BuildSpec::default(),
                    status,
                }
            }
        }
    }
}

impl BuildSpec {
    pub fn dockerfile(&self) -> &str {
        &self.source.dockerfile
    }

    /// The tag that the build pushes to.
    pub fn output(&self) -> &str {
        self.output.to.as_ref().map_or("", |to| &to.name)
    }

    pub fn options(&self) -> StrategyOptions {
        let strategy = &self.strategy.docker_strategy;

        StrategyOptions {
            build_args: strategy.build_args.clone(),
            no_cache: strategy.no_cache,
        }
    }

    /// One for each mount.
    pub fn volumes(&self) -> Vec<Volume> {
        let mut volumes = Vec::new();

        for StrategyVolume { source, mounts } in &self.strategy.docker_strategy.volumes {
            let object = source.secret.as_ref().or(source.config_map.as_ref());

            volumes.extend(mounts.iter().map(|mount| Volume {
                is_secret: source.secret.is_some(),
                source: object.map(|object| object.name.clone()).unwrap_or_default(),
                path: mount.destination_path.clone(),
            }));
        }

        volumes
    }

    /// What `spec.source` puts into the build's context.
    pub fn context(&self) -> Vec<Volume> {
        let source = |is_secret: bool, field: &str, entry: &Value| Volume {
            is_secret,
            source: entry[field]["name"].as_str().unwrap_or_default().to_owned(),
            path: entry["destinationDir"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
        };

        let config_maps = self.source.config_maps.iter();
        let secrets = self.source.secrets.iter();
        config_maps
            .map(|entry| source(false, "configMap", entry))
            .chain(secrets.map(|entry| source(true, "secret", entry)))
            .collect()
    }

    /// The first field that is set and that only OpenShift's builder understands.
    pub fn foreign_field(&self) -> Option<&'static str> {
        let source = &self.source;
        let fields = [
            ("spec.source.git", source.git.is_some()),
            ("spec.source.secrets", !source.secrets.is_empty()),
            ("spec.source.configMaps", !source.config_maps.is_empty()),
            // The first is laminate's own.
            ("spec.source.images", source.images.len() > 1),
            (
                "spec.strategy.dockerStrategy.env",
                !self.strategy.docker_strategy.env.is_empty(),
            ),
        ];

        fields
            .into_iter()
            .find(|(_, is_set)| *is_set)
            .map(|(field, _)| field)
    }
}

impl BuildConfig {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The Build that OpenShift would make of this and a request.
    pub fn instantiate(&self, number: u64, request: &BuildRequest) -> Value {
        let name = self.name();
        let spec = &self.raw_spec;

        let mut labels = self.metadata.labels.clone().unwrap_or_default();
        let short_name = format!("{name:.63}");
        labels.insert(
            CONFIG_NAME.to_owned(),
            short_name.trim_end_matches(['-', '.']).to_owned(),
        );

        let mut annotations = request.annotations.clone();
        annotations.insert(CONFIG_NAME, name.to_owned());
        annotations.insert(NUMBER, number.to_string());

        let owner = json!({
            "apiVersion": self.api_version,
            "kind": "BuildConfig",
            "name": name,
            "uid": self.metadata.uid,
            "controller": true,
        });

        json!({
            "apiVersion": self.api_version,
            "kind": "Build",
            "metadata": {
                "name": format!("{name}-{number}"),
                "labels": labels,
                "annotations": annotations,
                "ownerReferences": [owner],
            },
            "spec": {
                "source": spec["source"],
                "strategy": {
                    "type": "Docker",
                    "dockerStrategy": self.strategy_with(&request.docker_strategy_options),
                },
                "output": spec["output"],
                "resources": spec["resources"],
                "nodeSelector": spec["nodeSelector"],
                "completionDeadlineSeconds": spec["completionDeadlineSeconds"],
                "triggeredBy": request.triggered_by,
            },
            "status": {
                "phase": Phase::New,
                "config": {
                    "kind": "BuildConfig",
                    "namespace": self.metadata.namespace,
                    "name": name,
                },
            },
        })
    }

    /// `spec.strategy.dockerStrategy` as it is stored.
    pub fn raw_strategy(&self) -> &Value {
        &self.raw_spec["strategy"]["dockerStrategy"]
    }

    fn strategy_with(&self, options: &StrategyOptions) -> Map<String, Value> {
        let mut strategy = self.raw_strategy().as_object().cloned().unwrap_or_default();

        let mut arguments = self.spec.options().build_args;
        arguments.retain(|own| {
            options
                .build_args
                .iter()
                .all(|asked| asked.name != own.name)
        });
        arguments.extend(options.build_args.clone());

        if !options.build_args.is_empty() {
            strategy.insert("buildArgs".to_owned(), json!(arguments));
        }
        if let Some(no_cache) = options.no_cache {
            strategy.insert("noCache".to_owned(), json!(no_cache));
        }

        strategy
    }
}

impl Build {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        names::annotation(&self.metadata, key)
    }

    pub fn number(&self) -> u64 {
        let number = self
            .annotation(NUMBER)
            .and_then(|number| number.parse().ok());

        number.unwrap_or(0)
    }

    pub fn tries(&self) -> u32 {
        let tries = self
            .annotation(TRY)
            .and_then(|tries| tries.parse::<u16>().ok());

        tries.map_or(1, u32::from)
    }

    /// Whether laminate started it, and not a person.
    pub fn is_automatic(&self) -> bool {
        self.annotation(AUTOMATIC).is_some()
    }

    pub fn verdict(&self) -> Option<Verdict> {
        let verdict = self.annotation(VERDICT)?;
        let known = [Verdict::Unchanged, Verdict::Superseded]
            .into_iter()
            .find(|known| known.as_str() == verdict);

        Some(known.unwrap_or(Verdict::Accepted))
    }

    pub fn phase(&self) -> Phase {
        self.status.phase
    }

    pub fn is_finished(&self) -> bool {
        !matches!(self.phase(), Phase::New | Phase::Pending | Phase::Running)
    }

    /// Whether it has ended with no image.
    pub fn has_failed(&self) -> bool {
        self.is_finished() && self.phase() != Phase::Complete
    }

    /// The digest that it pushed, if it says.
    pub fn digest(&self) -> Option<&str> {
        self.status.output.to.as_ref()?.image_digest.as_deref()
    }

    /// Whether the same build might succeed if it is tried again.
    pub fn may_pass(&self) -> bool {
        PASSING_REASONS.contains(&self.status.reason.as_str())
    }

    /// How it ended badly, for a pool's condition.
    pub fn failure(&self) -> String {
        let status = &self.status;
        let mut said = vec![status.reason.as_str(), &status.message, &status.log_snippet];
        said.retain(|part| !part.is_empty());

        format!(
            "Build {} ended as {}: {}",
            self.name(),
            self.phase(),
            said.join(": ")
        )
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::Unchanged => "unchanged",
            Self::Superseded => "superseded",
        }
    }
}

impl BuildRequest {
    /// `why` is shown by `oc describe`.
    pub fn because(why: &str) -> Self {
        Self {
            triggered_by: vec![json!({"message": why})],
            ..Self::default()
        }
    }
}

impl Volume {
    /// As an entry of `dockerStrategy.volumes`.
    pub fn to_json(&self) -> Value {
        let source = if self.is_secret {
            json!({"type": "Secret", "secret": {"secretName": self.source}})
        } else {
            json!({"type": "ConfigMap", "configMap": {"name": self.source}})
        };
        let name = Self::name_at(&self.path);

        json!({"name": name, "source": source, "mounts": [{"destinationPath": self.path}]})
    }

    /// What laminate calls its volume at this path.
    pub fn name_at(path: &str) -> String {
        format!("v-{:.12}", super::sha256_hex(path.as_bytes()))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn read<T: From<DynamicObject>>(object: Value) -> T {
        serde_json::from_value::<DynamicObject>(object)
            .unwrap()
            .into()
    }

    #[test]
    fn a_dockerfile_that_is_not_text_is_named_and_not_taken_for_none() {
        let spec = json!({"source": {"dockerfile": ["RUN a"]}});

        let config: BuildConfig = read(json!({"metadata": {"name": "a"}, "spec": spec}));

        let problem = config.problem.unwrap();
        assert!(
            problem.starts_with("BuildConfig a cannot be read: spec.source.dockerfile"),
            "{problem}"
        );
    }

    #[test]
    fn a_build_keeps_the_unknown_fields_of_its_config_and_takes_the_requests_arguments() {
        let arguments = json!([{"name": "A", "value": "own"}, {"name": "B", "value": "own"}]);
        let strategy = json!({"dockerStrategy": {"buildArgs": arguments, "unknown": 1}});
        let config: BuildConfig = read(json!({"metadata": {}, "spec": {"strategy": strategy}}));
        let mut request = BuildRequest::default();
        request.docker_strategy_options.build_args = vec![BuildArg {
            name: "A".into(),
            value: "asked".into(),
        }];

        let build = config.instantiate(1, &request);

        let arguments = json!([{"name": "B", "value": "own"}, {"name": "A", "value": "asked"}]);
        assert_eq!(
            build["spec"]["strategy"]["dockerStrategy"],
            json!({"buildArgs": arguments, "unknown": 1})
        );
    }

    #[test]
    fn a_volume_reads_back_as_it_was_written() {
        for is_secret in [true, false] {
            let volume = Volume {
                is_secret,
                source: "a".into(),
                path: "/run/a".into(),
            };
            let strategy = json!({"dockerStrategy": {"volumes": [volume.to_json()]}});

            let build: Build = read(json!({"metadata": {}, "spec": {"strategy": strategy}}));

            assert_eq!(build.spec.volumes(), [volume]);
        }
    }
}
