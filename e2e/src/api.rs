//! A small client for the API server, far cheaper than starting kubectl for each question.
//!
//! It speaks HTTP/1.0 to a `kubectl proxy` on a Unix socket, which spares it TLS and chunked
//! bodies. The [`ControlPlane`](crate::ControlPlane) starts that proxy.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::NAMESPACE;
use crate::proxy::read_head;
use crate::wait::PATIENCE;

pub(crate) const SOCKET: &str = "api.sock";

/// Acts as the administrator. Paths come from [`path`].
#[derive(Clone)]
pub struct Api {
    /// The socket's directory. Going through it keeps a deep checkout within the limit on the
    /// length of a socket's path.
    dir: Arc<File>,
}

struct Response {
    status: u16,
    body: BufReader<UnixStream>,
}

/// The URL path of an object, or of the collection if `name` is empty.
///
/// `resource` is a lower-case plural, and may start with `NAMESPACE/`; namespaced kinds are
/// otherwise looked for in `laminate`.
pub fn path(resource: &str, name: &str) -> String {
    let (namespace, plural) = resource.split_once('/').unwrap_or((NAMESPACE, resource));

    let mut path = group_path(plural).to_owned();
    if is_namespaced(plural) {
        path += &format!("/namespaces/{namespace}");
    }
    path += &format!("/{plural}/{name}");

    path.trim_end_matches('/').to_owned()
}

fn group_path(plural: &str) -> &'static str {
    match plural {
        "machineconfigs" | "machineconfigpools" => "/apis/machineconfiguration.openshift.io/v1",
        "layeredpools" | "poolrevisions" | "nodeconfigs" => "/apis/laminate.dev/v1alpha1",
        "imagestreams" | "buildconfigs" | "builds" => "/apis/laminate.dev/v1alpha1",
        "customresourcedefinitions" => "/apis/apiextensions.k8s.io/v1",
        "apiservices" => "/apis/apiregistration.k8s.io/v1",
        "deployments" | "daemonsets" | "replicasets" => "/apis/apps/v1",
        "jobs" => "/apis/batch/v1",
        "leases" => "/apis/coordination.k8s.io/v1",
        "poddisruptionbudgets" => "/apis/policy/v1",
        "roles" | "clusterroles" => "/apis/rbac.authorization.k8s.io/v1",
        _ => "/api/v1",
    }
}

fn is_namespaced(plural: &str) -> bool {
    const CLUSTER_SCOPED: [&str; 10] = [
        "nodes",
        "nodeconfigs",
        "namespaces",
        "machineconfigs",
        "machineconfigpools",
        "layeredpools",
        "poolrevisions",
        "customresourcedefinitions",
        "apiservices",
        "clusterroles",
    ];

    !CLUSTER_SCOPED.contains(&plural)
}

impl Api {
    pub(crate) fn new(dir: &Path) -> Result<Self> {
        let dir = Arc::new(File::open(dir)?);

        Ok(Self { dir })
    }

    /// `get("machineconfigpools", "worker")`; see [`path`].
    pub fn get(&self, resource: &str, name: &str) -> Result<Value> {
        self.expect("GET", &path(resource, name), None)
    }

    /// As `get`, with `None` for an object that does not exist.
    pub fn find(&self, resource: &str, name: &str) -> Result<Option<Value>> {
        let (status, body) = self.request("GET", &path(resource, name), None)?;

        match status {
            200 => Ok(Some(body)),
            404 => Ok(None),
            _ => bail!("getting {resource} {name}: {status} {}", body["message"]),
        }
    }

    pub fn list(&self, resource: &str) -> Result<Vec<Value>> {
        let mut list = self.get(resource, "")?;

        Ok(serde_json::from_value(list["items"].take())?)
    }

    pub fn create(&self, resource: &str, object: &Value) -> Result<Value> {
        self.expect("POST", &path(resource, ""), Some(object))
    }

    /// A merge patch. `name` may end in `/status`.
    pub fn patch(&self, resource: &str, name: &str, patch: &Value) -> Result<Value> {
        self.expect("PATCH", &path(resource, name), Some(patch))
    }

    /// Creates the object, or replaces what an earlier `apply` of it set.
    pub fn apply(&self, resource: &str, object: &Value) -> Result<Value> {
        let name = object["metadata"]["name"].as_str();
        let name = name.context("the object has no name")?;

        let url = format!("{}?fieldManager=lab&force=true", path(resource, name));
        self.expect("APPLY", &url, Some(object))
    }

    pub fn delete(&self, resource: &str, name: &str) -> Result<()> {
        self.expect("DELETE", &path(resource, name), None)?;
        Ok(())
    }

    /// The events of a watch on a collection's path, starting with what exists. It ends when the
    /// connection does.
    pub fn watch(&self, path: &str) -> Result<impl Iterator<Item = Value> + Send + use<>> {
        let url = format!("{path}?watch=true&resourceVersion=0");
        let Response { status, body } = self.send("GET", &url, None)?;
        ensure!(status == 200, "watching {path}: {status}");

        body.get_ref().set_read_timeout(None)?;
        let lines = body.lines().map_while(Result::ok);
        Ok(lines.map_while(|line| serde_json::from_str(&line).ok()))
    }

    /// The body of a request that must succeed.
    pub fn expect(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let (status, answer) = self.request(method, path, body)?;
        if status >= 300 {
            let message = answer.get("message").unwrap_or(&answer);
            bail!("{method} {path}: {status} {message}");
        }

        Ok(answer)
    }

    /// The status and body of any request. A body that is not JSON becomes a string.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<(u16, Value)> {
        let response = self
            .send(method, path, body)
            .with_context(|| format!("{method} {path}"))?;

        let text = std::io::read_to_string(response.body)?;
        let answer = serde_json::from_str(&text).unwrap_or(Value::String(text));
        Ok((response.status, answer))
    }

    fn send(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Response> {
        let socket = format!("/proc/self/fd/{}/{SOCKET}", self.dir.as_raw_fd());
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(request_text(method, path, body).as_bytes())?;

        let mut body = BufReader::new(stream);
        let status = status_in(&read_head(&mut body)).context("the proxy did not answer")?;
        Ok(Response { status, body })
    }
}

/// `method` may also be `APPLY`, for a server-side apply.
fn request_text(method: &str, path: &str, body: Option<&Value>) -> String {
    let media_type = match method {
        "APPLY" => "apply-patch+yaml",
        "PATCH" => "merge-patch+json",
        _ => "json",
    };
    let method = if method == "APPLY" { "PATCH" } else { method };

    let body = body.map(Value::to_string).unwrap_or_default();
    let length = body.len();
    format!(
        "{method} {path} HTTP/1.0\r\n\
         Host: localhost\r\n\
         Content-Type: application/{media_type}\r\n\
         Content-Length: {length}\r\n\
         \r\n\
         {body}"
    )
}

/// Reads `HTTP/1.0 200 OK`.
fn status_in(head: &[String]) -> Option<u16> {
    let code = head.first()?.split(' ').nth(1)?;

    code.parse().ok()
}
