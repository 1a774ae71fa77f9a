//! What a run through the binary cannot reach on a CPU, above all the path that a GPU takes.

use roundpen_core::array::Array;
use roundpen_core::config::{OptimizerConfig, OptimizerKind};
use roundpen_core::data::Batch;
use roundpen_core::engine::{TensorKind, Tensors};
use tch::Kind;

use super::*;
use crate::model::{Role, Weight};
use crate::testing::{connect, in_parallel, rendezvous};

/// Its loss is the mean of `w * x` over the rows where `x` is not 0, so its gradient is their mean.
struct Line {
    w: Tensor,
    unused: Tensor,
    /// Batch norm's statistics of `x`, if it has any.
    statistics: Option<[Tensor; 2]>,
}

impl Model for Line {
    fn weights(&self) -> Vec<Weight> {
        let parameters = [("w", &self.w), ("unused", &self.unused)];
        let buffers = ["mean", "var"].into_iter().zip(self.statistics.iter().flatten());
        let parameters = parameters.map(|(name, tensor)| Weight::new(name, tensor, Role::Trained));
        parameters
            .into_iter()
            .chain(buffers.map(|(n, t)| Weight::new(n, t, Role::Buffer)))
            .collect()
    }

    fn forward(&mut self, batch: &NamedTensors, mode: Mode) -> Result<NamedTensors> {
        let x = batch.get("x")?;
        if let (Some([mean, var]), Mode::Training) = (&self.statistics, mode) {
            let _ = x.batch_norm(None, None, Some(mean), Some(var), true, 1.0, 1e-5, false);
        }
        let weight = x.ne(0).sum(Kind::Int64);
        Ok([("loss", (x * &self.w).sum(Kind::Float) / &weight), ("weight", weight)].into())
    }
}

fn engine(kind: OptimizerKind, has_statistics: bool, is_asynchronous: bool) -> TorchEngine {
    let one = || Tensor::from_slice(&[1.0f32]);
    let line = Line { w: one(), unused: one(), statistics: has_statistics.then(|| [one(), one()]) };
    let optimizer = vec![OptimizerConfig { kind, lr: Some(1.0), ..Default::default() }];
    let config = RunConfig { optimizer, ..Default::default() };
    TorchEngine::build(Box::new(line), &config, Device::Cpu, is_asynchronous).unwrap()
}

fn batch(x: &[f32]) -> Staged {
    let tensors = vec![("x".into(), Array::from_f32(vec![x.len(), 1], x).unwrap())];
    Batch { tensors, rows: x.len() }.into()
}

fn feed(engine: &mut TorchEngine, x: &[f32], rider: Option<&Rider>) {
    engine.forward(Turn { optimizer: 0, seed: 0 }, batch(x)).unwrap();
    engine.backward(rider).unwrap();
}

/// A window of one batch, applied without waiting.
fn step(engine: &mut TorchEngine, x: &[f32]) {
    feed(engine, x, Some(&[0.0; 32]));
    engine.reduce(0, None).unwrap();
    assert_eq!(engine.health(0, false).unwrap(), Health::Sound);
    engine.update(0, &engine.groups()).unwrap();
}

fn value(engine: &TorchEngine, kind: TensorKind, name: &str) -> f64 {
    engine.read(kind, name).unwrap().to_f64()[0]
}

#[test]
fn a_window_gives_the_weighted_mean_over_batches_and_ranks_for_one_all_reduce() {
    // Rank 1 has a batch without weight, whose mean is NaN; rank 2 has no rows at all.
    let shares: [[&[f32]; 2]; 3] = [[&[4.0], &[1.0, 1.0, 0.0]], [&[0.0], &[2.0]], [&[], &[]]];
    for (is_asynchronous, ends_early) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        in_parallel(&connect(&rendezvous(3)), |group| {
            let mut engine = engine(OptimizerKind::Sgd, false, is_asynchronous);
            engine.join(Arc::clone(group)).unwrap();
            let ([first, second], rider) = (shares[group.rank()], [group.rank() as f32; 32]);
            for expected in [-1.0, -3.0] {
                let before = group.collectives();
                feed(&mut engine, first, None);
                feed(&mut engine, second, (!ends_early).then_some(&rider));
                assert_eq!(engine.reduce(0, ends_early.then_some(&rider)).unwrap(), [3.0; 32]);
                assert_eq!(engine.health(0, false).unwrap(), Health::Sound);
                assert_eq!(engine.list(TensorKind::Gradient), [("w".into(), vec![1])]);
                assert_eq!(value(&engine, TensorKind::Gradient, "w"), 2.0);
                assert_eq!(engine.gradient_norm().unwrap(), Some(2.0));
                engine.update(0, &engine.groups()).unwrap();
                assert_eq!(value(&engine, TensorKind::Weight, "w"), expected);
                assert_eq!(group.collectives() - before, 1 + u64::from(is_asynchronous));
            }
            let weight = engine.take_training_sums().unwrap().get("loss").map(|sum| sum.weight);
            assert_eq!(weight, [Some(6.0), Some(2.0), None][group.rank()]);
        });
    }
}

