//! From `[model]` to a model.

use anyhow::Result;
use roundpen_core::config::TrainingConfig;
use roundpen_core::data::Dataset;

use crate::config::ModelConfig;
use crate::errors::readable;
use crate::mlp::Mlp;
use crate::model::Model;

/// Loads the run's model on the CPU, and checks the data against it.
pub fn load_model(
    model: &ModelConfig,
    config: &TrainingConfig,
    train: &dyn Dataset,
    others: &[&dyn Dataset],
) -> Result<Box<dyn Model>> {
    let load = || -> Result<Box<dyn Model>> {
        match &model.file {
            Some(file) => crate::exported::load(file, config, &[&[train], others].concat()),
            None => {
                let mlp = model.mlp.clone().unwrap_or_default();
                Ok(Box::new(Mlp::new(&mlp, config.seed, train, others)?))
            }
        }
    };
    load().map_err(readable)
}
