//! Quotes, encodings, compression and empty rows.

use std::io::Write;

use serde_json::json;

use super::*;

/// The text of each row, which stands in the column of labels.
fn texts(name: &str, file: &str, quoting: Option<bool>) -> Result<Vec<String>> {
    let settings = json!({ "quoting": quoting, "task": "classification" });
    let set = open_table(name, file.as_bytes(), &settings)?.train;
    let names = set.class_names().unwrap();
    Ok(values(&everything(&*set)?, "y").into_iter().map(|y| names[y as usize].clone()).collect())
}

fn file_of(delimiter: char, cells: &[&str]) -> String {
    let rows = cells.iter().enumerate().map(|(at, cell)| format!("{at}{delimiter}{cell}\n"));
    format!("a{delimiter}label\n{}", rows.collect::<String>())
}

#[test]
fn a_tsv_with_stray_quotes_keeps_every_row_and_every_quote() {
    for cells in [
        &["\"We expect rain.", "dry", "She said \"wet\" today."][..],
        &["dry", "\"never closed", "wet"],
        &["\"Whole\"", "\"Yes,\" she said"],
        &["\"Whole\"", "a 5\" nail"],
        &["\"one", "\"two", "\"three"],
    ] {
        assert_eq!(texts("a.tsv", &file_of('\t', cells), None).unwrap(), cells);
    }
    let sets = open_table("a.tsv", b"a\tlabel\n1\tx\n2\t\"y\n3\tz\n", &json!({})).unwrap();
    assert_said(&sets, &["warning: data.train: row 3 has a quote", "quoting = false"]);
}

#[test]
fn quotes_that_would_swallow_rows_need_a_decision() {
    let cells = ["plain", "\"It starts", "between", "it ends\"", "last"];
    for (name, delimiter) in [("a.tsv", '\t'), ("a.csv", ',')] {
        let file = file_of(delimiter, &cells);
        let words = ["row 3: a quote opens", "It starts", "3 lines", "quoting = false"];
        assert_refused(texts(name, &file, None), &words);
        assert_eq!(texts(name, &file, Some(false)).unwrap(), cells);
        assert_eq!(texts(name, &file, Some(true)).unwrap().len(), 3);
    }
    assert_refused(texts("a.tsv", "a\tlabel\n1\t\"x\n2\ty\"\n", None), &["quoting = false"]);
    assert_refused(texts("a.csv", "a,label\n1,\"x\n2,y\n", None), &["row 2", "quoting = false"]);
}

#[test]
fn a_tsv_that_a_program_quoted_is_unquoted() {
    let file = file_of('\t', &["\"say \"\"hi\"\"\"", "\"two\nlines\"", "\"a\tb\""]);
    assert_eq!(texts("a.tsv", &file, None).unwrap(), ["say \"hi\"", "two lines", "a b"]);
    let file = file_of('\t', &["\"say \"\"hi\"\"\"", "plain"]);
    assert_eq!(texts("a.tsv", &file, None).unwrap(), ["say \"hi\"", "plain"]);
    assert_refused(texts("a.tsv", "a\tlabel\n1\t\"x\"\n2\t\"cut", None), &["row 3", "truncated"]);
}

#[test]
fn a_sentence_with_a_columns_name_is_no_header() {
    let file = file_of('\t', &["one", "red, label, green, blue", "two"]);
    assert_eq!(texts("a.txt", &file, None).unwrap().len(), 3);
}

#[test]
fn later_files_are_read_in_the_training_sets_encoding() {
    let encode = |text| encoding_rs::WINDOWS_1251.encode(text).0.into_owned();
    let (train, val) = (encode("a,label\n1,да\n2,кошка\n3,собака\n"), encode("a,label\n4,да\n"));
    let data = json!({
        "train": { "csv": { "file": "@train.csv", "target": "label" } },
        "val": [{ "csv": { "file": "@val.csv" } }],
    });
    let sets = open(&data, &[("train.csv", &train), ("val.csv", &val)]).unwrap();
    assert_eq!(sets.train.class_names().unwrap(), ["да", "кошка", "собака"]);
    assert_eq!(values(&everything(&*sets.val[0]).unwrap(), "y"), [0.0]);
    assert_eq!(said(&sets).matches("read as windows-1251; set encoding").count(), 1);
}

