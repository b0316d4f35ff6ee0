//! The log of a Build of laminate's CRD.
//!
//! It is kept in a ConfigMap beside the Build, and so outlives the pod.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::api::build::Build;
use crate::api::names;
use crate::build::catalog::Kinds;
use crate::build::runner;
use crate::cluster::Cluster;

/// The entry's name carries the format's version.
const TEXT: &str = "log.v1";
/// How many bytes were cut from the start.
const SKIPPED: &str = "skipped";
/// A ConfigMap holds 1 MiB.
const LIMIT: usize = 900_000;
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone)]
struct Reader {
    kinds: Kinds,
    build: String,
    follow: bool,
}

pub async fn save(cluster: &Cluster, build: &Build, log: &str) -> Result<()> {
    let name = config_map_name(build.name());
    let skipped = log.ceil_char_boundary(log.len().saturating_sub(LIMIT));

    let object = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": name,
            "labels": {names::MANAGED_BY: names::MANAGER},
            "ownerReferences": [runner::owner(build)],
        },
        "data": {TEXT: &log[skipped..], SKIPPED: skipped.to_string()},
    });

    let options = PatchParams::apply(names::MANAGER).force();
    let saved = cluster
        .own::<ConfigMap>()
        .patch(&name, &options, &Patch::Apply(object))
        .await;
    saved.with_context(|| format!("keeping the log of Build {}", build.name()))?;

    Ok(())
}

/// The log so far, and with `follow` the rest as it comes.
pub fn read(kinds: Kinds, build: String, follow: bool) -> BoxStream<'static, Result<Vec<u8>>> {
    let reader = Reader {
        kinds,
        build,
        follow,
    };

    stream::try_unfold(Some(0), move |sent| reader.clone().next_piece(sent)).boxed()
}

impl Reader {
    /// `sent` counts the bytes so far, and is `None` after the last piece.
    async fn next_piece(self, sent: Option<usize>) -> Result<Option<(Vec<u8>, Option<usize>)>> {
        let Some(sent) = sent else { return Ok(None) };
        let config_maps = self.kinds.cluster.own::<ConfigMap>();

        loop {
            // The phase first: a finished Build's log is complete.
            let is_last = !self.follow || self.kinds.build(&self.build).await?.is_finished();
            let kept = config_maps.get_opt(&config_map_name(&self.build)).await?;
            let (fresh, end) = after(&kept.unwrap_or_default(), sent);

            if is_last {
                return Ok(Some((fresh, None)));
            }
            if !fresh.is_empty() {
                return Ok(Some((fresh, Some(end))));
            }

            tokio::time::sleep(POLL).await;
        }
    }
}

/// What a kept log has past its first `sent` bytes, and its whole length.
pub(super) fn after(kept: &ConfigMap, sent: usize) -> (Vec<u8>, usize) {
    let entry = |name: &str| kept.data.as_ref()?.get(name);
    let text = entry(TEXT).map_or(&[][..], String::as_bytes);
    let skipped: usize = entry(SKIPPED)
        .and_then(|count| count.parse().ok())
        .unwrap_or(0);

    let fresh = text.get(sent.saturating_sub(skipped)..).unwrap_or_default();
    (fresh.to_vec(), skipped.saturating_add(text.len()))
}

fn config_map_name(build: &str) -> String {
    format!("{build}-log")
}
