//! How far a pool's stages have got, and what was learnt on the way.
//!
//! `build::builder` returns this to the image task and to `laminate plan`.

use std::sync::Arc;
use std::time::Duration;

use super::action::Action;
use super::base::Base;
use super::cleanup;
use super::stage::{StageReport, StageState};
use super::stages::{Selection, Stage, Stages};
use crate::api::build::{Build, Platform};
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::config::rendered::Rendered;

#[derive(Default)]
pub struct BuildReport {
    pub base: Option<ImageRef>,
    /// A moved base that waits for approval.
    pub waiting_base: Option<ImageRef>,
    pub packages: Vec<String>,
    pub packages_image: Option<ImageRef>,
    /// A build that failed. If an earlier one of the same inputs did not, the pool goes on with
    /// that.
    pub fault: Option<String>,
    /// With [`BuildOutcome::Failed`]: what tells this failure from that of other inputs.
    pub failure_id: Option<String>,
    pub warnings: Vec<String>,
    /// Whether the last build was started by hand.
    pub retriggered: bool,
    /// Whether a rebuild was asked for under this release, and so its corrections are wanted.
    pub is_rebuilt: bool,
    /// The custom build's, if there is one.
    pub dockerfile: Option<String>,
    /// When to look again, even if nothing is seen to change.
    pub poll: Option<Duration>,
    pub outcome: BuildOutcome,
}

#[derive(Default)]
pub enum BuildOutcome {
    /// For the reason in [`BuildReport::fault`].
    #[default]
    Failed,
    /// With what the user must supply.
    Waiting(String),
    Building {
        config: String,
        doing: String,
    },
    /// `rendered` goes on `image`, and the result into `stream`.
    Lower {
        image: ImageRef,
        stream: String,
        rendered: Box<Rendered>,
    },
    External(ImageRef),
}

impl BuildOutcome {
    /// `None` if the pool builds an image of its own. `image` is what its external stream holds.
    pub fn of_external(
        selection: Selection,
        stream: &str,
        image: Option<ImageRef>,
    ) -> Option<Self> {
        match image {
            Some(image) => Some(Self::External(image)),
            None if selection == Selection::External => Some(Self::Waiting(format!(
                "{stream}:latest is not set; tag an image into it"
            ))),
            None => None,
        }
    }
}

impl BuildReport {
    pub fn of(outcome: BuildOutcome) -> Self {
        Self {
            outcome,
            ..Self::default()
        }
    }

    pub fn refused(why: String) -> Self {
        Self {
            fault: Some(why),
            ..Self::default()
        }
    }

    pub fn without_base(pool: &str) -> Self {
        Self::of(BuildOutcome::Waiting(format!(
            "there is no base image; run `laminate install --base IMAGE`, or set spec.baseImage on \
             LayeredPool {pool}"
        )))
    }

    pub fn starting(base: &Base, stages: &Stages) -> Self {
        Self {
            base: Some(base.image.clone()),
            waiting_base: base.waiting.clone(),
            fault: base.fault.clone(),
            packages: stages.packages.clone(),
            dockerfile: stages.custom.dockerfile.clone(),
            warnings: stages.warnings.clone(),
            ..Self::default()
        }
    }

    /// Returns the stage's image. If it has none, the report is complete.
    pub fn add_stage(
        &mut self,
        stage: &Stage,
        report: StageReport,
        is_rebuilt: bool,
    ) -> Option<ImageRef> {
        self.fault = report.fault.or(self.fault.take());
        self.retriggered |= report.retriggered;
        self.is_rebuilt |= is_rebuilt;
        self.poll = report.poll;

        self.outcome = match report.state {
            StageState::Built(image) => return Some(image),
            StageState::Building(doing) => BuildOutcome::Building {
                config: stage.config.clone(),
                doing,
            },
            StageState::Failed => {
                self.failure_id = report.failure_id;
                BuildOutcome::Failed
            }
        };
        None
    }

    /// What becomes of the custom stage's Builds while the packages have no image.
    pub fn for_builds_above(&self, builds: &[Arc<Build>], platform: Platform) -> Vec<Action> {
        match self.outcome {
            BuildOutcome::Building { .. } => cleanup::while_below_builds(builds, platform),
            _ => Vec::new(),
        }
    }

    /// Both stages have their image.
    pub fn finished(mut self, stages: Stages, with_packages: ImageRef, lower: ImageRef) -> Self {
        if stages.of_packages.dockerfile.is_some() && with_packages != lower {
            self.packages_image = Some(with_packages);
        }

        self.outcome = BuildOutcome::Lower {
            image: lower,
            stream: stages.stream,
            rendered: Box::new(stages.rendered),
        };
        self
    }

    /// After a failure: `rendered` is to go on the build that `good` stands on. The fault stays.
    pub fn fall_back_on(&mut self, good: &BuiltImage, rendered: Rendered) {
        let Some(lower) = &good.lower else {
            return;
        };
        let stream = good
            .image
            .repository()
            .rsplit('/')
            .next()
            .unwrap_or_default();

        *self = Self {
            base: good.base.clone(),
            waiting_base: self.waiting_base.take(),
            packages: good.packages.clone(),
            packages_image: good.packages_image.clone(),
            fault: self.fault.take(),
            warnings: std::mem::take(&mut self.warnings),
            poll: self.poll,
            outcome: BuildOutcome::Lower {
                image: lower.clone(),
                stream: stream.to_owned(),
                rendered: Box::new(rendered),
            },
            ..Self::default()
        };
    }

    pub fn has_image(&self) -> bool {
        matches!(
            self.outcome,
            BuildOutcome::Lower { .. } | BuildOutcome::External(_)
        )
    }

    /// Why no Build that waits will ever run, if none will.
    pub fn dead_end(&self) -> Option<&str> {
        match &self.outcome {
            BuildOutcome::Failed => self.fault.as_deref(),
            BuildOutcome::Waiting(why) => Some(why),
            BuildOutcome::External(_) => Some("the pool follows an image that was built elsewhere"),
            BuildOutcome::Building { .. } | BuildOutcome::Lower { .. } => None,
        }
    }
}
