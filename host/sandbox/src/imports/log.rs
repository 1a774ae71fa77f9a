//! The `log` interface.

use roundpen_core::logging::{Audience, LogMemory};
use tracing::Level;

use crate::bindings::log;
use crate::host::Host;

impl From<log::Level> for Level {
    fn from(level: log::Level) -> Self {
        match level {
            log::Level::Error => Self::ERROR,
            log::Level::Warn => Self::WARN,
            log::Level::Info => Self::INFO,
            log::Level::Debug => Self::DEBUG,
            log::Level::Trace => Self::TRACE,
        }
    }
}

impl From<log::Audience> for Audience {
    fn from(audience: log::Audience) -> Self {
        match audience {
            log::Audience::Main => Self::Main,
            log::Audience::All => Self::All,
            log::Audience::Ordered => Self::Ordered,
        }
    }
}

impl log::Host for Host {
    fn emit(
        &mut self,
        level: log::Level,
        audience: log::Audience,
        message: String,
    ) -> wasmtime::Result<()> {
        self.logger.log(level.into(), audience.into(), message);
        Ok(())
    }

    fn emit_once(
        &mut self,
        level: log::Level,
        audience: log::Audience,
        message: String,
    ) -> wasmtime::Result<()> {
        self.logger.log_if(
            |logged, line| logged.once(line),
            level.into(),
            audience.into(),
            message,
        );
        Ok(())
    }

    fn emit_on_change(
        &mut self,
        level: log::Level,
        audience: log::Audience,
        key: String,
        message: String,
    ) -> wasmtime::Result<()> {
        let changed = |logged: &mut LogMemory, line: &str| logged.changed(("key", key), line);
        self.logger.log_if(changed, level.into(), audience.into(), message);
        Ok(())
    }

    fn report_panic(&mut self, message: String, location: String) -> wasmtime::Result<()> {
        let place = if location.is_empty() { location } else { format!(" at {location}") };
        self.panic = Some(format!("plugin panicked{place}: {message}"));
        Ok(())
    }
}
