//! Passes over the validation and test sets.

use anyhow::{Context, Result, ensure};
use roundpen_core::array::NamedArrays;
use roundpen_core::config::{Amount, TrainingConfig};
use roundpen_core::data::{RngKey, Score, Scorer, Source, Staged, Uploader};
use roundpen_core::engine::{Engine, Evaluation, Place, TensorKind, Tensors};
use roundpen_core::metrics::Metrics;
use roundpen_core::plugin::{Details, EventKind};
use roundpen_core::profile::Profiler;
use roundpen_core::progress::Progress;
use roundpen_core::random::Random;
use roundpen_core::ranks::Ranks;
use roundpen_core::tracking::Table;
use roundpen_core::weights::{self, InMemory};

use crate::batches::{BatchIterator, EmptyBatchWarning, IndexedBatch, Position};
use crate::cadence;
use crate::hooks::Events;
use crate::interruption::{EvaluationInterrupted, SignalPoll};
use crate::listener;

/// The datasets that are evaluated together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Every validation set.
    Validation,
    /// The test set.
    Test,
}

impl Split {
    /// `val` or `test`: its name in the run file, and the prefix of its metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Validation => "val",
            Self::Test => "test",
        }
    }

    /// Its start, batch and end events.
    pub(crate) fn events(self) -> [EventKind; 3] {
        match self {
            Self::Validation => {
                [EventKind::ValidationStart, EventKind::ValidationBatch, EventKind::ValidationEnd]
            }
            Self::Test => [EventKind::TestStart, EventKind::TestBatch, EventKind::TestEnd],
        }
    }

    fn activity(self) -> &'static str {
        match self {
            Self::Validation => "validation",
            Self::Test => "testing",
        }
    }
}

struct Dataset {
    split: Split,
    /// Empty for a dataset without a name.
    name: String,
    source: Box<dyn Source>,
}

pub(crate) struct Evaluator {
    config: TrainingConfig,
    datasets: Vec<Dataset>,
    scorer: Option<Box<dyn Scorer>>,
    /// How many batches the run had trained on at its latest validation.
    pub validated_after: Option<u64>,
    empty_batches: EmptyBatchWarning,
    profiler: Profiler,
}

impl Evaluator {
    pub fn new(
        config: &TrainingConfig,
        val: Vec<(String, Box<dyn Source>)>,
        test: Option<Box<dyn Source>>,
        scorer: Option<Box<dyn Scorer>>,
        profiler: Profiler,
    ) -> Self {
        let val = val.into_iter().map(|(name, source)| Dataset {
            split: Split::Validation,
            name,
            source,
        });
        let test = test.map(|source| Dataset { split: Split::Test, name: String::new(), source });
        let (config, datasets) = (config.clone(), val.chain(test).collect());
        Self {
            config,
            datasets,
            scorer,
            validated_after: None,
            empty_batches: Default::default(),
            profiler,
        }
    }

    pub fn has(&self, split: Split) -> bool {
        !self.positions(split).is_empty() && !cadence::is_zero(self.limit(split))
    }

    /// Whether there is a validation set, and anything new to validate.
    pub fn can_validate(&self, progress: &Progress) -> bool {
        self.has(Split::Validation)
            && self.validated_after != Some(progress.batches.total.completed)
    }

    /// Collective: the metrics of each dataset in `split`, with the hooks' events up to the last batch.
    /// If `is_interruptible`, a signal ends it with the error [`EvaluationInterrupted`].
    pub fn evaluate(
        &mut self,
        split: Split,
        sanity: bool,
        is_interruptible: bool,
        engine: &mut dyn Engine,
        events: &mut Events<'_>,
    ) -> Result<Metrics> {
        let [start, each_batch, end] = split.events();
        let place = Place { is_sanity_check: sanity, ..listener::place_of(events.progress) };
        let sanity_batches =
            u64::try_from(self.config.trainer.num_sanity_val_steps).ok().filter(|_| sanity);
        let (ranks, uploader) = (events.peers.ranks.clone(), engine.uploader());
        ranks.note_place(split.activity(), events.progress.step);
        events.emit(start, Details { sanity, ..Details::default() }, &*engine.tensors())?;
        let mut evaluation = engine.evaluation()?;
        let seen = (events.log.latest(), split.name());
        let mut results =
            listener::notify(evaluation.listener(), (start, place), seen, events.peers)?;
        let mut poll = SignalPoll::new();
        for (number, position) in self.positions(split).into_iter().enumerate() {
            let (name, limit) = (self.datasets[position].name.clone(), self.limit(split));
            let mut batches =
                self.open(position, limit, events.progress.epoch, &*ranks, &uploader)?;
            while let Some(IndexedBatch { data, index, .. }) =
                batches.next(&*ranks, &self.profiler)?
            {
                if is_interruptible && poll.is_interrupted(events.peers)? {
                    evaluation.finish()?;
                    return Err(EvaluationInterrupted.into());
                }
                self.empty_batches.check(&batches);
                let place = Place { batch: index, dataset: number, ..place };
                self.run_batch(&mut *evaluation, data, place, ranks.rank())
                    .with_context(|| format!("{}, batch {index}", split.activity()))?;
                let set = Some((number, name.as_str()));
                let details = Details { batch: Some(index), set, sanity, ..Details::default() };
                events.emit(each_batch, details, &*evaluation.tensors())?;
                if sanity_batches == Some(index + 1) {
                    break;
                }
            }
            let prefix = match name.as_str() {
                "" => format!("{}/", split.name()),
                name => format!("{}/{name}/", split.name()),
            };
            events.log.add_to_evaluation(&prefix, &evaluation.take_sums()?);
            for (name, score) in self.take_scores(&*ranks)? {
                let name = format!("{prefix}{name}");
                match score {
                    Score::Scalar(value) => drop(results.insert(name, value)),
                    Score::Table(_) if sanity => {}
                    Score::Table(table) => {
                        events.log.trackers().log_table(Table { name, ..table })?
                    }
                }
            }
        }
        for (name, mean) in events.peers.all_reduce(events.log.take_evaluation())?.means() {
            // A score over the whole dataset outranks a mean of the same name.
            results.entry(name.into()).or_insert(mean);
        }
        let seen = (&results, split.name());
        let reported = listener::notify(evaluation.listener(), (end, place), seen, events.peers)?;
        results.extend(reported);
        evaluation.finish().map(|()| results)
    }

