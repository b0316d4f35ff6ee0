//! A real distribution registry, and the record of what was asked of it.
//!
//! Every lab has one, for the base and for laminate's images. Tests of the offline commands start
//! one by itself.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use crate::base::{Base, Layer};
use crate::{Process, Run, Sandbox, merge, require};

pub struct Registry {
    /// `address:port`
    pub host: String,
    pub process: Process,
    pub sandbox: Sandbox,
    /// The certificate that signed its own, if it has TLS.
    pub authority: Option<PathBuf>,
    storage: PathBuf,
}

/// One line of the access log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub path: String,
    pub status: u16,
    /// The size of the response's body.
    pub bytes: u64,
}

impl Registry {
    /// An empty, open registry in a sandbox of its own.
    pub fn start() -> Result<Self> {
        Self::start_in(&Sandbox::new()?, &json!({}))
    }

    /// `overrides` is merged into its configuration, to add `auth` or `http.tls` for example.
    pub fn start_in(sandbox: &Sandbox, overrides: &Value) -> Result<Self> {
        Self::start_on(sandbox, sandbox.port()?, overrides)
    }

    /// A fixed port is safe only in a sandbox that has a network of its own.
    pub fn start_on(sandbox: &Sandbox, port: u16, overrides: &Value) -> Result<Self> {
        let address = sandbox.endpoint(port);
        // buildah does not read an IPv6 address in an image's name.
        let host = address.replace("[::1]", "localhost");
        let name = format!("registry-{port}");
        let storage = sandbox.subdir(&name)?;

        let mut config = json!({
            "version": "0.1",
            "log": {"level": "info"},
            "storage": {"filesystem": {"rootdirectory": storage}, "delete": {"enabled": true}},
            "http": {"addr": address, "secret": "lab"},
        });
        merge(&mut config, overrides);
        let config_file = sandbox.write(&format!("{name}.json"), config.to_string())?;

        let mut command = sandbox.command("docker-registry");
        command.arg("serve").arg(config_file);

        let registry = Self {
            host,
            process: Process::new(sandbox, &name, command)?,
            sandbox: sandbox.clone(),
            authority: None,
            storage,
        };
        registry.resume()?;
        Ok(registry)
    }

    /// Starts the process, as after `process.kill()`, and waits until it listens.
    pub fn resume(&self) -> Result<()> {
        self.process.start()?;

        self.process.wait_for("the registry listens", || {
            let announcements = self.process.log().matches("listening on").count();
            let starts = self.process.starts() as usize;
            require(announcements >= starts, "it has not said so")
        })
    }

    /// The directory that holds its blobs.
    pub fn storage(&self) -> &Path {
        &self.storage
    }

    /// `host/name`, where `name` is a repository with or without a tag.
    pub fn reference(&self, name: &str) -> String {
        format!("{}/{name}", self.host)
    }

    pub fn crane(&self, args: &[&str]) -> Command {
        let mut command = self.sandbox.command("crane");
        command.args(args);
        if let Some(authority) = &self.authority {
            command.env("SSL_CERT_FILE", authority);
        }

        command
    }

    /// `repository@sha256:…` for a full reference.
    pub fn pin(&self, reference: &str) -> Result<String> {
        self.crane(&["digest", "--full-ref", reference]).run()
    }

    /// Pushes the CoreOS-shaped base as `os/coreos:stable`.
    pub fn push_base(&self) -> Result<Base> {
        Base::push(self)
    }

    /// Pushes the image `lower` plus a layer as the full reference `tag`, and returns
    /// `repository@sha256:…`.
    pub fn push_layer(&self, lower: &str, layer: &Layer, tag: &str) -> Result<String> {
        let scratch = tempfile::tempdir_in(self.sandbox.dir())?;
        let archive = layer.archive(&scratch.path().join("tree"))?;

        self.push_archive(lower, &archive, tag)
    }

    /// As `push_layer`, for a layer that is a tar file.
    pub fn push_archive(&self, lower: &str, archive: &Path, tag: &str) -> Result<String> {
        let mut append = self.crane(&["append", "--base", lower, "--new_tag", tag]);

        append.arg("--new_layer").arg(archive).run()
    }

    /// Every request answered so far, oldest first. To see what a step did, skip as many as there
    /// were before it.
    pub fn requests(&self) -> Vec<Request> {
        let log = self.process.log();

        log.lines().filter_map(Request::parse).collect()
    }
}

impl Request {
    /// Reads `ADDRESS - USER [TIME] "METHOD PATH PROTOCOL" STATUS BYTES …`.
    fn parse(line: &str) -> Option<Self> {
        // The registry's own messages are in the same log.
        if line.starts_with("time=") {
            return None;
        }

        let (_, request) = line.split_once("] \"")?;
        let words: Vec<&str> = request.split(' ').collect();
        let [method, path, _protocol, status, bytes, ..] = words[..] else {
            return None;
        };

        Some(Self {
            method: method.to_owned(),
            path: path.to_owned(),
            status: status.parse().ok()?,
            bytes: bytes.parse().ok()?,
        })
    }
}
