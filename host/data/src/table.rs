//! A table of numbers as `x`, with one column as `y`.

use std::io::Write;

use crate::config::TableConfig;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::cache::{self, Part};
use crate::records::{Cell, Labels, NumberFormat, Records};
use crate::shards::Shards;
use crate::spelling::fuzzy_key;
use crate::tensors::{ElementType, Layout, MappedTensor, Tensors};

/// Which columns are features and which is the target. All tables of a run share the first's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Schema {
    features: Vec<String>,
    target: Option<(String, Labels)>,
}

/// Opens a table with the schema in `first`, or stores its own there if that is empty. With
/// `to_predict`, the target column may be missing.
pub fn open(config: &TableConfig, first: &mut Option<Schema>, to_predict: bool) -> Result<Tensors> {
    let shards = Shards::open(&config.file)?;
    shards.named(|| {
        let settings = TableConfig { file: Default::default(), ..config.clone() };
        let key = shards.key("table", &(settings, &first, to_predict))?;
        let ((schema, rows), [x, y]) = cache::get(&key, |parts| {
            let table = Table { config, first: first.as_ref() };
            let wanted = table.wanted_names();
            let records =
                Records::of_shards(&shards, config.delimiter, config.encoding.as_deref(), &wanted)?;
            table.convert(&records, to_predict, parts)
        })?;

        let x = MappedTensor::new(
            Layout::plain(ElementType::F32, vec![rows, schema.features.len()]),
            x,
        )?;
        let mut tensors = vec![("x".to_owned(), x)];
        if let Some((_, labels)) = &schema.target {
            tensors.push((
                "y".into(),
                MappedTensor::new(Layout::plain(labels.element(), vec![rows]), y)?,
            ));
        }
        let target = &first.get_or_insert(schema).target;
        Tensors::new(tensors, target.as_ref().and_then(|(_, labels)| labels.class_names()))
    })
}

fn names_totals(cell: &Cell) -> bool {
    let Cell::Text(text) = cell else { return false };
    matches!(fuzzy_key(text).trim_end_matches(':'), "total" | "totals" | "grandtotal" | "sum")
}

struct Table<'a> {
    config: &'a TableConfig,
    first: Option<&'a Schema>,
}

impl Table<'_> {
    fn target_name(&self) -> Option<&str> {
        self.config.target.as_deref().or_else(|| Some(&self.first?.target.as_ref()?.0))
    }

    fn feature_names(&self) -> Option<&[String]> {
        self.config.features.as_deref().or_else(|| Some(&self.first?.features))
    }

    /// Column names that identify the header row.
    fn wanted_names(&self) -> Vec<&str> {
        let feature = self.feature_names().and_then(<[String]>::first);
        self.target_name().into_iter().chain(feature.map(String::as_str)).collect()
    }

    fn features(&self, records: &Records, target: Option<usize>) -> Result<Vec<usize>> {
        let positions = |names: &[String]| -> Result<Vec<usize>> {
            names.iter().map(|name| records.column(name)).collect()
        };
        let features = match self.feature_names() {
            Some(names) => positions(names)?,
            None => {
                let ignored = positions(self.config.ignore.as_deref().unwrap_or_default())?;
                let named = records.columns().iter().enumerate().filter(|(_, n)| !n.is_empty());
                let kept = named.filter(|(at, _)| Some(*at) != target && !ignored.contains(at));
                // By name, since that is how other datasets will find them.
                positions(&kept.map(|(_, name)| name.clone()).collect::<Vec<_>>())?
            }
        };
        ensure!(!features.is_empty(), "it has no column for x; is delimiter needed?");
        ensure!(target.is_none_or(|at| !features.contains(&at)), "features lists the target");
        let needed = self.first.map_or(features.len(), |first| first.features.len());
        ensure!(features.len() == needed, "features must list {needed} columns, as in data.train");
        Ok(features)
    }

    fn labels(
        &self,
        records: &Records,
        column: usize,
        number_format: &NumberFormat,
    ) -> Result<Labels> {
        let (task, classes) = (self.config.task, self.config.classes.as_deref());
        match self.first.and_then(|first| first.target.as_ref()) {
            Some((_, labels)) => labels.confirm(task, classes).map(|()| labels.clone()),
            None => Labels::infer(records, column, number_format, task, classes),
        }
    }

    /// Writes `x` and `y`, and returns their schema and the number of samples.
    fn convert(
        &self,
        records: &Records,
        to_predict: bool,
        [x, y]: &mut [Part; 2],
    ) -> Result<(Schema, usize)> {
        let target = match self.target_name() {
            Some(name) if to_predict => records.find(name)?,
            name => name.map(|name| records.column(name)).transpose()?,
        };
        let features = self.features(records, target)?;
        let target = match target {
            Some(column) if to_predict && records.is_blank(column)? => None,
            target => target,
        };
        let mut columns: Vec<usize> = features.iter().copied().chain(target).collect();
        let number_format = NumberFormat::infer(records, &columns, self.config.decimal)?;
        let labels =
            target.map(|column| self.labels(records, column, &number_format)).transpose()?;

        // Only its first cell tells a row of totals from data, so read that even if it is ignored.
        let may_have_totals =
            matches!(records.first_shard(), Records::Delimited(_)) && !columns.contains(&0);
        columns.extend(may_have_totals.then_some(0));
        let (mut rows, mut totals) = (0, None);
        records.for_each(&columns, &mut |position, cells| {
            for (&column, cell) in features.iter().zip(cells) {
                let value =
                    number_format.number(column, cell, "mend it, or list the column in ignore");
                x.write_all(&(records.at(position, column, value)? as f32).to_le_bytes())?;
            }
            if let (Some(column), Some(labels)) = (target, &labels) {
                let cell = &cells[features.len()];
                records.at(position, column, labels.write(column, cell, &number_format, y))?;
            }
            totals =
                (may_have_totals && cells.last().is_some_and(names_totals)).then_some(position);
            rows += 1;
            Ok(())
        })?;
        if let Some(position) = totals {
            bail!("{position} looks like a row of totals; remove it, or if it is data, move it up");
        }
        ensure!(rows > 0, "it has no rows below its header");
        let name = |column: usize| records.columns()[column].clone();
        let features = features.into_iter().map(name).collect();
        Ok((Schema { features, target: target.map(name).zip(labels) }, rows))
    }
}
