//! Repeats a hook's request while its server is down or busy.
//!
//! A tracker answers "retry later" and gets its records again. An event cannot come again, so for a
//! hook the host repeats the request itself. Training waits meanwhile, so it does so only briefly.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use url::Origin;

use super::transport::{Outcome, Outgoing, is_transient_status};
use crate::profile::lock;

/// The pause before each further try, where the server asks for none.
const PAUSES: [Duration; 4] = [
    Duration::from_millis(250),
    Duration::from_millis(500),
    Duration::from_secs(1),
    Duration::from_secs(2),
];

/// The retries of one instance.
#[derive(Default)]
pub struct HookRetry {
    /// The origins whose last request failed through all its tries. Each gets one try a request
    /// until it answers again, so that a long outage holds training up once and not at every step.
    failing_origins: Mutex<HashSet<Origin>>,
}

impl HookRetry {
    /// Calls `send`, and calls it again after each transient failure. `wait` makes the pause in
    /// between, or returns false if the hook's call has no time for it.
    pub fn send(
        &self,
        request: &Outgoing,
        mut send: impl FnMut() -> Outcome,
        mut wait: impl FnMut(Duration) -> bool,
    ) -> Outcome {
        let origin = request.url.origin();
        let was_failing = lock(&self.failing_origins).remove(&origin);
        let mut outcome = send();
        for usual in PAUSES {
            if was_failing || !is_transient(&outcome) {
                break;
            }
            let pause = retry_after(&outcome).map_or(usual, |asked| asked.max(usual));
            let time_left = request.deadline.saturating_duration_since(Instant::now());
            if pause >= time_left || !wait(pause) {
                break;
            }
            outcome = send();
        }
        if is_transient(&outcome) {
            lock(&self.failing_origins).insert(origin);
        }
        outcome
    }
}

fn is_transient(outcome: &Outcome) -> bool {
    match outcome {
        Ok(response) => is_transient_status(response.status),
        Err(error) => matches!(error.kind.as_str(), "unreachable" | "timeout"),
    }
}

fn retry_after(outcome: &Outcome) -> Option<Duration> {
    let headers = &outcome.as_ref().ok()?.headers;
    let (_, seconds) = headers.iter().find(|(name, _)| name == "retry-after")?;
    Duration::try_from_secs_f64(seconds.trim().parse().ok()?).ok()
}
