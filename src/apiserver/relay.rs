//! Carries out an authorised call on the CRDs. `present` gives the answer OpenShift's form.

use anyhow::Result;
use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::{AsyncBufReadExt, TryStreamExt};
use http::{Method, Request, StatusCode, header};
use serde_json::{Value, json};

use super::failure::refused;
use super::present::{self, Form};
use super::route::Call;
use super::strategic;
use crate::api::build::{self, BuildRequest, Phase};
use crate::build::backend;
use crate::build::catalog::Kinds;
use crate::cluster::is_conflict;

const CONFLICT_TRIES: usize = 5;

pub struct Relay {
    kinds: Kinds,
    call: Call,
    form: Form,
}

impl Relay {
    /// Fails for a call that cannot be answered in its namespace.
    pub fn new(kinds: Kinds, mut call: Call, form: Form) -> Result<Self> {
        confine(&mut call, &kinds.cluster.namespace)?;

        Ok(Self { kinds, call, form })
    }

    pub fn verb(&self) -> &'static str {
        self.call.verb
    }

    pub async fn respond(
        self,
        method: Method,
        content_type: &str,
        body: Value,
    ) -> Result<Response> {
        let answer = match (self.call.resource.name, self.call.verb) {
            ("builds/log", _) => return self.log().await,
            (_, "watch") => return self.watch().await,
            ("imagestreamtags", _) => self.tags().await?,
            ("buildconfigs/instantiate" | "builds/clone", _) => self.start_build(body).await?,
            (_, "patch") if content_type.starts_with("application/strategic") => {
                self.patch(&body).await?
            }
            (_, "patch") => self.pass_on(Method::PATCH, content_type, body).await?,
            _ => self.pass_on(method, "application/json", body).await?,
        };

        let code = match self.call.verb {
            "create" => StatusCode::CREATED,
            _ => StatusCode::OK,
        };
        Ok((code, Json(self.form.show(self.call.resource, answer))).into_response())
    }

    fn url(&self, kind: &str, name: Option<&str>) -> Result<String> {
        let mut url = self.kinds.api(kind).resource_url().to_owned();
        if let Some(name) = name {
            url = format!("{url}/{name}");
        }

        let with_query = reqwest::Url::parse_with_params("http://query/", &self.call.query)?;
        Ok(format!("{url}?{}", with_query.query().unwrap_or_default()))
    }

    async fn pass_on(&self, method: Method, content_type: &str, mut body: Value) -> Result<Value> {
        let kind = self.call.resource.kind;
        if body["kind"] == kind {
            body["apiVersion"] = json!(self.kinds.platform.resource(kind).api_version);
        }

        let bytes = if body.is_null() {
            Vec::new()
        } else {
            serde_json::to_vec(&body)?
        };
        let request = Request::builder()
            .method(method)
            .uri(self.url(kind, self.call.name.as_deref())?)
            .header(header::CONTENT_TYPE, content_type)
            .body(bytes)?;

        Ok(self.kinds.cluster.client.request(request).await?)
    }

    /// A CRD takes no strategic patch, so it is applied here, and the object is replaced.
    async fn patch(&self, patch: &Value) -> Result<Value> {
        let objects = self.kinds.api(self.call.resource.kind);
        let mut tries = 0;

        loop {
            let mut object = serde_json::to_value(objects.get(self.name()).await?)?;
            strategic::apply(&mut object, patch, "");

            let outcome = self.pass_on(Method::PUT, "application/json", object).await;
            tries += 1;

            if !outcome.as_ref().is_err_and(is_conflict) || tries == CONFLICT_TRIES {
                return outcome;
            }
        }
    }

    async fn watch(self) -> Result<Response> {
        let request = Request::get(self.url(self.call.resource.kind, None)?).body(Vec::new())?;
        let client = &self.kinds.cluster.client;
        let lines = client.request_stream(request).await?.lines();

        let form = self.form;
        let resource = self.call.resource;
        let events = lines.map_ok(move |line| {
            let mut event: Value = serde_json::from_str(&line).unwrap_or_default();
            event["object"] = form.show(resource, event["object"].take());

            format!("{event}\n")
        });

        let headers = [(header::CONTENT_TYPE, "application/json")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    async fn tags(&self) -> Result<Value> {
        let request = Request::get(self.url("ImageStream", None)?).body(Vec::new())?;
        let list: Value = self.kinds.cluster.client.request(request).await?;

        let streams = list["items"].as_array().into_iter().flatten();
        let mut tags = streams.flat_map(present::tags);

        let Some(name) = &self.call.name else {
            return Ok(json!({"metadata": list["metadata"], "items": tags.collect::<Vec<_>>()}));
        };

        let unknown = || {
            refused(
                StatusCode::NOT_FOUND,
                format!("imagestreamtags.image.openshift.io {name:?} not found"),
            )
        };
        tags.find(|tag| tag["metadata"]["name"] == **name)
            .ok_or_else(unknown)
    }

    async fn start_build(&self, body: Value) -> Result<Value> {
        let malformed = |error: serde_json::Error| {
            refused(
                StatusCode::BAD_REQUEST,
                format!("the BuildRequest: {error}"),
            )
        };
        let mut request: BuildRequest = serde_json::from_value(body).map_err(malformed)?;
        let mut config = self.name().to_owned();

        if self.call.resource.name == "builds/clone" {
            let earlier = self.kinds.build(self.name()).await?;

            config = earlier
                .annotation(build::CONFIG_NAME)
                .unwrap_or_default()
                .to_owned();
            request.docker_strategy_options = earlier.spec.options();
        }

        let started = backend::for_client(&self.kinds)
            .instantiate(&config, None, request)
            .await?;
        let stored = self.kinds.api("Build").get(started.name()).await?;

        Ok(serde_json::to_value(stored)?)
    }

    /// A follower is kept waiting until there is a log: on an error, oc would ask again without a
    /// pause.
    async fn log(self) -> Result<Response> {
        let build = self.kinds.build(self.name()).await?;
        if build.phase() == Phase::Cancelled
            && build.status.output_docker_image_reference.is_empty()
        {
            let message = format!(
                "build {} was cancelled before it started, and has no log",
                build.name()
            );
            return Err(refused(StatusCode::BAD_REQUEST, message));
        }

        let query = &self.call.query;
        let follow = query.get("follow").is_some_and(|follow| follow == "true");
        let mut tail: Option<usize> = query.get("tailLines").and_then(|count| count.parse().ok());

        // The first piece is all that there was so far.
        let pieces = backend::for_client(&self.kinds).log(build.name(), follow);
        let pieces = pieces.map_ok(move |piece| match tail.take() {
            Some(count) => last_lines(&piece, count),
            None => piece,
        });

        let headers = [(header::CONTENT_TYPE, "text/plain")];
        Ok((headers, Body::from_stream(pieces)).into_response())
    }

    fn name(&self) -> &str {
        self.call.name.as_deref().unwrap_or_default()
    }
}

/// Other namespaces are empty. They must answer all the same, or they could not be deleted.
fn confine(call: &mut Call, own: &str) -> Result<()> {
    let namespace = call.namespace.as_deref().unwrap_or(own);
    if namespace == own {
        return Ok(());
    }

    if !matches!(call.verb, "list" | "watch" | "deletecollection") {
        let message =
            format!("laminate keeps streams and builds in namespace {own} alone; pass -n {own}");
        return Err(refused(StatusCode::NOT_FOUND, message));
    }

    let selects_nothing = "nothing,!nothing".to_owned();
    call.query
        .insert("labelSelector".to_owned(), selects_nothing);
    Ok(())
}

fn last_lines(text: &[u8], count: usize) -> Vec<u8> {
    let lines: Vec<&[u8]> = text.split_inclusive(|byte| *byte == b'\n').collect();

    lines[lines.len().saturating_sub(count)..].concat()
}
