//! From `[model]` to a model.

use anyhow::{Context, Result};
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Dataset;

use crate::config::ModelConfig;
use crate::errors::attempt;
use crate::mlp::{Mlp, Survey};
use crate::model::Model;

/// Loads the run's model on the CPU, and checks `sets` against it, the training set first. The
/// built-in model takes its sizes and statistics from `survey`, or fills that in from the training set.
pub fn load_model(
    model: &ModelConfig,
    config: &TrainingConfig,
    sets: &[&dyn Dataset],
    survey: &mut Option<Survey>,
) -> Result<Box<dyn Model>> {
    attempt(|| -> Result<Box<dyn Model>> {
        match &model.file {
            Some(file) => crate::exported::load(file, config, sets),
            None => {
                let (train, others) =
                    sets.split_first().context("model.mlp needs a dataset with a length")?;
                let mlp = model.mlp.clone().unwrap_or_default();
                Ok(Box::new(Mlp::new(&mlp, config.seed, *train, others, survey)?))
            }
        }
    })
}
