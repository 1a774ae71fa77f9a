//! Write Roundpen trackers, hooks and schedulers in Rust.
//!
//! A plugin is a type that implements [`Tracker`], [`Hook`] or [`Scheduler`], and one macro that
//! exports it. The type is read from the run file's `config` table, so its fields are its settings;
//! mark the others `#[serde(skip)]`.
//!
//! ```
//! use roundpen_sdk::prelude::*;
//!
//! #[derive(Deserialize)]
//! struct Lines;
//!
//! impl Tracker for Lines {
//!     fn scalars(&mut self, at: At, values: &[(String, f64)]) -> Result {
//!         output::append("lines.txt", at, format!("{} {values:?}\n", at.step))
//!     }
//!
//!     fn rewind(&mut self, _: At, kept_seq: u64) -> Result {
//!         output::rewind(kept_seq)
//!     }
//! }
//!
//! export_tracker!(Lines);
//! # let mut tracker = roundpen_sdk::fake::FakeTracker::<Lines>::start(json!({})).unwrap();
//! # tracker.scalars(1, &[("loss", 0.5)]).unwrap();
//! # assert_eq!(files::read_text("lines.txt").unwrap(), "1 [(\"loss\", 0.5)]\n");
//! ```
//!
//! `roundpen plugin new` writes such a crate, and `roundpen plugin build` makes its component.
//!
//! These are its ways out of the sandbox. Built for `wasm32-wasip2`, `std` takes the same ways, but
//! has no sockets; built for the default `wasm32-unknown-unknown`, it does no I/O.
//!
//! | | Offers | For |
//! |---|---|---|
//! | [`log`] | The run's log | All |
//! | [`system`] | The clock, randomness and granted variables | All |
//! | [`files`] | Its own folder | Trackers, hooks |
//! | [`output`] | Files and requests that hold each record once | Trackers, hooks |
//! | [`http`] | Requests to granted origins | Trackers, hooks |
//! | [`trackers()`] | Logging to the run's trackers | Hooks |
//!
//! Outside WebAssembly every call goes to the host in [`fake`], so plain `cargo test` works.

mod about;
pub mod config;
mod event;
#[doc(hidden)]
pub mod export;
#[cfg(not(target_arch = "wasm32"))]
pub mod fake;
pub mod files;
mod handle;
mod hook;
pub mod http;
pub mod log;
pub mod output;
mod probe;
pub mod record;
mod retry;
mod run;
mod scheduler;
mod state;
pub mod system;
mod tracker;

pub use about::About;
pub use anyhow::{Context, Error, anyhow, bail, ensure};
pub use event::{Event, Family, Tensor};
pub use handle::{Trackers, trackers};
pub use hook::{Hook, On, Request, Subscription};
pub use retry::Retry;
pub use run::Run;
pub use scheduler::{Group, Plan, Scheduler};
pub use serde_json;
pub use state::State;
pub use tracker::{Tracker, request_replay, set_heartbeat};

#[cfg(target_arch = "wasm32")]
use bindings::roundpen::plugin as host;
#[cfg(not(target_arch = "wasm32"))]
use fake::calls as host;

/// What a plugin's methods return. The host shows an error with all of its causes.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// The host's calls as the WIT declares them, for the host's own tests. They are no part of the
/// SDK's API: their shape changes with `wit-bindgen`.
#[doc(hidden)]
#[allow(missing_docs, clippy::all)]
pub mod bindings {
    wit_bindgen::generate!({ world: "host-calls", additional_derives: [PartialEq] });
}

/// All that most plugins need.
pub mod prelude {
    pub use serde::{Deserialize, Serialize};
    pub use serde_json::{Value, json};

    pub use crate::record::{
        Artifact, At, Attachment, Body, Histogram, Image, Record, Settings, Status, Table, Text,
        json_number,
    };
    pub use crate::{
        About, Context, Error, Event, Family, Group, Hook, On, Plan, Request, Result, Retry, Run,
        Scheduler, State, Subscription, Tracker, Trackers, anyhow, bail, ensure, export_hook,
        export_scheduler, export_tracker, files, http, log, output, request_replay, set_heartbeat,
        system, trackers,
    };
}
