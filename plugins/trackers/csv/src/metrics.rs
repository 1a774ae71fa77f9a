//! `metrics.csv`: one row a step, one column a name.

use std::io::Write;

use roundpen_sdk::prelude::*;
use roundpen_support::values::push_number;
use roundpen_support::{NameIndex, Names, Output, Scan};

use crate::cells::{disarmed, escaped, line, read_row};

const FILE: &str = "metrics.csv";
const OWN_COLUMNS: [&str; 3] = ["step", "epoch", "time"];

#[derive(Default, Serialize, Deserialize)]
pub struct Metrics {
    output: Output,
    names: NameIndex,
    /// How many metrics the header in `output` has.
    width: usize,
    /// The first record of the last row, which more records may join.
    open: Option<At>,
    cells: Vec<Option<f64>>,
}

impl Metrics {
    pub fn anew() -> Result<Self> {
        let mut output = Output::anew(FILE)?;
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
        self.output.spill()
    }

    /// For records that the journal has lost, up to `end`: takes their rows from the file that this
    /// one is about to replace.
    pub fn take_from_old_file(&mut self, end: At) -> Result {
        if files::size(FILE)?.is_none() {
            return Ok(());
        }
        let (mut scan, first_step) = (Scan::new(FILE), self.open.map_or(0, |open| open.step));
        let header = read_row(&mut scan)?.unwrap_or_default();
        let names: Vec<_> = header.iter().skip(OWN_COLUMNS.len()).map(|c| name_of(c)).collect();
        while let Some(row) = read_row(&mut scan)? {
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
        let all_commas = OWN_COLUMNS.len() + names.len() - 1;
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
    let mut columns = Names::without(&OWN_COLUMNS);
    let names = names.iter().map(|name| escaped(columns.get(name, disarmed)));
    line(OWN_COLUMNS.map(String::from).into_iter().chain(names)).into()
}

/// The metric that [`header`] gives this column to.
fn name_of(column: &str) -> String {
    let armed = column.strip_prefix('\'').filter(|name| disarmed(name) == column);
    let moved = column.strip_suffix("_2").filter(|name| OWN_COLUMNS.contains(name));
    armed.or(moved).unwrap_or(column).into()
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
