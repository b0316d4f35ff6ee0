//! Answering a registry's `WWW-Authenticate`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use reqwest::header::HeaderValue;
use reqwest::{Client, Url};
use serde_json::Value;

use super::credentials::Login;
use super::transport::checked;

/// What the token specification says of a token that gives no lifetime.
const DEFAULT_LIFETIME: u64 = 60;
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
pub struct Pass {
    pub header: HeaderValue,
    pub renew_at: Instant,
}

impl Challenge {
    pub fn parse(header: &str) -> Option<Self> {
        let (scheme, rest) = header.trim().split_once(' ').unwrap_or((header.trim(), ""));
        let mut quoted = false;
        let parts = rest.split(|c: char| {
            quoted ^= c == '"';
            c == ',' && !quoted
        });
        let mut parameters: BTreeMap<String, String> = parts
            .filter_map(|part| part.split_once('='))
            .map(|(key, value)| {
                (
                    key.trim().to_lowercase(),
                    value.trim().trim_matches('"').to_owned(),
                )
            })
            .collect();
        match scheme.to_lowercase().as_str() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer {
                realm: parameters.remove("realm")?,
                service: parameters.remove("service"),
            }),
            _ => None,
        }
    }

    /// `None` if there is nothing to offer. `is_plain` says that the registry itself is reached without TLS.
    pub async fn answer(
        &self,
        http: &Client,
        login: Option<Login>,
        scopes: &[String],
        is_plain: bool,
    ) -> Result<Option<Pass>> {
        let (value, seconds) = match (self, login) {
            (Self::Basic, Some(Login::Password { user, password })) => (
                format!("Basic {}", BASE64.encode(format!("{user}:{password}"))),
                FOREVER,
            ),
            (Self::Basic, _) => return Ok(None),
            (Self::Bearer { realm, service }, login) => {
                let url = Url::parse(realm)
                    .with_context(|| format!("the registry names {realm:?} as its token server"))?;
                ensure!(
                    url.scheme() == "https" || is_plain,
                    "the token server {realm} has no TLS, so no login is sent to it"
                );
                let mut fields: Vec<(&str, &str)> = service
                    .iter()
                    .map(|service| ("service", service.as_str()))
                    .collect();
                fields.extend(scopes.iter().map(|scope| ("scope", scope.as_str())));
                let answer = token(http, url, fields, login.as_ref())
                    .await
                    .with_context(|| format!("logging in at {realm}"))?;
                let token = ["token", "access_token"]
                    .iter()
                    .find_map(|field| answer[field].as_str().filter(|text| !text.is_empty()));
                let seconds = answer["expires_in"].as_u64().unwrap_or(DEFAULT_LIFETIME);
                (
                    format!(
                        "Bearer {}",
                        token.with_context(|| format!("{realm} answered without a token"))?
                    ),
                    seconds,
                )
            }
        };
        let mut header = HeaderValue::try_from(value).context("the token is not text")?;
        header.set_sensitive(true);
        // Renewed early, so that it does not run out between the steps of an upload.
        Ok(Some(Pass {
            header,
            renew_at: Instant::now() + Duration::from_secs(seconds.min(FOREVER) * 3 / 4),
        }))
    }
}

async fn token(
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
    Ok(checked(request.send().await?).await?.json().await?)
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
