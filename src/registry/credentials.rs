//! Docker and podman auth files, which pull Secrets also hold.
//!
//! This finds the [`Login`] for an image, in the file or from a credential helper. `auth` then
//! presents it to the registry.

use std::collections::BTreeMap;
use std::process::Stdio;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::api::image_name::Name;
use crate::config::paths::within;

/// Not `Debug`, so that none can be logged.
#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    /// By `host` or `host/path`.
    logins: BTreeMap<String, Login>,
    /// By host; the empty host stands for all.
    helpers: BTreeMap<String, String>,
    /// Only a person's own files may name programs to run; a Secret may not.
    may_run_helpers: bool,
}

#[derive(Clone, PartialEq)]
pub enum Login {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token.
    Identity(String),
}

impl Credentials {
    /// Errors never quote the file.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let file: Value = serde_json::from_slice(bytes).map_err(|error| {
            anyhow!(
                "line {} is not JSON; write the file with `podman login`",
                error.line()
            )
        })?;

        Ok(Self {
            logins: logins(&file)?,
            helpers: helpers(&file),
            may_run_helpers: false,
        })
    }

    pub fn with_helpers(self) -> Self {
        Self {
            may_run_helpers: true,
            ..self
        }
    }

    pub fn is_empty(&self) -> bool {
        self.logins.is_empty()
    }

    /// Adds what `other` has for places that these do not name.
    pub fn fall_back_on(&mut self, other: Self) {
        for (key, login) in other.logins {
            self.logins.entry(key).or_insert(login);
        }

        if !self.may_run_helpers {
            self.helpers.clear();
        }
        if other.may_run_helpers {
            for (host, helper) in other.helpers {
                self.may_run_helpers = true;
                self.helpers.entry(host).or_insert(helper);
            }
        }
    }

    /// The login with the longest matching prefix.
    pub async fn find(&self, name: &Name) -> Option<Login> {
        let repository = name.repository();
        let longest = self
            .logins
            .iter()
            .rfind(|(prefix, _)| within(&repository, prefix));
        if let Some((_, login)) = longest {
            return Some(login.clone());
        }

        if !self.may_run_helpers {
            return None;
        }
        let helper = self.helpers.get(&name.host).or(self.helpers.get(""))?;
        ask_helper(helper, &name.host).await
    }

    /// As an auth file.
    pub fn to_json(&self) -> String {
        let entry = |login: &Login| match login {
            Login::Password { user, password } => {
                json!({"auth": BASE64.encode(format!("{user}:{password}"))})
            }
            Login::Identity(token) => {
                json!({"auth": BASE64.encode("<token>:"), "identitytoken": token})
            }
        };
        let auths: BTreeMap<&String, Value> = self
            .logins
            .iter()
            .map(|(key, login)| (key, entry(login)))
            .collect();
        json!({"auths": auths}).to_string()
    }
}

fn logins(file: &Value) -> Result<BTreeMap<String, Login>> {
    // The old `.dockercfg` has no `auths` around its entries.
    let auths = file.get("auths").unwrap_or(file);

    let mut logins = BTreeMap::new();
    for (key, entry) in auths.as_object().into_iter().flatten() {
        if let Some(login) = login(key, entry)? {
            logins.insert(normalise(key), login);
        }
    }

    Ok(logins)
}

fn helpers(file: &Value) -> BTreeMap<String, String> {
    let mut helpers = BTreeMap::new();

    for (host, helper) in file["credHelpers"].as_object().into_iter().flatten() {
        if let Some(helper) = helper.as_str() {
            helpers.insert(normalise(host), helper.to_owned());
        }
    }
    if let Some(helper) = file["credsStore"].as_str() {
        helpers.insert(String::new(), helper.to_owned());
    }

    helpers
}

/// `None` if the entry is empty, as beside a helper.
fn login(key: &str, entry: &Value) -> Result<Option<Login>> {
    let text = |field: &str| {
        entry[field]
            .as_str()
            .filter(|text| !text.is_empty())
            .map(str::to_owned)
    };

    if let Some(token) = text("identitytoken") {
        return Ok(Some(Login::Identity(token)));
    }
    if let Some(auth) = text("auth") {
        let login = decode_auth(&auth)
            .with_context(|| format!("auths.{key}: auth is not the base64 of user:password"))?;
        return Ok(Some(login));
    }

    match (text("username"), text("password")) {
        (Some(user), Some(password)) => Ok(Some(Login::Password { user, password })),
        _ => Ok(None),
    }
}

fn decode_auth(auth: &str) -> Option<Login> {
    let bytes = BASE64.decode(auth.trim()).ok()?;
    let text = String::from_utf8(bytes).ok()?;
    let (user, password) = text.trim_end_matches('\n').split_once(':')?;

    Some(Login::Password {
        user: user.to_owned(),
        password: password.to_owned(),
    })
}

/// Docker writes URLs, whose path is an API version and no repository.
fn normalise(key: &str) -> String {
    let key = match key.split_once("://") {
        Some((_scheme, rest)) => rest.split('/').next().unwrap_or(rest),
        None => key,
    };

    match key.trim_end_matches('/') {
        "index.docker.io" | "registry-1.docker.io" => "docker.io".to_owned(),
        other => other.to_owned(),
    }
}

/// By Docker's protocol: the server goes to standard input, and JSON comes back.
async fn ask_helper(helper: &str, host: &str) -> Option<Login> {
    let program = format!("docker-credential-{}", helper.replace('/', ""));
    let mut child = tokio::process::Command::new(program)
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;

    let server = if host == "docker.io" {
        "https://index.docker.io/v1/"
    } else {
        host
    };
    let mut stdin = child.stdin.take()?;
    stdin.write_all(server.as_bytes()).await.ok()?;
    drop(stdin);

    let output = child.wait_with_output().await.ok()?;
    let answer: Value = serde_json::from_slice(&output.stdout).ok()?;
    let user = answer["Username"].as_str()?.to_owned();
    let secret = answer["Secret"].as_str()?.to_owned();

    if user == "<token>" {
        return Some(Login::Identity(secret));
    }
    Some(Login::Password {
        user,
        password: secret,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_longest_prefix_wins_on_whole_names() {
        let file = json!({"auths": {
            "https://r.example/v1/": {"auth": BASE64.encode("host:a:b")},
            "r.example/team": {"username": "team", "password": "p"},
        }});
        let credentials = Credentials::parse(file.to_string().as_bytes()).unwrap();
        let credentials = Credentials::parse(credentials.to_json().as_bytes()).unwrap();

        for (image, expected) in [
            ("r.example/team/os", Some("team")),
            ("r.example/teams/os", Some("host")),
            ("r.example.org/a", None),
        ] {
            let user = match credentials.find(&image.parse().unwrap()).await {
                Some(Login::Password { user, .. }) => Some(user),
                _ => None,
            };
            assert_eq!(user.as_deref(), expected);
        }
    }

    #[test]
    fn errors_do_not_quote_the_file() {
        for file in [r#"{"auths": {"r": {"auth": "hunter2"}}}"#, "hunter2"] {
            let error = Credentials::parse(file.as_bytes()).err().unwrap();
            assert!(!format!("{error:#}").contains("hunter2"));
        }
    }
}
