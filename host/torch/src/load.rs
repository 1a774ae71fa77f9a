//! From `[model]` to a model.

use anyhow::Result;
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Dataset;

use crate::config::ModelConfig;
use crate::errors::readable;
use crate::mlp::{Mlp, Survey};
use crate::model::Model;

/// Loads the run's model on the CPU, and checks the data against it. The built-in model takes its
/// sizes and statistics from `survey`, or fills that in from the training set.
pub fn load_model(
    model: &ModelConfig,
    config: &TrainingConfig,
    train: &dyn Dataset,
    others: &[&dyn Dataset],
    survey: &mut Option<Survey>,
) -> Result<Box<dyn Model>> {
    let mut load = || -> Result<Box<dyn Model>> {
        match &model.file {
            Some(file) => crate::exported::load(file, config, &[&[train], others].concat()),
            None => {
                let mlp = model.mlp.clone().unwrap_or_default();
                Ok(Box::new(Mlp::new(&mlp, config.seed, train, others, survey)?))
            }
        }
    };
    load().map_err(readable)
}
