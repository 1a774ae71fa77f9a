use serde_json::json;

use super::*;

fn idx(values: &[u8]) -> Vec<u8> {
    [&[0, 0, 8, 1][..], &(values.len() as u32).to_be_bytes(), values].concat()
}

#[test]
fn a_glob_is_sorted_and_a_list_keeps_its_order() {
    let files: [(&str, &[u8]); 4] = [
        ("t-2.csv", b"y;x\nb;3\n"),
        ("t-1.csv", b"x,y\n1,b\n2,c\n"),
        (".t-0.csv", b"x,y\n9,z\n"),
        ("t-3.csv", b"x,y\n"),
    ];
    for (file, x, y) in [
        (json!("@*.csv"), [1.0, 2.0, 3.0], [0.0, 1.0, 0.0]),
        (json!(["@t-[23].csv", "@t-1.csv"]), [3.0, 1.0, 2.0], [0.0, 0.0, 1.0]),
    ] {
        let data = json!({ "train": { "csv": { "file": file, "target": "y" } } });
        let batch = everything(&*open(&data, &files).unwrap().train).unwrap();
        assert_eq!((values(&batch, "x"), values(&batch, "y")), (x.into(), y.into()));
    }
}

#[test]
fn a_name_that_exists_is_no_pattern() {
    let files: [(&str, &[u8]); 2] = [("t[1].csv", b"x,y\n1,a\n"), ("t1.csv", b"x,y\n2,a\n")];
    let data = json!({ "train": { "csv": { "file": "@t[1].csv", "target": "y" } } });
    assert_eq!(values(&everything(&*open(&data, &files).unwrap().train).unwrap(), "x"), [1.0]);
}

#[test]
fn a_fault_names_its_shard() {
    let data = json!({ "train": { "csv": { "file": "@t-*.csv", "target": "y" } } });
    assert_refused(open(&data, &[]), &["t-*.csv", "no such file"]);
    for (second, cause) in [("z,y\n1,a\n", "no column \"x\""), ("x,y\n1,a\nhigh,a\n", "line 3")] {
        let files: [(&str, &[u8]); 2] =
            [("t-1.csv", b"x,y\n1,a\n"), ("t-2.csv", second.as_bytes())];
        assert_refused(open(&data, &files), &["t-2.csv", cause]);
    }
}

#[test]
fn a_guess_about_many_shards_is_said_for_a_few() {
    let shard = |at| (format!("{at:02}.csv"), format!("{}x,y\n1,a\n", "Title\n".repeat(at)));
    let shards: Vec<(String, String)> = (0..40).map(shard).collect();
    let files = Vec::from_iter(shards.iter().map(|(name, text)| (&**name, text.as_bytes())));
    let data = json!({ "train": { "csv": { "file": "@*.csv", "target": "y" } } });
    let sets = open(&data, &files).unwrap();
    assert_said(&sets, &["shard 3, and perhaps later ones: row 3 is taken for the header"]);
    assert_eq!((sets.train.rows(), said(&sets).matches("warning").count()), (40, 10));
}

#[test]
fn shards_of_two_tensors_must_pair_up() {
    let (short, long, all) = (idx(&[1]), idx(&[2, 3]), idx(&[4, 5, 6]));
    let files: [(&str, &[u8]); 3] = [("a", &short), ("b", &long), ("c", &all)];
    let data = json!({ "train": { "tensors": { "x": ["@a", "@b"], "y": "@c" } } });
    let batch = everything(&*open(&data, &files).unwrap().train).unwrap();
    assert_eq!([values(&batch, "x"), values(&batch, "y")], [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]);
    let data = json!({ "train": { "tensors": { "x": ["@a", "@b"], "y": ["@b", "@a"] } } });
    assert_refused(open(&data, &files), &["shard 1 of \"x\" and of \"y\""]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn token_shards_are_one_stream(
        shards in prop::collection::vec(prop::collection::vec(40..=255u8, 1..6), 5..9),
        length in 1..5usize,
    ) {
        let names: Vec<String> = (0..shards.len()).map(|i| format!("{i}.bin")).collect();
        let files: Vec<(&str, &[u8])> = names.iter().zip(&shards).map(|(name, ids)| (&**name, &ids[..])).collect();
        let data = json!({ "train": { "tokens": { "file": "@*.bin", "dtype": "uint8", "length": length } } });
        let batch = everything(&*open(&data, &files).unwrap().train).unwrap();
        let stream: Vec<f64> = shards.concat().into_iter().map(f64::from).collect();
        let used = (stream.len() - 1) / length * length;
        prop_assert_eq!(values(&batch, "x"), &stream[..used]);
        prop_assert_eq!(values(&batch, "y"), &stream[1..=used]);
    }
}
