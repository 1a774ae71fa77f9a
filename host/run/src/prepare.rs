//! From settings, a model and data to a session.

use std::ops::DerefMut;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use roundpen_core::config::{Device, PluginConfig, TrainingConfig};
use roundpen_core::data::{Scorer, Sources};
use roundpen_core::engine::Engine;
use roundpen_core::folder::FolderLock;
use roundpen_core::plugin::Scheduler;
use roundpen_core::ranks::Ranks;
use roundpen_core::storage;
use roundpen_loop::checkpoint::{self, Checkpoint};
use roundpen_loop::{Plugins, Session, Setup, Watcher};
use tempfile::TempDir;

use crate::data::DataRecord;
use crate::plugins::LoadedPlugins;
use crate::request::{Output, Request, Weights};
use crate::start::InspectedFolder;

/// The model and the data, which each front end brings in its own way.
pub struct Inputs<E> {
    /// The model with its optimizers, owned or borrowed.
    pub engine: E,
    /// The datasets.
    pub sources: Sources,
    /// What the run folder keeps of them, if they come from files.
    pub record: Option<DataRecord>,
    /// The name of each class, by number, where the labels were words or folders.
    pub class_names: Option<Vec<String>>,
    /// Schedulers that came with the optimizers. They step before those of the run file.
    pub schedulers: Vec<(PluginConfig, Box<dyn Scheduler>)>,
}

/// All that a run reads, read and checked.
pub struct Prepared<'a, E> {
    request: Request<'a>,
    training: TrainingConfig,
    inputs: Inputs<E>,
    folder: Option<InspectedFolder<'a>>,
    temporary: Option<TempDir>,
    out: Option<PathBuf>,
    scorer: Option<Box<dyn Scorer>>,
    plugins: Plugins,
    loaded: LoadedPlugins,
    checkpoint: Option<Checkpoint>,
}

/// Reads and checks all of a run's input. `load` is slow, so it comes after the quick checks. It is
/// not collective.
pub fn prepare<'a, E: DerefMut<Target: Engine + Sized>>(
    request: Request<'a>,
    load: impl FnOnce(&TrainingConfig) -> Result<Inputs<E>>,
) -> Result<Prepared<'a, E>> {
    let Request { config, weights, output, .. } = request;
    let folder = request.inspect_folder()?;
    let loaded = if output == Output::Nowhere {
        LoadedPlugins::default()
    } else {
        LoadedPlugins::new(config)?
    };

    let training = config.training()?;
    let mut inputs = load(&training)?;
    let scorer = (!config.metric.is_empty())
        .then(|| roundpen_outputs::scorer(&config.metric, inputs.class_names.as_deref()))
        .transpose()?;
    let mut checkpoint = None;
    match weights {
        Weights::Trained(resume) if request.is_main => {
            checkpoint = resume.checkpoint(&training, &*inputs.engine, &inputs.sources)?;
        }
        Weights::Trained(_) | Weights::Current => {}
        Weights::Loaded(path) => {
            inputs.sources.train = None;
            let misfit = || format!("{} does not fit the run file's model", path.display());
            let weights = checkpoint::load_weights(path, config.ema.is_some())?;
            inputs.engine.restore(weights).with_context(misfit)?;
        }
    }
    roundpen_loop::check_cadence(&training, &inputs.sources)?;

    let temporary = (output == Output::Temporary).then(tempfile::tempdir).transpose()?;
    let out = temporary.as_ref().map(|folder| folder.path().to_owned());
    let out = out.or((output == Output::RunFolder).then(|| config.out.clone()));
    let plugins = out.as_ref().map(|out| loaded.instantiate(config, out)).transpose()?;
    let mut plugins = plugins.unwrap_or_default();
    if out.is_some() && weights.is_trained() {
        plugins.check(&training, &*inputs.engine)?;
    }
    plugins.schedulers.splice(0..0, inputs.schedulers.drain(..));
    Ok(Prepared {
        request,
        training,
        inputs,
        folder,
        temporary,
        out,
        scorer,
        plugins,
        loaded,
        checkpoint,
    })
}

impl<'a, E: DerefMut<Target: Engine + Sized>> Prepared<'a, E> {
    /// For a launcher: drops the model and the data, which its ranks load for themselves.
    pub fn into_folder(self) -> Option<InspectedFolder<'a>> {
        self.folder
    }

    /// Collective: refuses ranks that differ in what they run, or on which kind of device. Every rank
    /// gets the same result.
    pub fn compare_ranks(&self, ranks: &dyn Ranks, device: Device) -> Result<()> {
        let mut more = self.loaded.hashes();
        more.insert("the device".into(), device.to_string());
        let Inputs { engine, sources, record, .. } = &self.inputs;
        if let Some(record) = record {
            more.insert(
                "the hash of the data's columns and classes".into(),
                record.columns_and_classes(),
            );
        }
        roundpen_loop::compare_ranks(ranks, &self.training, &**engine, sources, more)
    }

    /// Takes the run folder, now that all input is known to be good.
    pub fn claim_folder(mut self) -> Result<Ready<'a, E>> {
        let lock = self.folder.take().map(InspectedFolder::claim).transpose()?;
        Ok(Ready { prepared: self, _lock: lock })
    }
}

/// A run that has its folder.
pub struct Ready<'a, E> {
    prepared: Prepared<'a, E>,
    _lock: Option<FolderLock>,
}

impl<E: DerefMut<Target: Engine + Sized>> Ready<'_, E> {
    /// The settings that the loop runs with.
    pub fn training(&self) -> &TrainingConfig {
        &self.prepared.training
    }

    /// The model and the data.
    pub fn inputs(&mut self) -> &mut Inputs<E> {
        &mut self.prepared.inputs
    }

    /// Collective: opens the session, and gives it to `work`. Setting `interrupt` makes all ranks save
    /// and stop.
    pub fn run<T>(
        self,
        ranks: Arc<dyn Ranks>,
        interrupt: Arc<AtomicBool>,
        watcher: Box<dyn Watcher>,
        work: impl FnOnce(Session<'_>) -> Result<T>,
    ) -> Result<T> {
        let Prepared {
            request,
            training,
            inputs,
            temporary: _temporary,
            out,
            scorer,
            plugins,
            loaded,
            checkpoint,
            ..
        } = self.prepared;
        let trains = request.is_main && request.weights.is_trained();
        if let (true, Some(out), Some(record)) = (trains, &out, &inputs.record) {
            record.write(out)?;
        }
        if let (true, Some(out)) = (request.is_main, &out) {
            loaded.record(out)?;
        }
        let Inputs { mut engine, sources, class_names, .. } = inputs;
        if let (true, Some(out), Some(names)) = (request.is_main, &out, &class_names) {
            storage::replace(&out.join("classes.json"), &serde_json::to_vec(names)?)?;
        }
        work(Session::open(Setup {
            config: &training,
            checkpoint_config: &request.config.checkpoint,
            out,
            engine: &mut *engine,
            ranks,
            sources,
            scorer,
            plugins,
            checkpoint,
            interrupt,
            watcher: Some(watcher),
            profile: request.profile,
            tracks: request.output == Output::RunFolder,
        })?)
    }
}
