//! A run's datasets, and the record of them that its folder keeps.
//!
//! A new run takes its columns, classes and tokenizer from the training set. Whatever comes later
//! takes them from the record: a resume, `eval` and `predict`.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use roundpen_core::storage;
use roundpen_data::config::{DataConfig, SourceConfig};
use roundpen_data::{Guessing, Note, Options, Schema, Sets, Targets};
use roundpen_loop::checkpoint;
use roundpen_torch::MlpSurvey;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::request::{Output, Request, Weights};
use crate::start::Resume;

const FILE: &str = "data-schema.json";
const FORMAT: u64 = 1;

/// `OUT/data-schema.json`.
#[derive(Clone, Serialize, Deserialize)]
pub struct DataRecord {
    format: u64,
    /// `[data.train]`, as the latest attempt had it.
    source: Value,
    /// A hash of the files that each key of the run file named then.
    fingerprints: BTreeMap<String, String>,
    /// What was guessed when the run started.
    notes: Vec<Note>,
    /// The sizes and statistics of the built-in model, which loading it fills in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mlp: Option<MlpSurvey>,
    schema: Schema,
}

/// What a command does with its data besides training.
#[derive(Default)]
pub struct DataUse {
    /// For `eval` and `predict`: what stands in for the training set.
    record: Option<DataRecord>,
    /// Logged by [`Self::open`], since before then every rank would print them.
    warnings: Vec<String>,
    /// Whether it only predicts, so that it needs no labels.
    pub predicts: bool,
}

impl DataUse {
    /// Finds the record of the run that saved the weights at `path`. For weights that were copied out
    /// of their run folder, it takes that of the run in `out`.
    pub fn of_weights(path: &Path, out: &Path) -> Result<Self> {
        if let Some(folder) = run_folder(path) {
            return Ok(Self { record: DataRecord::read(&folder)?, ..Self::default() });
        }
        let record = if path.exists() { DataRecord::read(out)? } else { None };
        let warning = format!(
            "{} lies in no run folder, so it is taken to have the columns and classes of the run \
             in {}; if it is another run's, put that run's {FILE} beside it",
            path.display(),
            out.display()
        );
        let warnings = Vec::from_iter(record.is_some().then_some(warning));
        Ok(Self { record, warnings, predicts: false })
    }

    /// Whether a run's record stands in for the training set.
    pub fn has_record(&self) -> bool {
        self.record.is_some()
    }

    /// The entry of the training set that the run was trained on.
    pub fn saved_source(&self) -> Option<SourceConfig> {
        serde_json::from_value(self.record.as_ref()?.source.clone()).ok()
    }

    /// Takes the training set and its tokenizer out of `data`, so that their files may be absent.
    /// Without a record they stay, since they give the columns and the classes.
    pub fn leave_out_training_set(&mut self, data: &mut DataConfig) {
        let Some(record) = &self.record else { return };
        inherit_tokenizer(data);
        let train = data.train.take();
        if train.is_some() && settings_of(&entry(&train)) != settings_of(&record.source) {
            let text =
                "data.train has changed since the run was trained; the run's own settings are used";
            self.warnings.push(text.into());
        }
    }

    /// Opens the datasets of `data`, and says which have changed if the run resumes. Gives them with
    /// the record that the run is to keep.
    pub fn open(&self, request: &Request, data: &DataConfig) -> Result<(Sets, DataRecord)> {
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let earlier_run = earlier_run(request);
        let saved = match (request.weights, &earlier_run) {
            (Weights::Trained(_), Some(folder)) => DataRecord::read(folder)?,
            _ => self.record.clone(),
        };
        let is_kept =
            request.weights.is_trained() && request.is_main && request.output == Output::RunFolder;
        let fingerprints = if is_kept { fingerprints(data) } else { Ok(BTreeMap::new()) };
        let (source, mut data) = (data.train.clone(), data.clone());
        if let Some(tokens) =
            request.config.model.file.as_deref().and_then(roundpen_torch::export_notes)
        {
            data.set_model_tokens(tokens);
        }
        if let Some(saved) = &saved {
            // A file that cannot be hashed cannot be opened either, which gives the better message.
            fingerprints.iter().for_each(|now| saved.warn_of_changes(now));
            inherit_tokenizer(&mut data);
        }

        let (schema, mlp, notes) = match saved {
            Some(DataRecord { schema, mlp, notes, .. }) => (Some(schema), mlp, Some(notes)),
            None => (None, None, None),
        };
        let is_from_release_0_1 = earlier_run.is_some() && schema.is_none();
        let guessing = if is_from_release_0_1 { Guessing::Release0_1 } else { Guessing::Current };
        let targets = match self.predicts {
            false => Targets::Required,
            true if request.config.model.mlp.is_some() => Targets::Omitted,
            true => Targets::Optional,
        };
        let sets = roundpen_data::open_with(&data, Options { schema, guessing, targets })?;
        let (schema, notes) = (sets.schema.clone(), notes.unwrap_or_else(|| sets.notes.clone()));
        let (source, fingerprints) = (entry(&source), fingerprints?);
        Ok((sets, DataRecord { format: FORMAT, source, fingerprints, notes, mlp, schema }))
    }
}

