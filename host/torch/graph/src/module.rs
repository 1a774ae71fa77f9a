//! An exported model: graphs for training and evaluation over one set of weights.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Result, bail};
use sha2::{Digest, Sha256};
use tch::{Device, Kind, Tensor};

use crate::archive::Archive;
use crate::guard::Guard;
use crate::label_mean::LabelMean;
use crate::mode::Mode;
use crate::program::Program;
use crate::signature::Input;
use crate::weights::{Store, Weight};

/// A loaded archive.
#[derive(Debug)]
pub struct Module {
    /// Kept open, so that its hash is of what was loaded even if the model is exported anew.
    file: File,
    weights: Vec<Weight>,
    training: Program,
    /// `None` for a file of `torch.export.save`, whose one graph serves both modes.
    evaluation: Option<Program>,
    device: Device,
}

impl Module {
    /// Loads a file of `roundpen.export` or `torch.export.save` onto the CPU.
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_for_autocast(path, None)
    }

    /// Like [`Module::load`], to run under autocast to the type `autocast`. A model whose Python code
    /// branches on types has separate graphs for that.
    pub fn load_for_autocast(path: &Path, autocast: Option<Kind>) -> Result<Self> {
        let file = File::open(path)?;
        let mut archive = Archive::open(file.try_clone()?)?;
        let names = archive.graph_names();
        let has = |name: &str| names.iter().any(|own| own == name);
        let mut store = Store::default();
        let mut load = |name: &str| Program::load(&mut archive, name, &mut store);
        let (mut training, mut evaluation) = match &names[..] {
            _ if has("training") && has("evaluation") => {
                (load("training")?, Some(load("evaluation")?))
            }
            [only] if only != "training" && only != "evaluation" => (load(only)?, None),
            _ => bail!(
                "it has the graphs {names:?}, not \"training\" and \"evaluation\"; write it with \
                 roundpen.export(model, batch, path)"
            ),
        };
        let suffix = match autocast {
            Some(Kind::BFloat16) => Some("bf16"),
            Some(Kind::Half) => Some("f16"),
            _ => None,
        };
        let variant = |mode| suffix.map(|s| format!("{mode}.{s}")).filter(|name| has(name));
        if let Some(name) = variant("training") {
            // The hash stays that of the plain graph, so that a run can resume in another precision.
            let plain = std::mem::replace(&mut training, load(&name)?);
            training.digest = plain.digest;
        }
        if let Some(name) = variant("evaluation") {
            evaluation = Some(load(&name)?);
        }
        Ok(Self { file, weights: store.weights, training, evaluation, device: Device::Cpu })
    }

    /// The parameters, buffers and constants, in the Python model's order.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// The tensors that a graph reads from the batch.
    pub fn inputs(&self, mode: Mode) -> &[Input] {
        &self.program(mode).inputs
    }

    /// The names of what a graph returns.
    pub fn output_names(&self, mode: Mode) -> impl Iterator<Item = &str> {
        self.program(mode).output_names()
    }

    /// The conditions on the inputs' sizes under which a graph was traced.
    pub fn guards(&self, mode: Mode) -> &[Guard] {
        &self.program(mode).guards
    }

    /// The training graph's means of cross-entropy.
    pub fn label_means(&self) -> &[LabelMean] {
        &self.training.label_means
    }

    /// The call site of a batch norm that cannot train on a single sample, if there is one.
    pub fn batch_norm_over_samples(&self) -> Option<&str> {
        self.training.batch_norm_over_samples.as_deref()
    }

    /// Whether one graph serves both modes, as in a file of `torch.export.save`.
    pub fn has_one_graph(&self) -> bool {
        self.evaluation.is_none()
    }

    /// If one graph serves both modes although the mode matters: an operator such as dropout that
    /// depends on it, and the mode that it is fixed in.
    pub fn fixed_mode(&self) -> Option<(&str, Mode)> {
        let (operator, mode) =
            self.training.mode_dependent.as_ref().filter(|_| self.has_one_graph())?;
        Some((operator, *mode))
    }

    /// The SHA-256 of the training graph's operator names, which exporting again leaves the same.
    pub fn graph_hash(&self) -> &str {
        &self.training.digest
    }

    /// The SHA-256 of the whole file.
    pub fn file_hash(&self) -> Result<String> {
        let (mut file, mut hash, mut chunk) = (&self.file, Sha256::new(), vec![0; 1 << 20]);
        file.rewind()?;
        while let read @ 1.. = file.read(&mut chunk)? {
            hash.update(&chunk[..read]);
        }
        Ok(format!("{:x}", hash.finalize()))
    }

    /// Moves the weights to `device`, which then stands for every device named in the graphs.
    pub fn move_to(&mut self, device: Device) -> Result<()> {
        for Weight { tensor, .. } in self.weights.iter_mut().filter(|w| w.tensor.device() != device)
        {
            let moved = tensor.f_detach()?.f_to_device(device)?;
            tensor.f_set_data(&moved)?;
        }
        if device.is_cuda() && tch::Cuda::cudnn_is_available() {
            for layer in &self.training.recurrent {
                let weights = layer.weights.iter().map(|&index| &self.weights[index].tensor);
                // cuDNN refuses some types, and libtorch then runs the layer without it.
                layer.flatten(&weights.collect::<Vec<_>>()).ok();
            }
        }
        self.device = device;
        Ok(())
    }

    /// Runs a graph on one tensor for each of [`Module::inputs`], under the thread's gradient mode
    /// and autocast, and gives its outputs by name.
    pub fn run(&self, mode: Mode, inputs: &[Tensor]) -> Result<Vec<(String, Tensor)>> {
        // A lone training graph must not learn its statistics from validation data.
        let keep_changes = mode == Mode::Training || self.evaluation.is_some();
        self.program(mode).run(&self.weights, inputs, self.device, keep_changes)
    }

    fn program(&self, mode: Mode) -> &Program {
        match (mode, &self.evaluation) {
            (Mode::Evaluation, Some(evaluation)) => evaluation,
            _ => &self.training,
        }
    }
}
