//! Archives written here, whole and damaged: each loads and runs, or is refused with the cause.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use roundpen_graph::{Mode, Module};
use serde_json::{Value, json};
use tch::Tensor;

const GRAPH: &str = "models/model.json";
const LISTING: &str = "data/weights/model_weights_config.json";
const NODES: &str = "/graph_module/graph/nodes";
const META: &str = "/config/w/tensor_meta";

fn meta(sizes: Value) -> Value {
    json!({"dtype": 7, "sizes": sizes, "strides": [{"as_int": 1}], "storage_offset": {"as_int": 0},
        "requires_grad": true})
}

fn tensor(name: &str) -> Value {
    json!({"as_tensor": {"name": name}})
}

fn node(target: &str, inputs: &[(&str, Value)], output: Value) -> Value {
    let inputs: Vec<_> =
        inputs.iter().map(|(name, arg)| json!({"name": name, "arg": arg})).collect();
    let trace = "File \"net.py\", line 7, in forward\n    y = f(x)";
    json!({"target": target, "inputs": inputs, "outputs": [output],
        "metadata": {"stack_trace": trace}})
}

/// The JSON entries of a model whose loss is `(x * w).sum() / (2 * len(x))`.
fn entries() -> BTreeMap<&'static str, Value> {
    let size = |name| json!({"as_sym_int": {"as_name": name}});
    let (zero, two) = (json!({"as_int": 0}), json!({"as_int": 2}));
    let nodes = [
        node(
            "torch.ops.aten.mul.Tensor",
            &[("self", tensor("x")), ("other", tensor("w"))],
            tensor("a"),
        ),
        node("torch.ops.aten.sum.default", &[("self", tensor("a"))], tensor("b")),
        node("torch.ops.aten.sym_size.int", &[("self", tensor("x")), ("dim", zero)], size("n")),
        node("_operator.mul", &[("a", size("n")), ("b", two.clone())], size("m")),
        node(
            "torch.ops.aten.div.Tensor",
            &[("self", tensor("b")), ("other", size("m"))],
            tensor("c"),
        ),
    ];
    let leaf = json!({"type": null, "context": null, "children_spec": []});
    let tuple =
        |items| json!({"type": "builtins.tuple", "context": "null", "children_spec": items});
    let arguments = tuple(json!([tuple(json!([leaf])), tuple(json!([]))]));
    let rows = json!({"as_expr": {"expr_str": "Symbol('s1', positive=True, integer=True)"}});
    let graph = json!({
        "schema_version": {"major": 8},
        "range_constraints": {"s1": {"min_val": 2, "max_val": null}},
        "graph_module": {
            "graph": {
                "inputs": [tensor("w"), tensor("x")],
                "outputs": [tensor("c")],
                "nodes": nodes,
                "tensor_values":
                    {"w": meta(json!([two])), "x": meta(json!([rows, two])), "c": meta(json!([]))},
            },
            "signature": {
                "input_specs": [{"parameter": {"parameter_name": "w"}}, {"user_input": {}}],
                "output_specs": [{"user_output": {}}],
            },
            "module_call_graph": [{"signature": {
                "in_spec": json!([1, arguments]).to_string(),
                "out_spec": json!([1, leaf]).to_string(),
                "forward_arg_names": ["x"],
            }}],
        },
    });
    let weight = json!({"path_name": "weight_0", "is_param": true, "use_pickle": false,
        "tensor_meta": meta(json!([two]))});
    BTreeMap::from([
        (GRAPH, graph),
        (LISTING, json!({"config": {"w": weight}})),
        ("data/constants/model_constants_config.json", json!({"config": {}})),
        ("extra/roundpen.json", json!({"format": 1})),
    ])
}

fn zipped(entries: &BTreeMap<&str, Value>) -> Vec<u8> {
    let weight = [3.0_f32, 5.0].map(f32::to_le_bytes).concat();
    let plain = [("archive_format", b"pt2".to_vec()), ("data/weights/weight_0", weight)];
    let texts = entries.iter().map(|(name, json)| (*name, json.to_string().into_bytes()));
    let stored = zip::write::FileOptions::default()
        .compression_method(zip::CompressionMethod::Stored)
        .last_modified_time(zip::DateTime::default());
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in plain.into_iter().chain(texts) {
        zip.start_file(format!("model/{name}"), stored).unwrap();
        zip.write_all(&bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn load(bytes: &[u8]) -> anyhow::Result<Module> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes)?;
    Module::load(file.path())
}

fn changed(entry: &str, pointer: &str, value: Value) -> anyhow::Result<Module> {
    let mut entries = entries();
    *entries.get_mut(entry).unwrap().pointer_mut(pointer).unwrap() = value;
    load(&zipped(&entries))
}

fn run(module: &Module) -> anyhow::Result<Vec<(String, Tensor)>> {
    module.run(Mode::Training, &[Tensor::from_slice(&[1.0_f32, 2.0]).reshape([1, 2])])
}

/// The JSON pointer of every value within `value`.
fn pointers(value: &Value, here: String) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(i, v)| (i.to_string(), v)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, v)| (key.clone(), v)).collect(),
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(key, v)| pointers(v, format!("{here}/{key}")));
    below.chain([here.clone()]).collect()
}

