//! Writes TensorBoard's event files.

mod events;
mod summary;

use events::EventFiles;
use roundpen_sdk::prelude::*;
use roundpen_support::{ConfigSoFar, log_unsupported};

#[derive(Deserialize)]
struct TensorBoard {
    #[serde(skip)]
    state: Saved,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    files: EventFiles,
    config: ConfigSoFar,
    /// The record with which the hyperparameters went out.
    hparams_seq: Option<u64>,
}

impl Saved {
    /// TensorBoard reads a run's first hyperparameters alone, so they wait for the first scalars:
    /// by then the hooks have added theirs.
    fn write_hparams(&mut self, at: At) {
        if self.hparams_seq.is_none() && !self.config.is_empty() {
            self.hparams_seq = Some(at.seq);
            self.files.add(at, [summary::session_start(&self.config.merged(), at.time)]);
        }
    }
}

impl Tracker for TensorBoard {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, _: &Run) -> Result {
        if !self.state.files.is_intact()? && request_replay().is_some() {
            self.state = Saved::default();
        }
        self.state.files.drop_unsaved()
    }

    fn record(&mut self, Record { at, body }: &Record) -> Result {
        let (at, state) = (*at, &mut self.state);
        match body {
            Body::Start => {}
            Body::Config(more) => {
                state.config.add(at, more);
                state.files.add(at, [summary::config(&state.config.merged())]);
            }
            Body::Scalars(values) => {
                state.write_hparams(at);
                state.files.add_scalars(at, values);
            }
            Body::Text(text) => state.files.add(at, [summary::text(text)]),
            Body::Image(image) => match image.png.read() {
                Ok(png) => state.files.add(at, [summary::image(image, &png)]),
                Err(error) => log::warn(format!("image \"{}\" is left out: {error:#}", image.name)),
            },
            Body::Histogram(histogram) => state.files.add(at, [summary::histogram(histogram)]),
            Body::Table(table) => state.files.add(at, [summary::table(table)]),
            Body::Rewind { kept_seq } => {
                state.hparams_seq.take_if(|seq| *seq > *kept_seq);
                state.config.rewind(*kept_seq);
                state.files.rewind(at, *kept_seq)?;
            }
            Body::Finish(status) => {
                state.write_hparams(at);
                let word = Text::new("run/status", status.name());
                state.files.add(at, [summary::session_end(*status, at.time), summary::text(&word)]);
            }
            other => log_unsupported(other),
        }
        state.files.write_if_large()
    }

    fn flush(&mut self) -> Result {
        self.state.files.flush()
    }
}

export_tracker!(TensorBoard);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::FakeTracker;

    use super::*;

    #[test]
    fn deleted_event_files_are_written_anew() -> Result {
        let mut board = FakeTracker::<TensorBoard>::start(json!({}))?;
        board.scalars(1, &[("early", 1.0)])?;
        files::list("")?.iter().try_for_each(|name| files::remove(name))?;
        board.restart()?;
        let all = files::read(files::list("")?.last().context("there is no file")?)?;
        assert!(String::from_utf8_lossy(&all).contains("early"));
        Ok(())
    }

    #[test]
    fn a_rewind_takes_back_settings() -> Result {
        let config = |key: &str| Body::Config(Settings::from_iter([(key.into(), json!(1))]));
        let mut board = FakeTracker::<TensorBoard>::start(json!({}))?;
        board.write(0, [config("kept"), config("void")])?;
        board.restart()?;
        board.write(0, [Body::Rewind { kept_seq: 1 }, config("later")])?;
        let last = files::read(files::list("")?.last().context("there is no file")?)?;
        let has = |key| String::from_utf8_lossy(&last).contains(key);
        assert_eq!(["kept", "void", "later"].map(has), [true, false, true]);
        Ok(())
    }
}
