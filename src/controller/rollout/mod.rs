//! A pool's rollout task: it keeps the history, moves the nodes and writes the status.
//!
//! Each pass observes, asks `plan::pool`, executes and reports. A step that fails becomes a fact of
//! the same pass, so the pass goes on, and the status is always written.

mod drain;
mod execute;
mod jobs;
mod nodes;
mod observe;
mod report;
mod summary;
mod variants;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::Instrument;
use tracing::field::Empty;

use self::drain::Drains;
pub use self::nodes::tend_unmanaged;
use self::observe::Memory;
use super::context::Context;
use super::errors;
use crate::api::error::{ErrorKind, StepError};
use crate::api::time_between;
use crate::cluster::backoff::Backoff;
use crate::plan::image_task::ImageState;
use crate::plan::pool::facts::{PoolFacts, StepKind};
use crate::plan::pool::step::{Next, PoolPlan};
use crate::plan::pool::{self, status};

const RESYNC: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(400);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// A pass costs in proportion to the pool's size, and so does the gap in which changes gather.
const GAP_PER_NODE: Duration = Duration::from_micros(400);
/// So that a deadline has passed by the time that the task wakes for it.
const MARGIN: Duration = Duration::from_millis(20);
/// For a pass and the pause after it. Describing a revision may mean reading a base for the first
/// time.
const PASS_LIMIT: Duration = Duration::from_secs(3 * 3600);

struct RolloutTask {
    context: Arc<Context>,
    name: String,
    image: watch::Receiver<Arc<ImageState>>,
    memory: Memory,
    drains: Drains,
    status_written: Option<Instant>,
    backoff: Backoff<()>,
}

pub async fn run(context: Arc<Context>, name: String, image: watch::Receiver<Arc<ImageState>>) {
    let wakeups = context.wakeups.of(&name);
    let heartbeat = context
        .probes
        .heartbeat(&format!("the rollout of pool {name}"));

    // An MCO that has just come is found before its pool is written to.
    context.look_for_mco().await;

    let mut task = RolloutTask {
        context,
        name,
        image,
        memory: Memory::default(),
        drains: Drains::default(),
        status_written: None,
        backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
    };

    loop {
        heartbeat.next_within(PASS_LIMIT);

        let span = tracing::info_span!("rollout", pool = task.name, revision = Empty);
        let pause = task.pass().instrument(span).await;

        let _ = timeout(pause, wakeups.rollout.notified()).await;
    }
}

impl RolloutTask {
    /// Returns how long the next pass can wait.
    async fn pass(&mut self) -> Duration {
        let Some((mut facts, plan)) = self.take_steps().await else {
            return RESYNC;
        };

        let finished = self.finish(&facts, &plan).await;
        facts.tried.push((StepKind::Finish, logged(finished)));

        let statuses = status::of(&facts, &plan, self.status_written.map(|at| at.elapsed()));
        let reported = logged(report::write(&self.context, &facts, &statuses).await);
        if statuses.writes_layered && reported.is_none() {
            self.status_written = Some(Instant::now());
        }

        sleep(GAP_PER_NODE * statuses.layered.nodes.total).await;

        let mut errors = facts.errors().map(|(_, error)| error).chain(&reported);
        let after_error = self.pause_after(errors.next());
        let until_deadline = plan
            .wake_at
            .map(|time| time_between(Timestamp::now(), time) + MARGIN);

        [after_error, until_deadline, statuses.again_in]
            .into_iter()
            .flatten()
            .fold(RESYNC, Duration::min)
    }

    /// Takes the steps that come before the nodes. `None` if the pool is gone.
    async fn take_steps(&mut self) -> Option<(PoolFacts, Box<PoolPlan>)> {
        let mut tried = Vec::new();
        Arc::make_mut(&mut self.memory.answers).begin_pass(Timestamp::now());
        self.memory.workshop.begin_pass(Timestamp::now());

        loop {
            let image = Arc::clone(&self.image.borrow());
            let facts = self.memory.observe(
                &self.context,
                &self.name,
                image,
                self.drains.states(),
                tried,
            )?;
            tracing::Span::current().record(
                "revision",
                facts.history().target().map(|target| target.number()),
            );

            let step = match pool::next(&facts) {
                Next::Finish(plan) => return Some((facts, plan)),
                Next::Step(step) => step,
            };

            let kind = step.kind();
            let outcome = execute::step(&self.context, &facts, step, &mut self.memory).await;

            tried = facts.tried;
            tried.push((kind, logged(outcome)));
        }
    }

    async fn finish(&mut self, facts: &PoolFacts, plan: &PoolPlan) -> anyhow::Result<()> {
        let context = &self.context;
        let (nodes, jobs, outcomes) = tokio::join!(
            nodes::write_pool(context, facts, plan),
            jobs::write(context, facts, &plan.jobs),
            execute::outcomes(context, facts, &plan.outcomes)
        );

        let is_cordoned = |name: &str| {
            context
                .caches
                .nodes
                .get(name)
                .is_some_and(|node| node.cordon.is_some() && node.is_unschedulable)
        };
        let force = facts.layered.spec.rollout.drain.force;
        self.drains.keep(
            context,
            &self.name,
            &pool::drains(facts, plan, is_cordoned),
            force,
        );

        nodes.and(jobs).and(outcomes)
    }

    fn pause_after(&mut self, error: Option<&StepError>) -> Option<Duration> {
        match error {
            Some(error) if error.kind == ErrorKind::Conflict => Some(FIRST_RETRY),
            Some(_) => Some(self.backoff.fail(())),
            None => {
                self.backoff.reset();
                None
            }
        }
    }
}

fn logged(outcome: anyhow::Result<()>) -> Option<StepError> {
    let error = errors::classify(&outcome.err()?);
    errors::log(&error);

    Some(error)
}
