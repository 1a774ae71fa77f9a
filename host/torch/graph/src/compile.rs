//! Turns a graph's nodes into steps, and refuses what cannot run.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::block::{Action, Block, Scope, Step};
use crate::bridge::{Autocast, Operator};
use crate::call::Call;
use crate::label_mean::LabelMean;
use crate::mode::Mode;
use crate::names::{Names, Origins};
use crate::normalization::Normalization;
use crate::number::Function;
use crate::schema::{Argument, Graph, Node};
use crate::value::Operand;

const OR_IN_PYTHON: &str = "or train the model as it is under roundpen.Trainer";

/// Compiles one graph with its regions, and gathers what they do besides computing outputs.
#[derive(Default)]
pub struct Compiler {
    operators: HashMap<String, Rc<Operator>>,
    /// The graph's inputs that some step may change in place.
    pub written: Origins,
    /// An operator that depends on the mode, with the mode that it was traced in.
    pub mode_dependent: Option<(String, Mode)>,
    /// Each batch norm that sees one value a sample and channel: the formula of its number of
    /// samples, and its call site.
    pub flat_batch_norms: Vec<(String, String)>,
    pub label_means: Vec<LabelMean>,
    /// The hash of the operators' names, in order.
    pub digest: Sha256,
}

pub struct Compiled {
    pub block: Block,
    /// Whether each input is read.
    pub used: Vec<bool>,
    /// The inputs whose memory any output may share.
    origins: Origins,
}

impl Compiler {
    /// Compiles `graph`, given the origins of each of its inputs.
    pub fn graph(&mut self, graph: &Graph, inputs: Vec<Origins>) -> Result<Compiled> {
        ensure!(
            inputs.len() == graph.inputs.len(),
            "a graph and its caller disagree on its inputs"
        );
        let mut names = Names::default();
        graph.inputs.iter().zip(inputs).for_each(|(input, origins)| names.define(input, origins));
        let mut steps = Vec::new();
        // Drop the assertions of the type and device seen at export: the run's settings decide those.
        let is_kept = |node: &&Node| node.operator() != "aten._assert_tensor_metadata.default";
        for node in graph.nodes.iter().filter(is_kept) {
            if let Some(samples) = Normalization::flat_batch_size(node, graph) {
                self.flat_batch_norms.push((samples.into(), node.call_site()));
            }
            self.label_means.extend(LabelMean::of(node, &names));
            let step = self.step(node, &mut names);
            steps.push(step.with_context(|| format!("cannot run {}", node.call_site()))?);
            names.step += 1;
        }
        let outputs = graph.outputs.iter().flat_map(Argument::flat).map(|output| match output {
            Argument::String(_) => Ok(Operand::None),
            _ => names.read(output),
        });
        let outputs: Vec<Operand> = outputs.collect::<Result<_>>()?;
        schedule_frees(&mut steps, &names);
        Ok(Compiled {
            used: names.slots[..graph.inputs.len()].iter().map(|s| s.last_read.is_some()).collect(),
            origins: outputs.iter().flat_map(|&output| names.origins(output)).collect(),
            block: Block { slots: names.slots.len(), steps, outputs },
        })
    }

