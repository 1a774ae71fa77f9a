//! A flat file of token ids, cut into samples for a language model.

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};

use super::files::{self, Contents};
use super::header::NPY_MAGIC;
use super::mapped::{ElementType, Layout, MappedTensor};
use super::sharded::ShardedTensor;
use crate::bytes::Bytes;
use crate::config::{TokenType, TokensConfig};
use crate::shards::Shards;

/// Samples of `length` tokens as `x`, and as `y` the token that follows each.
pub struct Tokens {
    fields: [Field; 2],
    ids: ShardedTensor,
    length: usize,
}

impl Tokens {
    /// Opens the file, or its shards as one stream of ids.
    pub fn open(config: &TokensConfig) -> Result<Self> {
        let length = config.length;
        let (shards, element) = (Shards::open(&config.file)?, config.dtype.map(element_of));
        let ids = ShardedTensor::read(&shards, |bytes| read(bytes.clone(), element)?.into_ids())?;
        let count = ids.rows();
        ensure!(
            count > length,
            "{}: it has {count} tokens, and one row needs {}; lower length",
            config.file,
            length + 1
        );
        let field = |name: &str| Field {
            name: name.into(),
            dtype: DType::I64,
            row_shape: vec![Some(length)],
        };
        Ok(Self { fields: ["x", "y"].map(field), ids, length })
    }
}

fn read(bytes: Bytes, element: Option<ElementType>) -> Result<MappedTensor> {
    if bytes.starts_with(NPY_MAGIC) {
        let Contents::One(ids) = files::read(&bytes)? else { bail!("the .npy header is damaged") };
        let stored = ids.element();
        ensure!(
            element.is_none_or(|e| e == stored),
            "it holds {stored:?}, against dtype; remove dtype"
        );
        return Ok(ids);
    }
    // Token ids can match gzip's magic number by chance, so the whole header must parse too.
    let packed = bytes.is_gzip() && flate2::bufread::GzDecoder::new(&bytes[..]).header().is_some();
    ensure!(!packed, "it is compressed; unpack it first");
    let element = element.context("it does not say its type; add dtype, such as \"uint16\"")?;
    let (size, width) = (bytes.len(), element.size());
    ensure!(
        size % width == 0,
        "the file is truncated, or dtype is wrong: {size} bytes do not divide into ids of {width}"
    );
    MappedTensor::new(Layout::plain(element, vec![size / width]), bytes)
}

fn element_of(dtype: TokenType) -> ElementType {
    match dtype {
        TokenType::Uint8 => ElementType::U8,
        TokenType::Uint16 => ElementType::U16,
        TokenType::Uint32 => ElementType::U32,
        TokenType::Uint64 => ElementType::U64,
        TokenType::Int16 => ElementType::I16,
        TokenType::Int32 => ElementType::I32,
        TokenType::Int64 => ElementType::I64,
    }
}

impl Dataset for Tokens {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        (self.ids.rows() - 1) / self.length
    }

    fn fetch(&self, indices: &[usize], _: RngKey) -> Result<Batch> {
        let mut tensors = Vec::new();
        for (shift, field) in self.fields.iter().enumerate() {
            let starts = indices.iter().map(|index| index * self.length + shift);
            let bytes = self.ids.read_spans(starts.map(|start| start..start + self.length))?;
            let array = Array::new(DType::I64, vec![indices.len(), self.length], bytes)?;
            tensors.push((field.name.clone(), array));
        }
        Ok(Batch { tensors, rows: indices.len() })
    }
}
