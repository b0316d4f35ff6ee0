//! Answers one request: who may ask it, and what the CRDs say to it.

use anyhow::{Context, Result, bail};
use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::{AsyncBufReadExt, TryStreamExt};
use http::{Method, Request, StatusCode, header};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::api::PostParams;
use serde_json::{Value, json};

use super::front_proxy::User;
use super::present::{self, Form};
use super::route::{self, Call, Route};
use super::{discovery, strategic};
use crate::api::build::{self, Build};
use crate::api::describe;
use crate::api::stream::{items, text};
use crate::build::catalog::Kinds;
use crate::build::logs;
use crate::cluster::refusal;

/// What kube-apiserver itself accepts.
const BODY_LIMIT: usize = 3 << 20;
const CONFLICT_TRIES: usize = 5;

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Refused(StatusCode, String);

struct Served {
    kinds: Kinds,
    call: Call,
    form: Form,
}

pub async fn answer(kinds: Kinds, user: Option<User>, request: Request<Body>) -> Response {
    serve(kinds, user, request).await.unwrap_or_else(|error| {
        let (code, message) = match (error.downcast_ref(), error.downcast_ref()) {
            (Some(Refused(code, message)), _) => (*code, message.clone()),
            (_, Some(kube::Error::Api(status))) => (StatusCode::from_u16(status.code).unwrap_or(StatusCode::BAD_GATEWAY), status.message.clone()),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, describe(&error)),
        };
        let reason = match code.as_u16() {
            409 if message.contains("already exists") => "AlreadyExists".to_owned(),
            410 => "Expired".to_owned(),
            422 => "Invalid".to_owned(),
            _ => code.canonical_reason().unwrap_or_default().replace(' ', ""),
        };
        let status = json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "message": message, "reason": reason, "code": code.as_u16()});
        (code, Json(status)).into_response()
    })
}

async fn serve(kinds: Kinds, user: Option<User>, request: Request<Body>) -> Result<Response> {
    let user = user.ok_or_else(|| {
        Refused(
            StatusCode::UNAUTHORIZED,
            "this server answers only through kube-apiserver".to_owned(),
        )
    })?;
    let (head, body) = request.into_parts();
    let call = match route::parse(
        &head.method,
        head.uri.path(),
        head.uri.query().unwrap_or_default(),
    ) {
        None => bail!(Refused(
            StatusCode::NOT_FOUND,
            "the server could not find the requested resource".to_owned()
        )),
        Some(Route::Discovery(group)) => return Ok(Json(discovery::list(group)).into_response()),
        Some(Route::Call(call)) => call,
    };
    authorise(&kinds, &user, &call).await?;
    if !call.resource.verbs.contains(&call.verb) {
        bail!(Refused(
            StatusCode::METHOD_NOT_ALLOWED,
            format!("{} does not support {}", call.resource.name, call.verb)
        ));
    }
    let header = |name| {
        head.headers
            .get(name)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    };
    let mut served = Served {
        form: Form::accepted(header(header::ACCEPT)),
        kinds,
        call,
    };
    served.confine()?;
    let bytes = axum::body::to_bytes(body, BODY_LIMIT)
        .await
        .map_err(|error| Refused(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()))?;
    let content_type = header(header::CONTENT_TYPE);
    let body: Value = match served.call.verb {
        "create" | "update" | "patch" => serde_json::from_slice(&bytes)
            .ok()
            .or_else(|| crate::config::documents::parse(&bytes).ok()?.pop()),
        _ => Some(serde_json::from_slice(&bytes).unwrap_or_default()),
    }
    .ok_or_else(|| {
        Refused(
            StatusCode::BAD_REQUEST,
            "the body is not JSON or YAML".to_owned(),
        )
    })?;
    let answer = match (served.call.resource.name, served.call.verb) {
        ("builds/log", _) => return served.log().await,
        (_, "watch") => return served.watch().await,
        ("imagestreamtags", _) => served.tags().await?,
        ("buildconfigs/instantiate" | "builds/clone", _) => served.start_build(&body).await?,
        (_, "patch") if content_type.starts_with("application/strategic") => {
            served.patch(&body).await?
        }
        (_, "patch") => served.pass_on(Method::PATCH, content_type, body).await?,
        _ => {
            served
                .pass_on(head.method.clone(), "application/json", body)
                .await?
        }
    };
    let code = if served.call.verb == "create" {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    };
    Ok((code, Json(served.form.show(served.call.resource, answer))).into_response())
}

