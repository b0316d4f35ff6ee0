//! A request's method and URL → what it asks for, in the terms that RBAC uses.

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
    let parts: Vec<String> = path
        .trim_matches('/')
        .split('/')
        .map(|part| {
            percent_encoding::percent_decode_str(part)
                .decode_utf8_lossy()
                .into_owned()
        })
        .collect();
    // A name goes into the URL of the request that is passed on.
    let is_name = |part: &String| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c))
    };
    let parts: Vec<&str> = parts
        .iter()
        .all(is_name)
        .then(|| parts.iter().map(String::as_str).collect())?;
    let ["apis", group, "v1", rest @ ..] = &parts[..] else {
        return None;
    };
    let group = [BUILD, IMAGE].into_iter().find(|known| known == group)?;
    let (namespace, rest) = match rest {
        [] => return Some(Route::Discovery(group)),
        ["namespaces", namespace, rest @ ..] => (Some((*namespace).to_owned()), rest),
        [_] => (None, rest),
        _ => return None,
    };
    let (resource, name) = match rest {
        [resource] => ((*resource).to_owned(), None),
        [resource, name] => ((*resource).to_owned(), Some(*name)),
        [resource, name, subresource] => (format!("{resource}/{subresource}"), Some(*name)),
        _ => return None,
    };
    let resource = RESOURCES
        .iter()
        .find(|known| known.group == group && known.name == resource)?;
    let query: BTreeMap<String, String> = reqwest::Url::parse(&format!("http://query/?{query}"))
        .ok()?
        .query_pairs()
        .into_owned()
        .collect();
    let is_watch = query
        .get("watch")
        .is_some_and(|watch| !matches!(watch.to_lowercase().as_str(), "0" | "false"));
    let verb = match (method.as_str(), name) {
        ("GET", None) if is_watch => "watch",
        ("GET", None) => "list",
        ("GET", Some(_)) => "get",
        ("POST", _) => "create",
        ("PUT", Some(_)) => "update",
        ("PATCH", Some(_)) => "patch",
        ("DELETE", None) => "deletecollection",
        ("DELETE", Some(_)) => "delete",
        _ => return None,
    };
    Some(Route::Call(Call {
        resource,
        verb,
        namespace,
        name: name.map(str::to_owned),
        query,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subresource_is_its_own_resource_and_no_name_can_climb() {
        let builds = "/apis/build.openshift.io/v1/namespaces/a";
        let Some(Route::Call(call)) = parse(
            &Method::POST,
            &format!("{builds}/buildconfigs/b/instantiate"),
            "",
        ) else {
            panic!()
        };
        assert_eq!(
            (call.resource.name, call.verb, call.name.as_deref()),
            ("buildconfigs/instantiate", "create", Some("b"))
        );
        for rest in [
            "builds/..",
            "builds/a%2F..%2Fb",
            "builds/a%3Fwatch=1",
            "secrets",
        ] {
            assert!(
                parse(&Method::GET, &format!("{builds}/{rest}"), "").is_none(),
                "{rest}"
            );
        }
    }
}
