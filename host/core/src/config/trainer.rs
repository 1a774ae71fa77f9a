//! `[trainer]` and `[checkpoint]`.

use std::fmt;
use std::ops::Not;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::mistake::{Checked, require};
use super::optimizer::one_or_many;
use super::values::{Amount, Seconds, is_default};

/// More than any machine has cores.
const MAX_THREADS: usize = 1024;

/// `[trainer]`: Lightning's names and meanings, and a few of our own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainerConfig {
    /// -1 is unbounded. Unset: 1000, unless `max_steps` or `max_time` ends the run.
    pub max_epochs: Option<i64>,
    /// -1 is unbounded.
    pub max_steps: i64,
    /// Training time over all attempts.
    pub max_time: Option<Seconds>,
    /// Training continues for at least this many epochs, even if a hook asks to stop or `max_time` is
    /// reached. `max_steps` and `max_epochs` still apply.
    pub min_epochs: u64,
    /// Training continues for at least this many steps, even if a hook asks to stop or `max_time` is
    /// reached. `max_steps` and `max_epochs` still apply.
    pub min_steps: u64,
    /// Batches whose gradients are accumulated for one update.
    pub accumulate_grad_batches: u64,
    /// Steps between records of training metrics.
    pub log_every_n_steps: u64,
    /// Training batches between validations, or that share of an epoch.
    pub val_check_interval: Amount,
    /// Validate in every nth epoch only; 0 counts `val_check_interval` across epochs.
    pub check_val_every_n_epoch: u64,
    /// Steps between validations, across epochs, in place of `val_check_interval` and
    /// `check_val_every_n_epoch`.
    pub val_every_n_steps: Option<u64>,
    /// Which weights are tested after training.
    #[serde(skip_serializing_if = "is_default")]
    pub test_weights: TestWeights,
    /// Splits each training batch along dimension 1 into parts of this length.
    pub truncated_bptt_steps: Option<usize>,
    /// The tensors that are split. By default: all that have a dimension 1 longer than 1.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_many")]
    pub truncated_bptt_inputs: Vec<String>,
    /// Whether the model's hidden state goes from each batch to the next of the same pass.
    #[serde(skip_serializing_if = "Not::not")]
    pub carry_state: bool,
    /// Batches of each epoch.
    pub limit_train_batches: Amount,
    /// Batches of each validation set.
    pub limit_val_batches: Amount,
    /// Batches of the test set.
    pub limit_test_batches: Amount,
    /// Batches of each validation set to try before training; -1 is all.
    pub num_sanity_val_steps: i64,
    /// The largest gradient norm, or value; 0 does not clip.
    pub gradient_clip_val: Option<f64>,
    /// What `gradient_clip_val` bounds.
    pub gradient_clip_algorithm: Clipping,
    /// Whether only deterministic kernels may run.
    pub deterministic: bool,
    /// The number format of forward passes.
    pub precision: Precision,
    /// Whether float32 arithmetic on a GPU may use TensorFloat-32. Unset: as in PyTorch, cuDNN may
    /// and matrix products may not.
    pub tf32: Option<bool>,
    /// Whether cuDNN times its algorithms for each new shape, and takes the fastest.
    #[serde(skip_serializing_if = "Not::not")]
    pub cudnn_benchmark: bool,
    /// Whether weights of four dimensions, and so convolutions, have the channels last in memory.
    #[serde(skip_serializing_if = "Not::not")]
    pub channels_last: bool,
    /// Whether each wait of the training thread for a GPU is logged.
    #[serde(skip_serializing_if = "Not::not")]
    pub warn_on_sync: bool,
    /// Ranks on all nodes. Unset: what the launcher says, or one for each GPU, or 1.
    pub ranks: Option<usize>,
    /// Threads for each rank's operators. Unset: the node's cores, shared between its ranks.
    pub threads: Option<usize>,
    /// Where the model runs.
    pub device: Device,
    /// The `torch.distributed` backend.
    #[serde(skip_serializing_if = "Backend::is_auto")]
    pub backend: Backend,
    /// How long ranks wait for a missing one.
    pub timeout: Seconds,
    /// What a NaN or infinite loss or gradient does.
    pub on_non_finite: OnNonFinite,
    /// Whether each rank holds the whole model.
    #[serde(skip_serializing_if = "is_default")]
    pub strategy: Strategy,
    /// Whether ranks divide the optimizers' state between them.
    pub shard_optimizer: bool,
    /// How long the end of a run waits for trackers; after a signal or a failure, 5 s at most.
    pub tracker_wait: Seconds,
}

