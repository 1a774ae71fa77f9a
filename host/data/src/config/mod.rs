//! `[data]`.

mod files;
mod images;
mod input;
mod records;
mod table;
mod text;
mod tokens;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use files::{Files, matching_files};
pub use images::{ImageSize, ImagesConfig, Interpolation, Normalize, Probability};
pub use records::RecordsConfig;
use roundpen_core::config::{Arguments, Checked, Factory, require, within};
use serde::{Deserialize, Serialize};
pub use table::{Missing, TableConfig, Task};
pub use text::{ModelTokens, TextConfig};
pub(crate) use tokens::MAX_TOKENS;
pub use tokens::{TokenType, TokensConfig};

/// `[data]`: the datasets, and how they are cut into batches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataConfig {
    /// Samples of a batch, over all ranks.
    pub batch_size: usize,
    /// Whether each epoch takes the training samples in a new order.
    pub shuffle: bool,
    /// Whether a short last training batch is left out.
    pub drop_last: bool,
    /// On each rank: threads that decode images, or processes that read a Python dataset.
    pub num_workers: Option<usize>,
    /// The training set.
    pub train: Option<SourceConfig>,
    /// The validation sets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub val: Vec<SourceConfig>,
    /// The test set.
    pub test: Option<SourceConfig>,
}

impl Default for DataConfig {
    fn default() -> Self {
        Self {
            batch_size: 64,
            shuffle: true,
            drop_last: false,
            num_workers: None,
            train: None,
            val: vec![],
            test: None,
        }
    }
}

impl DataConfig {
    /// Each file, pattern or folder that it names, with its key.
    pub fn files(&mut self) -> Vec<(String, &mut PathBuf)> {
        let val = self.val.iter_mut().enumerate().map(|(i, dataset)| (format!("val.{i}"), dataset));
        let train = self.train.iter_mut().map(|dataset| ("train".to_owned(), dataset));
        let test = self.test.iter_mut().map(|dataset| ("test".to_owned(), dataset));
        let mut files = Vec::new();
        for (table, dataset) in train.chain(val).chain(test) {
            let named = dataset.files().into_iter();
            files.extend(named.map(|(key, path)| (format!("{table}.{key}"), path)));
        }
        files
    }

    /// Tells each text dataset the special tokens of the model that it is for.
    pub fn set_model_tokens(&mut self, tokens: ModelTokens) {
        let datasets = self.train.iter_mut().chain(&mut self.val).chain(&mut self.test);
        datasets
            .filter_map(|dataset| dataset.text.as_mut())
            .for_each(|text| text.model_tokens = tokens);
    }

    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        let workers = self.num_workers.unwrap_or(0);
        require(workers <= 1024, "num_workers", format!("is {workers}; give 1024 or fewer"))?;
        self.train.iter().try_for_each(|dataset| within("train", dataset.check()))?;
        self.test.iter().try_for_each(|dataset| within("test", dataset.check()))?;
        for (i, dataset) in self.val.iter().enumerate() {
            within(&format!("val.{i}"), dataset.check())?;
            let taken =
                dataset.name.is_some() && self.val[..i].iter().any(|s| s.name == dataset.name);
            require(!taken, &format!("val.{i}.name"), "is taken; give each set its own name")?;
        }
        Ok(())
    }
}

/// Where one dataset's samples come from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceConfig {
    /// Validation sets: the `SET` of `val/SET/loss`.
    pub name: Option<String>,
    /// One file of named tensors.
    pub file: Option<Files>,
    /// One file for each tensor.
    pub tensors: Option<BTreeMap<String, Files>>,
    /// A table in a CSV file.
    pub csv: Option<TableConfig>,
    /// A table in a Parquet file.
    pub parquet: Option<TableConfig>,
    /// A flat file of token ids.
    pub tokens: Option<TokensConfig>,
    /// A folder of images for each class.
    pub images: Option<ImagesConfig>,
    /// Text, and the tokenizer for it.
    pub text: Option<TextConfig>,
    /// Rows of numbers and lists, each column a tensor.
    pub records: Option<RecordsConfig>,
    /// A Python function that makes a `Dataset` or a `DataLoader`.
    pub python: Option<Factory>,
    /// Its keyword arguments.
    pub args: Option<Arguments>,
}

