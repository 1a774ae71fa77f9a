//! Writes scalars, settings, texts and tables as CSV files.

mod cells;
mod metrics;
#[cfg(test)]
mod tests;

use cells::{line, quoted, value_cell};
use metrics::Metrics;
use roundpen_sdk::prelude::*;
use roundpen_support::{Derived, Entry, Item, View, safe_path, values};

const TEXTS: &str = "text.csv";

#[derive(Deserialize)]
struct Csv {
    #[serde(skip)]
    state: Derived<Sheets>,
}

impl Tracker for Csv {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, run: &Run) -> Result {
        self.state.view.run = [run.id.clone(), run.name.clone()];
        self.state.start()
    }

    fn write(&mut self, records: &[Record]) -> Result {
        self.state.write(records)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Sheets {
    /// The run's id and name.
    run: [String; 2],
    metrics: Metrics,
    config: Settings,
    has_texts: bool,
}

impl Sheets {
    fn write_status(&self, status: Option<Status>) -> Result {
        let ([id, name], status) = (&self.run, values::status_word(status));
        files::replace("run.csv", format!("id,name,status\n{id},{},{status}\n", quoted(name)))
    }

    fn write_config(&self) -> Result {
        let rows = values::flatten(&self.config);
        let rows = rows.iter().map(|(key, value)| line([quoted(key), value_cell(value)]));
        files::replace("config.csv", format!("key,value\n{}", rows.collect::<String>()))
    }
}

impl View for Sheets {
    fn wants(&self, body: &Body) -> bool {
        matches!(body, Body::Text(_) | Body::Table(_))
    }

    fn is_intact(&self) -> Result<bool> {
        self.metrics.is_intact()
    }

    fn fits(&self, names: &[String]) -> bool {
        self.metrics.has_columns_for(names)
    }

    fn begin(&mut self, names: &[String]) -> Result {
        [TEXTS, "config.csv", "tables"].into_iter().try_for_each(files::remove)?;
        (self.metrics, self.config, self.has_texts) =
            (Metrics::anew(names)?, Settings::new(), false);
        self.write_status(None)
    }

    fn take(&mut self, Entry { at, item }: Entry, _: &[String]) -> Result {
        match item {
            Item::Scalars(values) => self.metrics.add(at, &values),
            Item::Config(more) => {
                values::merge(&mut self.config, &more);
                self.write_config()
            }
            Item::Text(Text { name, text, .. }) => {
                let is_first = !std::mem::replace(&mut self.has_texts, true);
                let header = if is_first { "step,name,text\n" } else { "" };
                let row = line([at.step.to_string(), quoted(&name), quoted(&text)]);
                files::append(TEXTS, format!("{header}{row}"))
            }
            Item::Table(Table { name, columns, rows, .. }) => {
                let mut text = line(columns.iter().map(|column| quoted(column)));
                text.extend(rows.iter().map(|row| line(row.iter().map(value_cell))));
                files::replace(&format!("tables/{}-step-{}.csv", safe_path(&name), at.step), text)
            }
            Item::Finish(status) => self.write_status(Some(status)),
            _ => Ok(()),
        }
    }

    fn flush(&mut self, _: &[String]) -> Result {
        self.metrics.flush()
    }
}

export_tracker!(Csv);
