//! Turns texts of any length into ids, in bounded memory.

use anyhow::{Result, ensure};
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{
    Encoding, PaddingDirection, PostProcessor, Token, Tokenizer, TruncationDirection,
    TruncationParams,
};

use super::pieces::Pieces;
use super::special::{Arrangement, SpecialIds, SpecialTokens};
use super::tokenizer::{TokenizerFiles, to_anyhow};
use crate::bytes::in_file;
use crate::config::{MAX_TOKENS, TextConfig};
use crate::guard;

/// The length of a sample where neither the run file nor the tokenizer gives one.
const DEFAULT_LENGTH: usize = 512;

/// A tokenizer with the run's settings.
pub struct Encoder<'a> {
    /// Without padding and truncation, which are done here.
    tokenizer: Tokenizer,
    /// The id that the `tokenizer.json` pads with.
    tokenizer_pad: Option<u32>,
    truncation: TruncationParams,
    files: &'a TokenizerFiles,
    config: &'a TextConfig,
    /// The longest sample.
    pub length: usize,
    /// Whether padding goes before the tokens.
    pub pads_left: bool,
}

/// The ids of one sample.
pub struct Sample {
    pub ids: Vec<u32>,
    /// Where its second segment starts.
    pub second: usize,
    /// Whether its text was cut where the ids may depend on the cut.
    pub is_forced: bool,
}

/// The end of a text that truncation may keep.
#[derive(Default)]
struct Kept {
    ids: Vec<u32>,
    /// How many ids were seen, which decides the longer of a pair.
    seen: usize,
    is_forced: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(files: &'a TokenizerFiles, config: &'a TextConfig) -> Result<Self> {
        in_file(&files.path, || {
            let mut tokenizer = files.load()?;
            let preset = tokenizer.get_truncation().cloned();
            let preset_length = preset.as_ref().map(|preset| preset.max_length);
            let length = config.max_length.or(preset_length).unwrap_or(DEFAULT_LENGTH);
            ensure!(
                (2..=MAX_TOKENS).contains(&length),
                "it truncates to {length} tokens; set max_length"
            );
            let mut truncation = TruncationParams { stride: 0, ..preset.unwrap_or_default() };
            if let Some(left) = files.declared.truncates_left {
                truncation.direction =
                    if left { TruncationDirection::Left } else { TruncationDirection::Right };
            }
            let padding = tokenizer.get_padding();
            let tokenizer_pad = padding.map(|preset| preset.pad_id);
            let preset_pads_left =
                padding.is_some_and(|preset| matches!(preset.direction, PaddingDirection::Left));
            let pads_left = files.declared.pads_left.unwrap_or(preset_pads_left);
            tokenizer.with_padding(None).with_truncation(None).map_err(to_anyhow)?;
            Ok(Self { tokenizer, tokenizer_pad, truncation, files, config, length, pads_left })
        })
    }

    /// Finds the tokens that pad and that end a document.
    pub fn special_ids(
        &self,
        arrangement: Arrangement,
        inherited: Option<SpecialIds>,
    ) -> Result<SpecialIds> {
        let Self { ref tokenizer, tokenizer_pad, files, config, .. } = *self;
        let tokens = SpecialTokens {
            tokenizer,
            tokenizer_pad,
            declared: &files.declared,
            config,
            inherited,
        };
        in_file(&files.path, || {
            tokens.ids(arrangement, self.prefix_and_suffix()?.1.last().copied())
        })
    }

    /// Leaves room for the special tokens of a sample.
    pub fn for_samples(&mut self, is_pair: bool) -> Result<()> {
        let processor = self.tokenizer.get_post_processor();
        let special = processor.map_or(0, |processor| processor.added_tokens(is_pair));
        ensure!(self.length > special, "max_length leaves no room beside {special} special tokens");
        self.truncation.max_length = self.length - special;
        Ok(())
    }

    /// The ids of `text`, without special tokens.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        guard::without_panic(|| {
            Ok(self.tokenizer.encode_fast(text, false).map_err(to_anyhow)?.get_ids().to_vec())
        })
    }

    /// The special tokens that the tokenizer puts before and after a text.
    pub fn prefix_and_suffix(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let framed = self.add_special_tokens(encoding_of(&[u32::MAX], 0), None)?;
        let mut sides = framed.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
        Ok((sides.next().unwrap_or_default(), sides.next_back().unwrap_or_default()))
    }

    /// One text or a pair, truncated and with special tokens.
    pub fn sample(&self, text: &str, pair: Option<&str>) -> Result<Sample> {
        let first = self.keep(text, pair.is_some())?;
        let second = pair.map(|pair| self.keep(pair, true)).transpose()?;
        // The library turns all that it truncates into further samples, so it gets no more ids
        // than it needs to choose.
        let encode = |kept: &Kept, other: Option<&Kept>, segment| {
            let is_longer = other.is_none_or(|other| kept.seen > other.seen);
            let count = kept.ids.len().min(self.truncation.max_length + usize::from(is_longer));
            let start = if self.truncates_left() { kept.ids.len() - count } else { 0 };
            encoding_of(&kept.ids[start..start + count], segment)
        };
        let pair = second.as_ref().map(|second| encode(second, Some(&first), 1));
        let (mut text, mut pair) = guard::without_panic(|| {
            truncate_encodings(encode(&first, second.as_ref(), 0), pair, &self.truncation)
                .map_err(to_anyhow)
        })?;
        pair.iter_mut().chain([&mut text]).for_each(|side| drop(side.take_overflowing()));
        let encoding = self.add_special_tokens(text, pair)?;
        Ok(Sample {
            ids: encoding.get_ids().to_vec(),
            second: encoding.get_type_ids().iter().take_while(|&&segment| segment == 0).count(),
            is_forced: first.is_forced || second.is_some_and(|second| second.is_forced),
        })
    }

    fn truncates_left(&self) -> bool {
        matches!(self.truncation.direction, TruncationDirection::Left)
    }

    /// Tokenizes no more of `text` than is needed, unless it `counts_all` ids.
    fn keep(&self, text: &str, counts_all: bool) -> Result<Kept> {
        let (most, mut kept) = (self.truncation.max_length + 1, Kept::default());
        for piece in Pieces::new(text, |text| self.ids(text)) {
            let piece = piece?;
            let ids = self.ids(piece.text)?.into_iter().skip(piece.context_ids);
            kept.seen += ids.len();
            if self.truncates_left() || kept.ids.len() < most {
                kept.is_forced |= piece.is_forced;
                kept.ids.extend(ids);
            }
            if self.truncates_left() {
                kept.ids.drain(..kept.ids.len().saturating_sub(most));
            } else if kept.seen >= most && !counts_all {
                break;
            }
        }
        Ok(kept)
    }

    fn add_special_tokens(&self, text: Encoding, pair: Option<Encoding>) -> Result<Encoding> {
        guard::without_panic(|| self.tokenizer.post_process(text, pair, true).map_err(to_anyhow))
    }
}

fn encoding_of(ids: &[u32], segment: u32) -> Encoding {
    Encoding::from_tokens(
        ids.iter().map(|&id| Token::new(id, String::new(), (0, 0))).collect(),
        segment,
    )
}
