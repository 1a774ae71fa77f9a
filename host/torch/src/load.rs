//! From `[model]` to a model.

use anyhow::Result;
use roundpen_core::config::RunConfig;
use roundpen_core::data::Dataset;

use crate::errors::readable;
use crate::mlp::Mlp;
use crate::model::Model;

/// Loads the run's model on the CPU, and checks the data against it.
pub fn load_model(
    config: &RunConfig,
    train: &dyn Dataset,
    others: &[&dyn Dataset],
) -> Result<Box<dyn Model>> {
    let load = || -> Result<Box<dyn Model>> {
        match &config.model.file {
            Some(file) => crate::exported::load(file, config, &[&[train], others].concat()),
            None => {
                let mlp = config.model.mlp.clone().unwrap_or_default();
                Ok(Box::new(Mlp::new(&mlp, config.seed, train, others)?))
            }
        }
    };
    load().map_err(readable)
}
