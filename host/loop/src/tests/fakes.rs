//! Ranks, data, a model and schedulers that take microseconds.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, Outputs, RngKey, Staged, Statistic};
use roundpen_core::engine::{
    Engine, EngineState, Evaluation, Gradients, MicroBatch, Outcome, ParameterGroup, Reduction,
    Selection, Signals, StepResult, TensorKind, Tensors,
};
use roundpen_core::metrics::{Sum, Sums};
use roundpen_core::plugin::{Plan, Scheduler};
use roundpen_core::random::Random;
use roundpen_core::ranks::Ranks;
use roundpen_core::weights::{InMemory, TensorSource};

/// One of several ranks in this process. A missing answer is an error, so no test can hang.
pub struct ThreadRank {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Mutex<Vec<Receiver<Vec<u8>>>>,
}

impl ThreadRank {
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

impl Ranks for ThreadRank {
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

    fn fetch(&self, indices: &[usize], _: RngKey) -> Result<Batch> {
        Ok(batch_of(indices.iter().copied()))
    }
}

/// Fits one weight to the mean of its rows with momentum, under noise that stands for dropout.
#[derive(Default)]
pub struct FakeEngine {
    pub ranks: Option<Arc<dyn Ranks>>,
    /// The validation loss after each number of passes; without it, the mean of the rows.
    pub scripted: Vec<f64>,
    /// A row that makes the gradient NaN.
    pub poisoned_row: Option<usize>,
    /// Rows below this have no weight.
    pub first_weighted_row: usize,
    pub weight: f64,
    /// The rows it has trained on.
    pub seen: Vec<usize>,
    /// Each update's rate, and the rows it covered over all ranks.
    pub updates: Vec<(f64, f64)>,
    /// How often the loop read a result with no later work queued, which would leave a GPU idle.
    pub stalls: Arc<AtomicUsize>,
    has_work: Arc<AtomicBool>,
    velocity: f64,
    /// The sums of the model's scalars, and of the gradient under the name "gradient".
    training: Sums,
    evaluation: Sums,
    passes: usize,
}

fn rows(batch: &Batch) -> Vec<f64> {
    batch.get("x").map(Array::to_f64).unwrap_or_default()
}

fn scalar(name: &str, value: f64) -> Box<InMemory> {
    let array = Array::new(DType::F64, vec![], value.to_le_bytes().into()).unwrap();
    Box::new([(name.into(), array)].into())
}

struct NoTensors;

impl Outputs for NoTensors {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        bail!("no output {name}")
    }

    fn copy(&self, name: &str) -> Result<Array> {
        bail!("no output {name}")
    }

    fn summarize(&self, name: &str, _: usize, _: Statistic, _: &[usize]) -> Result<Vec<f64>> {
        bail!("no output {name}")
    }
}

impl Tensors for NoTensors {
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

impl Engine for FakeEngine {
    fn tensors(&self) -> Box<dyn Tensors + '_> {
        Box::new(NoTensors)
    }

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

    fn accumulate(&mut self, MicroBatch { data, seed, .. }: MicroBatch<'_>) -> Result<()> {
        self.has_work.store(true, Relaxed);
        let mut noise = Random::new("noise", &[seed]);
        for x in rows(&data.batch) {
            let is_poisoned = self.poisoned_row == Some(x as usize);
            let error = if is_poisoned { f64::NAN } else { self.weight - x + noise.uniform() };
            for (name, value) in [("gradient", error), ("loss", error * error), ("x", x)] {
                self.training.add(name, value, f64::from(x as usize >= self.first_weighted_row));
            }
            self.seen.push(x as usize);
        }
        Ok(())
    }

    fn reduce(&mut self, _: usize, signals: Signals) -> Result<Reduction<'_>> {
        let flags = [signals.interrupted, signals.out_of_time];
        let own = serde_json::to_vec(&(std::mem::take(&mut self.training), flags))?;
        let (mut scalars, mut signals) = (Sums::default(), Signals::default());
        for message in self.ranks.as_ref().unwrap().all_gather(&own)? {
            let (sums, [interrupted, out_of_time]): (Sums, [bool; 2]) =
                serde_json::from_slice(&message)?;
            scalars.merge(&sums);
            signals.interrupted |= interrupted;
            signals.out_of_time |= out_of_time;
        }
        let gradient = scalars.get("gradient");
        let outcome = match gradient {
            None => Outcome::NoSamples,
            Some(sum) if sum.total.is_finite() => Outcome::Finite,
            Some(_) => Outcome::NonFinite,
        };
        self.has_work.store(false, Relaxed);
        let (stalls, has_work) = (self.stalls.clone(), self.has_work.clone());
        let result = move || {
            stalls.fetch_add(usize::from(!has_work.load(Relaxed)), Relaxed);
            Ok(StepResult { outcome, scalars, signals })
        };
        let gradients = Box::new(Gradient(self, gradient.filter(|_| outcome == Outcome::Finite)));
        Ok(Reduction { gradients, result: Box::new(result) })
    }

    fn evaluation(&mut self) -> Result<Box<dyn Evaluation + '_>> {
        Ok(Box::new(Evaluating(self)))
    }

    fn weights(&self, _: Selection) -> Box<dyn TensorSource + '_> {
        scalar("weight", self.weight)
    }

    fn state(&mut self) -> Result<EngineState<'_>> {
        assert!(self.training.is_empty(), "a checkpoint fell inside a step");
        let optimizer: Option<Box<dyn TensorSource>> = Some(scalar("velocity", self.velocity));
        Ok(EngineState { optimizer, ..EngineState::of_weights(scalar("weight", self.weight)) })
    }

    fn restore(&mut self, state: EngineState<'_>) -> Result<()> {
        self.weight = state.weights.read("weight")?.to_f64()[0];
        self.velocity = state.optimizer.unwrap().read("velocity")?.to_f64()[0];
        Ok(())
    }
}

struct Gradient<'a>(&'a mut FakeEngine, Option<Sum>);

impl Gradients for Gradient<'_> {
    fn tensors(&self) -> Box<dyn Tensors + '_> {
        Box::new(NoTensors)
    }

    fn apply(self: Box<Self>, groups: &[ParameterGroup]) -> Result<()> {
        if let Self(line, Some(Sum { total, weight })) = *self {
            let lr = groups[0].values["lr"];
            line.velocity = 0.5 * line.velocity + total / weight;
            line.weight -= lr * line.velocity;
            line.updates.push((lr, weight));
        }
        Ok(())
    }

    fn discard(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

struct Evaluating<'a>(&'a mut FakeEngine);

impl Evaluation for Evaluating<'_> {
    fn run(&mut self, data: Staged, _: u64) -> Result<()> {
        let FakeEngine { evaluation, scripted, passes, weight, .. } = self.0;
        for x in rows(&data.batch) {
            evaluation.add("loss", scripted.get(*passes).copied().unwrap_or(x), 1.0);
            evaluation.add("error", (*weight - x).abs(), 1.0);
        }
        Ok(())
    }

    fn tensors(&self) -> Box<dyn Tensors + '_> {
        Box::new(NoTensors)
    }

    fn outputs(&self) -> Box<dyn Outputs + '_> {
        Box::new(NoTensors)
    }

    fn take_sums(&mut self) -> Result<Sums> {
        Ok(std::mem::take(&mut self.0.evaluation))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.0.passes += 1;
        Ok(())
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
        let metric = metric.map(|metric| metric.min(f64::MAX));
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
