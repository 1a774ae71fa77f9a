//! `metrics.csv`: a row for each step, and a column for each metric.

use std::io::Write;

use roundpen_sdk::prelude::*;
use roundpen_support::values::push_number;
use roundpen_support::{AppendFile, FileReader, NameIndex, Names};

use crate::cells::{escape_formula, line, quote_if_needed, read_row};

const FILE: &str = "metrics.csv";
const FIXED_COLUMNS: [&str; 3] = ["step", "epoch", "time"];

#[derive(Default, Serialize, Deserialize)]
pub struct Metrics {
    output: AppendFile,
    names: NameIndex,
    /// How many metrics the header in `output` has.
    width: usize,
    /// The first record of the last row, to which later records of the same step add.
    open: Option<At>,
    cells: Vec<Option<f64>>,
}

impl Metrics {
    pub fn create() -> Result<Self> {
        let mut output = AppendFile::create(FILE)?;
        output.pending = header(&[]);
        Ok(Self { output, ..Self::default() })
    }

    pub fn is_intact(&self) -> Result<bool> {
        self.output.is_intact()
    }

    pub fn add(&mut self, at: At, values: &[(String, f64)]) -> Result {
        if let Some(ended) = self.open.take_if(|open| open.step != at.step) {
            push_row(&mut self.output.pending, ended, &self.cells)?;
            self.cells.fill(None);
        }
        self.open.get_or_insert(at);
        for (name, value) in values {
            let column = self.names.index_of(name);
            self.cells.resize(self.names.names().len(), None);
            self.cells[column] = Some(*value);
        }
        self.output.write_if_large()
    }

    /// For records that the journal has lost, up to `end`: takes their rows from the file that this
    /// one is about to replace.
    pub fn take_from_old_file(&mut self, end: At) -> Result {
        if files::size(FILE)?.is_none() {
            return Ok(());
        }
        let (mut reader, first_step) =
            (FileReader::new(FILE), self.open.map_or(0, |open| open.step));
        let header = read_row(&mut reader)?.unwrap_or_default();
        let names: Vec<_> = header.iter().skip(FIXED_COLUMNS.len()).map(|c| name_of(c)).collect();
        while let Some(row) = read_row(&mut reader)? {
            let [step, epoch, time, cells @ ..] = &row[..] else { continue };
            let mut at = end;
            let Ok(step) = step.parse() else { continue };
            (at.step, at.epoch) = (step, epoch.parse().unwrap_or(end.epoch));
            at.time = time.parse().unwrap_or(end.time);
            if (first_step..=end.step).contains(&at.step) {
                let value =
                    |(name, cell): (&String, &String)| Some((name.clone(), cell.parse().ok()?));
                self.add(at, &names.iter().zip(cells).filter_map(value).collect::<Vec<_>>())?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result {
        if self.width < self.cells.len() {
            self.widen()?;
        }
        let mut last_row = Vec::new();
        if let Some(open) = self.open {
            push_row(&mut last_row, open, &self.cells)?;
        }
        self.output.flush(&last_row)
    }

    /// Gives the header and the earlier rows the new columns. Copying the file takes far less time
    /// than a replay, which matters for the test metrics that come as a long run ends.
    fn widen(&mut self) -> Result {
        let names = self.names.names();
        let all_commas = FIXED_COLUMNS.len() + names.len() - 1;
        // Rows hold only numbers, so every comma in them ends a cell.
        let mut commas = 0;
        let pad_rows = |piece: &[u8], to: &mut Vec<u8>| {
            for part in piece.split_inclusive(|byte| *byte == b'\n') {
                commas += part.iter().filter(|byte| **byte == b',').count();
                to.extend_from_slice(part);
                if to.pop_if(|last| *last == b'\n').is_some() {
                    to.resize(to.len() + all_commas.saturating_sub(commas), b',');
                    to.push(b'\n');
                    commas = 0;
                }
            }
        };
        let old_header = header(&names[..self.width]).len() as u64;
        self.width = names.len();
        self.output.rewrite(old_header, header(names), pad_rows)
    }
}

fn header(names: &[String]) -> Vec<u8> {
    let mut columns = Names::without(&FIXED_COLUMNS);
    let names = names.iter().map(|name| quote_if_needed(columns.get(name, escape_formula)));
    line(FIXED_COLUMNS.map(String::from).into_iter().chain(names)).into()
}

/// The inverse of [`header`]: the name of the metric in this column.
fn name_of(column: &str) -> String {
    let formula = column.strip_prefix('\'').filter(|name| escape_formula(name) == column);
    let reserved = column.strip_suffix("_2").filter(|name| FIXED_COLUMNS.contains(name));
    formula.or(reserved).unwrap_or(column).into()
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
