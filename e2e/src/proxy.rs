//! A server in front of a real one, which can answer in its place, stall, or cut a transfer short.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::Sandbox;

pub enum Verdict {
    Pass,
    /// A status, more header lines, and a body.
    Answer(u16, String, String),
    Stall(Duration),
    /// Passes on only this many bytes of the request's body and of the answer.
    Cut(u64),
}

/// Returns its `address:port`. `judge` is given the head of each request.
pub fn start(
    sandbox: &Sandbox,
    upstream: &str,
    judge: impl Fn(&str) -> Verdict + Send + Sync + 'static,
) -> Result<String> {
    let listener = TcpListener::bind(("127.0.0.1", sandbox.port()?))?;
    let (address, upstream, judge) = (
        listener.local_addr()?.to_string(),
        upstream.to_owned(),
        Arc::new(judge),
    );
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (upstream, judge) = (upstream.clone(), Arc::clone(&judge));
            std::thread::spawn(move || relay(client, &upstream, &*judge));
        }
    });
    Ok(address)
}

/// One request to a connection, so that each is judged.
fn relay(mut client: TcpStream, upstream: &str, judge: &dyn Fn(&str) -> Verdict) -> Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let lines = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    let head: String = lines
        .filter(|line| !line.to_lowercase().starts_with("connection:"))
        .map(|line| line + "\r\n")
        .collect();
    let limit = match judge(&head) {
        Verdict::Answer(status, headers, body) => {
            write!(
                client,
                "HTTP/1.1 {status} Proxy\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n{body}",
                body.len()
            )?;
            client.shutdown(Shutdown::Write)?;
            return Ok(std::io::copy(&mut reader, &mut std::io::sink()).map(drop)?);
        }
        Verdict::Stall(time) => {
            std::thread::sleep(time);
            u64::MAX
        }
        Verdict::Cut(bytes) => bytes,
        Verdict::Pass => u64::MAX,
    };
    let mut server = TcpStream::connect(upstream)?;
    write!(server, "{head}Connection: close\r\n\r\n")?;
    let mut towards = server.try_clone()?;
    std::thread::spawn(move || {
        std::io::copy(&mut reader.take(limit), &mut towards)
            .and_then(|_| towards.shutdown(Shutdown::Both))
    });
    std::io::copy(&mut server.take(limit), &mut client)?;
    Ok(client.shutdown(Shutdown::Both)?)
}
