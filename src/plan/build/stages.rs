//! What a pool asks for → the container builds between its base and its config layer.
//!
//! There are always two stages, so that each BuildConfig's Builds are answered. One with no
//! Dockerfile passes on the image below it.

use anyhow::{Context, Result, bail};

use super::facts::ImageFacts;
use super::{context, recipe};
use crate::api::build::{self, BuildConfig, Platform, Volume};
use crate::api::names;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::settings::Settings;
use crate::api::stream::{self, CONTENT, CUSTOM, EXTERNAL};
use crate::config::rendered::Rendered;

/// The stream that a pool's label names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    /// External if that is set, else custom if it has a Dockerfile, else content.
    Automatic,
    Content,
    Custom,
    External,
}

pub struct Stages {
    pub packages: Vec<String>,
    pub of_packages: Stage,
    pub custom: Stage,
    /// The stream of the finished image.
    pub stream: String,
    /// The config to append on top.
    pub rendered: Rendered,
    /// Of what the user has declared to no effect.
    pub warnings: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Stage {
    pub pool: String,
    pub config: String,
    pub stream: String,
    /// A whole file that starts from `configs`. `None` if there is nothing to do.
    pub dockerfile: Option<String>,
    /// Why it is not known which Dockerfile is meant.
    pub conflict: Option<String>,
    /// What the Dockerfile can copy.
    pub context: Vec<Volume>,
    /// The config files to add to the image below first.
    pub visible: Rendered,
    pub architectures: Vec<String>,
    pub lender: Option<Lender>,
    /// What the pool's last image stands on.
    pub last_images: Vec<ImageRef>,
    /// Whether the BuildConfig's Dockerfile is laminate's to write.
    pub is_ours: bool,
    /// Whether its image is a part of the pool's, and so is tagged `built`.
    pub is_followed: bool,
}

/// The same stage of the pool that this one comes after. What it has built from the same inputs is
/// used, so that the later pool gets the very layers that were tried.
#[derive(Debug, Default)]
pub struct Lender {
    pub pool: String,
    pub stream: String,
    pub is_busy: bool,
}

impl Selection {
    /// The label may leave out the pool's name.
    pub fn of(pool: &MachineConfigPool) -> Result<Self> {
        let name = pool.metadata.name.as_deref().unwrap_or_default();
        let label = names::label(&pool.metadata, names::SELECTED_IMAGE_STREAM).unwrap_or_default();
        if label.is_empty() {
            return Ok(Self::Automatic);
        }

        for (suffix, selection) in [
            (CONTENT, Self::Content),
            (CUSTOM, Self::Custom),
            (EXTERNAL, Self::External),
        ] {
            if label == suffix || label == stream::name(name, suffix) {
                return Ok(selection);
            }
        }

        bail!(
            "MachineConfigPool {name}: the label {} is {label:?}; use {name}-{CONTENT}, \
             {name}-{CUSTOM} or {name}-{EXTERNAL}",
            names::SELECTED_IMAGE_STREAM
        )
    }

