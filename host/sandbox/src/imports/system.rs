//! Time, randomness, variables and questions about grants.

use std::time::{Duration, SystemTime};

use roundpen_core::plugin::Kind;

use crate::bindings::system;
use crate::grants::{is_variable_name, parse_url};
use crate::host::rng::Stream;
use crate::host::{Answer, Host};

impl system::Host for Host {
    fn now(&mut self) -> wasmtime::Result<f64> {
        Ok(match self.profile.kind {
            Kind::Scheduler => 0.0,
            _ => (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + self.skipped_time)
                .as_secs_f64(),
        })
    }

    fn sleep(&mut self, seconds: f64) -> wasmtime::Result<()> {
        // `max` also turns NaN into 0.
        match Duration::try_from_secs_f64(seconds.max(0.0)) {
            Ok(pause) if pause <= self.time_left() => self.wait(pause),
            _ => Err(self.overrun("asked to sleep"))?,
        }
        Ok(())
    }

    fn random_bits(&mut self) -> wasmtime::Result<u64> {
        match &mut self.rng {
            Some(rng) => Ok(rng.draw(Stream::System)),
            None => self.wasi.secure_bits(),
        }
    }

    fn variable(&mut self, name: String) -> Answer<Option<String>> {
        Ok(match self.profile.grants.variable(&name) {
            Ok(value) => Ok(value.map(str::to_owned)),
            // Whoever set the variable probably meant the plugin to have it.
            Err(refusal) if is_variable_name(&name) && std::env::var_os(&name).is_some() => {
                Err(self.logger.warn_of_denial(refusal))
            }
            Err(refusal) => Err(self.logger.note_denial(refusal)),
        })
    }

    fn check_grant(&mut self, kind: String, target: String) -> Answer<()> {
        let grants = &self.profile.grants;
        Ok(match kind.as_str() {
            "http" => parse_url(&target).and_then(|url| grants.check_origin(&url)),
            "env" => grants.variable(&target).map(drop),
            "tensors" => grants.check_tensors(),
            "checkpoints" => grants.check_checkpoints(),
            _ => Err(format!("no grant \"{kind}\"; there are http, env, tensors and checkpoints")),
        })
    }
}
