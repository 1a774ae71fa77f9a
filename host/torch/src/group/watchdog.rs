//! Finds out which rank failed or went missing, and ends this rank's wait for it.
//!
//! Each rank writes a heartbeat to the store and reads the next rank's, so the work of a rank does
//! not grow with their number. It also watches that rank's socket, which closes if it dies. The
//! first report of a failure that reaches the store is the root cause, which every rank then gives.
//!
//! The heartbeat thread talks to the store. A frozen store would block that thread, so a second one
//! checks that the store still answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use roundpen_core::ranks::Rendezvous;
use serde::{Deserialize, Serialize};

use super::liveness::{LivenessSocket, PeerWatch};
use super::rendezvous::Connection;
use super::waiting::name_ranks;
use crate::bridge::distributed::ProcessGroup;

/// Between heartbeats, at most.
const PERIOD: Duration = Duration::from_millis(250);
/// How long a live rank may take to show it, once a connection has broken.
const GRACE: Duration = Duration::from_secs(1);

/// What a rank says about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Heartbeat {
    number: u64,
    activity: String,
    step: u64,
    collectives: u64,
    has_left: bool,
}

/// The search for the rank that made a collective fail.
struct Diagnosis {
    since: Instant,
    error: String,
    /// The ranks whose heartbeats have moved since.
    alive: BTreeSet<usize>,
}

#[derive(Default)]
struct State {
    /// The latest heartbeats of the ranks that this one watches.
    beats: BTreeMap<usize, Heartbeat>,
    /// A report for the heartbeat thread to propose as the root cause.
    proposal: Option<String>,
    diagnosis: Option<Diagnosis>,
    /// For how long, while this process ran, the store has not answered.
    store_silence: Duration,
    store_is_closed: bool,
    is_leaving: bool,
    heartbeats_have_ended: bool,
}

