//! When a run ends.

use std::time::Instant;

use roundpen_core::config::TrainerConfig;
use roundpen_core::progress::Progress;
use roundpen_core::run::Status;
use serde::{Deserialize, Serialize};

/// What a checkpoint keeps of the policy.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StopState {
    /// Whether a hook has asked to stop.
    pub stop_requested: bool,
    pub out_of_time: bool,
    /// Training time over all attempts.
    pub seconds: f64,
}

pub(crate) struct StopPolicy {
    limits: TrainerConfig,
    /// Its `seconds` count the training time before `started`.
    state: StopState,
    started: Instant,
}

impl StopPolicy {
    pub fn new(limits: &TrainerConfig) -> Self {
        Self { limits: limits.clone(), state: StopState::default(), started: Instant::now() }
    }

    pub fn start_clock(&mut self) {
        self.started = Instant::now();
    }

    pub fn request_stop(&mut self) {
        self.state.stop_requested = true;
    }

    /// Whether `max_time` is up by this rank's own clock.
    pub fn clock_has_run_out(&self) -> bool {
        self.limits.max_time.is_some_and(|limit| self.save().seconds >= limit.0.as_secs_f64())
    }

    /// Records whether the main rank has found that `max_time` is up.
    pub fn note_time(&mut self, is_up: bool) {
        self.state.out_of_time |= is_up;
    }

    pub fn is_out_of_time(&self) -> bool {
        self.state.out_of_time
    }

    /// Whether a hook or the clock ends the run now. The clock never cuts a step short, so that a
    /// run that is given more time equals one that had it from the start.
    pub fn stops_early(&self, progress: &Progress, is_between_steps: bool) -> bool {
        (self.state.stop_requested || self.state.out_of_time && is_between_steps)
            && progress.step >= self.limits.min_steps
            && progress.epoch >= self.limits.min_epochs
    }

    /// Between steps: why the run ends, if it does.
    pub fn ending(&self, progress: &Progress, is_interrupted: bool) -> Option<Status> {
        let is_at_limit = self.limits.step_limit().is_some_and(|limit| progress.step >= limit)
            || self.limits.epoch_limit().is_some_and(|limit| progress.epoch >= limit);
        match self.stops_early(progress, true) {
            true if self.state.stop_requested => Some(Status::Stopped),
            stops_early if stops_early || is_at_limit => Some(Status::Finished),
            _ => is_interrupted.then_some(Status::Interrupted),
        }
    }

    pub fn save(&self) -> StopState {
        let seconds = self.state.seconds + self.started.elapsed().as_secs_f64();
        StopState { seconds, ..self.state.clone() }
    }

    /// A hook's request to stop lapses if the hooks or the limits `have_changed`.
    pub fn restore(&mut self, saved: &StopState, have_changed: bool) {
        let out_of_time = self.limits.max_time.is_some_and(|t| saved.seconds >= t.0.as_secs_f64());
        let stop_requested = saved.stop_requested && !have_changed;
        self.state = StopState { stop_requested, out_of_time, seconds: saved.seconds };
        if stop_requested {
            tracing::info!(
                "a hook has asked this run to stop; to go on, change the hook or a trainer.max_ limit"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_minimum_holds_back_a_hook_and_the_clock_but_no_limit_or_signal() {
        use Status::{Finished, Interrupted, Stopped};
        let limits = toml::from_str("min_steps = 5\nmax_steps = 9").unwrap();
        for (step, [stop_requested, out_of_time, is_interrupted], expected) in [
            (4, [true, true, false], None),
            (4, [true, false, true], Some(Interrupted)),
            (5, [true, true, true], Some(Stopped)),
            (5, [false, true, true], Some(Finished)),
            (8, [false, false, false], None),
            (9, [false, false, true], Some(Finished)),
        ] {
            let state = StopState { stop_requested, out_of_time, seconds: 0.0 };
            let policy = StopPolicy { state, ..StopPolicy::new(&limits) };
            let progress = Progress { step, ..Progress::default() };
            assert_eq!(policy.ending(&progress, is_interrupted), expected, "at step {step}");
        }
    }
}
