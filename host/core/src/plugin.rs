//! What the loop needs of hooks and schedulers. Trackers are in [`crate::tracking`].

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::engine::{ParameterGroup, Tensors};
pub use crate::event_kind::EventKind;
use crate::metrics::number::Number;
use crate::metrics::{Metrics, Sums};
use crate::progress::Progress;
use crate::run::RunInfo;
use crate::tracking::TrackerHandle;

/// The three kinds of plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Tracker,
    Hook,
    Scheduler,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tracker => "tracker",
            Self::Hook => "hook",
            Self::Scheduler => "scheduler",
        })
    }
}

impl EventKind {
    /// The kind of that name.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name() == name)
    }

    /// The requests that a hook may declare for this event.
    pub fn allowed_requests(self) -> Requests {
        let reporting = Requests::REPORT | Requests::SUM;
        let control = reporting | Requests::STOP | Requests::SAVE | Requests::FREEZE;
        let in_epoch = control | Requests::VALIDATE | Requests::END_EPOCH;
        match self {
            Self::BeforeUpdate => in_epoch | Requests::SKIP_UPDATE,
            Self::BatchStart | Self::BatchEnd => in_epoch,
            Self::ValidationEnd => control | Requests::END_EPOCH | Requests::KEEP,
            Self::EpochEnd => control | Requests::KEEP,
            Self::FitStart | Self::EpochStart => control,
            Self::CheckpointSaved | Self::CheckpointLoaded | Self::Failure => Requests::empty(),
            _ => reporting,
        }
    }
}

/// A set of things that a hook asks of the host. A request on one rank applies to all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requests(u16);

bitflags::bitflags! {
    impl Requests: u16 {
        /// End the run, once the minimum steps and epochs are met.
        const STOP = 1;
        /// Save a checkpoint at the next boundary between updates.
        const SAVE = 1 << 1;
        /// Validate after this batch.
        const VALIDATE = 1 << 2;
        /// End this epoch now.
        const END_EPOCH = 1 << 3;
        /// Drop the gradients accumulated for this update.
        const SKIP_UPDATE = 1 << 4;
        /// Use [`Response::metrics`].
        const REPORT = 1 << 5;
        /// Use [`Response::keep`].
        const KEEP = 1 << 6;
        /// Use [`Response::frozen`].
        const FREEZE = 1 << 7;
        /// Before the event, add up all ranks' [`Response::addends`] into [`Details::sums`].
        const SUM = 1 << 8;
    }
}

impl Requests {
    /// Each request with its name in the plugin contract.
    pub const NAMED: &[(&str, Self)] = &[
        ("stop", Self::STOP),
        ("save", Self::SAVE),
        ("validate", Self::VALIDATE),
        ("end-epoch", Self::END_EPOCH),
        ("skip-update", Self::SKIP_UPDATE),
        ("report", Self::REPORT),
        ("keep", Self::KEEP),
        ("freeze", Self::FREEZE),
        ("sum", Self::SUM),
    ];

    /// The request of that name.
    pub fn named(name: &str) -> Option<Self> {
        Self::NAMED.iter().find(|(key, _)| *key == name).map(|(_, request)| *request)
    }

    /// The names of the requests in this set.
    pub fn names(self) -> Vec<&'static str> {
        let held = Self::NAMED.iter().filter(|(_, request)| self.contains(*request));
        held.map(|(name, _)| *name).collect()
    }

    /// Removes `request`, and says whether it was there.
    pub fn take(&mut self, request: Self) -> bool {
        std::mem::replace(self, self.difference(request)).contains(request)
    }
}

/// An event that a hook wants, with the requests it may make there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscription {
    /// The event.
    pub event: EventKind,
    /// With none, the event costs no message between ranks.
    pub requests: Requests,
}

