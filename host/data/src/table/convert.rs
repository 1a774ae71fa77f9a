//! Reads a table's cells into the parts of a cache entry.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use anyhow::{Result, anyhow, bail, ensure};

use super::features::{self, Feature};
use super::inherited::Inherited;
use super::selection;
use crate::cache::Part;
use crate::config::{Missing, TableConfig};
use crate::notes;
use crate::options::ReadOptions;
use crate::records::limits::MAX_COLUMNS;
use crate::records::{
    Cell, ColumnIndex, LabelWriter, Labels, NumberFormat, Position, Records, Target, Unlabelled,
    Vocabulary,
};
use crate::spelling::excerpt;

/// One table's conversion.
pub struct Conversion<'a> {
    pub config: &'a TableConfig,
    /// The run's first table, if this is a later one.
    pub first: Option<&'a Inherited>,
    pub reading: ReadOptions,
}

impl Conversion<'_> {
    fn target_name(&self) -> Option<&str> {
        self.config.target.as_deref().or_else(|| Some(&self.first?.target.as_ref()?.0))
    }

    /// Column names that identify the header row.
    pub fn wanted_names(&self) -> Vec<&str> {
        let listed = self.config.features.as_ref().and_then(|names| names.first());
        let feature = listed.or_else(|| Some(&self.first?.features.first()?.name));
        self.target_name().into_iter().chain(feature.map(String::as_str)).collect()
    }

    /// Writes `x` and `y`, and returns what they hold and the number of samples.
    pub fn run(&self, records: &Records, parts: &mut [Part; 2]) -> Result<(Inherited, usize)> {
        let (config, ReadOptions { to_predict, guessing }) = (self.config, self.reading);
        let target = match self.target_name() {
            Some(name) if to_predict => records.find(name)?,
            name => name.map(|name| records.column(name)).transpose()?,
        };
        let columns = match self.first {
            Some(first) => selection::of_later_table(records, config, first)?,
            None => selection::of_first_table(records, config, target, guessing)?,
        };
        ensure!(!columns.is_empty(), "it has no column for x; is delimiter needed?");
        ensure!(target.is_none_or(|at| !columns.contains(&at)), "features lists the target");
        let target = match target {
            Some(column) if to_predict && records.has_no_labels(column)? => None,
            target => target,
        };
        let categorical = self.categorical_columns(records, &columns)?;
        let numbers = columns.iter().copied().filter(|at| !categorical.contains(at)).chain(target);
        let format = NumberFormat::infer(records, &Vec::from_iter(numbers), config.decimal)?;

        let missing = self.missing()?;
        let labels = target.map(|column| self.labels(records, column, missing.is_some(), &format));
        let table = Inherited {
            features: self.features(records, &columns, &categorical, &format)?,
            target: target.map(|at| records.columns()[at].clone()).zip(labels.transpose()?),
            missing,
            encoding: records.legacy_encoding(),
        };
        let cells = CellReader::new(records, &table, &columns, &format, self.first.is_none());
        let rows = self.write(cells, target, parts)?;
        if self.first.is_none() {
            report_features(&table.features);
        }
        Ok((table, rows))
    }

    fn categorical_columns(&self, records: &Records, columns: &[usize]) -> Result<BTreeSet<usize>> {
        let listed = self.config.categorical.as_deref().unwrap_or_default();
        let listed = ColumnIndex::new(records.columns()).require_all(listed)?;
        let allowed: BTreeSet<usize> = match self.first {
            Some(first) => (columns.iter().zip(&first.features))
                .filter_map(|(&at, feature)| feature.categories.as_ref().map(|_| at))
                .collect(),
            None => columns.iter().copied().collect(),
        };
        if let Some(&at) = listed.iter().find(|at| !allowed.contains(at)) {
            let name = excerpt(&records.columns()[at]);
            ensure!(self.first.is_some(), "categorical lists \"{name}\", which is no feature");
            bail!("categorical lists \"{name}\", which the run's training set did not list");
        }
        Ok(if self.first.is_some() { allowed } else { listed.into_iter().collect() })
    }

    /// Statistics come from the training set alone, but any table can name a constant.
    fn missing(&self) -> Result<Option<Missing>> {
        let Some(first) = self.first else { return Ok(self.config.missing) };
        match (first.missing, self.config.missing) {
            (Some(inherited), Some(given)) if given != inherited => {
                notes::warn("missing has no effect: the run keeps its own fill values".into());
                Ok(first.missing)
            }
            (None, Some(Missing::Mean | Missing::Median)) => bail!(
                "missing needs the statistics of the training set, which did not set it; set it in \
                 data.train before the run starts, or give a number"
            ),
            (inherited, given) => Ok(inherited.or(given)),
        }
    }

    fn features(
        &self,
        records: &Records,
        columns: &[usize],
        categorical: &BTreeSet<usize>,
        format: &NumberFormat,
    ) -> Result<Vec<Feature>> {
        if let Some(first) = self.first {
            return Ok(first.features.clone());
        }
        let categorical = Vec::from_iter(categorical.iter().copied());
        let found = features::find_categories(records, &categorical, format)?;
        let found: HashMap<usize, Vec<String>> = categorical.into_iter().zip(found).collect();
        let feature = |&at: &usize| Feature {
            name: records.columns()[at].clone(),
            categories: found.get(&at).cloned(),
            fill: None,
        };
        let all: Vec<Feature> = columns.iter().map(feature).collect();
        let width = features::width(&all);
        ensure!(
            width <= MAX_COLUMNS,
            "x would have {width} values, and the limit is {MAX_COLUMNS}"
        );
        Ok(all)
    }

    fn labels(
        &self,
        records: &Records,
        column: usize,
        allows_missing: bool,
        format: &NumberFormat,
    ) -> Result<Labels> {
        let (task, classes) = (self.config.task, self.config.classes.as_deref());
        match self.first.and_then(|first| first.target.as_ref()) {
            Some((_, labels)) => labels.for_later_set(task, classes),
            None => {
                let guessing = self.reading.guessing;
                Target { column, task, classes, allows_missing, guessing }.infer(records, format)
            }
        }
    }

    /// Gives the number of samples.
    fn write(
        &self,
        mut reader: CellReader,
        target: Option<usize>,
        [x, y]: &mut [Part; 2],
    ) -> Result<usize> {
        let CellReader { records, table, format, .. } = reader;
        let unlabelled = match table.missing {
            _ if self.reading.to_predict => Unlabelled::Keep,
            Some(_) => Unlabelled::Skip,
            None => Unlabelled::SkipMarked,
        };
        let mut labels = (target.zip(table.target.as_ref()))
            .map(|(at, (_, labels))| (at, LabelWriter::new(labels, at, format, unlabelled)));
        let width = reader.columns.len();
        let mut columns: Vec<usize> = reader.columns.iter().copied().chain(target).collect();
        // Only its first cell tells a row of totals from data, so read that even if it is ignored.
        let may_have_totals =
            matches!(records.first_shard(), Records::Delimited(_)) && target != Some(0);
        columns.extend(may_have_totals.then_some(0));

        let (mut rows, mut totals, mut first_empty) = (0, None, None);
        records.for_each(&columns, &mut |position, cells| {
            totals = (may_have_totals && cells.last().is_some_and(Cell::names_totals))
                .then_some(position);
            if let Some((column, labels)) = &mut labels
                && !records.at(position, *column, labels.write(&cells[width], y))?
            {
                return Ok(());
            }
            let is_empty = self.reading.to_predict && cells[..width].iter().all(Cell::is_blank);
            first_empty = first_empty.or(is_empty.then_some(position));
            for (feature, cell) in cells[..width].iter().enumerate() {
                let value =
                    if is_empty { f32::NAN } else { reader.read(position, feature, cell)? };
                x.write_all(&value.to_le_bytes())?;
            }
            rows += 1;
            Ok(())
        })?;
        if let Some(position) = totals {
            bail!("{position} looks like a row of totals; remove it, or if it is data, move it up");
        }
        labels.map(|(_, labels)| labels.finish()).transpose()?;
        ensure!(rows > 0, "it has no rows below its header");
        if let Some(position) = first_empty {
            let values = if table.missing.is_some() { "the fill values" } else { "NaN" };
            notes::warn(format!(
                "empty rows, such as {position}, keep their place in the output; the model gets \
                 {values} for them"
            ));
        }
        reader.report_missing();
        Ok(rows)
    }
}

