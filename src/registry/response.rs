//! Reading a registry's answer: its status as an error, and its body within limits.
//!
//! Both `auth` and `transport` get answers, and `retry` tells by these errors what to try again.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};
use serde_json::Value;

use crate::api::clip;

/// For an answer, and between two pieces of one. A whole blob may take as long as it needs.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
const ERROR_BODY_LIMIT: usize = 1 << 20;

/// The registry answered, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: u16,
    message: String,
}

/// How long the registry asked to be left alone.
#[derive(Debug, thiserror::Error)]
#[error("the registry is busy")]
pub struct Busy(pub Duration);

/// A transfer stopped, or delivered other bytes than it should.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Broken(pub String);

/// The HTTP status behind an error, if a registry refused.
pub fn refusal(error: &anyhow::Error) -> Option<u16> {
    let refusal = error.downcast_ref::<Refusal>()?;
    Some(refusal.status)
}

/// Whether the error may mean that a tag exists and cannot move. Each registry has its own status.
pub fn may_be_immutable(error: &anyhow::Error) -> bool {
    matches!(refusal(error), Some(400 | 403 | 409 | 412))
}

/// Turns "not found" into `None`.
pub fn unless_absent<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if refusal(&error) == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Broken> {
    tokio::time::timeout(limit, work)
        .await
        .map_err(|_| Broken(format!("no answer for {} s", limit.as_secs())))
}

/// The whole body, if it is within `limit`.
pub async fn body(mut response: Response, limit: usize) -> Result<Bytes> {
    let mut bytes = Vec::new();

    loop {
        let received = within(STALL_TIMEOUT, response.chunk()).await?;
        let Some(piece) = received.map_err(reqwest::Error::without_url)? else {
            return Ok(bytes.into());
        };

        ensure!(
            bytes.len() + piece.len() <= limit,
            "it is larger than the limit of {} MiB",
            limit >> 20
        );
        bytes.extend_from_slice(&piece);
    }
}

/// Turns any status but success into a [`Refusal`].
pub async fn checked(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }

    let retry_after = retry_after(&response);
    let body = body(response, ERROR_BODY_LIMIT).await.unwrap_or_default();
    let error = anyhow::Error::new(Refusal {
        status: status.as_u16(),
        message: refusal_message(status, &body),
    });

    match retry_after {
        Some(delay) => Err(error.context(Busy(delay))),
        None => Err(error),
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let header = response.headers().get(RETRY_AFTER)?;
    let seconds = header.to_str().ok()?.parse().ok()?;

    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}

fn refusal_message(status: StatusCode, body: &[u8]) -> String {
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    let said = match answer["errors"][0]["message"].as_str() {
        Some(message) => format!(" ({})", clip(message, 200)),
        None => String::new(),
    };
    let advice = match (status.as_u16(), answer["errors"][0]["code"].as_str()) {
        (401 | 403, _) => {
            "; check the login for this registry, and that it may use this repository"
        }
        (404, Some("NAME_UNKNOWN")) => {
            "; check the name, or create the repository if a push does not"
        }
        (404, _) => "; check the name and the tag",
        (412, _) | (_, Some("TAG_INVALID" | "TAG_IMMUTABLE")) => {
            "; if its tags are immutable, exempt latest, from, buil* and *.sig"
        }
        (415, _) => {
            "; it takes only OCI images, so use a base in that format, or in zot set http.compat \
             to [\"docker2s2\"]"
        }
        _ => "",
    };

    format!("the registry answered {status}{said}{advice}")
}
