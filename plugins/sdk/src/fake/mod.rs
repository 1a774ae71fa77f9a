//! A host in memory, so that plain `cargo test` can run a plugin.
//!
//! Each thread, and so each test, has a host of its own. Start the plugin with [`FakeTracker`],
//! [`FakeHook`] or [`FakeScheduler`], and read what it wrote with [`crate::files`]. Nothing is granted
//! until the test grants it. Limits are not enforced; `roundpen plugin check` has the real sandbox.

pub(crate) mod calls;
mod event;
mod plugins;

use std::cell::RefCell;
use std::collections::BTreeMap;

pub use event::{FakeEvent, Outcome};
pub use plugins::{FakeHook, FakeScheduler, FakeTracker};

use crate::Run;
use crate::http::Response;
use crate::record::{Attachment, Body};

type Server = Box<dyn FnMut(&Sent) -> Option<Response>>;

#[derive(Default)]
struct Host {
    rank: u32,
    clock: f64,
    random: u64,
    files: BTreeMap<String, Vec<u8>>,
    attachments: Vec<Vec<u8>>,
    /// What `request_replay` answers; `None` while the tracker may not ask.
    newest_seq: Option<u64>,
    wants_replay: bool,
    /// The seconds between heartbeats, or 0.
    heartbeat: f64,
    lines: Vec<(&'static str, String)>,
    last_lines: BTreeMap<String, String>,
    variables: BTreeMap<String, String>,
    tensors: bool,
    checkpoints: bool,
    servers: BTreeMap<String, Server>,
    sent: Vec<Sent>,
    tracked: Vec<Body>,
}

thread_local! {
    static HOST: RefCell<Host> = RefCell::default();
}

fn host<T>(call: impl FnOnce(&mut Host) -> T) -> T {
    HOST.with_borrow_mut(call)
}

/// A request that the plugin sent.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sent {
    /// Such as `POST`.
    pub method: String,
    /// With its query.
    pub url: String,
    /// Names are in lower case.
    pub headers: BTreeMap<String, String>,
    /// The whole body, also where it was streamed from a file.
    pub body: Vec<u8>,
}

/// Forgets all files, grants and records.
pub fn reset() {
    HOST.take();
}

/// The run that plugins are started with.
pub fn run() -> Run {
    let rank = host(|host| host.rank);
    Run {
        id: "0123456789abcdef0123456789abcdef".into(),
        name: "test".into(),
        folder: "runs/test".into(),
        seed: 0,
        rank,
        ranks: rank + 1,
        plugin_name: "plugin".into(),
    }
}

/// Makes this another rank than 0, where a hook's tracker handle does nothing.
pub fn set_rank(rank: u32) {
    host(|host| host.rank = rank);
}

/// Grants an environment variable, and sets it.
pub fn grant_env(name: &str, value: &str) {
    host(|host| host.variables.insert(name.into(), value.into()));
}

/// Grants `tensors = true`.
pub fn grant_tensors() {
    host(|host| host.tensors = true);
}

/// Grants `checkpoints = true`.
pub fn grant_checkpoints() {
    host(|host| host.checkpoints = true);
}

/// Grants an origin, and answers its requests; `None` is a server that cannot be reached.
pub fn serve(origin: &str, server: impl FnMut(&Sent) -> Option<Response> + 'static) {
    host(|host| host.servers.insert(origin.trim_end_matches('/').into(), Box::new(server)));
}

/// Stores the file for an image or artifact record.
pub fn attach(content: impl Into<Vec<u8>>) -> Attachment {
    let content = content.into();
    let size = content.len() as u64;
    host(|host| {
        host.attachments.push(content);
        Attachment { seq: host.attachments.len() as u64 - 1, size }
    })
}

/// The lines logged so far, each after its level, such as `warn`.
pub fn logged() -> Vec<(&'static str, String)> {
    host(|host| host.lines.clone())
}

/// The requests sent so far.
pub fn sent() -> Vec<Sent> {
    host(|host| host.sent.clone())
}

/// What a hook has logged to its one tracker, `csv`. An image's attachment holds the raw pixels.
pub fn tracked() -> Vec<Body> {
    host(|host| host.tracked.clone())
}
