//! Guesses whether a training set's target holds classes or quantities, and how to number them.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::cell::{Cell, Position};
use super::labels::{Labels, marks_no_label};
use super::numbers::NumberFormat;
use super::reader::Records;
use super::vocabulary::means_missing;
use crate::config::Task;
use crate::notes;
use crate::options::Guessing;
use crate::spelling::{excerpt, fuzzy_key};

/// The most distinct labels that are counted, so that memory does not grow with the samples.
const MAX_CLASSES: usize = 1 << 16;
/// Up to this many distinct labels are taken as classes, however rarely each occurs.
const FEW_CLASSES: usize = 20;
const IF_QUANTITIES: &str = "set task = \"regression\" if they are quantities";

/// What is known of a target column before its cells are read.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub column: usize,
    pub task: Option<Task>,
    pub classes: Option<&'a [String]>,
    /// Whether a row may lack its label.
    pub allows_missing: bool,
    pub guessing: Guessing,
}

impl Target<'_> {
    /// Decides from the run file and, where that does not say, from the cells.
    pub fn infer(self, records: &Records, number_format: &NumberFormat) -> Result<Labels> {
        if let Some(classes) = self.classes {
            return Labels::listed(classes);
        }
        if self.task == Some(Task::Regression) {
            return Ok(Labels::Quantities);
        }
        let (column, mut seen) = (self.column, LabelSurvey::default());
        records.for_each(&[column], &mut |position, cells| {
            if self.allows_missing && cells[0].is_missing() {
                return Ok(());
            }
            records.at(position, column, seen.observe(position, &cells[0], number_format, column))
        })?;
        let name = excerpt(&records.columns()[column]);
        let classifies = self.task == Some(Task::Classification);
        match &seen.first_word {
            Some((position, word)) if seen.numbers * 2 > seen.rows && !classifies => bail!(
                "{position}, column \"{name}\": {:?} stands among numbers; mend it, or set \
                 task = \"classification\"",
                excerpt(word)
            ),
            Some(_) => seen.labels_from_words(name, classifies),
            None => seen.labels_from_numbers(name, classifies, self.guessing),
        }
    }
}

/// What the cells of a target column hold.
#[derive(Default)]
struct LabelSurvey {
    rows: usize,
    /// How many cells are numbers.
    numbers: usize,
    /// Each spelling, with where it first stands.
    spellings: BTreeMap<String, Position>,
    first_word: Option<(Position, String)>,
    first_fraction: Option<(Position, f64)>,
    /// How often each whole number occurs.
    wholes: BTreeMap<i64, usize>,
    /// Whether a whole number is written as a float, such as `2.0`.
    float_spelling: bool,
}

impl LabelSurvey {
    fn observe(
        &mut self,
        position: Position,
        cell: &Cell,
        number_format: &NumberFormat,
        at: usize,
    ) -> Result<()> {
        let word = cell.name("label")?;
        // `true` and `false` make better names than 1 and 0, and sort the same.
        let has_digit = matches!(cell, Cell::Float(_)) || word.contains(char::is_numeric);
        self.rows += 1;
        match number_format.try_number(at, cell)?.filter(|_| has_digit) {
            None => drop(self.first_word.get_or_insert_with(|| (position, word.clone()))),
            Some(value) => {
                self.numbers += 1;
                self.float_spelling |= matches!(cell, Cell::Float(_)) || word.contains(['.', ',']);
                if value.fract() != 0.0 {
                    self.first_fraction.get_or_insert((position, value));
                } else if self.wholes.len() <= MAX_CLASSES {
                    *self.wholes.entry(value as i64).or_default() += 1;
                }
            }
        }
        if self.spellings.len() <= MAX_CLASSES {
            self.spellings.entry(word).or_insert(position);
        }
        Ok(())
    }

    fn labels_from_words(self, column: &str, classifies: bool) -> Result<Labels> {
        let count = self.spellings.len();
        check_count(column, count)?;
        ensure!(
            classifies || count <= FEW_CLASSES || count * 2 <= self.rows,
            "column \"{column}\" has {count} different labels in {} rows; if they are classes, set \
             task = \"classification\"",
            self.rows
        );
        let mut by_fuzzy_key = BTreeMap::new();
        for (word, position) in &self.spellings {
            let (key, word) = (fuzzy_key(word), excerpt(word));
            ensure!(
                !means_missing(&key) && key != "total",
                "{position}, column \"{column}\": {word:?} looks like no label; mend or remove the \
                 row, or list all classes in classes"
            );
            if let Some((other, other_position)) = by_fuzzy_key.insert(key, (word, position)) {
                bail!(
                    "{position}, column \"{column}\": {word:?} is nearly the same as {other:?} \
                     in {other_position}; spell them alike, or list the classes in classes"
                );
            }
        }
        let names: Vec<String> = self.spellings.into_keys().collect();
        notes::info(format!(
            "column \"{column}\" holds {count} classes, numbered in this order: {}",
            notes::list(&names)
        ));
        Ok(Labels::Names { names, listed: false })
    }

