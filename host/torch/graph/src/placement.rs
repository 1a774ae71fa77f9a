//! Weights that need more than a copy to the GPU: fill values stay on the host, and the weights of
//! a recurrent layer are flattened for cuDNN.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::schema::{Argument, Graph, Node};

/// The operators through which tracing passes a constant before it is used.
const COPIES: [&str; 2] = ["aten.lift_fresh_copy.default", "aten.detach_.default"];

/// Whether the tensor `name` is a number that the graph only fills masked places with, as in
/// `x[mask] = 0.0`. libtorch reads that number on the host, so it must stay there or wait for the GPU.
pub fn is_fill_value(graph: &Graph, name: &str) -> bool {
    let is_it = |argument: &Argument| tensor_name(argument) == Some(name);
    let fills_with_it = |node: &Node, parameter: &str| match node.operator() {
        operator if COPIES.contains(&operator) => {
            node.outputs.iter().filter_map(tensor_name).all(|copy| is_fill_value(graph, copy))
        }
        "aten.masked_fill.Tensor" | "aten.masked_fill_.Tensor" => parameter == "value",
        "aten.index_put.default" | "aten.index_put_.default" => {
            parameter == "values" && has_one_mask(graph, node)
        }
        _ => false,
    };
    let only_fills = |node: &Node| {
        let mut uses = node.inputs.iter().filter(|input| input.arg.flat().any(is_it));
        uses.all(|input| fills_with_it(node, &input.name))
    };
    graph.tensor_values.get(name).is_some_and(|meta| meta.sizes.is_empty())
        && !graph.outputs.iter().flat_map(Argument::flat).any(is_it)
        && graph.nodes.iter().all(only_fills)
}

fn has_one_mask(graph: &Graph, index_put: &Node) -> bool {
    let indices = index_put.input("indices").into_iter().flat_map(Argument::flat);
    let kind = |name| graph.tensor_values.get(name)?.dtype.kind().ok();
    indices.filter_map(tensor_name).map(kind).eq([Some(Kind::Bool)])
}

fn tensor_name(argument: &Argument) -> Option<&str> {
    if let Argument::Tensor(name) = argument.plain() { Some(name) } else { None }
}

/// An `nn.RNN`, `nn.LSTM` or `nn.GRU` in a graph.
#[derive(Debug, PartialEq, Eq)]
pub struct Recurrent {
    /// The positions of its weights among the module's, in cuDNN's order.
    pub weights: Vec<usize>,
    /// cuDNN's number for its kind of cell.
    cell: i64,
    gates: i64,
    layers: i64,
    bidirectional: bool,
}

impl Recurrent {
    /// The layers that take weights as they are. `weight_of` knows which inputs are weights.
    pub fn all_in(graph: &Graph, weight_of: impl Fn(usize) -> Option<usize>) -> Vec<Self> {
        let weight = |argument: &Argument| {
            let name = tensor_name(argument)?;
            weight_of(graph.inputs.iter().position(|input| tensor_name(input) == Some(name))?)
        };
        let layer = |node: &Node| {
            let (cell, gates) = match node.operator() {
                "aten.rnn_relu.input" => (0, 1),
                "aten.rnn_tanh.input" => (1, 1),
                "aten.lstm.input" => (2, 4),
                "aten.gru.input" => (3, 3),
                _ => return None,
            };
            let weights: Vec<_> =
                node.input("params")?.flat().map(weight).collect::<Option<_>>()?;
            let (&Argument::Int(layers @ 1..), &Argument::Bool(bidirectional)) =
                (node.input("num_layers")?, node.input("bidirectional")?)
            else {
                return None;
            };
            let is_untied = (1..weights.len()).all(|i| !weights[..i].contains(&weights[i]));
            is_untied.then_some(Self { weights, cell, gates, layers, bidirectional })
        };
        graph.nodes.iter().filter_map(layer).collect()
    }

    /// Moves its weights into one block, as `flatten_parameters` does. Otherwise cuDNN gathers them
    /// into a new one at every call.
    pub fn flatten(&self, weights: &[&Tensor]) -> Result<()> {
        let Some([per_direction, input, hidden, projection]) = self.sizes(weights) else {
            return Ok(());
        };
        let _no_grad = tch::no_grad_guard();
        let flat = Tensor::f_internal_cudnn_rnn_flatten_weight(
            weights,
            per_direction,
            input,
            self.cell,
            hidden,
            projection,
            self.layers,
            false,
            self.bidirectional,
        );
        Ok(flat.map(drop)?)
    }

