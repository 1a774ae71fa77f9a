use roundpen_core::array::DType;
use serde_json::json;

use super::*;

fn open_records(file: &str, mut settings: Value) -> Result<Sets> {
    settings["file"] = json!("@a.jsonl");
    open(&json!({ "train": { "records": settings } }), &[("a.jsonl", file.as_bytes())])
}

fn fetch(set: &dyn Dataset, rows: &[usize], name: &str) -> (Vec<usize>, Vec<f64>) {
    let batch = set.fetch(rows, RngKey { seed: 0, epoch: 0 }).unwrap();
    (batch.get(name).unwrap().shape().to_vec(), values(&batch, name))
}

#[test]
fn each_batch_is_padded_to_its_own_longest_list() {
    let file = r#"{"x": [1], "labels": [1], "xy": [5, 6], "words": ["true"]}
        {"x": [2, 3], "labels": [2, 3], "xy": [7, 8], "words": ["a"]}
        {"x": [4, 5, 6, 7, 8], "labels": [], "xy": [9, 0.5], "words": []}"#;
    let set = open_records(file, json!({})).unwrap().train;
    let fields: Vec<_> =
        set.fields().iter().map(|field| (&*field.name, field.dtype, field.row_shape[0])).collect();
    assert_eq!(
        fields,
        [("x", DType::I64, None), ("labels", DType::I64, None), ("xy", DType::F32, Some(2))]
    );
    assert_eq!(fetch(&*set, &[1, 0], "x"), (vec![2, 2], vec![2.0, 3.0, 1.0, 0.0]));
    assert_eq!(fetch(&*set, &[0, 2], "labels"), (vec![2, 1], vec![1.0, -100.0]));

    let set =
        open_records(file, json!({ "pad_to_multiple_of": 4, "pad": { "x": 9 } })).unwrap().train;
    assert_eq!(fetch(&*set, &[1], "x"), (vec![1, 4], vec![2.0, 3.0, 9.0, 9.0]));
    assert_eq!(fetch(&*set, &[2], "xy"), (vec![1, 2], vec![9.0, 0.5]));
}

#[test]
fn other_sets_take_types_and_padding_from_the_training_set() {
    let data = json!({
        "train": { "records": { "file": "@a.jsonl", "pad": { "x": -1 } } },
        "test": { "records": { "file": "@b.jsonl" } },
    });
    let train = br#"{"x": [0.5], "labels": [1]} {"x": [1, 2], "labels": [0, 1]}"#;
    for test in [
        r#"{"x": [1, 2, 3], "id": 1} {"x": [4]}"#,
        r#"{"x": [1, 2, 3], "labels": null} {"x": [4]}"#,
    ] {
        let files: [(&str, &[u8]); 2] = [("a.jsonl", train), ("b.jsonl", test.as_bytes())];
        assert_refused(open(&data, &files), &["b.jsonl", "\"labels\""]);
        let set = open_with(open_to_predict, &data, &files).unwrap().test.unwrap();
        assert_eq!(set.fields()[0].dtype, DType::F32);
        assert_eq!(fetch(&*set, &[0, 1], "x").1, [1.0, 2.0, 3.0, 4.0, -1.0, -1.0]);
        assert_eq!(fetch(&*set, &[0, 1], "labels"), (vec![2, 3], vec![0.0; 6]));
    }
}

#[test]
fn what_makes_no_tensor_is_refused_by_line_and_column() {
    let deep = format!("{}1{}", "[".repeat(9), "]".repeat(9));
    let (wide, tall) = (json!([vec![0; 5000]]).to_string(), json!(vec![[0]; 5000]).to_string());
    for (first, second, cause) in [
        ("[1]", "[1, null]", "no value"),
        ("[1]", "[NaN]", "no value"),
        ("[1]", "\"[1]\"", "it holds text"),
        ("[1]", "1", "more or fewer lists"),
        ("1", "[]", "more or fewer lists"),
        ("[[]]", "[1]", "more or fewer lists"),
        ("[]", "[[1], 2]", "more or fewer lists"),
        ("0.5", "1e39", "beyond float32"),
        ("[]", &deep, "more than 8 deep"),
        (&wide, &tall, "more than 16777216 numbers"),
    ] {
        let file = format!("{{\"x\": {first}}}\n{{\"x\": {second}}}\n");
        assert_refused(open_records(&file, json!({})), &["a.jsonl", "line 2, column \"x\"", cause]);
    }
    for (settings, cause) in [
        (json!({ "pad": { "label": 0 } }), "did you mean \"labels\""),
        (json!({ "pad": { "labels": 0.5 } }), "pad.labels is 0.5"),
        (json!({ "columns": ["text"] }), "column \"text\": it holds text"),
    ] {
        assert_refused(open_records(r#"{"labels": [1], "text": "a"}"#, settings), &[cause]);
    }
    assert_refused(open_records(r#"{"text": "a"}"#, json!({})), &["use the text source"]);
}

/// Lists of lists, of any lengths.
fn rows() -> impl Strategy<Value = Vec<Vec<Vec<i64>>>> {
    use prop::collection::vec;
    let number = prop_oneof![-200..200i64, -1i64 << 40..1 << 40];
    vec(vec(vec(number, 0..4), 0..4), 0..5).prop_map(|rows| [vec![vec![vec![1]]], rows].concat())
}

fn json_lines(rows: &[Vec<Vec<i64>>]) -> String {
    rows.iter().map(|row| format!("{}\n", json!({ "x": row, "n": row.len() }))).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn nested_lists_are_padded_in_every_dimension(rows in rows()) {
        let set = open_records(&json_lines(&rows), json!({ "pad": { "x": 7 } })).unwrap().train;
        let batch = everything(&*set).unwrap();
        let height = rows.iter().map(Vec::len).max().unwrap();
        let width = rows.iter().flatten().map(Vec::len).max().unwrap();
        let at = |row: &Vec<Vec<i64>>, i: usize| *row.get(i / width).and_then(|list| list.get(i % width)).unwrap_or(&7) as f64;
        let expected: Vec<f64> = rows.iter().flat_map(|row| (0..height * width).map(|i| at(row, i))).collect();
        prop_assert_eq!(batch.get("x").unwrap().shape(), [rows.len(), height, width]);
        prop_assert_eq!(values(&batch, "x"), expected);
        prop_assert_eq!(values(&batch, "n"), rows.iter().map(|row| row.len() as f64).collect::<Vec<_>>());
    }

    #[test]
    fn damage_is_refused_or_harmless(rows in rows(), damage in damage()) {
        let file = damaged(json_lines(&rows).into_bytes(), &damage);
        let data = json!({ "train": { "records": { "file": "@a.jsonl" } } });
        assert_valid_or_refused(open(&data, &[("a.jsonl", &file)]), "a.jsonl");
    }
}

#[test]
fn the_log_gives_the_type_of_each_column() {
    let sets = open_records(r#"{"ids": [1, 2], "y": 1.0}"#, json!({})).unwrap();
    assert_said(&sets, &["become int64: \"ids\"", "become float32: \"y\""]);
}
