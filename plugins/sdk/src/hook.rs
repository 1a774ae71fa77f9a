//! Hooks, and what they subscribe to.

use serde::de::DeserializeOwned;

use crate::{About, Event, Result, Run, State};

/// Watches the loop on every rank, and asks the host for changes. An error or a panic ends the run.
///
/// ```
/// use roundpen_sdk::prelude::*;
///
/// #[derive(Deserialize)]
/// struct StopBelow {
///     goal: f64,
/// }
///
/// impl Hook for StopBelow {
///     fn subscriptions(&self) -> Vec<Subscription> {
///         vec![On::BatchEnd.may([Request::Stop])]
///     }
///
///     fn on_event(&mut self, event: &Event) -> Result {
///         if event.metric("train/loss").is_some_and(|loss| loss < self.goal) {
///             event.request(Request::Stop);
///         }
///         Ok(())
///     }
/// }
///
/// export_hook!(StopBelow);
/// # use roundpen_sdk::fake::{FakeEvent, FakeHook};
/// # let mut hook = FakeHook::<StopBelow>::start(json!({"goal": 0.5})).unwrap();
/// # let outcome = hook.send(FakeEvent::new(On::BatchEnd, 1).metric("train/loss", 0.4));
/// # assert_eq!(outcome.unwrap().requests, [Request::Stop]);
/// ```
#[allow(unused_variables)]
pub trait Hook: DeserializeOwned + 'static {
    /// Adds to what `roundpen plugin inspect` shows. The settings are there already.
    fn describe(about: About) -> About {
        about
    }

    /// Checks the settings just read. An error here ends the command before any rank starts.
    /// Files and HTTP work from `start` on.
    fn configure(&mut self) -> Result {
        Ok(())
    }

    /// What to keep: `Some(&mut self.state)`. Each checkpoint has it for each rank, and on resume
    /// it is restored after `start`.
    fn state(&mut self) -> Option<&mut dyn State> {
        None
    }

    /// The events that it wants, by default the end of each batch. They must depend on the
    /// settings alone: `vec![On::FitEnd.into(), On::ValidationEnd.may([Request::Stop])]`.
    fn subscriptions(&self) -> Vec<Subscription> {
        vec![On::BatchEnd.into()]
    }

    /// Called once on every rank, also on resume.
    fn start(&mut self, run: &Run) -> Result {
        Ok(())
    }

    /// Called on every rank, for each subscribed event. Training waits for it.
    fn on_event(&mut self, event: &Event) -> Result;
}

macro_rules! names {
    ($(#[$doc:meta])* $type:ident { $($case:ident $name:literal $meaning:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`: ", $meaning)] $case,)*
        }

        impl $type {
            /// Every one that this version of the SDK knows.
            pub const ALL: &[Self] = &[$(Self::$case),*];

            /// Its name in the plugin contract.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$case => $name,)*
                }
            }

            /// The one of that name.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|own| own.name() == name)
            }
        }
    };
}

names! {
    /// A moment in a run.
    On {
        FitStart "fit-start" "training begins or resumes.",
        FitEnd "fit-end" "training has ended, unless by a signal or a failure.",
        EpochStart "epoch-start" "an epoch begins.",
        EpochEnd "epoch-end" "an epoch has ended, and its metrics are there.",
        BatchStart "batch-start" "a training batch is about to run.",
        BatchEnd "batch-end" "it has run, with any update that it completes.",
        BeforeUpdate "before-update" "one optimizer's gradients are reduced, and not yet applied.",
        SanityStart "sanity-start" "the sanity pass begins.",
        SanityEnd "sanity-end" "it has ended.",
        ValidationStart "validation-start" "a validation begins, in the sanity pass too.",
        ValidationBatch "validation-batch" "one of its batches has run.",
        ValidationEnd "validation-end" "it has ended, and its metrics are there.",
        TestStart "test-start" "the test begins.",
        TestBatch "test-batch" "one of its batches has run.",
        TestEnd "test-end" "it has ended, and its metrics are there.",
        CheckpointSaved "checkpoint-saved" "the state is copied; its files may still be being written.",
        CheckpointLoaded "checkpoint-loaded" "the run resumes from a checkpoint.",
        Failure "failure" "the run has failed.",
    }
}

names! {
    /// What a hook can ask of the host. One rank's request applies to all ranks.
    Request {
        Stop "stop" "ends the run, once `min_steps` and `min_epochs` are met.",
        Save "save" "saves a checkpoint at the next boundary between updates.",
        Validate "validate" "validates after this batch.",
        EndEpoch "end-epoch" "ends the epoch now.",
        SkipUpdate "skip-update" "drops the gradients of this update.",
        Report "report" "allows [`Event::report`].",
        Keep "keep" "allows [`Event::keep`].",
        Freeze "freeze" "allows [`Event::freeze`] and [`Event::unfreeze`].",
        Sum "sum" "allows [`Event::sum`].",
    }
}

/// An event that a hook wants, with the requests that it may make there. Make one with [`On::may`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subscription {
    /// The event.
    pub event: On,
    /// With none, the event costs no message between ranks.
    pub requests: Vec<Request>,
}

impl On {
    /// A subscription to this event that may make these requests.
    pub fn may(self, requests: impl IntoIterator<Item = Request>) -> Subscription {
        Subscription { event: self, requests: requests.into_iter().collect() }
    }
}

impl From<On> for Subscription {
    fn from(event: On) -> Self {
        event.may([])
    }
}
