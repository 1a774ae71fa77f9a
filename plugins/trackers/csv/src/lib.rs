//! Writes scalars, settings, texts and tables as CSV files.

mod cells;
mod metrics;
#[cfg(test)]
mod tests;

use cells::{line, text_cell, value_cell};
use metrics::Metrics;
use roundpen_sdk::prelude::*;
use roundpen_support::{ExactlyOnce, GAP, OutputDir, Writer, safe_path, values};

const TEXTS: &str = "text.csv";

#[derive(Deserialize)]
struct Csv {
    #[serde(skip)]
    state: ExactlyOnce<CsvFiles>,
}

impl Tracker for Csv {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, run: &Run) -> Result {
        self.state.writer.run = [run.id.clone(), run.name.clone()];
        self.state.start()
    }

    fn write(&mut self, records: &[Record]) -> Result {
        self.state.write(records)
    }

    fn close(&mut self) -> Result {
        self.state.close()
    }
}

#[derive(Default, Serialize, Deserialize)]
struct CsvFiles {
    /// The run's id and name.
    run: [String; 2],
    metrics: Metrics,
    config: Settings,
    has_texts: bool,
    status: Option<Status>,
    /// Whether `run.csv` has this status.
    has_run_file: bool,
}

impl Writer for CsvFiles {
    fn drops(&self, body: &Body) -> bool {
        match body {
            Body::Other { kind, .. } => kind != GAP,
            _ => matches!(body, Body::Image(_) | Body::Histogram(_) | Body::Artifact(_)),
        }
    }

    fn is_intact(&self) -> Result<bool> {
        self.metrics.is_intact()
    }

    fn reset(&mut self) -> Result {
        *self = Self { run: self.run.clone(), metrics: Metrics::create()?, ..Self::default() };
        Ok(())
    }

    fn take(&mut self, Record { at, body }: &Record, dir: &mut OutputDir) -> Result {
        match body {
            Body::Scalars(values) => self.metrics.add(*at, values)?,
            Body::Other { kind, .. } if kind == GAP => self.metrics.take_from_old_file(*at)?,
            Body::Config(more) => {
                values::merge(&mut self.config, more);
                let rows = values::flatten(&self.config);
                let rows =
                    rows.iter().map(|(key, value)| line([text_cell(key), value_cell(value)]));
                dir.replace("config.csv", format!("key,value\n{}", rows.collect::<String>()))?;
            }
            Body::Text(Text { name, text, .. }) => {
                let is_first = !std::mem::replace(&mut self.has_texts, true);
                let header = if is_first { "step,name,text\n" } else { "" };
                let row = line([at.step.to_string(), text_cell(name), text_cell(text)]);
                dir.append(TEXTS, format!("{header}{row}"))?;
            }
            Body::Table(Table { name, columns, rows, .. }) => {
                let mut text = line(columns.iter().map(|column| text_cell(column)));
                text.extend(rows.iter().map(|row| line(row.iter().map(value_cell))));
                dir.replace(&format!("tables/{}-step-{}.csv", safe_path(name), at.step), text)?;
            }
            Body::Finish(status) => (self.status, self.has_run_file) = (Some(*status), false),
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self, dir: &mut OutputDir) -> Result {
        self.metrics.flush()?;
        if !std::mem::replace(&mut self.has_run_file, true) {
            let ([id, name], status) = (&self.run, values::status_name(self.status));
            dir.replace("run.csv", format!("id,name,status\n{id},{},{status}\n", text_cell(name)))?;
        }
        Ok(())
    }

    fn outputs(&self) -> Vec<String> {
        [TEXTS, "config.csv", "tables/"].map(String::from).into()
    }
}

export_tracker!(Csv);
