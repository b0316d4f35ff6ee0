//! The per-node content of recent revisions, which a pool's two tasks share.
//!
//! The image task puts in what it gathers. Anything older comes from the registry.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};

use super::context::Context;
use crate::api::lock;
use crate::api::reference::ImageRef;
use crate::plan::content::Content;

/// For each pool: its newest, its target, its last good revision, and one to spare.
const KEPT: usize = 4;
/// How long a variant is safe from collection before any Node names it.
const GRACE: Duration = Duration::from_secs(60);

/// With their IDs, the most recently used first.
type Recent = Vec<(String, Arc<Content>)>;

#[derive(Default)]
pub struct Contents {
    by_pool: Mutex<HashMap<String, Recent>>,
    /// When each variant was pushed that no Node has been seen to name.
    unclaimed: Mutex<HashMap<ImageRef, Instant>>,
}

impl Contents {
    pub fn get(&self, pool: &str, id: &str) -> Option<Arc<Content>> {
        let mut by_pool = lock(&self.by_pool);
        let recent = by_pool.get_mut(pool)?;

        let place = recent.iter().position(|(known, _)| known == id)?;
        recent[..=place].rotate_right(1);
        Some(Arc::clone(&recent[0].1))
    }

    pub fn put(&self, pool: &str, id: &str, content: Arc<Content>) {
        let mut by_pool = lock(&self.by_pool);
        let recent = by_pool.entry(pool.to_owned()).or_default();

        recent.retain(|(known, _)| known != id);
        recent.insert(0, (id.to_owned(), content));
        recent.truncate(KEPT);
    }

    pub fn note_push(&self, variant: &ImageRef) {
        lock(&self.unclaimed).insert(variant.clone(), Instant::now());
    }

    /// The variants that must stay although they are not `in_use`.
    pub fn unclaimed(&self, in_use: &BTreeSet<ImageRef>) -> Vec<ImageRef> {
        let mut unclaimed = lock(&self.unclaimed);
        unclaimed.retain(|variant, pushed| !in_use.contains(variant) && pushed.elapsed() < GRACE);

        unclaimed.keys().cloned().collect()
    }
}

impl Context {
    pub async fn content(&self, pool: &str, id: &str) -> Result<Arc<Content>> {
        if let Some(content) = self.contents.get(pool, id) {
            return Ok(content);
        }

        let key = self.key().context("there is no cluster key")?;
        let content = self.builder.workspace.load_content(pool, id, &key).await?;

        let content = Arc::new(content);
        self.contents.put(pool, id, Arc::clone(&content));
        Ok(content)
    }
}
