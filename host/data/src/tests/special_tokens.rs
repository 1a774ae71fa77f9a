use serde_json::json;

use super::*;
use crate::config::ModelTokens;

/// A tokenizer whose ids are the positions of "red", "blue" and then the `special` tokens.
fn tokenizer(special: &[&str]) -> Vec<u8> {
    let words = ["red", "blue"].iter().chain(special).zip(0..);
    let vocab: serde_json::Map<_, _> =
        words.map(|(word, id)| (word.to_string(), json!(id))).collect();
    let added = special.iter().zip(2..).map(|(content, id)| {
        json!({ "id": id, "content": content, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false })
    });
    let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "red" });
    let (added, split) = (added.collect::<Vec<_>>(), json!({ "type": "WhitespaceSplit" }));
    json!({ "model": model, "pre_tokenizer": split, "added_tokens": added }).to_string().into()
}

const DOCUMENT: &[u8] = br#"{"text": "red blue"}"#;
const LABELLED: &[u8] = br#"{"text": "red", "label": 0} {"text": "blue blue", "label": 1}"#;

/// Opens `file` with the tokenizer of `special`, beside which lies the file `neighbour`.
fn open_text(file: &[u8], special: &[&str], neighbour: (&str, Value), model: ModelTokens) -> Sets {
    let text = json!({ "file": "@a.jsonl", "tokenizer": "@tokenizer.json", "max_length": 3 });
    let (name, content) = (neighbour.0, neighbour.1.to_string());
    let files =
        [("a.jsonl", file), ("tokenizer.json", &tokenizer(special)), (name, content.as_bytes())];
    let open = |config: &DataConfig| {
        let mut config = config.clone();
        config.set_model_tokens(model);
        crate::open(&config)
    };
    open_with(open, &json!({ "train": { "text": text } }), &files).unwrap()
}

fn ids(set: &dyn Dataset) -> Vec<f64> {
    values(&everything(set).unwrap(), "input_ids")
}

#[test]
fn the_end_token_is_the_one_that_the_tokenizers_folder_names() {
    let smol_lm = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
    for neighbour in [
        ("tokenizer_config.json", json!({ "eos_token": "<|im_end|>", "pad_token": null })),
        ("tokenizer_config.json", json!({ "eos_token": { "content": "<|im_end|>" } })),
        ("special_tokens_map.json", json!({ "eos_token": "<|im_end|>" })),
        ("config.json", json!({ "eos_token_id": [4, 2] })),
    ] {
        let sets = open_text(DOCUMENT, &smol_lm, neighbour, ModelTokens::default());
        assert_eq!(ids(&*sets.train), [0.0, 1.0, 4.0]);
        assert!(!said(&sets).contains("warning"), "{}", said(&sets));
    }
}

#[test]
fn a_guessed_token_is_a_warning_that_names_its_key() {
    let alone = |file, special: &[&str]| {
        open_text(file, special, ("config.json", json!([])), ModelTokens::default())
    };
    let (gemma, deepseek) = (["</s>", "<eos>", "<pad>"], ["</s>", "<｜end▁of▁sentence｜>"]);
    for special in [&gemma[..], &deepseek] {
        let sets = alone(DOCUMENT, special);
        assert_eq!(ids(&*sets.train), [0.0, 1.0, 3.0]);
        assert_said(&sets, &["warning", "a guess", "eos_token"]);
    }
    assert_said(&alone(DOCUMENT, &[]), &["warning", "no token is known", "eos_token"]);
    let sets = alone(LABELLED, &gemma);
    assert_eq!(ids(&*sets.train), [0.0, 4.0, 1.0, 1.0]);
    assert_said(&sets, &["warning", "a guess", "pad_token"]);
}

#[test]
fn the_models_pad_token_comes_before_the_tokenizers() {
    let config =
        || ("tokenizer_config.json", json!({ "pad_token": "<b>", "padding_side": "left" }));
    let sets = open_text(LABELLED, &["<pad>", "<b>", "<c>"], config(), ModelTokens::default());
    assert_eq!(ids(&*sets.train), [3.0, 0.0, 1.0, 1.0]);
    let model = ModelTokens { pad_token_id: Some(4), eos_token_id: None };
    let sets = open_text(LABELLED, &["<pad>", "<b>", "<c>"], config(), model);
    assert_eq!(ids(&*sets.train), [4.0, 0.0, 1.0, 1.0]);
    assert_said(&sets, &["warning", "\"<c>\" (id 4), as the model says", "pad_token"]);
}

#[test]
fn a_saved_run_needs_no_tokenizer_and_guesses_nothing_again() {
    let config = ("tokenizer_config.json", json!({ "pad_token": "<b>" }));
    let saved = open_text(LABELLED, &["<pad>", "<b>"], config, ModelTokens::default()).schema;
    let schema = Some(serde_json::from_str(&serde_json::to_string(&saved).unwrap()).unwrap());
    let options = Options { schema, targets: Targets::Optional, ..Options::default() };
    let data = json!({ "test": { "text": { "file": "@new.csv" } } });
    let files: [(&str, &[u8]); 1] = [("new.csv", b"text\nblue red\nblue\n")];
    let sets = open_with(|config| crate::open_with(config, options), &data, &files).unwrap();
    assert_eq!(said(&sets), "");
    assert_eq!(ids(&*sets.test.unwrap()), [1.0, 0.0, 1.0, 3.0]);
}
