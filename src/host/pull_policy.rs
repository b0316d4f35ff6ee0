//! Whether the host's `policy.json` demands anything of an image, such as a signature.
//!
//! rpm-ostree and bootc enforce that file as they pull. What it restricts is left for them to fetch.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Host;
use crate::api::reference::ImageRef;

/// The first that exists counts.
const POLICY_FILES: [&str; 2] = [
    "/etc/containers/policy.json",
    "/usr/share/containers/policy.json",
];

#[derive(Deserialize)]
struct Policy {
    default: Vec<Requirement>,
    /// By transport, and then by scope.
    #[serde(default)]
    transports: BTreeMap<String, BTreeMap<String, Vec<Requirement>>>,
}

#[derive(Deserialize)]
struct Requirement {
    #[serde(rename = "type")]
    kind: String,
}

impl Host {
    pub fn policy_restricts(&self, image: &ImageRef) -> Result<bool> {
        for path in POLICY_FILES {
            if let Some(bytes) = self.root.read(&self.root.resolve(path)?)? {
                let policy: Policy =
                    serde_json::from_slice(&bytes).with_context(|| format!("the host's {path}"))?;

                return Ok(policy.restricts(image));
            }
        }

        Ok(false)
    }
}

impl Policy {
    fn restricts(&self, image: &ImageRef) -> bool {
        let by_scope = self.transports.get("docker");
        let of_scope = scopes(image)
            .into_iter()
            .find_map(|scope| by_scope?.get(&scope));

        let mut requirements = of_scope.unwrap_or(&self.default).iter();
        requirements.any(|requirement| requirement.kind != "insecureAcceptAnything")
    }
}

/// From the narrowest to the widest.
fn scopes(image: &ImageRef) -> Vec<String> {
    let mut scopes = vec![image.to_string(), image.repository().to_owned()];

    let mut rest = image.repository();
    while let Some((namespace, _)) = rest.rsplit_once('/') {
        scopes.push(namespace.to_owned());
        rest = namespace;
    }

    let mut rest = rest.split_once(':').map_or(rest, |(host, _port)| host);
    while let Some((_, domain)) = rest.split_once('.') {
        scopes.push(format!("*.{domain}"));
        rest = domain;
    }

    scopes.push(String::new());
    scopes
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_narrowest_scope_decides() {
        let digest = format!("sha256:{}", "0".repeat(64));
        let image = ImageRef::new("a.example.com:5000/os/worker", &digest).unwrap();
        let any = json!([{"type": "insecureAcceptAnything"}]);
        let signed = json!([{"type": "sigstoreSigned", "keyPath": "/etc/key"}]);

        for (default, scopes, expected) in [
            (&any, json!({}), false),
            (&signed, json!({}), true),
            (&signed, json!({"": any}), false),
            (&any, json!({"b.example.com": signed}), false),
            (&any, json!({"*.example.com": signed}), true),
            (&any, json!({"a.example.com:5000/o": signed}), false),
            (
                &any,
                json!({"a.example.com:5000/os": signed, "": any}),
                true,
            ),
            (
                &any,
                json!({"a.example.com:5000": signed, "a.example.com:5000/os/worker": any}),
                false,
            ),
        ] {
            let policy = json!({"default": default, "transports": {"docker": scopes}}).to_string();
            let (_directory, host) = Host::temporary(&[(POLICY_FILES[0], &policy)]);

            assert_eq!(host.policy_restricts(&image).unwrap(), expected, "{policy}");
        }
    }
}
