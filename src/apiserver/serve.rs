//! Reads one request, and has it carried out if its user may ask it.
//!
//! `route` parses the request, `access` says who may ask it, and `relay` puts it to the CRDs.

use anyhow::Result;
use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderName, Request, StatusCode, header};
use serde_json::Value;

use super::failure::{self, refused};
use super::front_proxy::User;
use super::present::Form;
use super::relay::Relay;
use super::route::{self, Route};
use super::{access, discovery};
use crate::build::catalog::Kinds;
use crate::config::documents;

/// What kube-apiserver itself accepts.
const BODY_LIMIT: usize = 3 << 20;

pub async fn answer(kinds: Kinds, user: Option<User>, request: Request<Body>) -> Response {
    serve(kinds, user, request)
        .await
        .unwrap_or_else(|error| failure::response(&error))
}

async fn serve(kinds: Kinds, user: Option<User>, request: Request<Body>) -> Result<Response> {
    let Some(user) = user else {
        return Err(refused(
            StatusCode::UNAUTHORIZED,
            "this server answers only through kube-apiserver",
        ));
    };

    let (head, body) = request.into_parts();
    let query = head.uri.query().unwrap_or_default();
    let call = match route::parse(&head.method, head.uri.path(), query) {
        Some(Route::Call(call)) => call,
        Some(Route::Discovery(group)) => return Ok(Json(discovery::list(group)).into_response()),
        None => {
            return Err(refused(
                StatusCode::NOT_FOUND,
                "the server could not find the requested resource",
            ));
        }
    };

    access::authorise(&kinds, &user, &call).await?;
    if !call.resource.verbs.contains(&call.verb) {
        let message = format!("{} does not support {}", call.resource.name, call.verb);
        return Err(refused(StatusCode::METHOD_NOT_ALLOWED, message));
    }

    let form = Form::accepted(header_text(&head.headers, &header::ACCEPT));
    let relay = Relay::new(kinds, call, form)?;

    let content_type = header_text(&head.headers, &header::CONTENT_TYPE);
    let body = read_body(body, relay.verb()).await?;

    relay.respond(head.method, content_type, body).await
}

fn header_text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> &'a str {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

async fn read_body(body: Body, verb: &str) -> Result<Value> {
    let bytes = axum::body::to_bytes(body, BODY_LIMIT).await;
    let bytes = bytes.map_err(|error| refused(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()))?;

    let json = serde_json::from_slice(&bytes).ok();
    if !matches!(verb, "create" | "update" | "patch") {
        return Ok(json.unwrap_or_default());
    }

    let object = json.or_else(|| documents::parse(&bytes).ok()?.pop());
    object.ok_or_else(|| refused(StatusCode::BAD_REQUEST, "the body is not JSON or YAML"))
}
