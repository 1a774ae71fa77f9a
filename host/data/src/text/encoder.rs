//! Tokenizes texts in batches, on all cores.

use std::io::Write;

use crate::config::TextConfig;
use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use tokenizers::{PaddingDirection, PostProcessor, Tokenizer, TruncationParams};

use crate::cache::Part;
use crate::guard;
use crate::records::Position;

/// The length of a sample where neither the run file nor the tokenizer gives one.
const DEFAULT_LENGTH: usize = 512;
const PAD_TOKENS: [&str; 4] = ["[PAD]", "<pad>", "<|pad|>", "<|padding|>"];
const EOS_TOKENS: [&str; 6] =
    ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"];
/// How much text is tokenized at once. Tokenizing takes about a hundred times as much memory.
const PENDING_BYTES: usize = 1 << 20;
const PENDING_TEXTS: usize = 4096;

/// A tokenizer with the run's settings.
pub struct Encoder {
    tokenizer: Tokenizer,
    /// The longest sample.
    pub length: usize,
    /// The id that pads.
    pub pad: u32,
    /// Whether padding goes before the tokens.
    pub pads_left: bool,
    /// The id that ends a document.
    eos: Option<u32>,
}

impl Encoder {
    /// Reads a `tokenizer.json`.
    pub fn new(json: &[u8], config: &TextConfig) -> Result<Self> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let mut tokenizer = guard::without_panic(|| Tokenizer::from_bytes(json).map_err(plain))
            .context("this is no tokenizer.json that can be read")?;
        let named = |key: &str, token: &str| {
            tokenizer.token_to_id(token).with_context(|| format!("it has no {key} {token:?}"))
        };
        let usual = |tokens: &[&str]| tokens.iter().find_map(|token| tokenizer.token_to_id(token));
        let eos = match config.eos_token.as_deref() {
            Some("") => None,
            Some(token) => Some(named("eos_token", token)?),
            None => usual(&EOS_TOKENS),
        };
        let padding = tokenizer.get_padding();
        let pad = match config.pad_token.as_deref() {
            Some(token) => named("pad_token", token)?,
            None => padding.map(|own| own.pad_id).or(usual(&PAD_TOKENS)).or(eos).unwrap_or(0),
        };
        let pads_left = padding.is_some_and(|own| matches!(own.direction, PaddingDirection::Left));
        let own_length = tokenizer.get_truncation().map(|own| own.max_length);
        let length = config.max_length.or(own_length).unwrap_or(DEFAULT_LENGTH);
        ensure!((2..=1 << 24).contains(&length), "it truncates to {length} tokens; set max_length");
        tokenizer.with_padding(None);
        Ok(Self { tokenizer, length, pad, pads_left, eos })
    }

    /// Makes each text one sample, truncated.
    pub fn for_rows(&mut self, is_pair: bool) -> Result<()> {
        let processor = self.tokenizer.get_post_processor();
        let special = processor.map_or(0, |processor| processor.added_tokens(is_pair));
        ensure!(self.length > special, "max_length leaves no room beside {special} special tokens");
        let own = self.tokenizer.get_truncation().cloned().unwrap_or_default();
        let truncation = TruncationParams { max_length: self.length, stride: 0, ..own };
        self.tokenizer.with_truncation(Some(truncation)).map_err(plain)?;
        self.eos = None;
        Ok(())
    }

    /// Keeps each text whole, for packing.
    pub fn for_packing(&mut self) -> Result<()> {
        self.tokenizer.with_truncation(None).map_err(plain)?;
        Ok(())
    }

    /// The ids of a text, and where its second segment starts.
    fn encode(&self, chunk: &TextChunk) -> Result<(Vec<u32>, usize)> {
        let TextChunk { text, pair, is_whole, .. } = chunk;
        let encoding = guard::without_panic(|| match pair {
            Some(pair) => self.tokenizer.encode_fast((&**text, &**pair), *is_whole).map_err(plain),
            None => self.tokenizer.encode_fast(&**text, *is_whole).map_err(plain),
        })?;
        let mut ids = encoding.get_ids().to_vec();
        if *is_whole && ids.last() != self.eos.as_ref() {
            ids.extend(self.eos);
        }
        Ok((ids, encoding.get_type_ids().iter().take_while(|&&kind| kind == 0).count()))
    }
}

fn plain(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("{error}")
}

/// A text to encode.
pub struct TextChunk {
    pub position: Position,
    pub text: String,
    pub pair: Option<String>,
    /// Whether it is a document, which gets special tokens, and not a chunk of one.
    pub is_whole: bool,
}

/// Writes the ids of texts in the order that they come.
pub struct Writer<'a> {
    encoder: &'a Encoder,
    /// Every id, as `u32`.
    ids: &'a mut Part,
    /// For each sample two `u64`: where its ids end, and where its second segment starts.
    index: Option<&'a mut Part>,
    pending: Vec<TextChunk>,
    pending_bytes: usize,
    tokens: usize,
}

impl<'a> Writer<'a> {
    /// Without `index`, the texts are concatenated.
    pub fn new(encoder: &'a Encoder, ids: &'a mut Part, index: Option<&'a mut Part>) -> Self {
        Self { encoder, ids, index, pending: Vec::new(), pending_bytes: 0, tokens: 0 }
    }

    /// Adds a text.
    pub fn push(&mut self, chunk: TextChunk) -> Result<()> {
        self.pending_bytes += chunk.text.len() + chunk.pair.as_ref().map_or(0, String::len);
        self.pending.push(chunk);
        if self.pending_bytes >= PENDING_BYTES || self.pending.len() >= PENDING_TEXTS {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes what is left, and gives the number of all ids.
    pub fn finish(mut self) -> Result<usize> {
        self.flush().map(|()| self.tokens)
    }

    fn flush(&mut self) -> Result<()> {
        let encoder = self.encoder;
        let encoded: Vec<_> = self.pending.par_iter().map(|chunk| encoder.encode(chunk)).collect();
        for (TextChunk { position, .. }, encoded) in self.pending.drain(..).zip(encoded) {
            let (ids, second) =
                encoded.with_context(|| format!("{position} cannot be tokenized"))?;
            self.tokens += ids.len();
            ids.iter().try_for_each(|id| self.ids.write_all(&id.to_le_bytes()))?;
            if let Some(index) = &mut self.index {
                ensure!(!ids.is_empty(), "{position} gives no tokens; mend it or remove it");
                index.write_all(&(self.tokens as u64).to_le_bytes())?;
                index.write_all(&(second as u64).to_le_bytes())?;
            }
        }
        self.pending_bytes = 0;
        Ok(())
    }
}
