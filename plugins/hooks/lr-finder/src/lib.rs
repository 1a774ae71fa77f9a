//! Follows the loss while the learning rate rises, and suggests the rate at which it falls fastest.

mod plot;

use roundpen_sdk::prelude::*;

/// The first points are left out of the suggestion, since their average is still noisy.
const SKIPPED_POINTS: usize = 10;

#[derive(Deserialize)]
#[serde(default)]
struct Finder {
    monitor: String,
    smoothing: f64,
    stop_factor: f64,
    #[serde(skip)]
    curve: Curve,
}

impl Default for Finder {
    fn default() -> Self {
        Self {
            monitor: "train/loss".into(),
            smoothing: 0.9,
            stop_factor: 4.0,
            curve: Curve::default(),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Curve {
    /// The latest step that was looked at.
    step: u64,
    average: f64,
    /// Each learning rate with the smoothed loss.
    points: Vec<(f64, f64)>,
}

impl Finder {
    /// Adds one step's learning rate and loss, and returns whether the loss has diverged.
    fn add(&mut self, lr: f64, loss: f64) -> bool {
        let Curve { average, points, .. } = &mut self.curve;
        let next = self.smoothing * *average + (1.0 - self.smoothing) * loss;
        let smoothed = next / (1.0 - self.smoothing.powi(points.len() as i32 + 1));
        if !smoothed.is_finite() {
            return true;
        }
        *average = next;
        let best = points.iter().map(|point| point.1).fold(f64::INFINITY, f64::min);
        points.push((lr, smoothed));
        points.len() > SKIPPED_POINTS && smoothed - best > (self.stop_factor - 1.0) * best.abs()
    }

    /// The position of the steepest fall before the lowest loss.
    fn steepest(&self) -> Option<usize> {
        let points = &self.curve.points;
        let lowest =
            (SKIPPED_POINTS..points.len()).min_by(|&a, &b| points[a].1.total_cmp(&points[b].1))?;
        let slope = |i: usize| points[i + 1].1 - points[i - 1].1;
        (SKIPPED_POINTS..lowest)
            .filter(|&i| slope(i) < 0.0)
            .min_by(|&a, &b| slope(a).total_cmp(&slope(b)))
    }

    fn log_suggestion(&self, event: &Event) -> Result {
        let (points, steepest, trackers) = (&self.curve.points, self.steepest(), trackers()?);
        match steepest.map(|i| points[i].0) {
            Some(lr) => {
                event.report("lr_finder/suggestion", lr);
                let advice =
                    format!("the loss fell fastest at a learning rate of {lr:.2e}; try that");
                trackers.log_text("lr_finder/advice", &advice)?;
                log::info(advice);
            }
            None => log::warn("the loss did not fall at any rate; try other rates, or more steps"),
        }
        if let Some(pixels) = plot::draw(points, steepest).filter(|_| trackers.is_active()) {
            trackers.log_image(
                "lr_finder/loss_by_learning_rate",
                plot::WIDTH,
                plot::HEIGHT,
                3,
                &pixels,
            )?;
        }
        Ok(())
    }
}

impl Hook for Finder {
    fn describe(about: About) -> About {
        about
            .doc("monitor", "The loss to follow.")
            .default("monitor", "train/loss")
            .doc("smoothing", "The share of the loss's moving average that each step keeps.")
            .default("smoothing", 0.9)
            .doc("stop_factor", "The run stops once the average is this many times its lowest.")
            .default("stop_factor", 4.0)
    }

    fn configure(&mut self) -> Result {
        ensure!((0.0..1.0).contains(&self.smoothing), "smoothing must be from 0 to below 1");
        ensure!(self.stop_factor > 1.0, "stop_factor must be above 1");
        Ok(())
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.curve)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        vec![On::BatchEnd.may([Request::Stop, Request::Report]), On::FitEnd.may([Request::Report])]
    }

    fn on_event(&mut self, event: &Event) -> Result {
        if event.kind() == On::FitEnd {
            return self.log_suggestion(event);
        }
        if std::mem::replace(&mut self.curve.step, event.step()) == event.step() {
            return Ok(());
        }
        // This loss belongs with the logged learning rate. `Event::rates` has the next update's.
        let is_lr = |(name, _): &(String, f64)| name == "lr" || name.starts_with("lr/");
        let (_, lr) =
            event.metrics().into_iter().find(is_lr).context("the run logs no learning rate")?;
        if self.add(lr, event.require_metric(&self.monitor)?) {
            event.request(Request::Stop);
        } else if let Some(&(_, smoothed)) = self.curve.points.last() {
            event.report("lr_finder/loss", smoothed);
        }
        Ok(())
    }
}

export_hook!(Finder);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_the_steepest_fall_and_stops_once_the_loss_diverges() {
        let mut finder = Finder { smoothing: 0.0, ..Finder::default() };
        let losses = [[9.0; 12].as_slice(), &[8.5, 6.0, 3.0, 2.0, 1.9, 7.0, 8.0]].concat();
        let diverged: Vec<_> =
            losses.iter().zip(0..).map(|(&l, n)| finder.add(n.into(), l)).collect();
        assert_eq!(diverged.iter().position(|&has| has), Some(18));
        assert_eq!(finder.steepest(), Some(13));
        assert!(finder.add(19.0, f64::NAN));
    }

    #[test]
    fn a_loss_that_never_falls_gives_no_suggestion() {
        let mut finder = Finder::default();
        (0..30).for_each(|n| assert!(!finder.add(n.into(), 1.0 + f64::from(n) / 100.0)));
        assert_eq!(finder.steepest(), None);
    }
}
