//! The model's outputs for every row of a set, gathered on the main rank.

use anyhow::{Result, ensure};

use super::{Session, Split};
use crate::array::NamedArrays;
use crate::config::Amount;
use crate::data::Numbered;
use crate::engine::TensorKind;
use crate::folder::Summary;
use crate::run::Status;
use crate::weights;

impl Session<'_> {
    /// Runs the model over every row of `split`. The main rank's `sink` gets the `outputs` of a few
    /// rows at a time, in input order; without names, it gets each output that has a value per row.
    pub fn predict(
        mut self,
        split: Split,
        outputs: &[String],
        sink: &mut dyn FnMut(NamedArrays) -> Result<()>,
    ) -> Summary {
        let status = self.predict_split(split, outputs, sink);
        self.conclude(status.map(|()| Status::Finished))
    }

    fn predict_split(
        &mut self,
        split: Split,
        names: &[String],
        sink: &mut dyn FnMut(NamedArrays) -> Result<()>,
    ) -> Result<()> {
        self.scorer = None;
        self.note_place("prediction");
        self.engine.begin_evaluation()?;
        for set in 0..self.set_names(split).len() {
            let mut pass = self.open_evaluation_pass(split, set, Amount::ALL)?;
            while let Some(Numbered { batch, index, .. }) = self.next_batch(&mut pass)? {
                let (rows, mut message) = (batch.batch.rows, Vec::new());
                self.evaluate_batch(set, index, batch)?;
                if rows > 0 {
                    weights::write(&self.outputs_by_row(names, rows)?, &mut message)?;
                }
                let shares = self.ranks.all_gather(&message)?;
                for share in
                    shares.iter().filter(|share| self.ranks.rank() == 0 && !share.is_empty())
                {
                    let mut outputs = weights::read(share)?;
                    outputs.sort_by_key(|(name, _)| names.iter().position(|own| own == name));
                    sink(outputs)?;
                }
            }
        }
        self.engine.end_evaluation()
    }

    fn outputs_by_row(&self, names: &[String], rows: usize) -> Result<NamedArrays> {
        let all = self.engine.list(TensorKind::Output).into_iter();
        let by_row: Vec<String> =
            all.filter(|(_, shape)| shape.first() == Some(&rows)).map(|o| o.0).collect();
        ensure!(
            !by_row.is_empty(),
            "the model has no output with a value for each row; return one, such as logits"
        );
        let read = |name: &String| {
            let array = self.engine.read(TensorKind::Output, name)?;
            ensure!(
                by_row.contains(name),
                "output \"{name}\" has no value for each row; these have: {}",
                by_row.join(", ")
            );
            Ok((name.clone(), array))
        };
        if names.is_empty() { &by_row[..] } else { names }.iter().map(read).collect()
    }
}
