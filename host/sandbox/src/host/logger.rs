//! A plugin's log: rate-limited, masked, and safe to print on a terminal.

use std::sync::Arc;

use roundpen_core::logging::{Audience, LogMemory, log_for_plugin};
use tracing::Level;

use crate::profile::Profile;

const MAX_LINE_BYTES: usize = 8192;
const MAX_DENIALS: usize = 20;

/// Writes one instance's lines to the run's log.
#[derive(Clone)]
pub struct Logger {
    profile: Arc<Profile>,
    muted: bool,
}

impl Logger {
    pub fn new(profile: Arc<Profile>, muted: bool) -> Self {
        Self { profile, muted }
    }

    pub fn log(&self, level: Level, audience: Audience, message: String) {
        if self.muted {
            return;
        }
        let is_detail = level > Level::INFO;
        let (allowed, exceeded_before) = self.profile.log().admit(is_detail);
        {
            let mut usage = self.profile.usage();
            usage.log_lines += 1;
            usage.dropped_log_lines += u64::from(!allowed);
        }
        if allowed {
            self.show(level, audience, self.clean(message, MAX_LINE_BYTES));
        } else if !exceeded_before {
            let rate = self.profile.budget.log_rate;
            let notice = format!(
                "logs more than {rate} lines a second, so the rest are dropped; to see them, raise \
                 limits.log_rate"
            );
            self.show(if is_detail { level } else { Level::WARN }, Audience::Main, notice);
        }
    }

    /// Logs a line if `is_new` finds it so.
    pub fn log_if(
        &self,
        is_new: impl FnOnce(&mut LogMemory, &str) -> bool,
        level: Level,
        audience: Audience,
        message: String,
    ) {
        if !self.muted && is_new(&mut self.profile.log().memory, &message) {
            self.log(level, audience, message);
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
        let refusal = self.clean(refusal, MAX_LINE_BYTES);
        let denied = &mut self.profile.usage().denied;
        if denied.len() < MAX_DENIALS && !denied.contains(&refusal) {
            denied.push(refusal.clone());
        }
        refusal
    }

    /// Like [`Logger::note_denial`], and warns once, since the plugin may hide the error.
    pub fn warn_of_denial(&self, refusal: String) -> String {
        let refusal = self.note_denial(refusal);
        self.log_if(|logged, line| logged.once(line), Level::WARN, Audience::Main, refusal.clone());
        refusal
    }
}

#[cfg(test)]
mod tests {
    use roundpen_core::config::PluginConfig;
    use roundpen_core::plugin::Kind;

    use super::*;

    #[test]
    fn a_line_is_short_and_cannot_steer_the_terminal() {
        let profile = Profile::new(Kind::Hook, &PluginConfig::new("a")).unwrap();
        let logger = Logger::new(Arc::new(profile), false);
        assert_eq!(logger.clean("a\u{1b}[2J\rb\nc\n".into(), 100), "a\\u{1b}[2J\\rb\nc");
        assert_eq!(logger.clean("ééé".into(), 3), "é… (4 more bytes)");
    }
}
