//! Events that a test makes up.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::calls::slice;
use super::calls::system::check_grant;
use crate::bindings::roundpen::plugin::events::{TensorInfo, TensorSlice};
use crate::{Family, On, Request};

/// An event for [`FakeHook::send`](super::FakeHook::send).
#[derive(Clone, Debug)]
#[must_use]
pub struct FakeEvent {
    pub(super) kind: On,
    numbers: BTreeMap<String, u64>,
    texts: BTreeMap<String, String>,
    metrics: BTreeMap<String, f64>,
    lr: f64,
    gradient_norm: Option<f64>,
    tensors: Vec<(Family, String, TensorSlice)>,
    frozen: Vec<String>,
    sums: BTreeMap<String, Vec<f64>>,
    checkpoint_files: BTreeMap<String, Vec<u8>>,
}

impl FakeEvent {
    /// An event at `step`, with no metrics.
    pub fn new(kind: On, step: u64) -> Self {
        Self {
            kind,
            numbers: [("step".into(), step), ("epoch".into(), 0)].into(),
            texts: BTreeMap::new(),
            metrics: BTreeMap::new(),
            lr: 0.1,
            gradient_norm: None,
            tensors: Vec::new(),
            frozen: Vec::new(),
            sums: BTreeMap::new(),
            checkpoint_files: BTreeMap::new(),
        }
    }

    /// Sets a counter or a number, such as `epoch`, `batch` or `sanity`.
    pub fn number(mut self, key: &str, value: u64) -> Self {
        self.numbers.insert(key.into(), value);
        self
    }

    /// Sets a text, such as `checkpoint`.
    pub fn text(mut self, key: &str, value: &str) -> Self {
        self.texts.insert(key.into(), value.into());
        self
    }

    /// Sets a metric.
    pub fn metric(mut self, name: &str, value: f64) -> Self {
        self.metrics.insert(name.into(), value);
        self
    }

    /// Sets the learning rate of the one parameter group.
    pub fn lr(self, lr: f64) -> Self {
        Self { lr, ..self }
    }

    /// Sets the gradients' norm.
    pub fn gradient_norm(self, norm: f64) -> Self {
        Self { gradient_norm: Some(norm), ..self }
    }

    /// Marks a parameter group as frozen.
    pub fn frozen(mut self, group: &str) -> Self {
        self.frozen.push(group.into());
        self
    }

    /// Sets what all ranks have added to the array `name`.
    pub fn sum(mut self, name: &str, values: &[f64]) -> Self {
        self.sums.insert(name.into(), values.into());
        self
    }

    /// Adds a file to the checkpoint that the text `checkpoint` names.
    pub fn checkpoint_file(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.checkpoint_files.insert(path.into(), content.into());
        self
    }

    /// Adds a `float32` tensor.
    pub fn tensor(mut self, family: Family, name: &str, shape: &[u64], values: &[f64]) -> Self {
        let tensor =
            TensorSlice { dtype: "float32".into(), shape: shape.into(), values: values.into() };
        self.tensors.push((family, name.into(), tensor));
        self
    }
}

/// What a hook asked for during one event.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// Each request once, [`Request::Report`] and [`Request::Keep`] included.
    pub requests: Vec<Request>,
    /// Each reported metric: its name, value and weight.
    pub reports: Vec<(String, f64, f64)>,
    /// The checkpoints to protect from deletion.
    pub keep: Option<Vec<String>>,
    /// Each group that is to be frozen, or to train.
    pub frozen: BTreeMap<String, bool>,
    /// What was added to each array.
    pub added: BTreeMap<String, Vec<f64>>,
}

/// An event while a hook has it, in the shape of the generated bindings.
pub struct Delivered {
    pub(super) event: FakeEvent,
    pub(super) outcome: RefCell<Outcome>,
}

impl Delivered {
    pub fn name(&self) -> String {
        self.event.kind.name().into()
    }

    pub fn step(&self) -> u64 {
        self.event.numbers["step"]
    }

