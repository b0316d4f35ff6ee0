//! A small client for the API server, far cheaper than starting kubectl for each question.
//!
//! It speaks HTTP/1.0 to a `kubectl proxy` on a Unix socket, which spares it TLS and chunked bodies.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::wait::PATIENCE;

pub(crate) const SOCKET: &str = "api.sock";

/// Acts as the administrator. Paths come from [`path`].
#[derive(Clone)]
pub struct Api {
    /// The socket's directory. Going through it keeps a deep checkout within the limit on socket paths.
    dir: Arc<File>,
}

/// The URL path of an object, or of the collection if `name` is empty.
///
/// `resource` is a lower-case plural, and may start with `NAMESPACE/`; namespaced kinds are otherwise
/// looked for in `laminate`.
pub fn path(resource: &str, name: &str) -> String {
    let (namespace, plural) = resource
        .split_once('/')
        .unwrap_or((crate::NAMESPACE, resource));
    let (group, is_namespaced) = match plural {
        "nodes" | "namespaces" => ("api/v1", false),
        "machineconfigs" | "machineconfigpools" => {
            ("apis/machineconfiguration.openshift.io/v1", false)
        }
        "layeredpools" | "poolrevisions" => ("apis/laminate.dev/v1alpha1", false),
        "customresourcedefinitions" => ("apis/apiextensions.k8s.io/v1", false),
        "apiservices" => ("apis/apiregistration.k8s.io/v1", false),
        "imagestreams" | "buildconfigs" | "builds" => ("apis/laminate.dev/v1alpha1", true),
        "deployments" | "daemonsets" | "replicasets" => ("apis/apps/v1", true),
        "jobs" => ("apis/batch/v1", true),
        "leases" => ("apis/coordination.k8s.io/v1", true),
        "poddisruptionbudgets" => ("apis/policy/v1", true),
        _ => ("api/v1", true),
    };
    let scope = if is_namespaced {
        format!("/namespaces/{namespace}")
    } else {
        String::new()
    };
    format!("/{group}{scope}/{plural}/{name}")
        .trim_end_matches('/')
        .to_owned()
}

impl Api {
    pub(crate) fn new(dir: &Path) -> Result<Self> {
        Ok(Self {
            dir: Arc::new(File::open(dir)?),
        })
    }

    /// `get("machineconfigpools", "worker")`; see [`path`].
    pub fn get(&self, resource: &str, name: &str) -> Result<Value> {
        self.expect("GET", &path(resource, name), None)
    }

    /// As `get`, with `None` for an object that does not exist.
    pub fn find(&self, resource: &str, name: &str) -> Result<Option<Value>> {
        let (status, body) = self.request("GET", &path(resource, name), None)?;
        ensure!(
            matches!(status, 200 | 404),
            "getting {resource} {name}: {status} {}",
            body["message"]
        );
        Ok((status == 200).then_some(body))
    }

    pub fn list(&self, resource: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(
            self.get(resource, "")?["items"].take(),
        )?)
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
        let name = object["metadata"]["name"]
            .as_str()
            .context("the object has no name")?;
        self.expect(
            "APPLY",
            &format!("{}?fieldManager=lab&force=true", path(resource, name)),
            Some(object),
        )
    }

    pub fn delete(&self, resource: &str, name: &str) -> Result<()> {
        self.expect("DELETE", &path(resource, name), None).map(drop)
    }

    /// The events of a watch on a collection's path, starting with what exists. Ends when the connection does.
    pub fn watch(&self, path: &str) -> Result<impl Iterator<Item = Value> + Send + use<>> {
        let (status, reader) =
            self.send("GET", &format!("{path}?watch=true&resourceVersion=0"), None)?;
        ensure!(status == 200, "watching {path}: {status}");
        reader.get_ref().set_read_timeout(None)?;
        Ok(reader
            .lines()
            .map_while(|line| serde_json::from_str(&line.ok()?).ok()))
    }

    /// The body of a request that must succeed.
    pub fn expect(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let (status, answer) = self.request(method, path, body)?;
        ensure!(
            status < 300,
            "{method} {path}: {status} {}",
            answer.get("message").unwrap_or(&answer)
        );
        Ok(answer)
    }

    /// The status and body of any request. A body that is not JSON becomes a string.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<(u16, Value)> {
        let (status, mut reader) = self
            .send(method, path, body)
            .with_context(|| format!("{method} {path}"))?;
        let mut text = String::new();
        reader.read_to_string(&mut text)?;
        Ok((
            status,
            serde_json::from_str(&text).unwrap_or(Value::String(text)),
        ))
    }

    fn send(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(u16, BufReader<UnixStream>)> {
        let (method, media_type) = match method {
            "APPLY" => ("PATCH", "apply-patch+yaml"),
            "PATCH" => ("PATCH", "merge-patch+json"),
            other => (other, "json"),
        };
        let body = body.map(Value::to_string).unwrap_or_default();
        let head = format!(
            "Host: localhost\r\nContent-Type: application/{media_type}\r\nContent-Length: {}",
            body.len()
        );
        let mut stream =
            UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", self.dir.as_raw_fd()))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes())?;
        let mut reader = BufReader::new(stream);
        let head: Vec<String> = reader
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let status = head
            .first()
            .and_then(|line| line.split(' ').nth(1)?.parse().ok());
        Ok((status.context("the proxy did not answer")?, reader))
    }
}
