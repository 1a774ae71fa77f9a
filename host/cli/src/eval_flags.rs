//! The flags that `eval` and `predict` share.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use roundpen_data::config::matching_files;
use roundpen_loop::Split;
use roundpen_run::{DataUse, RunConfig, RunFile};

/// Which weights to run on which data.
#[derive(clap::Args)]
pub(crate) struct EvalFlags {
    /// A checkpoint's folder, a run folder (for its newest checkpoint), or a safetensors file
    #[arg(long, value_name = "PATH")]
    pub checkpoint: PathBuf,
    /// The data; by default val, or test where the run file has only that
    #[arg(long, value_parser = ["val", "test"])]
    split: Option<String>,
    /// Other data in place of a split: a file, shards or an image folder, like the training set's
    #[arg(long, value_name = "PATH", num_args = 1.., conflicts_with = "split")]
    pub input: Vec<PathBuf>,
}

impl EvalFlags {
    /// Chooses the split, and removes from `config` what that split does not need, so that those
    /// files may be absent. Gives the split and the run's saved record of its data.
    pub fn select_split(
        &self,
        file: &RunFile,
        config: &mut RunConfig,
        keeps_plugins: bool,
    ) -> Result<(Split, DataUse)> {
        let mut data_use = DataUse::of_weights(&self.checkpoint, &file.settings()?.out)?;
        if !self.input.is_empty() {
            let train = data_use.saved_source().or(config.data.train.clone());
            let train = train.context("--input needs the run's [data.train], for the format")?;
            config.data.test =
                Some(self.inputs().and_then(|files| train.with_files(&files)).context("--input")?);
        }
        let split = self.split(config)?;
        let data = &mut config.data;
        data_use.leave_out_training_set(data);
        match (split, &data.train, &data.test) {
            (Split::Test, Some(train), Some(test)) => {
                // A test set of another format than the training set's may follow a validation set.
                let needs_val =
                    !test.follows(train) && data.val.iter().any(|val| test.follows(val));
                data.val.retain(|_| needs_val);
            }
            (Split::Test, ..) => data.val.clear(),
            (Split::Validation, ..) => data.test = None,
        }
        config.scheduler.clear();
        if !keeps_plugins {
            config.hook.clear();
            config.tracker.clear();
        }
        file.find_files(config)?;
        Ok((split, data_use))
    }

    /// The files of `--input`, with patterns expanded.
    pub fn inputs(&self) -> Result<Vec<PathBuf>> {
        let mut all = Vec::new();
        for path in &self.input {
            let found = matching_files(&std::path::absolute(path)?)?;
            ensure!(!found.is_empty(), "{} does not exist", path.display());
            all.extend(found);
        }
        Ok(all)
    }

    /// The split that was asked for, if the run file has it.
    fn split(&self, config: &RunConfig) -> Result<Split> {
        let (has_val, has_test) = (!config.data.val.is_empty(), config.data.test.is_some());
        let by_default = has_test && (!has_val || !self.input.is_empty());
        let is_test = self.split.as_deref().map_or(by_default, |name| name == "test");
        let (split, is_there) =
            if is_test { (Split::Test, has_test) } else { (Split::Validation, has_val) };
        ensure!(
            is_there,
            "the run file has no [data.{}]; add it, choose another --split, or name a file with --input",
            split.name()
        );
        Ok(split)
    }
}
