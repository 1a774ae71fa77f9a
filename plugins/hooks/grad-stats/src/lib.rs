//! Logs the norms and histograms of gradients.

mod measure;

use measure::Moments;
use roundpen_sdk::prelude::*;
use wildmatch::WildMatch;

#[derive(Deserialize)]
#[serde(default)]
struct GradStats {
    every_n_steps: u64,
    parameters: Vec<String>,
    histograms: bool,
    bins: usize,
    weights: bool,
    #[serde(skip)]
    measured: Measured,
}

impl Default for GradStats {
    fn default() -> Self {
        Self {
            every_n_steps: 50,
            parameters: vec!["*".into()],
            histograms: true,
            bins: 64,
            weights: false,
            measured: Measured::default(),
        }
    }
}

/// Gradients can be read only before an update, but are logged at the step that the update
/// completes. The measurements wait here in between.
#[derive(Default, Serialize, Deserialize)]
struct Measured {
    norms: Vec<(String, f64)>,
    histograms: Vec<Histogram>,
}

impl GradStats {
    fn measure(&mut self, event: &Event) -> Result {
        let optimizer = event.number("optimizer").filter(|position| *position > 0);
        let name = optimizer.map_or("grad/norm".into(), |position| format!("grad/norm-{position}"));
        self.measured.norms.extend(event.gradient_norm()?.map(|norm| (name, norm)));
        // Reduced gradients are the same on every rank, so a rank that logs nothing skips the read.
        if self.parameters.is_empty() || !trackers()?.is_active() {
            return Ok(());
        }
        let patterns: Vec<WildMatch> = self.parameters.iter().map(|p| WildMatch::new(p)).collect();
        let mut names: Vec<String> =
            event.shapes(Family::Gradient)?.into_iter().map(|(name, _)| name).collect();
        let first = names.first().cloned();
        names.retain(|name| patterns.iter().any(|pattern| pattern.matches(name)));
        if let (Some(example), true) = (first, names.is_empty()) {
            log::WARN.once(format!(
                "parameters matches no gradient; they have names such as \"{example}\""
            ));
        }
        for name in names {
            self.measure_tensor(event, Family::Gradient, "grad", &name)?;
            if self.weights {
                self.measure_tensor(event, Family::Weight, "weight", &name)?;
            }
        }
        Ok(())
    }

    fn measure_tensor(
        &mut self,
        event: &Event,
        family: Family,
        prefix: &str,
        name: &str,
    ) -> Result {
        let read = |first, count| Ok(event.tensor_part(family, name, first, count)?.values);
        let moments = Moments::of(read)?;
        self.measured.norms.push((format!("{prefix}/norm/{name}"), moments.norm()));
        if self.histograms {
            let histogram = moments.histogram(format!("{prefix}/{name}"), self.bins, read)?;
            self.measured.histograms.extend(histogram);
        }
        Ok(())
    }

    fn log(&mut self) -> Result {
        let Measured { norms, histograms } = std::mem::take(&mut self.measured);
        if norms.is_empty() {
            return Ok(());
        }
        let trackers = trackers()?;
        trackers.log_scalars(norms)?;
        histograms.iter().try_for_each(|histogram| trackers.log_histogram(histogram))
    }
}

impl Hook for GradStats {
    fn describe(about: About) -> About {
        about
            .doc("every_n_steps", "Measure at every nth update.")
            .default("every_n_steps", 50)
            .doc("parameters", "Patterns, with * and ?, for those measured one by one. [] leaves the total norm, and needs no grant.")
            .default("parameters", json!(["*"]))
            .doc("histograms", "Log a histogram of each, besides its norm.")
            .default("histograms", true)
            .doc("bins", "The bins of a histogram.")
            .default("bins", 64)
            .doc("weights", "Measure the weights too, as they are before the update.")
            .default("weights", false)
            .needs_tensors()
    }

    fn configure(&mut self) -> Result {
        ensure!(self.every_n_steps > 0, "every_n_steps is 0; give 1 or more");
        ensure!((1..=512).contains(&self.bins), "bins is {}; give 1 to 512", self.bins);
        if self.parameters.is_empty() { Ok(()) } else { system::require_tensors() }
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.measured)
    }

    fn subscriptions(&self) -> Vec<Subscription> {
        [On::BeforeUpdate, On::BatchEnd, On::EpochEnd].map(Into::into).into()
    }

    fn on_event(&mut self, event: &Event) -> Result {
        match event.kind() {
            On::BeforeUpdate if (event.step() + 1).is_multiple_of(self.every_n_steps) => {
                self.measure(event)
            }
            On::BeforeUpdate => Ok(()),
            _ => self.log(),
        }
    }
}

export_hook!(GradStats);
