//! Docker and podman auth files, which pull Secrets also hold.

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
        let mut credentials = Self::default();
        // The old `.dockercfg` has no `auths` around its entries.
        for (key, entry) in file
            .get("auths")
            .unwrap_or(&file)
            .as_object()
            .into_iter()
            .flatten()
        {
            let login = login(entry)
                .with_context(|| format!("auths.{key}: auth is not the base64 of user:password"))?;
            credentials
                .logins
                .extend(login.map(|login| (normalise(key), login)));
        }
        let helpers = file["credHelpers"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(host, name)| (normalise(host), name));
        for (host, helper) in helpers.chain([(String::new(), &file["credsStore"])]) {
            credentials
                .helpers
                .extend(helper.as_str().map(|helper| (host, helper.to_owned())));
        }
        Ok(credentials)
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
        for (host, helper) in other.helpers.into_iter().filter(|_| other.may_run_helpers) {
            self.may_run_helpers = true;
            self.helpers.entry(host).or_insert(helper);
        }
    }

    /// The login with the longest matching prefix.
    pub async fn find(&self, name: &Name) -> Option<Login> {
        let repository = name.repository();
        match self
            .logins
            .iter()
            .rfind(|(prefix, _)| within(&repository, prefix))
        {
            Some((_, login)) => Some(login.clone()),
            None if self.may_run_helpers => {
                ask(
                    self.helpers.get(&name.host).or(self.helpers.get(""))?,
                    &name.host,
                )
                .await
            }
            None => None,
        }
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

/// `None` if malformed; `Some(None)` if the entry is empty, as beside a helper.
fn login(entry: &Value) -> Option<Option<Login>> {
    let text = |field: &str| {
        entry[field]
            .as_str()
            .filter(|text| !text.is_empty())
            .map(str::to_owned)
    };
    if let Some(token) = text("identitytoken") {
        return Some(Some(Login::Identity(token)));
    }
    let pair = match text("auth") {
        Some(auth) => {
            let decoded = String::from_utf8(BASE64.decode(auth.trim()).ok()?).ok()?;
            let (user, password) = decoded.trim_end_matches('\n').split_once(':')?;
            Some((user.to_owned(), password.to_owned()))
        }
        None => text("username").zip(text("password")),
    };
    Some(pair.map(|(user, password)| Login::Password { user, password }))
}

/// Docker writes URLs, whose path is an API version and no repository.
fn normalise(key: &str) -> String {
    let key = key
        .split_once("://")
        .map_or(key, |(_, rest)| rest.split('/').next().unwrap_or(rest));
    match key.trim_end_matches('/') {
        "index.docker.io" | "registry-1.docker.io" => "docker.io".to_owned(),
        other => other.to_owned(),
    }
}

async fn ask(helper: &str, host: &str) -> Option<Login> {
    let mut command =
        tokio::process::Command::new(format!("docker-credential-{}", helper.replace('/', "")));
    let mut child = command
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
    child
        .stdin
        .take()?
        .write_all(server.as_bytes())
        .await
        .ok()?;
    let answer: Value =
        serde_json::from_slice(&child.wait_with_output().await.ok()?.stdout).ok()?;
    let (user, secret) = (
        answer["Username"].as_str()?.to_owned(),
        answer["Secret"].as_str()?.to_owned(),
    );
    Some(if user == "<token>" {
        Login::Identity(secret)
    } else {
        Login::Password {
            user,
            password: secret,
        }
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
            assert!(
                !format!("{:#}", Credentials::parse(file.as_bytes()).err().unwrap())
                    .contains("hunter2")
            );
        }
    }
}
