//! What is wrong with a pool's gates, checks or `order` on the face of it.
//!
//! Each message names the field and the cure. What only a server can tell is left to `trial`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;

use super::prometheus;
use crate::api::probe::{Check, Probe, Prometheus, Role};
use crate::api::rollout::RolloutSpec;
use crate::api::span::Span;

/// Kubernetes' limits on a label's value, and on an object's name.
const LONGEST_LABEL: usize = 63;
const LONGEST_NAME: usize = 253;

pub fn check(spec: &RolloutSpec) -> Result<()> {
    let mut titles = BTreeSet::new();
    for (role, probe) in super::all(spec) {
        let is_first = titles.insert(super::title(role, probe));

        check_probe(probe, is_first).with_context(|| field(role, probe))?;
    }

    for check in &spec.checks {
        check_quiet_time(check, spec.node_timeout)
            .with_context(|| field(Role::Check, &check.probe))?;
    }

    for (index, selector) in spec.order.iter().enumerate() {
        check_selector(selector).with_context(|| format!("spec.rollout.order[{index}]"))?;
    }

    Ok(())
}

/// `spec.rollout.gates[quiet]`
pub fn field(role: Role, probe: &Probe) -> String {
    format!("spec.rollout.{}s[{}]", role.as_str(), probe.name)
}

fn check_probe(probe: &Probe, is_first: bool) -> Result<()> {
    ensure!(
        is_name(&probe.name, "-", LONGEST_LABEL),
        "write its name in lower-case letters, digits and hyphens, at most {LONGEST_LABEL}"
    );
    ensure!(is_first, "another has this name; rename one of them");

    match (&probe.prometheus, &probe.pods, &probe.job) {
        (Some(source), None, None) => check_prometheus(source),
        (None, Some(selector), None) => check_pods(selector).context("pods"),
        (None, None, Some(job)) => check_object_name(&job.cron_job).context("job.cronJob"),
        _ => bail!("give it exactly one of prometheus, pods and job"),
    }
}

fn check_prometheus(source: &Prometheus) -> Result<()> {
    check_url(&source.url).context("prometheus.url")?;

    ensure!(
        !source.query.trim().is_empty(),
        "prometheus.query is empty; write one that returns a series while something is wrong"
    );
    prometheus::check_variables(&source.query).context("prometheus.query")?;

    match &source.secret {
        Some(secret) => check_object_name(secret).context("prometheus.secret"),
        None => Ok(()),
    }
}

/// The URL is not repeated in a message, since it may hold a password.
fn check_url(url: &str) -> Result<()> {
    const CURE: &str = "write it like http://prometheus.monitoring:9090";

    let url: http::Uri = url.parse().ok().context(CURE)?;
    let authority = url.authority().context(CURE)?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), CURE);

    ensure!(
        !authority.as_str().contains('@'),
        "it holds a login; move that to a Secret, and name it in `secret`"
    );
    ensure!(url.query().is_none(), "it has a query string; {CURE}");
    Ok(())
}

fn check_pods(selector: &LabelSelector) -> Result<()> {
    ensure!(
        !check_selector(selector)?.selects_all(),
        "it selects every pod, and so would never be quiet; give it matchLabels"
    );

    Ok(())
}

/// The API server checks no selector that stands in a custom resource.
pub fn check_selector(selector: &LabelSelector) -> Result<Selector> {
    for (key, value) in selector.match_labels.iter().flatten() {
        check_label(key, std::slice::from_ref(value))?;
    }
    for expression in selector.match_expressions.iter().flatten() {
        check_label(
            &expression.key,
            expression.values.as_deref().unwrap_or_default(),
        )?;
    }

    Selector::try_from(selector.clone())
        .context("use the operator In or NotIn with values, or Exists or DoesNotExist without them")
}

fn check_label(key: &str, values: &[String]) -> Result<()> {
    let is_word = |text: &str| is_name(&text.to_ascii_lowercase(), "-_.", LONGEST_LABEL);
    let is_key = match key.split_once('/') {
        Some((prefix, name)) => is_name(prefix, "-.", LONGEST_NAME) && is_word(name),
        None => is_word(key),
    };
    ensure!(is_key, "{key:?} cannot be a label's key; correct it");

    for value in values {
        ensure!(
            value.is_empty() || is_word(value),
            "{value:?} cannot be the value of the label {key}; correct it"
        );
    }
    Ok(())
}

pub fn check_object_name(name: &str) -> Result<()> {
    ensure!(
        is_name(name, "-.", LONGEST_NAME),
        "{name:?} is not an object's name; give the name alone, of one in laminate's namespace"
    );

    Ok(())
}

fn check_quiet_time(check: &Check, node_timeout: Span) -> Result<()> {
    if check.probe.prometheus.is_none() {
        ensure!(
            check.quiet_for.is_none(),
            "only a prometheus check has `for`; remove it"
        );
        return Ok(());
    }

    let quiet_for = check.quiet_for();
    ensure!(
        quiet_for < node_timeout,
        "`for` is {quiet_for}, and must be below nodeTimeout, which is {node_timeout}; change \
         one of them"
    );
    Ok(())
}

/// Lower-case letters and digits, with `marks` between them.
fn is_name(text: &str, marks: &str, longest: usize) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();

    text.len() <= longest
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || marks.contains(c))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::describe;

    fn problem(spec: Value) -> String {
        let spec = serde_json::from_value(spec).unwrap();

        check(&spec).map_or_else(|error| describe(&error), |()| String::new())
    }

    #[test]
    fn each_mistake_is_named_with_its_field() {
        let query = |url: &str| json!({"url": url, "query": "up == 0"});
        let gate = |mut gate: Value| {
            gate["name"] = json!("g");
            json!({"gates": [gate]})
        };
        let job = json!({"name": "j", "job": {"cronJob": "a"}});
        let expression = json!({"matchExpressions": [{"key": "a", "operator": "Is"}]});

        let cases = [
            (gate(json!({})), "gates[g]: give it exactly one"),
            (gate(json!({"pods": {}})), "pods: it selects every pod"),
            (
                gate(json!({"pods": {"matchLabels": {"app": "a,b"}}})),
                "\"a,b\" cannot be the value",
            ),
            (
                gate(json!({"prometheus": query("prometheus:9090")})),
                "prometheus.url: write it like",
            ),
            (
                gate(json!({"prometheus": query("https://me:hunter2@p")})),
                "it holds a login",
            ),
            (
                gate(json!({"job": {"cronJob": "other/a"}})),
                "job.cronJob: \"other/a\" is not",
            ),
            (json!({"gates": [job, job]}), "another has this name"),
            (
                json!({"checks": [{"name": "c", "for": "15m", "prometheus": query("http://p")}]}),
                "checks[c]: `for` is 15m, and must be below nodeTimeout",
            ),
            (
                json!({"checks": [{"name": "c", "for": "1s", "job": {"cronJob": "a"}}]}),
                "only a prometheus check has `for`",
            ),
            (json!({"order": [expression]}), "order[0]: use the operator"),
        ];
        for (spec, expected) in cases {
            let problem = problem(spec);

            assert!(problem.contains(expected), "{expected}: {problem}");
            assert!(!problem.contains("hunter2"));
        }

        assert_eq!(problem(json!({"gates": [job], "checks": [job]})), "");
    }
}