impl DataRecord {
    /// The name of each class, by number, where the labels were words or folders.
    pub fn class_names(&self) -> Option<Vec<String>> {
        self.schema.class_names().map(<[String]>::to_vec)
    }

    /// A hash of what all ranks must agree on, though only some nodes may have the record.
    pub(crate) fn columns_and_classes(&self) -> String {
        storage::sha256(self.schema.columns_and_classes().to_string().as_bytes())[..16].into()
    }

    pub(crate) fn write(&self, out: &Path) -> Result<()> {
        storage::replace_with(&out.join(FILE), |file| Ok(serde_json::to_writer_pretty(file, self)?))
    }

    fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let damaged = || {
            format!(
                "{} is damaged; restore it, or delete it to take the columns and classes from the \
                 training set again",
                path.display()
            )
        };
        let record: Value = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(
            record["format"].as_u64().is_none_or(|format| format <= FORMAT),
            "{} is of a newer release; upgrade roundpen",
            path.display()
        );
        serde_json::from_value(record).with_context(damaged).map(Some)
    }

    fn warn_of_changes(&self, now: &BTreeMap<String, String>) {
        for (key, hash) in now {
            if self.fingerprints.get(key).is_some_and(|earlier| earlier != hash) {
                let kept =
                    if key.ends_with(".tokenizer") { "tokenizer" } else { "columns and classes" };
                tracing::warn!(
                    "the data has changed since the run last read it: the content of {key} \
                     differs; the run keeps its saved {kept}"
                );
            }
        }
    }
}

/// The folder of the run whose weights this one loads or resumes from.
fn earlier_run(Request { config, weights, .. }: &Request) -> Option<PathBuf> {
    let out = || checkpoint::has_any(&config.out).then(|| config.out.clone());
    match weights {
        Weights::Trained(Resume::Newest) => out(),
        Weights::Trained(Resume::From(path)) | Weights::Loaded(path) => {
            run_folder(path).or_else(out)
        }
        Weights::Trained(Resume::Never) | Weights::Current => None,
    }
}

/// The run folder that `path` is, or in which it lies as weights or as a checkpoint.
fn run_folder(path: &Path) -> Option<PathBuf> {
    // Through links, so that one named `best` leads to its own run.
    let path = path.canonicalize().ok()?;
    let folder = if path.is_dir() { &path } else { path.parent()? };
    let has_any =
        |folder: &Path, names: &[&str]| names.iter().any(|name| folder.join(name).exists());
    let checkpoints = folder.ancestors().skip(1).take(2).find(|dir| dir.ends_with("checkpoints"));
    let is_a_run =
        |folder: &&Path| has_any(folder, &[FILE, "journal.jsonl"]) || checkpoint::has_any(folder);
    [Some(folder), checkpoints.and_then(Path::parent)]
        .into_iter()
        .flatten()
        .find(is_a_run)
        .map(Into::into)
}

fn fingerprints(data: &DataConfig) -> Result<BTreeMap<String, String>> {
    let val = data.val.iter().enumerate().map(|(i, source)| (format!("val.{i}"), source));
    let others = [("train", &data.train), ("test", &data.test)].into_iter();
    let mut all = BTreeMap::new();
    for (name, source) in val.chain(others.filter_map(|(n, set)| Some((n.into(), set.as_ref()?)))) {
        let hashes = source.fingerprints()?.into_iter();
        all.extend(hashes.map(|(key, hash)| (format!("data.{name}.{key}"), hash)));
    }
    Ok(all)
}

/// Has each dataset that names the training set's tokenizer inherit the saved one instead.
fn inherit_tokenizer(data: &mut DataConfig) {
    let of_train = data.train.as_ref().and_then(|train| train.text.as_ref()?.tokenizer.clone());
    let sources = data.train.iter_mut().chain(&mut data.val).chain(&mut data.test);
    for text in sources.filter_map(|source| source.text.as_mut()) {
        text.tokenizer.take_if(|path| Some(&*path) == of_train.as_ref());
    }
}

/// The keys that a dataset sets, less the arguments of a Python function, which may be secrets.
fn entry(source: &Option<SourceConfig>) -> Value {
    let table = source.as_ref().and_then(|source| toml::Table::try_from(source).ok());
    let keys = table.into_iter().flatten().filter(|(key, _)| key != "args");
    serde_json::to_value(keys.collect::<toml::Table>()).unwrap_or_default()
}

/// What a dataset's [`entry`] says apart from where its files are.
fn settings_of(entry: &Value) -> BTreeMap<&str, &Value> {
    let kinds = entry.as_object().into_iter().flatten().filter(|(kind, _)| *kind != "tensors");
    let settings = kinds.filter_map(|(_, table)| table.as_object()).flatten();
    let is_path = |key: &str| ["file", "folder", "tokenizer"].contains(&key);
    settings.map(|(key, value)| (&**key, value)).filter(|(key, _)| !is_path(key)).collect()
}
