//! Which ranks show a record, and the records of plugins.

use tracing::Level;

/// Which ranks' records reach the terminal. Each rank's own log file gets them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audience {
    /// The main rank's.
    #[default]
    Main,
    /// Every rank's, as they come: `audience = "all"`.
    All,
    /// Every rank's, in rank order, once ranks next exchange them: `audience = "ordered"`.
    Ordered,
}

impl Audience {
    /// The value of the `audience` field.
    pub fn name(self) -> &'static str {
        match self {
            Self::Main => "main",
            Self::All => "all",
            Self::Ordered => "ordered",
        }
    }
}

impl std::str::FromStr for Audience {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = [Self::Main, Self::All, Self::Ordered];
        known
            .into_iter()
            .find(|audience| audience.name() == name)
            .ok_or("give main, all or ordered")
    }
}

/// Logs for a plugin, at a level that is known only at run time.
pub fn log_for_plugin(plugin: &str, level: Level, audience: Audience, message: &str) {
    let audience = audience.name();
    match level {
        Level::ERROR => tracing::error!(target: "plugin", plugin, audience, "{message}"),
        Level::WARN => tracing::warn!(target: "plugin", plugin, audience, "{message}"),
        Level::INFO => tracing::info!(target: "plugin", plugin, audience, "{message}"),
        Level::DEBUG => tracing::debug!(target: "plugin", plugin, audience, "{message}"),
        Level::TRACE => tracing::trace!(target: "plugin", plugin, audience, "{message}"),
    }
}
