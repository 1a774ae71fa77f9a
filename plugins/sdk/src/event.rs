//! What a hook can read and ask for during an event.

use crate::bindings::roundpen::plugin::events::{TensorInfo, TensorSlice};
use crate::{Context, Error, On, Request, Result, host};

/// A family of tensors. Reading any needs `grant = { tensors = true }`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// This rank's part of the latest batch.
    Input,
    /// What the model returned for it.
    Output,
    /// The model's weights.
    Weight,
    /// Their gradients, during `before-update` alone.
    Gradient,
}

impl Family {
    /// Its name in the plugin contract.
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Weight => "weight",
            Self::Gradient => "gradient",
        }
    }
}

/// Some or all of a tensor's elements.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tensor {
    /// PyTorch's name for the stored type, such as `float32` or `uint8`.
    pub dtype: String,
    /// The shape of the whole tensor.
    pub shape: Vec<u64>,
    /// The elements asked for, in row-major order.
    pub values: Vec<f64>,
}

/// One moment in the run. It lasts for one call of [`Hook::on_event`](crate::Hook::on_event).
pub struct Event<'a> {
    kind: On,
    inner: &'a host::events::Event,
}

impl<'a> Event<'a> {
    /// Asks the host which event this is, unless that is `known`.
    pub(crate) fn new(inner: &'a host::events::Event, known: Option<On>) -> Result<Self> {
        let kind = known.or_else(|| On::from_name(&inner.name()));
        let kind = kind.with_context(|| format!("unknown event \"{}\"", inner.name()))?;
        Ok(Self { kind, inner })
    }

    /// Which event this is.
    pub fn kind(&self) -> On {
        self.kind
    }

    /// Updates so far. During `before-update` the coming one is not yet counted.
    pub fn step(&self) -> u64 {
        self.inner.step()
    }

    /// The current epoch, from 0.
    pub fn epoch(&self) -> u64 {
        self.inner.epoch()
    }

    /// A counter: `step`, `epoch`, `validations`, or
    /// `{batches,scheduler-steps}.{epoch,total}.{ready,started,processed,completed}`.
    pub fn progress(&self, counter: &str) -> Option<u64> {
        self.inner.progress(counter)
    }

    /// The batch's number from 0: in its epoch, or in its evaluation set.
    pub fn batch(&self) -> Option<u64> {
        self.number("batch")
    }

    /// The number from 0 of the batch's part, where batches are split along time.
    pub fn split(&self) -> Option<u64> {
        self.number("split")
    }

    /// Whether this validation is the sanity pass, whose metrics count for nothing.
    pub fn is_sanity(&self) -> bool {
        self.number("sanity") == Some(1)
    }

    /// The checkpoint saved or loaded. In an event that allows `keep`, it is the name under which
    /// the current weights would be saved.
    pub fn checkpoint(&self) -> Option<String> {
        self.text("checkpoint")
    }

    /// A number that only some events have: `batch`, `split`, `sanity`, and the positions in the run file
    /// of `set` and `optimizer`.
    pub fn number(&self, key: &str) -> Option<u64> {
        self.inner.number(key)
    }

    /// A text that only some events have: `checkpoint`, `error`, and the names of `set` and
    /// `optimizer`.
    pub fn text(&self, key: &str) -> Option<String> {
        self.inner.text(key)
    }