    fn step<'a>(&mut self, node: &'a Node, names: &mut Names<'a>) -> Result<Step> {
        self.digest.update(format!("{}\n", node.operator()));
        let mut has_results = true;
        let (action, origins) = if let Some(function) = Function::named(&node.target) {
            let operands = operands(node.inputs.iter().map(|input| &input.arg), names)?;
            let numbers = operands.iter().all(|&operand| !names.is_tensor(operand));
            let arity = function.arity();
            ensure!(numbers && operands.len() == arity, "it takes {arity} plain numbers");
            (Action::Arithmetic(function, operands), Origins::new())
        } else if let Some(name) = node.operator().strip_prefix("higher_order.") {
            self.higher_order(name, node, names)?
        } else {
            let operator = self.operator(&node.target)?;
            has_results = operator.has_results;
            self.call(&operator, node, names)?
        };
        let first = names.slots.len();
        for output in node.outputs.iter().filter(|_| has_results).flat_map(Argument::flat) {
            names.define(output, origins.clone());
        }
        Ok(Step {
            action,
            results: first..names.slots.len(),
            frees: vec![],
            call_site: node.call_site(),
        })
    }

    fn operator(&mut self, target: &str) -> Result<Rc<Operator>> {
        if let Some(operator) = self.operators.get(target) {
            return Ok(operator.clone());
        }
        let parts: Vec<&str> = target.split('.').collect();
        let ["torch", "ops", namespace, name, overload] = parts[..] else {
            bail!(
                "it is a Python function; write this step with tensor operations, {OR_IN_PYTHON}"
            );
        };
        let overload = if overload == "default" { "" } else { overload };
        let Some(operator) = Operator::find(&format!("{namespace}::{name}"), overload)? else {
            ensure!(
                namespace != "aten",
                "this libtorch lacks it; export with the PyTorch version that trains"
            );
            bail!(
                "it is not part of libtorch; write this step with PyTorch's own operators, \
                 {OR_IN_PYTHON}"
            );
        };
        Ok(self.operators.entry(target.to_owned()).or_insert(Rc::new(operator)).clone())
    }

    fn call(
        &mut self,
        operator: &Rc<Operator>,
        node: &Node,
        names: &mut Names,
    ) -> Result<(Action, Origins)> {
        // Tracing drops a `contiguous()` that had nothing to do, but strides vary with device,
        // precision and batch. A reshape is the same view where one exists, and a copy elsewhere.
        let callee = match node.operator() {
            "aten.view.default" | "aten._unsafe_view.default" => {
                self.operator("torch.ops.aten.reshape.default")?
            }
            "aten.view_as.default" => self.operator("torch.ops.aten.reshape_as.default")?,
            _ => operator.clone(),
        };
        let call = Call::new(callee, &operator.parameters, node, names)?;
        let normalization = Normalization::of(node, names)?;
        let mut origins = Origins::new();
        for parameter in &operator.parameters {
            let Some(argument) = node.input(&parameter.name) else { continue };
            let statistics = normalization.is_some() && parameter.name.starts_with("running_");
            if parameter.written || statistics {
                self.written.extend(names.origins_in(argument));
            }
            // `Tensor.data` shares its argument's memory, though its schema does not say so.
            if parameter.aliased || node.operator() == "aten.data.default" {
                origins.extend(names.origins_in(argument));
            }
        }
        if let Some(mode) = traced_mode(node)
            && !matches!(self.mode_dependent, Some((_, Mode::Training)))
        {
            self.mode_dependent = Some((node.operator().to_owned(), mode));
        }
        let is_lstm = node.operator().starts_with("aten.lstm.");
        Ok((if is_lstm { Action::Lstm(call) } else { Action::Call(call, normalization) }, origins))
    }

    fn higher_order(
        &mut self,
        name: &str,
        node: &Node,
        names: &mut Names,
    ) -> Result<(Action, Origins)> {
        use Argument::{Bool, Graph};
        let arguments: Vec<&Argument> = node.inputs.iter().map(|input| input.arg.plain()).collect();
        let (scope, graph, rest) = match (name, &arguments[..]) {
            ("wrap_with_set_grad_enabled", [Bool(on), Graph { graph }, rest @ ..]) => {
                (Scope::Gradients(*on), graph, rest)
            }
            (
                "wrap_with_autocast",
                [_device, dtype, Bool(on), cache, Graph { graph }, rest @ ..],
            ) => {
                let dtype =
                    if let Argument::ScalarType(dtype) = dtype { dtype.code()? } else { -1 };
                let cache = if let Bool(cache) = cache { i8::from(*cache) } else { -1 };
                (Scope::Autocast(Autocast { enabled: *on, cache, dtype }), graph, rest)
            }
            ("cond", [test, Graph { graph: yes }, Graph { graph: no }, rest @ ..]) => {
                let (test, operands) = (names.read(test)?, operands(rest.iter().copied(), names)?);
                let (yes, no) =
                    (self.inner(yes, &operands, names)?, self.inner(no, &operands, names)?);
                let action = Action::Branch { test, yes: yes.block, no: no.block, operands };
                return Ok((action, &yes.origins | &no.origins));
            }
            _ => bail!(
                "the only nested graphs that run are torch.no_grad, autocast and cond; write this \
                 step with those, {OR_IN_PYTHON}"
            ),
        };
        let operands = operands(rest.iter().copied(), names)?;
        let Compiled { block, origins, .. } = self.inner(graph, &operands, names)?;
        Ok((Action::Region(scope, block, operands), origins))
    }

    fn inner(&mut self, graph: &Graph, operands: &[Operand], names: &Names) -> Result<Compiled> {
        self.graph(graph, operands.iter().map(|&operand| names.origins(operand)).collect())
    }
}

fn operands<'a>(
    arguments: impl Iterator<Item = &'a Argument>,
    names: &mut Names,
) -> Result<Vec<Operand>> {
    arguments.flat_map(Argument::flat).map(|argument| names.read(argument)).collect()
}

/// Frees each value after the step that reads it last, or at once if none does.
fn schedule_frees(steps: &mut [Step], names: &Names) {
    for step in steps.iter_mut() {
        step.frees.extend(step.results.clone().filter(|&s| names.slots[s].last_read.is_none()));
    }
    for (slot, found) in names.slots.iter().enumerate() {
        // The outputs are read after the last step.
        if let Some(step) = found.last_read.and_then(|step| steps.get_mut(step)) {
            step.frees.push(slot);
        }
    }
}

/// The mode that `node` was traced in, if it would act otherwise in the other.
fn traced_mode(node: &Node) -> Option<Mode> {
    let mode = |training| if training { Mode::Training } else { Mode::Evaluation };
    if let Some(uses_input_stats) = Normalization::uses_input_stats(node) {
        let tracks = matches!(node.input("running_mean"), Some(Argument::Tensor(_)));
        return tracks.then(|| mode(uses_input_stats));
    }
    let is_zero = |name| match node.input(name)? {
        Argument::Float(rate) => Some(rate.0 == 0.0),
        Argument::Int(rate) => Some(*rate == 0),
        _ => None,
    };
    match node.input("train").or_else(|| node.input("training")) {
        _ if ["p", "dropout"].into_iter().any(|name| is_zero(name) == Some(true)) => None,
        Some(Argument::Bool(training)) => Some(mode(*training)),
        _ => (is_zero("dropout_p") == Some(false)).then_some(Mode::Training),
    }
}
