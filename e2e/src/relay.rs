//! A TCP relay in front of the API server, which can make one call hang for good.
//!
//! The connection stays open and goes silent, as behind a load balancer whose back end froze, while
//! other connections work. Only a client with a deadline gets past that. The chaos run uses it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;

use crate::exits::Obstruction;
use crate::{Sandbox, lock};

pub struct Relay {
    /// `address:port`
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    armed: Option<Hang>,
    /// How many clients still wait on a silent connection.
    waiting: usize,
}

struct Hang {
    /// How many of the clients' writes are still passed on.
    spared_writes: usize,
    /// Lasts until the client has given up.
    _obstruction: Obstruction,
}

impl Relay {
    pub fn start(sandbox: &Sandbox, upstream: &str) -> Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", sandbox.port()?))?;
        let relay = Self {
            address: listener.local_addr()?.to_string(),
            state: Arc::default(),
        };

        let upstream = upstream.to_owned();
        let state = Arc::clone(&relay.state);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let upstream = upstream.clone();
                let state = Arc::clone(&state);
                thread::spawn(move || serve(client, &upstream, &state));
            }
        });

        Ok(relay)
    }

    /// After this many writes by any clients, the connection that carries the next goes silent.
    pub fn arm(&self, spared_writes: usize, obstruction: Obstruction) {
        lock(&self.state).armed = Some(Hang {
            spared_writes,
            _obstruction: obstruction,
        });
    }

    /// Whether the hang that `arm` asked for is still to come.
    pub fn is_armed(&self) -> bool {
        lock(&self.state).armed.is_some()
    }

    pub fn has_waiting_client(&self) -> bool {
        lock(&self.state).waiting > 0
    }
}

impl State {
    /// Counts a write, and returns the hang if this is the write that it strikes.
    fn strike(&mut self) -> Option<Hang> {
        let hang = self.armed.as_mut()?;
        if hang.spared_writes > 0 {
            hang.spared_writes -= 1;
            return None;
        }

        self.waiting += 1;
        self.armed.take()
    }
}

fn serve(mut client: TcpStream, upstream: &str, state: &Mutex<State>) -> Result<()> {
    let mut server = TcpStream::connect(upstream)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;

    let to_client = Arc::new(Mutex::new(Some(client.try_clone()?)));
    let answers = server.try_clone()?;
    let outlet = Arc::clone(&to_client);
    thread::spawn(move || pass_answers(answers, &outlet));

    let hang = pass_requests(&mut client, &mut server, state);
    if hang.is_some() {
        // Not even the server's hanging up reaches the client now.
        *lock(&to_client) = None;
        let _ = io::copy(&mut client, &mut io::sink());
        lock(state).waiting -= 1;
    }

    Ok(server.shutdown(Shutdown::Both)?)
}

/// Returns when the connection ends, or with the hang that has struck it.
fn pass_requests(
    client: &mut TcpStream,
    server: &mut TcpStream,
    state: &Mutex<State>,
) -> Option<Hang> {
    let mut buffer = [0; 16 << 10];

    while let Ok(length @ 1..) = client.read(&mut buffer) {
        if let Some(hang) = lock(state).strike() {
            return Some(hang);
        }
        server.write_all(&buffer[..length]).ok()?;
    }
    None
}

/// `client` is emptied when the connection goes silent.
fn pass_answers(mut server: TcpStream, client: &Mutex<Option<TcpStream>>) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];

    while let Ok(length @ 1..) = server.read(&mut buffer) {
        if let Some(client) = &mut *lock(client) {
            client.write_all(&buffer[..length])?;
        }
    }

    if let Some(client) = &*lock(client) {
        client.shutdown(Shutdown::Both)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exits::Exits;
    use crate::wait_until;

    fn start_echo_server() -> Result<String> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?.to_string();

        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
        Ok(address)
    }

    fn echo(stream: &mut TcpStream) -> Result<u8> {
        let mut answer = [0];
        stream.write_all(b"a")?;
        stream.read_exact(&mut answer)?;

        Ok(answer[0])
    }

    #[test]
    fn one_connection_goes_silent_until_its_client_gives_up() -> Result<()> {
        let sandbox = Sandbox::new()?;
        let relay = Relay::start(&sandbox, &start_echo_server()?)?;
        let mut struck = TcpStream::connect(&relay.address)?;

        relay.arm(1, Exits::default().obstruct());
        assert_eq!(echo(&mut struck)?, b'a');
        struck.write_all(b"b")?;
        wait_until("the hang", || Ok(relay.has_waiting_client()))?;

        assert_eq!(echo(&mut TcpStream::connect(&relay.address)?)?, b'a');
        struck.set_nonblocking(true)?;
        let silence = struck.read(&mut [0]).unwrap_err();
        assert_eq!(silence.kind(), io::ErrorKind::WouldBlock);

        drop(struck);
        wait_until("its end", || Ok(!relay.has_waiting_client()))
    }
}