    /// The latest value of a metric, the same on every rank.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.inner.metric(name)
    }

    /// Like [`Event::metric`], but a missing one is an error that lists those there are.
    pub fn require_metric(&self, name: &str) -> Result<f64> {
        self.metric(name).with_context(|| {
            let names: Vec<String> = self.metrics().into_iter().map(|(name, _)| name).collect();
            let names = if names.is_empty() { "none yet".into() } else { names.join(", ") };
            format!("no metric \"{name}\"; this run has {names}")
        })
    }

    /// The latest value of every metric.
    pub fn metrics(&self) -> Vec<(String, f64)> {
        self.inner.metrics()
    }

    /// One value of the coming update for each parameter group by name: `lr`, `momentum` or
    /// `weight_decay`.
    pub fn rates(&self, key: &str) -> Vec<(String, f64)> {
        self.inner.rates(key)
    }

    /// The 2-norm of all reduced gradients before clipping, during `before-update` alone. It needs
    /// no grant, and may wait for the device.
    pub fn gradient_norm(&self) -> Result<Option<f64>> {
        self.inner.gradient_norm().map_err(Error::msg)
    }

    /// The name and shape of each tensor in one family.
    pub fn shapes(&self, family: Family) -> Result<Vec<(String, Vec<u64>)>> {
        let tensors = self.inner.tensors(family.name()).map_err(Error::msg)?;
        Ok(tensors.into_iter().map(|TensorInfo { name, shape }| (name, shape)).collect())
    }

    /// A whole tensor, at 8 bytes an element. Read a large one with [`Event::tensor_part`].
    pub fn tensor(&self, family: Family, name: &str) -> Result<Tensor> {
        self.tensor_part(family, name, 0, u64::MAX)
    }

    /// Up to `count` elements from element `first`, in row-major order; fewer at the tensor's end.
    pub fn tensor_part(
        &self,
        family: Family,
        name: &str,
        first: u64,
        count: u64,
    ) -> Result<Tensor> {
        let TensorSlice { dtype, shape, values } =
            self.inner.read_tensor(family.name(), name, first, count).map_err(Error::msg)?;
        Ok(Tensor { dtype, shape, values })
    }

    /// Asks the host for something that the subscription declared. [`Request::Report`],
    /// [`Request::Keep`], [`Request::Freeze`] and [`Request::Sum`] have methods of their own instead.
    pub fn request(&self, request: Request) {
        self.inner.request(request.name());
    }

    /// Reports a metric of the hook's own, which becomes the mean over the ranks that report it.
    /// The subscription must declare [`Request::Report`].
    pub fn report(&self, name: &str, value: f64) {
        self.report_weighted(name, value, 1.0);
    }

    /// Like [`Event::report`], for a weighted mean.
    pub fn report_weighted(&self, name: &str, value: f64, weight: f64) {
        self.inner.report(name, value, weight);
    }

    /// Names the checkpoints to protect from deletion, in place of the earlier list. If the list
    /// has [`Event::checkpoint`], the host saves the current weights under that name. The
    /// subscription must declare [`Request::Keep`].
    pub fn keep(&self, checkpoints: &[String]) {
        self.inner.keep(checkpoints);
    }

    /// Freezes a parameter group from the next step that begins, and leaves its optimizer's state as
    /// it is. The subscription must declare [`Request::Freeze`].
    pub fn freeze(&self, group: &str) {
        self.inner.set_frozen(group, true);
    }

    /// Lets a frozen group train again. The subscription must declare [`Request::Freeze`].
    pub fn unfreeze(&self, group: &str) {
        self.inner.set_frozen(group, false);
    }

    /// The groups that hooks have frozen.
    pub fn frozen_groups(&self) -> Vec<String> {
        self.inner.frozen_groups()
    }

    /// Adds `values`, element by element, to the array `name` on this rank. Any event may.
    pub fn add_to_sum(&self, name: &str, values: &[f64]) {
        self.inner.add_to_sum(name, values);
    }

    /// The sum of what all ranks have added to `name` since the last event that declared
    /// [`Request::Sum`], or `None` if they added nothing. This event must declare it too.
    pub fn sum(&self, name: &str) -> Option<Vec<f64>> {
        self.inner.sum(name)
    }

    /// The path and the size of each file in a saved checkpoint; none on ranks other than the main one.
    /// It needs `grant = { checkpoints = true }`.
    pub fn checkpoint_files(&self, checkpoint: &str) -> Result<Vec<(String, u64)>> {
        self.inner.checkpoint_files(checkpoint).map_err(Error::msg)
    }

    /// Up to `count` bytes of such a file from `offset`; fewer at its end.
    pub fn read_checkpoint(
        &self,
        checkpoint: &str,
        file: &str,
        offset: u64,
        count: u64,
    ) -> Result<Vec<u8>> {
        self.inner.read_checkpoint(checkpoint, file, offset, count).map_err(Error::msg)
    }
}
