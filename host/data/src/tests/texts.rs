use serde_json::json;

use super::*;

const WORDS: [&str; 7] = ["[UNK]", "[PAD]", "</s>", "red", "green", "blue", "é"];

fn tokenizer() -> Vec<u8> {
    let vocab: serde_json::Map<_, _> =
        WORDS.iter().zip(0..).map(|(word, id)| (word.to_string(), json!(id))).collect();
    let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "[UNK]" });
    let tokenizer = json!({ "model": model, "pre_tokenizer": { "type": "WhitespaceSplit" } });
    tokenizer.to_string().into_bytes()
}

fn open_text(name: &str, file: &[u8], max_length: usize) -> Result<Sets> {
    let text =
        json!({ "file": format!("@{name}"), "tokenizer": "@t.json", "max_length": max_length });
    open(&json!({ "train": { "text": text } }), &[(name, file), ("t.json", &tokenizer())])
}

/// The ids of each text, and its label.
fn documents() -> impl Strategy<Value = Vec<(Vec<usize>, u8)>> {
    prop::collection::vec((prop::collection::vec(3..WORDS.len(), 1..9), 0..3u8), 1..8)
}

fn sentence(ids: &[usize]) -> String {
    ids.iter().map(|&id| WORDS[id]).collect::<Vec<_>>().join(" ")
}

fn json_lines(documents: &[(Vec<usize>, u8)]) -> String {
    let line = |(ids, label): &(Vec<_>, _)| json!({ "label": label, "text": sentence(ids) });
    documents.iter().map(|document| format!("{}\r\n\r\n", line(document))).collect()
}

fn padded(ids: &[usize], width: usize, pad: f64) -> impl Iterator<Item = f64> {
    ids.iter().map(|&id| id as f64).chain(std::iter::repeat(pad)).take(width)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn labelled_rows_are_truncated_and_padded(documents in documents(), most in 2..10usize) {
        let row = |(ids, label): &(Vec<_>, _)| format!("{}\t{label}\n", sentence(ids));
        let table = format!("Text\tLabel\n{}", documents.iter().map(row).collect::<String>());
        let width = documents.iter().map(|(ids, _)| ids.len()).max().unwrap().min(most);
        let ids: Vec<f64> = documents.iter().flat_map(|(ids, _)| padded(ids, width, 1.0)).collect();
        for (name, file) in [("a.jsonl", json_lines(&documents)), ("a.txt", table)] {
            let batch = everything(&*open_text(name, file.as_bytes(), most).unwrap().train).unwrap();
            prop_assert_eq!(&values(&batch, "input_ids"), &ids);
            let mask: Vec<f64> = ids.iter().map(|&id| f64::from(id != 1.0)).collect();
            prop_assert_eq!(values(&batch, "attention_mask"), mask);
            let labels: Vec<f64> = documents.iter().map(|(_, label)| f64::from(*label)).collect();
            prop_assert_eq!(values(&batch, "labels"), labels);
        }
    }

    #[test]
    fn packing_keeps_every_token_that_can_be_predicted(documents in documents(), length in 2..10usize) {
        let line = |(ids, _): &(Vec<_>, _)| format!("{}\n", json!({ "text": sentence(ids) }));
        let file: String = documents.iter().map(line).collect();
        let stream: Vec<usize> = documents.iter().flat_map(|(ids, _)| [&ids[..], &[2]].concat()).collect();
        let blocks = || stream.chunks(length).filter(|block| block.len() > 1);
        let batch = everything(&*open_text("a.jsonl", file.as_bytes(), length).unwrap().train).unwrap();
        for (name, pad) in [("input_ids", 1.0), ("labels", -100.0)] {
            let expected: Vec<f64> = blocks().flat_map(|block| padded(block, length, pad)).collect();
            prop_assert_eq!(values(&batch, name), expected);
        }
    }

    #[test]
    fn damage_is_refused_or_harmless(documents in documents(), damage in damage(), cut: Index) {
        let file = damaged(json_lines(&documents).into_bytes(), &damage);
        for name in ["a.jsonl", "a.txt"] {
            assert_valid_or_refused(open_text(name, &file, 4), name);
            assert_valid_or_refused(open_text(name, &file[..cut.index(file.len())], 4), name);
        }
    }
}

#[test]
fn pythons_nan_in_a_column_that_is_not_read_does_no_harm() {
    let file = r#"{"a": [NaN, {"b": -Infinity}], "text": "red \"} NaN\\", "label": "NaN é"}
        {"text": "blue", "a": Infinity, "label": "x"}"#;
    let set = open_text("a.jsonl", file.as_bytes(), 4).unwrap().train;
    assert_eq!(values(&everything(&*set).unwrap(), "input_ids"), [3.0, 0.0, 0.0, 5.0, 1.0, 1.0]);
    assert_eq!(set.class_names().unwrap(), ["NaN é", "x"]);
}

