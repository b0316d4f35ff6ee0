//! Reads the files of Secrets and ConfigMaps for a build.
//!
//! `plan::build::context` checks and lays out a pool's context. The builder hashes it, and the
//! runners hand it to buildah.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;

use crate::api::build::Volume;
use crate::cluster::Cluster;
use crate::plan::build::context::{self, Files};

pub async fn read(cluster: &Cluster, sources: &[Volume]) -> Result<Files> {
    let mut contents = Vec::new();
    for source in sources {
        contents.push(entries(cluster, source).await?);
    }

    context::lay_out(sources, contents)
}

/// By key. An error names what is missing.
pub async fn entries(cluster: &Cluster, volume: &Volume) -> Result<BTreeMap<String, Vec<u8>>> {
    if volume.is_secret {
        return cluster.secret(&volume.source).await;
    }

    let config_map = cluster.named::<ConfigMap>(&volume.source).await?;
    let mut entries = BTreeMap::new();
    for (key, text) in config_map.data.unwrap_or_default() {
        entries.insert(key, text.into_bytes());
    }
    for (key, bytes) in config_map.binary_data.unwrap_or_default() {
        entries.insert(key, bytes.0);
    }

    Ok(entries)
}
