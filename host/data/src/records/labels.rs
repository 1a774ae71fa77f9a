//! How the cells of a target column become `y`.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::numbers::NumberFormat;
use super::reader::Records;
use super::vocabulary::{Vocabulary, means_missing};
use crate::batch::IGNORE_INDEX;
use crate::config::Task;
use crate::notes;
use crate::spelling::{canonical, excerpt};
use crate::tensors::ElementType;

/// Whether `value` stands for "no label": Hugging Face's -1, or PyTorch's -100.
pub(super) fn marks_no_label(value: f64) -> bool {
    value == -1.0 || value == IGNORE_INDEX as f64
}

/// What a target column holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Labels {
    /// Each cell is a regression target.
    Quantities,
    /// Each is the number of a class.
    Numbers,
    /// Each is the name of a class.
    Names {
        /// By number.
        names: Vec<String>,
        /// Whether the run file lists them, so that a cell may also give a class's number.
        listed: bool,
    },
}

impl Labels {
    /// The classes that the run file lists.
    pub(super) fn listed(classes: &[String]) -> Result<Self> {
        let names: Vec<String> = classes.iter().map(|name| canonical(name)).collect();
        let vocabulary = Vocabulary::new(&names);
        if let Some(at) = (0..names.len()).find(|&at| vocabulary.find(&names[at]) != Some(at)) {
            let again = &classes[vocabulary.find(&names[at]).unwrap_or(at)];
            bail!("classes lists {again:?} twice, but for spaces or accents; remove one");
        }
        Ok(Self::Names { names, listed: true })
    }

    /// The labels of a later dataset, which has its own `task` and `classes`. Those may give other
    /// names to the classes, but no other numbers.
    pub fn for_later_set(&self, task: Option<Task>, classes: Option<&[String]>) -> Result<Self> {
        let inherited =
            if *self == Self::Quantities { Task::Regression } else { Task::Classification };
        ensure!(
            task.is_none_or(|task| task == inherited),
            "task differs from the training set's; set it in data.train, before the run starts"
        );
        let Some(classes) = classes else { return Ok(self.clone()) };
        let (later, first) = (Self::listed(classes)?, self.class_names().unwrap_or_default());
        let vocabulary = Vocabulary::new(&first);
        let stays = |(at, name): (usize, &String)| {
            vocabulary.find(&canonical(name)).is_none_or(|number| number == at)
        };
        ensure!(
            classes.len() == first.len() && classes.iter().enumerate().all(stays),
            "classes differ in number or order from the training set's ({}); list them in \
             data.train, before the run starts",
            if first.is_empty() { "which have no names".into() } else { notes::list(&first) }
        );
        Ok(later)
    }

    /// The type of what a [`LabelWriter`] writes.
    pub fn element(&self) -> ElementType {
        if *self == Self::Quantities { ElementType::F32 } else { ElementType::I64 }
    }

    /// The name of each class by number, where they have names.
    pub fn class_names(&self) -> Option<Vec<String>> {
        let Self::Names { names, .. } = self else { return None };
        Some(names.clone())
    }
}

impl Records {
    /// Whether each row leaves `column` empty or holds -1, as where labels are yet to be predicted.
    pub fn has_no_labels(&self, column: usize) -> Result<bool> {
        let mut has_none = true;
        self.for_each(&[column], &mut |_, cells| {
            let is_mark =
                || cells[0].word().is_ok_and(|word| word.parse().is_ok_and(marks_no_label));
            has_none = has_none && (cells[0].is_blank() || is_mark());
            Ok(())
        })?;
        Ok(has_none)
    }
}

/// What becomes of a row without a label.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unlabelled {
    /// One marked with -1 is left out, and an empty one is refused.
    SkipMarked,
    /// It is left out.
    Skip,
    /// It stays, as does one whose label cannot be read, since a prediction needs none.
    Keep,
}

/// Reads the labels of one column.
pub struct LabelWriter<'a> {
    labels: &'a Labels,
    vocabulary: Vocabulary,
    /// Whether a number that is no class's name is a class's position.
    takes_positions: bool,
    column: usize,
    number_format: &'a NumberFormat,
    unlabelled: Unlabelled,
    written: usize,
    skipped: usize,
}