    /// The weights of one layer and direction, then the input, hidden and projected sizes.
    fn sizes(&self, weights: &[&Tensor]) -> Option<[i64; 4]> {
        let (rows, input) = weights.first()?.size2().ok()?;
        let (hidden, (_, state)) = (rows / self.gates, weights.get(1)?.size2().ok()?);
        let per_direction =
            weights.len() as i64 / self.layers / (1 + i64::from(self.bidirectional));
        let is_uniform = weights.iter().all(|weight| weight.kind() == weights[0].kind());
        is_uniform.then_some([
            per_direction,
            input,
            hidden,
            if state == hidden { 0 } else { state },
        ])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tch::Device;

    use super::*;

    const BOOL: u8 = 12;
    const INT64: u8 = 5;

    fn tensor(name: &str) -> Value {
        json!({ "as_tensor": { "name": name } })
    }

    fn tensors(names: &[&str]) -> Value {
        json!({ "as_tensors": names.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>() })
    }

    fn node(operator: &str, inputs: Value, output: &str) -> Value {
        let named = inputs.as_object().unwrap().iter();
        let inputs: Vec<_> = named.map(|(name, arg)| json!({ "name": name, "arg": arg })).collect();
        let target = format!("torch.ops.aten.{operator}");
        json!({ "target": target, "inputs": inputs, "outputs": [tensor(output)] })
    }

    fn graph(inputs: &[&str], nodes: &[Value], scalars: &[(&str, u8)]) -> Graph {
        let meta = |dtype| {
            json!({ "dtype": dtype, "sizes": [], "strides": [], "requires_grad": false,
                    "storage_offset": { "as_int": 0 } })
        };
        let values: Value = scalars.iter().map(|&(name, dtype)| (name, meta(dtype))).collect();
        let inputs: Vec<_> = inputs.iter().map(|name| tensor(name)).collect();
        let graph =
            json!({ "inputs": inputs, "outputs": [], "nodes": nodes, "tensor_values": values });
        serde_json::from_str(&graph.to_string()).unwrap()
    }

    #[test]
    fn a_constant_stays_on_the_host_only_if_all_it_does_is_fill_a_mask() {
        let copy = node("lift_fresh_copy.default", json!({ "self": tensor("c") }), "copy");
        let arguments = json!({ "self": tensor("x"), "indices": tensors(&["index"]), "values": tensor("copy") });
        let put = node("index_put_.default", arguments, "y");
        let stack = node("stack.default", json!({ "tensors": tensors(&["copy", "y"]) }), "z");
        for (count, index, expected) in [(2, BOOL, true), (2, INT64, false), (3, BOOL, false)] {
            let nodes = &[copy.clone(), put.clone(), stack.clone()][..count];
            let graph = graph(&["c"], nodes, &[("c", 7), ("copy", 7), ("index", index)]);
            assert_eq!(is_fill_value(&graph, "c"), expected);
        }
    }

    #[test]
    fn a_recurrent_layer_is_found_with_the_sizes_that_cudnn_asks_for() {
        let lstm = |weights: &[&str]| {
            let arguments = json!({ "params": tensors(weights), "num_layers": { "as_int": 1 },
                                    "bidirectional": { "as_bool": false } });
            node("lstm.input", arguments, "y")
        };
        let nodes = [lstm(&["ih", "hh", "hr"]), lstm(&["ih", "computed"]), lstm(&["ih", "ih"])];
        let found = Recurrent::all_in(&graph(&["hr", "ih", "hh"], &nodes, &[]), |i| Some(10 + i));
        let [layer] = &found[..] else { panic!("{found:?}") };
        assert_eq!((&layer.weights[..], layer.cell), (&[11, 12, 10][..], 2));

        let zeros = |shape: [i64; 2]| Tensor::zeros(shape, (Kind::Float, Device::Cpu));
        let projected = [[32, 5], [32, 3], [3, 8]].map(zeros);
        assert_eq!(layer.sizes(&projected.each_ref()), Some([3, 5, 8, 3]));
        assert_eq!(layer.sizes(&[[32, 5], [32, 8]].map(zeros).each_ref()), Some([2, 5, 8, 0]));
    }
}