struct Shared {
    connection: Connection,
    group: Weak<ProcessGroup>,
    place: Mutex<(&'static str, u64)>,
    collectives: AtomicU64,
    root_cause: OnceLock<String>,
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Watchdog(Arc<Shared>);

impl Watchdog {
    pub fn start(connection: Connection, group: Weak<ProcessGroup>) -> Result<Self> {
        let shared = Arc::new(Shared {
            connection,
            group,
            place: Mutex::new(("start-up", 0)),
            collectives: AtomicU64::new(0),
            root_cause: OnceLock::new(),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let (heartbeat, guard) = (Arc::clone(&shared), Arc::clone(&shared));
        thread::Builder::new()
            .name("heartbeat".into())
            .spawn(move || heartbeat.run_heartbeats())?;
        thread::Builder::new().name("watchdog".into()).spawn(move || guard.watch_store())?;
        stop_at_exit(&shared);
        Ok(Self(shared))
    }

    pub fn note_place(&self, activity: &'static str, step: u64) {
        *self.0.place.lock().unwrap_or_else(PoisonError::into_inner) = (activity, step);
    }

    pub fn enter_collective(&self) {
        self.0.collectives.fetch_add(1, Ordering::Relaxed);
    }

    #[cfg(test)]
    pub fn collectives(&self) -> u64 {
        self.0.collectives.load(Ordering::Relaxed)
    }

    pub fn root_cause(&self) -> Option<String> {
        self.0.root_cause.get().cloned()
    }

    /// Finds out why a collective failed with `error`. It takes a few seconds at most.
    pub fn explain(&self, error: &str) -> String {
        let diagnosis =
            Diagnosis { since: Instant::now(), error: error.into(), alive: BTreeSet::new() };
        self.0.state().diagnosis.get_or_insert(diagnosis);
        self.await_root_cause(4 * GRACE, |state| self.0.describe_lost_store(state))
    }

    /// Reports that this rank failed; gives the root cause if that is another failure.
    pub fn fail(&self, cause: &str) -> Option<String> {
        let own = format!("rank {} failed: {}", self.0.rank(), cause.replace('\0', " "));
        self.0.state().proposal.get_or_insert_with(|| own.clone());
        let root_cause = self.await_root_cause(2 * GRACE, |_| own.clone());
        (root_cause != own).then_some(root_cause)
    }

    fn await_root_cause(&self, max_wait: Duration, fallback: impl Fn(&State) -> String) -> String {
        self.0.changed.notify_all();
        // The heartbeat thread ends once the others can read the root cause, or the store is lost.
        let state = self.0.wait(max_wait, |state| {
            state.heartbeats_have_ended || state.store_silence >= self.0.silence_limit()
        });
        let report = fallback(&state);
        drop(state);
        self.0.set_root_cause(report)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.0.leave();
    }
}

/// A group often lives as long as its process, but libtorch's globals are destroyed on the way out,
/// and no thread must be using them then.
fn stop_at_exit(shared: &Arc<Shared>) {
    static RUNNING: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());
    extern "C" fn stop() {
        let running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        for shared in running.iter().filter_map(Weak::upgrade) {
            shared.leave();
            shared.group.upgrade().inspect(|group| group.shut_down());
        }
    }
    let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    if running.is_empty() {
        // SAFETY: `stop` is a plain function that does not unwind.
        unsafe { libc::atexit(stop) };
    }
    running.push(Arc::downgrade(shared));
}

impl Shared {
    fn leave(&self) {
        self.connection.liveness.iter().for_each(LivenessSocket::say_goodbye);
        self.state().is_leaving = true;
        self.changed.notify_all();
        drop(self.wait(PERIOD, |state| state.heartbeats_have_ended));
    }

    fn rank(&self) -> usize {
        self.connection.rendezvous.rank
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}/{name}", self.connection.prefix)
    }

    fn period(&self) -> Duration {
        PERIOD.min(self.connection.rendezvous.timeout / 10)
    }

    /// How long a rank may be silent before it counts as missing. It is shorter than the timeout, so
    /// that the other ranks have ended by then.
    fn silence_limit(&self) -> Duration {
        let timeout = self.connection.rendezvous.timeout;
        timeout - (timeout / 3).min(Duration::from_secs(10))
    }

    /// The time since `last`, except that a stretch in which this process was suspended counts for
    /// little: the others were most likely suspended too.
    fn elapsed_while_running(&self, last: &mut Instant) -> Duration {
        let elapsed = std::mem::replace(last, Instant::now()).elapsed();
        elapsed.min(4 * self.period())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait(&self, max_wait: Duration, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.state(), max_wait, |state| !until(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Makes `report` the root cause unless there is one, and ends the waits for collectives.
    fn set_root_cause(&self, report: String) -> String {
        let root_cause = self.root_cause.get_or_init(|| report).clone();
        if let Some(group) = self.group.upgrade() {
            group.abandon();
        }
        self.changed.notify_all();
        root_cause
    }

    fn run_heartbeats(&self) {
        let outcome = self.exchange_heartbeats();
        let mut state = self.state();
        (state.heartbeats_have_ended, state.store_is_closed) = (true, outcome.is_err());
        self.changed.notify_all();
    }

    fn exchange_heartbeats(&self) -> Result<()> {
        let (store, ranks) = (&self.connection.store, self.connection.rendezvous.ranks);
        let next = (self.rank() + 1) % ranks;
        let (mut silence, mut last) = (Duration::ZERO, Instant::now());
        for number in 1.. {
            let (proposal, is_diagnosing, has_left) = {
                let state = self.state();
                (state.proposal.clone(), state.diagnosis.is_some(), state.is_leaving)
            };
            let (activity, step) = *self.place.lock().unwrap_or_else(PoisonError::into_inner);
            let collectives = self.collectives.load(Ordering::Relaxed);
            let beat = Heartbeat { number, activity: activity.into(), step, collectives, has_left };
            store.set(&self.key(self.rank()), &serde_json::to_string(&beat)?)?;
            let root_cause = match proposal {
                Some(proposal) => Some(store.claim(&self.key("root_cause"), &proposal)?),
                None if has_left => break,
                None => store.get(&self.key("root_cause"))?,
            };
            if let Some(root_cause) = root_cause {
                self.set_root_cause(root_cause);
                return self.let_the_others_read();
            }

            // A lone rank has no other rank whose silence could count.
            if next != self.rank() {
                silence += self.elapsed_while_running(&mut last);
            }
            // Rank 0's heartbeat is always read: if it serves the store and dies, it is too late.
            for rank in (0..ranks).filter(|&rank| is_diagnosing || rank == next || rank == 0) {
                if rank != self.rank() && self.read_heartbeat(rank)? && rank == next {
                    silence = Duration::ZERO;
                }
            }
            let mut state = self.state();
            state.store_silence = Duration::ZERO;
            if self.connection.watch.as_ref().is_some_and(PeerWatch::has_died) {
                let report = missing(&state, &[next], CLOSED);
                state.proposal.get_or_insert(report);
            } else if silence >= self.silence_limit()
                && !state.beats.get(&next).is_some_and(|beat| beat.has_left)
            {
                let report = missing(&state, &[next], &silent_for(silence));
                state.proposal.get_or_insert(report);
            } else if let Some(report) = self.finish_diagnosis(&state, collectives) {
                state.proposal.get_or_insert(report);
            }
            drop(state);
            drop(self.wait(self.period(), |state| {
                state.proposal.is_some()
                    || state.is_leaving
                    || state.diagnosis.is_some() != is_diagnosing
            }));
        }
        Ok(())
    }

    /// Whether the heartbeat of `rank` has moved.
    fn read_heartbeat(&self, rank: usize) -> Result<bool> {
        let Some(beat) = self.connection.store.get(&self.key(rank))? else { return Ok(false) };
        let beat: Heartbeat = serde_json::from_str(&beat)?;
        let mut state = self.state();
        let has_moved = state.beats.get(&rank).is_some_and(|old| *old != beat);
        // The first change may be older than the diagnosis.
        if let Some(diagnosis) = &mut state.diagnosis
            && has_moved
            && diagnosis.since.elapsed() >= self.period()
        {
            diagnosis.alive.insert(rank);
        }
        state.beats.insert(rank, beat);
        Ok(has_moved)
    }

    /// Which rank made the collective fail, once that is known.
    fn finish_diagnosis(&self, state: &State, collectives: u64) -> Option<String> {
        let Diagnosis { since, error, alive } = state.diagnosis.as_ref()?;
        let others = (0..self.connection.rendezvous.ranks).filter(|&rank| rank != self.rank());
        let (alive, silent): (Vec<_>, Vec<_>) = others.partition(|rank| alive.contains(rank));
        if !silent.is_empty() {
            let max_wait = if silent.len() == 1 { GRACE } else { 3 * GRACE };
            return (since.elapsed() >= max_wait).then(|| missing(state, &silent, CLOSED));
        }
        let is_behind = |rank: &usize| state.beats[rank].collectives < collectives;
        Some(match alive.into_iter().filter(is_behind).collect::<Vec<_>>().as_slice() {
            [] => format!("rank {} failed in a collective: {error}", self.rank()),
            behind => missing(state, behind, "still running, but not back within trainer.timeout"),
        })
    }

    /// Keeps the store up, briefly, until the other ranks have read the root cause.
    fn let_the_others_read(&self) -> Result<()> {
        let Connection { store, rendezvous, .. } = &self.connection;
        let deadline = Instant::now() + GRACE;
        let mut readers = store.add(&self.key("readers"), 1)?;
        while rendezvous.serves && readers < rendezvous.ranks as i64 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
            readers = store.add(&self.key("readers"), 0)?;
        }
        Ok(())
    }

    fn watch_store(&self) {
        let mut last = Instant::now();
        loop {
            let is_over = |state: &State| state.is_leaving || self.root_cause.get().is_some();
            let mut state = self.wait(self.period(), is_over);
            if is_over(&state) {
                return;
            }
            state.store_silence += self.elapsed_while_running(&mut last);
            // At the end of a run the store may close while the last collective is still arriving.
            let limit = if state.store_is_closed {
                self.silence_limit().min(2 * GRACE)
            } else {
                self.silence_limit()
            };
            if state.store_silence >= limit {
                let report = self.describe_lost_store(&state);
                drop(state);
                self.set_root_cause(report);
            }
        }
    }

    fn describe_lost_store(&self, state: &State) -> String {
        let how =
            if state.store_is_closed { CLOSED.into() } else { silent_for(state.store_silence) };
        let Rendezvous { host, port, .. } = &self.connection.rendezvous;
        if self.connection.main_serves && self.rank() != 0 {
            return missing(state, &[0], &how);
        }
        let main = if self.rank() == 0 { String::new() } else { last_seen(state, 0, "; rank 0") };
        format!("the launcher on the main node, {host}:{port}, went missing ({how}){main}")
    }
}

const CLOSED: &str = "its connection closed";

fn silent_for(silence: Duration) -> String {
    format!("no sign of life for {:.0} s: frozen or cut off", silence.as_secs_f64().max(1.0))
}

fn missing(state: &State, ranks: &[usize], how: &str) -> String {
    let subject = if ranks.len() == 1 { "; it".into() } else { format!("; rank {}", ranks[0]) };
    format!("{} went missing ({how}){}", name_ranks(ranks), last_seen(state, ranks[0], &subject))
}

fn last_seen(state: &State, rank: usize, subject: &str) -> String {
    let (activity, step) =
        state.beats.get(&rank).map_or(("start-up", 0), |b| (&b.activity, b.step));
    format!("{subject} was last seen in {activity} at step {step}")
}
