//! `[data]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use roundpen_core::config::{Checked, require, within};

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
    /// Threads that decode images, on each rank. Results never depend on it.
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
    /// Each file or folder that it names, with its key.
    pub fn files(&mut self) -> Vec<(String, &mut PathBuf)> {
        let val = self.val.iter_mut().enumerate().map(|(i, dataset)| (format!("val.{i}"), dataset));
        let train = self.train.iter_mut().map(|dataset| ("train".to_owned(), dataset));
        let test = self.test.iter_mut().map(|dataset| ("test".to_owned(), dataset));
        let mut files = Vec::new();
        for (table, dataset) in train.chain(val).chain(test) {
            let own = dataset.files().into_iter();
            files.extend(own.map(|(key, path)| (format!("{table}.{key}"), path)));
        }
        files
    }

    /// Finds a value that is wrong although its type is right.
    pub fn check(&self) -> Checked {
        let workers = self.num_workers.unwrap_or(0);
        require(workers <= 1024, "num_workers", format!("is {workers}; give 1024 or fewer"))?;
        require(self.train.is_some(), "train", "is missing; add [data.train] with a file")?;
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
    pub file: Option<PathBuf>,
    /// One file for each tensor.
    pub tensors: Option<BTreeMap<String, PathBuf>>,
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
}

/// The alternatives of a [`SourceConfig`], which has a key for each.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    File(&'a PathBuf),
    Tensors(&'a BTreeMap<String, PathBuf>),
    Table(&'a TableConfig),
    Tokens(&'a TokensConfig),
    Images(&'a ImagesConfig),
    Text(&'a TextConfig),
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
        ];
        all.into_iter().filter_map(|(key, source)| Some((key, source?)))
    }

    /// Whether it inherits columns, classes and other settings from `first`, when opened after it.
    pub fn follows(&self, first: &Self) -> bool {
        use Source::{Images, Table, Text};
        let both = self.source().zip(first.source());
        matches!(both, Some((Table(_), Table(_)) | (Images(_), Images(_)) | (Text(_), Text(_))))
    }

    fn files(&mut self) -> Vec<(String, &mut PathBuf)> {
        let text = self.text.as_mut().map(|text| (&mut text.file, &mut text.tokenizer));
        let (text, tokenizer) = text.unzip();
        let single = [
            ("file", self.file.as_mut()),
            ("csv.file", self.csv.as_mut().map(|table| &mut table.file)),
            ("parquet.file", self.parquet.as_mut().map(|table| &mut table.file)),
            ("tokens.file", self.tokens.as_mut().map(|tokens| &mut tokens.file)),
            ("images.folder", self.images.as_mut().map(|images| &mut images.folder)),
            ("text.file", text),
            ("text.tokenizer", tokenizer.and_then(Option::as_mut)),
        ];
        let single = single.into_iter().filter_map(|(key, path)| Some((key.to_owned(), path?)));
        let tensors = self.tensors.iter_mut().flatten();
        single.chain(tensors.map(|(name, path)| (format!("tensors.{name}"), path))).collect()
    }

    fn check(&self) -> Checked {
        let (given, sources): (Vec<_>, Vec<_>) = self.given().unzip();
        let problem = "needs one of file, tensors, csv, parquet, tokens, images and text";
        require(!given.is_empty(), "", problem)?;
        require(given.len() == 1, "", format!("has {}; keep one", given.join(" and ")))?;
        require(self.name.as_deref() != Some(""), "name", "is empty; give a name or remove it")?;
        let no_tensors = "is empty; name a file for each tensor, as x = \"x.npy\"";
        let checked = match sources[0] {
            Source::File(_) => Ok(()),
            Source::Tensors(files) => require(!files.is_empty(), "", no_tensors),
            Source::Table(table) => table.check(),
            Source::Tokens(tokens) => tokens.check(),
            Source::Images(images) => images.check(),
            Source::Text(text) => text.check(),
        };
        within(given[0], checked)
    }
}

/// What the labels of a table or a text file are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    /// Classes, as `int64`.
    Classification,
    /// Quantities, as `float32`.
    Regression,
    /// Text alone: the tokens themselves, packed into blocks.
    LanguageModel,
}

/// A table of numbers with one column to predict. Validation and test sets take their columns and
/// classes from the training set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableConfig {
    /// The file.
    pub file: PathBuf,
    /// The column that gives `y`.
    pub target: Option<String>,
    /// The columns that give `x`, in order; by default all others.
    pub features: Option<Vec<String>>,
    /// Columns left out of `x`, such as an id.
    pub ignore: Option<Vec<String>>,
    /// What the target is; by default its values decide.
    pub task: Option<Task>,
    /// The name of each class, by number; by default the training set's labels, sorted.
    pub classes: Option<Vec<String>>,
    /// What separates cells; by default detected.
    pub delimiter: Option<char>,
    /// The decimal mark; by default detected.
    pub decimal: Option<char>,
    /// The file's encoding; by default detected.
    pub encoding: Option<String>,
}

