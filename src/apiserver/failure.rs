//! Turns an error into the Status that a Kubernetes client expects.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::json;

use crate::api::describe;

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Refused(StatusCode, String);

pub fn refused(code: StatusCode, message: impl Into<String>) -> anyhow::Error {
    Refused(code, message.into()).into()
}

/// The error as a Kubernetes Status.
pub fn response(error: &anyhow::Error) -> Response {
    let (code, message) = if let Some(Refused(code, message)) = error.downcast_ref() {
        (*code, message.clone())
    } else if let Some(kube::Error::Api(status)) = error.downcast_ref() {
        (
            StatusCode::from_u16(status.code).unwrap_or(StatusCode::BAD_GATEWAY),
            status.message.clone(),
        )
    } else {
        (StatusCode::INTERNAL_SERVER_ERROR, describe(error))
    };

    let reason = match code.as_u16() {
        409 if message.contains("already exists") => "AlreadyExists".to_owned(),
        410 => "Expired".to_owned(),
        422 => "Invalid".to_owned(),
        _ => code.canonical_reason().unwrap_or_default().replace(' ', ""),
    };

    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": reason,
        "code": code.as_u16(),
    });
    (code, Json(status)).into_response()
}
