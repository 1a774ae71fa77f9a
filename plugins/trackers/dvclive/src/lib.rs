//! Writes DVCLive's params, metrics and plots, with a `dvc.yaml`.

mod series;

use std::collections::BTreeMap;

use roundpen_sdk::prelude::*;
use roundpen_sdk::serde_json::to_string_pretty;
use roundpen_support::{ExactlyOnce, Names, OutputDir, Writer, safe_path, values};
use series::Series;

#[derive(Deserialize)]
struct DvcLive {
    #[serde(skip)]
    state: ExactlyOnce<LiveFiles>,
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

    fn close(&mut self) -> Result {
        self.state.close()
    }
}

#[derive(Default, Serialize, Deserialize)]
struct LiveFiles {
    series: Series,
    params: Settings,
    /// What `dvc.yaml` lists under `plots`, by path.
    plots: BTreeMap<String, Value>,
    /// The path of each artifact, by its name in `dvc.yaml`.
    artifacts: BTreeMap<String, String>,
    artifact_names: Names,
    status: Option<Status>,
    /// Whether `dvc.yaml` has these `plots` and `artifacts`.
    #[serde(skip)]
    has_dvc_yaml: bool,
    /// Whether `params.yaml` has these `params`.
    has_params_file: bool,
}

impl LiveFiles {
    fn list_plot(&mut self, path: String, options: Value) {
        self.has_dvc_yaml &= self.plots.insert(path, options.clone()) == Some(options);
    }

    fn write_dvc_yaml(&self, dir: &mut OutputDir) -> Result {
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
        write_yaml(dir, "dvc.yaml", &list)
    }
}

/// JSON is YAML, but for a few characters that YAML wants escaped.
fn write_yaml(dir: &mut OutputDir, path: &str, value: &Value) -> Result {
    let mut yaml = String::new();
    for c in to_string_pretty(value)?.chars().chain(['\n']) {
        match c {
            '\x7f'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                yaml += &format!("\\u{:04x}", u32::from(c));
            }
            c => yaml.push(c),
        }
    }
    dir.replace(path, yaml)
}

/// DVC's artifacts have names of lower-case letters, digits and inner hyphens.
fn artifact_name(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = words.collect::<Vec<_>>().join("-").to_lowercase();
    if name.is_empty() { "artifact".into() } else { name }
}

impl Writer for LiveFiles {
    fn drops(&self, body: &Body) -> bool {
        matches!(body, Body::Text(_) | Body::Histogram(_) | Body::Other { .. })
    }

    fn is_intact(&self) -> Result<bool> {
        Ok(files::size("metrics.json")?.is_some())
    }

    fn reset(&mut self) -> Result {
        *self = Self::default();
        Ok(())
    }

    fn take(&mut self, Record { at, body }: &Record, dir: &mut OutputDir) -> Result {
        match body {
            Body::Config(more) => {
                values::merge(&mut self.params, more);
                self.has_params_file = false;
            }
            Body::Scalars(scalars) => {
                if !self.plots.contains_key(series::FOLDER) {
                    self.list_plot(series::FOLDER.into(), json!({"x": "step"}));
                }
                self.series.add(*at, scalars, dir)?;
            }
            Body::Image(image) => {
                let path = format!("plots/images/{}/{}.png", safe_path(&image.name), at.step);
                if dir.copy(image.png, &path).is_some() {
                    self.list_plot("plots/images".into(), Value::Null);
                }
            }
            Body::Table(table) => {
                let path = format!("plots/custom/{}.json", safe_path(&table.name));
                dir.replace(&path, to_string_pretty(&values::row_objects(table))?)?;
                if let [x, .., y] = &table.columns[..] {
                    self.list_plot(path, json!({"x": x, "y": y}));
                }
            }
            Body::Artifact(Artifact { name, file, .. }) => {
                let path = format!("artifacts/{}", safe_path(name));
                if dir.copy(*file, &path).is_some() {
                    let name = self.artifact_names.get(name, artifact_name).replace('_', "--");
                    self.has_dvc_yaml &= self.artifacts.insert(name, path).is_some();
                }
            }
            Body::Finish(status) => self.status = Some(*status),
            _ => {}
        }
        Ok(())
    }

    fn flush(&mut self, dir: &mut OutputDir) -> Result {
        self.series.flush(dir)?;
        if !std::mem::replace(&mut self.has_params_file, true) {
            write_yaml(dir, "params.yaml", &self.params.clone().into())?;
        }
        if !std::mem::replace(&mut self.has_dvc_yaml, true) {
            self.write_dvc_yaml(dir)?;
        }
        let status = values::status_name(self.status);
        dir.replace("metrics.json", to_string_pretty(&self.series.latest(status))?)
    }

    fn outputs(&self) -> Vec<String> {
        ["plots/metrics/", "plots/custom/", "plots/images/", "artifacts/"].map(String::from).into()
    }
}

export_tracker!(DvcLive);