fn report_features(all: &[Feature]) {
    let names = notes::list(all.iter().map(|feature| &feature.name));
    notes::info(format!("x has {} values, from the columns {names}", features::width(all)));
    let categorical =
        all.iter().filter_map(|feature| Some((&feature.name, feature.categories.as_ref()?)));
    for (name, categories) in categorical.take(notes::MAX_LISTED) {
        let (name, categories) = (excerpt(name), notes::list(categories));
        notes::info(format!("column \"{name}\" gives one value for each of {categories}"));
    }
}

/// Turns the cells of features into what the cache holds.
struct CellReader<'a> {
    records: &'a Records,
    table: &'a Inherited,
    /// The column of each feature.
    columns: &'a [usize],
    format: &'a NumberFormat,
    is_first_table: bool,
    categories: Vec<Option<Vocabulary>>,
    /// How many cells of each feature were missing.
    missing: Vec<usize>,
    /// How many cells held a category that the training set lacks, and the first of them.
    unknown: Option<(usize, String)>,
}

impl<'a> CellReader<'a> {
    fn new(
        records: &'a Records,
        table: &'a Inherited,
        columns: &'a [usize],
        format: &'a NumberFormat,
        is_first_table: bool,
    ) -> Self {
        let vocabulary = |feature: &Feature| feature.categories.as_deref().map(Vocabulary::new);
        let (categories, missing) =
            (table.features.iter().map(vocabulary).collect(), vec![0; columns.len()]);
        Self { records, table, columns, format, is_first_table, categories, missing, unknown: None }
    }

