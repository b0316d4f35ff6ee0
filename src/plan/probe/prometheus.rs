//! A query for one node, and the meaning of what Prometheus answers.
//!
//! Only an empty result that the server vouches for is quiet. Whatever is not understood is no
//! answer.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::{Objection, Reply};
use crate::api::{clip, some_of};

const LISTED_SERIES: usize = 2;
const SERIES_LIMIT: usize = 200;
const ERROR_LIMIT: usize = 300;

#[derive(Deserialize)]
struct Body {
    status: String,
    data: Option<Data>,
    #[serde(default)]
    error: String,
    #[serde(default)]
    warnings: Vec<String>,
}

#[derive(Deserialize)]
#[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
enum Data {
    Vector(Vec<Series>),
    Matrix(Vec<Series>),
    Scalar(serde::de::IgnoredAny),
    String(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
struct Series {
    metric: BTreeMap<String, String>,
    /// A time and a number in a string.
    #[serde(default)]
    value: Value,
}

/// A Node's name is a DNS name, and so cannot end a PromQL string. Grafana's `${node}` works too.
pub fn for_node(query: &str, node: &str) -> String {
    query.replace("${node}", node).replace("$node", node)
}

/// A misspelt variable would match no series, and so never object.
pub fn check_variables(query: &str) -> Result<()> {
    for rest in query.split('$').skip(1) {
        let rest = rest.strip_prefix('{').unwrap_or(rest);
        let is_in_name = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
        let name: String = rest.chars().take_while(is_in_name).collect();

        let is_group_number = name.chars().all(|c| c.is_ascii_digit());
        if name != "node" && !is_group_number {
            bail!("${name} is not known; the only variable is $node");
        }
    }

    Ok(())
}

pub fn reply(status: u16, body: &[u8]) -> Reply {
    let body: Option<Body> = serde_json::from_slice(body).ok();

    match (status, body) {
        (200, Some(body)) if body.status == "success" => of_success(body),
        (401 | 403, _) => Reply::Refused(format!(
            "the server answers {status}; give `secret` a token or a login that may query"
        )),
        (400, Some(body)) => Reply::Refused(format!(
            "the server rejects the query: {}",
            clip(&body.error, ERROR_LIMIT)
        )),
        (_, Some(body)) if !body.error.is_empty() => Reply::Unavailable(format!(
            "the query failed: {}",
            clip(&body.error, ERROR_LIMIT)
        )),
        (408 | 429 | 500.., _) => Reply::Unavailable(format!("the server answers {status}")),
        _ => Reply::Refused(format!(
            "the server answers {status}, and not as Prometheus does; correct `url`"
        )),
    }
}

fn of_success(body: Body) -> Reply {
    let Some(Data::Vector(all) | Data::Matrix(all)) = body.data else {
        let why = "the query returns one value, and no series; compare a vector, as in `up == 0`";
        return Reply::Refused(why.to_owned());
    };

    // Thanos and remote reads warn that a store did not answer, and return what the others had.
    if let ([], [warning, ..]) = (&all[..], &body.warnings[..]) {
        return Reply::Unavailable(format!(
            "the result may be partial: {}",
            clip(warning, ERROR_LIMIT)
        ));
    }

    // The server's order differs from one answer to the next.
    let mut all: Vec<(String, &Value)> = all
        .iter()
        .map(|series| (notation(&series.metric), &series.value))
        .collect();
    all.sort_by(|one, other| one.0.cmp(&other.0));

    let Some((_, sample)) = all.first() else {
        return Reply::Quiet;
    };
    let names: Vec<&String> = all.iter().map(|(name, _)| name).collect();

    Reply::Objects(Objection {
        subject: some_of(&names, LISTED_SERIES),
        value: sample[1].as_str().map(|value| clip(value, SERIES_LIMIT)),
    })
}

/// `name{label="value"}`
fn notation(metric: &BTreeMap<String, String>) -> String {
    const NAME: &str = "__name__";

    let name = metric.get(NAME).map_or("", String::as_str);
    let labels: Vec<String> = metric
        .iter()
        .filter(|(label, _)| *label != NAME)
        .map(|(label, value)| format!("{label}={value:?}"))
        .collect();

    clip(&format!("{name}{{{}}}", labels.join(",")), SERIES_LIMIT)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(status: u16, body: Value) -> Reply {
        reply(status, body.to_string().as_bytes())
    }

    fn vector(result: Value) -> Value {
        json!({"status": "success", "data": {"resultType": "vector", "result": result}})
    }

    #[test]
    fn series_are_named_in_one_order_whichever_the_server_chose() {
        let series = |node| json!({"metric": {"__name__": "up", "node": node}, "value": [1, "0"]});

        let Reply::Objects(seen) = of(200, vector(json!([series("c"), series("a"), series("b")])))
        else {
            panic!("it does not object");
        };

        assert_eq!(
            seen.in_full(),
            r#"up{node="a"}, up{node="b"} and 1 more, with the value 0"#
        );
    }

    #[test]
    fn only_an_empty_result_without_a_warning_is_quiet() {
        let mut partial = vector(json!([]));
        partial["warnings"] = json!(["store 1 is down"]);

        assert_eq!(of(200, vector(json!([]))), Reply::Quiet);
        assert!(matches!(of(200, partial), Reply::Unavailable(_)));
        assert!(matches!(of(503, vector(json!([]))), Reply::Unavailable(_)));
        assert!(matches!(
            of(200, json!({"status": "success"})),
            Reply::Refused(_)
        ));
        assert!(matches!(reply(200, b"<html>Sign in"), Reply::Refused(_)));
        assert!(matches!(reply(302, b""), Reply::Refused(_)));
    }

    #[test]
    fn only_the_nodes_name_is_a_variable() {
        let query = r#"label_replace(up{a="$node:9100",b=~"${node}$"}, "c", "$1", "a", "(.*)")"#;

        check_variables(query).unwrap();
        assert!(for_node(query, "n").contains(r#"{a="n:9100",b=~"n$"}"#));
        check_variables(r#"up{node="$nodeName"}"#).unwrap_err();
        check_variables(r#"up{node="${NODE}"}"#).unwrap_err();
    }
}
