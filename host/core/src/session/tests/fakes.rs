//! Ranks, data, a model and schedulers that take microseconds.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::array::{Array, DType, NamedArrays};
use crate::data::{Batch, Dataset, Draw, Field, Outputs, Staged, Statistic};
use crate::engine::{
    Capture, Engine, Health, ParameterGroup, Rider, Snapshot, TensorKind, Tensors, Turn,
};
use crate::metrics::Sums;
use crate::plugin::{Plan, Scheduler};
use crate::random::Random;
use crate::ranks::Ranks;

/// One of several ranks in this process. A missing answer is an error, so no test can hang.
pub struct Thread {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
}

impl Thread {
    pub fn group(count: usize) -> Vec<Self> {
        let mut ranks: Vec<_> =
            (0..count).map(|rank| Self { rank, to: vec![], from: Mutex::default() }).collect();
        for sender in 0..count {
            for receiver in 0..count {
                let (to, from) = channel();
                ranks[sender].to.push(to);
                ranks[receiver].from.get_mut().unwrap().push(from);
            }
        }
        ranks
    }
}

impl Ranks for Thread {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.to.len()
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.to.iter().try_for_each(|to| to.send(message.into()))?;
        let from = self.from.lock().unwrap();
        from.iter()
            .map(|from| from.recv_timeout(Duration::from_secs(60)).context("a rank is gone"))
            .collect()
    }

    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        Ok(self.all_gather(&message)?.swap_remove(0))
    }
}

/// Row `i` is the number `i`.
pub struct Numbers(pub usize);

pub fn batch_of(values: impl IntoIterator<Item = usize>) -> Batch {
    let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
    let x = Array::from_i64(vec![values.len()], &values).unwrap();
    Batch { tensors: vec![("x".into(), x)], rows: values.len() }
}

impl Dataset for Numbers {
    fn fields(&self) -> &[Field] {
        &[]
    }

    fn rows(&self) -> usize {
        self.0
    }

    fn fetch(&self, indices: &[usize], _: Draw) -> Result<Batch> {
        Ok(batch_of(indices.iter().copied()))
    }
}

/// Fits one weight to the mean of its rows with momentum, under noise that stands for dropout.
pub struct Line {
    pub ranks: Arc<dyn Ranks>,
    pub asynchronous: bool,
    /// The validation loss after each number of passes; without it, the mean of the rows.
    pub scripted: Vec<f64>,
    pub weight: f64,
    /// The rows it has trained on.
    pub seen: Vec<usize>,
    /// Each update's rate, and the rows it covered over all ranks.
    pub updates: Vec<(f64, f64)>,
    /// How often the loop asked for a number that a GPU would have to wait for.
    pub waits: usize,
    velocity: f64,
    gradient: (f64, f64),
    rider: Rider,
    passes: usize,
    training: Sums,
    evaluation: Sums,
}

impl Line {
    pub fn new(ranks: Arc<dyn Ranks>) -> Self {
        Self {
            ranks,
            asynchronous: false,
            scripted: vec![],
            weight: 0.0,
            seen: vec![],
            updates: vec![],
            waits: 0,
            velocity: 0.0,
            gradient: (0.0, 0.0),
            rider: Rider::default(),
            passes: 0,
            training: Sums::default(),
            evaluation: Sums::default(),
        }
    }
}

fn rows(batch: &Batch) -> Vec<f64> {
    batch.get("x").map(Array::to_f64).unwrap_or_default()
}

fn scalar(name: &str, value: f64) -> NamedArrays {
    vec![(name.into(), Array::new(DType::F64, vec![], value.to_le_bytes().into()).unwrap())]
}

impl Outputs for Line {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        self.copy(name).map(|array| (array.dtype(), array.shape().to_vec()))
    }

    fn copy(&self, name: &str) -> Result<Array> {
        self.read(TensorKind::Output, name)
    }

    fn summarize(&self, name: &str, _: usize, _: Statistic, _: &[usize]) -> Result<Vec<f64>> {
        bail!("{name} holds no logits")
    }
}

impl Tensors for Line {
    fn list(&self, _: TensorKind) -> Vec<(String, Vec<usize>)> {
        vec![]
    }

    fn read(&self, _: TensorKind, name: &str) -> Result<Array> {
        bail!("no tensor {name}")
    }

    fn gradient_norm(&self) -> Result<Option<f64>> {
        Ok(None)
    }
}

impl Engine for Line {
    fn groups(&self) -> Vec<ParameterGroup> {
        vec![ParameterGroup {
            name: "all".into(),
            optimizer: 0,
            values: [("lr".into(), 0.5)].into(),
        }]
    }

