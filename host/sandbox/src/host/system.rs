//! Time, randomness, variables and questions about grants.

use std::thread;
use std::time::{Duration, SystemTime};

use roundpen_core::plugin::Kind;
use roundpen_core::random::Random;

use super::{Answer, Host};
use crate::bindings::system;
use crate::grants::{is_variable_name, parse_url};

/// A scheduler's randomness for one call. Nothing carries over between calls, so a resumed run
/// draws what the straight run drew.
pub struct Dice {
    seed: u64,
    steps: u64,
    call: &'static str,
    /// One for each [`Stream`], made at its first draw: most calls draw nothing.
    streams: [Option<Random>; 2],
}

/// Two, since a language's runtime draws when it pleases, such as on first use.
#[derive(Clone, Copy)]
pub(super) enum Stream {
    Own,
    Wasi,
}

impl Dice {
    pub fn new(seed: u64, steps: u64, call: &'static str) -> Self {
        Self { seed, steps, call, streams: [None, None] }
    }

    pub(super) fn draw(&mut self, stream: Stream) -> u64 {
        let start = || Random::new(self.call, &[self.seed, self.steps, stream as u64]);
        self.streams[stream as usize].get_or_insert_with(start).next_u64()
    }
}

impl system::Host for Host {
    fn now(&mut self) -> wasmtime::Result<f64> {
        Ok(match self.profile.kind {
            Kind::Scheduler => 0.0,
            _ => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        })
    }

    fn sleep(&mut self, seconds: f64) -> wasmtime::Result<()> {
        // `max` also turns NaN into 0.
        match Duration::try_from_secs_f64(seconds.max(0.0)) {
            Ok(pause) if pause <= self.time_left() => thread::sleep(pause),
            _ => Err(self.overrun("asked to sleep"))?,
        }
        Ok(())
    }

    fn random_bits(&mut self) -> wasmtime::Result<u64> {
        match &mut self.dice {
            Some(dice) => Ok(dice.draw(Stream::Own)),
            None => self.wasi.secure_bits(),
        }
    }

    fn variable(&mut self, name: String) -> Answer<Option<String>> {
        Ok(match self.profile.grants.variable(&name) {
            Ok(value) => Ok(value.map(str::to_owned)),
            // Whoever set the variable probably meant the plugin to have it.
            Err(refusal) if is_variable_name(&name) && std::env::var_os(&name).is_some() => {
                Err(self.voice.warn_of_denial(refusal))
            }
            Err(refusal) => Err(self.voice.note_denial(refusal)),
        })
    }

    fn check_grant(&mut self, kind: String, target: String) -> Answer<()> {
        let grants = &self.profile.grants;
        Ok(match kind.as_str() {
            "http" => parse_url(&target).and_then(|url| grants.check_origin(&url)),
            "env" => grants.variable(&target).map(drop),
            "tensors" => grants.check_tensors(),
            _ => Err(format!("no grant \"{kind}\"; there are http, env and tensors")),
        })
    }
}
