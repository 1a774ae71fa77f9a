//! Text, tokenized once into the cache: labelled samples, or blocks for a language model.

mod convert;
mod encoder;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::{Files, TextConfig};
use anyhow::{Context, Result, bail, ensure};
use convert::{Conversion, Mode, Summary};
use encoder::Encoder;
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use serde::{Deserialize, Serialize};

use crate::bytes::{Bytes, in_file};
use crate::records::Dialect;
use crate::shards::Shards;
use crate::tensors::{Layout, MappedTensor, ShardedTensor};
use crate::{Reading, notes};

/// The label that PyTorch's losses ignore.
const IGNORED: i64 = -100;

/// What later text datasets inherit from the run's first. It needs no file, since it holds the
/// whole tokenizer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    config: TextConfig,
    tokenizer: Arc<TokenizerFile>,
    mode: Mode,
    /// Unless it is UTF-8 or UTF-16.
    encoding: Option<String>,
}

impl Inherited {
    /// Takes what a resumed run's training set names, such as a length. The tokenizer stays.
    pub fn follow(&mut self, train: &TextConfig) {
        let config = inherit(train, &self.config);
        self.config = TextConfig { file: Files::default(), tokenizer: None, ..config };
    }
}

/// A `tokenizer.json`.
#[derive(Debug, Serialize, Deserialize)]
struct TokenizerFile {
    path: PathBuf,
    json: String,
}

impl TokenizerFile {
    fn read(path: &Path) -> Result<Self> {
        let json = in_file(path, || {
            String::from_utf8(Bytes::open(path)?.to_vec())
                .context("this is no tokenizer.json that can be read")
        })?;
        Ok(Self { path: path.to_owned(), json })
    }
}

/// Tokenized text.
pub struct Text {
    fields: Vec<Field>,
    summary: Summary,
    ids: Bytes,
    index: Bytes,
    labels: Option<ShardedTensor>,
    classes: Option<Vec<String>>,
    pad_to_multiple_of: usize,
}

impl Text {
    /// Opens a dataset that inherits from `first`, or fills `first` in if that is empty.
    pub fn open(
        config: &TextConfig,
        first: &mut Option<Inherited>,
        reading: Reading,
    ) -> Result<Self> {
        let tokenizer = match (&config.tokenizer, &*first) {
            (Some(path), _) => Arc::new(TokenizerFile::read(path)?),
            (None, Some(first)) => Arc::clone(&first.tokenizer),
            (None, None) => bail!("text.tokenizer is missing; name a tokenizer.json"),
        };
        let config = first.as_ref().map_or(config.clone(), |first| inherit(config, &first.config));
        let shards = Shards::open(&config.file)?;
        let config = TextConfig { file: Files::default(), tokenizer: None, ..config };

        let mode = first.as_ref().map(|first| &first.mode);
        let settings = TextConfig { pad_to_multiple_of: None, ..config.clone() };
        let dialect = &Dialect {
            delimiter: config.delimiter,
            quoting: config.quoting,
            encoding: config.encoding.clone(),
            training_encoding: first.as_ref().and_then(|first| first.encoding.clone()),
            keeps_empty_rows: reading.to_predict && matches!(mode, Some(Mode::Labelled(_))),
        };
        let key = shards.key("text", &(settings, &tokenizer.json, mode, dialect, reading))?;
        let (summary, [ids, index, labels]) = notes::cached(&key, |parts| {
            let encoder =
                in_file(&tokenizer.path, || Encoder::new(tokenizer.json.as_bytes(), &config))?;
            let conversion =
                Conversion { config: &config, shards: &shards, dialect, first: mode, reading };
            shards.named(|| conversion.run(encoder, parts))
        })?;

        let text = Self::new(summary, [ids, index, labels], &config)?;
        let (mode, encoding) = (text.summary.mode.clone(), text.summary.encoding.clone());
        first.get_or_insert(Inherited { config, tokenizer, mode, encoding });
        Ok(text)
    }