    pub fn epoch(&self) -> u64 {
        self.event.numbers["epoch"]
    }

    pub fn progress(&self, counter: &str) -> Option<u64> {
        self.number(counter)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.event.numbers.get(key).copied()
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.event.texts.get(key).cloned()
    }

    pub fn metric(&self, name: &str) -> Option<f64> {
        self.event.metrics.get(name).copied()
    }

    pub fn metrics(&self) -> Vec<(String, f64)> {
        self.event.metrics.clone().into_iter().collect()
    }

    pub fn rates(&self, key: &str) -> Vec<(String, f64)> {
        Vec::from_iter((key == "lr").then(|| ("default".into(), self.event.lr)))
    }

    pub fn gradient_norm(&self) -> Result<Option<f64>, String> {
        Ok(self.event.gradient_norm)
    }

    pub fn tensors(&self, family: &str) -> Result<Vec<TensorInfo>, String> {
        check_grant("tensors", "")?;
        let found = self.event.tensors.iter().filter(|(own, ..)| own.name() == family);
        Ok(found
            .map(|(_, name, t)| TensorInfo { name: name.clone(), shape: t.shape.clone() })
            .collect())
    }

    pub fn read_tensor(
        &self,
        family: &str,
        name: &str,
        first: u64,
        count: u64,
    ) -> Result<TensorSlice, String> {
        check_grant("tensors", "")?;
        let found = self.event.tensors.iter().find(|own| own.0.name() == family && own.1 == name);
        let (.., whole) = found.ok_or_else(|| format!("no {family} \"{name}\""))?;
        let values = whole.values.iter().skip(first as usize).take(count as usize);
        Ok(TensorSlice { values: values.copied().collect(), ..whole.clone() })
    }

    pub fn request(&self, name: &str) {
        let requests = &mut self.outcome.borrow_mut().requests;
        let new = Request::from_name(name).filter(|request| !requests.contains(request));
        requests.extend(new);
    }

    pub fn report(&self, name: &str, value: f64, weight: f64) {
        self.request("report");
        self.outcome.borrow_mut().reports.push((name.into(), value, weight));
    }

    pub fn keep(&self, checkpoints: &[String]) {
        self.request("keep");
        self.outcome.borrow_mut().keep = Some(checkpoints.into());
    }

    pub fn set_frozen(&self, group: &str, frozen: bool) {
        self.request("freeze");
        self.outcome.borrow_mut().frozen.insert(group.into(), frozen);
    }

    pub fn frozen_groups(&self) -> Vec<String> {
        self.event.frozen.clone()
    }

    pub fn add_to_sum(&self, name: &str, values: &[f64]) {
        let added = &mut self.outcome.borrow_mut().added;
        let sum = added.entry(name.into()).or_insert_with(|| vec![0.0; values.len()]);
        assert_eq!(sum.len(), values.len(), "the sum \"{name}\" has another length");
        sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }

    pub fn sum(&self, name: &str) -> Option<Vec<f64>> {
        self.request("sum");
        self.event.sums.get(name).cloned()
    }

    pub fn checkpoint_files(&self, checkpoint: &str) -> Result<Vec<(String, u64)>, String> {
        check_grant("checkpoints", "")?;
        if self.text("checkpoint").is_none_or(|own| own != checkpoint) {
            return Err(format!("cannot open the checkpoint {checkpoint}"));
        }
        let files = self.event.checkpoint_files.iter();
        Ok(files.map(|(path, content)| (path.clone(), content.len() as u64)).collect())
    }

    pub fn read_checkpoint(
        &self,
        checkpoint: &str,
        file: &str,
        offset: u64,
        count: u64,
    ) -> Result<Vec<u8>, String> {
        self.checkpoint_files(checkpoint)?;
        let content = self.event.checkpoint_files.get(file).ok_or(format!("cannot open {file}"))?;
        Ok(slice(content, offset, count))
    }
}
