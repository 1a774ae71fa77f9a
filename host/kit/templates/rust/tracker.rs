//! Writes each scalar to OUT/plugins/NAME/scalars.txt.

use roundpen_sdk::prelude::*;

/// Its fields are the run file's `config`.
#[derive(Deserialize)]
struct Lines {
    /// Only names that start with this are written.
    #[serde(default)]
    prefix: String,
}

impl Tracker for Lines {
    fn scalars(&mut self, at: At, values: &[(String, f64)]) -> Result {
        let wanted = values.iter().filter(|(name, _)| name.starts_with(&self.prefix));
        let lines = wanted.map(|(name, value)| format!("{}\t{name}\t{value}\n", at.step));
        // A record may come again after a crash. Unlike `files::append`, this keeps one copy.
        output::append("scalars.txt", at, lines.collect::<String>())
    }

    /// The run resumed from a checkpoint, and will repeat the steps after it.
    fn rewind(&mut self, _: At, kept_seq: u64) -> Result {
        output::rewind(kept_seq)
    }
}

export_tracker!(Lines);

#[cfg(test)]
mod tests {
    use roundpen_sdk::fake::FakeTracker;

    use super::*;

    #[test]
    fn writes_the_scalars_with_the_prefix() -> Result {
        let mut tracker = FakeTracker::<Lines>::start(json!({ "prefix": "train/" }))?;
        tracker.scalars(1, &[("train/loss", 0.5), ("lr", 0.1)])?;
        assert_eq!(files::read_text("scalars.txt")?, "1\ttrain/loss\t0.5\n");
        Ok(())
    }
}
