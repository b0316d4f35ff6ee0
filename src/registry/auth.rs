//! Answering a registry's `WWW-Authenticate`.
//!
//! `transport` brings the challenge and a login, and gets the header to send. For a bearer
//! challenge, that takes a request to the registry's token server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use reqwest::header::HeaderValue;
use reqwest::{Client, Url};
use serde_json::Value;

use super::credentials::Login;
use super::response::checked;

/// What the token specification says of a token that gives no lifetime.
const DEFAULT_LIFETIME: u64 = 60;
/// In seconds, like the default. No token is kept longer.
const FOREVER: u64 = 365 * 24 * 3600;

#[derive(Clone, Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer {
        realm: String,
        service: Option<String>,
    },
}

#[derive(Clone)]
pub struct Authorization {
    pub header: HeaderValue,
    pub renew_at: Instant,
}

impl Challenge {
    pub fn parse(header: &str) -> Option<Self> {
        let header = header.trim();
        let (scheme, rest) = header.split_once(' ').unwrap_or((header, ""));
        let mut parameters = parameters(rest);

        match scheme.to_lowercase().as_str() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer {
                realm: parameters.remove("realm")?,
                service: parameters.remove("service"),
            }),
            _ => None,
        }
    }

    /// `None` if there is nothing to offer. `is_plain` says that the registry itself is reached
    /// without TLS.
    pub async fn answer(
        &self,
        http: &Client,
        login: Option<Login>,
        scopes: &[String],
        is_plain: bool,
    ) -> Result<Option<Authorization>> {
        let Self::Bearer { realm, service } = self else {
            return basic(login);
        };

        let url = Url::parse(realm)
            .with_context(|| format!("the registry names {realm:?} as its token server"))?;
        ensure!(
            url.scheme() == "https" || is_plain,
            "the token server {realm} has no TLS, so no login is sent to it"
        );

        let mut fields = Vec::new();
        if let Some(service) = service {
            fields.push(("service", service.as_str()));
        }
        fields.extend(scopes.iter().map(|scope| ("scope", scope.as_str())));

        let answer = request_token(http, url, fields, login.as_ref())
            .await
            .with_context(|| format!("logging in at {realm}"))?;
        let token =
            token_in(&answer).with_context(|| format!("{realm} answered without a token"))?;
        let lifetime = answer["expires_in"].as_u64().unwrap_or(DEFAULT_LIFETIME);

        Authorization::new(format!("Bearer {token}"), lifetime).map(Some)
    }
}

impl Authorization {
    fn new(value: String, lifetime_seconds: u64) -> Result<Self> {
        let mut header = HeaderValue::try_from(value).context("the token is not text")?;
        header.set_sensitive(true);

        // Renewed early, so that it does not run out between the steps of an upload.
        let used_for = Duration::from_secs(lifetime_seconds.min(FOREVER) * 3 / 4);
        Ok(Self {
            header,
            renew_at: Instant::now() + used_for,
        })
    }
}

/// `key=value, key="value"`, by lower-case key. A comma within quotes separates nothing.
fn parameters(text: &str) -> BTreeMap<String, String> {
    let mut is_quoted = false;
    let parts = text.split(|c: char| {
        if c == '"' {
            is_quoted = !is_quoted;
        }
        c == ',' && !is_quoted
    });

    let mut parameters = BTreeMap::new();
    for (key, value) in parts.filter_map(|part| part.split_once('=')) {
        let value = value.trim().trim_matches('"');
        parameters.insert(key.trim().to_lowercase(), value.to_owned());
    }
    parameters
}

fn basic(login: Option<Login>) -> Result<Option<Authorization>> {
    let Some(Login::Password { user, password }) = login else {
        return Ok(None);
    };

    let encoded = BASE64.encode(format!("{user}:{password}"));
    Authorization::new(format!("Basic {encoded}"), FOREVER).map(Some)
}

fn token_in(answer: &Value) -> Option<&str> {
    ["token", "access_token"]
        .iter()
        .filter_map(|field| answer[field].as_str())
        .find(|token| !token.is_empty())
}

async fn request_token(
    http: &Client,
    url: Url,
    fields: Vec<(&str, &str)>,
    login: Option<&Login>,
) -> Result<Value> {
    let request = match login {
        None => http.get(url).query(&fields),
        Some(Login::Password { user, password }) => http
            .get(url)
            .query(&fields)
            .basic_auth(user, Some(password)),
        Some(Login::Identity(token)) => {
            let grant = [
                ("grant_type", "refresh_token"),
                ("client_id", "laminate"),
                ("refresh_token", token.as_str()),
            ];
            http.post(url).form(&[&fields[..], &grant].concat())
        }
    };

    let response = checked(request.send().await?).await?;
    Ok(response.json().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_inside_quotes_do_not_split() {
        let parsed = Challenge::parse(
            r#"Bearer scope="repository:a:pull,push",Realm="https://t.example/a,b", service=r"#,
        );
        assert_eq!(
            parsed,
            Some(Challenge::Bearer {
                realm: "https://t.example/a,b".into(),
                service: Some("r".into())
            })
        );
        assert_eq!(
            Challenge::parse("Basic realm=\"x\""),
            Some(Challenge::Basic)
        );
        assert_eq!(Challenge::parse("Bearer"), None);
    }
}
