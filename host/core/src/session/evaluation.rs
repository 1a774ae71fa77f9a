//! Passes over validation and test sets.

use anyhow::{Context, Result};

use super::meeting::Notes;
use super::{Session, cadence};
use crate::config::Amount;
use crate::data::{Draw, Numbered, Pass, Position, Score, Staged};
use crate::folder::Summary;
use crate::metrics::Metrics;
use crate::plugin::{Details, EventKind};
use crate::random::Random;
use crate::run::Status;
use crate::tracking::Table;

/// The sets that are evaluated together.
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
    fn events(self) -> [EventKind; 3] {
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

impl Session<'_> {
    /// Evaluates the weights as they are. A failure is logged, and is in the summary.
    pub fn evaluate(mut self, split: Split) -> Summary {
        let status = self.start_hooks().and_then(|()| self.evaluate_split(split));
        self.conclude(status.map(|()| Status::Finished))
    }

    pub(super) fn has_split(&self, split: Split) -> bool {
        !self.set_names(split).is_empty() && !cadence::is_nothing(self.limit(split))
    }

    pub(super) fn check_sanity(&mut self) -> Result<()> {
        if self.config.trainer.num_sanity_val_steps == 0 || !self.has_split(Split::Validation) {
            return Ok(());
        }
        let details = Details { sanity: true, ..Details::default() };
        let metrics = self.state.metrics.clone();
        self.emit(EventKind::SanityStart, details)?;
        let results = self.measure(Split::Validation, true)?;
        self.state.metrics.extend(results);
        self.emit(EventKind::ValidationEnd, details)?;
        self.emit(EventKind::SanityEnd, details)?;
        self.state.metrics = metrics;
        Ok(())
    }

    pub(super) fn validate(&mut self) -> Result<()> {
        self.state.progress.validations += 1;
        self.state.validated_after = Some(self.state.progress.batches.total.completed);
        self.evaluate_split(Split::Validation)?;
        self.move_validation_schedulers()
    }

    pub(super) fn evaluate_split(&mut self, split: Split) -> Result<()> {
        let results = self.measure(split, false)?;
        self.log_results(results)?;
        self.emit(split.events()[2], Details::default())
    }

    fn measure(&mut self, split: Split, sanity: bool) -> Result<Metrics> {
        let [start, each_batch, _] = split.events();
        let sanity_steps =
            u64::try_from(self.config.trainer.num_sanity_val_steps).ok().filter(|_| sanity);
        self.note_place(split.activity());
        self.emit(start, Details { sanity, ..Details::default() })?;
        self.engine.begin_evaluation()?;
        let mut results = Metrics::new();
        for (set, name) in self.set_names(split).iter().enumerate() {
            let mut pass = self.open_evaluation_pass(split, set, self.limit(split))?;
            while let Some(Numbered { batch, index, .. }) = self.next_batch(&mut pass)? {
                self.evaluate_batch(set, index, batch)
                    .with_context(|| format!("{}, batch {index}", split.activity()))?;
                let details = Details {
                    batch: Some(index),
                    set: Some((set, name)),
                    sanity,
                    ..Details::default()
                };
                self.emit(each_batch, details)?;
                if sanity_steps == Some(index + 1) {
                    break;
                }
            }
            let prefix = if name.is_empty() {
                format!("{}/", split.name())
            } else {
                format!("{}/{name}/", split.name())
            };
            let model = self.engine.take_evaluation_sums()?;
            for (name, sum) in model.iter() {
                self.reported.add_sum(&format!("{prefix}{name}"), sum);
            }
            results.extend(self.score(&prefix, sanity)?);
        }
        self.engine.end_evaluation()?;
        let sums = std::mem::take(&mut self.reported);
        for (name, mean) in self.meet(Notes { sums, ..Notes::default() })?.sums.means() {
            // A score over the whole set outranks a mean of the same name.
            results.entry(name.into()).or_insert(mean);
        }
        Ok(results)
    }

    pub(super) fn evaluate_batch(&mut self, set: usize, index: u64, staged: Staged) -> Result<()> {
        let _span = self.profiler.span("evaluation");
        let keys = [self.config.seed, set as u64, index, self.ranks.rank() as u64];
        let seed = Random::new("evaluation", &keys).next_u64();
        let Some(scorer) = self.scorer.as_mut().filter(|_| staged.batch.rows > 0) else {
            return self.engine.evaluate(seed, staged);
        };
        let batch = staged.batch.clone();
        self.engine.evaluate(seed, staged)?;
        scorer.observe(&batch, self.engine)
    }

    /// Collective: the scores of the set that was just passed over. Tables go to the trackers.
    fn score(&mut self, prefix: &str, sanity: bool) -> Result<Metrics> {
        let mut scalars = Metrics::new();
        let Some(scorer) = &mut self.scorer else { return Ok(scalars) };
        let parts = self.ranks.all_gather(&scorer.take()?)?;
        for (name, score) in scorer.score(&parts)? {
            let name = format!("{prefix}{name}");
            match score {
                Score::Scalar(value) => drop(scalars.insert(name, value)),
                Score::Table(table) if !sanity => {
                    self.trackers.log_table(Table { name, ..table })?
                }
                Score::Table(_) => {}
            }
        }
        Ok(scalars)
    }

    pub(super) fn set_names(&self, split: Split) -> Vec<String> {
        match split {
            Split::Validation => self.sources.val.iter().map(|(name, _)| name.clone()).collect(),
            Split::Test => self.sources.test.iter().map(|_| String::new()).collect(),
        }
    }

    fn limit(&self, split: Split) -> Amount {
        match split {
            Split::Validation => self.config.trainer.limit_val_batches,
            Split::Test => self.config.trainer.limit_test_batches,
        }
    }

    pub(super) fn open_evaluation_pass(
        &mut self,
        split: Split,
        set: usize,
        limit: Amount,
    ) -> Result<Pass> {
        let source = match split {
            Split::Validation => &mut self.sources.val[set].1,
            Split::Test => self.sources.test.as_mut().context("there is no test set")?,
        };
        let contents =
            source.open(self.state.progress.epoch, self.ranks.rank(), self.ranks.count())?;
        // Every pass sees the same rows, whatever random transforms the set has.
        let draw = Draw { seed: self.config.seed, epoch: 0 };
        Pass::new(
            contents,
            cadence::evaluation_cut(self.config, limit),
            draw,
            Position::Start,
            self.ranks.as_ref(),
            self.engine.uploader(),
        )
    }
}
