//! The decisions of a pool's image task, and what that task tells the rollout task.
//!
//! ```text
//! edit ─► settle ─► render ─► build stages ─► append and push ─► ImageState.newest
//! ```
//!
//! `plan::settle` decides when to start, `plan::build` the stages, and `plan::publish` what is
//! pushed.

use super::build::report::{BuildOutcome, BuildReport};
use super::history::History;
use super::inputs::{self, ObservedInputs};
use super::mode::NodeUpdater;
use super::pool::objects::PoolObjects;
use super::target_check::TargetState;
use crate::api::error::{ErrorKind, StepError};
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, ImageMode, Outcome, PoolRevision};
use crate::api::wait::Wait;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageState {
    /// What the task was working from, if it has come to rest.
    pub observed: Option<ObservedInputs>,
    /// The fingerprint of the pool's MachineConfigs at that time.
    pub configs: String,
    /// That of all NodeConfigs.
    pub node_configs: String,
    pub newest: Option<BuiltImage>,
    pub retriggered: bool,
    pub wait: Option<Wait>,
    pub render_fault: Option<String>,
    pub build_fault: Option<String>,
    /// An image that the registry has lost, and why it cannot be made again.
    pub lost: Option<(ImageRef, String)>,
    pub warnings: Vec<String>,
    /// Why the earlier images could not be checked, signed or collected.
    pub upkeep_warning: Option<String>,
    pub base: Option<ImageRef>,
    pub waiting_base: Option<ImageRef>,
}

#[derive(Debug, PartialEq)]
pub enum ImageStep {
    /// The pool is not layered, so Builds that people start are ended.
    Idle,
    /// It is not known what to make. The rollout task says why.
    Hold,
    Make(ImageMode),
}

/// What follows an error.
#[derive(Debug, PartialEq)]
pub enum Retry {
    /// The Builds under way are of no use, and nothing is tried until an edit.
    AfterEdit,
    /// Builds that people have just started are ended, so that nobody waits for them.
    Later,
    /// No Build is ended.
    Quietly,
}

#[derive(Debug, PartialEq)]
pub enum NextPass {
    AtOnce,
    AfterBackoff,
    /// At an edit, or when a build is to be polled.
    AsUsual,
}

pub fn next(objects: &PoolObjects, updater: NodeUpdater) -> ImageStep {
    if !objects.pool.object.is_layered() {
        return ImageStep::Idle;
    }

    match updater.image_mode() {
        Some(mode) if objects.obstacle().is_none() && objects.settings.is_some() => {
            ImageStep::Make(mode)
        }
        _ => ImageStep::Hold,
    }
}

/// `retry` is `None` if the pass had no error, and `target` if the registry could not be asked.
pub fn next_pass(retry: Option<Retry>, target: Option<TargetState>) -> NextPass {
    match (retry, target) {
        (_, Some(TargetState::JustLost)) => NextPass::AtOnce,
        (Some(Retry::Later | Retry::Quietly), _) | (_, None) => NextPass::AfterBackoff,
        (None | Some(Retry::AfterEdit), Some(TargetState::AsBefore)) => NextPass::AsUsual,
    }
}

impl ImageState {
    /// With nothing made, and nothing wrong with the inputs.
    ///
    /// The status shows the wait only once the hold is over. Without it, the pool would count as up
    /// to date until this task had made the image of the edits that were held.
    pub fn holding(&self, observed: Option<ObservedInputs>) -> Self {
        Self {
            observed,
            configs: self.configs.clone(),
            node_configs: self.node_configs.clone(),
            wait: Some(Wait::Publishing),
            ..Self::default()
        }
    }

    pub fn wait_for(&mut self, wait: Wait) {
        self.observed = None;
        self.wait = Some(wait);
    }

    /// The configs have rendered, and the stages have got this far.
    pub fn record_stages(&mut self, report: &BuildReport, warnings: &[String]) {
        self.render_fault = None;
        self.build_fault.clone_from(&report.fault);
        self.base.clone_from(&report.base);
        self.waiting_base.clone_from(&report.waiting_base);
        self.warnings = [warnings, &report.warnings].concat();

        self.wait = match &report.outcome {
            BuildOutcome::Waiting(why) => Some(Wait::Base(why.clone())),
            BuildOutcome::Building { doing, .. } => Some(Wait::Building(doing.clone())),
            BuildOutcome::Failed | BuildOutcome::Lower { .. } | BuildOutcome::External(_) => None,
        };
    }

    pub fn record_image(&mut self, image: BuiltImage, warnings: Vec<String>, retriggered: bool) {
        self.newest = Some(image);
        self.warnings.extend(warnings);
        self.retriggered = retriggered;
    }

