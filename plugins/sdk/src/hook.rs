//! Hooks, and what they subscribe to.

use serde::de::DeserializeOwned;

use crate::{About, Event, Result, Run, State};

/// Watches the loop on every rank, and asks the host for changes. An error or a panic ends the run.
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
    ($(#[$doc:meta])* $type:ident { $($case:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`")] $case,)*
        }

        impl $type {
            /// Every one.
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
        FitStart "fit-start",
        FitEnd "fit-end",
        EpochStart "epoch-start",
        EpochEnd "epoch-end",
        BatchStart "batch-start",
        BatchEnd "batch-end",
        BeforeUpdate "before-update",
        SanityStart "sanity-start",
        SanityEnd "sanity-end",
        ValidationStart "validation-start",
        ValidationBatch "validation-batch",
        ValidationEnd "validation-end",
        TestStart "test-start",
        TestBatch "test-batch",
        TestEnd "test-end",
        CheckpointSaved "checkpoint-saved",
        CheckpointLoaded "checkpoint-loaded",
        Failure "failure",
    }
}

names! {
    /// What a hook can ask of the host. One rank's request binds all.
    Request {
        Stop "stop",
        Save "save",
        Validate "validate",
        EndEpoch "end-epoch",
        SkipUpdate "skip-update",
        Report "report",
        Keep "keep",
    }
}

/// An event that a hook wants, with the requests that it may make there.
#[derive(Clone, Debug, PartialEq, Eq)]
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
