use std::sync::Arc;

use parquet::data_type::{DoubleType, Int64Type};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::json;

use super::*;

const NAMES: [&str; 4] = ["a, b; c", "café", "say \"hi\"", "two\nlines"];

/// One way to save a table.
#[derive(Clone, Debug)]
struct Style {
    delimiter: &'static str,
    line_end: &'static str,
    encoding: &'static str,
    /// Decimal commas, quotes everywhere, padding, upper case, blank rows, a title, an empty column.
    habits: [bool; 7],
}

fn styles() -> impl Strategy<Value = Style> {
    use prop::sample::select;
    let encodings =
        select(&["utf-8", "utf-8-bom", "utf-16le-bom", "utf-16be-bom", "utf-16le", "1252"][..]);
    (
        select(&[",", ";", "\t", "|"][..]),
        select(&["\n", "\r\n", "\r"][..]),
        encodings,
        any::<[bool; 7]>(),
    )
        .prop_map(|(delimiter, line_end, encoding, habits)| Style {
            delimiter,
            line_end,
            encoding,
            habits,
        })
}

/// Two features in quarters, which never have three decimals, and a class.
type Rows = Vec<(i16, i16, usize)>;

fn rows() -> impl Strategy<Value = Rows> {
    prop::collection::vec((any::<i16>(), any::<i16>(), 0..NAMES.len()), 1..12)
}

fn save(rows: &Rows, style: &Style) -> Vec<u8> {
    let [commas, quotes, padding, upper, blanks, title, empty_column] = style.habits;
    let cell = |text: &str| {
        let quoted = quotes || text.contains(style.delimiter) || text.contains(['"', '\n']);
        let text = if quoted { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.into() };
        if padding { format!("  {text} ") } else { text }
    };
    let line = |cells: [&str; 3]| {
        let end = if empty_column { style.delimiter } else { "" };
        let blank =
            if blanks { format!("\n{}\n", style.delimiter.repeat(2)) } else { String::new() };
        format!("{}{end}\n{blank}", cells.map(cell).join(style.delimiter))
    };
    let number = |quarters: i16| {
        (f64::from(quarters) / 4.0).to_string().replace('.', if commas { "," } else { "." })
    };
    let mut text = if title { "Kinds, by label; 2026\n\n".to_owned() } else { String::new() };
    text += &line(if upper { ["WIDTH", "Label", "HEIGHT"] } else { ["width", "label", "height"] });
    for &(width, height, class) in rows {
        text += &line([&number(width), NAMES[class], &number(height)]);
    }
    let mark = if style.encoding.ends_with("bom") { "\u{feff}" } else { "" };
    let text = format!("{mark}{}", text.replace('\n', style.line_end));
    match style.encoding {
        "utf-8" | "utf-8-bom" => text.into_bytes(),
        "1252" => encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
        "utf-16be-bom" => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    }
}

fn parquet(rows: &Rows) -> Vec<u8> {
    let schema = parse_message_type("message table { required double a; required int64 label; }");
    let (schema, mut file) = (Arc::new(schema.unwrap()), Vec::new());
    let mut writer = SerializedFileWriter::new(&mut file, schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let (a, labels): (Vec<_>, Vec<_>) =
        rows.iter().map(|row| (f64::from(row.0), row.2 as i64)).unzip();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<DoubleType>().write_batch(&a, None, None).unwrap();
    column.close().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int64Type>().write_batch(&labels, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    writer.close().unwrap();
    file
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, ..seeded() })]

    #[test]
    fn every_way_of_saving_gives_the_same_table(rows in rows(), style in styles()) {
        let encoding = (style.encoding == "utf-16le").then_some("utf-16le");
        let set = open_csv(&save(&rows, &style), &json!({ "encoding": encoding })).unwrap().train;
        let batch = everything(&*set).unwrap();
        let x: Vec<f64> = rows.iter().flat_map(|row| [row.0, row.1]).map(|n| f64::from(n) / 4.0).collect();
        prop_assert_eq!(values(&batch, "x"), x);
        let names = set.class_names().unwrap();
        prop_assert!(names.is_sorted());
        let labels: Vec<_> = values(&batch, "y").into_iter().map(|y| &*names[y as usize]).collect();
        prop_assert_eq!(labels, rows.iter().map(|row| NAMES[row.2].replace('\n', " ")).collect::<Vec<_>>());
    }

    #[test]
    fn parquet_is_read_and_its_damage_is_harmless(rows in rows(), damage in damage()) {
        let data = json!({ "train": { "parquet": { "file": "@a.parquet", "target": "label" } } });
        let file = parquet(&rows);
        let batch = everything(&*open(&data, &[("a.parquet", &file)]).unwrap().train).unwrap();
        let x: Vec<f64> = rows.iter().map(|row| row.0.into()).collect();
        prop_assert_eq!(values(&batch, "x"), x);
        let file = damaged(file, &damage);
        assert_valid_or_refused(open(&data, &[("a.parquet", &file)]), "a.parquet");
    }

    #[test]
    fn damage_is_refused_or_harmless(rows in rows(), style in styles(), damage in damage(), cut: Index) {
        let file = damaged(save(&rows, &style), &damage);
        assert_valid_or_refused(open_csv(&file, &json!({})), "table.csv");
        assert_valid_or_refused(open_csv(&file[..cut.index(file.len())], &json!({})), "table.csv");
    }
}

