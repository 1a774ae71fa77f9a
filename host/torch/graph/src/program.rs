//! One graph of an archive, bound to the weights and to named inputs and outputs.

use anyhow::{Context, Result, bail, ensure};
use sha2::Digest;
use tch::{Device, Tensor};

use crate::archive::Archive;
use crate::block::Block;
use crate::compile::{Compiled, Compiler};
use crate::guard::Guard;
use crate::label_mean::LabelMean;
use crate::mode::Mode;
use crate::names::Origins;
use crate::placement::{Recurrent, is_fill_value};
use crate::schema::{Argument, CallSignature, ExportedProgram, InputSpec, OutputSpec};
use crate::signature::{Input, Size, input_names, output_names};
use crate::value::Value;
use crate::weights::{Store, Weight};

#[derive(Debug)]
pub struct Program {
    block: Block,
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    pub inputs: Vec<Input>,
    pub mode_dependent: Option<(String, Mode)>,
    pub digest: String,
    pub recurrent: Vec<Recurrent>,
    pub guards: Vec<Guard>,
    pub label_means: Vec<LabelMean>,
    /// The call site of a batch norm that needs two samples or more.
    pub batch_norm_over_samples: Option<String>,
}

/// What fills one of the graph's inputs.
#[derive(Debug)]
enum Source {
    Unused,
    Weight(usize),
    /// A weight that an output overwrites, and so a copy: the backward pass may need the old value.
    CopiedWeight(usize),
    /// A constant that stays on the CPU, whatever the run's device.
    HostScalar(Tensor),
    Input(usize),
}

/// Where one of the graph's outputs goes.
#[derive(Debug)]
enum Sink {
    Unused,
    Weight(usize),
    Output(String),
}

impl Program {
    pub fn load(archive: &mut Archive, name: &str, store: &mut Store) -> Result<Self> {
        let exported = archive.graph(name)?;
        let module = &exported.graph_module;
        let specs = &module.signature.input_specs;
        let call = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
        let call = call.context("the graph does not name its arguments")?;

        // Compiling comes first, since it can refuse without reading any weight.
        let mut compiler = Compiler::default();
        let origins = (0..specs.len()).map(|input| Origins::from([input])).collect();
        let Compiled { block, used, .. } = compiler.graph(&module.graph, origins)?;
        let weights = store.load(archive, name, specs)?;
        let sinks = sinks(&exported, call, store)?;
        ensure!(sinks.len() == block.outputs.len(), "the graph's outputs are not those it lists");

        let overwritten = sinks.iter().filter_map(Sink::weight);
        for index in compiler.written.iter().filter_map(|&i| weights[i]).chain(overwritten) {
            let weight = &mut store.weights[index];
            ensure!(
                !weight.names.is_empty(),
                "the model changes a plain tensor attribute; keep it with register_buffer"
            );
            weight.written = true;
        }
        let digest = format!("{:x}", compiler.digest.finalize());
        let recurrent = Recurrent::all_in(&module.graph, |input| weights[input]);
        let mut program = Self {
            block,
            sources: vec![],
            sinks,
            inputs: vec![],
            mode_dependent: compiler.mode_dependent,
            digest,
            recurrent,
            guards: vec![],
            label_means: compiler.label_means,
            batch_norm_over_samples: None,
        };
        program.bind(&exported, call, &weights, &used, store)?;
        program.relate_to_inputs(&exported, compiler.flat_batch_norms);
        Ok(program)
    }

    /// Finds what the graph asks of its inputs, once they have names.
    fn relate_to_inputs(&mut self, exported: &ExportedProgram, batch_norms: Vec<(String, String)>) {
        let Self { inputs, sources, .. } = self;
        self.guards = Guard::all(&exported.guards_code, inputs, &exported.range_constraints);
        let is_samples = |size: &str| {
            let mut first = inputs.iter().filter_map(|input| input.shape.first());
            first.any(|first| matches!(first, Size::Varying { formula, .. } if formula == size))
        };
        self.batch_norm_over_samples =
            batch_norms.into_iter().find(|(size, _)| is_samples(size)).map(|(_, site)| site);
        for mean in &mut self.label_means {
            let name = |&origin: &usize| match sources[origin] {
                Source::Input(index) => Some(inputs[index].name.clone()),
                _ => None,
            };
            mean.labels = mean.origins.iter().filter_map(name).collect();
        }
    }

