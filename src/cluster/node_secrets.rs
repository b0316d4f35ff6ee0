//! Reads the Secrets that NodeConfigs name, each of which has an entry for every node.
//!
//! The controller may not watch Secrets, so it asks for their versions, and reads one again only
//! when that has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::Cluster;
use crate::api::lock;
use crate::plan::content::{SecretEntries, SecretEntry};
use crate::plan::probe::settings::check_object_name;

type Entries = Arc<BTreeMap<String, SecretEntry>>;

/// By name: the version that was last read, and its entries.
#[derive(Default)]
pub struct NodeSecrets(Mutex<BTreeMap<String, (String, Entries)>>);

/// Those of some Secrets that exist.
#[derive(Default)]
pub struct Read {
    pub versions: BTreeMap<String, String>,
    entries: BTreeMap<String, Entries>,
}

impl NodeSecrets {
    pub async fn read(&self, cluster: &Cluster, names: &BTreeSet<String>) -> Result<Read> {
        let mut read = Read::default();

        // What cannot be a name is not asked for, and so is missing.
        for name in names {
            if check_object_name(name).is_err() {
                continue;
            }

            let found = self.read_one(cluster, name).await;
            let found = found.with_context(|| format!("reading Secret {name}"))?;
            if let Some((version, entries)) = found {
                read.versions.insert(name.clone(), version);
                read.entries.insert(name.clone(), entries);
            }
        }

        Ok(read)
    }

    async fn read_one(&self, cluster: &Cluster, name: &str) -> Result<Option<(String, Entries)>> {
        let secrets = cluster.own::<Secret>();

        let known = lock(&self.0).get(name).cloned();
        if let Some((version, entries)) = known {
            let now = secrets.get_metadata_opt(name).await?;
            if now.and_then(|now| now.resource_version()).as_ref() == Some(&version) {
                return Ok(Some((version, entries)));
            }
        }

        let Some(secret) = secrets.get_opt(name).await? else {
            lock(&self.0).remove(name);
            return Ok(None);
        };

        let version = secret.resource_version().unwrap_or_default();
        let data = secret.data.into_iter().flatten();
        let entries = data.map(|(node, bytes)| (node, SecretEntry(bytes.0.into())));

        let found = (version, Arc::new(entries.collect()));
        lock(&self.0).insert(name.to_owned(), found.clone());
        Ok(Some(found))
    }
}

impl Read {
    /// Without those of the nodes that are elsewhere.
    pub fn entries(&self, is_elsewhere: &dyn Fn(&str) -> bool) -> SecretEntries {
        let own = |entries: &Entries| {
            let own = entries.iter().filter(|(node, _)| !is_elsewhere(node));
            own.map(|(node, entry)| (node.clone(), entry.clone()))
                .collect()
        };

        self.entries
            .iter()
            .map(|(name, entries)| (name.clone(), own(entries)))
            .collect()
    }
}
