//! Asks kube-apiserver whether a user may make a call.

use anyhow::{Context, Result};
use http::StatusCode;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::api::PostParams;
use serde_json::{Value, json};

use super::failure::refused;
use super::front_proxy::User;
use super::route::Call;
use crate::build::catalog::Kinds;

pub async fn authorise(kinds: &Kinds, user: &User, call: &Call) -> Result<()> {
    let spec = json!({
        "user": user.name,
        "groups": user.groups,
        "extra": user.extra,
        "resourceAttributes": attributes(call),
    });

    let review = serde_json::from_value(json!({"spec": spec}))?;
    let reviews = kinds.cluster.all::<SubjectAccessReview>();
    let verdict = reviews
        .create(&PostParams::default(), &review)
        .await
        .context("authorising")?;

    if !verdict.status.is_some_and(|status| status.allowed) {
        let message = format!(
            "user {:?} may not {} {}.{}",
            user.name, call.verb, call.resource.name, call.resource.group
        );
        return Err(refused(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

fn attributes(call: &Call) -> Value {
    let name = call.resource.name;
    let (resource, subresource) = name.split_once('/').unwrap_or((name, ""));

    // As in kube-apiserver, a list that selects one name counts as being of that name.
    let mut selected = None;
    if matches!(call.verb, "list" | "watch") {
        let fields = call
            .query
            .get("fieldSelector")
            .filter(|fields| !fields.contains(','));
        selected = fields.and_then(|fields| fields.strip_prefix("metadata.name="));
    }

    json!({
        "group": call.resource.group,
        "version": "v1",
        "resource": resource,
        "subresource": subresource,
        "verb": call.verb,
        "namespace": call.namespace,
        "name": call.name.as_deref().or(selected),
    })
}
