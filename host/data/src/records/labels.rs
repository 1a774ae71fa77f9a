//! The target column: whether it holds classes or quantities, and how classes are numbered.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use crate::config::Task;
use anyhow::{Result, bail, ensure};
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};

use super::cell::{Cell, Position};
use super::numbers::NumberFormat;
use super::reader::Records;
use crate::spelling::{canonical, fuzzy_key};
use crate::tensors::ElementType;

/// The most distinct labels that are counted, so that memory does not grow with the samples.
const MAX_CLASSES: usize = 1 << 16;
/// Up to this many distinct labels are taken as classes, however rarely each occurs.
const FEW_CLASSES: usize = 20;
/// Words that stand for a missing value, or mark a spreadsheet's last row.
const NO_LABELS: [&str; 8] = ["n/a", "#n/a", "na", "<na>", "nan", "null", "?", "total"];

/// How the cells of a target column become numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Labels {
    /// Each is a quantity.
    Quantities,
    /// Each is the number of a class.
    Numbers,
    /// Each is the name of a class.
    Names {
        numbers: BTreeMap<String, usize>,
        /// Whether the run file lists them, so that a cell may also give a class's number.
        listed: bool,
    },
}

impl Labels {
    /// Decides from the run file and, where that does not say, from the cells of `column`.
    pub fn infer(
        records: &Records,
        column: usize,
        number_format: &NumberFormat,
        task: Option<Task>,
        classes: Option<&[String]>,
    ) -> Result<Self> {
        if let Some(classes) = classes {
            let mut seen = BTreeSet::new();
            if let Some(name) = classes.iter().find(|name| !seen.insert(canonical(name))) {
                bail!("classes lists {name:?} twice, but for spaces or accents; remove one");
            }
            return Ok(Self::names(classes.iter().map(|name| canonical(name)), true));
        }
        if task == Some(Task::Regression) {
            return Ok(Self::Quantities);
        }
        let mut seen = ColumnStats::default();
        records.for_each(&[column], &mut |position, cells| {
            records.at(position, column, seen.note(position, &cells[0], number_format, column))
        })?;
        let name = &records.columns()[column];
        let classifies = task == Some(Task::Classification);
        match &seen.first_word {
            Some((position, word)) if seen.numbers * 2 > seen.rows && !classifies => bail!(
                "{position}, column \"{name}\": {word:?} stands among numbers; mend it, or set \
                 task = \"classification\""
            ),
            Some(_) => seen.words(name, classifies),
            None => seen.numbers(name, classifies),
        }
    }

    fn names(names: impl IntoIterator<Item = String>, listed: bool) -> Self {
        Self::Names { numbers: names.into_iter().zip(0..).collect(), listed }
    }

    /// Fails if another dataset's `task` or `classes` contradict these labels.
    pub fn confirm(&self, task: Option<Task>, classes: Option<&[String]>) -> Result<()> {
        let own = if *self == Self::Quantities { Task::Regression } else { Task::Classification };
        ensure!(
            task.is_none_or(|task| task == own),
            "task differs from data.train's; set it there"
        );
        let classes = classes.map(|names| names.iter().map(|name| canonical(name)).collect());
        let same = classes.is_none() || classes == self.class_names();
        ensure!(same, "classes differ from data.train's; list them there");
        Ok(())
    }

    /// The type of what [`Self::write`] writes.
    pub fn element(&self) -> ElementType {
        if *self == Self::Quantities { ElementType::F32 } else { ElementType::I64 }
    }

    /// The name of each class by number, where they have names.
    pub fn class_names(&self) -> Option<Vec<String>> {
        let Self::Names { numbers, .. } = self else { return None };
        let by_number: BTreeMap<_, _> = numbers.iter().map(|(name, at)| (at, name)).collect();
        Some(by_number.into_values().cloned().collect())
    }

    /// Writes the label in a cell of `column`.
    pub fn write(
        &self,
        column: usize,
        cell: &Cell,
        number_format: &NumberFormat,
        out: &mut impl Write,
    ) -> Result<()> {
        let class = match self {
            Self::Quantities => {
                let value = number_format.number(column, cell, "the target is a quantity")? as f32;
                return Ok(out.write_all(&value.to_le_bytes())?);
            }
            Self::Numbers => {
                let value =
                    number_format.number(column, cell, "the training set numbers its classes")?;
                ensure!(is_class(value, 1 << 31), "{value} is no class: 0, 1, 2 and so on");
                value as usize
            }
            Self::Names { numbers, listed } => {
                look_up(numbers, *listed, &canonical(&cell.word()?), || {
                    number_format.try_number(column, cell)
                })?
            }
        };
        Ok(out.write_all(&(class as i64).to_le_bytes())?)
    }
}

fn is_class(value: f64, classes: usize) -> bool {
    value.fract() == 0.0 && (0.0..classes as f64).contains(&value)
}