    /// The image whose build takes later edits, if a newer build fails. `None` until the history has
    /// the newest image.
    pub fn image_to_fall_back_on<'a>(
        &self,
        history: &'a History,
        mode: ImageMode,
    ) -> Option<&'a BuiltImage> {
        let built = history.latest_built()?;
        let is_behind = self
            .newest
            .as_ref()
            .is_some_and(|newest| newest.identity() != built.identity());

        // A build that broke nodes is not given to them again.
        let is_failed = |revision: &PoolRevision| revision.outcome() == Outcome::Failed;
        let good = match history.target() {
            _ if !history.latest_attempt().is_some_and(is_failed) => built,
            Some(target) if !is_failed(target) => target,
            _ => history.last_good()?,
        };

        // Beside an MCO, the image has no configs to edit.
        let has_configs = mode == ImageMode::DaemonSet && good.mode() == Some(mode);
        (has_configs && !is_behind).then_some(&good.spec.product)
    }

    /// What to say if making the image takes long. `None` if the status has these inputs already,
    /// or says more than that.
    pub fn while_making(
        &self,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        now: &ObservedInputs,
    ) -> Option<Self> {
        let status = layered.status.as_ref()?;
        let is_shown = status.observed_inputs == inputs::fingerprint(pool, layered, &self.configs)
            && status.observed_build_inputs == now.builds;
        let is_retry = self.build_fault.is_some() && self.observed.as_ref() == Some(now);

        if is_shown || is_retry || matches!(self.wait, Some(Wait::Building(_))) {
            return None;
        }
        Some(self.publishing())
    }

    /// What to say while the newest image is tagged, so that its rollout can start. `None` if the
    /// history has it already.
    pub fn while_tagging(&self, history: &History) -> Option<Self> {
        let newest = self.newest.as_ref()?.identity();
        let is_known = history
            .latest_built()
            .is_some_and(|built| built.identity() == newest);

        (!is_known).then(|| self.publishing())
    }

    fn publishing(&self) -> Self {
        let mut state = self.clone();
        state.wait_for(Wait::Publishing);

        state
    }

    /// The last good image stays the newest, whatever the error.
    pub fn record_error(&mut self, error: &StepError) -> Retry {
        if error.kind.is_passing() {
            self.wait_for(Wait::Retrying(error.message.clone()));
            return Retry::Quietly;
        }

        let message = Some(error.message.clone());
        self.wait = None;

        if matches!(
            error.kind,
            ErrorKind::Config | ErrorKind::RemoteSource | ErrorKind::Unfit
        ) {
            self.render_fault.clone_from(&message);
        }
        if matches!(error.kind, ErrorKind::Unfit | ErrorKind::Refused) {
            self.build_fault = message;
        }

        match error.kind {
            ErrorKind::Config => Retry::AfterEdit,
            ErrorKind::RemoteSource => Retry::Quietly,
            _ => Retry::Later,
        }
    }

    pub fn record_upkeep(&mut self, error: Option<&StepError>) {
        let lasting = error.filter(|error| !error.kind.is_passing());

        self.upkeep_warning =
            lasting.map(|error| format!("looking after the pool's images: {}", error.message));
    }

    /// The state is now that of these inputs, unless work on them goes on.
    pub fn come_to_rest(&mut self, observed: ObservedInputs) {
        self.observed = self.wait.is_none().then_some(observed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::simulation::Cluster;

    #[test]
    fn only_what_can_come_right_by_itself_is_tried_again() {
        let there = Some(TargetState::AsBefore);

        assert_eq!(next_pass(Some(Retry::AfterEdit), there), NextPass::AsUsual);
        assert_eq!(next_pass(Some(Retry::Later), there), NextPass::AfterBackoff);
        assert_eq!(next_pass(None, None), NextPass::AfterBackoff);
        assert_eq!(
            next_pass(Some(Retry::Later), Some(TargetState::JustLost)),
            NextPass::AtOnce
        );
    }

    #[test]
    fn a_lasting_error_of_the_upkeep_is_shown_until_it_ends() {
        let mut state = ImageState::default();

        state.record_upkeep(Some(&ErrorKind::Refused.error("the login is refused")));
        assert!(state.upkeep_warning.as_ref().unwrap().contains("login"));

        state.record_upkeep(None);
        assert_eq!(state.upkeep_warning, None);
    }

    #[test]
    fn a_slow_image_is_mentioned_only_if_the_status_lacks_its_inputs() {
        let facts = Cluster::running(1).observe(Vec::new());
        let mut state = ImageState::default();
        let meanwhile =
            |state: &ImageState| state.while_making(facts.pool(), &facts.layered, &facts.inputs);
        assert_eq!(meanwhile(&state), None);

        state.configs = "edited".into();
        assert_eq!(meanwhile(&state).unwrap().wait, Some(Wait::Publishing));
    }

    #[test]
    fn edits_fall_back_on_the_last_image_that_did_not_fail_on_nodes() {
        let image = |cluster: &mut Cluster, mode| {
            let history = cluster.settle().history();
            let good = ImageState::default().image_to_fall_back_on(&history, mode);
            good.map(|good| good.image.clone())
        };
        let mut cluster = Cluster::running(1);
        let twenty = Some(ImageRef::numbered(20));

        assert_eq!(image(cluster.edit(20), ImageMode::DaemonSet), twenty);
        assert_eq!(image(cluster.edit(29), ImageMode::DaemonSet), twenty);
        assert_eq!(image(&mut cluster, ImageMode::MachineConfig), None);
    }

    #[test]
    fn the_kind_of_an_error_chooses_its_condition_and_its_retry() {
        for (kind, is_render, is_build, retry) in [
            (ErrorKind::Config, true, false, Retry::AfterEdit),
            (ErrorKind::RemoteSource, true, false, Retry::Quietly),
            (ErrorKind::Unfit, true, true, Retry::Later),
            (ErrorKind::Refused, false, true, Retry::Later),
            (ErrorKind::Outage, false, false, Retry::Quietly),
            (ErrorKind::Conflict, false, false, Retry::Quietly),
        ] {
            let newest = Some(BuiltImage::external(ImageRef::numbered(1)));
            let mut state = ImageState {
                newest: newest.clone(),
                ..ImageState::default()
            };

            assert_eq!(state.record_error(&kind.error("why")), retry, "{kind:?}");
            assert_eq!(state.render_fault.is_some(), is_render, "{kind:?}");
            assert_eq!(state.build_fault.is_some(), is_build, "{kind:?}");
            assert_eq!(state.newest, newest);
        }
    }
}
