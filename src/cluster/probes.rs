//! Asks the questions of gates and checks: of Prometheus, and of the API server.
//!
//! The controller and `laminate doctor` both do so. Every question has a deadline, and every answer
//! a size limit. `plan::probe` says what to ask, and what an answer means.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::api::batch::v1::CronJob;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use kube::api::ListParams;
use reqwest::{Certificate, Client, RequestBuilder, redirect};
use tokio::time::{Instant, timeout_at};

use super::{Cluster, is_outage};
use crate::api::probe::Prometheus;
use crate::api::{describe, lock};
use crate::plan::probe::{Objection, Question, Reply, prometheus, template};

/// For each question. One that has not begun by then is left for the next call, so a server that
/// hangs delays a pass by twice this at most.
const DEADLINE: Duration = Duration::from_secs(5);
const PARALLEL_QUESTIONS: usize = 8;
const ANSWER_LIMIT: usize = 1 << 20;
/// Prometheus 3.2 and later return no more series than this. Two are shown.
const SERIES_LIMIT: &str = "100";

/// Keeps its connections from one call to the next.
#[derive(Default)]
pub struct Prober {
    /// By the CA bundle that each trusts, besides the system's.
    clients: Mutex<BTreeMap<String, Client>>,
}

/// What a probe's Secret holds.
#[derive(Default)]
struct Login {
    token: Option<String>,
    password: Option<(String, String)>,
    authorities: String,
}

/// By the name of the Secret.
type Logins<'a> = BTreeMap<&'a str, Result<Login, Reply>>;

impl Prober {
    pub async fn ask(&self, cluster: &Cluster, questions: &[Question]) -> Vec<(Question, Reply)> {
        let logins = &read_logins(cluster, questions).await;
        let last_start = Instant::now() + DEADLINE;

        let ask = |question: Question| async move {
            let started = Instant::now();
            if started > last_start {
                return None;
            }

            let answered = timeout_at(started + DEADLINE, self.one(cluster, &question, logins));
            let reply = answered.await.unwrap_or_else(|_| {
                Reply::Unavailable(format!("no answer within {}s", DEADLINE.as_secs()))
            });
            Some((question, reply))
        };

        let asks: Vec<_> = questions
            .iter()
            .map(|one| ask(one.clone()).boxed())
            .collect();
        let replies = stream::iter(asks).buffer_unordered(PARALLEL_QUESTIONS);
        let replies: Vec<Option<(Question, Reply)>> = replies.collect().boxed().await;

        replies.into_iter().flatten().collect()
    }

    async fn one(&self, cluster: &Cluster, question: &Question, logins: &Logins<'_>) -> Reply {
        match question {
            Question::Prometheus(source) => {
                match source.secret.as_deref().and_then(|name| logins.get(name)) {
                    Some(Ok(login)) => self.query(source, login).await,
                    Some(Err(reply)) => reply.clone(),
                    None => self.query(source, &Login::default()).await,
                }
            }
            Question::Pods { selector, node } => {
                let found = first_pod(cluster, selector, node).await;
                found.unwrap_or_else(|error| silence(&error))
            }
            Question::CronJob(name) => {
                let cron_job = cluster.named::<CronJob>(name).await;
                let usable = cron_job.and_then(|cron_job| template::spec_of(&cron_job).map(drop));
                usable.map_or_else(|error| silence(&error), |()| Reply::Quiet)
            }
        }
    }

    async fn query(&self, source: &Prometheus, login: &Login) -> Reply {
        let client = match self.client(&login.authorities) {
            Ok(client) => client,
            Err(error) => return Reply::Refused(describe(&error)),
        };

        let url = format!("{}/api/v1/query", source.url.trim_end_matches('/'));
        let timeout = format!("{}s", DEADLINE.as_secs());
        let form = [
            ("query", source.query.as_str()),
            ("timeout", &timeout),
            ("limit", SERIES_LIMIT),
        ];

        match send(login.sign(client.post(url).form(&form))).await {
            Ok((status, body)) => prometheus::reply(status, &body),
            Err(error) => {
                let why = describe(&error);
                if why.contains("certificate") {
                    return Reply::Refused(format!("{why}; put its CA in `secret`, as ca.crt"));
                }
                Reply::Unavailable(why)
            }
        }
    }