    /// Collective: see [`Session::predict`](crate::Session::predict).
    pub fn predict(
        &mut self,
        split: Split,
        names: &[String],
        sink: &mut dyn FnMut(NamedArrays) -> Result<()>,
        engine: &mut dyn Engine,
        ranks: &dyn Ranks,
    ) -> Result<()> {
        self.scorer = None;
        ranks.note_place("prediction", 0);
        let uploader = engine.uploader();
        let mut evaluation = engine.evaluation()?;
        for (number, position) in self.positions(split).into_iter().enumerate() {
            let mut batches = self.open(position, Amount::ALL, 0, ranks, &uploader)?;
            while let Some(IndexedBatch { data, index, .. }) =
                batches.next(ranks, &self.profiler)?
            {
                let (samples, mut message) = (data.batch.rows, Vec::new());
                let place = Place { batch: index, dataset: number, ..Place::default() };
                self.run_batch(&mut *evaluation, data, place, ranks.rank())?;
                if samples > 0 {
                    weights::write(
                        &outputs_by_sample(&*evaluation.tensors(), names, samples)?,
                        &mut message,
                    )?;
                }
                let shares = ranks.all_gather(&message)?;
                for share in shares.iter().filter(|share| ranks.rank() == 0 && !share.is_empty()) {
                    let mut outputs = weights::read(share)?;
                    outputs.sort_by_key(|(name, _)| names.iter().position(|own| own == name));
                    sink(outputs)?;
                }
            }
        }
        evaluation.finish()
    }

    fn run_batch(
        &mut self,
        evaluation: &mut dyn Evaluation,
        data: Staged,
        place: Place,
        rank: usize,
    ) -> Result<()> {
        let _span = self.profiler.span("evaluation");
        evaluation.listener().inspect(|listener| listener.note_place(place));
        if self.config.trainer.has_hidden_state() {
            evaluation.carry_state(self.config.trainer.carry_state && place.batch > 0)?;
        }
        let keys = [self.config.seed, place.dataset as u64, place.batch, rank as u64];
        let seed = Random::new("evaluation", &keys).next_u64();
        let Some(scorer) = self.scorer.as_mut().filter(|_| data.batch.rows > 0) else {
            return evaluation.run(data, seed);
        };
        let batch = data.batch.clone();
        evaluation.run(data, seed)?;
        scorer.observe(&batch, &*evaluation.outputs())
    }

    /// Collective: the scores of the dataset that was just passed over.
    fn take_scores(&mut self, ranks: &dyn Ranks) -> Result<Vec<(String, Score)>> {
        let Some(scorer) = &mut self.scorer else { return Ok(Vec::new()) };
        let parts = ranks.all_gather(&scorer.take()?)?;
        scorer.score(&parts)
    }

    fn positions(&self, split: Split) -> Vec<usize> {
        (0..self.datasets.len()).filter(|&i| self.datasets[i].split == split).collect()
    }

    fn limit(&self, split: Split) -> Amount {
        match split {
            Split::Validation => self.config.trainer.limit_val_batches,
            Split::Test => self.config.trainer.limit_test_batches,
        }
    }

    fn open(
        &mut self,
        position: usize,
        limit: Amount,
        epoch: u64,
        ranks: &dyn Ranks,
        uploader: &Option<Uploader>,
    ) -> Result<BatchIterator> {
        let source = &mut *self.datasets[position].source;
        let contents = source.open(epoch, ranks.rank(), ranks.count())?;
        // Every pass sees the same samples, whatever random transforms the dataset has.
        let rng_key = RngKey { seed: self.config.seed, epoch: 0 };
        let batching = cadence::evaluation_batching(&self.config, source, limit);
        BatchIterator::new(contents, batching, rng_key, Position::Start, ranks, uploader.clone())
    }
}

/// The outputs of those `names`; without names, each that has a value for every sample.
fn outputs_by_sample(tensors: &dyn Tensors, names: &[String], samples: usize) -> Result<InMemory> {
    let all = tensors.list(TensorKind::Output).into_iter();
    let by_sample: Vec<String> =
        all.filter(|(_, shape)| shape.first() == Some(&samples)).map(|o| o.0).collect();
    ensure!(
        !by_sample.is_empty(),
        "the model has no output with a value for each row; return one, such as logits"
    );
    let read = |name: &String| {
        let array = tensors.read(TensorKind::Output, name)?;
        ensure!(
            by_sample.contains(name),
            "output \"{name}\" has no value for each row; these have: {}",
            by_sample.join(", ")
        );
        Ok((name.clone(), array))
    };
    if names.is_empty() { &by_sample[..] } else { names }.iter().map(read).collect()
}