#[test]
fn an_unused_parameter_that_fills_the_first_bucket_holds_nothing_up() {
    in_parallel(&connect(&rendezvous(2)), |group| {
        let ones = |size| Tensor::ones([size], (Kind::Float, Device::Cpu));
        let line = Line { w: ones(1), unused: ones(7 << 20), statistics: None };
        let config = RunConfig { optimizer: vec![Default::default()], ..Default::default() };
        let mut engine = TorchEngine::new(Box::new(line), &config, Device::Cpu).unwrap();
        engine.join(Arc::clone(group)).unwrap();
        for _ in 0..2 {
            step(&mut engine, &[1.0][..group.rank()]);
        }
        assert!(value(&engine, TensorKind::Weight, "w") < 0.999);
        assert_eq!(engine.weights.find("unused").unwrap().tensor.min().double_value(&[]), 1.0);
    });
}

#[test]
fn an_engine_that_does_not_wait_keeps_bad_windows_from_the_weights_and_owns_up_later() {
    let [mut waiting, mut hasty] = [false, true].map(|a| engine(OptimizerKind::AdamW, false, a));
    for x in [3.0, -1.0] {
        step(&mut waiting, &[x]);
        step(&mut hasty, &[x]);
        step(&mut hasty, &[0.0]);
    }
    assert_eq!(hasty.health(0, true).unwrap(), Health::Sound);
    assert_eq!(hasty.snapshot(Capture::Copy).unwrap(), waiting.snapshot(Capture::Copy).unwrap());
    assert_eq!(value(&hasty, TensorKind::Weight, "unused"), 1.0);

    step(&mut hasty, &[f32::NAN]);
    step(&mut hasty, &[1.0]);
    assert_eq!(hasty.final_weights().unwrap(), waiting.final_weights().unwrap());
    assert!(hasty.snapshot(Capture::Copy).is_err());
    assert_eq!(hasty.health(0, true).unwrap(), Health::NonFinite);
}

#[test]
fn buffers_are_the_main_ranks_after_an_update_and_in_evaluation_and_survive_a_nan() {
    in_parallel(&connect(&rendezvous(2)), |group| {
        let mut engine = engine(OptimizerKind::Sgd, true, false);
        engine.join(Arc::clone(group)).unwrap();
        let own = 2.0 + group.rank() as f32;
        let mean = |engine: &TorchEngine| value(engine, TensorKind::Weight, "mean");

        feed(&mut engine, &[own, own], None);
        engine.begin_evaluation().unwrap();
        assert_eq!(mean(&engine), 2.0);
        engine.end_evaluation().unwrap();
        assert_eq!(mean(&engine), f64::from(own));
        step(&mut engine, &[own + 5.0, own + 5.0]);
        assert_eq!(mean(&engine), 7.0);

        feed(&mut engine, &[1.0, if group.rank() == 1 { f32::NAN } else { 1.0 }], None);
        engine.reduce(0, Some(&[0.0; 32])).unwrap();
        assert_eq!(engine.health(0, true).unwrap(), Health::NonFinite);
        engine.discard(0).unwrap();
        assert_eq!(mean(&engine), 7.0);
    });
}

#[test]
fn batch_norm_over_one_value_is_an_error() {
    let turn = Turn { optimizer: 0, seed: 0 };
    let error = engine(OptimizerKind::Sgd, true, false).forward(turn, batch(&[1.0])).unwrap_err();
    assert!(error.to_string().contains("made var NaN, as batch norm over one value"), "{error}");
}

#[test]
fn a_window_without_weight_is_said_to_be_so() {
    let mut engine = engine(OptimizerKind::Sgd, false, false);
    feed(&mut engine, &[0.0], Some(&[0.0; 32]));
    engine.reduce(0, None).unwrap();
    assert_eq!(engine.health(0, true).unwrap(), Health::Weightless);
    assert!(engine.take_training_sums().unwrap().is_empty());
}
