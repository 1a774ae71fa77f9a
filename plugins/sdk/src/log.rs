//! The run's log. On `wasm32-unknown-unknown`, `println!` goes nowhere; use this instead.
//!
//! ```
//! use roundpen_sdk::log;
//!
//! log::info("connected");
//! log::WARN.once("this service has no histograms");
//! log::INFO.all_ranks().on_change("shape", "batches are 64 by 784");
//! ```

use std::fmt::Display;

use crate::bindings::roundpen::plugin::log::{Audience, Level};
use crate::host;

/// A level, and whose lines reach the terminal. Start from a constant such as [`WARN`].
#[derive(Clone, Copy, Debug)]
pub struct Logger(Level, Audience);

macro_rules! levels {
    ($($constant:ident $function:ident $level:ident,)*) => {$(
        #[doc = concat!("The level `", stringify!($function), "`, for the main rank.")]
        pub const $constant: Logger = Logger(Level::$level, Audience::Main);

        #[doc = concat!("Logs a line at the level `", stringify!($function), "`.")]
        pub fn $function(message: impl Display) {
            $constant.emit(message);
        }
    )*};
}

levels! {
    ERROR error Error,
    WARN warn Warn,
    INFO info Info,
    DEBUG debug Debug,
    TRACE trace Trace,
}

impl Logger {
    /// Shows every rank's lines, as they come.
    pub const fn all_ranks(self) -> Self {
        Self(self.0, Audience::All)
    }

    /// Shows every rank's lines, in rank order. No rank waits for another.
    pub const fn ordered(self) -> Self {
        Self(self.0, Audience::Ordered)
    }

    /// Logs a line.
    pub fn emit(self, message: impl Display) {
        host::log::emit(self.0, self.1, &message.to_string());
    }

    /// Logs a line, unless this plugin has already logged the same one with `once`.
    pub fn once(self, message: impl Display) {
        host::log::emit_once(self.0, self.1, &message.to_string());
    }

    /// Logs a line if it differs from the last one under `key`.
    pub fn on_change(self, key: &str, message: impl Display) {
        host::log::emit_on_change(self.0, self.1, key, &message.to_string());
    }
}