async fn authorise(kinds: &Kinds, user: &User, call: &Call) -> Result<()> {
    let (resource, subresource) = call
        .resource
        .name
        .split_once('/')
        .unwrap_or((call.resource.name, ""));
    // As in kube-apiserver, a list that selects one name counts as being of that name.
    let selected = call
        .query
        .get("fieldSelector")
        .and_then(|fields| fields.strip_prefix("metadata.name="))
        .filter(|name| !name.contains(',') && matches!(call.verb, "list" | "watch"));
    let attributes = json!({"group": call.resource.group, "version": "v1", "resource": resource, "subresource": subresource, "verb": call.verb, "namespace": call.namespace, "name": call.name.as_deref().or(selected)});
    let review = serde_json::from_value(
        json!({"spec": {"user": user.name, "groups": user.groups, "extra": user.extra, "resourceAttributes": attributes}}),
    )?;
    let verdict = kinds
        .cluster
        .all::<SubjectAccessReview>()
        .create(&PostParams::default(), &review)
        .await
        .context("authorising")?;
    if !verdict.status.is_some_and(|status| status.allowed) {
        bail!(Refused(
            StatusCode::FORBIDDEN,
            format!(
                "user {:?} may not {} {}.{}",
                user.name, call.verb, call.resource.name, call.resource.group
            )
        ));
    }
    Ok(())
}

impl Served {
    /// Other namespaces are empty. They must answer all the same, or they could not be deleted.
    fn confine(&mut self) -> Result<()> {
        let own = &self.kinds.cluster.namespace;
        match self.call.verb {
            _ if self
                .call
                .namespace
                .as_ref()
                .is_none_or(|namespace| namespace == own) => {}
            "list" | "watch" | "deletecollection" => drop(
                self.call
                    .query
                    .insert("labelSelector".to_owned(), "nothing,!nothing".to_owned()),
            ),
            _ => bail!(Refused(
                StatusCode::NOT_FOUND,
                format!(
                    "laminate keeps streams and builds in namespace {own} alone; pass -n {own}"
                )
            )),
        }
        Ok(())
    }

    fn url(&self, kind: &str, name: Option<&str>) -> Result<String> {
        let query = reqwest::Url::parse_with_params("http://query/", &self.call.query)?;
        Ok(format!(
            "{}{}?{}",
            self.kinds.api(kind).resource_url(),
            name.map(|name| format!("/{name}")).unwrap_or_default(),
            query.query().unwrap_or_default()
        ))
    }

    async fn pass_on(&self, method: Method, content_type: &str, mut body: Value) -> Result<Value> {
        let kind = self.call.resource.kind;
        if body["kind"] == kind {
            body["apiVersion"] = json!(self.kinds.resource(kind).api_version);
        }
        let bytes = if body.is_null() {
            Vec::new()
        } else {
            serde_json::to_vec(&body)?
        };
        let request = Request::builder()
            .method(method)
            .uri(self.url(kind, self.call.name.as_deref())?)
            .header(header::CONTENT_TYPE, content_type);
        Ok(self
            .kinds
            .cluster
            .client
            .request(request.body(bytes)?)
            .await?)
    }