/// The alternatives of a [`SourceConfig`], which has a key for each.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    File(&'a Files),
    Tensors(&'a BTreeMap<String, Files>),
    Table(&'a TableConfig),
    Tokens(&'a TokensConfig),
    Images(&'a ImagesConfig),
    Text(&'a TextConfig),
    Records(&'a RecordsConfig),
}

impl SourceConfig {
    /// The source that it names. Once checked, it names exactly one.
    pub(crate) fn source(&self) -> Option<Source<'_>> {
        self.given().next().map(|(_, source)| source)
    }

    fn given(&self) -> impl Iterator<Item = (&'static str, Source<'_>)> {
        let all = [
            ("file", self.file.as_ref().map(Source::File)),
            ("tensors", self.tensors.as_ref().map(Source::Tensors)),
            ("csv", self.csv.as_ref().map(Source::Table)),
            ("parquet", self.parquet.as_ref().map(Source::Table)),
            ("tokens", self.tokens.as_ref().map(Source::Tokens)),
            ("images", self.images.as_ref().map(Source::Images)),
            ("text", self.text.as_ref().map(Source::Text)),
            ("records", self.records.as_ref().map(Source::Records)),
        ];
        all.into_iter().filter_map(|(key, source)| Some((key, source?)))
    }

    /// Whether it inherits columns, classes and other settings from `first`, when opened after it.
    pub fn follows(&self, first: &Self) -> bool {
        use Source::{Images, Records, Table, Text};
        let both = self.source().zip(first.source());
        matches!(
            both,
            Some(
                (Table(_), Table(_))
                    | (Images(_), Images(_))
                    | (Text(_), Text(_))
                    | (Records(_), Records(_))
            )
        )
    }

    pub(crate) fn files(&mut self) -> Vec<(String, &mut PathBuf)> {
        let text = self.text.as_mut().map(|text| (&mut text.file, &mut text.tokenizer));
        let (text, tokenizer) = text.unzip();
        let data = [
            ("file", self.file.as_mut()),
            ("csv.file", self.csv.as_mut().map(|table| &mut table.file)),
            ("parquet.file", self.parquet.as_mut().map(|table| &mut table.file)),
            ("tokens.file", self.tokens.as_mut().map(|tokens| &mut tokens.file)),
            ("text.file", text),
            ("records.file", self.records.as_mut().map(|records| &mut records.file)),
        ];
        let mut paths = Vec::new();
        for (key, files) in data {
            paths.extend(files.into_iter().flat_map(|files| files.entries(key)));
        }
        for (name, files) in self.tensors.iter_mut().flatten() {
            paths.extend(files.entries(&format!("tensors.{name}")));
        }
        let others = [
            ("python", self.python.as_mut().and_then(Factory::file)),
            ("images.folder", self.images.as_mut().map(|images| &mut images.folder)),
            ("text.tokenizer", tokenizer.and_then(Option::as_mut)),
        ];
        paths.extend(others.into_iter().filter_map(|(key, path)| Some((key.to_owned(), path?))));
        paths
    }

    fn check(&self) -> Checked {
        let (mut given, sources): (Vec<_>, Vec<_>) = self.given().unzip();
        given.extend(self.python.as_ref().map(|_| "python"));
        Factory::check(self.python.as_ref(), self.args.as_ref())?;
        let problem =
            "needs one of file, tensors, csv, parquet, tokens, images, text, records and python";
        require(!given.is_empty(), "", problem)?;
        require(given.len() == 1, "", format!("has {}; keep one", given.join(" and ")))?;
        require(self.name.as_deref() != Some(""), "name", "is empty; give a name or remove it")?;
        let no_tensors = "is empty; name a file for each tensor, as x = \"x.npy\"";
        let Some(&source) = sources.first() else { return Ok(()) };
        let checked = match source {
            Source::File(_) => Ok(()),
            Source::Tensors(files) => require(!files.is_empty(), "", no_tensors),
            Source::Table(table) => table.check(),
            Source::Tokens(tokens) => tokens.check(),
            Source::Images(images) => images.check(),
            Source::Text(text) => text.check(),
            Source::Records(records) => records.check(),
        };
        within(given[0], checked)
    }
}