impl Default for TrainerConfig {
    fn default() -> Self {
        Self {
            max_epochs: None,
            max_steps: -1,
            max_time: None,
            min_epochs: 0,
            min_steps: 0,
            accumulate_grad_batches: 1,
            log_every_n_steps: 50,
            val_check_interval: Amount::ALL,
            check_val_every_n_epoch: 1,
            val_every_n_steps: None,
            test_weights: TestWeights::Last,
            truncated_bptt_steps: None,
            truncated_bptt_inputs: Vec::new(),
            carry_state: false,
            limit_train_batches: Amount::ALL,
            limit_val_batches: Amount::ALL,
            limit_test_batches: Amount::ALL,
            num_sanity_val_steps: 2,
            gradient_clip_val: None,
            gradient_clip_algorithm: Clipping::Norm,
            deterministic: false,
            precision: Precision::Full,
            tf32: None,
            cudnn_benchmark: false,
            channels_last: false,
            warn_on_sync: false,
            ranks: None,
            threads: None,
            device: Device::Auto,
            backend: Backend::Auto,
            timeout: Seconds(Duration::from_secs(600)),
            on_non_finite: OnNonFinite::Fail,
            strategy: Strategy::Ddp,
            shard_optimizer: false,
            tracker_wait: Seconds(Duration::from_secs(20)),
        }
    }
}

impl TrainerConfig {
    /// The last step, if there is one.
    pub fn step_limit(&self) -> Option<u64> {
        u64::try_from(self.max_steps).ok()
    }

    /// The number of epochs, if it is bounded.
    pub fn epoch_limit(&self) -> Option<u64> {
        match self.max_epochs {
            Some(epochs) => u64::try_from(epochs).ok(),
            None => (self.step_limit().is_none() && self.max_time.is_none()).then_some(1000),
        }
    }

    /// Whether outputs of the model can come back to it as inputs.
    pub fn has_hidden_state(&self) -> bool {
        self.truncated_bptt_steps.is_some() || self.carry_state
    }

