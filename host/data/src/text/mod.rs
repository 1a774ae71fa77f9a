//! Text, tokenized once into the cache: labelled samples, or blocks for a language model.

mod convert;
mod encoder;
mod format;
mod pieces;
mod special;
mod tokenizer;
mod writers;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use convert::{Conversion, Metadata, Mode};
use encoder::Encoder;
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use serde::{Deserialize, Serialize};
use special::SpecialIds;
use tokenizer::{Declared, TokenizerFiles};

use crate::batch::{IGNORE_INDEX, check_indices};
use crate::bytes::Bytes;
use crate::cache::Key;
use crate::config::{Files, TextConfig};
use crate::notes;
use crate::options::{Guessing, ReadOptions};
use crate::records::Dialect;
use crate::shards::Shards;
use crate::tensors::{Layout, MappedTensor, ShardedTensor};

/// For each labelled sample the index holds two `u64`: where its ids end, and where its second
/// segment starts.
const INDEX_ENTRY_BYTES: usize = 16;

/// What later text datasets inherit from the run's first. It needs no file, since it holds the
/// whole tokenizer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    /// The hash of its files and settings.
    key: Key,
    config: TextConfig,
    mode: Mode,
    special: SpecialIds,
    /// The file's encoding, unless it is UTF-8 or UTF-16.
    encoding: Option<String>,
    tokenizer: Arc<TokenizerFiles>,
}

impl Inherited {
    /// Takes the settings of a resumed run's training set, such as `max_length`, but not its
    /// tokenizer.
    pub fn update_from(&mut self, train: &TextConfig) {
        let config = inherit(train, &self.config);
        self.config = TextConfig { file: Files::default(), tokenizer: None, ..config };
    }
}

