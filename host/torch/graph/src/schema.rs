//! The part of `torch.export`'s JSON schema, version 8, that running a graph needs.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tch::Kind;

pub const MAJOR_VERSION: u64 = 8;

/// The fields that every version of the schema has.
#[derive(Debug, Deserialize)]
pub struct Versioned {
    pub schema_version: SchemaVersion,
}

#[derive(Debug, Deserialize)]
pub struct SchemaVersion {
    pub major: u64,
}

#[derive(Debug, Deserialize)]
pub struct ExportedProgram {
    pub schema_version: SchemaVersion,
    pub graph_module: GraphModule,
    pub range_constraints: HashMap<String, Range>,
    /// Python expressions such as `L['x'].size()[1] > 16`.
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Range {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

impl Range {
    /// The range of a size, if its formula is a lone symbol.
    pub fn of<'a>(formula: &str, ranges: &'a HashMap<String, Self>) -> Option<&'a Self> {
        ranges.get(formula.strip_prefix("Symbol('")?.split('\'').next()?)
    }
}

#[derive(Debug, Deserialize)]
pub struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCall>,
}

#[derive(Debug, Deserialize)]
pub struct ModuleCall {
    pub signature: Option<CallSignature>,
}

/// The nesting of the Python arguments and result, each as a JSON text.
#[derive(Debug, Deserialize)]
pub struct CallSignature {
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
}

#[derive(Debug, Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
}

impl Node {
    pub fn input(&self, name: &str) -> Option<&Argument> {
        self.inputs.iter().find(|input| input.name == name).map(|input| &input.arg)
    }

    /// The operator as PyTorch prints it: `aten.add.Tensor`.
    pub fn operator(&self) -> &str {
        self.target.strip_prefix("torch.ops.").unwrap_or(&self.target)
    }

    /// The operator, and the line of the model's source that called it.
    pub fn call_site(&self) -> String {
        let lines: Vec<&str> = self.metadata.stack_trace.lines().map(str::trim).collect();
        let frames = || (0..lines.len()).rev().filter(|&i| lines[i].starts_with("File \""));
        let own = |&i: &usize| !lines[i].contains("/torch/") && !lines[i].contains("\"<");
        let Some(frame) = frames().find(own).or_else(|| frames().next()) else {
            return self.operator().to_owned();
        };
        let source = lines[frame].replacen("File \"", "", 1).replacen("\", line ", ":", 1);
        let code = lines.get(frame + 1).filter(|line| !line.starts_with("File \""));
        let code = code.map(|code| format!(" (`{code}`)")).unwrap_or_default();
        format!("{} at {source}{code}", self.operator())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub stack_trace: String,
}

#[derive(Debug, Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

/// An argument of a node. The items of a list are arguments too.
#[derive(Debug, Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor", deserialize_with = "name")]
    Tensor(String),
    /// A number that is computed as the graph runs.
    #[serde(rename = "as_name")]
    Symbol(String),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_float")]
    Float(Real),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_complex")]
    Complex { real: Real, imag: Real },
    #[serde(rename = "as_string")]
    String(String),
    #[serde(rename = "as_scalar_type")]
    ScalarType(ScalarType),
    #[serde(rename = "as_memory_format")]
    MemoryFormat(u8),
    #[serde(rename = "as_layout")]
    Layout(u8),
    #[serde(rename = "as_device")]
    Device(IgnoredAny),
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Graph> },
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool")]
    #[serde(alias = "as_optional_tensor")]
    Union(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    #[serde(alias = "as_optional_tensors")]
    Unions(Vec<Argument>),
    #[serde(rename = "as_tensors", deserialize_with = "tensors")]
    Tensors(Vec<Argument>),
    #[serde(rename = "as_ints", alias = "as_floats", alias = "as_bools")]
    #[serde(deserialize_with = "literals")]
    Numbers(Vec<Argument>),
    #[serde(rename = "as_strings", deserialize_with = "strings")]
    Strings(Vec<Argument>),
    /// What only Python or a special operator can take.
    #[serde(rename = "as_custom_obj", alias = "as_operator", alias = "as_nested_tensors")]
    #[serde(alias = "as_int_lists", alias = "as_float_lists", alias = "as_string_to_argument")]
    Foreign(IgnoredAny),
}

impl Argument {
    /// The argument without any union around it.
    pub fn plain(&self) -> &Self {
        if let Self::Union(inner) = self { inner.plain() } else { self }
    }