/// The fields that only some events have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Details<'a> {
    /// The batch's number from 0: in its epoch, or in its evaluation set.
    pub batch: Option<u64>,
    /// The number from 0 of the batch's part, where batches are split along time.
    pub split: Option<u64>,
    /// The position and name of the evaluation set; the name may be empty.
    pub set: Option<(usize, &'a str)>,
    /// Whether this validation is the sanity pass, whose metrics count for nothing.
    pub sanity: bool,
    /// The position and name of the optimizer that is about to update.
    pub optimizer: Option<(usize, &'a str)>,
    /// The checkpoint saved or loaded. Where `keep` is allowed: the name that a checkpoint of
    /// this step would get.
    pub checkpoint: Option<&'a str>,
    /// At `checkpoint-loaded`: the checkpoints that hooks had pinned and that are gone, with spaces
    /// between them.
    pub missing_checkpoints: Option<&'a str>,
    /// Why the run failed.
    pub error: Option<&'a str>,
    /// Where the subscription declares `sum`: what the hook has added on all ranks since the last
    /// such event.
    pub sums: Option<&'a Arrays>,
    /// The groups that hooks have frozen, as of the coming step.
    pub frozen_groups: Option<&'a BTreeSet<String>>,
}

/// Lists of numbers by name, which are added element by element.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrays(BTreeMap<String, Vec<Number>>);

impl Arrays {
    /// How many numbers all lists together may have. Names count by their bytes.
    pub const MAX_NUMBERS: usize = 1 << 22;

    /// Adds `values` to the list `name`, which must be new or as long.
    pub fn add(&mut self, name: &str, values: &[f64]) -> Result<()> {
        if !self.0.contains_key(name) {
            let held: usize = self.0.iter().map(|(name, list)| name.len() + list.len()).sum();
            ensure!(
                held + name.len() + values.len() <= Self::MAX_NUMBERS,
                "the arrays to sum would hold more than {} numbers, the limit",
                Self::MAX_NUMBERS
            );
        }
        let sum = self.0.entry(name.into()).or_insert_with(|| vec![Number(0.0); values.len()]);
        let (old, new) = (sum.len(), values.len());
        ensure!(old == new, "cannot add {new} numbers to the sum \"{name}\", which has {old}");
        sum.iter_mut().zip(values).for_each(|(sum, value)| sum.0 += value);
        Ok(())
    }

    /// Adds each list of `other`.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        other.0.keys().try_for_each(|name| self.add(name, &other.get(name).unwrap_or_default()))
    }

    /// The list of that name.
    pub fn get(&self, name: &str) -> Option<Vec<f64>> {
        Some(self.0.get(name)?.iter().map(|number| number.0).collect())
    }

    /// Whether there is no list.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// One event, with all that a hook can read during it.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    /// Which event this is.
    pub kind: EventKind,
    /// The fields that only some events have.
    pub details: Details<'a>,
    /// How far the run has come.
    pub progress: &'a Progress,
    /// The latest value of each metric, the same on every rank. From `before-update` on,
    /// `train/loss` is the mean over this update's batches.
    pub metrics: &'a Metrics,
    /// The parameter groups, with the learning rates of the coming update.
    pub groups: &'a [ParameterGroup],
    /// The batch, the outputs, the weights and the gradients.
    pub tensors: &'a dyn Tensors,
    /// The run's trackers.
    pub trackers: &'a TrackerHandle,
}

/// A hook's answer to an event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Response {
    /// What it asks for.
    pub requests: Requests,
    /// Its own metrics under their full names, averaged over the ranks that report them.
    pub metrics: Sums,
    /// The checkpoints it pins, in place of its earlier list. If the list holds
    /// [`Details::checkpoint`], the host saves the weights of this moment under that name.
    pub keep: Option<Vec<String>>,
    /// Parameter groups by name, each to be frozen or to train from the next step on.
    pub frozen: BTreeMap<String, bool>,
    /// What it adds to its sums. That takes no request, and no message between ranks.
    #[serde(skip)]
    pub addends: Arrays,
}

/// Code that watches a run on every rank and asks for changes. The loop adds the hook's name, the
/// rank and the step to each error.
pub trait Hook {
    /// The events that it wants; asked once, and the same on every rank.
    fn subscriptions(&self) -> Vec<Subscription>;

    /// Called once, before [`Hook::restore`] and the first event.
    fn start(&mut self, _run: &RunInfo, _trackers: &TrackerHandle) -> Result<()> {
        Ok(())
    }

    /// Answers one event.
    fn on_event(&mut self, event: &Event<'_>) -> Result<Response>;

    /// Its state on this rank, for a checkpoint.
    fn save(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Loads a state that [`Hook::save`] gave.
    fn restore(&mut self, _state: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// How long a run is expected to be; `None` where it has no known end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// How often this scheduler will step, given its interval and frequency.
    pub scheduler_steps: Option<u64>,
    /// How many updates the run will make.
    pub updates: Option<u64>,
    /// How many updates an epoch has.
    pub updates_per_epoch: Option<u64>,
}

/// A learning-rate scheduler. Each method changes the values of the `groups` it is given, which are
/// its optimizer's; the loop refuses a negative or non-finite value, and a name that was not there.
pub trait Scheduler {
    /// Called once, also on resume, with the run file's values: sets those of the first update.
    fn start(&mut self, plan: Plan, groups: &mut [ParameterGroup]) -> Result<()>;

    /// Steps once. `metric` is the monitored value, where the run file names one.
    fn step(&mut self, metric: Option<f64>, groups: &mut [ParameterGroup]) -> Result<()>;

    /// The metric it follows where the run file names none. With one that begins with `val/`, it
    /// steps after validation unless the run file says otherwise.
    fn default_monitor(&self) -> Option<String> {
        None
    }

    /// Whether its groups also hold `weight_decay` and the named values of `[values]`.
    fn sees_all_values(&self) -> bool {
        false
    }

    /// Its state, for a checkpoint.
    fn save(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Loads a saved state, after [`Scheduler::start`]. `groups` hold the saved values, which
    /// need changing only if they depend on a [`Plan`] that has changed.
    fn restore(&mut self, _state: &[u8], _groups: &mut [ParameterGroup]) -> Result<()> {
        Ok(())
    }
}

/// What a scheduler that starts after another finds in each group: the run file's learning rate.
pub const INITIAL_LR: &str = "initial_lr";