impl TableConfig {
    fn check(&self) -> Checked {
        let problem = "is for text; a table takes \"classification\" or \"regression\"";
        require(self.task != Some(Task::LanguageModel), "task", problem)?;
        let both = self.features.is_some() && self.ignore.is_some();
        require(!both, "ignore", "has no effect beside features; keep one")?;
        check_classes(self.classes.as_deref(), self.task)?;
        check_separators(self.delimiter, self.decimal)
    }
}

fn check_classes(classes: Option<&[String]>, task: Option<Task>) -> Checked {
    let Some(classes) = classes else { return Ok(()) };
    let classifies = task.is_none_or(|task| task == Task::Classification);
    require(classifies, "classes", "is for task = \"classification\"; remove one of them")?;
    require(!classes.is_empty(), "classes", "is empty; list the classes or remove it")?;
    let mut seen = std::collections::BTreeSet::new();
    classes.iter().try_for_each(|name| {
        require(seen.insert(name), "classes", format!("lists \"{name}\" twice; remove one"))
    })
}

fn check_separators(delimiter: Option<char>, decimal: Option<char>) -> Checked {
    let usable = |mark: char| mark == '\t' || (mark.is_ascii_punctuation() && mark != '"');
    let problem = "must be a tab or a punctuation mark, such as \",\" or \";\"";
    require(delimiter.is_none_or(usable), "delimiter", problem)?;
    require(matches!(decimal, None | Some('.' | ',')), "decimal", "must be \".\" or \",\"")
}

/// The longest sample of tokens that a source gives.
const MAX_TOKENS: usize = 1 << 24;

/// Token ids, one after another, cut into samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokensConfig {
    /// Bare little-endian ids, or a `.npy` file.
    pub file: PathBuf,
    /// The type of each id; a `.npy` file says so itself.
    pub dtype: Option<TokenType>,
    /// Tokens in a sample.
    pub length: usize,
}

impl TokensConfig {
    fn check(&self) -> Checked {
        let problem = format!("is {}; give 1 to {MAX_TOKENS}", self.length);
        require((1..=MAX_TOKENS).contains(&self.length), "length", problem)
    }
}

/// How a token id is stored, under NumPy's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum TokenType {
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int16,
    Int32,
    Int64,
}

/// A folder of images for each class. The transforms have torchvision's names and meanings, and
/// apply in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImagesConfig {
    /// The folder that holds the classes' folders.
    pub folder: PathBuf,
    /// The new size; one number is that of the shorter side.
    pub resize: Option<ImageSize>,
    /// The size of the middle part to keep.
    pub center_crop: Option<ImageSize>,
    /// The size to which a random part is resized.
    pub random_resized_crop: Option<ImageSize>,
    /// The least and the most of the area that the random part covers; by default 0.08 and 1.
    pub scale: Option<[f64; 2]>,
    /// The least and the most width over height of the random part; by default 3/4 and 4/3.
    pub ratio: Option<[f64; 2]>,
    /// How often an image is mirrored.
    pub random_horizontal_flip: Option<Chance>,
    /// How often an image is turned upside down.
    pub random_vertical_flip: Option<Chance>,
    /// What is done to the values, after they are scaled to lie from 0 to 1.
    pub normalize: Option<Normalize>,
    /// How pixels are resampled; by default bilinear.
    pub interpolation: Option<Interpolation>,
    /// Whether files that do not decode are left out, with a count.
    pub skip_damaged: Option<bool>,
}

