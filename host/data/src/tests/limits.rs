//! Files of rows at and beyond their limits.

use serde_json::json;

use super::*;

#[track_caller]
fn assert_briefly_refused(name: &str, file: &str, settings: &Value, cause: &str) {
    let error = open_table(name, file.as_bytes(), settings).err().expect("it should be refused");
    let message = format!("{error:#}");
    assert!(message.len() < 1000 && message.contains(cause), "{message:.1000}");
}

#[test]
fn a_huge_cell_is_refused_in_few_words() {
    let huge = "x".repeat(100_000);
    for (file, settings, cause) in [
        (format!("a,label\n1,{huge}\n"), json!({}), "the limit is 4096"),
        (format!("a,label\n1,{huge}\n"), json!({ "classes": ["y"] }), "the limit is 4096"),
        (format!("a,label\n{huge},0\n"), json!({ "categorical": ["a"] }), "the limit is 4096"),
        (format!("a,label\n{huge},0\n"), json!({}), "is not a number"),
        (format!("{huge},label\n1,0\n"), json!({}), "the limit is 4096"),
        (format!("{{\"{huge}\":1}}"), json!({}), "the limit is 4096"),
    ] {
        let name = if file.starts_with('{') { "a.jsonl" } else { "a.csv" };
        assert_briefly_refused(name, &file, &settings, cause);
    }
}

#[test]
fn too_many_categories_are_refused() {
    let rows: String = (0..10_001).map(|a| format!("{a},0\n")).collect();
    let settings = json!({ "categorical": ["a"] });
    assert_briefly_refused("a.csv", &format!("a,label\n{rows}"), &settings, "10000 categories");
}

#[test]
fn deep_lists_in_an_unused_column_cost_nothing() {
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let file = format!("{{\"a\":1,\"label\":0,\"deep\":{deep}}}");
    let sets = open_table("a.jsonl", file.as_bytes(), &json!({ "ignore": ["deep"] })).unwrap();
    assert_eq!(values(&everything(&*sets.train).unwrap(), "x"), [1.0]);
}

/// A search through all columns for each would take many minutes here.
#[test]
fn forty_thousand_columns_are_found_by_name() {
    let line = |cell: &dyn Fn(usize) -> String, order: &[usize]| {
        order.iter().map(|&at| cell(at)).collect::<Vec<_>>().join(",")
    };
    let forwards: Vec<usize> = (0..40_000).collect();
    let backwards: Vec<usize> = forwards.iter().rev().copied().collect();
    let (names, numbers) =
        (line(&|at| format!("c{at}"), &forwards), line(&|at| at.to_string(), &forwards));
    let train = format!("label,{names}\n0,{numbers}\n");
    let test = format!("{{\"label\":0,{}}}", line(&|at| format!("\"C{at}\":{at}"), &backwards));
    let data = json!({
        "train": { "csv": { "file": "@a.csv", "target": "label" } },
        "test": { "csv": { "file": "@b.jsonl" } },
    });
    let sets = open(&data, &[("a.csv", train.as_bytes()), ("b.jsonl", test.as_bytes())]).unwrap();
    let expected: Vec<f64> = forwards.iter().map(|&at| at as f64).collect();
    assert_said(&sets, &["\"c29\" and 39970 more"]);
    assert!(values(&everything(&*sets.train).unwrap(), "x") == expected);
    assert!(values(&everything(&*sets.test.unwrap()).unwrap(), "x") == expected);
}