    /// Whether each rank holds only a shard of the model.
    pub fn is_sharded(&self) -> bool {
        self.strategy == Strategy::Fsdp
    }

    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        for (key, value, meaning) in [
            ("max_steps", self.max_steps, "no limit"),
            ("max_epochs", self.max_epochs.unwrap_or(0), "no limit"),
            ("num_sanity_val_steps", self.num_sanity_val_steps, "every batch"),
        ] {
            require(value >= -1, key, format!("is {value}; give 0 or more, or -1 for {meaning}"))?;
        }
        for (key, is_zero) in [
            ("accumulate_grad_batches", self.accumulate_grad_batches == 0),
            ("log_every_n_steps", self.log_every_n_steps == 0),
            ("val_every_n_steps", self.val_every_n_steps == Some(0)),
            ("truncated_bptt_steps", self.truncated_bptt_steps == Some(0)),
            ("ranks", self.ranks == Some(0)),
            ("threads", self.threads == Some(0)),
            ("timeout", self.timeout.0.is_zero()),
        ] {
            require(!is_zero, key, "is 0; give 1 or more")?;
        }
        let threads = self.threads.unwrap_or(1);
        require(
            threads <= MAX_THREADS,
            "threads",
            format!("is {threads}; the limit is {MAX_THREADS}"),
        )?;
        require(
            !matches!(self.val_check_interval, Amount::Count(0) | Amount::Fraction(0.0)),
            "val_check_interval",
            "is 0; to turn validation off, set limit_val_batches = 0",
        )?;
        require(
            self.check_val_every_n_epoch > 0 || matches!(self.val_check_interval, Amount::Count(_)),
            "check_val_every_n_epoch",
            "is 0, which counts batches across epochs; set val_check_interval to a whole number",
        )?;
        require(
            self.val_every_n_steps.is_none()
                || (self.val_check_interval, self.check_val_every_n_epoch) == (Amount::ALL, 1),
            "val_every_n_steps",
            "takes the place of val_check_interval and check_val_every_n_epoch; remove those",
        )?;
        require(
            self.truncated_bptt_steps.is_none() || self.check_val_every_n_epoch > 0,
            "check_val_every_n_epoch",
            "cannot be 0 with truncated_bptt_steps; use val_every_n_steps",
        )?;
        require(
            self.truncated_bptt_steps.is_some() || self.truncated_bptt_inputs.is_empty(),
            "truncated_bptt_inputs",
            "does nothing without truncated_bptt_steps; set that, or remove it",
        )?;
        require(
            !(self.is_sharded() && self.shard_optimizer),
            "shard_optimizer",
            "is not needed with strategy = \"fsdp\", which shards the optimizer too; remove it",
        )?;
        require(
            !(self.is_sharded() && self.channels_last),
            "channels_last",
            "does not work with strategy = \"fsdp\", whose shards are contiguous; remove it",
        )?;
        require(
            !(self.cudnn_benchmark && self.deterministic),
            "cudnn_benchmark",
            "may choose other algorithms in each run, which deterministic forbids; set one of them",
        )?;
        let clip = self.gradient_clip_val.unwrap_or(0.0);
        require(
            clip.is_finite() && clip >= 0.0,
            "gradient_clip_val",
            format!("is {clip}; give a positive number, or 0 for no clipping"),
        )
    }
}

/// How ranks divide the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// Each holds the whole model.
    #[default]
    Ddp,
    /// Each holds a shard of the parameters, their gradients and the optimizer's state.
    Fsdp,
}

/// Which weights are tested after training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TestWeights {
    /// Those of the last step.
    #[default]
    Last,
    /// Those of the checkpoint that a hook ranks first.
    Best,
}

/// What gradient clipping bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clipping {
    /// The 2-norm of all of an optimizer's gradients.
    Norm,
    /// Each element.
    Value,
}

/// The number format of forward passes. Weights stay as they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", into = "String")]
pub enum Precision {
    /// `"32"` or `"32-true"`.
    Full,
    /// `"bf16-mixed"`.
    Bf16Mixed,
    /// `"16-mixed"`, with a loss scaler.
    F16Mixed,
}

impl TryFrom<toml::Value> for Precision {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value.as_str().map_or_else(|| value.to_string(), str::to_owned).as_str() {
            "32" | "32-true" => Ok(Self::Full),
            "bf16-mixed" => Ok(Self::Bf16Mixed),
            "16-mixed" => Ok(Self::F16Mixed),
            _ => {
                Err(format!("{value} is no precision; give \"32\", \"bf16-mixed\" or \"16-mixed\""))
            }
        }
    }
}

impl From<Precision> for String {
    fn from(precision: Precision) -> Self {
        precision.to_string()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "32",
            Self::Bf16Mixed => "bf16-mixed",
            Self::F16Mixed => "16-mixed",
        })
    }
}

/// Where the model runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    /// A GPU where one is usable, and the CPU elsewhere.
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU, or an error.
    Cuda,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}

/// The `torch.distributed` backend. Naming one makes a process group even for one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// NCCL on GPUs, and Gloo on the CPU.
    Auto,
    /// NCCL, which needs a GPU for each rank.
    Nccl,
    /// Gloo, which goes through host memory and so lets ranks share a GPU.
    Gloo,
}

impl Backend {
    /// Whether the choice is left to the device.
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

/// What a NaN or infinite loss or gradient does, on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnNonFinite {
    /// End the run before a weight changes.
    Fail,
    /// Drop that update and go on.
    Skip,
}
