//! Exchanges control state between ranks: hooks' requests, metrics, signals and log lines.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use roundpen_core::engine::Signals;
use roundpen_core::logging;
use roundpen_core::metrics::Sums;
use roundpen_core::plugin::{Arrays, Response};
use roundpen_core::profile::Profiler;
use roundpen_core::ranks::Ranks;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Collective: every rank's `value`, in rank order.
pub(crate) fn all_gather_json<T: Serialize + DeserializeOwned>(
    ranks: &dyn Ranks,
    value: &T,
) -> Result<Vec<T>> {
    let messages = ranks.all_gather(&serde_json::to_vec(value)?)?;
    messages.iter().map(|bytes| Ok(serde_json::from_slice(bytes)?)).collect()
}

/// What a rank sends in each exchange.
#[derive(Serialize, Deserialize)]
struct Message {
    response: Response,
    interrupted: bool,
    /// Log lines to be shown in rank order. They are piggybacked, so logging never makes a rank wait.
    log_lines: Vec<String>,
}

pub(crate) struct Peers {
    pub ranks: Arc<dyn Ranks>,
    /// Set by a signal to this rank.
    signal: Arc<AtomicBool>,
    /// Whether all ranks know that one of them has had a signal.
    is_interrupted: bool,
    profiler: Profiler,
}

impl Peers {
    pub fn new(ranks: Arc<dyn Ranks>, signal: Arc<AtomicBool>, profiler: Profiler) -> Self {
        Self { ranks, signal, is_interrupted: false, profiler }
    }

    pub fn is_main(&self) -> bool {
        self.ranks.rank() == 0
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    /// Collective: merges all ranks' responses. A request of any rank applies to all.
    pub fn agree(&mut self, response: Response) -> Result<Response> {
        let interrupted = self.signal.load(Ordering::Relaxed);
        if self.ranks.count() == 1 {
            self.note_interrupt(interrupted);
            return Ok(response);
        }
        let _span = self.profiler.span("communication");
        let own = Message { response, interrupted, log_lines: logging::take_ordered() };
        let messages = self.ranks.all_gather(&serde_json::to_vec(&own)?);
        let mut all = Response::default();
        for bytes in messages.inspect_err(|_| logging::show(&own.log_lines))? {
            let Message { response, interrupted, log_lines } = serde_json::from_slice(&bytes)?;
            all.requests |= response.requests;
            all.metrics.merge(&response.metrics);
            all.keep = all.keep.or(response.keep);
            // Where ranks disagree, the lowest decides.
            all.frozen = response.frozen.into_iter().chain(all.frozen).collect();
            if self.is_main() {
                logging::show(&log_lines);
            }
            self.note_interrupt(interrupted);
        }
        Ok(all)
    }

    /// Collective: adds up all ranks' sums, name by name.
    pub fn all_reduce(&mut self, metrics: Sums) -> Result<Sums> {
        Ok(self.agree(Response { metrics, ..Response::default() })?.metrics)
    }

    /// Collective: adds up all ranks' arrays in rank order, so that every rank gets the same bits. The
    /// inner error is that their lengths differ, which every rank finds alike.
    pub fn sum(&self, own: &Arrays) -> Result<Result<Arrays>> {
        let _span = self.profiler.span("communication");
        let mut all = Arrays::default();
        let add = |bytes: &Vec<u8>| all.merge(&serde_json::from_slice(bytes)?);
        let added = self.ranks.all_gather(&serde_json::to_vec(own)?)?.iter().try_for_each(add);
        Ok(added.map(|()| all))
    }

    /// Collective.
    pub fn barrier(&mut self) -> Result<()> {
        self.agree(Response::default()).map(drop)
    }

    /// Collective: learns whether any rank has had a signal, and says whether any `is_late`.
    pub fn poll(&mut self, is_late: bool) -> Result<bool> {
        let own = [self.signal.load(Ordering::Relaxed), is_late].map(u8::from);
        let all = self.ranks.all_gather(&own)?;
        let any = |position: usize| all.iter().any(|flags| flags.get(position) == Some(&1));
        self.note_interrupt(any(0));
        Ok(any(1))
    }

    /// What this rank sends with a step's gradients. The main rank's clock alone counts.
    pub fn own_signals(&self, clock_has_run_out: bool) -> Signals {
        Signals {
            interrupted: self.signal.load(Ordering::Relaxed),
            out_of_time: clock_has_run_out && self.is_main(),
            has_log_lines: logging::has_ordered(),
        }
    }

    /// Collective: acts on what came with a step's gradients.
    pub fn receive(&mut self, signals: Signals) -> Result<()> {
        self.note_interrupt(signals.interrupted);
        if signals.has_log_lines { self.barrier() } else { Ok(()) }
    }

    fn note_interrupt(&mut self, interrupted: bool) {
        if interrupted && !self.is_interrupted {
            tracing::info!(
                "told to stop: finishing the update and saving. A second Ctrl-C quits at once"
            );
            self.is_interrupted = true;
        }
    }
}
