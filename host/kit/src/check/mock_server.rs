//! A mock of a plugin's service on loopback, so that a check sends nothing away.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// The most that is kept of the requests, which only small scenarios read.
const MAX_KEPT_BYTES: usize = 16 << 20;

pub struct MockServer {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    is_busy: bool,
    received: Vec<u8>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl MockServer {
    /// Starts a server that gives `answer`, as JSON, to every request.
    pub fn start(answer: String) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let server = Self { address: listener.local_addr()?, state: Arc::default() };
        let state = Arc::downgrade(&server.state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(state) = state.upgrade() else { break };
                // A broken exchange is the plugin's to report.
                let _ = serve(&stream, &state, &answer);
            }
        });
        Ok(server)
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.address)
    }

    /// While it is busy it answers 503, and keeps nothing.
    pub fn set_busy(&self, is_busy: bool) {
        lock(&self.state).is_busy = is_busy;
    }

    /// The requests accepted since the last call, heads and bodies.
    pub fn take_received(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.state).received)
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        // The thread ends at the first connection after its state has gone.
        self.state = Arc::default();
        let _ = TcpStream::connect(self.address);
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>, answer: &str) -> io::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while reader.read_line(&mut head)? > 2 {}
    let length = head.lines().filter_map(|line| line.split_once(':')).find_map(|(name, value)| {
        value.trim().parse().ok().filter(|_| name.eq_ignore_ascii_case("content-length"))
    });
    let mut request = head.into_bytes();
    reader.take(length.unwrap_or(0)).read_to_end(&mut request)?;

    let mut state = lock(state);
    if !state.is_busy && state.received.len() < MAX_KEPT_BYTES {
        state.received.extend(request);
    }
    let (status, body) = if state.is_busy { ("503 Busy", "{}") } else { ("200 OK", answer) };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes())
}
