//! Logs the first images of a batch as a grid.
//!
//! It needs no rank check: on a rank without trackers, the handle does nothing.

mod grid;

use grid::Layout;
use roundpen_sdk::prelude::*;

/// The most elements read for one grid.
const MAX_ELEMENTS: u64 = 1 << 22;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Source {
    #[default]
    Input,
    Output,
}

#[derive(Deserialize)]
#[serde(default)]
struct SampleImages {
    tensor: String,
    from: Source,
    count: u64,
    every_n_steps: Option<u64>,
    shape: Option<Vec<u64>>,
    range: Option<[f64; 2]>,
    /// The step at the last batch's end. With gradient accumulation, several batches share a step.
    #[serde(skip)]
    last_step: u64,
}

impl Default for SampleImages {
    fn default() -> Self {
        let (tensor, from) = ("x".into(), Source::Input);
        Self {
            tensor,
            from,
            count: 16,
            every_n_steps: None,
            shape: None,
            range: None,
            last_step: 0,
        }
    }
}

impl SampleImages {
    fn is_due(&mut self, event: &Event) -> bool {
        let Some(every) = self.every_n_steps else { return event.batch() == Some(0) };
        let step = event.step();
        std::mem::replace(&mut self.last_step, step) != step && step.is_multiple_of(every)
    }

    fn log(&self, event: &Event) -> Result {
        let name = &self.tensor;
        let family = match self.from {
            Source::Input => Family::Input,
            Source::Output => Family::Output,
        };
        let tensors = event.shapes(family)?;
        // A rank may get no sample of a short batch.
        if tensors.is_empty() {
            return Ok(());
        }
        let (_, shape) = tensors.iter().find(|(key, _)| key == name).with_context(|| {
            let hint =
                roundpen_sdk::config::hint(name, tensors.iter().map(|(key, _)| key.as_str()));
            format!("tensor: no {} \"{name}\"; {hint}", family.name())
        })?;
        let (samples, sample_shape) = shape.split_first().unwrap_or((&1, &[]));
        let size: u64 = sample_shape.iter().product();
        let layout = Layout::of(self.shape.as_deref().unwrap_or(sample_shape))
            .filter(|layout| layout.size() as u64 == size);
        let layout = layout.with_context(|| {
            format!("a row of \"{name}\" has the shape {sample_shape:?}; set shape to the [height, width] or [channels, height, width] that it holds")
        })?;
        let count = self.count.min(*samples).min((MAX_ELEMENTS / size).max(1));
        if count == 0 {
            return Ok(());
        }
        let tensor = event.tensor_part(family, name, 0, count * size)?;
        let range = self.range.or((tensor.dtype == "uint8").then_some([0.0, 255.0]));
        let (width, height, pixels) = layout.grid(&tensor.values, range);
        trackers()?.log_image(
            &format!("samples/{name}"),
            width,
            height,
            layout.channels as u8,
            &pixels,
        )
    }
}

impl Hook for SampleImages {
    fn describe(about: About) -> About {
        about
            .doc("tensor", "The tensor that holds the images.")
            .default("tensor", "x")
            .doc("from", "Whether it is in the batch or among the model's outputs.")
            .default("from", "input")
            .doc("count", "How many images at most.")
            .default("count", 16)
            .doc("every_n_steps", "Log at every nth update, not at each epoch's first batch.")
            .doc("shape", "An image's [height, width] or [channels, height, width], for flat rows that are not square.")
            .doc("range", "The values of black and white; else 0 and 255 for bytes, else the lowest and highest.")
            .needs_tensors()
    }

    fn configure(&mut self) -> Result {
        ensure!(self.count > 0, "count is 0; give 1 or more");
        ensure!(self.every_n_steps != Some(0), "every_n_steps is 0; give 1 or more");
        if let Some(shape) = &self.shape {
            ensure!(
                Layout::of(shape).is_some(),
                "shape is {shape:?}; give [height, width], or [channels, height, width] with 1, 3 or 4 channels"
            );
        }
        ensure!(
            self.range.is_none_or(|[black, white]| black != white),
            "range has two equal ends; give [black, white]"
        );
        system::require_tensors()
    }

    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.last_step)
    }

    fn on_event(&mut self, event: &Event) -> Result {
        if self.is_due(event) { self.log(event) } else { Ok(()) }
    }
}

export_hook!(SampleImages);