    /// It follows no redirect, which could lead a login to another server.
    fn client(&self, authorities: &str) -> Result<Client> {
        let mut clients = lock(&self.clients);
        if let Some(client) = clients.get(authorities) {
            return Ok(client.clone());
        }

        let certificates = Certificate::from_pem_bundle(authorities.as_bytes()).unwrap_or_default();
        ensure!(
            authorities.is_empty() || !certificates.is_empty(),
            "its Secret's ca.crt holds no PEM certificate; give the CA's certificate"
        );

        let client = Client::builder()
            .redirect(redirect::Policy::none())
            .tls_certs_merge(certificates)
            .build()
            .context("loading CA certificates")?;
        clients.insert(authorities.to_owned(), client.clone());
        Ok(client)
    }
}

impl Login {
    /// A ServiceAccount's Secret on OpenShift has the monitoring stack's CA as `service-ca.crt`.
    fn of(secret: &Secret) -> Result<Self> {
        let text = |key: &str| {
            let bytes = &secret.data.as_ref()?.get(key)?.0;
            Some(String::from_utf8_lossy(bytes).trim().to_owned())
        };
        let authorities = ["ca.crt", "service-ca.crt"].into_iter().filter_map(text);

        let login = Self {
            token: text("token"),
            password: text("username").zip(text("password")),
            authorities: Vec::from_iter(authorities).join("\n"),
        };
        ensure!(
            login.token.is_some() || login.password.is_some() || !login.authorities.is_empty(),
            "Secret {} has no token, no username with a password, and no ca.crt; add one of them",
            secret.name_any()
        );
        Ok(login)
    }

    fn sign(&self, request: RequestBuilder) -> RequestBuilder {
        match (&self.token, &self.password) {
            (Some(token), _) => request.bearer_auth(token),
            (None, Some((user, password))) => request.basic_auth(user, Some(password)),
            (None, None) => request,
        }
    }
}

/// Each is read anew for each call, so a rotated login is taken up at once.
async fn read_logins<'a>(cluster: &Cluster, questions: &'a [Question]) -> Logins<'a> {
    let mut logins = Logins::new();

    for question in questions {
        if let Question::Prometheus(source) = question
            && let Some(name) = source.secret.as_deref()
            && !logins.contains_key(name)
        {
            let secret = cluster.named::<Secret>(name).await;
            let login = secret.and_then(|secret| Login::of(&secret));
            logins.insert(name, login.map_err(|error| silence(&error)));
        }
    }

    logins
}

async fn send(request: RequestBuilder) -> Result<(u16, Vec<u8>)> {
    let mut response = request.send().await?;
    let mut body = Vec::new();

    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() > ANSWER_LIMIT {
            bail!("the answer is over 1 MiB; put the query in count(…) or topk(5, …)");
        }
    }

    Ok((response.status().as_u16(), body))
}

/// A pod that is pending on the node, or is terminating, counts.
async fn first_pod(cluster: &Cluster, selector: &str, node: &str) -> Result<Reply> {
    let fields = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
    let params = ListParams::default().labels(selector).fields(&fields);

    let pods = cluster.all::<Pod>().list_metadata(&params).await;
    let Some(pod) = pods.context("listing pods")?.into_iter().next() else {
        return Ok(Reply::Quiet);
    };

    let namespace = pod.namespace().unwrap_or_default();
    Ok(Reply::Objects(Objection {
        subject: format!("pod {namespace}/{} runs on {node}", pod.name_any()),
        value: None,
    }))
}

fn silence(error: &anyhow::Error) -> Reply {
    if is_outage(error) {
        return Reply::Unavailable(describe(error));
    }

    Reply::Refused(describe(error))
}