#[test]
fn a_graph_gives_its_loss_and_gradient_for_one_row() {
    let module = load(&zipped(&entries())).unwrap();
    let weight = module.weights()[0].tensor.set_requires_grad(true);
    let (name, loss) = run(&module).unwrap().remove(0);
    loss.backward();
    assert_eq!((name.as_str(), loss.double_value(&[])), ("loss", 6.5));
    assert_eq!(Vec::<f32>::try_from(weight.grad()).unwrap(), [0.5, 1.0]);
}

#[test]
fn an_operator_that_fails_is_named_with_its_source_line() {
    let module = load(&zipped(&entries())).unwrap();
    let error = module.run(Mode::Training, &[Tensor::from_slice(&[1.0_f32; 3])]).unwrap_err();
    let start = "aten.mul.Tensor at net.py:7, in forward (`y = f(x)`): The size of tensor a (3)";
    assert!(format!("{error:#}").starts_with(start), "{error:#}");
}

#[test]
fn what_cannot_run_is_refused_with_the_cause() {
    let (first, huge) = (format!("{NODES}/0"), json!([{"as_int": 1_i64 << 40}]));
    let expanded = json!({"dtype": 7, "sizes": huge, "strides": [{"as_int": 0}],
        "storage_offset": {"as_int": 0}, "requires_grad": false});
    let table = [
        (
            GRAPH,
            format!("{first}/target"),
            json!("torch.ops.my.op.default"),
            "my.op.default at net.py:7",
        ),
        (
            GRAPH,
            format!("{first}/target"),
            json!("torch.ops.aten.new.default"),
            "libtorch lacks it",
        ),
        (GRAPH, format!("{first}/target"), json!("torch.ops.higher_order.scan"), "nested graphs"),
        (GRAPH, format!("{first}/target"), json!("os.system"), "a Python function"),
        (GRAPH, format!("{first}/inputs/1/name"), json!("extra"), "no argument \"extra\""),
        (GRAPH, format!("{first}/inputs/1/arg"), tensor("c"), "never computed"),
        (GRAPH, format!("{NODES}/2/inputs/1/arg"), tensor("x"), "\"dim\" of type int"),
        (GRAPH, String::new(), json!({"schema_version": {"major": 9}}), "schema version 9"),
        ("extra/roundpen.json", "/format".into(), json!(2), "upgrade roundpen"),
        (LISTING, "/config".into(), json!({}), "\"w\": the archive has no values"),
        (LISTING, "/config/w/use_pickle".into(), json!(true), "nothing is unpickled"),
        (LISTING, "/config/w/path_name".into(), json!("other"), "lacks data/weights/other"),
        (LISTING, format!("{META}/sizes"), huge.clone(), "more than the 8 bytes"),
        (LISTING, format!("{META}/sizes/0/as_int"), json!(1), "but the graph takes Float [2]"),
        (LISTING, format!("{META}/sizes/0/as_int"), json!(-1), "negative"),
        (LISTING, format!("{META}/storage_offset/as_int"), json!(1), "more than the 8 bytes"),
        (LISTING, META.into(), expanded, "far more than a file"),
    ];
    for (entry, pointer, value, cause) in table {
        let error = format!("{:#}", changed(entry, &pointer, value).unwrap_err());
        assert!(error.contains(cause), "{pointer}: {error}");
    }
}

fn odd_values() -> impl Strategy<Value = Value> {
    let numbers = [0, 1, -1, 3, 255, 1 << 31, 1 << 40, i64::MAX, i64::MIN].map(Value::from);
    let others =
        [json!(null), json!(true), json!(0.5), json!(""), json!("w"), json!([]), json!({})];
    let arguments = [json!({"as_none": true}), json!({"as_ints": [1]}), json!({"as_float": "NaN"})];
    select([&numbers[..], &others, &arguments, &[tensor("x")]].concat())
}

proptest! {
    #![proptest_config(Config {
        cases: 600,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_truncated_file_is_refused(end: Index) {
        let bytes = zipped(&entries());
        prop_assert!(load(&bytes[..end.index(bytes.len())]).is_err());
    }

    #[test]
    fn changed_bytes_are_refused_or_change_nothing(at: Index, run_length in 1..9_usize, byte: u8) {
        let mut bytes = zipped(&entries());
        // The headers lie at both ends, and checksums cover the middle.
        let at = (bytes.len() - 600 + at.index(800)) % bytes.len();
        bytes.iter_mut().skip(at).take(run_length).for_each(|old| *old = byte);
        if let Ok(module) = load(&bytes) {
            prop_assert_eq!(run(&module).unwrap()[0].1.double_value(&[]), 6.5);
        }
    }

    #[test]
    fn a_changed_field_never_panics_or_allocates_much(
        entry in select(vec![GRAPH, GRAPH, LISTING]),
        field: Index,
        value in odd_values(),
    ) {
        let pointers = pointers(&entries()[entry], String::new());
        if let Ok(module) = changed(entry, &pointers[field.index(pointers.len())], value) {
            prop_assert!(module.weights().iter().all(|weight| weight.tensor.numel() <= 2));
            let _ = run(&module);
        }
    }
}
