//! Repeats a hook's request while its server is down or busy.
//!
//! A tracker answers "retry later" and gets its records again. An event cannot come again, so for a
//! hook the host repeats the request itself. Training waits meanwhile, so it does so only briefly.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use roundpen_core::plugin::Kind;
use url::Origin;

use crate::bindings::http::{HttpError, Response};
use crate::host::Host;
use crate::host::transport::Outgoing;

/// The pause before each further try, where the server asks for none.
const PAUSES: [Duration; 4] = [
    Duration::from_millis(250),
    Duration::from_millis(500),
    Duration::from_secs(1),
    Duration::from_secs(2),
];

/// The origins whose last request failed through all its tries. Each gets one try a request until
/// it answers again, so that a long outage holds training up once and not at every step.
#[derive(Default)]
pub struct FailingOrigins(HashSet<Origin>);

type Answer = Result<Response, HttpError>;

impl Host {
    /// Sends a request with `send`; for a hook, again after a failure that may pass with time.
    pub(crate) fn send_with_retries(
        &mut self,
        request: &Outgoing,
        send: impl Fn(&mut Self, &Outgoing) -> Answer,
    ) -> Answer {
        let mut answer = send(self, request);
        if self.profile.kind != Kind::Hook {
            return answer;
        }
        let origin = request.url.origin();
        let was_failing = self.failing_origins.0.remove(&origin);
        for usual in PAUSES {
            if was_failing || !may_pass(&answer) {
                break;
            }
            let pause = retry_after(&answer).map_or(usual, |asked| asked.max(usual));
            let time_left = request.deadline.saturating_duration_since(Instant::now());
            if pause >= time_left.min(self.time_left()) {
                break;
            }
            self.wait(pause);
            answer = send(self, request);
        }
        if may_pass(&answer) {
            self.failing_origins.0.insert(origin);
        }
        answer
    }
}

fn may_pass(answer: &Answer) -> bool {
    match answer {
        Ok(response) => matches!(response.status, 408 | 429 | 500 | 502..=504),
        Err(error) => matches!(error.kind.as_str(), "unreachable" | "timeout"),
    }
}

fn retry_after(answer: &Answer) -> Option<Duration> {
    let headers = &answer.as_ref().ok()?.headers;
    let (_, seconds) = headers.iter().find(|(name, _)| name == "retry-after")?;
    Duration::try_from_secs_f64(seconds.trim().parse().ok()?).ok()
}
