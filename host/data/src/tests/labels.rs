//! What a column of whole numbers is taken for, and rows without a label.

use serde_json::json;

use super::*;
use crate::Guessing;

/// A table whose rows go through `labels` eight times.
fn table(labels: &[i64]) -> String {
    let rows = labels.iter().cycle().take(8 * labels.len()).enumerate();
    format!("a,label\n{}", rows.map(|(a, label)| format!("{a},{label}\n")).collect::<String>())
}

fn first_labels(sets: &Sets, count: usize) -> Vec<f64> {
    values(&everything(&*sets.train).unwrap(), "y")[..count].to_vec()
}

#[test]
fn minus_one_is_no_label_and_shifts_no_class() {
    for (mark, settings) in [
        (-1, json!({})),
        (-100, json!({})),
        (-1, json!({ "task": "classification" })),
        (-1, json!({ "classes": ["no", "maybe", "yes"] })),
    ] {
        let sets = open_csv(table(&[2, mark, 0, 1]).as_bytes(), &settings).unwrap();
        assert_eq!((first_labels(&sets, 3), sets.train.rows()), (vec![2.0, 0.0, 1.0], 24));
        assert_eq!(values(&everything(&*sets.train).unwrap(), "x")[..3], [0.0, 2.0, 3.0]);
        assert_said(&sets, &["warning: data.train: 8 of 32 rows have no label"]);
    }
}

#[test]
fn minus_one_is_a_class_where_it_usually_is() {
    for (labels, y) in [([1, -1, 1], [1.0, 0.0, 1.0]), ([1, -1, 0], [2.0, 0.0, 1.0])] {
        let sets = open_csv(table(&labels).as_bytes(), &json!({})).unwrap();
        assert_eq!((first_labels(&sets, 3), sets.train.rows()), (y.to_vec(), 24));
        assert_said(&sets, &["warning", "renumbered from 0 in this order: \"-1\""]);
    }
    let rare = table(&[0, 1]) + "7,-1\n";
    assert_refused(open_csv(rare.as_bytes(), &json!({})), &["classes = [\"0\", \"1\"]"]);
    let sets = open_csv(rare.as_bytes(), &json!({ "classes": ["0", "1"] })).unwrap();
    assert_eq!((first_labels(&sets, 2), sets.train.rows()), (vec![0.0, 1.0], 16));
}

#[test]
fn a_file_of_minus_ones_serves_only_to_predict() {
    let tokenizer =
        json!({ "model": { "type": "WordLevel", "vocab": { "?": 0 }, "unk_token": "?" } });
    let (train, new, tokenizer) = (table(&[0, 1, 2, -1]), table(&[-1]), tokenizer.to_string());
    let files = [("a.csv", &train), ("b.csv", &new), ("t.json", &tokenizer)];
    let files = files.map(|(name, text)| (name, text.as_bytes()));
    for (kind, train, y) in [
        ("csv", json!({ "file": "@a.csv", "target": "label" }), "y"),
        ("text", json!({ "file": "@a.csv", "column": "a", "tokenizer": "@t.json" }), "labels"),
    ] {
        let data = json!({ "train": { kind: train }, "test": { kind: { "file": "@b.csv" } } });
        assert_refused(open(&data, &files), &["b.csv", "no row has a label", "predict"]);
        let sets = open_with(open_to_predict, &data, &files).unwrap();
        assert_eq!(values(&everything(&*sets.train).unwrap(), y), [0.0, 1.0, 2.0].repeat(8));
        assert_eq!(values(&everything(&*sets.test.unwrap()).unwrap(), y), [0.0; 8]);
    }
}

#[test]
fn recurring_prices_need_a_task() {
    let prices: Vec<i64> = (1..=12).map(|n| n * 5000).collect();
    for file in [table(&prices), table(&prices).replace("00\n", "00.0\n"), table(&[2019, 2020])] {
        assert_refused(open_csv(file.as_bytes(), &json!({})), &["set task = \"classification\""]);
    }
    let with = |task| open_csv(table(&prices).as_bytes(), &json!({ "task": task })).unwrap();
    assert_eq!(first_labels(&with("regression"), 2), [5000.0, 10000.0]);
    let sets = with("classification");
    assert_eq!(
        (first_labels(&sets, 2), sets.train.class_names().unwrap().len()),
        (vec![0.0, 1.0], 12)
    );
    let sets = open_csv(table(&[3, 9, 5]).as_bytes(), &json!({})).unwrap();
    assert_eq!(first_labels(&sets, 3), [3.0, 9.0, 5.0]);
    assert_said(&sets, &["the classes 3 to 9", "task = \"regression\""]);
}

#[test]
fn a_run_of_the_first_release_keeps_its_guesses() {
    let open = |file: &str| {
        let data = json!({ "train": { "csv": { "file": "@a.csv", "target": "label" } } });
        let options = Options { guessing: Guessing::Release0_1, ..Options::default() };
        open_with(|config| crate::open_with(config, options), &data, &[("a.csv", file.as_bytes())])
    };
    assert_eq!(first_labels(&open(&table(&[0, 1, 2, -1])).unwrap(), 4), [1.0, 2.0, 3.0, 0.0]);
    assert_eq!(first_labels(&open(&table(&[5000, 60000])).unwrap(), 2), [5000.0, 60000.0]);
    let sets = open("Unnamed: 0,a,label\n0,7,1\n").unwrap();
    assert_eq!(values(&everything(&*sets.train).unwrap(), "x"), [0.0, 7.0]);
}

#[test]
fn a_later_set_may_rename_classes_but_not_renumber_them() {
    let with = |classes: [&str; 2]| {
        let data = json!({
            "train": { "csv": { "file": "@a.csv", "target": "label" } },
            "test": { "csv": { "file": "@b.csv", "classes": classes } },
        });
        open(&data, &[("a.csv", b"a,label\n1,cat\n2,dog\n"), ("b.csv", b"a,label\n1,tom\n2,dog\n")])
    };
    assert_eq!(
        values(&everything(&*with(["tom", "dog"]).unwrap().test.unwrap()).unwrap(), "y"),
        [0.0, 1.0]
    );
    assert_refused(with(["dog", "tom"]), &["classes differ", "\"cat\", \"dog\""]);
}

#[test]
fn codes_with_more_digits_than_a_float_stay_different_classes() {
    let file = b"a,label\n1,100000000000000002\n2,-1\n3,100000000000000001\n";
    let set = open_csv(file, &json!({ "task": "classification" })).unwrap().train;
    assert_eq!(set.class_names().unwrap(), ["100000000000000001", "100000000000000002"]);
    assert_eq!(values(&everything(&*set).unwrap(), "y"), [1.0, 0.0]);
}

#[test]
fn a_wide_digit_is_the_same_class() {
    let set = open_csv("a,label\n1,２\n2,0\n3,2\n".as_bytes(), &json!({})).unwrap().train;
    assert_eq!(values(&everything(&*set).unwrap(), "y"), [2.0, 0.0, 2.0]);
}
