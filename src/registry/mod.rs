//! Pull, mount, push, credentials and retries.

pub mod access;
pub mod auth;
pub mod credentials;
pub mod mirrors;
mod pull;
mod push;
pub mod signing;
pub mod transport;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, RwLock};

use self::access::Access;
pub use self::pull::unless_absent;
use self::transport::Transport;
use crate::api::lock;

/// Called with what is being copied, the bytes done and the bytes in all.
pub type Progress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

#[derive(Clone)]
pub struct Registry(Arc<Shared>);

struct Shared {
    transport: RwLock<Arc<Transport>>,
    /// `repository@digest` of blobs that were seen there, which spares asking again.
    present: Mutex<HashSet<String>>,
    progress: Progress,
}

/// The registry answered, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: u16,
    message: String,
}

impl Registry {
    pub fn new(access: Access, progress: Progress) -> Self {
        let transport = RwLock::new(Arc::new(Transport::new(access)));
        Self(Arc::new(Shared {
            transport,
            present: Mutex::default(),
            progress,
        }))
    }

    /// Takes up rotated credentials or certificates. Requests under way finish with the old ones.
    pub fn update(&self, access: Access) {
        if self.transport().access != access {
            *self
                .0
                .transport
                .write()
                .unwrap_or_else(std::sync::PoisonError::into_inner) =
                Arc::new(Transport::new(access));
        }
    }

    pub fn access(&self) -> Access {
        self.transport().access.clone()
    }

    /// Stops believing that any blob is where it was seen.
    pub fn forget(&self) {
        lock(&self.0.present).clear();
    }

    fn transport(&self) -> Arc<Transport> {
        Arc::clone(
            &self
                .0
                .transport
                .read()
                .unwrap_or_else(std::sync::PoisonError::into_inner),
        )
    }
}

/// The HTTP status behind an error, if a registry refused.
pub fn refusal(error: &anyhow::Error) -> Option<u16> {
    error
        .downcast_ref::<Refusal>()
        .map(|refusal| refusal.status)
}

/// Progress for a role, which has no terminal: a log line as each large blob starts and ends.
pub fn logged_progress() -> Progress {
    Arc::new(|what, done, total| {
        if total > 32 << 20 && (done == 0 || done == total) {
            tracing::info!("{what}: {} of {} MiB", done >> 20, total >> 20);
        }
    })
}
