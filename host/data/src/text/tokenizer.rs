//! A `tokenizer.json`, and what the files beside it say about its special tokens.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::bytes::{Bytes, in_file};
use crate::config::ModelTokens;
use crate::guard;

/// The largest of these files. Gemma 3's `tokenizer.json` has 33 MB.
const MAX_FILE_BYTES: usize = 128 << 20;
const NO_TOKENIZER: &str = "this is no tokenizer.json that can be read";

/// All that a run needs of a tokenizer's folder.
#[derive(Debug, Serialize, Deserialize)]
pub struct TokenizerFiles {
    /// Where the `tokenizer.json` was.
    pub path: PathBuf,
    /// Its content.
    pub json: String,
    pub declared: Declared,
}

/// What `transformers` saves beside a `tokenizer.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Declared {
    pub pad_token: Option<String>,
    pub eos_token: Option<String>,
    pub pads_left: Option<bool>,
    pub truncates_left: Option<bool>,
    /// From the model's `config.json`.
    pub model: ModelTokens,
}

impl TokenizerFiles {
    /// Reads the `tokenizer.json` at `path`, and its neighbours.
    pub fn read(path: &Path) -> Result<Self> {
        let json = in_file(path, || read_text(path, NO_TOKENIZER))?;
        let [config, special, model] =
            ["tokenizer_config.json", "special_tokens_map.json", "config.json"]
                .map(|name| path.with_file_name(name));
        let (config, special) = (read_json(&config)?, read_json(&special)?);
        // A file of such a common name may have nothing to do with the tokenizer.
        let model = read_json(&model).unwrap_or_default();
        let token = |key: &str| {
            let mut entries = [&config[key], &special[key]].into_iter();
            entries.find_map(|entry| entry.as_str().or(entry["content"].as_str())).map(String::from)
        };
        let is_left = |key: &str| config[key].as_str().map(|side| side == "left");
        // Chat models list several end tokens, the end of a document first.
        let id = |key: &str| model[key].as_u64().or(model[key][0].as_u64())?.try_into().ok();
        let declared = Declared {
            pad_token: token("pad_token"),
            eos_token: token("eos_token"),
            pads_left: is_left("padding_side"),
            truncates_left: is_left("truncation_side"),
            model: ModelTokens {
                pad_token_id: id("pad_token_id"),
                eos_token_id: id("eos_token_id"),
            },
        };
        Ok(Self { path: path.to_owned(), json, declared })
    }

    /// The tokenizer itself.
    pub fn load(&self) -> Result<Tokenizer> {
        guard::without_panic(|| Tokenizer::from_bytes(&self.json).map_err(to_anyhow))
            .context(NO_TOKENIZER)
    }
}

/// Converts an error of `tokenizers`, and cuts its message short.
pub fn to_anyhow(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("{:.300}", error.to_string())
}

fn read_text(path: &Path, not_text: &'static str) -> Result<String> {
    let bytes = Bytes::open(path)?;
    ensure!(
        bytes.len() <= MAX_FILE_BYTES,
        "it is larger than {} MiB, which is the limit",
        MAX_FILE_BYTES >> 20
    );
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_damaged, not_text);
    Ok(text.into_owned())
}

/// The JSON at `path`, or `null` if there is no such file.
fn read_json(path: &Path) -> Result<Value> {
    if !fs::exists(path).unwrap_or(false) {
        return Ok(Value::Null);
    }
    // Python writes `Infinity` for a `model_max_length` without a bound.
    in_file(path, || {
        let text = read_text(path, "this is not UTF-8 text")?.replace(": Infinity", ": null");
        serde_json::from_str(&text).context("this is not valid JSON; mend it or remove it")
    })
}