#[test]
fn a_doubtful_cell_is_named_by_row_and_column() {
    let table = [
        ("a,label\n1,x\n\n,y\n", "row 4, column \"a\": it is empty"),
        ("a,label\n1,x\n2,\n", "row 3, column \"label\": it is empty"),
        ("a,label\nn/a,x\n", "row 2, column \"a\": \"n/a\" is not a number"),
        ("a,label\nNaN,x\n", "row 2, column \"a\""),
        ("a,label\n1e60,x\n", "beyond the range"),
        ("a,label\n5%,x\n", "row 2, column \"a\": \"5%\""),
        ("a;label\n1.234;x\n", "row 2, column \"a\": \"1.234\" is ambiguous"),
        ("a;label\n1,5;x\n1.234;x\n", "row 3, column \"a\": \"1.234\" is ambiguous"),
        ("a,label\n1.5,x\n\"1,234\",x\n", "row 3, column \"a\": \"1,234\" is ambiguous"),
        ("a,label\n1,5,0\n", "row 2: column 3 holds \"0\""),
        ("a,b,label\n1,2,x\n1,2\n", "row 3: it ends before column \"label\""),
        ("a,label\n\"Yes,\" she said\n", "row 2: a quote opens here and is not closed"),
        ("a,label\n1,\"x\n2,y\n", "row 2: a quote opens here"),
        ("a,label\n1,\"x\ny\"\n,z\n", "row 3 (line 4), column \"a\""),
        ("a,label\n1,0\n2,1\n3,one\n", "row 4, column \"label\": \"one\" stands among numbers"),
        ("a,label\n1,cat\n2,N/A\n", "row 3, column \"label\": \"N/A\""),
        ("a,label\n1,cat\n2,Cat\n", "nearly the same"),
        ("a,label\n1,cat\n2,cat.\n", "row 3, column \"label\": \"cat.\" is nearly the same"),
        ("a,label\n1,cat\n2,ｃａｔ\n", "nearly the same"),
        ("a,label\n1,250000\n2,310000\n", "set task"),
        ("a,a,label\n1,2,x\n", "columns 1 and 2 are both named"),
        ("Title\na;b;lable\n1;2;x\n", "did you mean \"lable\""),
        ("a,label\n", "no rows"),
        ("```csv\na,label\n1,x\n```\n", "1 of 2 cells, the last \"```\""),
        ("a,label\n1,x\n2,y\0\n", "line 3 holds a zero byte"),
    ];
    for (file, cause) in table {
        assert_refused(open_csv(file.as_bytes(), &json!({})), &["table.csv", cause]);
    }
    assert_refused(open_csv(b"a,label\n1,caf\xc3\xa9\n2,caf\xe9\n", &json!({})), &["line 3"]);
}

#[test]
fn a_legacy_encoding_gives_the_right_names() {
    use encoding_rs::{WINDOWS_1251, WINDOWS_1252};
    for (encoding, names) in [
        (WINDOWS_1251, ["кошка", "собака"]),
        (WINDOWS_1252, ["niño", "x"]),
        (WINDOWS_1252, ["crème", "naïve"]),
        (WINDOWS_1252, ["Größe", "smørbrød"]),
        (WINDOWS_1252, ["it’s", "£ or €"]),
        (WINDOWS_1252, ["São", "µm"]),
        (WINDOWS_1252, ["x", "Ísafjörður"]),
        (WINDOWS_1252, ["x", "é"]),
        (WINDOWS_1252, ["m²", "°C"]),
    ] {
        let text = format!("a,label\n1,{}\n2,{}", names[0], names[1]);
        let set = open_csv(&encoding.encode(&text).0, &json!({})).unwrap().train;
        assert_eq!(set.class_names().unwrap(), names);
    }
}

#[test]
fn text_that_cannot_be_decoded_is_refused_with_the_fix() {
    let text = "a,label\n1,x\n2,é\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf32 = ['\u{feff}'].into_iter().chain(text.chars()).flat_map(|c| (c as u32).to_le_bytes());
    let truncated = [b"\xff\xfe", &utf16[..utf16.len() - 1]].concat();
    assert_refused(open_csv(&utf16, &json!({})), &["line 1", "encoding = \"utf-16le\""]);
    assert_refused(open_csv(&utf32.collect::<Vec<_>>(), &json!({})), &["as UTF-8"]);
    assert_refused(open_csv(&truncated, &json!({})), &["line 3 is not valid UTF-16LE"]);
}