/// Tokenized text.
pub struct Text {
    fields: Vec<Field>,
    metadata: Metadata,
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
        reading: ReadOptions,
    ) -> Result<Self> {
        let tokenizer = choose_tokenizer(config, first.as_ref(), reading.guessing)?;
        let mut config =
            first.as_ref().map_or(config.clone(), |first| inherit(config, &first.config));
        if reading.guessing == Guessing::Release0_1 {
            config.model_tokens.eos_token_id = None;
        }
        let shards = Shards::open(&config.file)?;
        let config = TextConfig { file: Files::default(), tokenizer: None, ..config };

        let settings = TextConfig { pad_to_multiple_of: None, ..config.clone() };
        let about_tokens = (&tokenizer.json, &tokenizer.declared, config.model_tokens);
        let own_key = shards.key("text", &(settings, about_tokens, reading))?;
        // The training set of a resumed run is found under the key that it had at the start.
        let later = first.as_ref().filter(|first| first.key != own_key);
        let mode = later.map(|first| &first.mode);
        let special = later
            .filter(|first| Arc::ptr_eq(&first.tokenizer, &tokenizer))
            .map(|first| first.special);
        let dialect = &Dialect {
            delimiter: config.delimiter,
            quoting: config.quoting,
            encoding: config.encoding.clone(),
            training_encoding: later.and_then(|first| first.encoding.clone()),
            keeps_empty_rows: reading.to_predict && matches!(mode, Some(Mode::Labelled(_))),
        };
        let key = Key::new("text", &[], &(&own_key, mode, special, dialect))?;
        let convert = || {
            notes::cached(&key, |parts| {
                let encoder = Encoder::new(&tokenizer, &config)?;
                let conversion = Conversion {
                    config: &config,
                    shards: &shards,
                    dialect,
                    first: mode,
                    special,
                    reading,
                };
                shards.named(|| conversion.run(encoder, parts))
            })
        };
        // The training set's notes were logged when the run first opened it.
        let is_reopened = first.is_some() && later.is_none();
        let (metadata, parts) = if is_reopened { notes::collect(convert).0 } else { convert() }?;

        let text = Self::new(metadata, parts, &config)?;
        let Metadata { mode, special, encoding, .. } = text.metadata.clone();
        first.get_or_insert(Inherited { key: own_key, config, mode, special, encoding, tokenizer });
        Ok(text)
    }

    fn new(
        metadata: Metadata,
        [ids, index, labels]: [Bytes; 3],
        config: &TextConfig,
    ) -> Result<Self> {
        let length = (metadata.mode == Mode::Packed).then_some(metadata.length);
        let sequence =
            |name: &str| Field { name: name.into(), dtype: DType::I64, row_shape: vec![length] };
        let mut fields = vec![sequence("input_ids"), sequence("attention_mask")];
        fields.extend(config.pair.is_some().then(|| sequence("token_type_ids")));
        let (labels, classes) = match &metadata.mode {
            Mode::Packed => {
                fields.push(sequence("labels"));
                (None, None)
            }
            Mode::Labelled(kind) if labels.is_empty() => (None, kind.class_names()),
            Mode::Labelled(kind) => {
                let layout = Layout::plain(kind.element(), vec![index.len() / INDEX_ENTRY_BYTES]);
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
        Ok(Self { fields, metadata, ids, index, labels, classes, pad_to_multiple_of })
    }

    fn tokens(&self) -> usize {
        self.ids.len() / size_of::<u32>()
    }

    /// The range of a sample's token ids.
    fn span(&self, row: usize) -> Range<usize> {
        if self.metadata.mode == Mode::Packed {
            return row * self.metadata.length..self.tokens().min((row + 1) * self.metadata.length);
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
        let packed = self.metadata.mode == Mode::Packed;
        let longest = indices.iter().map(|&row| self.span(row).len()).max().unwrap_or(1);
        // The model may have no positions beyond `max_length`.
        let padded = longest.next_multiple_of(self.pad_to_multiple_of).min(self.metadata.length);
        let width = if packed { self.metadata.length } else { padded.max(longest) };
        let mut values = vec![pad; indices.len() * width];
        for (&row, out) in indices.iter().zip(values.chunks_mut(width)) {
            let ids = &self.ids.as_chunks().0[self.span(row)];
            let start = if self.metadata.pads_left && !packed { width - ids.len() } else { 0 };
            for (at, (&id, out)) in ids.iter().zip(&mut out[start..]).enumerate() {
                *out = value(row, at, u32::from_le_bytes(id));
            }
        }
        Array::from_i64(vec![indices.len(), width], &values)
    }
}

/// The tokenizer that `config` names, unless that is the one of `first`, or it names none.
fn choose_tokenizer(
    config: &TextConfig,
    first: Option<&Inherited>,
    guessing: Guessing,
) -> Result<Arc<TokenizerFiles>> {
    let named = config.tokenizer.as_deref().map(TokenizerFiles::read).transpose()?;
    let of_first = first.map(|first| &first.tokenizer);
    let Some(mut named) = named else {
        return of_first.cloned().context("text.tokenizer is missing; name a tokenizer.json");
    };
    match of_first {
        Some(first) if first.json == named.json => return Ok(Arc::clone(first)),
        Some(_) => notes::warn(
            "its tokenizer differs from the training set's; remove the key to use that one".into(),
        ),
        None => {}
    }
    if guessing == Guessing::Release0_1 {
        // The run was trained without what the other files say, such as the side to pad.
        named.declared = Declared::default();
    }
    Ok(Arc::new(named))
}

/// Fills in what `later` leaves out, apart from the keys for one file's format.
fn inherit(later: &TextConfig, first: &TextConfig) -> TextConfig {
    let (later, first) = (later.clone(), first.clone());
    TextConfig {
        column: later.column.or(first.column),
        pair: later.pair.or(first.pair),
        target: later.target.or(first.target),
        max_length: later.max_length.or(first.max_length),
        pad_to_multiple_of: later.pad_to_multiple_of.or(first.pad_to_multiple_of),
        pad_token: later.pad_token.or(first.pad_token),
        eos_token: later.eos_token.or(first.eos_token),
        ..later
    }
}

impl Dataset for Text {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        match self.metadata.mode {
            // A last block of one token has nothing to predict.
            Mode::Packed => (self.tokens() - 1).div_ceil(self.metadata.length),
            Mode::Labelled(_) => self.index.len() / INDEX_ENTRY_BYTES,
        }
    }

    fn fetch(&self, indices: &[usize], _: RngKey) -> Result<Batch> {
        check_indices(indices, self.rows())?;
        let is_second = |row: usize, at| at >= self.index.offset_at(2 * row + 1);
        let mut tensors = Vec::new();
        for Field { name, .. } in &self.fields {
            let array = match (name.as_str(), &self.labels) {
                ("input_ids", _) => {
                    self.sequences(indices, self.metadata.special.pad.into(), |_, _, id| id.into())
                }
                ("attention_mask", _) => self.sequences(indices, 0, |_, _, _| 1),
                ("token_type_ids", _) => {
                    self.sequences(indices, 0, |row, at, _| is_second(row, at).into())
                }
                (_, Some(labels)) => labels.gather(indices),
                (_, None) => self.sequences(indices, IGNORE_INDEX, |_, _, id| id.into()),
            };
            tensors.push((name.clone(), array?));
        }
        Ok(Batch { tensors, rows: indices.len() })
    }

    fn class_names(&self) -> Option<&[String]> {
        self.classes.as_deref()
    }
}
