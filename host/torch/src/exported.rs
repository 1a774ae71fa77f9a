//! A user's own model, from a `torch.export` archive.

mod feed;
mod guards;
mod shares;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use roundpen_core::config::{Precision, TrainingConfig};
use roundpen_core::data::{Batch, Dataset};
use roundpen_graph::{self as graph, Module, Size};
use tch::{Device, Kind, Tensor};

use self::guards::GuardCheck;
use self::shares::WeightWarning;
use crate::model::Model;
use crate::pass::{Mode, NamedTensors};
use crate::weight::{Role, Weight};

/// Loads the archive at `path` on the CPU, and checks `sets` against it: the training set first,
/// then those for evaluation.
pub fn load(path: &Path, config: &TrainingConfig, sets: &[&dyn Dataset]) -> Result<Box<dyn Model>> {
    let file = path.display();
    let autocast = match config.trainer.precision {
        Precision::Full => None,
        Precision::Bf16Mixed => Some(Kind::BFloat16),
        Precision::F16Mixed => Some(Kind::Half),
    };
    let module = Module::load_for_autocast(path, autocast)
        .with_context(|| format!("cannot load the model {file}"))?;
    let mut guards = GuardCheck::default();
    let state = state_inputs(&module, config, sets.first().copied())?;
    let is_supplied = |name: &str| {
        config.values.contains_key(name) || state.iter().any(|input| input.name == name)
    };
    for (index, set) in sets.iter().enumerate() {
        let mode = if index == 0 { graph::Mode::Training } else { graph::Mode::Evaluation };
        let which = if index == 0 { "the training set" } else { "a validation or test set" };
        let whole_batches = index == 0 && config.drop_last;
        feed::check_fields(module.inputs(mode), set.fields(), is_supplied)
            .and_then(|shapes| guards.check(&module, mode, shapes))
            .and_then(|()| check_rows(module.inputs(mode), config.batch_size, *set, whole_batches))
            .with_context(|| format!("{which} does not fit the model {file}"))?;
    }
    if let Some((operator, mode)) = module.fixed_mode() {
        let effect = match mode {
            graph::Mode::Training => "training mode, so validation runs",
            graph::Mode::Evaluation => "evaluation mode, so training runs",
        };
        tracing::warn!(
            "{file} has one graph, exported in {effect} {operator} in that mode too; \
             roundpen.export writes a graph for each mode"
        );
    }
    Ok(Box::new(Exported { module, guards, state, weight_warning: WeightWarning::default() }))
}

/// The inputs that are hidden state: the model returns an output of that name, and the data has none.
fn state_inputs(
    module: &Module,
    config: &TrainingConfig,
    set: Option<&dyn Dataset>,
) -> Result<Vec<graph::Input>> {
    let (mode, fields) = (graph::Mode::Training, set.map_or(&[][..], Dataset::fields));
    let is_state = |input: &&graph::Input| {
        config.trainer.has_hidden_state()
            && module.output_names(mode).any(|name| name == input.name)
            && fields.iter().all(|field| field.name != input.name)
    };
    let state: Vec<_> = module.inputs(mode).iter().filter(is_state).cloned().collect();
    for graph::Input { name, shape, .. } in &state {
        ensure!(
            shape.iter().skip(1).all(|size| matches!(size, Size::Fixed(_))),
            "the hidden state \"{name}\" starts as zeros, so only its dimension 0 may vary; leave it \
             out of `dynamic` when exporting"
        );
    }
    Ok(state)
}

/// A graph of `torch.export.save` may hold for one number of rows alone.
fn check_rows(
    inputs: &[graph::Input],
    batch_size: usize,
    set: &dyn Dataset,
    whole_batches: bool,
) -> Result<()> {
    let Some(&Size::Fixed(rows)) = inputs.iter().find_map(|input| input.shape.first()) else {
        return Ok(());
    };
    let divides = |count: usize| (count as i64).checked_rem(rows) == Some(0);
    ensure!(
        divides(batch_size) && (whole_batches || divides(set.rows())),
        "the model was exported for exactly {rows} rows, but the set's {} rows come in batches of \
         {}; write it with roundpen.export(model, batch, path), which lets the rows vary",
        set.rows(),
        batch_size
    );
    Ok(())
}