fn look_up(
    numbers: &BTreeMap<String, usize>,
    listed: bool,
    word: &str,
    as_number: impl FnOnce() -> Result<Option<f64>>,
) -> Result<usize> {
    if let Some(&class) = numbers.get(word) {
        return Ok(class);
    }
    let own = fuzzy_key(word);
    let mut alike = numbers.iter().filter(|(name, _)| fuzzy_key(name) == own);
    if let (Some((_, &class)), None) = (alike.next(), alike.next()) {
        return Ok(class);
    }
    if let Some(value) = as_number()? {
        if let Some(&class) = numbers.get(&value.to_string()) {
            return Ok(class);
        }
        let all_words = || numbers.keys().all(|name| name.parse::<f64>().is_err());
        if listed && is_class(value, numbers.len()) && all_words() {
            return Ok(value as usize);
        }
    }
    let closest = suggest::closest(word, numbers.keys().map(String::as_str));
    let others = numbers.keys().map(String::as_str).filter(|name| Some(*name) != closest);
    let hint = suggest::hint(word, closest.into_iter().chain(others).take(FEW_CLASSES));
    bail!("{word:?} is no class of the training set ({hint}); mend it, or list all in classes")
}

/// What the cells of a target column hold.
#[derive(Default)]
struct ColumnStats {
    rows: usize,
    /// How many cells are numbers.
    numbers: usize,
    /// Each spelling, with where it first stands.
    spellings: BTreeMap<String, Position>,
    first_word: Option<(Position, String)>,
    first_fraction: Option<(Position, f64)>,
    wholes: BTreeSet<i64>,
    /// Whether a whole number is written as a float, such as `2.0`.
    float_spelling: bool,
}

impl ColumnStats {
    fn note(
        &mut self,
        position: Position,
        cell: &Cell,
        number_format: &NumberFormat,
        at: usize,
    ) -> Result<()> {
        let word = canonical(&cell.word()?);
        // `true` and `false` make better names than 1 and 0, and sort the same.
        let has_digit =
            matches!(cell, Cell::Float(_)) || word.contains(|c: char| c.is_ascii_digit());
        self.rows += 1;
        match number_format.try_number(at, cell)?.filter(|_| has_digit) {
            None => drop(self.first_word.get_or_insert_with(|| (position, word.clone()))),
            Some(value) => {
                self.numbers += 1;
                self.float_spelling |= matches!(cell, Cell::Float(_)) || word.contains(['.', ',']);
                if value.fract() != 0.0 {
                    self.first_fraction.get_or_insert((position, value));
                } else if self.wholes.len() <= MAX_CLASSES {
                    self.wholes.insert(value as i64);
                }
            }
        }
        if self.spellings.len() <= MAX_CLASSES {
            self.spellings.entry(word).or_insert(position);
        }
        Ok(())
    }

    fn words(self, column: &str, classifies: bool) -> Result<Labels> {
        let count = self.spellings.len();
        ensure!(count <= MAX_CLASSES, "column \"{column}\" has too many labels; list the classes");
        ensure!(
            classifies || count <= FEW_CLASSES || count * 2 <= self.rows,
            "column \"{column}\" has {count} different labels in {} rows; if they are classes, set \
             task = \"classification\"",
            self.rows
        );
        let mut by_fuzzy_key = BTreeMap::new();
        for (word, position) in &self.spellings {
            let own = fuzzy_key(word);
            ensure!(
                !NO_LABELS.contains(&&*own),
                "{position}, column \"{column}\": {word:?} looks like no label; mend or remove the \
                 row, or list all classes in classes"
            );
            if let Some((other, other_position)) = by_fuzzy_key.insert(own, (word, position)) {
                bail!(
                    "{position}, column \"{column}\": {word:?} is nearly the same as {other:?} \
                     in {other_position}; spell them alike, or list the classes in classes"
                );
            }
        }
        Ok(Labels::names(self.spellings.into_keys(), false))
    }

    fn numbers(self, column: &str, classifies: bool) -> Result<Labels> {
        if let Some((position, value)) = self.first_fraction {
            ensure!(
                !classifies,
                "{position}, column \"{column}\": {value} is no class; list the classes"
            );
            return Ok(Labels::Quantities);
        }
        let (Some(&least), Some(&most)) = (self.wholes.first(), self.wholes.last()) else {
            bail!("it has no rows below its header");
        };
        let count = self.wholes.len();
        let small = least >= 0 && most <= FEW_CLASSES as i64;
        let counted_off = matches!(least, 0 | 1) && most < 2 * count as i64;
        let recurring = count * 4 <= self.rows && (count <= FEW_CLASSES || counted_off);
        if !(classifies || small || recurring) {
            ensure!(
                self.float_spelling,
                "column \"{column}\" holds whole numbers from {least} to {most}, which could be \
                 classes or quantities; set task = \"classification\" or task = \"regression\""
            );
            return Ok(Labels::Quantities);
        }
        if self.float_spelling && !classifies {
            tracing::warn!(
                "column \"{column}\" holds whole numbers only, which are taken as classes; set \
                 task = \"regression\" if they are quantities"
            );
        }
        if least >= 0 && most < MAX_CLASSES as i64 {
            return Ok(Labels::Numbers);
        }
        ensure!(count <= MAX_CLASSES, "column \"{column}\" has too many labels; list the classes");
        Ok(Labels::names(self.wholes.iter().map(i64::to_string), false))
    }
}