    fn labels_from_numbers(
        mut self,
        column: &str,
        classifies: bool,
        guessing: Guessing,
    ) -> Result<Labels> {
        if let Some((position, value)) = self.first_fraction {
            ensure!(
                !classifies,
                "{position}, column \"{column}\": {value} is no class; list the classes"
            );
            notes::info(format!("column \"{column}\" holds fractions, so the task is regression"));
            return Ok(Labels::Quantities);
        }
        ensure!(self.rows > 0, "it has no rows with a label below its header");
        let is_current = guessing == Guessing::Current;
        let marks = if is_current { self.take_unlabelled(column)? } else { BTreeMap::new() };
        let mut wholes = self.wholes.keys().copied();
        let Some(least) = wholes.next() else { return Ok(Labels::Numbers) };
        let (most, count) = (wholes.next_back().unwrap_or(least), self.wholes.len());

        let few = FEW_CLASSES as i64;
        let recur = count * 4 <= self.rows;
        let is_small =
            most <= few && (least >= 0 || least >= -few && recur && count <= FEW_CLASSES);
        let is_dense = recur && matches!(least, 0 | 1) && most < 2 * count as i64;
        let few_recur = recur && count <= FEW_CLASSES;
        if !(classifies || is_small || is_dense || few_recur && !is_current) {
            let least = marks.keys().next().map_or(least, |&mark| mark);
            ensure!(
                self.float_spelling && !few_recur,
                "column \"{column}\" holds whole numbers from {least} to {most}, which could be \
                 classes or quantities; set task = \"classification\" or task = \"regression\""
            );
            notes::info(format!(
                "column \"{column}\" holds whole numbers that are written as floats and seldom \
                 recur, so the task is regression"
            ));
            return Ok(Labels::Quantities);
        }

        // Such codes were rounded when they were read as numbers, so only their digits tell them apart.
        if is_current && least.unsigned_abs().max(most.unsigned_abs()) >= 1 << f64::MANTISSA_DIGITS
        {
            self.spellings.retain(|word, _| !word.parse().is_ok_and(marks_no_label));
            return self.labels_from_words(column, true);
        }

        // Codes such as prices or years would give a model thousands of outputs that mean nothing.
        let is_sparse = is_current && most >= 1000 && most / 10 >= count as i64;
        let advice = if classifies { String::new() } else { format!("; {IF_QUANTITIES}") };
        let log = if self.float_spelling && !classifies { notes::warn } else { notes::info };
        if least >= 0 && most < MAX_CLASSES as i64 && !is_sparse {
            log(format!("column \"{column}\" holds the classes {least} to {most}{advice}"));
            return Ok(Labels::Numbers);
        }
        check_count(column, count)?;
        let names: Vec<String> = self.wholes.keys().map(i64::to_string).collect();
        notes::warn(format!(
            "column \"{column}\" holds {count} classes, renumbered from 0 in this order: {}; list \
             others in classes if that is wrong{advice}",
            notes::list(&names)
        ));
        Ok(Labels::Names { names, listed: false })
    }

    /// Takes out -1 and -100 where they mean "no label": beside class numbers that go beyond 1.
    fn take_unlabelled(&mut self, column: &str) -> Result<BTreeMap<i64, usize>> {
        let rows_of = |value| self.wholes.get(&value).copied().unwrap_or(0);
        let most = self.wholes.keys().next_back().copied().unwrap_or(0);
        if !self.wholes.range(..0).all(|(&value, _)| marks_no_label(value as f64)) {
            return Ok(BTreeMap::new());
        }
        // -1, 0 and 1 are also the usual grades of sentiment, and -1 and 1 the classes of an SVM.
        if rows_of(-1) > 0 && matches!(most, 0 | 1) {
            ensure!(
                rows_of(-1) * 4 > rows_of(0).min(rows_of(1)),
                "column \"{column}\" holds 0, 1 and a few -1; set classes = [\"0\", \"1\"] if -1 \
                 means no label, or classes = [\"-1\", \"0\", \"1\"] if it is a class"
            );
            return Ok(BTreeMap::new());
        }
        let classes = self.wholes.split_off(&0);
        Ok(std::mem::replace(&mut self.wholes, classes))
    }
}

fn check_count(column: &str, count: usize) -> Result<()> {
    ensure!(
        count <= MAX_CLASSES,
        "column \"{column}\" has more than {MAX_CLASSES} different labels; list the classes"
    );
    Ok(())
}
