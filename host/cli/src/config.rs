//! The settings that a program gives a [`Trainer`](crate::Trainer).

use anyhow::Result;
use roundpen_run::{Override, RunFile};
use serde::Serialize;

/// The settings of a run, under the keys of a run file.
///
/// The program brings the model and the data, so `[model]` needs no `file` and `[data]` no sets.
/// Paths are relative to the current folder.
///
/// ```
/// # fn main() -> anyhow::Result<()> {
/// let config = roundpen::RunConfig::parse("trainer.max_epochs = 3")?
///     .set("optimizer.lr", 3e-4)?
///     .set("out", "runs/slower")?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RunConfig(RunFile);

impl RunConfig {
    /// Reads the text of a run file. An error names the line, the key and the fix.
    pub fn parse(text: &str) -> Result<Self> {
        let file = RunFile::of_text(text);
        file.settings()?;
        Ok(Self(file))
    }

    /// Changes one dotted key, as the command's `--set` does. Since keys depend on each other,
    /// [`Trainer::new`](crate::Trainer::new) checks the result.
    pub fn set(mut self, key: &str, value: impl Serialize) -> Result<Self> {
        self.0.overrides.push(Override::new(key, value)?);
        Ok(self)
    }

    pub(crate) fn resolve(&self) -> Result<roundpen_run::RunConfig> {
        let mut config = self.0.settings()?;
        self.0.find_files(&mut config)?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_any_type_are_set_and_a_wrong_key_is_named() {
        let change = || {
            RunConfig::parse("seed = 1")?
                .set("name", "a \"b\"\n=")?
                .set("optimizer.betas", [0.5, 0.75])?
                .set("hook", serde_json::json!({ "use": "early-stopping" }))
        };
        let config = change().unwrap().resolve().unwrap();
        assert_eq!((config.seed, config.name.as_str()), (1, "a \"b\"\n="));
        assert_eq!(config.optimizer[0].arguments["betas"].to_string(), "[0.5, 0.75]");
        assert_eq!(config.hook[0].name, "early-stopping");
        let error = change().unwrap().set("sead", 2).unwrap().resolve().unwrap_err();
        assert!(error.to_string().contains("did you mean \"seed\""), "{error}");
    }
}
