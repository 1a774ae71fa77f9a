//! A plugin's log: rate-limited, masked, and safe to print on a terminal.

use std::sync::Arc;
use std::time::Instant;

use roundpen_core::logging::{Audience, LogMemory, log_for_plugin};
use tracing::Level;

use super::Host;
use crate::bindings::log;
use crate::profile::Profile;

const LONGEST_LINE: usize = 8192;
/// How many seconds' worth of lines may come at once.
const BURST_SECONDS: f64 = 5.0;
const MOST_DENIALS: usize = 20;

/// Belongs to the plugin, so a restarted tracker neither repeats itself nor gets a fresh allowance.
pub struct LogState {
    /// Debug and trace lines have an allowance of their own, and so cannot crowd out a warning.
    allowances: [Allowance; 2],
    memory: LogMemory,
    /// Lines are counted, and not shown.
    pub is_hidden: bool,
}

impl LogState {
    pub fn new(rate: u32) -> Self {
        let allowance = Allowance::new(rate, Instant::now());
        Self { allowances: [allowance; 2], memory: LogMemory::default(), is_hidden: false }
    }
}

/// A token bucket.
#[derive(Clone, Copy)]
struct Allowance {
    rate: f64,
    lines: f64,
    updated: Instant,
    exceeded: bool,
}

impl Allowance {
    fn new(rate: u32, now: Instant) -> Self {
        let rate = f64::from(rate);
        Self { rate, lines: rate * BURST_SECONDS, updated: now, exceeded: false }
    }

    fn take(&mut self, now: Instant) -> bool {
        let earned = (now - self.updated).as_secs_f64() * self.rate;
        self.lines = (self.lines + earned).min(self.rate * BURST_SECONDS);
        self.updated = now;
        let allowed = self.lines >= 1.0;
        self.lines -= f64::from(u8::from(allowed));
        allowed
    }
}

/// How one instance reaches the log.
#[derive(Clone)]
pub struct Voice {
    profile: Arc<Profile>,
    muted: bool,
}

impl Voice {
    pub fn new(profile: Arc<Profile>, muted: bool) -> Self {
        Self { profile, muted }
    }

    pub fn say(&self, level: Level, audience: Audience, message: String) {
        if self.muted {
            return;
        }
        let is_detail = level > Level::INFO;
        let (allowed, exceeded_before) = {
            let allowance = &mut self.profile.log().allowances[usize::from(is_detail)];
            let (allowed, exceeded_before) = (allowance.take(Instant::now()), allowance.exceeded);
            allowance.exceeded |= !allowed;
            (allowed, exceeded_before)
        };
        {
            let mut usage = self.profile.usage();
            usage.log_lines += 1;
            usage.dropped_log_lines += u64::from(!allowed);
        }
        if allowed {
            self.show(level, audience, self.clean(message, LONGEST_LINE));
        } else if !exceeded_before {
            let rate = self.profile.budget.log_rate;
            let notice = format!(
                "logs more than {rate} lines a second, so the rest are dropped; to see them, raise \
                 limits.log_rate"
            );
            self.show(if is_detail { level } else { Level::WARN }, Audience::Main, notice);
        }
    }

    fn say_if(
        &self,
        is_new: impl FnOnce(&mut LogMemory, &str) -> bool,
        level: Level,
        audience: Audience,
        message: String,
    ) {
        if !self.muted && is_new(&mut self.profile.log().memory, &message) {
            self.say(level, audience, message);
        }
    }

    fn show(&self, level: Level, audience: Audience, message: String) {
        if !self.profile.log().is_hidden {
            log_for_plugin(&self.profile.name, level, audience, &message);
        }
    }

    /// Text from the plugin without secrets or terminal controls, cut to about `longest` bytes.
    pub fn clean(&self, text: String, longest: usize) -> String {
        // Masked first, so that the cut leaves no half of a secret.
        let text = self.profile.secrets.mask(text);
        let kept = &text[..text.floor_char_boundary(longest)];
        let mut clean = String::with_capacity(kept.len());
        for character in kept.trim_end().chars() {
            if character.is_control() && !matches!(character, '\n' | '\t') {
                clean.extend(character.escape_default());
            } else {
                clean.push(character);
            }
        }
        if kept.len() < text.len() {
            clean += &format!("… ({} more bytes)", text.len() - kept.len());
        }
        clean
    }

    /// Counts a refusal in the plugin's usage, and gives it back.
    pub fn note_denial(&self, refusal: String) -> String {
        let refusal = self.clean(refusal, LONGEST_LINE);
        let denied = &mut self.profile.usage().denied;
        if denied.len() < MOST_DENIALS && !denied.contains(&refusal) {
            denied.push(refusal.clone());
        }
        refusal
    }

    /// Like [`Voice::note_denial`], with one warning, since the plugin may keep the error to itself.
    pub fn warn_of_denial(&self, refusal: String) -> String {
        let refusal = self.note_denial(refusal);
        self.say_if(|said, line| said.once(line), Level::WARN, Audience::Main, refusal.clone());
        refusal
    }
}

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
        self.voice.say(level.into(), audience.into(), message);
        Ok(())
    }

    fn emit_once(
        &mut self,
        level: log::Level,
        audience: log::Audience,
        message: String,
    ) -> wasmtime::Result<()> {
        self.voice.say_if(|said, line| said.once(line), level.into(), audience.into(), message);
        Ok(())
    }

    fn emit_on_change(
        &mut self,
        level: log::Level,
        audience: log::Audience,
        key: String,
        message: String,
    ) -> wasmtime::Result<()> {
        let changed = |said: &mut LogMemory, line: &str| said.changed(("key", key), line);
        self.voice.say_if(changed, level.into(), audience.into(), message);
        Ok(())
    }

    fn report_panic(&mut self, message: String, location: String) -> wasmtime::Result<()> {
        let place = if location.is_empty() { location } else { format!(" at {location}") };
        self.panic = Some(format!("plugin panicked{place}: {message}"));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use roundpen_core::config::PluginConfig;
    use roundpen_core::plugin::Kind;

    use super::*;

    #[test]
    fn allows_a_burst_and_then_the_rate() {
        let start = Instant::now();
        let mut allowance = Allowance::new(10, start);
        let allowed = [0, 1, 2, 1000].map(|seconds| {
            (0..500).filter(|_| allowance.take(start + Duration::from_secs(seconds))).count()
        });
        assert_eq!(allowed, [50, 10, 10, 50]);
    }

    #[test]
    fn a_line_is_short_and_cannot_steer_the_terminal() {
        let profile = Profile::new(Kind::Hook, &PluginConfig::new("a")).unwrap();
        let voice = Voice::new(Arc::new(profile), false);
        assert_eq!(voice.clean("a\u{1b}[2J\rb\nc\n".into(), 100), "a\\u{1b}[2J\\rb\nc");
        assert_eq!(voice.clean("ééé".into(), 3), "é… (4 more bytes)");
    }
}