    /// Finds the source of each of the graph's inputs.
    fn bind(
        &mut self,
        exported: &ExportedProgram,
        call: &CallSignature,
        weights: &[Option<usize>],
        used: &[bool],
        store: &Store,
    ) -> Result<()> {
        let graph = &exported.graph_module.graph;
        let mut names = input_names(call)?.into_iter();
        for (i, spec) in exported.graph_module.signature.input_specs.iter().enumerate() {
            let from_user = matches!(spec, InputSpec::UserInput(_) | InputSpec::ConstantInput(_));
            let name = if from_user { names.next() } else { None };
            let meta = match &graph.inputs[i] {
                Argument::Tensor(value) => graph.tensor_values.get(value),
                _ => None,
            };
            let source = match (weights[i], name, meta) {
                _ if !used[i] => Source::Unused,
                (Some(index), _, Some(meta)) => {
                    check_shape(
                        &store.weights[index],
                        &Input::new("", meta, &Default::default())?,
                    )?;
                    let overwritten = self.sinks.iter().any(|sink| sink.weight() == Some(index));
                    let is_constant = matches!(spec, InputSpec::TensorConstant { .. });
                    match &graph.inputs[i] {
                        _ if overwritten => Source::CopiedWeight(index),
                        Argument::Tensor(name) if is_constant && is_fill_value(graph, name) => {
                            Source::HostScalar(store.weights[index].tensor.f_detach()?)
                        }
                        _ => Source::Weight(index),
                    }
                }
                (None, Some(name), Some(meta)) => {
                    self.inputs.push(Input::new(&name, meta, &exported.range_constraints)?);
                    Source::Input(self.inputs.len() - 1)
                }
                (_, name, _) => {
                    bail!("input {} is not a tensor of the batch", name.unwrap_or(i.to_string()))
                }
            };
            self.sources.push(source);
        }
        Ok(())
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.sinks.iter().filter_map(|sink| match sink {
            Sink::Output(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// Runs the graph on one tensor for each of `self.inputs`. Unless `keep_changes`, it works on
    /// copies of the weights that it would change.
    pub fn run(
        &self,
        weights: &[Weight],
        inputs: &[Tensor],
        device: Device,
        keep_changes: bool,
    ) -> Result<Vec<(String, Tensor)>> {
        ensure!(inputs.len() == self.inputs.len(), "the graph takes {} inputs", self.inputs.len());
        let mut slots = Vec::with_capacity(self.block.slots);
        for source in &self.sources {
            slots.push(match *source {
                Source::Unused => Value::None,
                Source::HostScalar(ref scalar) => Value::Borrowed(scalar),
                Source::Input(index) => Value::Borrowed(&inputs[index]),
                Source::Weight(index) if keep_changes || !weights[index].written => {
                    Value::Borrowed(&weights[index].tensor)
                }
                Source::Weight(index) | Source::CopiedWeight(index) => {
                    let mut copy = weights[index].tensor.f_empty_like()?;
                    copy.f_copy_(&weights[index].tensor)?;
                    Value::Tensor(copy)
                }
            });
        }
        let mut outputs = Vec::new();
        for (sink, value) in self.sinks.iter().zip(self.block.run(slots, device)?) {
            match (sink, value) {
                (Sink::Output(name), Value::Tensor(tensor)) => outputs.push((name.clone(), tensor)),
                (Sink::Output(name), Value::Number(number)) => {
                    let scalar =
                        Tensor::f_scalar_tensor(number.float(), (tch::Kind::Float, device));
                    outputs.push((name.clone(), scalar?));
                }
                (Sink::Weight(index), Value::Tensor(new)) if keep_changes => {
                    tch::no_grad(|| weights[*index].tensor.shallow_clone().f_copy_(&new))?;
                }
                _ => {}
            }
        }
        Ok(outputs)
    }
}

impl Sink {
    fn weight(&self) -> Option<usize> {
        if let Self::Weight(index) = self { Some(*index) } else { None }
    }
}

fn sinks(exported: &ExportedProgram, call: &CallSignature, store: &Store) -> Result<Vec<Sink>> {
    let module = &exported.graph_module;
    let outputs = || module.signature.output_specs.iter().zip(&module.graph.outputs);
    let first = outputs().find(|(spec, _)| matches!(spec, OutputSpec::UserOutput(_)));
    let first_is_scalar = matches!(first, Some((_, Argument::Tensor(name)))
        if module.graph.tensor_values.get(name).is_some_and(|meta| meta.sizes.is_empty()));
    let mut names = output_names(call, first_is_scalar)?.into_iter();
    let sink = |(spec, output): (&OutputSpec, &Argument)| match spec {
        OutputSpec::UserOutput(_) => match (names.next(), output) {
            (_, Argument::None(_) | Argument::String(_)) => Ok(Sink::Unused),
            (name, _) => name.map(Sink::Output).context("the graph has an output without a name"),
        },
        OutputSpec::Mutation { name } => {
            let index = store.find(name).map(Sink::Weight);
            index.with_context(|| format!("the graph changes \"{name}\", which is no weight"))
        }
        OutputSpec::Other(_) => Ok(Sink::Unused),
    };
    outputs().map(sink).collect()
}

fn check_shape(weight: &Weight, traced: &Input) -> Result<()> {
    let (shape, kind) = (weight.tensor.size(), weight.tensor.f_kind()?);
    let fits = shape.len() == traced.shape.len()
        && traced.shape.iter().zip(&shape).all(|(traced, &size)| traced.admits(size));
    let expected: Vec<String> = traced.shape.iter().map(ToString::to_string).collect();
    ensure!(
        fits && kind == traced.kind,
        "weight \"{}\" is stored as {kind:?} {shape:?}, but the graph takes {:?} [{}]",
        weight.names.first().map_or("", String::as_str),
        traced.kind,
        expected.join(", ")
    );
    Ok(())
}
