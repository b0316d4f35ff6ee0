//! What applying or removing an object would change, as the API server tells without storing it.
//!
//! `laminate install --dry-run=server` prints these.

use anyhow::{Context, Result};
use kube::api::{DynamicObject, Patch, PatchParams};
use serde::Serialize;
use serde_json::Value;

use super::{api_of, find, name_of, title};
use crate::api::names;
use crate::cluster::Cluster;
use crate::config::documents;
use crate::plan::diff::unified_diff;

#[derive(Serialize)]
pub struct Change {
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    /// `created`, `changed` or `removed`.
    pub change: &'static str,
    /// Unified hunks of its YAML, for one that is changed.
    pub diff: Option<String>,
}

/// `None` if the cluster has it just so.
pub async fn of_apply(cluster: &Cluster, object: &Value) -> Result<Option<Change>> {
    // The server cannot try a new object, whose namespace may be new too.
    let Some(before) = find(cluster, object).await? else {
        return Ok(Some(Change::new(object, "created", None)));
    };

    let params = PatchParams::apply(names::MANAGER).force().dry_run();
    let after = api_of(cluster, object)
        .patch(name_of(object), &params, &Patch::Apply(object))
        .await
        .with_context(|| format!("trying {}", title(object)))?;

    let diff = unified_diff(&comparable(before)?, &comparable(after)?);
    Ok((!diff.is_empty()).then(|| Change::new(object, "changed", Some(diff))))
}

pub async fn of_removal(cluster: &Cluster, object: &Value) -> Result<Option<Change>> {
    let found = find(cluster, object).await?;
    let is_ours = found.is_some_and(|found| names::is_ours(&found.metadata));

    Ok(is_ours.then(|| Change::new(object, "removed", None)))
}

impl Change {
    fn new(object: &Value, change: &'static str, diff: Option<String>) -> Self {
        Self {
            kind: documents::kind(object).to_owned(),
            namespace: object["metadata"]["namespace"].as_str().map(str::to_owned),
            name: name_of(object).to_owned(),
            change,
            diff,
        }
    }
}

/// As YAML, without what the server keeps for itself.
fn comparable(mut object: DynamicObject) -> Result<String> {
    object.metadata.managed_fields = None;
    object.metadata.resource_version = None;
    object.metadata.generation = None;
    object.data["status"].take();

    Ok(serde_saphyr::to_string(&object)?)
}
