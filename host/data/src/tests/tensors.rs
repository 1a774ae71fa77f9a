use std::io::{Cursor, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use zip::CompressionMethod;
use zip::write::{FileOptions, ZipWriter};

use super::*;

/// NumPy's code, with IDX's where it has one, and safetensors'.
const TYPES: [(&str, Option<u8>, Dtype); 10] = [
    ("u1", Some(0x08), Dtype::U8),
    ("u2", None, Dtype::U16),
    ("u4", None, Dtype::U32),
    ("u8", None, Dtype::U64),
    ("i1", Some(0x09), Dtype::I8),
    ("i2", Some(0x0b), Dtype::I16),
    ("i4", Some(0x0c), Dtype::I32),
    ("i8", None, Dtype::I64),
    ("f4", Some(0x0d), Dtype::F32),
    ("f8", Some(0x0e), Dtype::F64),
];

#[derive(Clone, Copy, Debug)]
enum Container {
    Npy,
    NpyGzip,
    Npz(CompressionMethod),
    Idx,
    IdxGzip,
    Safetensors,
}

#[derive(Clone, Debug)]
struct Sample {
    container: Container,
    kind: usize,
    big_endian: bool,
    fortran: bool,
    shape: Vec<usize>,
    values: Vec<f64>,
}

fn samples() -> impl Strategy<Value = Sample> {
    use Container::*;
    let npz = [CompressionMethod::Stored, CompressionMethod::Deflated].map(Npz);
    let containers =
        prop::sample::select([&npz[..], &[Npy, NpyGzip, Idx, IdxGzip, Safetensors]].concat());
    let shapes = prop::collection::vec(1..5usize, 1..4);
    let levels = prop::collection::vec(any::<u8>(), 64);
    (containers, 0..TYPES.len(), any::<[bool; 2]>(), shapes, levels).prop_map(
        |(container, kind, [big_endian, fortran], shape, levels)| {
            let fits = !matches!(container, Idx | IdxGzip) || TYPES[kind].1.is_some();
            let kind = if fits { kind } else { 0 };
            let value = |&level: &u8| match TYPES[kind].0 {
                "u1" => f64::from(level),
                code if code.starts_with('u') => f64::from(level) * 257.0,
                _ => f64::from(level) - 128.0,
            };
            let values = levels[..shape.iter().product()].iter().map(value).collect();
            Sample { container, kind, big_endian, fortran, shape, values }
        },
    )
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

impl Sample {
    fn data(&self, big_endian: bool, fortran: bool) -> Vec<u8> {
        let mut order: Vec<usize> = (0..self.values.len()).collect();
        // The last index is the most significant in Fortran's order.
        let indices = |&flat: &usize| {
            let sizes = self.shape.iter().rev();
            sizes
                .scan(flat, |rest, size| Some(std::mem::replace(rest, *rest / size) % size))
                .collect()
        };
        if fortran {
            order.sort_by_key::<Vec<usize>, _>(indices);
        }
        let (code, _, dtype) = TYPES[self.kind];
        let element = |at: usize| {
            let mut bytes = match code {
                "f4" => (self.values[at] as f32).to_le_bytes().to_vec(),
                "f8" => self.values[at].to_le_bytes().to_vec(),
                _ => (self.values[at] as i64).to_le_bytes()[..dtype.bitsize() / 8].to_vec(),
            };
            if big_endian {
                bytes.reverse();
            }
            bytes
        };
        order.into_iter().flat_map(element).collect()
    }

    fn npy(&self) -> Vec<u8> {
        let descr = format!("{}{}", if self.big_endian { '>' } else { '<' }, TYPES[self.kind].0);
        let order = if self.fortran { "True" } else { "False" };
        let shape: String = self.shape.iter().map(|size| format!("{size}, ")).collect();
        let header =
            format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
        npy(&header, &self.data(self.big_endian, self.fortran))
    }

    fn idx(&self) -> Vec<u8> {
        let start = [0, 0, TYPES[self.kind].1.unwrap(), self.shape.len() as u8];
        let sizes = self.shape.iter().flat_map(|&size| (size as u32).to_be_bytes());
        start.into_iter().chain(sizes).chain(self.data(true, false)).collect()
    }

    fn file(&self) -> Vec<u8> {
        match self.container {
            Container::Npy => self.npy(),
            Container::NpyGzip => gzip(&self.npy()),
            Container::Idx => self.idx(),
            Container::IdxGzip => gzip(&self.idx()),
            Container::Npz(method) => {
                let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
                zip.start_file("x.npy", FileOptions::default().compression_method(method)).unwrap();
                zip.write_all(&self.npy()).unwrap();
                zip.finish().unwrap().into_inner()
            }
            Container::Safetensors => {
                let data = self.data(false, false);
                let view = TensorView::new(TYPES[self.kind].2, self.shape.clone(), &data).unwrap();
                safetensors::serialize([("x", view)], None).unwrap()
            }
        }
    }
}

fn open_one(file: &[u8]) -> Result<Sets> {
    open(&json!({ "train": { "tensors": { "x": "@sample" } } }), &[("sample", file)])
}

fn open_tokens(file: &[u8], length: usize) -> Result<Sets> {
    let tokens = json!({ "file": "@sample", "dtype": "uint16", "length": length });
    open(&json!({ "train": { "tokens": tokens } }), &[("sample", file)])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, ..seeded() })]

    #[test]
    fn every_format_gives_back_its_values(sample in samples()) {
        let batch = everything(&*open_one(&sample.file()).unwrap().train).unwrap();
        prop_assert_eq!(batch.get("x").unwrap().shape(), &sample.shape[..]);
        prop_assert_eq!(values(&batch, "x"), sample.values);
    }

    #[test]
    fn every_truncation_is_refused(sample in samples(), cut: Index) {
        let file = sample.file();
        assert_refused(open_one(&file[..cut.index(file.len())]), &["sample"]);
    }

    #[test]
    fn damage_is_refused_or_harmless(sample in samples(), damage in damage()) {
        assert_valid_or_refused(open_one(&damaged(sample.file(), &damage)), "sample");
    }

    #[test]
    fn token_rows_follow_each_other(ids in prop::collection::vec(any::<u16>(), 1..40), length in 1..9usize) {
        let file: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        assert_refused(open_tokens(&[&file[..], &[0]].concat(), length), &["truncated"]);
        let used = (ids.len() - 1) / length * length;
        if used == 0 {
            assert_refused(open_tokens(&file, length), &["lower length"]);
        } else {
            let batch = everything(&*open_tokens(&file, length).unwrap().train).unwrap();
            let ids: Vec<f64> = ids.into_iter().map(f64::from).collect();
            prop_assert_eq!(values(&batch, "x"), &ids[..used]);
            prop_assert_eq!(values(&batch, "y"), &ids[1..=used]);
        }
    }
}