    fn read(&mut self, position: Position, feature: usize, cell: &Cell) -> Result<f32> {
        let (records, column) = (self.records, self.columns[feature]);
        let Some(categories) = &self.categories[feature] else {
            return match self.format.number(column, cell, "mend it") {
                Ok(value) => Ok(value as f32),
                Err(_) if self.table.missing.is_some() && cell.is_missing() => {
                    self.missing[feature] += 1;
                    Ok(f32::NAN)
                }
                Err(error) => {
                    records.at(position, column, Err(anyhow!("{error}{}", self.advice())))
                }
            };
        };
        let name = records.at(position, column, features::category(cell, column, self.format))?;
        let number = name.as_ref().and_then(|name| categories.find(name));
        match (name, number) {
            (None, _) => self.missing[feature] += 1,
            (Some(name), None) => {
                let (name, column) = (excerpt(&name), excerpt(&records.columns()[column]));
                let first = || (0, format!("{name:?} in {position}, column \"{column}\""));
                self.unknown.get_or_insert_with(first).0 += 1;
            }
            _ => {}
        }
        Ok(number.map_or(f32::NAN, |number| number as f32))
    }

    /// The keys that would make the whole table readable, so that one refusal names them all.
    fn advice(&self) -> String {
        let is_numeric = |&(at, _): &(usize, &usize)| self.categories[at].is_none();
        let columns: Vec<usize> =
            self.columns.iter().enumerate().filter(is_numeric).map(|(_, &at)| at).collect();
        let (mut words, mut gaps) = (BTreeSet::new(), BTreeSet::new());
        // A fault further down only cuts the lists short.
        let _ = self.records.for_each(&columns, &mut |_, cells| {
            for (&column, cell) in columns.iter().zip(cells) {
                if cell.is_missing() {
                    gaps.insert(column);
                } else if matches!(self.format.try_number(column, cell), Ok(None))
                    || matches!(cell, Cell::List(_) | Cell::Other(_))
                {
                    words.insert(column);
                }
            }
            Ok(())
        });
        gaps.retain(|column| !words.contains(column) && self.table.missing.is_none());
        let list =
            |set: &BTreeSet<usize>| notes::list(set.iter().map(|&at| &self.records.columns()[at]));
        let mut advice = String::new();
        if self.is_first_table && !words.is_empty() {
            advice += &format!(". Or list in categorical or in ignore each of {}", list(&words));
        }
        if !gaps.is_empty() {
            let fill = if self.is_first_table {
                "\"mean\""
            } else {
                "\"mean\" in data.train, or to a number here"
            };
            advice +=
                &format!(". To fill in what is missing from {}, set missing = {fill}", list(&gaps));
        }
        advice
    }

    fn report_missing(&self) {
        for (is_categorical, effect) in [(false, "filled in"), (true, "in no category")] {
            let affected = (0..self.columns.len()).filter(|&at| {
                self.missing[at] > 0 && self.categories[at].is_some() == is_categorical
            });
            let count: usize = affected.clone().map(|at| self.missing[at]).sum();
            if count > 0 {
                let names = notes::list(affected.map(|at| &self.table.features[at].name));
                notes::info(format!("{count} missing cells of {names} are {effect}"));
            }
        }
        if let Some((count, first)) = &self.unknown {
            notes::warn(format!(
                "a category that the training set lacks gives zeros, as does {first} ({count} in all)"
            ));
        }
    }
}
