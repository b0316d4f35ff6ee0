//! Runs a Build with buildah: in a Job, or as a child of the controller.
//!
//! Only laminate's CRDs need this. Both ways are polled, and get their arguments from `work`.

mod job;
mod job_objects;
mod local;
mod verdict;
mod work;

use anyhow::Result;

use self::local::Local;
pub use self::verdict::Progress;
pub use self::work::{Work, contents, owner};
use crate::api::build_settings;

pub enum Runner {
    Job,
    Local(Local),
}

impl Runner {
    pub fn new(kind: build_settings::Runner, storage: std::path::PathBuf) -> Self {
        match kind {
            build_settings::Runner::Job => Self::Job,
            build_settings::Runner::Local => Self::Local(Local::new(storage)),
        }
    }

    /// Starts the work unless it runs, which is how a restarted controller adopts it. With its
    /// progress comes its log.
    pub async fn poll(&self, work: &Work<'_>) -> Result<(Progress, String)> {
        match self {
            Self::Job => job::poll(work).await,
            Self::Local(local) => local.poll(work).await,
        }
    }

    /// Ends the work, and removes what it ran in.
    pub async fn clean_up(&self, work: &Work<'_>) -> Result<()> {
        match self {
            Self::Job => job::remove(work).await,
            Self::Local(local) => {
                local.remove(work);
                Ok(())
            }
        }
    }
}