impl<'a> LabelWriter<'a> {
    /// A writer for the cells of `column`.
    pub fn new(
        labels: &'a Labels,
        column: usize,
        number_format: &'a NumberFormat,
        unlabelled: Unlabelled,
    ) -> Self {
        let names = labels.class_names().unwrap_or_default();
        Self {
            labels,
            vocabulary: Vocabulary::new(&names),
            takes_positions: matches!(labels, Labels::Names { listed: true, .. })
                && names.iter().all(|name| name.parse::<f64>().is_err()),
            column,
            number_format,
            unlabelled,
            written: 0,
            skipped: 0,
        }
    }

    /// Writes the label in `cell`, and says whether its row is a sample.
    pub fn write(&mut self, cell: &Cell, out: &mut impl Write) -> Result<bool> {
        let label = match (self.read(cell), self.unlabelled) {
            (Err(_), Unlabelled::Keep) => None,
            (Err(_), Unlabelled::Skip) if cell.is_missing() => None,
            (label, _) => label?,
        };
        if label.is_none() && self.unlabelled != Unlabelled::Keep {
            self.skipped += 1;
            return Ok(false);
        }
        match self.labels {
            Labels::Quantities => out.write_all(&(label.unwrap_or(0.0) as f32).to_le_bytes())?,
            _ => out.write_all(&label.map_or(IGNORE_INDEX, |class| class as i64).to_le_bytes())?,
        }
        self.written += 1;
        Ok(true)
    }

    /// Says how many rows were left out, and refuses a dataset that has no others.
    pub fn finish(self) -> Result<()> {
        let Self { written, skipped, .. } = self;
        let mark = if self.unlabelled == Unlabelled::Skip { "-1, or missing" } else { "-1" };
        ensure!(
            written > 0 || skipped == 0,
            "no row has a label (each is {mark}), so it can serve only `roundpen predict`"
        );
        if skipped > 0 {
            let rows = written + skipped;
            notes::warn(format!(
                "{skipped} of {rows} rows have no label ({mark}) and are left out"
            ));
        }
        Ok(())
    }

    /// A quantity or the number of a class; `None` for a cell that is marked as having no label.
    fn read(&self, cell: &Cell) -> Result<Option<f64>> {
        let number = |fix| self.number_format.number(self.column, cell, fix);
        match self.labels {
            Labels::Quantities => number("the target is a quantity").map(Some),
            Labels::Numbers => {
                let value = number("the training set numbers its classes")?;
                let is_valid = is_class(value, 1 << 31) || marks_no_label(value);
                ensure!(is_valid, "{value} is no class: 0, 1, 2 and so on");
                Ok(Some(value).filter(|&value| value >= 0.0))
            }
            Labels::Names { names, .. } => Ok(self.look_up(cell, names)?.map(|class| class as f64)),
        }
    }

    fn look_up(&self, cell: &Cell, names: &[String]) -> Result<Option<usize>> {
        let word = cell.name("label")?;
        if let Some(class) = self.vocabulary.find(&word) {
            return Ok(Some(class));
        }
        if let Some(value) = self.number_format.try_number(self.column, cell)? {
            match self.vocabulary.find(&value.to_string()) {
                Some(class) => return Ok(Some(class)),
                None if marks_no_label(value) => return Ok(None),
                None if self.takes_positions && is_class(value, names.len()) => {
                    return Ok(Some(value as usize));
                }
                None => {}
            }
        }
        // The caller would drop the error in these cases, so skip the slow search for a close name.
        let is_skipped = self.unlabelled == Unlabelled::Skip && means_missing(&word);
        if self.unlabelled == Unlabelled::Keep || is_skipped {
            return Ok(None);
        }
        let closest = suggest::closest(&word, names.iter().map(String::as_str));
        let meant = closest.map(|name| format!("did you mean {:?}? ", excerpt(name)));
        bail!(
            "{:?} is no class of the training set ({}Known: {}); mend it, or list all in classes",
            excerpt(&word),
            meant.unwrap_or_default(),
            notes::list(names)
        )
    }
}

fn is_class(value: f64, classes: usize) -> bool {
    value.fract() == 0.0 && (0.0..classes as f64).contains(&value)
}