#[test]
fn compressed_text_is_read_or_refused_by_its_format() {
    let bzip2 = |text: &str| {
        let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let zstd = |text: &str| zstd::encode_all(text.as_bytes(), 3).unwrap();
    for (name, file) in [
        ("a.csv.bz2", [bzip2("a,label\n5,x\n"), bzip2("6,y\n")].concat()),
        ("a.jsonl.zst", [zstd("{\"a\":5,\"label\":0}\n"), zstd("{\"a\":6,\"label\":1}")].concat()),
    ] {
        let batch = everything(&*open_table(name, &file, &json!({})).unwrap().train).unwrap();
        assert_eq!((values(&batch, "x"), values(&batch, "y")), (vec![5.0, 6.0], vec![0.0, 1.0]));
        assert_refused(open_table(name, &file[..file.len() - 6], &json!({})), &[name, "truncated"]);
    }
    for (start, cause) in [
        (&b"\xfd7zXZ\0\0"[..], "compressed with xz"),
        (b"\x04\x22\x4d\x18\x64", "compressed with LZ4"),
        (b"PK\x03\x04\x14", "ZIP archive"),
        (b"ARROW1\0\0", "Arrow or Feather"),
    ] {
        assert_refused(open_csv(start, &json!({})), &[cause]);
    }
}

#[test]
fn an_empty_row_keeps_its_place_among_predictions() {
    let x_of = |train: &str, new: &str| {
        let data = json!({
            "train": { "csv": { "file": "@train.csv", "target": "label" } },
            "test": { "csv": { "file": "@new.csv" } },
        });
        let files = [("train.csv", train.as_bytes()), ("new.csv", new.as_bytes())];
        let sets = open_with(open_to_predict, &data, &files).unwrap();
        assert_eq!(sets.train.rows(), 1);
        let x = values(&everything(&**sets.test.as_ref().unwrap()).unwrap(), "x");
        (x.iter().map(f64::to_string).collect::<Vec<_>>().join(" "), said(&sets))
    };
    let (wide, narrow) = ("a,b,label\n,,\n1,2,x\n", "a,label\n1,x\n");
    let (x, said) = x_of(wide, "a,b\n1,2\n,\n3,4\n");
    assert_eq!(x, "1 2 NaN NaN 3 4");
    assert!(said.contains("warning: data.test: empty rows, such as row 3, keep"), "{said}");
    assert_eq!(x_of(wide, "a;b;label\n;;\n1;2;x\n;;\n;;\n").0, "NaN NaN 1 2");
    assert_eq!(x_of(wide, "{\"a\":1,\"b\":2}\n{}\n{\"a\":3,\"b\":4}").0, "1 2 NaN NaN 3 4");
    let (x, said) = x_of(wide, "a,b\n1,2\n\n3,4\n");
    assert!(x == "1 2 3 4" && said.contains("such as row 3, are no rows"), "{x}\n{said}");
    assert_eq!(x_of(narrow, "a\n1\n\n\"\"\n2\n\n").0, "1 NaN NaN 2");
    assert_eq!(x_of(narrow, "a\r\r\n1\r\r\n2\r\r\n").0, "1 2");
}

/// Pieces that mean something to a parser, for files that are nearly tables.
fn soup() -> impl Strategy<Value = String> {
    const PIECES: [&str; 36] = [
        ",",
        ";",
        "\t",
        "|",
        "\"",
        "\"\"",
        "\n",
        "\r\n",
        "\r",
        " ",
        "\u{a0}",
        "\u{feff}",
        "\x1a",
        "a",
        "label",
        "1",
        "0",
        "-1",
        "1.5",
        "1,234",
        "(3)",
        "1e99",
        "NA",
        "NaN",
        "é",
        "５",
        "$",
        "Total",
        "{",
        "}",
        "[",
        "]",
        ":",
        "\\",
        "{\"a\":1,\"label\":0}",
        "\\ud800",
    ];
    let start =
        prop::sample::select(&["", "a,label\n", "a\tlabel\n1\t0\n", "{\"a\":1,\"label\":"][..]);
    let pieces = prop::collection::vec(prop::sample::select(&PIECES[..]), 0..24);
    (start, pieces).prop_map(|(start, pieces)| format!("{start}{}", pieces.concat()))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_is_read_or_refused(file in soup(), quoting: Option<bool>, keys: [bool; 3]) {
        let [categorical, missing, classifies] = keys;
        let settings = json!({
            "quoting": quoting,
            "categorical": categorical.then_some(["a"]),
            "missing": missing.then_some("median"),
            "task": classifies.then_some("classification"),
        });
        assert_valid_or_refused(open_table("a.txt", file.as_bytes(), &settings), "a.txt");
        let data = json!({
            "train": { "csv": { "file": "@train.csv", "target": "label" } },
            "test": { "csv": { "file": "@a.txt", "quoting": quoting } },
        });
        let files = [("train.csv", &b"a,label\n1,x\n"[..]), ("a.txt", file.as_bytes())];
        let as_test = open_with(open_to_predict, &data, &files);
        assert_valid_or_refused(as_test.map(|sets| Sets { train: sets.test.clone().unwrap(), ..sets }), "a.txt");
    }

    /// No file without quoting loses a row in silence, whatever quotes its cells hold.
    #[test]
    fn an_unquoted_tsv_gives_all_rows_or_names_the_key(
        cells in prop::collection::vec(["\"?[ab\",]{0,4}x[ab \"]{0,3}\"?"; 2], 1..8)
    ) {
        let rows = cells.iter().enumerate().map(|(at, [p, q])| format!("{p}\t{at}\t{q}\t0\n"));
        let file = format!("p\ta\tq\tlabel\n{}", rows.collect::<String>());
        match open_table("a.tsv", file.as_bytes(), &json!({ "features": ["a"] })) {
            Ok(sets) => {
                let expected: Vec<f64> = (0..cells.len()).map(|at| at as f64).collect();
                prop_assert_eq!(values(&everything(&*sets.train).unwrap(), "x"), expected);
            }
            refused => assert_refused(refused, &["quote", "quoting = false"]),
        }
    }
}
