//! What a run through the binary cannot reach, or cannot count.

use roundpen_core::array::Array;
use roundpen_core::config::TrainerConfig;
use roundpen_core::data::Batch;
use roundpen_core::engine::{Outcome, PendingResult, TensorKind};
use roundpen_core::profile::Profiler;
use roundpen_core::weights::InMemory;
use tch::Kind;

use super::*;
use crate::testing::{connect, in_parallel, rendezvous};
use crate::weight::{Role, Weight};

/// Its loss is the mean of `w * x` over the rows where `x` is not 0, so its gradient is their mean.
struct Line {
    w: Tensor,
    unused: Tensor,
    /// Batch norm's statistics of `x`, if it has any.
    statistics: Option<[Tensor; 2]>,
    /// How many further scalars it returns, each the sum of `x` over 3.
    scalars: usize,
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
        let more = (0..self.scalars).map(|i| (format!("s{i}"), x.sum(Kind::Double) / 3));
        let required = [("loss", (x * &self.w).sum(Kind::Float) / &weight), ("weight", weight)];
        Ok(more.chain(required.map(|(name, value)| (name.into(), value))).collect())
    }
}

fn one() -> Tensor {
    Tensor::from_slice(&[1.0f32])
}

fn line() -> Line {
    Line { w: one(), unused: one(), statistics: None, scalars: 0 }
}

fn engine_of(line: Line, optimizer: OptimizerConfig, trainer: TrainerConfig) -> TorchEngine {
    let mut arguments = optimizer.arguments.clone();
    arguments.insert("lr".into(), 1.into());
    let optimizer = vec![OptimizerConfig { arguments, ..optimizer }];
    let config = TrainingConfig { optimizer, trainer, batch_size: 64, ..Default::default() };
    TorchEngine::new(Box::new(line), &ModelConfig::default(), &config, Device::Cpu).unwrap()
}

fn sgd(line: Line) -> TorchEngine {
    engine_of(
        line,
        OptimizerConfig { kind: "sgd".into(), ..Default::default() },
        Default::default(),
    )
}

fn feed(engine: &mut TorchEngine, x: &[f32], is_last: bool) -> Result<()> {
    let tensors = vec![("x".into(), Array::from_f32(vec![x.len(), 1], x).unwrap())];
    let (data, profiler) = (Batch { tensors, rows: x.len() }.into(), &Profiler::default());
    engine.accumulate(MicroBatch { data, optimizer: 0, seed: 0, is_last, profiler })
}

/// A step of one batch, applied without a look at its result.
fn step(engine: &mut TorchEngine, x: &[f32]) -> PendingResult {
    feed(engine, x, true).unwrap();
    let groups = engine.groups();
    let Reduction { gradients, result } = engine.reduce(0, Signals::default()).unwrap();
    gradients.apply(&groups).unwrap();
    result
}

fn weight(tensors: Box<dyn Tensors + '_>, name: &str) -> f64 {
    tensors.read(TensorKind::Weight, name).unwrap().to_f64()[0]
}

fn state(engine: &mut TorchEngine) -> [InMemory; 2] {
    let EngineState { weights, optimizer, .. } = engine.state().unwrap();
    [weights, optimizer.unwrap()].map(|tensors| tensors.read_all().unwrap())
}

#[test]
fn a_step_gives_the_weighted_mean_over_batches_and_ranks_for_one_all_reduce() {
    // Rank 1 has a batch without weight, whose mean is NaN; rank 2 has no samples at all.
    let shares: [[&[f32]; 2]; 3] = [[&[4.0], &[1.0, 1.0, 0.0]], [&[0.0], &[2.0]], [&[], &[]]];
    for ends_early in [false, true] {
        in_parallel(&connect(&rendezvous(3)), |group| {
            let mut engine = sgd(line());
            engine.join(Arc::clone(group)).unwrap();
            let ([first, second], groups) = (shares[group.rank()], engine.groups());
            // The first step also tells the others the names of the scalars.
            for (loss, updated, collectives) in [(2.0, -1.0, 2), (-2.0, -3.0, 1)] {
                let before = group.collectives();
                feed(&mut engine, first, false).unwrap();
                feed(&mut engine, second, !ends_early).unwrap();
                let signals = Signals { out_of_time: group.rank() == 2, ..Signals::default() };
                let Reduction { gradients, result } = engine.reduce(0, signals).unwrap();
                let tensors = gradients.tensors();
                assert_eq!(tensors.list(TensorKind::Gradient), [("w".into(), vec![1])]);
                assert_eq!(tensors.read(TensorKind::Gradient, "w").unwrap().to_f64(), [2.0]);
                assert_eq!(tensors.gradient_norm().unwrap(), Some(2.0));
                drop(tensors);
                gradients.apply(&groups).unwrap();
                let result = result().unwrap();
                assert_eq!(result.outcome, Outcome::Finite);
                assert_eq!(result.signals, Signals { out_of_time: true, ..Signals::default() });
                assert!(result.scalars.means().eq([("loss", loss)]));
                assert_eq!(result.scalars.get("loss").unwrap().weight, 4.0);
                assert_eq!(weight(engine.tensors(), "w"), updated);
                assert_eq!(group.collectives() - before, collectives);
            }
        });
    }
}

