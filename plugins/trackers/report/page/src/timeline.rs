//! How a run's steps relate to its time and its epochs, and where it resumed.

use serde_json::{Value, json};

const MAX_EPOCH_ENDS: usize = 4096;

/// Where in the run a record stands.
#[derive(Clone, Copy, Debug, Default)]
pub struct At {
    /// The updates made so far.
    pub step: u64,
    /// The epoch, from 0.
    pub epoch: u64,
    /// Seconds since 1970.
    pub time: f64,
}

#[derive(Default)]
pub struct Timeline {
    last: Option<At>,
    /// Not the last step, since a metric may be logged late.
    highest_step: u64,
    /// The time spent in training. It leaves out the pause before a resume, and the void steps.
    seconds: f64,
    /// The latest scalars of the epoch that has not ended yet.
    open_epoch: Option<At>,
    /// Steps, and how many epochs were complete at each. Both rise.
    epoch_ends: Vec<(u64, u64)>,
    /// The step and the seconds of each resume.
    resumes: Vec<(u64, f64)>,
}

impl Timeline {
    /// Moves on to a record, and returns its seconds of training.
    pub fn advance(&mut self, at: At) -> f64 {
        // A clock may be set back, or be far off. Any sum of these stays finite as an `f32`.
        self.seconds += self.last.map_or(0.0, |last| (at.time - last.time).clamp(0.0, 1e9));
        (self.last, self.highest_step) = (Some(at), self.highest_step.max(at.step));
        if let Some(ended) = self.open_epoch.take_if(|open| open.epoch < at.epoch) {
            self.end_epoch(ended.step, ended.epoch + 1);
        }
        self.seconds
    }

    /// Like [`Self::advance`]. An epoch ends at its last scalars, since a run's first records may
    /// be at step 0 although it goes on from another run's checkpoint.
    pub fn advance_to_scalars(&mut self, at: At) -> f64 {
        let seconds = self.advance(at);
        self.open_epoch = Some(at);
        seconds
    }

    pub fn resume(&mut self, at: At) {
        self.last = None;
        let seconds = self.advance(at);
        self.resumes.push((at.step, seconds));
    }

    fn end_epoch(&mut self, step: u64, epochs: u64) {
        if self.epoch_ends.last().is_some_and(|last| step <= last.0 || epochs <= last.1) {
            return;
        }
        if self.epoch_ends.len() == MAX_EPOCH_ENDS {
            self.epoch_ends = self.epoch_ends.iter().copied().step_by(2).collect();
        }
        self.epoch_ends.push((step, epochs));
    }

    /// Pairs of a step and its epoch, between which the page interpolates. There are none until an
    /// epoch has ended, since until then its length is unknown.
    fn epochs(&self) -> Vec<(u64, f64)> {
        let Some(&(first_step, _)) = self.epoch_ends.first() else { return Vec::new() };
        let origin = (first_step > 0).then_some((0, 0));
        let ends = origin.iter().chain(&self.epoch_ends);
        let mut pairs: Vec<_> = ends.map(|&(step, epochs)| (step, epochs as f64)).collect();
        // The open epoch is taken to be as long as the one before, unless it is longer already.
        if let (Some(open), &[.., (from_step, from), (step, epochs)]) =
            (self.open_epoch, &pairs[..])
            && open.step > step
        {
            let fraction = (open.step - step) as f64 / (step - from_step) as f64;
            let begun = epochs.max(open.epoch as f64);
            pairs
                .push((open.step, (epochs + fraction * (epochs - from)).clamp(begun, begun + 1.0)));
        }
        pairs
    }

    pub fn to_json(&self) -> Value {
        let resume = |&(step, seconds): &(u64, f64)| json!({"step": step, "seconds": seconds});
        json!({
            "step": self.highest_step,
            "time": self.last.map(|last| last.time),
            "seconds": self.seconds,
            "epochs": self.epochs(),
            "resumes": self.resumes.iter().map(resume).collect::<Value>(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn epochs_end_at_their_last_scalars_and_the_open_one_is_estimated() {
        let epochs = |scalars: &[(u64, u64)]| {
            let mut timeline = Timeline::default();
            timeline.advance(At::default());
            for &(step, epoch) in scalars {
                timeline.advance_to_scalars(At { step, epoch, time: 0.0 });
            }
            timeline.epochs()
        };
        assert_eq!(epochs(&[(1, 0), (9, 0)]), []);
        assert_eq!(epochs(&[(2, 0), (4, 0), (5, 1)]), [(0, 0.0), (4, 1.0), (5, 1.25)]);
        assert_eq!(epochs(&[(4, 0), (40, 1)]), [(0, 0.0), (4, 1.0), (40, 2.0)]);
        assert_eq!(epochs(&[(0, 0), (1, 1), (2, 2)]), [(0, 1.0), (1, 2.0), (2, 3.0)]);
        assert_eq!(epochs(&[(60, 5), (65, 6)]), [(0, 0.0), (60, 6.0), (65, 6.5)]);
    }

    #[test]
    fn time_stands_still_until_a_resume_and_never_goes_back() {
        let at = |time| At { step: 7, epoch: 0, time };
        let mut timeline = Timeline::default();
        assert_eq!([100.0, 103.0, 50.0].map(|time| timeline.advance(at(time))), [0.0, 3.0, 3.0]);
        timeline.resume(at(9000.0));
        assert_eq!(timeline.advance(at(9001.0)), 4.0);
        assert_eq!(timeline.resumes, [(7, 3.0)]);
    }
}
