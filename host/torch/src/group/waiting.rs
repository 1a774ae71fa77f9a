//! Says what a rank is waiting for while the ranks meet, so that a wait never looks like a hang.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use roundpen_core::config::Seconds;
use roundpen_core::ranks::Rendezvous;

/// Ranks that start together usually meet within this time, and then nothing is said.
const FIRST_NOTICE: Duration = Duration::from_secs(2);
const BETWEEN_NOTICES: Duration = Duration::from_secs(60);
const MAX_NAMED_RANKS: usize = 8;

/// How far the rendezvous has come.
pub enum Awaited {
    /// Rank 0 has not answered yet.
    MainRank,
    /// These have not come to rank 0.
    Ranks(Vec<usize>),
    /// Rank 0 has answered, and waits for others.
    OtherRanks,
    /// All have come, and are connecting to each other.
    Connections,
}

/// Shared between the thread that meets the other ranks and the one that waits for it.
#[derive(Clone)]
pub struct Waiting(Arc<Mutex<Awaited>>);

impl Waiting {
    pub fn new(rendezvous: &Rendezvous) -> Self {
        let others = || Awaited::Ranks((1..rendezvous.ranks).collect());
        Self(Arc::new(Mutex::new(if rendezvous.rank == 0 { others() } else { Awaited::MainRank })))
    }

    pub fn set(&self, awaited: Awaited) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = awaited;
    }

    /// Waits for `outcome` until `deadline`, and says now and then what is missing.
    pub fn receive<T>(
        &self,
        outcome: &Receiver<T>,
        deadline: Instant,
        rendezvous: &Rendezvous,
    ) -> Option<T> {
        let mut pause = FIRST_NOTICE;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match outcome.recv_timeout(pause.min(left)) {
                Err(RecvTimeoutError::Timeout) if pause < left => {}
                ended => return ended.ok(),
            }
            let awaited = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            // Only a node's first rank logs this. If rank 0 does not answer, that may be the missing
            // one, so every rank logs it once.
            let is_stranded = matches!(*awaited, Awaited::MainRank) && pause == FIRST_NOTICE;
            if rendezvous.local_rank == 0 || is_stranded {
                tracing::info!(audience = "all", "{}", notice(&awaited, rendezvous));
            }
            pause = BETWEEN_NOTICES;
        }
    }
}

fn notice(awaited: &Awaited, rendezvous: &Rendezvous) -> String {
    let Rendezvous { ranks, host, port, timeout, told_by, .. } = rendezvous;
    let what = match awaited {
        Awaited::MainRank => "rank 0 to answer".into(),
        Awaited::Ranks(absent) if absent.len() > MAX_NAMED_RANKS => {
            format!(
                "{} and {} more to join",
                name_ranks(&absent[..MAX_NAMED_RANKS]),
                absent.len() - MAX_NAMED_RANKS
            )
        }
        Awaited::Ranks(absent) if !absent.is_empty() => format!("{} to join", name_ranks(absent)),
        Awaited::OtherRanks => "the other ranks to join rank 0".into(),
        Awaited::Ranks(_) | Awaited::Connections => "the ranks to connect, which have met".into(),
    };
    let why = if told_by.is_empty() { String::new() } else { format!(", since {told_by}={ranks}") };
    format!(
        "waiting for {what} at {host}:{port}{why}; up to {} (trainer.timeout)",
        Seconds(*timeout)
    )
}

/// `rank 1`, or `ranks 1, 2`.
pub fn name_ranks(ranks: &[usize]) -> String {
    let numbers: Vec<_> = ranks.iter().map(usize::to_string).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, numbers.join(", "))
}
