//! Reads a request's method and URL as what it asks for, in the terms that RBAC uses. `serve` has
//! the resulting `Call` authorised, and `relay` carries it out.

use std::collections::BTreeMap;

use http::Method;

use super::discovery::{BUILD, IMAGE, RESOURCES, Resource};

pub enum Route {
    Discovery(&'static str),
    Call(Call),
}

pub struct Call {
    pub resource: &'static Resource,
    pub verb: &'static str,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub query: BTreeMap<String, String>,
}

/// `None` for a path that is not served.
pub fn parse(method: &Method, path: &str, query: &str) -> Option<Route> {
    let segments: Vec<String> = path.trim_matches('/').split('/').map(decode).collect();
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    // A name goes into the URL of the request that is passed on.
    if !segments.iter().all(|segment| is_name(segment)) {
        return None;
    }

    let ["apis", group, "v1", rest @ ..] = &segments[..] else {
        return None;
    };
    let group = [BUILD, IMAGE].into_iter().find(|known| known == group)?;

    let (namespace, rest) = match rest {
        [] => return Some(Route::Discovery(group)),
        ["namespaces", namespace, rest @ ..] => (Some(*namespace), rest),
        [_] => (None, rest),
        _ => return None,
    };
    let resource = find_resource(group, rest)?;
    let name = rest.get(1).copied();
    let query = parse_query(query)?;

    Some(Route::Call(Call {
        resource,
        verb: verb(method, name, &query)?,
        namespace: namespace.map(str::to_owned),
        name: name.map(str::to_owned),
        query,
    }))
}

fn decode(segment: &str) -> String {
    let decoded = percent_encoding::percent_decode_str(segment);
    decoded.decode_utf8_lossy().into_owned()
}

fn is_name(segment: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._:".contains(c);
    segment.starts_with(|c: char| c.is_ascii_alphanumeric()) && segment.chars().all(is_allowed)
}

/// `segments` is the end of the path: `RESOURCE[/NAME[/SUBRESOURCE]]`.
fn find_resource(group: &str, segments: &[&str]) -> Option<&'static Resource> {
    let wanted = match segments {
        [resource] | [resource, _] => (*resource).to_owned(),
        [resource, _, subresource] => format!("{resource}/{subresource}"),
        _ => return None,
    };

    RESOURCES
        .iter()
        .find(|known| known.group == group && known.name == wanted)
}

fn parse_query(query: &str) -> Option<BTreeMap<String, String>> {
    let url = reqwest::Url::parse(&format!("http://query/?{query}")).ok()?;
    Some(url.query_pairs().into_owned().collect())
}

fn verb(
    method: &Method,
    name: Option<&str>,
    query: &BTreeMap<String, String>,
) -> Option<&'static str> {
    let is_watch = query
        .get("watch")
        .is_some_and(|watch| !matches!(watch.to_lowercase().as_str(), "0" | "false"));

    match (method.as_str(), name) {
        ("GET", None) if is_watch => Some("watch"),
        ("GET", None) => Some("list"),
        ("GET", Some(_)) => Some("get"),
        ("POST", _) => Some("create"),
        ("PUT", Some(_)) => Some("update"),
        ("PATCH", Some(_)) => Some("patch"),
        ("DELETE", None) => Some("deletecollection"),
        ("DELETE", Some(_)) => Some("delete"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subresource_is_its_own_resource_and_no_name_can_climb() {
        let namespace = "/apis/build.openshift.io/v1/namespaces/a";

        let path = format!("{namespace}/buildconfigs/b/instantiate");
        let Some(Route::Call(call)) = parse(&Method::POST, &path, "") else {
            panic!("{path} is not a call");
        };
        assert_eq!(call.resource.name, "buildconfigs/instantiate");
        assert_eq!(call.verb, "create");
        assert_eq!(call.name.as_deref(), Some("b"));

        for rest in [
            "builds/..",
            "builds/a%2F..%2Fb",
            "builds/a%3Fwatch=1",
            "secrets",
        ] {
            let path = format!("{namespace}/{rest}");
            assert!(parse(&Method::GET, &path, "").is_none(), "{rest}");
        }
    }
}