fn graph_mode(mode: Mode) -> graph::Mode {
    match mode {
        Mode::Training => graph::Mode::Training,
        Mode::Evaluation => graph::Mode::Evaluation,
    }
}

struct Exported {
    module: Module,
    guards: GuardCheck,
    state: Vec<graph::Input>,
    weight_warning: WeightWarning,
}

impl Model for Exported {
    fn weights(&self) -> Vec<Weight> {
        // Tables that never change and are never saved, such as rotary frequencies, are no state.
        let state =
            self.module.weights().iter().filter(|weight| weight.persistent || weight.written);
        let weight = |weight: &graph::Weight| {
            let (name, aliases) = weight.names.split_first()?;
            let role = match weight {
                graph::Weight { parameter: true, requires_grad: true, .. } => Role::Trained,
                graph::Weight { written: true, .. } => Role::Buffer,
                graph::Weight { parameter: true, .. } => Role::Frozen,
                _ => Role::Constant,
            };
            let plain = Weight::new(name, &weight.tensor, role);
            Some(Weight { aliases: aliases.to_vec(), persistent: weight.persistent, ..plain })
        };
        state.filter_map(weight).collect()
    }

    fn forward(&mut self, batch: &NamedTensors, mode: Mode) -> Result<NamedTensors> {
        let mode = graph_mode(mode);
        let inputs = feed::tensors(self.module.inputs(mode), batch)?;
        if !self.module.guards(mode).is_empty() {
            let shapes = inputs.iter().map(|input| input.size().into_iter().map(Some).collect());
            self.guards.check(&self.module, mode, shapes.collect())?;
        }
        Ok(NamedTensors(self.module.run(mode, &inputs)?))
    }

    fn initial_state(&self, rows: usize, device: Device) -> Result<NamedTensors> {
        let zeros = |input: &graph::Input| {
            let size =
                |size: &Size| if let Size::Fixed(fixed) = size { *fixed } else { rows as i64 };
            let shape: Vec<i64> = input.shape.iter().map(size).collect();
            Ok((input.name.clone(), Tensor::f_zeros(shape, (input.kind, device))?))
        };
        self.state.iter().map(zeros).collect()
    }

    fn check_batch(&self, batch: &Batch, mode: Mode) -> Result<()> {
        if mode == Mode::Training {
            self.weight_warning.check(&self.module, batch);
        }
        feed::check_values(self.module.inputs(graph_mode(mode)), batch)
    }

    fn check_shares(
        &mut self,
        config: &TrainingConfig,
        samples: usize,
        ranks: usize,
    ) -> Result<()> {
        if ranks > 1 {
            shares::warn_of_written_parameters(&self.module);
        }
        if ranks > 1 || config.trainer.accumulate_grad_batches > 1 {
            self.weight_warning = WeightWarning::for_combined_batches(&self.module);
        }
        shares::check_batch_norm(&self.module, config, samples, ranks)
    }

    fn checks_batch_norm(&self) -> bool {
        true
    }

    fn move_to(&mut self, device: Device) -> Result<()> {
        self.module.move_to(device)
    }

    fn identity(&self) -> BTreeMap<String, String> {
        BTreeMap::from([("model.graph".into(), self.module.graph_hash()[..16].into())])
    }

    fn file_hash(&self) -> Result<Option<String>> {
        self.module.file_hash().map(Some)
    }

    fn output_names(&self) -> Option<Vec<String>> {
        Some(self.module.output_names(graph::Mode::Training).map(Into::into).collect())
    }
}
