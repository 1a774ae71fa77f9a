//! Which columns become `x`, categories and missing values.

use serde_json::json;

use super::*;

const PASSENGERS: &str = "PassengerId,label,class,name,age,port\n\
    1,0,3,\"Ash, Mr. A\",20,S\n2,1,10,\"Elm, Mrs. E\",,C\n3,1,3.0,Fir,NA,\n4,0,10,Oak,30,S\n5,1,3,Yew,70,C\n";

fn x_of(set: &dyn Dataset) -> Vec<f64> {
    values(&everything(set).unwrap(), "x")
}

#[test]
fn row_numbers_are_left_out_ids_are_warned_of_and_features_are_said() {
    let file = b"Unnamed: 0,id,a,label\n0,7,5,x\n";
    let sets = open_csv(file, &json!({})).unwrap();
    assert_eq!(x_of(&*sets.train), [7.0, 5.0]);
    assert_said(
        &sets,
        &[
            "warning: data.train: left out of x as row numbers: \"Unnamed: 0\"",
            "warning: data.train: x includes what looks like an id: \"id\"",
            "x has 2 values, from the columns \"id\", \"a\"",
        ],
    );
    let sets = open_csv(file, &json!({ "features": ["Unnamed: 0", "id"] })).unwrap();
    assert_eq!(x_of(&*sets.train), [0.0, 7.0]);
    assert!(!said(&sets).contains("warning"));
}

#[test]
fn one_refusal_names_all_that_a_table_needs() {
    let words = ["categorical or in ignore each of \"name\", \"port\"", "\"age\", set missing ="];
    assert_refused(open_csv(PASSENGERS.as_bytes(), &json!({})), &words);
    let with = |keys: Value| open_csv(PASSENGERS.as_bytes(), &keys);
    assert_refused(with(json!({ "categorical": ["label"] })), &["\"label\", which is no feature"]);
    assert_refused(with(json!({ "missing": "mode" })), &["\"mean\", \"median\" or a number"]);
    assert_refused(
        open_csv(b"a,b,label\n1,,0\n", &json!({ "missing": "mean" })),
        &["\"b\" is empty"],
    );
}

#[test]
fn a_row_of_totals_is_no_category() {
    let with = |file: &str| open_csv(file.as_bytes(), &json!({ "categorical": ["shop"] }));
    assert_refused(with("shop,label\np,0.5\nq,1.5\nTotal,2\n"), &["row 4", "row of totals"]);
    assert_refused(with("shop,label\n"), &["no rows"]);
}

#[test]
fn categories_and_fill_values_come_from_the_training_set() {
    for (missing, age) in [(json!("mean"), 40.0), (json!("median"), 30.0), (json!(-1), -1.0)] {
        let train = json!({
            "file": "@a.csv", "target": "label", "ignore": ["PassengerId", "name"],
            "categorical": ["port", "class"], "missing": missing,
        });
        let data = json!({ "train": { "csv": train }, "test": { "csv": { "file": "@b.csv" } } });
        let test = b"port;age;class;label\nQ;?;10;1\ns;1000;3;0\nS;1;3;\n";
        let sets = open(&data, &[("a.csv", PASSENGERS.as_bytes()), ("b.csv", test)]).unwrap();
        let expected = [
            [1.0, 0.0, 20.0, 0.0, 1.0],
            [0.0, 1.0, age, 1.0, 0.0],
            [1.0, 0.0, age, 0.0, 0.0],
            [0.0, 1.0, 30.0, 0.0, 1.0],
            [1.0, 0.0, 70.0, 1.0, 0.0],
        ];
        assert_eq!(x_of(&*sets.train), expected.concat());
        let expected = [[0.0, 1.0, age, 0.0, 0.0], [1.0, 0.0, 1000.0, 0.0, 1.0]];
        assert_eq!(x_of(&**sets.test.as_ref().unwrap()), expected.concat());
        assert_said(
            &sets,
            &[
                "2 missing cells of \"age\" are filled in",
                "warning: data.test: a category that the training set lacks gives zeros, as does \"Q\" in row 2",
                "warning: data.test: 1 of 3 rows have no label",
            ],
        );
    }
}

#[test]
fn a_later_sets_features_may_rename_columns_but_not_reorder_them() {
    let with = |features: [&str; 2]| {
        let data = json!({
            "train": { "csv": { "file": "@a.csv", "target": "label" } },
            "test": { "csv": { "file": "@b.csv", "features": features } },
        });
        let files = [("a.csv", &b"a,b,label\n1,2,0\n"[..]), ("b.csv", b"a,b,c,label\n1,2,3,0\n")];
        x_of(&*open(&data, &files).unwrap().test.unwrap())
    };
    assert_eq!((with(["b", "a"]), with(["c", "b"])), (vec![1.0, 2.0], vec![3.0, 2.0]));
}

#[test]
fn rows_above_the_header_are_not_left_out_in_silence() {
    let sets = open_csv(b"a,label\n1,0\n\na,b,label\n2,3,0\n4,5,1\n6,7,0\n", &json!({})).unwrap();
    assert_eq!(sets.train.rows(), 3);
    assert_said(&sets, &["warning: data.train: row 4 is taken for the header"]);
}

#[test]
fn a_key_that_only_late_objects_have_is_not_left_out_in_silence() {
    let file = "{\"a\":1,\"label\":0}\n".repeat(200) + "{\"A\":1,\"label\":1,\"b\":2}";
    let sets = open_table("a.jsonl", file.as_bytes(), &json!({})).unwrap();
    assert_said(&sets, &["warning: data.train: the key \"b\" is not read"]);

    let file = file.replacen('}', ",\"b\":null}", 1);
    let sets = open_table("a.jsonl", file.as_bytes(), &json!({ "missing": 0 })).unwrap();
    assert_eq!(values(&everything(&*sets.train).unwrap(), "x")[398..], [1.0, 0.0, 1.0, 2.0]);
    assert!(!said(&sets).contains("warning"));
}
