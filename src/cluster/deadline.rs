//! One deadline on every request to the API server.
//!
//! A connection can go silent and stay open, as behind a load balancer whose back end froze. A
//! request that is given up takes its connection with it, so the next one opens another.

use std::time::Duration;

use http::{Request, Response};
use kube::Client;
use kube::client::Body;
use tower::BoxError;

pub const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the API server did not answer within {} s", .0.as_secs())]
struct Silent(Duration);

/// Watches and followed logs have the deadline only for their first byte.
pub fn with_deadline(client: Client, deadline: Duration) -> Client {
    let namespace = client.default_namespace().to_owned();

    let service = tower::service_fn(move |request: Request<Body>| {
        let answer = tokio::time::timeout(deadline, send(client.clone(), request));

        async move {
            match answer.await {
                Ok(response) => response.map_err(BoxError::from),
                Err(_) => Err(BoxError::from(Silent(deadline))),
            }
        }
    });

    Client::new(service, namespace)
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    let is_stream = is_stream(request.uri().query().unwrap_or_default());

    let response = client.send(request).await?;
    if is_stream {
        return Ok(response);
    }

    let (head, body) = response.into_parts();
    let bytes = body.collect_bytes().await?;
    Ok(Response::from_parts(head, Body::from(bytes)))
}

/// The API server takes any value but these two for true.
fn is_stream(query: &str) -> bool {
    let mut parameters = query
        .split('&')
        .filter_map(|parameter| parameter.split_once('='));

    parameters.any(|(name, value)| {
        matches!(name, "watch" | "follow")
            && !matches!(value.to_lowercase().as_str(), "0" | "false")
    })
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[test]
    fn a_watch_is_known_however_it_is_spelt() {
        let queries = [
            "watch=true",
            "a=b&watch=1",
            "follow=True",
            "watch=false",
            "a=watch",
        ];

        assert_eq!(queries.map(is_stream), [true, true, true, false, false]);
    }

    #[tokio::test]
    async fn silence_before_or_within_an_answer_is_an_outage() {
        for sent in ["", "HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{"] {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            let client = Client::try_from(kube::Config::new(url.parse().unwrap())).unwrap();
            let client = with_deadline(client, Duration::from_millis(100));
            let server = tokio::spawn(async move {
                let (mut stream, _) = listener.accept().await.unwrap();
                stream.readable().await.unwrap();
                stream.write_all(sent.as_bytes()).await.unwrap();
                std::future::pending::<()>().await;
            });

            let error = client.apiserver_version().await.unwrap_err().into();

            assert!(crate::cluster::is_outage(&error), "{error}");
            assert!(error.to_string().contains("did not answer"), "{error}");
            server.abort();
        }
    }
}