#[test]
fn scalars_that_do_not_fit_beside_the_gradients_arrive_just_the_same() {
    in_parallel(&connect(&rendezvous(3)), |group| {
        let mut engine = sgd(Line { scalars: 40, ..line() });
        engine.join(Arc::clone(group)).unwrap();
        for x in [&[1.0, 0.1][..group.rank()], &[0.7]] {
            let scalars = step(&mut engine, x)().unwrap().scalars;
            assert!(scalars.get("s0").unwrap().total > 0.0);
            assert!((1..40).all(|i| scalars.get(&format!("s{i}")) == scalars.get("s0")));
        }
    });
}

#[test]
fn an_unused_parameter_that_fills_the_first_bucket_holds_nothing_up() {
    in_parallel(&connect(&rendezvous(2)), |group| {
        let unused = Tensor::ones([7 << 20], (Kind::Float, Device::Cpu));
        let mut engine =
            engine_of(Line { unused, ..line() }, Default::default(), Default::default());
        engine.join(Arc::clone(group)).unwrap();
        for _ in 0..2 {
            step(&mut engine, &[1.0][..group.rank()])().unwrap();
        }
        assert!(weight(engine.tensors(), "w") < 0.999);
        assert_eq!(engine.weights.find("unused").unwrap().tensor.min().double_value(&[]), 1.0);
    });
}

#[test]
fn a_step_that_cannot_be_applied_leaves_no_trace_before_anyone_reads_its_result() {
    let dampened = OptimizerConfig {
        kind: "sgd".into(),
        arguments: toml::toml! { momentum = 0.9
        dampening = 0.5 },
        ..Default::default()
    };
    for (optimizer, gradient_clip_val) in [(dampened, Some(0.5)), (Default::default(), None)] {
        let trainer = TrainerConfig { gradient_clip_val, ..Default::default() };
        let [mut clean, mut troubled] =
            [(); 2].map(|()| engine_of(line(), optimizer.clone(), trainer.clone()));
        for x in [3.0, -1.0] {
            let results = [0.0, f32::NAN].map(|bad| step(&mut troubled, &[bad]));
            assert_eq!(state(&mut troubled), state(&mut clean));
            assert_eq!(
                results.map(|result| result().unwrap().outcome),
                [Outcome::NoSamples, Outcome::NonFinite]
            );
            drop((step(&mut clean, &[x]), step(&mut troubled, &[x])));
        }
        assert_eq!(state(&mut troubled), state(&mut clean));
        assert_ne!(weight(clean.tensors(), "w"), 1.0);
    }
}

#[test]
fn buffers_are_the_main_ranks_after_an_update_and_in_evaluation_and_survive_a_nan() {
    in_parallel(&connect(&rendezvous(2)), |group| {
        let mut engine = sgd(Line { statistics: Some([one(), one()]), ..line() });
        engine.join(Arc::clone(group)).unwrap();
        let x = 2.0 + group.rank() as f32;

        feed(&mut engine, &[x, x], false).unwrap();
        let evaluation = engine.evaluation().unwrap();
        assert_eq!(weight(evaluation.tensors(), "mean"), 2.0);
        evaluation.finish().unwrap();
        assert_eq!(weight(engine.tensors(), "mean"), f64::from(x));
        step(&mut engine, &[x + 5.0, x + 5.0])().unwrap();
        assert_eq!(weight(engine.tensors(), "mean"), 7.0);

        let result = step(&mut engine, &[1.0, if group.rank() == 1 { f32::NAN } else { 1.0 }]);
        assert_eq!(weight(engine.tensors(), "mean"), 7.0);
        assert_eq!(result().unwrap().outcome, Outcome::NonFinite);
    });
}

#[test]
fn batch_norm_over_one_value_is_an_error() {
    let mut engine = sgd(Line { statistics: Some([one(), one()]), ..line() });
    let error = feed(&mut engine, &[1.0], true).unwrap_err();
    assert!(error.to_string().contains("made var NaN, as batch norm over one value"), "{error}");
}
