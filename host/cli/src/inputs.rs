//! A run's model and data: from its settings, or from Python.

use std::sync::Arc;

use anyhow::{Result, ensure};
use roundpen_core::config::PluginConfig;
use roundpen_core::data::{Dataset, Source, Sources};
use roundpen_core::plugin::Scheduler;
use roundpen_core::ranks::Ranks;
use roundpen_data::Sets;
use roundpen_data::config::SourceConfig;
use roundpen_run::{DataRecord, DataUse, Inputs, Prepared, Request, RunConfig};
use roundpen_torch::foreign::ForeignOptimizer;
use roundpen_torch::{Model, TorchEngine};

use crate::world::Seat;

/// Makes the inputs of a run that come from Python: the model, the optimizers or the datasets.
pub trait Supplier {
    /// Makes them, and changes the settings that they decide, such as a `DataLoader`'s batch size.
    fn supply(&self, config: &mut RunConfig, seat: &Seat, trains: bool) -> Result<Supplied>;

    /// Gives it the other ranks before [`Supplier::supply`], which then shards the model.
    fn meet(&self, ranks: Arc<dyn Ranks>) -> Result<()>;

    /// Collective: connects `torch.distributed`, after the host's own ranks are connected.
    fn connect(&self, ranks: Arc<dyn Ranks>) -> Result<()>;
}

/// What Python brings. The settings give the rest.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Supplied {
    pub model: Option<Box<dyn Model>>,
    pub optimizers: Vec<Box<dyn ForeignOptimizer>>,
    pub schedulers: Vec<(PluginConfig, Box<dyn Scheduler>)>,
    pub train: Option<Opened>,
    pub val: Vec<(String, Opened)>,
    pub test: Option<Opened>,
}

/// A dataset that is ready to be read.
pub struct Opened {
    /// For the loop.
    pub source: Box<dyn Source>,
    /// For an exported or built-in model to be fitted to, unless it is a stream.
    pub samples: Option<Arc<dyn Dataset>>,
}

impl From<Arc<dyn Dataset>> for Opened {
    fn from(set: Arc<dyn Dataset>) -> Self {
        Self { source: Box::new(set.clone()), samples: Some(set) }
    }
}

/// Loads what Python has not supplied, and prepares the run.
pub(crate) fn prepare<'a>(
    request: Request<'a>,
    supplied: Supplied,
    data: &DataUse,
    device: tch::Device,
    ranks: usize,
) -> Result<Prepared<'a, Box<TorchEngine>>> {
    let (config, trains) = (request.config, request.weights.is_trained());
    roundpen_run::prepare(request, |training| {
        let Supplied { model, optimizers, schedulers, train, val, test } = supplied;
        let (files, mut record) = open_files(&request, data)?;
        let (train, test) = (train.or(files.train), test.or(files.test));
        let val: Vec<_> = files.val.into_iter().chain(val).collect();
        ensure!(
            train.is_some() || !trains,
            "there is no training set; pass one, or add [data.train]"
        );

        let mut no_survey = None;
        let all = train.iter().chain(val.iter().map(|(_, set)| set)).chain(&test);
        let sets: Vec<&dyn Dataset> = all.filter_map(|set| set.samples.as_deref()).collect();
        let class_names = record.as_ref().and_then(DataRecord::class_names);
        let survey = record.as_mut().map_or(&mut no_survey, |record| &mut record.mlp);
        let mut model = match model {
            Some(model) => model,
            None => roundpen_torch::load_model(&config.model, training, &sets, survey)?,
        };
        if let Some(samples) =
            train.as_ref().and_then(|set| set.samples.as_ref()).filter(|_| trains)
        {
            model.check_shares(training, Dataset::rows(&**samples), ranks)?;
        }
        let engine =
            TorchEngine::with_optimizers(model, optimizers, &config.model, training, device)?;
        let sources = Sources {
            train: train.map(|set| set.source),
            val: val.into_iter().map(|(name, set)| (name, set.source)).collect(),
            test: test.map(|set| set.source),
        };
        Ok(Inputs { engine: Box::new(engine), sources, record, class_names, schedulers })
    })
}

/// The datasets that come from files, with their record if the training set is among them.
fn open_files(request: &Request<'_>, data: &DataUse) -> Result<(Supplied, Option<DataRecord>)> {
    let (mut config, is_file) =
        (request.config.data.clone(), |set: &SourceConfig| set.python.is_none());
    (config.train, config.test) = (config.train.filter(is_file), config.test.filter(is_file));
    config.val.retain(is_file);
    let has_train = config.train.is_some() || data.has_record();
    if !has_train {
        // The first set gives the others their columns and classes.
        let Some(first) = config.val.first().or(config.test.as_ref()) else {
            return Ok(Default::default());
        };
        config.train = Some(first.clone());
    }
    let (Sets { train, val, test, .. }, record) = data.open(request, &config)?;
    let names = config.val.iter().map(|set| set.name.clone().unwrap_or_default());
    let files = Supplied {
        train: has_train.then(|| train.into()),
        val: names.zip(val.into_iter().map(Opened::from)).collect(),
        test: test.map(Opened::from),
        ..Supplied::default()
    };
    Ok((files, has_train.then_some(record)))
}
