//! Writes DVCLive's params, metrics and plots, with a `dvc.yaml`.

mod series;

use std::collections::BTreeMap;

use roundpen_sdk::prelude::*;
use roundpen_sdk::serde_json::to_string_pretty;
use roundpen_support::{Derived, Entry, Item, Names, View, safe_path, values};
use series::Series;

#[derive(Deserialize)]
struct DvcLive {
    #[serde(skip)]
    state: Derived<Folder>,
}

impl Tracker for DvcLive {
    fn state(&mut self) -> Option<&mut dyn State> {
        Some(&mut self.state)
    }

    fn start(&mut self, _: &Run) -> Result {
        self.state.start()
    }

    fn write(&mut self, records: &[Record]) -> Result {
        self.state.write(records)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Folder {
    series: Series,
    params: Settings,
    /// What `dvc.yaml` lists under `plots`, by path.
    plots: BTreeMap<String, Value>,
    /// The path of each artifact, by its name in `dvc.yaml`.
    artifacts: BTreeMap<String, String>,
    artifact_names: Names,
    status: Option<Status>,
    #[serde(skip)]
    is_listed: bool,
}

impl Folder {
    fn list_plot(&mut self, path: String, options: Value) {
        self.is_listed &= self.plots.insert(path, options.clone()) == Some(options);
    }

    fn write_list(&self) -> Result {
        let plot = |(path, options): (&String, &Value)| match options {
            Value::Null => json!(path),
            options => json!({ path: options }),
        };
        let mut list = json!({"params": ["params.yaml"], "metrics": ["metrics.json"]});
        if !self.plots.is_empty() {
            list["plots"] = self.plots.iter().map(plot).collect();
        }
        for (name, path) in &self.artifacts {
            list["artifacts"][name] = json!({ "path": path });
        }
        write_yaml("dvc.yaml", &list)
    }
}

/// JSON is YAML, but for a few characters that YAML wants escaped.
fn write_yaml(path: &str, value: &Value) -> Result {
    let mut yaml = String::new();
    for c in to_string_pretty(value)?.chars().chain(['\n']) {
        match c {
            '\x7f'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                yaml += &format!("\\u{:04x}", u32::from(c));
            }
            c => yaml.push(c),
        }
    }
    files::replace(path, yaml)
}

/// DVC's artifacts have names of lower-case letters, digits and inner hyphens.
fn artifact_name(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = words.collect::<Vec<_>>().join("-").to_lowercase();
    if name.is_empty() { "artifact".into() } else { name }
}

impl View for Folder {
    fn wants(&self, body: &Body) -> bool {
        matches!(body, Body::Image(_) | Body::Table(_) | Body::Artifact(_))
    }

    fn place(&self, Record { at, body }: &Record) -> Option<String> {
        match body {
            Body::Image(image) => {
                Some(format!("plots/images/{}/{}.png", safe_path(&image.name), at.step))
            }
            Body::Artifact(artifact) => Some(format!("artifacts/{}", safe_path(&artifact.name))),
            _ => None,
        }
    }

    fn is_intact(&self) -> Result<bool> {
        Ok(files::size("metrics.json")?.is_some())
    }

    fn begin(&mut self, _: &[String]) -> Result {
        *self = Self::default();
        ["metrics.json", series::FOLDER, "plots/custom"].into_iter().try_for_each(files::remove)?;
        write_yaml("params.yaml", &json!({}))
    }

    fn take(&mut self, Entry { at, item }: Entry, names: &[String]) -> Result {
        match item {
            Item::Config(more) => {
                values::merge(&mut self.params, &more);
                write_yaml("params.yaml", &self.params.clone().into())?;
            }
            Item::Scalars(scalars) => {
                if !self.plots.contains_key(series::FOLDER) {
                    self.list_plot(series::FOLDER.into(), json!({"x": "step"}));
                }
                self.series.add(at, &scalars, names)?;
            }
            Item::Image { path: Some(_), .. } => self.list_plot("plots/images".into(), Value::Null),
            Item::Table(table) => {
                let path = format!("plots/custom/{}.json", safe_path(&table.name));
                files::replace(&path, to_string_pretty(&values::row_objects(&table))?)?;
                if let [x, .., y] = &table.columns[..] {
                    self.list_plot(path, json!({"x": x, "y": y}));
                }
            }
            Item::Artifact { name, path: Some(path), .. } => {
                let name = self.artifact_names.get(&name, artifact_name).replace('_', "--");
                self.is_listed &= self.artifacts.insert(name, path).is_some();
            }
            Item::Finish(status) => self.status = Some(status),
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self, names: &[String]) -> Result {
        self.series.flush()?;
        if !std::mem::replace(&mut self.is_listed, true) {
            self.write_list()?;
        }
        let status = values::status_word(self.status);
        files::replace("metrics.json", to_string_pretty(&self.series.latest(names, status))?)
    }
}

export_tracker!(DvcLive);
