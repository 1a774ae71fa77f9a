//! `[model]` and `[fsdp]`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use roundpen_core::config::{Arguments, Checked, Factory, one_or_many, require, within};

/// Limits of the built-in model, which with AdamW takes 16 bytes a weight.
const MAX_LAYERS: usize = 1000;
const MAX_WEIGHTS: usize = 1_000_000_000;

/// `[model]`: an exported file, a module in Python, or the built-in MLP.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    /// A `torch.export` archive.
    pub file: Option<PathBuf>,
    /// The built-in model.
    pub mlp: Option<MlpConfig>,
    /// A Python function that makes an `nn.Module`.
    pub python: Option<Factory>,
    /// Its keyword arguments.
    pub args: Option<Arguments>,
    /// Whether a model in Python goes through `torch.compile`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub compile: bool,
    /// Starting weights: a safetensors file, the index of several, or a folder with either.
    pub weights: Option<PathBuf>,
    /// Whether `weights` may lack trained parameters and hold tensors that the model lacks.
    pub partial_weights: bool,
    /// Patterns of the parameters that do not train.
    #[serde(deserialize_with = "one_or_many")]
    pub freeze: Vec<String>,
    /// Whether `model.safetensors` leaves out the frozen tensors.
    pub save_trained_only: bool,
}

impl ModelConfig {
    /// Each file that it names, with its key.
    pub fn files(&mut self) -> Vec<(String, &mut PathBuf)> {
        let script = self.python.as_mut().and_then(Factory::file);
        let named =
            [("file", self.file.as_mut()), ("python", script), ("weights", self.weights.as_mut())];
        named.into_iter().filter_map(|(key, path)| Some((key.into(), path?))).collect()
    }

    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        let given = [self.file.is_some(), self.python.is_some(), self.mlp.is_some()];
        require(
            given.into_iter().filter(|&is_given| is_given).count() == 1,
            "",
            "needs one of file = \"model.pt2\", python = \"net.py:make_model\" and \
             mlp = { hidden = [128] }",
        )?;
        Factory::check(self.python.as_ref(), self.args.as_ref())?;
        require(!self.compile || self.python.is_some(), "compile", "is for models in Python")?;
        let Some(MlpConfig { hidden, dropout }) = &self.mlp else { return Ok(()) };
        require(!hidden.contains(&0), "mlp.hidden", "has a layer of 0 units; give 1 or more")?;
        let problem = format!("has {} layers; the limit is {MAX_LAYERS}", hidden.len());
        require(hidden.len() <= MAX_LAYERS, "mlp.hidden", problem)?;
        within("mlp.hidden", check_size(hidden))?;
        let problem = format!("is {dropout}; give a probability from 0 to below 1");
        require((0.0..1.0).contains(dropout), "mlp.dropout", problem)
    }
}

/// Refuses a built-in model that is too large, given the `widths` of its layers.
pub(crate) fn check_size(widths: &[usize]) -> Checked {
    let layers = widths.windows(2).map(|pair| pair[0].saturating_mul(pair[1]));
    let count = layers.fold(0, usize::saturating_add);
    let problem =
        format!("makes {count} weights, and the limit is {MAX_WEIGHTS}; give fewer units");
    require(count <= MAX_WEIGHTS, "", problem)
}

/// The built-in multilayer perceptron.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MlpConfig {
    /// The width of each hidden layer.
    pub hidden: Vec<usize>,
    /// The probability of dropping a hidden unit.
    pub dropout: f64,
}

impl Default for MlpConfig {
    fn default() -> Self {
        Self { hidden: vec![128], dropout: 0.0 }
    }
}

/// `[fsdp]`: how `trainer.strategy = "fsdp"` shards a model. Python applies it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FsdpConfig {
    /// Patterns of the modules that are gathered one at a time. By default: the model's blocks.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_many")]
    pub units: Vec<String>,
    /// Patterns of the modules whose activations are computed again in the backward pass.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_many")]
    pub activation_checkpointing: Vec<String>,
    /// Whether each node holds a whole copy of the model, in shards.
    pub within_node: bool,
    /// How many neighbouring ranks hold one copy. By default: all.
    pub shard_ranks: Option<usize>,
    /// The type in which parameters are gathered and used. By default: their own.
    pub param_dtype: Option<Half>,
    /// Whether a unit's parameters are freed between its forward and its backward pass.
    pub reshard_after_forward: Option<bool>,
}

/// A floating-point type of 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Half {
    Bfloat16,
    Float16,
}

impl FsdpConfig {
    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        require(self.shard_ranks != Some(0), "shard_ranks", "is 0; give 1 or more")?;
        let is_twice = self.within_node && self.shard_ranks.is_some();
        require(!is_twice, "shard_ranks", "says what within_node says too; keep one")
    }
}
