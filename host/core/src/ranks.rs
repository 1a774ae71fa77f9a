//! What the loop needs of the other ranks, apart from gradients.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// Control messages between ranks. Every rank makes the same collective calls in the same order.
pub trait Ranks: Send + Sync {
    /// This process's rank, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn count(&self) -> usize;

    /// Collective: gives every rank each rank's `message`, in rank order. Lengths may differ.
    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Collective: gives every rank the main rank's `message`, which may be gigabytes long.
    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>>;

    /// Records what this rank is doing, for the others' error message if it hangs or dies. Cheap.
    fn note_place(&self, _activity: &'static str, _step: u64) {}

    /// Fails once another rank is known to have failed or gone missing. Cheap.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Tells the other ranks, without waiting for them, that this one failed. Where another rank
    /// failed or went missing first, returns that cause instead, such as `rank 1 failed: …`.
    fn fail(&self, _cause: &str) -> Option<String> {
        None
    }
}

/// The only rank of a run.
#[derive(Clone, Copy, Debug)]
pub struct Alone;

impl Ranks for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn count(&self) -> usize {
        1
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message.to_vec()])
    }

    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        Ok(message)
    }
}

/// A process's rank, and how it finds the other ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rendezvous {
    /// This process's rank among all nodes.
    pub rank: usize,
    /// How many ranks there are on all nodes.
    pub ranks: usize,
    /// This process's rank on its node, which picks its GPU.
    pub local_rank: usize,
    /// How many ranks this node has.
    pub local_ranks: usize,
    /// The host of the key-value store for the rendezvous.
    pub host: String,
    /// The store's port.
    pub port: u16,
    /// Whether this process serves the store.
    pub serves: bool,
    /// A listening socket, inherited from the launcher, to serve the store on.
    pub listener: Option<i32>,
    /// How long a rank waits for a missing one.
    pub timeout: Duration,
    /// The variable that gave the number of ranks, for messages; empty if none did.
    pub told_by: &'static str,
}

/// Says that a rank will not start because its input is bad. The other ranks fail with this error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The rank that refuses.
    pub rank: usize,
    /// What is wrong with its input.
    pub cause: String,
    /// A launcher ends all its ranks when one exits, so only one rank in this many needs to be told.
    pub ranks_per_launcher: usize,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} refused its input: {}", self.rank, self.cause)
    }
}

impl std::error::Error for Refusal {}