#[test]
fn quotes_that_are_part_of_the_text_stay() {
    let file = "note\tlabel\ta\nx\t\"Yes,\" she said\t1\n\"no\tend\" here\t2\nx\t5\" nail\t3";
    let set = open_csv(file.as_bytes(), &json!({ "ignore": ["note"] })).unwrap().train;
    assert_eq!(set.class_names().unwrap(), ["\"Yes,\" she said", "5\" nail", "end\" here"]);
    assert_refused(open_csv(b"a,label\r\r1,x\r2,\"y", &json!({})), &["row 4", "never closes"]);
}

#[test]
fn a_last_row_of_totals_is_refused_though_its_name_is_not_read() {
    let with = |rows: &str| {
        open_csv(format!("name,a,label\n{rows}").as_bytes(), &json!({ "ignore": ["name"] }))
    };
    assert_refused(with("p,1,0.5\nq,2,1.5\nGrand Total:,3,2\n,,\n"), &["row 4", "row of totals"]);
    let batch = everything(&*with("Total,1,0.5\nq,2,1.5\n").unwrap().train).unwrap();
    assert_eq!((values(&batch, "x"), values(&batch, "y")), (vec![1.0, 2.0], vec![0.5, 1.5]));
}

#[test]
fn classes_that_look_the_same_are_refused() {
    let settings = json!({ "classes": ["x y", "x  y", "z"] });
    assert_refused(open_csv(b"a,label\n1,z\n", &settings), &["\"x  y\" twice"]);
}

#[test]
fn a_set_to_predict_needs_no_labels() {
    let data = json!({
        "train": { "csv": { "file": "@train.csv", "target": "label" } },
        "test": { "csv": { "file": "@new.csv" } },
    });
    let with = |new: &str| {
        let files = [("train.csv", &b"a,label\n1,x\n2,y\n"[..]), ("new.csv", new.as_bytes())];
        open_with(open_to_predict, &data, &files)
    };
    let batch = everything(&*with("label,a\n,3\n ,4\n").unwrap().test.unwrap()).unwrap();
    assert_eq!((values(&batch, "x"), values(&batch, "y")), (vec![3.0, 4.0], vec![0.0, 0.0]));
    let batch = everything(&*with("a,label\n3,y\n4,\n5,new\n").unwrap().test.unwrap()).unwrap();
    assert_eq!(values(&batch, "y"), [1.0, -100.0, -100.0]);
}

#[test]
fn the_file_or_a_setting_settles_what_a_cell_means() {
    let table: [(&str, Value, &[f64], &[f64]); 10] = [
        ("a,label\n1,é  b\n2,e\u{301}\tb\n", json!({}), &[1.0, 2.0], &[0.0, 0.0]),
        ("a;label\n1,250;0\n0,5;1\n", json!({}), &[1.25, 0.5], &[0.0, 1.0]),
        ("a;label\n1.250;0\n2.000,5;1\n", json!({}), &[1250.0, 2000.5], &[0.0, 1.0]),
        ("a;label\n1.250;3\n", json!({ "decimal": "," }), &[1250.0], &[3.0]),
        ("sep=;\n;a;label\n0;7;TRUE\n1;8;FALSE\n", json!({}), &[7.0, 8.0], &[1.0, 0.0]),
        ("id,a,label\nq,7,0.5\n", json!({ "ignore": ["ID"] }), &[7.0], &[0.5]),
        (
            "a,b,label\n1,2,300\n",
            json!({ "features": ["b", "a"], "task": "regression" }),
            &[2.0, 1.0],
            &[300.0],
        ),
        ("a,label\n1,1\n2,-1\n", json!({ "task": "classification" }), &[1.0, 2.0], &[1.0, 0.0]),
        ("a,label\n1,low\n2,1\n", json!({ "classes": ["low", "high"] }), &[1.0, 2.0], &[0.0, 1.0]),
        ("a,label\n1,x\n\u{feff}a,label\n2,y", json!({}), &[1.0, 2.0], &[0.0, 1.0]),
    ];
    for (file, settings, x, y) in table {
        let batch = everything(&*open_csv(file.as_bytes(), &settings).unwrap().train).unwrap();
        assert_eq!((&values(&batch, "x")[..], &values(&batch, "y")[..]), (x, y), "{file}");
    }
}

#[test]
fn sets_share_columns_and_classes() {
    let data = json!({
        "train": { "csv": { "file": "@train.csv", "target": "label" } },
        "val": [{ "csv": { "file": "@val.csv" } }],
    });
    let with = |val: &str| {
        let train = b"top speed,b,label\n1,2,cat\n3,4,dog\n5,6,eel\n";
        open(&data, &[("train.csv", train), ("val.csv", val.as_bytes())])
    };
    let sets = with("LABEL;note;b;Top_Speed\neel;x;8;7\nDog;y;10;9\n").unwrap();
    let batch = everything(&*sets.val[0]).unwrap();
    assert_eq!(values(&batch, "x"), [7.0, 8.0, 9.0, 10.0]);
    assert_eq!(values(&batch, "y"), [2.0, 1.0]);
    assert_refused(with("top speed,b,label\n1,2,dogg\n"), &["data.val", "row 2", "mean \"dog\""]);
    assert_refused(with("top speed,label\n1,dog\n"), &["val.csv", "no column \"b\""]);
}