    pub fn may_be_external(self) -> bool {
        matches!(self, Self::Automatic | Self::External)
    }
}

/// `config` is the pool's custom BuildConfig.
pub fn list(
    facts: &ImageFacts<'_>,
    config: Option<&BuildConfig>,
    settings: &Settings,
    platform: Platform,
) -> Result<Stages> {
    let pool = facts.name();
    let spec = &facts.layered.spec;
    let in_pool = || format!("LayeredPool {pool}");

    let packages = recipe::packages(spec, facts.rendered).with_context(in_pool)?;
    let visible = recipe::visible(spec, facts.rendered).with_context(in_pool)?;
    let extensions_image = settings.builds.extensions_image.as_deref();

    let earlier = spec.rollout.after.as_ref().map(|after| &after.pool);
    let earlier = earlier.filter(|earlier| names::is_pool_name(earlier) && **earlier != pool);

    let stage = |suffix: &str, dockerfile: Option<String>| Stage {
        pool: pool.clone(),
        config: build::config_name(&pool, suffix),
        stream: stream::name(&pool, suffix),
        dockerfile,
        architectures: facts.architectures.to_vec(),
        lender: earlier.map(|earlier| Lender {
            pool: earlier.clone(),
            stream: stream::name(earlier, suffix),
            is_busy: facts.is_earlier_making_image,
        }),
        last_images: facts
            .previous
            .into_iter()
            .flat_map(BuiltImage::images)
            .cloned()
            .collect(),
        ..Stage::default()
    };

    let mut of_packages = stage(
        CONTENT,
        recipe::packages_dockerfile(&packages, extensions_image)?,
    );
    of_packages.is_ours = true;
    of_packages.is_followed = true;

    let selection = Selection::of(facts.pool)?;
    let mut custom = stage(CUSTOM, None);
    if selection != Selection::Content {
        custom.dockerfile = custom_dockerfile(facts, &custom.config, config, platform)?;
        custom.conflict = conflict(facts, config, &custom);
    }
    if custom.dockerfile.is_some() {
        custom.context = context::sources(spec).with_context(in_pool)?;
    }
    custom.is_followed = custom.dockerfile.is_some() || selection == Selection::Custom;

    let has_build = of_packages.dockerfile.is_some() || custom.dockerfile.is_some();
    let rendered = if has_build {
        recipe::on_top(facts.rendered, &visible)
    } else {
        facts.rendered.clone()
    };

    // The files go in beneath the first build.
    if of_packages.dockerfile.is_none() {
        custom.visible = visible.clone();
    }
    of_packages.visible = visible;

    let last = if custom.is_followed {
        &custom
    } else {
        &of_packages
    };
    Ok(Stages {
        stream: last.stream.clone(),
        warnings: Vec::from_iter(unused_context(facts, &custom)),
        packages,
        of_packages,
        custom,
        rendered,
    })
}

fn custom_dockerfile(
    facts: &ImageFacts<'_>,
    name: &str,
    config: Option<&BuildConfig>,
    platform: Platform,
) -> Result<Option<String>> {
    if let Some(problem) = config.and_then(|config| config.problem.as_ref()) {
        bail!("{problem}");
    }

    let dockerfile = match &facts.layered.spec.dockerfile {
        Some(text) => recipe::custom_dockerfile(text)
            .with_context(|| format!("LayeredPool {}: spec.dockerfile", facts.name()))?,
        None => recipe::custom_dockerfile(text_of_config(facts, config))
            .with_context(|| format!("BuildConfig {name}: spec.source.dockerfile"))?,
    };

    if let Some(field) = config.and_then(|config| config.spec.foreign_field())
        && dockerfile.is_some()
        && platform == Platform::Crd
    {
        bail!(
            "BuildConfig {name}: {field} needs OpenShift's builder; use ENV, COPY --from, or \
             dockerStrategy.volumes"
        );
    }

    Ok(dockerfile)
}

fn text_of_config<'a>(facts: &ImageFacts<'a>, config: Option<&'a BuildConfig>) -> &'a str {
    let stored = config.map(|config| config.spec.dockerfile());

    facts.dockerfile.or(stored).unwrap_or_default()
}

/// Two people may each believe that theirs is built.
fn conflict(
    facts: &ImageFacts<'_>,
    config: Option<&BuildConfig>,
    custom: &Stage,
) -> Option<String> {
    facts.layered.spec.dockerfile.as_ref()?;
    let of_config = recipe::custom_dockerfile(text_of_config(facts, config)).ok()??;

    let is_same = custom.dockerfile.as_deref().map(str::trim) == Some(of_config.trim());
    (!is_same).then(|| {
        format!(
            "LayeredPool {} has spec.dockerfile, and BuildConfig {} has another in \
             spec.source.dockerfile; remove one of them",
            facts.name(),
            custom.config
        )
    })
}

fn unused_context(facts: &ImageFacts<'_>, custom: &Stage) -> Option<String> {
    let is_unused = !facts.layered.spec.build_context.is_empty() && custom.dockerfile.is_none();

    is_unused.then(|| {
        format!(
            "LayeredPool {}: spec.buildContext is not used, since no Dockerfile is built; set \
             spec.dockerfile",
            facts.name()
        )
    })
}

#[cfg(test)]
pub mod tests {
    use kube::ResourceExt;
    use serde_json::json;

