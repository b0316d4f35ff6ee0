//! A Build's log. It is kept in a ConfigMap beside the Build, and so outlives the pod.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream::{self, BoxStream};
use futures::{AsyncReadExt, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::catalog::Kinds;
use crate::api::build::Build;
use crate::api::names;
use crate::cluster::Cluster;

/// The entry's name carries the format's version.
const TEXT: &str = "log.v1";
/// How many bytes were cut from the start.
const SKIPPED: &str = "skipped";
/// A ConfigMap holds 1 MiB.
const LIMIT: usize = 900_000;
const POLL: Duration = Duration::from_millis(250);

pub async fn save(cluster: &Cluster, build: &Build, log: &str) -> Result<()> {
    let (name, skipped) = (
        format!("{}-log", build.name()),
        log.ceil_char_boundary(log.len().saturating_sub(LIMIT)),
    );
    let object = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "labels": {names::MANAGED_BY: names::MANAGER}, "ownerReferences": [super::runner::owner(build)]},
        "data": {TEXT: &log[skipped..], SKIPPED: skipped.to_string()},
    });
    let saved = cluster
        .own::<ConfigMap>()
        .patch(
            &name,
            &PatchParams::apply(names::MANAGER).force(),
            &Patch::Apply(object),
        )
        .await;
    saved
        .map(drop)
        .with_context(|| format!("keeping the log of Build {}", build.0.name_any()))
}

/// The log so far, and with `follow` the rest as it comes.
pub fn read(kinds: Kinds, build: String, follow: bool) -> BoxStream<'static, Result<Vec<u8>>> {
    if kinds.is_native {
        return native(kinds, build, follow);
    }
    let next = move |sent: Option<usize>| {
        let (kinds, build) = (kinds.clone(), build.clone());
        async move {
            let Some(sent) = sent else { return Ok(None) };
            loop {
                // The phase first: a finished Build's log is complete.
                let is_last = !follow || Build(kinds.api("Build").get(&build).await?).is_finished();
                let data = kinds
                    .cluster
                    .own::<ConfigMap>()
                    .get_opt(&format!("{build}-log"))
                    .await?
                    .and_then(|map| map.data)
                    .unwrap_or_default();
                let (text, skipped) = (
                    data.get(TEXT).map_or(&[][..], String::as_bytes),
                    data.get(SKIPPED)
                        .and_then(|count| count.parse().ok())
                        .unwrap_or(0),
                );
                let fresh = text.get(sent.saturating_sub(skipped)..).unwrap_or_default();
                if is_last || !fresh.is_empty() {
                    return Ok(Some((
                        fresh.to_vec(),
                        Some(skipped + text.len()).filter(|_| !is_last),
                    )));
                }
                tokio::time::sleep(POLL).await;
            }
        }
    };
    stream::try_unfold(Some(0_usize), next).boxed()
}

fn native(kinds: Kinds, build: String, follow: bool) -> BoxStream<'static, Result<Vec<u8>>> {
    use futures::TryStreamExt;
    let open = async move {
        let url = format!(
            "{}/{build}/log?follow={follow}",
            kinds.api("Build").resource_url()
        );
        let reader = Box::pin(
            kinds
                .cluster
                .client
                .request_stream(http::Request::get(url).body(Vec::new())?)
                .await?,
        );
        anyhow::Ok(stream::try_unfold(reader, |mut reader| async move {
            let mut piece = vec![0; 16 << 10];
            let length = reader.read(&mut piece).await?;
            piece.truncate(length);
            Ok((length > 0).then_some((piece, reader)))
        }))
    };
    stream::once(open).try_flatten().boxed()
}