#[test]
fn texts_to_predict_may_leave_all_labels_empty() {
    let data = json!({
        "train": { "text": { "file": "@a.csv", "tokenizer": "@t.json" } },
        "test": { "text": { "file": "@b.jsonl" } },
    });
    let files: [(&str, &[u8]); 3] = [
        ("a.csv", b"text,label\nred,x\nblue,y\n"),
        ("b.jsonl", br#"{"text": "green", "label": null}"#),
        ("t.json", &tokenizer()),
    ];
    let set = open_with(open_to_predict, &data, &files).unwrap().test.unwrap();
    let batch = everything(&*set).unwrap();
    assert_eq!((values(&batch, "input_ids"), values(&batch, "labels")), (vec![4.0], vec![0.0]));
}

#[test]
fn a_bad_line_is_named_by_number() {
    let table = [
        (r#"{"text": "red", "label": 1"#, "line 3 is not valid JSON"),
        (r#"{"text": "red"}"#, "line 3, column \"label\": it is empty"),
        (r#"{"text": null, "label": 1}"#, "line 3, column \"text\": it is empty"),
        (r#"{"text": ["red"], "label": 1}"#, "line 3, column \"text\": it holds a list"),
        (r#"{"text": NaN, "label": 1}"#, "line 3, column \"text\": it is empty"),
        (r#"{"text": "red", "label": NaN"#, "line 3 is not valid JSON"),
        ("// more", "line 3 is not valid JSON: expected value; it starts with \"// more\""),
        (r#""red""#, "line 3 is no JSON object"),
    ];
    for (line, cause) in table {
        let good = r#"{"text": "blue", "label": 0}"#;
        let file = format!("{good}\n\n{line}\n{good}\n");
        assert_refused(open_text("a.jsonl", file.as_bytes(), 4), &["a.jsonl", cause]);
    }
}

#[test]
fn prose_that_starts_like_a_header_is_plain_text() {
    let tokens = |sets: &Sets| {
        values(&everything(&*sets.train).unwrap(), "attention_mask").iter().sum::<f64>()
    };
    for first_line in ["Text, images and audio", "text; images and audio", "Text | Home Page"] {
        let file = format!("{first_line}\n{}", "red, green and blue\n".repeat(4));
        let sets = open_text("a.txt", file.as_bytes(), 32).unwrap();
        assert_eq!((tokens(&sets), said(&sets)), (20.0, String::new()));
    }
    // Without spaces the line is likelier a header, which is said, with the way out.
    let file = b"id,text\n1,red green\n";
    let sets = open_text("a.txt", file, 32).unwrap();
    assert_eq!(values(&everything(&*sets.train).unwrap(), "input_ids")[..3], [3.0, 4.0, 2.0]);
    assert_said(&sets, &["warning", "plain = true"]);
    let text = json!({ "file": "@a.txt", "tokenizer": "@t.json", "plain": true });
    let files = [("a.txt", &file[..]), ("t.json", &tokenizer())];
    let sets = open(&json!({ "train": { "text": text } }), &files).unwrap();
    assert_eq!(values(&everything(&*sets.train).unwrap(), "input_ids")[..4], [0.0, 0.0, 4.0, 1.0]);
}

#[test]
fn a_text_labelled_minus_one_is_unlabelled_and_shifts_no_class() {
    let data = json!({
        "train": { "text": { "file": "@a.jsonl", "tokenizer": "@t.json" } },
        "test": { "text": { "file": "@b.csv" } },
    });
    let train = br#"{"text": "red", "label": 0} {"text": "red", "label": -1}
        {"text": "green", "label": 1} {"text": "blue", "label": 2}"#;
    let files: [(&str, &[u8]); 3] =
        [("a.jsonl", train), ("b.csv", b"text,label\nblue,-1\nred,-1\n"), ("t.json", &tokenizer())];
    let sets = open_with(open_to_predict, &data, &files).unwrap();
    let batch = everything(&*sets.train).unwrap();
    assert_eq!(
        [values(&batch, "input_ids"), values(&batch, "labels")],
        [[3.0, 4.0, 5.0], [0.0, 1.0, 2.0]]
    );
    assert_said(&sets, &["1 of 4 rows have no label"]);
    assert_eq!(values(&everything(&*sets.test.unwrap()).unwrap(), "input_ids"), [5.0, 3.0]);
}

#[test]
fn shards_of_plain_text_are_joined() {
    let text = json!({ "file": "@*.txt", "tokenizer": "@t.json", "max_length": 3 });
    let files = [("1.txt", &b"red green\n"[..]), ("2.txt", b"blue"), ("t.json", &tokenizer())];
    let set = open(&json!({ "train": { "text": text } }), &files).unwrap().train;
    assert_eq!(values(&everything(&*set).unwrap(), "input_ids"), [3.0, 4.0, 5.0]);
}

#[test]
fn the_log_says_that_texts_without_labels_train_a_language_model() {
    let sets = open_text("a.jsonl", br#"{"text": "red blue", "stars": 3}"#, 4).unwrap();
    assert_said(&sets, &["the task is a language model", "set target"]);
}

#[test]
fn a_last_row_of_totals_is_a_warning() {
    let sets = open_text("a.tsv", b"text\tlabel\nred\t1\nblue\t1\nTotal\t2\n", 4).unwrap();
    assert_said(&sets, &["warning: data.train: row 4 looks like a row of totals"]);
}
