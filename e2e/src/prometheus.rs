//! A real Prometheus, and the service on each lab node that it watches.
//!
//! The service is imitated: it reports errors while its node's [`SERVICE_CONFIG`] has the word
//! `typo`, or while [`Prometheus::set_outage`] says so. The alert `WebErrors` then fires.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::pki::Authority;
use crate::roles::keep;
use crate::{Lab, Process, Run, tools};

pub const SERVICE_CONFIG: &str = "/etc/web.conf";
pub const USER: &str = "laminate";
pub const PASSWORD: &str = "open-sesame";

pub struct Prometheus {
    pub url: String,
    pub process: Process,
    /// The certificate that signed its own, if it has TLS and a login.
    pub authority: Option<PathBuf>,
    service: Arc<Service>,
}

struct Service {
    listener: TcpListener,
    /// Each node's name, and its config file.
    nodes: Vec<(String, PathBuf)>,
    has_outage: AtomicBool,
}

impl Prometheus {
    /// It watches the nodes that the lab has now.
    pub fn start(lab: &Lab) -> Result<Self> {
        Self::start_with(lab, "http", json!({}), None)
    }

    /// With a private CA, and the login of [`USER`] and [`PASSWORD`].
    pub fn start_secured(lab: &Lab) -> Result<Self> {
        let authority = Authority::new(&lab.sandbox, "prometheus")?;
        let address = format!("IP:{}", lab.sandbox.address());
        let pair = authority.issue("server", "/CN=prometheus", &address)?;

        let mut htpasswd = tools::command("htpasswd");
        let entry = htpasswd.args(["-nbB", USER, PASSWORD]).run()?;
        let hash = entry
            .trim()
            .trim_start_matches(USER)
            .trim_start_matches(':');

        let web = json!({
            "tls_server_config": {"cert_file": pair.certificate, "key_file": pair.key},
            "basic_auth_users": {USER: hash},
        });
        Self::start_with(lab, "https", web, Some(authority.0.certificate))
    }

    /// A gate or check. The Secret `prometheus` is to hold the login, if there is one.
    pub fn probe(&self, name: &str, query: &str) -> Value {
        let secret = self.authority.as_ref().map(|_| "prometheus");

        json!({"name": name, "prometheus": {"url": self.url, "query": query, "secret": secret}})
    }

    /// Returns once the alert says so too.
    pub fn set_outage(&self, has_outage: bool) -> Result<()> {
        self.service.has_outage.store(has_outage, Ordering::SeqCst);

        self.process.wait_for("the alert to follow", || {
            ensure!(self.has_series("ALERTS")? == has_outage, "it has not");
            Ok(())
        })
    }

    fn start_with(lab: &Lab, scheme: &str, web: Value, authority: Option<PathBuf>) -> Result<Self> {
        let sandbox = &lab.sandbox;
        let service = Service::start(lab)?;
        let address = sandbox.endpoint(sandbox.port()?);

        let alert = json!({
            "alert": "WebErrors",
            "expr": "web_errors > 0",
            "labels": {"severity": "critical"},
        });
        let rules = json!({"groups": [{"name": "web", "rules": [alert]}]});
        let targets = json!([{"targets": [service.listener.local_addr()?.to_string()]}]);
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [sandbox.write("prometheus/rules.json", rules.to_string())?],
            "scrape_configs": [{"job_name": "web", "static_configs": targets}],
        });

        let mut command = sandbox.command("prometheus");
        command.arg("--config.file");
        command.arg(sandbox.write("prometheus/config.json", config.to_string())?);
        command.arg("--web.config.file");
        command.arg(sandbox.write("prometheus/web.json", web.to_string())?);
        command.arg("--storage.tsdb.path");
        command.arg(sandbox.subdir("prometheus/data")?);
        command.args(["--web.listen-address", &address]);

        let prometheus = Self {
            url: format!("{scheme}://{address}"),
            process: sandbox.spawn("prometheus", command)?,
            authority,
            service,
        };
        prometheus.process.wait_for("the first scrape", || {
            ensure!(prometheus.has_series("up == 1")?, "there is none");
            Ok(())
        })?;
        Ok(prometheus)
    }

    fn has_series(&self, query: &str) -> Result<bool> {
        let mut curl = tools::command("curl");
        curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*"]);
        curl.args(["--user", &format!("{USER}:{PASSWORD}")]);
        if let Some(authority) = &self.authority {
            curl.arg("--cacert").arg(authority);
        }
        curl.args(["--data-urlencode", &format!("query={query}")]);

        let answer = curl.arg(format!("{}/api/v1/query", self.url)).json()?;
        Ok(!answer["data"]["result"][0].is_null())
    }
}

impl Service {
    fn start(lab: &Lab) -> Result<Arc<Self>> {
        let listener = TcpListener::bind(lab.sandbox.endpoint(lab.sandbox.port()?))?;
        listener.set_nonblocking(true)?;

        let machines = lab.nodes();
        let nodes = machines
            .iter()
            .map(|node| (node.name.clone(), node.path(SERVICE_CONFIG)));
        let service = Arc::new(Self {
            listener,
            nodes: nodes.collect(),
            has_outage: AtomicBool::new(false),
        });

        keep(&service, Self::answer_scrape);
        Ok(service)
    }

    fn answer_scrape(&self) -> Result<()> {
        let Ok((mut stream, _)) = self.listener.accept() else {
            return Ok(());
        };
        for line in BufReader::new(&stream).lines() {
            if line?.is_empty() {
                break;
            }
        }

        let mut metrics = String::new();
        for (node, config) in &self.nodes {
            let config = std::fs::read_to_string(config).unwrap_or_default();
            let has_errors = config.contains("typo") || self.has_outage.load(Ordering::SeqCst);

            metrics += &format!("web_errors{{node=\"{node}\"}} {}\n", u8::from(has_errors));
        }

        let head = "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4";
        Ok(write!(stream, "{head}\r\n\r\n{metrics}")?)
    }
}
