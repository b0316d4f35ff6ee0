//! A client for OCI registries: pull, mount, push, credentials and retries.
//!
//! `pull`, `push` and `upload` give [`Registry`] its methods. They send requests through
//! `transport`, which logs in by `auth`. `access` holds the settings, and `signing` and `sbom` are
//! built on top.

pub mod access;
pub mod auth;
mod bundle;
pub mod credentials;
mod download;
pub mod mirrors;
mod pull;
mod push;
mod response;
mod retry;
pub mod sbom;
pub mod signing;
pub mod transport;
mod upload;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use self::access::Access;
pub use self::response::{may_be_immutable, refusal, unless_absent};
use self::transport::Transport;
use crate::api::image_name::Name;
use crate::api::lock;

/// Called with what is being copied, the bytes done and the bytes in all.
pub type Progress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

#[derive(Clone)]
pub struct Registry(Arc<Shared>);

struct Shared {
    transport: RwLock<Arc<Transport>>,
    /// By digest: the repositories that a blob was seen in, which spares asking or sending again.
    present: Mutex<HashMap<String, Vec<Name>>>,
    progress: Progress,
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
        if self.transport().access == access {
            return;
        }

        let transport = Arc::new(Transport::new(access));
        let locked = self.0.transport.write();
        *locked.unwrap_or_else(PoisonError::into_inner) = transport;
    }

    pub fn access(&self) -> Access {
        self.transport().access.clone()
    }

    /// Stops believing that any blob is where it was seen.
    pub fn forget(&self) {
        lock(&self.0.present).clear();
    }

    fn transport(&self) -> Arc<Transport> {
        let locked = self.0.transport.read();
        Arc::clone(&locked.unwrap_or_else(PoisonError::into_inner))
    }
}

/// Progress for a role, which has no terminal: a log line as each large blob starts and ends.
pub fn logged_progress() -> Progress {
    const LARGE: u64 = 32 << 20;

    Arc::new(|what, done, total| {
        if total > LARGE && (done == 0 || done == total) {
            tracing::info!("{what}: {} of {} MiB", done >> 20, total >> 20);
        }
    })
}