    use super::*;
    use crate::api::build::tests::read;
    use crate::api::layered_pool::LayeredPool;
    use crate::config::tests::{file, files, render};

    /// What [`ImageFacts`] borrows.
    pub struct Inputs {
        pub pool: MachineConfigPool,
        pub layered: LayeredPool,
        pub rendered: Rendered,
    }

    impl Default for Inputs {
        fn default() -> Self {
            let config = files("a", json!([file("/etc/yum.repos.d/a.repo", "[a]")]));

            Self {
                pool: MachineConfigPool::new("worker", Default::default()),
                layered: LayeredPool::new("worker", Default::default()),
                rendered: render(&[config]).unwrap().rendered,
            }
        }
    }

    impl Inputs {
        pub fn facts(&self) -> ImageFacts<'_> {
            ImageFacts {
                pool: &self.pool,
                layered: &self.layered,
                rendered: &self.rendered,
                mco_base: None,
                previous: None,
                architectures: &[],
                dockerfile: None,
                is_earlier_making_image: false,
            }
        }

        fn stages(&self, source: serde_json::Value) -> Result<Stages> {
            let config = read(json!({"metadata": {}, "spec": {"source": source}}));

            list(
                &self.facts(),
                Some(&config),
                &Settings::default(),
                Platform::Crd,
            )
        }
    }

    #[test]
    fn only_the_first_build_is_given_the_config_files() {
        let mut inputs = Inputs::default();
        let source = json!({"dockerfile": "RUN a"});

        assert!(
            !inputs
                .stages(source.clone())
                .unwrap()
                .custom
                .visible
                .entries
                .is_empty()
        );

        inputs.layered.spec.packages = vec!["tcpdump".into()];
        let stages = inputs.stages(source).unwrap();
        assert!(!stages.of_packages.visible.entries.is_empty());
        assert!(stages.custom.visible.entries.is_empty());
    }

    #[test]
    fn the_pool_follows_the_custom_stream_unless_its_label_says_otherwise() {
        let mut inputs = Inputs::default();
        let source = json!({"dockerfile": "RUN a"});

        assert_eq!(
            inputs.stages(json!({})).unwrap().stream,
            "worker-mco-content"
        );
        assert_eq!(
            inputs.stages(source.clone()).unwrap().stream,
            "worker-mco-content-custom"
        );

        inputs
            .pool
            .labels_mut()
            .insert(names::SELECTED_IMAGE_STREAM.into(), CONTENT.into());
        assert_eq!(inputs.stages(source).unwrap().stream, "worker-mco-content");
    }

    #[test]
    fn two_dockerfiles_are_a_conflict_unless_they_say_the_same() {
        let mut inputs = Inputs::default();
        inputs.layered.spec.dockerfile = Some("RUN a\n".into());
        let beside = |text: &str| inputs.stages(json!({"dockerfile": text})).unwrap().custom;

        assert_eq!(beside("").dockerfile.unwrap(), "FROM configs\nRUN a\n");
        assert_eq!(beside("").conflict, None);
        assert_eq!(beside("FROM configs\nRUN a").conflict, None);
        assert!(beside("RUN b").conflict.unwrap().contains("remove one"));
    }

    #[test]
    fn a_context_without_a_dockerfile_is_named() {
        let mut inputs = Inputs::default();
        inputs.layered.spec.build_context = vec![Default::default()];

        assert!(inputs.stages(json!({})).unwrap().warnings[0].contains("buildContext"));
    }

    #[test]
    fn a_build_config_that_cannot_be_honoured_is_refused_and_not_left_out() {
        let refusal = |source| Inputs::default().stages(source).err().unwrap().to_string();

        assert!(refusal(json!({"dockerfile": 1})).contains("spec.source.dockerfile"));
        assert!(refusal(json!({"dockerfile": "RUN a", "git": {}})).contains("spec.source.git"));
    }
}