    pub fn items(&self) -> Option<&[Self]> {
        match self {
            Self::Unions(list) | Self::Tensors(list) => Some(list),
            Self::Numbers(list) | Self::Strings(list) => Some(list),
            _ => None,
        }
    }

    /// A list's items, or else the argument itself.
    pub fn flat(&self) -> impl Iterator<Item = &Self> {
        self.items().unwrap_or(std::slice::from_ref(self)).iter().map(Self::plain)
    }
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

fn name<'de, D: serde::Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(Name::deserialize(from)?.name)
}

fn tensors<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<Argument>, D::Error> {
    Ok(Vec::<Name>::deserialize(from)?.into_iter().map(|n| Argument::Tensor(n.name)).collect())
}

fn strings<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<Argument>, D::Error> {
    Ok(Vec::deserialize(from)?.into_iter().map(Argument::String).collect())
}

fn literals<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<Argument>, D::Error> {
    let literal = |value: serde_json::Value| match (value.as_bool(), value.as_i64()) {
        (Some(flag), _) => Ok(Argument::Bool(flag)),
        (_, Some(int)) => Ok(Argument::Int(int)),
        _ => Real::try_from(value).map(Argument::Float).map_err(serde::de::Error::custom),
    };
    Vec::deserialize(from)?.into_iter().map(literal).collect()
}

/// A float, which is a string where it is not finite.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub struct Real(pub f64);

impl TryFrom<serde_json::Value> for Real {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let real = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        real.map(Self).ok_or_else(|| format!("{value} is not a number"))
    }
}

/// An element type, in the schema's own numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct ScalarType(u8);

impl ScalarType {
    /// Its number in libtorch.
    pub fn code(self) -> Result<i8> {
        Ok(match self.0 {
            n @ 1..=12 => n as i8 - 1,
            13 => 15,
            28 => 27,
            29 => 24,
            30 => 23,
            31 => 26,
            32 => 25,
            33 => 44,
            34 => 28,
            35 => 29,
            n => bail!("element type {n} is unknown"),
        })
    }

    pub fn kind(self) -> Result<Kind> {
        Ok(match self.0 {
            1 => Kind::Uint8,
            2 => Kind::Int8,
            3 => Kind::Int16,
            4 => Kind::Int,
            5 => Kind::Int64,
            6 => Kind::Half,
            7 => Kind::Float,
            8 => Kind::Double,
            10 => Kind::ComplexFloat,
            11 => Kind::ComplexDouble,
            12 => Kind::Bool,
            13 => Kind::BFloat16,
            n => {
                bail!("element type {n} is not supported; use float32, bfloat16, int64 or the like")
            }
        })
    }
}

#[derive(Debug, Deserialize)]
pub struct TensorMeta {
    pub dtype: ScalarType,
    pub sizes: Vec<SymInt>,
    pub strides: Vec<SymInt>,
    pub storage_offset: SymInt,
    pub requires_grad: bool,
}

#[derive(Debug, Deserialize)]
pub enum SymInt {
    #[serde(rename = "as_int")]
    Int(i64),
    /// A SymPy expression such as `Symbol('s77', positive=True, integer=True)`.
    #[serde(rename = "as_expr")]
    Expression { expr_str: String },
}

#[derive(Debug, Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    UserInput(IgnoredAny),
    ConstantInput(IgnoredAny),
    Parameter { parameter_name: String },
    Buffer { buffer_name: String, persistent: bool },
    TensorConstant { tensor_constant_name: String },
    CustomObj { custom_obj_name: String },
    Token(IgnoredAny),
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputSpec {
    #[serde(alias = "loss_output")]
    UserOutput(IgnoredAny),
    #[serde(rename = "buffer_mutation", alias = "parameter_mutation")]
    Mutation {
        #[serde(rename = "buffer_name", alias = "parameter_name")]
        name: String,
    },
    #[serde(rename = "user_input_mutation", alias = "token")]
    #[serde(alias = "gradient_to_parameter", alias = "gradient_to_user_input")]
    Other(IgnoredAny),
}

/// The listing of a folder of weights or constants.
#[derive(Debug, Default, Deserialize)]
pub struct Payloads {
    pub config: BTreeMap<String, Payload>,
}

#[derive(Debug, Deserialize)]
pub struct Payload {
    pub path_name: String,
    pub is_param: bool,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}