    fn new(
        summary: Summary,
        [ids, index, labels]: [Bytes; 3],
        config: &TextConfig,
    ) -> Result<Self> {
        let length = (summary.mode == Mode::Packed).then_some(summary.length);
        let sequence =
            |name: &str| Field { name: name.into(), dtype: DType::I64, row_shape: vec![length] };
        let mut fields = vec![sequence("input_ids"), sequence("attention_mask")];
        fields.extend(config.pair.is_some().then(|| sequence("token_type_ids")));
        let (labels, classes) = match &summary.mode {
            Mode::Packed => {
                fields.push(sequence("labels"));
                (None, None)
            }
            Mode::Labelled(kind) if labels.is_empty() => (None, kind.class_names()),
            Mode::Labelled(kind) => {
                let layout = Layout::plain(kind.element(), vec![index.len() / 16]);
                let labels = ShardedTensor::from(MappedTensor::new(layout, labels)?);
                fields.push(Field {
                    name: "labels".into(),
                    dtype: labels.dtype(),
                    row_shape: vec![],
                });
                (Some(labels), kind.class_names())
            }
        };
        let pad_to_multiple_of = config.pad_to_multiple_of.unwrap_or(1);
        Ok(Self { fields, summary, ids, index, labels, classes, pad_to_multiple_of })
    }

    fn tokens(&self) -> usize {
        self.ids.len() / 4
    }

    /// The range of a sample's token ids.
    fn span(&self, row: usize) -> Range<usize> {
        if self.summary.mode == Mode::Packed {
            return row * self.summary.length..self.tokens().min((row + 1) * self.summary.length);
        }
        let start = row.checked_sub(1).map_or(0, |before| self.index.offset_at(2 * before));
        start..self.index.offset_at(2 * row)
    }

    /// The samples at `indices`, padded with `pad`. `value` takes a sample, a position and its id.
    fn sequences(
        &self,
        indices: &[usize],
        pad: i64,
        value: impl Fn(usize, usize, u32) -> i64,
    ) -> Result<Array> {
        let packed = self.summary.mode == Mode::Packed;
        let longest = indices.iter().map(|&row| self.span(row).len()).max().unwrap_or(1);
        // The model may have no positions beyond `max_length`.
        let padded = longest.next_multiple_of(self.pad_to_multiple_of).min(self.summary.length);
        let width = if packed { self.summary.length } else { padded.max(longest) };
        let mut values = vec![pad; indices.len() * width];
        for (&row, out) in indices.iter().zip(values.chunks_mut(width)) {
            let ids = &self.ids.as_chunks().0[self.span(row)];
            let start = if self.summary.pads_left && !packed { width - ids.len() } else { 0 };
            for (at, (&id, out)) in ids.iter().zip(&mut out[start..]).enumerate() {
                *out = value(row, at, u32::from_le_bytes(id));
            }
        }
        Array::from_i64(vec![indices.len(), width], &values)
    }
}

/// Fills in what `own` leaves out, apart from the keys for one file's format.
fn inherit(own: &TextConfig, first: &TextConfig) -> TextConfig {
    let (own, first) = (own.clone(), first.clone());
    TextConfig {
        column: own.column.or(first.column),
        pair: own.pair.or(first.pair),
        target: own.target.or(first.target),
        max_length: own.max_length.or(first.max_length),
        pad_to_multiple_of: own.pad_to_multiple_of.or(first.pad_to_multiple_of),
        pad_token: own.pad_token.or(first.pad_token),
        eos_token: own.eos_token.or(first.eos_token),
        ..own
    }
}

impl Dataset for Text {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        match self.summary.mode {
            // A last block of one token has nothing to predict.
            Mode::Packed => (self.tokens() - 1).div_ceil(self.summary.length),
            Mode::Labelled(_) => self.index.len() / 16,
        }
    }

    fn fetch(&self, indices: &[usize], _: RngKey) -> Result<Batch> {
        ensure!(indices.iter().all(|&row| row < self.rows()), "a row is beyond the set's end");
        let is_second = |row: usize, at| at >= self.index.offset_at(2 * row + 1);
        let mut tensors = Vec::new();
        for Field { name, .. } in &self.fields {
            let array = match (name.as_str(), &self.labels) {
                ("input_ids", _) => {
                    self.sequences(indices, self.summary.pad.into(), |_, _, id| id.into())
                }
                ("attention_mask", _) => self.sequences(indices, 0, |_, _, _| 1),
                ("token_type_ids", _) => {
                    self.sequences(indices, 0, |row, at, _| is_second(row, at).into())
                }
                (_, Some(labels)) => labels.gather(indices),
                (_, None) => self.sequences(indices, IGNORED, |_, _, id| id.into()),
            };
            tensors.push((name.clone(), array?));
        }
        Ok(Batch { tensors, rows: indices.len() })
    }

    fn class_names(&self) -> Option<&[String]> {
        self.classes.as_deref()
    }
}
