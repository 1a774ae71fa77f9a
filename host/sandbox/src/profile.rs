//! What all instances of one plugin share: its name, rights and limits, and what it has used.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use roundpen_core::config::PluginConfig;
use roundpen_core::plugin::Kind;

use crate::budget::{Budget, Usage};
use crate::grants::Grants;
use crate::log_limit::LogState;
use crate::secrets::Secrets;

pub struct Profile {
    pub name: String,
    pub kind: Kind,
    /// The plugin's own settings, as JSON.
    pub config: String,
    pub budget: Budget,
    pub grants: Grants,
    pub secrets: Secrets,
    /// Whether the run is made up, so that nothing needs to wait for the clock or the disk.
    pub is_simulated: bool,
    usage: Mutex<Usage>,
    log: Mutex<LogState>,
}

impl Profile {
    pub fn new(kind: Kind, config: &PluginConfig) -> Result<Self> {
        let grants = Grants::new(kind, &config.grant)?;
        let budget = Budget::new(kind, &config.limits);
        Ok(Self {
            name: config.name.clone(),
            kind,
            config: serde_json::to_string(&config.config)?,
            budget,
            secrets: Secrets::new(grants.variables()),
            grants,
            is_simulated: false,
            usage: Mutex::default(),
            log: Mutex::new(LogState::new(budget.log_rate)),
        })
    }

    /// The same for a made-up run, with `variables` granted at the values given here.
    pub fn simulated(mut self, variables: &[(String, Option<String>)]) -> Self {
        self.grants.add_variables(variables);
        Self { secrets: Secrets::new(self.grants.variables()), is_simulated: true, ..self }
    }

    pub fn usage(&self) -> MutexGuard<'_, Usage> {
        lock(&self.usage)
    }

    pub fn log(&self) -> MutexGuard<'_, LogState> {
        lock(&self.log)
    }
}

/// Locks a mutex even if it is poisoned. For data that a panic cannot leave inconsistent.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