impl ImagesConfig {
    fn check(&self) -> Checked {
        let sizes = [
            ("resize", self.resize),
            ("center_crop", self.center_crop),
            ("random_resized_crop", self.random_resized_crop),
        ];
        for (key, size) in sizes {
            let sides = size.map_or([1, 1], ImageSize::height_and_width);
            let fits = sides.iter().all(|side| (1..=8192).contains(side));
            require(fits, key, "needs sides of 1 to 8192 pixels")?;
        }
        for (key, range) in [("scale", self.scale), ("ratio", self.ratio)] {
            let Some([least, most]) = range else { continue };
            require(self.random_resized_crop.is_some(), key, "needs random_resized_crop")?;
            let ordered = 0.0 < least && least <= most && most.is_finite();
            require(ordered, key, "must be [least, most], both above 0")?;
        }
        let Some(Normalize { mean, std }) = &self.normalize else { return Ok(()) };
        for (key, values) in [("normalize.mean", mean), ("normalize.std", std)] {
            let fits = matches!(values.len(), 1 | 3) && values.iter().all(|v| v.is_finite());
            require(fits, key, "must list one number, or three for red, green and blue")?;
        }
        require(std.iter().all(|&value| value > 0.0), "normalize.std", "must be above 0")
    }
}

/// A size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "this is no size; write 224, or [height, width]")]
pub enum ImageSize {
    /// A square, or for `resize` the shorter side.
    Side(u32),
    /// Height and width.
    Exact([u32; 2]),
}

impl ImageSize {
    /// The size, with one number taken as a square.
    pub fn height_and_width(self) -> [u32; 2] {
        match self {
            Self::Side(side) => [side; 2],
            Self::Exact(size) => size,
        }
    }
}

/// A probability; `true` is one half.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Chance(pub f64);

impl<'de> Deserialize<'de> for Chance {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Boolean(on) => Ok(Self(if on { 0.5 } else { 0.0 })),
            toml::Value::Integer(whole @ (0 | 1)) => Ok(Self(whole as f64)),
            toml::Value::Float(share) if (0.0..=1.0).contains(&share) => Ok(Self(share)),
            value => Err(D::Error::custom(format!(
                "{value} is no probability; write true, or a number from 0 to 1"
            ))),
        }
    }
}

/// `(value - mean) / std`, by channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Normalize {
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

/// A resampling filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Interpolation {
    #[default]
    Bilinear,
    Bicubic,
    Lanczos,
}

/// Text to tokenize. Validation and test sets take what they leave out from the training set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TextConfig {
    /// JSON Lines, Parquet, CSV or plain text.
    pub file: PathBuf,
    /// A `tokenizer.json`.
    pub tokenizer: Option<PathBuf>,
    /// The column of text; by default `text`.
    pub column: Option<String>,
    /// A second column of text, for tasks on pairs.
    pub pair: Option<String>,
    /// The column of labels; by default `label` or `labels`, where there is one.
    pub target: Option<String>,
    /// By default `language-model` without a column of labels, and otherwise what they suggest.
    pub task: Option<Task>,
    /// The name of each class, by number; by default the training set's labels, sorted.
    pub classes: Option<Vec<String>>,
    /// Where a sample is truncated, or how long a packed block is.
    pub max_length: Option<usize>,
    /// Pads each batch's length up to a multiple of this, so that a GPU sees few different shapes.
    pub pad_to_multiple_of: Option<usize>,
    /// The token that pads short samples.
    pub pad_token: Option<String>,
    /// The token that ends each packed document; `""` for none.
    pub eos_token: Option<String>,
    /// What separates cells; by default detected.
    pub delimiter: Option<char>,
    /// The decimal mark of labels; by default detected.
    pub decimal: Option<char>,
    /// The file's encoding; by default detected.
    pub encoding: Option<String>,
}

impl TextConfig {
    fn check(&self) -> Checked {
        let fits = self.max_length.is_none_or(|length| (2..=MAX_TOKENS).contains(&length));
        require(fits, "max_length", format!("must be from 2 to {MAX_TOKENS}"))?;
        require(self.pad_to_multiple_of != Some(0), "pad_to_multiple_of", "is 0; give 1 or more")?;
        if self.task == Some(Task::LanguageModel) {
            for (key, value) in [("target", &self.target), ("pair", &self.pair)] {
                require(value.is_none(), key, "has no use in a language model; remove it")?;
            }
        }
        check_classes(self.classes.as_deref(), self.task)?;
        check_separators(self.delimiter, self.decimal)
    }
}
