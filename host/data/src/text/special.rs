//! Which token pads a sample, and which ends a document.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

use super::tokenizer::Declared;
use crate::config::TextConfig;
use crate::notes;

const USUAL_PAD: [&str; 4] = ["[PAD]", "<pad>", "<|pad|>", "<|padding|>"];
/// Gemma has `</s>` too, as an HTML tag, so `<eos>` comes first.
const USUAL_EOS: [&str; 7] = [
    "<eos>",
    "<｜end▁of▁sentence｜>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "[EOS]",
    "[SEP]",
];

/// The special tokens that a dataset uses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SpecialIds {
    pub pad: u32,
    /// What follows each packed document.
    pub eos: Option<u32>,
}

/// Finds special tokens, and says where each came from.
pub struct SpecialTokens<'a> {
    pub tokenizer: &'a Tokenizer,
    /// The id that the `tokenizer.json` pads with.
    pub tokenizer_pad: Option<u32>,
    pub declared: &'a Declared,
    pub config: &'a TextConfig,
    /// Those of the training set, for a later dataset with the same tokenizer.
    pub inherited: Option<SpecialIds>,
}

/// How texts become samples.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrangement {
    /// Each is a sample, padded to the longest of its batch.
    Samples,
    /// They are packed, with an end token after each.
    Documents,
    /// It is cut into blocks as it is.
    Plain,
}

/// An id, and the file or model that gave it; `None` for a guess.
type Found = (u32, Option<&'static str>);

impl SpecialTokens<'_> {
    /// Both ids. Only the one that `arrangement` makes use of is logged.
    pub fn ids(&self, arrangement: Arrangement, appended: Option<u32>) -> Result<SpecialIds> {
        Ok(SpecialIds {
            pad: self.pad(arrangement == Arrangement::Samples)?,
            eos: self.eos(arrangement == Arrangement::Documents, appended)?,
        })
    }

    fn pad(&self, matters: bool) -> Result<u32> {
        if let Some(token) = &self.config.pad_token {
            return self.named("pad_token", token);
        }
        if let Some(inherited) = self.inherited {
            return Ok(inherited.pad);
        }
        let of_tokenizer = self
            .declared(&self.declared.pad_token)
            .or(self.tokenizer_pad.map(|id| (id, Some("tokenizer.json"))));
        // A decoder classifies at the last token that is not its own pad id, whatever the mask says.
        let of_model = self.known(self.config.model_tokens.pad_token_id, "the model");
        let found = of_model
            .or(of_tokenizer)
            .or(self.known(self.declared.model.pad_token_id, "config.json"))
            .or(self.usual(&USUAL_PAD));
        let eos =
            self.config.eos_token.as_ref().map_or(self.find_eos().map(|(id, _)| id), |token| {
                self.tokenizer.token_to_id(token)
            });
        let (id, source) = found.unwrap_or((eos.unwrap_or(0), None));
        if !matters {
            return Ok(id);
        }
        let token = self.describe(id);
        match (source, of_tokenizer) {
            (Some(source), Some((other, Some(file)))) if other != id => notes::warn(format!(
                "samples are padded with {token}, as {source} says, but {file} has {}; set pad_token to choose",
                self.describe(other)
            )),
            (Some(source), _) => {
                notes::info(format!("samples are padded with {token}, as {source} says"))
            }
            (None, _) => notes::warn(format!(
                "samples are padded with {token}, which is a guess; set pad_token to the model's, \
                 or put its tokenizer_config.json beside the tokenizer"
            )),
        }
        Ok(id)
    }

    /// The id that ends a document. `appended` is the last id that the tokenizer adds by itself.
    fn eos(&self, matters: bool, appended: Option<u32>) -> Result<Option<u32>> {
        const FIX: &str =
            "set eos_token, or put the model's tokenizer_config.json beside the tokenizer";
        match (self.config.eos_token.as_deref(), self.inherited) {
            (Some(""), _) => return Ok(None),
            (Some(token), _) => return self.named("eos_token", token).map(Some),
            (None, Some(inherited)) => return Ok(inherited.eos),
            (None, None) => {}
        }
        let found = self.find_eos();
        match found {
            _ if !matters => {}
            Some((id, Some(source))) => {
                notes::info(format!("documents end with {}, as {source} says", self.describe(id)))
            }
            Some((id, None)) if Some(id) != appended => {
                notes::warn(format!(
                    "documents end with {}, which is a guess; {FIX}",
                    self.describe(id)
                ));
            }
            None if appended.is_none() => {
                notes::warn(format!("no token is known to end a document, so none does; {FIX}"))
            }
            _ => {}
        }
        Ok(found.map(|(id, _)| id))
    }

    fn find_eos(&self) -> Option<Found> {
        // A model's config has a default for this id, which is an ordinary word in most vocabularies.
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let special = |id: Option<u32>| id.filter(|id| added.contains_key(id));
        self.declared(&self.declared.eos_token)
            .or(self.known(special(self.config.model_tokens.eos_token_id), "the model"))
            .or(self.known(special(self.declared.model.eos_token_id), "config.json"))
            .or(self.usual(&USUAL_EOS))
    }

    fn named(&self, key: &str, token: &str) -> Result<u32> {
        self.tokenizer.token_to_id(token).with_context(|| format!("it has no {key} {token:?}"))
    }

    fn declared(&self, token: &Option<String>) -> Option<Found> {
        Some((self.tokenizer.token_to_id(token.as_ref()?)?, Some("tokenizer_config.json")))
    }

    fn known(&self, id: Option<u32>, source: &'static str) -> Option<Found> {
        id.filter(|&id| self.tokenizer.id_to_token(id).is_some()).map(|id| (id, Some(source)))
    }

    fn usual(&self, tokens: &[&str]) -> Option<Found> {
        tokens.iter().find_map(|token| self.tokenizer.token_to_id(token)).map(|id| (id, None))
    }

    fn describe(&self, id: u32) -> String {
        format!("{} (id {id})", notes::list(self.tokenizer.id_to_token(id)))
    }
}