    fn identity(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    fn is_asynchronous(&self) -> bool {
        self.asynchronous
    }

    fn forward(&mut self, turn: Turn, Staged { batch, .. }: Staged) -> Result<()> {
        let mut noise = Random::new("noise", &[turn.seed]);
        for x in rows(&batch) {
            let error = self.weight - x + noise.uniform();
            self.gradient = (self.gradient.0 + error, self.gradient.1 + 1.0);
            self.training.add("loss", error * error, 1.0);
            self.training.add("x", x, 1.0);
            self.seen.push(x as usize);
        }
        Ok(())
    }

    fn backward(&mut self, rider: Option<&Rider>) -> Result<()> {
        self.rider = rider.copied().unwrap_or_default();
        Ok(())
    }

    fn reduce(&mut self, _: usize, rider: Option<&Rider>) -> Result<Rider> {
        let own = serde_json::to_vec(&(self.gradient, rider.unwrap_or(&self.rider)))?;
        let mut sum = Rider::default();
        self.gradient = (0.0, 0.0);
        for message in self.ranks.all_gather(&own)? {
            let ((total, rows), rider): ((f64, f64), Rider) = serde_json::from_slice(&message)?;
            self.gradient = (self.gradient.0 + total, self.gradient.1 + rows);
            sum.iter_mut().zip(rider).for_each(|(sum, value)| *sum += value);
        }
        Ok(sum)
    }

    fn health(&mut self, _: usize, wait: bool) -> Result<Health> {
        self.waits += usize::from(wait);
        Ok(Health::Sound)
    }

    fn update(&mut self, optimizer: usize, groups: &[ParameterGroup]) -> Result<()> {
        let lr = groups[0].values["lr"];
        self.velocity = 0.5 * self.velocity + self.gradient.0 / self.gradient.1;
        self.weight -= lr * self.velocity;
        self.updates.push((lr, self.gradient.1));
        self.discard(optimizer)
    }

    fn discard(&mut self, _: usize) -> Result<()> {
        self.gradient = (0.0, 0.0);
        Ok(())
    }

    fn take_training_sums(&mut self) -> Result<Sums> {
        Ok(std::mem::take(&mut self.training))
    }

    fn begin_evaluation(&mut self) -> Result<()> {
        Ok(())
    }

    fn evaluate(&mut self, _: u64, Staged { batch, .. }: Staged) -> Result<()> {
        for x in rows(&batch) {
            self.evaluation.add("loss", self.scripted.get(self.passes).copied().unwrap_or(x), 1.0);
            self.evaluation.add("error", (self.weight - x).abs(), 1.0);
        }
        Ok(())
    }

    fn take_evaluation_sums(&mut self) -> Result<Sums> {
        Ok(std::mem::take(&mut self.evaluation))
    }

    fn end_evaluation(&mut self) -> Result<()> {
        self.passes += 1;
        Ok(())
    }

    fn snapshot(&mut self, _: Capture) -> Result<Option<Snapshot>> {
        assert_eq!(self.gradient.1, 0.0, "a checkpoint fell inside a window");
        let (weights, optimizer) = (self.snapshot_weights()?, scalar("velocity", self.velocity));
        Ok((self.ranks.rank() == 0).then_some(Snapshot {
            weights,
            optimizer,
            extra: Default::default(),
        }))
    }

    fn snapshot_weights(&self) -> Result<NamedArrays> {
        Ok(scalar("weight", self.weight))
    }

    fn restore(&mut self, snapshot: Snapshot) -> Result<()> {
        [self.weight, self.velocity] =
            [snapshot.weights, snapshot.optimizer].map(|a| a[0].1.to_f64()[0]);
        Ok(())
    }

    fn final_weights(&self) -> Result<NamedArrays> {
        self.snapshot_weights()
    }
}

/// Halves the rate: at every step, or once a metric has not fallen for more than `patience` steps.
pub struct Halve {
    patience: u64,
    /// The best metric so far, and the steps since.
    state: (Option<f64>, u64),
}

impl Halve {
    pub fn new(patience: u64) -> Self {
        Self { patience, state: (None, 0) }
    }
}

impl Scheduler for Halve {
    fn start(&mut self, _: Plan, _: &mut [ParameterGroup]) -> Result<()> {
        Ok(())
    }

    fn step(&mut self, metric: Option<f64>, groups: &mut [ParameterGroup]) -> Result<()> {
        let (best, stale) = &mut self.state;
        if metric.is_some_and(|metric| best.is_none_or(|best| metric < best)) {
            (*best, *stale) = (metric, 0);
        } else if metric.is_none() || *stale >= self.patience {
            *stale = 0;
            groups[0].values.values_mut().for_each(|value| *value /= 2.0);
        } else {
            *stale += 1;
        }
        Ok(())
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&self.state)?)
    }

    fn restore(&mut self, state: &[u8], _: &mut [ParameterGroup]) -> Result<()> {
        self.state = serde_json::from_slice(state)?;
        Ok(())
    }
}
