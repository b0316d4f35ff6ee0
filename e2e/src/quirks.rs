//! The lab's registry, behind a [`proxy`] that refuses what another service refuses.
//!
//! None of these services can run here. Each rule follows that service's source or manual, and
//! `docs/registries.md` lists them. All that is not refused goes to the real registry.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde_json::json;

use crate::proxy::{self, Verdict};
use crate::{Registry, lock};

/// `push:secret` and `pull:secret`, in base64.
pub const PUSH_LOGIN: &str = "cHVzaDpzZWNyZXQ=";
pub const PULL_LOGIN: &str = "cHVsbDpzZWNyZXQ=";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    /// Tokens. A repository is made by a token that asks to push, and is 401 until then. The token
    /// server knows no action `delete`.
    Quay,
    /// Passwords. A repository must be made beforehand. Tags are immutable.
    Ecr,
    /// Tokens. Tags are immutable.
    Harbor,
    /// Passwords. Only OCI's media types are taken.
    Zot,
}

pub struct Quirks {
    /// `address:port`
    pub host: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    repositories: BTreeSet<String>,
    /// Each as its repository and its name.
    tags: BTreeSet<(String, String)>,
    /// The patterns of the tags that may move, each with at most one `*`, at an end.
    mutable: Vec<String>,
}

struct Request<'a> {
    head: &'a str,
    method: &'a str,
    /// With its query.
    target: &'a str,
}

impl Quirks {
    pub fn start(registry: &Registry, service: Service) -> Result<Self> {
        let state = Arc::new(Mutex::new(State::default()));

        let shared = Arc::clone(&state);
        let host = proxy::start(&registry.sandbox, &registry.host, move |head| {
            lock(&shared).judge(service, &Request::new(head))
        })?;
        Ok(Self { host, state })
    }

    pub fn create_repository(&self, name: &str) {
        lock(&self.state).repositories.insert(name.to_owned());
    }

    pub fn exempt_from_immutability(&self, patterns: &[&str]) {
        let patterns = patterns.iter().map(ToString::to_string);

        lock(&self.state).mutable.extend(patterns);
    }
}

impl State {
    fn judge(&mut self, service: Service, request: &Request<'_>) -> Verdict {
        if request.target.starts_with("/token") {
            return self.token(service, request);
        }

        let is_read = matches!(request.method, "GET" | "HEAD");
        let is_allowed =
            request.has_login(PUSH_LOGIN) || (is_read && request.has_login(PULL_LOGIN));
        if !is_allowed {
            return challenge(service, request);
        }

        let Some(repository) = request.repository() else {
            return Verdict::Pass;
        };
        match service {
            Service::Quay if !self.repositories.contains(repository) => challenge(service, request),
            Service::Ecr if !self.repositories.contains(repository) => refusal(404, "NAME_UNKNOWN"),
            Service::Ecr if self.would_move_tag(repository, request) => refusal(400, "TAG_INVALID"),
            Service::Harbor if self.would_move_tag(repository, request) => {
                refusal(412, "PRECONDITION")
            }
            Service::Zot if request.header("content-type").contains("vnd.docker") => {
                refusal(415, "MANIFEST_INVALID")
            }
            _ => Verdict::Pass,
        }
    }

    /// The token is the login itself.
    fn token(&mut self, service: Service, request: &Request<'_>) -> Verdict {
        let mut logins = [PUSH_LOGIN, PULL_LOGIN].into_iter();
        let Some(login) = logins.find(|login| request.has_login(login)) else {
            return refusal(401, "UNAUTHORIZED");
        };

        for (repository, actions) in request.scopes() {
            if service == Service::Quay && actions.contains("delete") {
                return refusal(400, "INVALID_REQUEST");
            }
            if login == PUSH_LOGIN && actions.contains("push") {
                self.repositories.insert(repository);
            }
        }

        Verdict::Answer(200, String::new(), json!({"token": login}).to_string())
    }

    /// Remembers a tag that is new.
    fn would_move_tag(&mut self, repository: &str, request: &Request<'_>) -> bool {
        let Some((_, tag)) = request.target.rsplit_once("/manifests/") else {
            return false;
        };
        let is_mutable = self.mutable.iter().any(|pattern| matches(pattern, tag));
        if request.method != "PUT" || tag.contains(':') || is_mutable {
            return false;
        }

        !self.tags.insert((repository.to_owned(), tag.to_owned()))
    }
}

impl<'a> Request<'a> {
    fn new(head: &'a str) -> Self {
        let mut words = head.split(' ');

        Self {
            head,
            method: words.next().unwrap_or_default(),
            target: words.next().unwrap_or_default(),
        }
    }

    fn header(&self, name: &str) -> &'a str {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        let found = headers.find(|(key, _)| key.eq_ignore_ascii_case(name));

        found.map_or("", |(_, value)| value)
    }

    fn has_login(&self, login: &str) -> bool {
        self.header("authorization").ends_with(login)
    }

    fn repository(&self) -> Option<&'a str> {
        let path = self.target.strip_prefix("/v2/")?;
        let kinds = ["/manifests/", "/blobs/", "/referrers/", "/tags/"];

        kinds.iter().find_map(|kind| Some(path.split_once(kind)?.0))
    }

    /// Each repository that a token is asked for, with the actions.
    fn scopes(&self) -> Vec<(String, String)> {
        let query = self.target.replace("%3A", ":").replace("%2F", "/");
        let scopes = query
            .split(['?', '&'])
            .filter_map(|field| field.strip_prefix("scope=repository:")?.split_once(':'));

        scopes
            .map(|(name, actions)| (name.to_owned(), actions.to_owned()))
            .collect()
    }
}

fn matches(pattern: &str, tag: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => tag.starts_with(start) && tag.ends_with(end),
        None => tag == pattern,
    }
}

fn challenge(service: Service, request: &Request<'_>) -> Verdict {
    let how = match service {
        Service::Ecr | Service::Zot => "Basic realm=\"lab\"".to_owned(),
        Service::Quay | Service::Harbor => {
            format!(
                "Bearer realm=\"http://{}/token\",service=\"lab\"",
                request.header("host")
            )
        }
    };

    Verdict::Answer(401, format!("WWW-Authenticate: {how}\r\n"), String::new())
}

fn refusal(status: u16, code: &str) -> Verdict {
    let body = json!({"errors": [{"code": code, "message": code}]});

    Verdict::Answer(
        status,
        "Content-Type: application/json\r\n".into(),
        body.to_string(),
    )
}
