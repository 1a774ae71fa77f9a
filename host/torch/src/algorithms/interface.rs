//! What an algorithm does, and what it gets for an update.

use anyhow::Result;
use roundpen_core::config::{Checked, require};
use roundpen_core::metrics::Metrics;
use tch::Tensor;

/// An algorithm with its arguments. Its fields are the run file's keys, with torch's defaults.
pub(crate) trait Algorithm {
    /// Finds a value that is wrong although its type is right, [`Algorithm::rates`] apart.
    fn check(&self) -> Checked;

    /// The arguments that schedulers can change, as the run file gives them.
    fn rates(&self) -> Rates;

    /// torch's names for the tensors that it may keep for each parameter. They begin as zeros.
    fn state_names(&self) -> &'static [&'static str];

    /// How many of [`Algorithm::state_names`], from the first, an update needs.
    fn state_count(&self, _rates: Rates) -> usize {
        self.state_names().len()
    }

    /// Whether it keeps [`Slot::step`].
    fn counts_steps(&self) -> bool {
        false
    }

    /// Whether it works on whole matrices, and so on no other parameter and on no shard.
    fn needs_matrices(&self) -> bool {
        false
    }

    /// Makes one update, without waiting for the device.
    fn update(&self, update: &Update<'_>) -> Result<()>;
}

/// The arguments that schedulers can change.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rates {
    pub lr: f64,
    /// Or Adam's first beta.
    pub momentum: f64,
    pub weight_decay: f64,
}

impl Rates {
    pub(super) fn named(&mut self) -> [(&'static str, &mut f64); 3] {
        let Self { lr, momentum, weight_decay } = self;
        [("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)]
    }

    pub fn values(mut self) -> Metrics {
        self.named().map(|(name, value)| (name.into(), *value)).into()
    }

    pub fn update_from(&mut self, values: &Metrics) {
        for (name, own) in self.named() {
            *own = values.get(name).copied().unwrap_or(*own);
        }
    }
}

/// One update of parameters that share their group and their type.
pub(crate) struct Update<'a> {
    pub slots: Vec<Slot<'a>>,
    pub rates: Rates,
    /// Whether their state is new.
    pub is_first: bool,
    /// What the gradients are yet to be divided by.
    pub divisor: Option<&'a Tensor>,
    /// 1 if the update must be skipped, and otherwise 0. It stays on the device.
    pub found_inf: &'a Tensor,
}

/// A parameter. Its gradient and its state are dense, and laid out like it.
pub(crate) struct Slot<'a> {
    pub parameter: &'a Tensor,
    pub gradient: &'a Tensor,
    /// Its count of updates.
    pub step: &'a Tensor,
    pub state: &'a [Tensor],
}

pub(super) fn not_negative(key: &str, value: f64) -> Checked {
    require(value.is_finite() && value >= 0.0, key, format!("is {value}; give 0 or more"))
}