#[test]
fn what_cannot_be_a_tensor_is_named() {
    let table: [(&str, &str, &[u8], &str); 7] = [
        ("'|O'", "(1,)", b"\x80\x04", "pickled"),
        ("'<U3'", "(1,)", &[0; 12], "strings"),
        ("[('a', '<f4')]", "(1,)", &[0; 4], "structured"),
        ("'<c8'", "(1,)", &[0; 8], "not supported"),
        ("'<f4'", "()", &[0; 4], "single number"),
        ("'<f4'", "(0, 3)", &[], "no rows"),
        ("'<f4'", "(9999999999999, 9999999999999)", &[], "impossible shape"),
    ];
    for (descr, shape, data, cause) in table {
        let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}");
        assert_refused(open_one(&npy(&header, data)), &[cause]);
    }
}

#[test]
fn other_sets_are_held_to_the_training_set() {
    let array = |descr: &str, shape: &str| {
        npy(&format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}"), &[0; 8])
    };
    let cases = [
        (json!({ "z": "@other" }), array("<f4", "(2,)"), "no \"x\""),
        (json!({ "x": "@other" }), array("<i4", "(2,)"), "int32, but float32"),
        (json!({ "x": "@other" }), array("<f4", "(1, 2)"), "[rows, 2], but [rows]"),
        (json!({ "x": "@train", "y": "@other" }), array("<i8", "(1,)"), "2 rows, but \"y\" has 1"),
    ];
    for (tensors, other, cause) in cases {
        let data =
            json!({ "train": { "tensors": { "x": "@train" } }, "test": { "tensors": tensors } });
        let files = [("train", &array("<f4", "(2,)")[..]), ("other", &other)];
        assert_refused(open(&data, &files), &["data.test", cause]);
    }
}

#[test]
fn a_file_that_shrinks_after_it_was_opened_is_named_and_one_that_is_replaced_lives_on() {
    let file = npy("{'descr': '|u1', 'fortran_order': False, 'shape': (3000, 10)}", &[7; 30_000]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let opened = || {
        fs::write(&path, &file).unwrap();
        open(&json!({ "train": { "tensors": { "x": path } } }), &[]).unwrap().train
    };
    // A cut within the last page gives zeros, and any other SIGBUS.
    for size in [0, 10_000, file.len() as u64 - 1] {
        let set = opened();
        fs::File::options().write(true).open(&path).unwrap().set_len(size).unwrap();
        assert_refused(everything(&*set), &["x.npy was truncated"]);
    }
    let set = opened();
    fs::remove_file(&path).unwrap();
    fs::write(&path, b"other").unwrap();
    assert_eq!(values(&everything(&*set).unwrap(), "x"), [7.0; 30_000]);
}
