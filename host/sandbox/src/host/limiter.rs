//! Limits on memories and tables, over all that an instance has.

use std::sync::Arc;

use roundpen_core::config::Size;
use wasmtime::ResourceLimiter;

use crate::budget::MAX_TABLE_ELEMENTS;
use crate::fault::{Fault, FaultKind};
use crate::profile::Profile;

/// Traps at a limit, with a message that names it. If the growth were only refused, the plugin
/// would abort in its allocator without saying why.
pub struct Limiter {
    profile: Arc<Profile>,
    memory: u64,
    table_elements: usize,
}

impl Limiter {
    pub fn new(profile: Arc<Profile>) -> Self {
        Self { profile, memory: 0, table_elements: 0 }
    }
}

impl ResourceLimiter for Limiter {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let total = self.memory.saturating_add((desired - current) as u64);
        let limit = self.profile.budget.memory;
        if total > limit.0 {
            Err(Fault::limit(&format!("asked for {} of memory", Size(total)), "memory", limit))?;
        }
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.memory = total;
        let mut usage = self.profile.usage();
        usage.peak_memory = usage.peak_memory.max(total);
        Ok(true)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.table_elements = self.table_elements.saturating_add(desired - current);
        if self.table_elements > MAX_TABLE_ELEMENTS {
            let message = format!("its tables passed the limit of {MAX_TABLE_ELEMENTS} elements");
            Err(Fault::new(FaultKind::Limit, message))?;
        }
        Ok(true)
    }

    // Python brings a core instance for each native library.
    fn instances(&self) -> usize {
        1000
    }

    fn tables(&self) -> usize {
        100
    }

    fn memories(&self) -> usize {
        16
    }
}

#[cfg(test)]
mod tests {
    use roundpen_core::config::PluginConfig;
    use roundpen_core::plugin::Kind;

    use super::*;

    #[test]
    fn several_memories_or_tables_share_one_limit() {
        let mut config = PluginConfig::new("a");
        config.limits.memory = Some(Size(1000));
        let mut limiter = Limiter::new(Arc::new(Profile::new(Kind::Hook, &config).unwrap()));
        let message = |result: wasmtime::Result<bool>| result.unwrap_err().to_string();

        assert!(limiter.memory_growing(0, 600, None).unwrap());
        assert!(!limiter.memory_growing(600, 800, Some(700)).unwrap());
        assert!(limiter.memory_growing(0, 400, None).unwrap());
        assert!(message(limiter.memory_growing(400, 401, None)).contains("limits.memory"));

        assert!(limiter.table_growing(0, MAX_TABLE_ELEMENTS, None).unwrap());
        assert!(message(limiter.table_growing(0, 1, None)).contains("tables"));
    }
}
