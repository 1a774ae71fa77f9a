//! `metrics.csv`: one row a step, one column a name.

use std::io::Write;

use roundpen_sdk::prelude::*;
use roundpen_support::values::push_number;
use roundpen_support::{Names, Output};

use crate::cells::{disarmed, escaped, line};

const OWN_COLUMNS: [&str; 3] = ["step", "epoch", "time"];

#[derive(Default, Serialize, Deserialize)]
pub struct Metrics {
    output: Output,
    /// The first record of the last row, which more records may join.
    open: Option<At>,
    cells: Vec<Option<f64>>,
}

impl Metrics {
    pub fn anew(names: &[String]) -> Result<Self> {
        let mut columns = Names::without(&OWN_COLUMNS);
        let names_cells = names.iter().map(|name| escaped(columns.get(name, disarmed)));
        let mut output = Output::anew("metrics.csv")?;
        output.pending = line(OWN_COLUMNS.map(String::from).into_iter().chain(names_cells)).into();
        Ok(Self { output, open: None, cells: vec![None; names.len()] })
    }

    pub fn is_intact(&self) -> Result<bool> {
        self.output.is_intact()
    }

    pub fn has_columns_for(&self, names: &[String]) -> bool {
        self.cells.len() == names.len()
    }

    pub fn add(&mut self, at: At, values: &[(usize, f64)]) -> Result {
        if let Some(ended) = self.open.take_if(|open| open.step != at.step) {
            push_row(&mut self.output.pending, ended, &self.cells)?;
            self.cells.fill(None);
        }
        self.open.get_or_insert(at);
        for &(column, value) in values {
            self.cells[column] = Some(value);
        }
        self.output.spill()
    }

    pub fn flush(&mut self) -> Result {
        let mut last_row = Vec::new();
        if let Some(open) = self.open {
            push_row(&mut last_row, open, &self.cells)?;
        }
        self.output.flush(&last_row)
    }
}

fn push_row(to: &mut Vec<u8>, at: At, cells: &[Option<f64>]) -> Result {
    write!(to, "{},{},", at.step, at.epoch)?;
    push_number(to, at.time);
    for cell in cells {
        to.push(b',');
        if let Some(value) = cell {
            push_number(to, *value);
        }
    }
    to.push(b'\n');
    Ok(())
}
