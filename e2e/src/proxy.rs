//! An HTTP server in front of a real one, which can answer in its place, stall, or cut a transfer
//! short.
//!
//! Tests and the chaos run put it before a registry. The API server speaks TLS, and so has a
//! [`Relay`](crate::relay::Relay) instead.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::Sandbox;

const UNLIMITED: u64 = u64::MAX;

#[derive(Clone)]
pub enum Verdict {
    Pass,
    /// A status, more header lines, and a body.
    Answer(u16, String, String),
    Stall(Duration),
    /// Passes on only this many bytes of the request's body and of the answer.
    Cut(u64),
}

/// A connection from a client, whose request has been read as far as its body.
struct Request {
    client: TcpStream,
    head: String,
    body: BufReader<TcpStream>,
}

/// Returns its `address:port`. `judge` is given the head of each request.
pub fn start(
    sandbox: &Sandbox,
    upstream: &str,
    judge: impl Fn(&str) -> Verdict + Send + Sync + 'static,
) -> Result<String> {
    let listener = TcpListener::bind(("127.0.0.1", sandbox.port()?))?;
    let address = listener.local_addr()?.to_string();

    let upstream = upstream.to_owned();
    let judge = Arc::new(judge);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let upstream = upstream.clone();
            let judge = Arc::clone(&judge);
            thread::spawn(move || serve(client, &upstream, &*judge));
        }
    });

    Ok(address)
}

/// The lines of a request or a response, up to the empty one.
pub(crate) fn read_head(reader: &mut impl BufRead) -> Vec<String> {
    let lines = reader.lines().map_while(Result::ok);

    lines.take_while(|line| !line.is_empty()).collect()
}

/// One request to a connection, so that each is judged.
fn serve(client: TcpStream, upstream: &str, judge: &dyn Fn(&str) -> Verdict) -> Result<()> {
    let request = Request::read(client)?;

    match judge(&request.head) {
        Verdict::Pass => request.forward(upstream, UNLIMITED),
        Verdict::Answer(status, headers, body) => request.answer(status, &headers, &body),
        Verdict::Stall(time) => {
            thread::sleep(time);
            request.forward(upstream, UNLIMITED)
        }
        Verdict::Cut(bytes) => request.forward(upstream, bytes),
    }
}

impl Request {
    /// The head is kept without its `Connection` header.
    fn read(client: TcpStream) -> Result<Self> {
        let mut body = BufReader::new(client.try_clone()?);

        let mut head = String::new();
        for line in read_head(&mut body) {
            if !line.to_lowercase().starts_with("connection:") {
                head += &line;
                head += "\r\n";
            }
        }

        Ok(Self { client, head, body })
    }

    fn answer(mut self, status: u16, headers: &str, body: &str) -> Result<()> {
        let length = body.len();
        write!(
            self.client,
            "HTTP/1.1 {status} Proxy\r\n\
             Connection: close\r\n\
             Content-Length: {length}\r\n\
             {headers}\r\n\
             {body}"
        )?;
        self.client.shutdown(Shutdown::Write)?;

        // Closing with unread input would reset the connection, and lose the answer.
        io::copy(&mut self.body, &mut io::sink())?;
        Ok(())
    }

    /// Passes on at most `limit` bytes of the request's body, and as many of the answer.
    fn forward(mut self, upstream: &str, limit: u64) -> Result<()> {
        let mut server = TcpStream::connect(upstream)?;
        write!(server, "{}Connection: close\r\n\r\n", self.head)?;

        let mut to_server = server.try_clone()?;
        let mut body = self.body.take(limit);
        thread::spawn(move || {
            io::copy(&mut body, &mut to_server)?;
            to_server.shutdown(Shutdown::Both)
        });

        io::copy(&mut server.take(limit), &mut self.client)?;
        Ok(self.client.shutdown(Shutdown::Both)?)
    }
}
