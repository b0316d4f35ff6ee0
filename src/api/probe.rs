//! Gates and checks: what a rollout asks before and after each node's turn.
//!
//! Both are probes, and differ in when they are asked and in what an objection means.
//! `plan::probe` says what is asked, and `plan::rollout` what follows from the answer.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::span::Span;

/// Metrics lag: a scrape, a rule and an alert's own `for` all take their time.
const DEFAULT_QUIET: Span = Span::seconds(60);

/// One question about a node. It has one of `prometheus`, `pods` and `job`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Probe {
    /// What status and history call it, in lower-case letters, digits and hyphens.
    pub name: String,
    /// Objects while an instant query returns any series.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prometheus: Option<Prometheus>,
    /// Objects while a pod with these labels, of any namespace, runs on the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pods: Option<LabelSelector>,
    /// Objects until a Job succeeds, which is started once a turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobSource>,
    /// With `Drain`, it applies only to turns that drain or reboot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<Only>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    #[serde(flatten)]
    pub probe: Probe,
    /// How long a `prometheus` check must stay quiet. The default is `1m`.
    #[serde(rename = "for", default, skip_serializing_if = "Option::is_none")]
    pub quiet_for: Option<Span>,
}

#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Prometheus {
    /// The server, without `/api/v1/query`.
    pub url: String,
    /// PromQL, in which `$node` is the node's name.
    pub query: String,
    /// A Secret in laminate's namespace, with `token` or with `username` and `password`, and with
    /// `ca.crt` if the server has a private CA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobSource {
    /// A suspended CronJob in laminate's namespace, whose template the Job is made from.
    pub cron_job: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Only {
    Drain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It delays a turn.
    Gate,
    /// It judges one.
    Check,
}

impl Check {
    /// How long it must be quiet to pass.
    pub fn quiet_for(&self) -> Span {
        match self.probe.prometheus {
            Some(_) => self.quiet_for.unwrap_or(DEFAULT_QUIET),
            None => Span::default(),
        }
    }
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Gate => "gate",
            Self::Check => "check",
        }
    }
}
