//! Every request that differs on OpenShift, behind one trait.
//!
//! There, OpenShift's own controllers run each Build and fill each stream, and laminate only asks.
//! Elsewhere the kinds are CRDs, and laminate does that work too. The few decisions that differ are
//! in `plan::build`, which is given the `Platform` as a value.

mod crd;
mod crd_status;
mod logs;
mod openshift;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::Result;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

use self::crd::Crd;
use self::openshift::OpenShift;
use super::catalog::{Catalog, Kinds};
use super::runner::Runner;
use super::workspace::{StageRun, Workspace};
use crate::api::build::{Build, BuildRequest, Platform};
use crate::api::build_settings;
use crate::api::reference::ImageRef;
use crate::plan::build::action::Cancellation;

type Done<'a> = BoxFuture<'a, Result<()>>;

/// Told of each Build that laminate itself has run to its end.
pub type OnFinished = Box<dyn Fn(&Build) + Send + Sync>;

pub trait Builds: Send + Sync {
    /// Makes the next Build of a BuildConfig. `whole` is its Dockerfile, with a `FROM`.
    fn instantiate<'a>(
        &'a self,
        config: &'a str,
        whole: Option<&'a str>,
        request: BuildRequest,
    ) -> BoxFuture<'a, Result<Build>>;

    /// The Build's log so far, and with `follow` the rest as it comes.
    fn log(&self, build: &str, follow: bool) -> BoxStream<'static, Result<Vec<u8>>>;

    /// Does what must be done before anyone starts a Build of the stage.
    fn prepare<'a>(&'a self, workspace: &'a Workspace, run: StageRun<'a>) -> Done<'a>;

    /// Starts a Build for laminate itself.
    fn create<'a>(
        &'a self,
        run: StageRun<'a>,
        request: BuildRequest,
    ) -> BoxFuture<'a, Result<Build>>;

    /// Takes an unfinished Build one step further.
    fn advance<'a>(
        &'a self,
        workspace: &'a Workspace,
        run: StageRun<'a>,
        build: &'a Build,
    ) -> Done<'a>;

    fn cancel<'a>(
        &'a self,
        workspace: &'a Workspace,
        build: &'a Build,
        why: Cancellation,
    ) -> Done<'a>;

    /// Ends a Build that has nothing to do.
    fn skip<'a>(&'a self, workspace: &'a Workspace, build: &'a Build) -> Done<'a>;

    /// Ends a Build that cannot run.
    fn fail<'a>(&'a self, workspace: &'a Workspace, build: &'a Build, why: &'a str) -> Done<'a>;

    /// Points tags of a stream at images.
    fn tag<'a>(
        &'a self,
        catalog: &'a Catalog,
        stream: &'a str,
        tags: &'a [(&'a str, &'a ImageRef)],
    ) -> Done<'a>;

    /// Removes a tag, and these images from the history of the others.
    fn untag<'a>(
        &'a self,
        catalog: &'a Catalog,
        stream: &'a str,
        tag: Option<&'a str>,
        images: &'a [&'a ImageRef],
    ) -> Done<'a>;

    /// Whether a stream's status is laminate's to fill from its spec.
    fn needs_import(&self) -> bool;

    /// Stops believing what the registry was seen to hold.
    fn forget(&self) {}
}

/// For the controller. `storage` is for the local runner.
pub fn for_controller(
    kinds: &Kinds,
    runner: build_settings::Runner,
    storage: PathBuf,
    on_finished: OnFinished,
) -> Box<dyn Builds> {
    match kinds.platform {
        Platform::OpenShift => Box::new(OpenShift::new(kinds.clone())),
        Platform::Crd => Box::new(Crd::new(
            kinds.clone(),
            Runner::new(runner, storage),
            on_finished,
        )),
    }
}

/// For those who start Builds and read their logs, and run none.
pub fn for_client(kinds: &Kinds) -> Box<dyn Builds> {
    for_controller(
        kinds,
        build_settings::Runner::Job,
        PathBuf::new(),
        Box::new(|_| {}),
    )
}
