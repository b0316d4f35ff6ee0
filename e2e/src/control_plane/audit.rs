//! The API server's log of what laminate asks: how it is turned on, and how it is read.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::flag;
use crate::objects::text;
use crate::{NAMESPACE, Sandbox};

const AUDIT_LOG: &str = "logs/audit.log";

/// A request that one of laminate's ServiceAccounts made.
#[derive(Clone, Debug)]
pub struct Call {
    /// `laminate-controller`, for example.
    pub account: String,
    pub verb: String,
    /// A plural, with any subresource: `machineconfigpools/status`.
    pub resource: String,
    pub name: String,
    pub status: u64,
}

impl Call {
    pub fn is_write(&self) -> bool {
        !matches!(self.verb.as_str(), "get" | "list" | "watch")
    }

    /// Reads a line of the audit log. The last may be only half written.
    fn parse(line: &str) -> Option<Self> {
        let event: Value = serde_json::from_str(line).ok()?;
        let object = &event["objectRef"];

        let user = text(&event["user"]["username"]);
        let account = user.rsplit(':').next().unwrap_or_default();

        let mut resource = text(&object["resource"]).to_owned();
        if let Some(subresource) = object["subresource"].as_str() {
            resource += &format!("/{subresource}");
        }

        Some(Self {
            account: account.to_owned(),
            verb: text(&event["verb"]).to_owned(),
            resource,
            name: text(&object["name"]).to_owned(),
            status: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
        })
    }
}

pub(super) fn flags(sandbox: &Sandbox) -> Result<Vec<String>> {
    let accounts = format!("system:serviceaccounts:{NAMESPACE}");
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [{"level": "Metadata", "userGroups": [accounts]}],
    });
    let policy_file = sandbox.write("audit-policy.json", policy.to_string())?;

    Ok(vec![
        flag("audit-policy-file", &policy_file),
        flag("audit-log-path", &sandbox.dir().join(AUDIT_LOG)),
    ])
}

pub(super) fn calls(sandbox: &Sandbox) -> Result<Vec<Call>> {
    let path = sandbox.dir().join(AUDIT_LOG);
    let log = fs::read_to_string(path).context("reading the audit log")?;

    Ok(log.lines().filter_map(Call::parse).collect())
}
