//! A mock of a plugin's service on loopback, so that a check sends nothing away.

mod request;
mod script;
mod template;

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

pub use request::Request;
use script::{Answer, ScriptState};
pub use script::{FIRST_ID, Script};
use serde_json::{Map, Value};
pub use template::example_origin;

/// The header by which a server knows a request that it has carried out before.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

/// How the server fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It answers with this status, and does nothing.
    Status(u16),
    /// It drops the connection, and does nothing.
    Refuse,
    /// It carries the request out, and then drops the connection.
    LoseAnswer,
}

/// A request, and what became of it.
#[derive(Clone)]
pub struct Exchange {
    pub request: Request,
    /// The number of the made-up run that sent it.
    run: u64,
    rank: usize,
    /// `None` where the connection was dropped.
    answer: Option<Answer>,
    /// Whether the server carried it out.
    is_accepted: bool,
}

impl Exchange {
    /// A line of the file that `--requests` names.
    pub fn to_json(&self) -> Map<String, Value> {
        let Self { request, run, rank, answer, is_accepted } = self;
        let headers = request.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let fields = [
            ("run", Value::from(*run)),
            ("rank", (*rank).into()),
            ("method", request.method.as_str().into()),
            ("path", request.target.as_str().into()),
            ("headers", headers.collect()),
            ("body", request.shown_body()),
            ("status", answer.as_ref().map(|answer| answer.status).into()),
            ("answer", answer.as_ref().map(|answer| answer.body.as_str()).into()),
            ("accepted", (*is_accepted).into()),
        ];
        fields.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }
}

pub struct MockServer {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    script: Script,
    runs: u64,
    run: RunState,
    /// All exchanges, where `--requests` asks for them.
    log: Option<Vec<Exchange>>,
}

/// What the server forgets between two made-up runs.
#[derive(Default)]
struct RunState {
    memory: ScriptState,
    /// How it fails, once this many more requests have succeeded.
    failure: Option<(Failure, usize)>,
    /// The answers given, by path and idempotency key.
    answered: HashMap<(String, String), Answer>,
    accepted: Vec<Request>,
    failed_requests: usize,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl MockServer {
    pub fn start(script: Script) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let state = Arc::new(Mutex::new(State { script, ..State::default() }));
        let server = Self { address: listener.local_addr()?, state };
        let (state, origin) = (Arc::downgrade(&server.state), server.origin());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(state) = state.upgrade() else { break };
                // A broken exchange is the plugin's to report.
                let _ = serve(&stream, &state, &origin);
            }
        });
        Ok(server)
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Forgets the last run, and stops failing requests.
    pub fn begin_run(&self) {
        let mut state = lock(&self.state);
        (state.runs, state.run) = (state.runs + 1, RunState::default());
    }

    /// Says which rank the coming requests are from.
    pub fn set_rank(&self, rank: usize) {
        lock(&self.state).run.memory.rank = rank;
    }

    /// For the rest of this run, gives new ids in place of the fixed ones in its answers.
    pub fn vary_ids(&self) {
        lock(&self.state).run.memory.varies_ids = true;
    }

    /// Lets `successes` more requests succeed, and fails the rest.
    pub fn fail(&self, failure: Failure, successes: usize) {
        lock(&self.state).run.failure = Some((failure, successes));
    }

    pub fn recover(&self) {
        lock(&self.state).run.failure = None;
    }

    /// How many requests it has failed on purpose in this run.
    pub fn failed_requests(&self) -> usize {
        lock(&self.state).run.failed_requests
    }

    /// Whether it has carried out a request with an idempotency key in this run.
    pub fn has_seen_idempotency_key(&self) -> bool {
        !lock(&self.state).run.answered.is_empty()
    }

    /// How many requests [`MockServer::take_accepted`] would give.
    pub fn accepted_count(&self) -> usize {
        lock(&self.state).run.accepted.len()
    }

    /// The requests that it has carried out in this run, since the last call.
    pub fn take_accepted(&self) -> Vec<Request> {
        std::mem::take(&mut lock(&self.state).run.accepted)
    }

    pub fn enable_request_log(&self) {
        lock(&self.state).log = Some(Vec::new());
    }

    pub fn take_log(&self) -> Vec<Exchange> {
        lock(&self.state).log.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        // The thread ends at the first connection after its state has gone.
        self.state = Arc::default();
        let _ = TcpStream::connect(self.address);
    }
}

impl State {
    /// The answer to a request, or `None` to drop the connection.
    fn handle(&mut self, request: Request, origin: &str) -> Option<Answer> {
        let failure = match &mut self.run.failure {
            Some((failure, 0)) => Some(*failure),
            Some((_, successes)) => {
                *successes -= 1;
                None
            }
            None => None,
        };
        self.run.failed_requests += usize::from(failure.is_some());
        let (answer, is_accepted) = match failure {
            Some(Failure::Status(status)) => (Some(Answer::busy(status)), false),
            Some(Failure::Refuse) => (None, false),
            _ => {
                let (answer, is_accepted) = self.carry_out(&request, origin);
                (failure.is_none().then_some(answer), is_accepted)
            }
        };
        if let Some(log) = &mut self.log {
            let (run, rank, answer) = (self.runs, self.run.memory.rank, answer.clone());
            log.push(Exchange { request: request.clone(), run, rank, answer, is_accepted });
        }
        self.run.accepted.extend(is_accepted.then_some(request));
        answer
    }

    fn carry_out(&mut self, request: &Request, origin: &str) -> (Answer, bool) {
        let key = request.header(IDEMPOTENCY_KEY).map(|key| (request.path().into(), key.into()));
        if let Some(earlier) = key.as_ref().and_then(|key| self.run.answered.get(key)) {
            return (earlier.clone(), false);
        }
        let answer = self.script.answer(request, &mut self.run.memory, origin);
        let is_success = (200..300).contains(&answer.status);
        self.run.answered.extend(key.filter(|_| is_success).map(|key| (key, answer.clone())));
        (answer, is_success)
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>, origin: &str) -> io::Result<()> {
    let request = Request::read(stream)?;
    let has_body = request.method != "HEAD";
    let Some(Answer { status, headers, body }) = lock(state).handle(request, origin) else {
        return Ok(());
    };
    let headers: String =
        headers.iter().map(|(name, text)| format!("{name}: {text}\r\n")).collect();
    let response = format!(
        "HTTP/1.1 {status} Mock\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n{}",
        body.len(),
        if has_body { body.as_str() } else { "" }
    );
    stream.write_all(response.as_bytes())
}