    async fn patch(&self, patch: &Value) -> Result<Value> {
        let mut tries = 0;
        loop {
            let mut object = serde_json::to_value(
                self.kinds
                    .api(self.call.resource.kind)
                    .get(self.name())
                    .await?,
            )?;
            strategic::apply(&mut object, patch, "");
            tries += 1;
            match self.pass_on(Method::PUT, "application/json", object).await {
                Err(error)
                    if error.downcast_ref().and_then(refusal) == Some(409)
                        && tries < CONFLICT_TRIES => {}
                outcome => return outcome,
            }
        }
    }

    async fn watch(self) -> Result<Response> {
        let request = Request::get(self.url(self.call.resource.kind, None)?).body(Vec::new())?;
        let (form, resource) = (self.form, self.call.resource);
        let events = self
            .kinds
            .cluster
            .client
            .request_stream(request)
            .await?
            .lines()
            .map_ok(move |line| {
                let mut event: Value = serde_json::from_str(&line).unwrap_or_default();
                event["object"] = form.show(resource, event["object"].take());
                format!("{event}\n")
            });
        Ok((
            [(header::CONTENT_TYPE, "application/json")],
            Body::from_stream(events),
        )
            .into_response())
    }

    async fn tags(&self) -> Result<Value> {
        let streams: Value = self
            .kinds
            .cluster
            .client
            .request(Request::get(self.url("ImageStream", None)?).body(Vec::new())?)
            .await?;
        let mut tags = items(&streams["items"]).flat_map(present::tags);
        let Some(name) = &self.call.name else {
            return Ok(json!({"metadata": streams["metadata"], "items": tags.collect::<Vec<_>>()}));
        };
        Ok(tags
            .find(|tag| tag["metadata"]["name"] == **name)
            .ok_or_else(|| {
                Refused(
                    StatusCode::NOT_FOUND,
                    format!("imagestreamtags.image.openshift.io {name:?} not found"),
                )
            })?)
    }

    async fn start_build(&self, request: &Value) -> Result<Value> {
        // Annotations are not passed on: laminate's own say what a Build's image may be used for.
        let (mut config, mut request) = (
            self.name().to_owned(),
            json!({"dockerStrategyOptions": request["dockerStrategyOptions"], "triggeredBy": request["triggeredBy"]}),
        );
        if self.call.resource.name == "builds/clone" {
            let earlier = Build(self.kinds.api("Build").get(self.name()).await?);
            config = earlier
                .annotation(build::CONFIG_NAME)
                .unwrap_or_default()
                .to_owned();
            request["dockerStrategyOptions"] = earlier.spec()["strategy"]["dockerStrategy"].clone();
        }
        Ok(serde_json::to_value(
            self.kinds.instantiate(&config, None, &request).await?.0,
        )?)
    }

    /// A follower is kept waiting until there is a log: on an error, oc would ask again without a pause.
    async fn log(self) -> Result<Response> {
        let (build, query) = (
            Build(self.kinds.api("Build").get(self.name()).await?),
            &self.call.query,
        );
        if build.phase() == "Cancelled"
            && text(build.status("outputDockerImageReference")).is_empty()
        {
            bail!(Refused(
                StatusCode::BAD_REQUEST,
                format!(
                    "build {} was cancelled before it started, and has no log",
                    build.name()
                )
            ));
        }
        let mut tail: Option<usize> = query.get("tailLines").and_then(|count| count.parse().ok());
        let pieces = logs::read(
            self.kinds.clone(),
            build.name(),
            query.get("follow").is_some_and(|follow| follow == "true"),
        )
        .map_ok(move |piece| {
            let lines: Vec<&[u8]> = piece.split_inclusive(|byte| *byte == b'\n').collect();
            lines[tail
                .take()
                .map_or(0, |count| lines.len().saturating_sub(count))..]
                .concat()
        });
        Ok((
            [(header::CONTENT_TYPE, "text/plain")],
            Body::from_stream(pieces),
        )
            .into_response())
    }

    fn name(&self) -> &str {
        self.call.name.as_deref().unwrap_or_default()
    }
}
