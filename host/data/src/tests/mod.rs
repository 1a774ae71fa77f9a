//! Each reader gives back what was written, and answers any damage without a panic.

mod dialects;
mod features;
mod images;
mod labels;
mod limits;
mod padded;
mod shards;
mod special_tokens;
mod tables;
mod tensors;
mod texts;

use std::fs;
use std::sync::Once;

use anyhow::Result;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use roundpen_core::data::{Batch, Dataset, RngKey};
use serde_json::Value;

use crate::config::DataConfig;
use crate::{Note, Options, Sets, Targets};

/// The same cases on every run, unless `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose others.
pub(crate) fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0x726f_756e);
    ProptestConfig { cases: 128, rng_seed, failure_persistence: None, ..Default::default() }
}

/// Opens `[data]`, where `@name` stands for the path of the file `name`.
fn open(data: &Value, files: &[(&str, &[u8])]) -> Result<Sets> {
    open_with(crate::open, data, files)
}

fn open_to_predict(config: &DataConfig) -> Result<Sets> {
    crate::open_with(config, Options { targets: Targets::Optional, ..Options::default() })
}

fn open_with(
    open: impl FnOnce(&DataConfig) -> Result<Sets>,
    data: &Value,
    files: &[(&str, &[u8])],
) -> Result<Sets> {
    // These tests would fill the user's cache with thousands of entries, so they run without one.
    static NO_CACHE: Once = Once::new();
    // SAFETY: these tests read the environment only through `std::env`, which takes a lock.
    NO_CACHE.call_once(|| unsafe { std::env::set_var("ROUNDPEN_CACHE", "/dev/null") });
    let folder = tempfile::tempdir()?;
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes)?;
    }
    let data = data.to_string().replace("\"@", &format!("\"{}/", folder.path().display()));
    open(&serde_json::from_str::<DataConfig>(&data)?)
}

/// Opens `file` as a training set whose target is `label`, with these keys too.
fn open_table(name: &str, file: &[u8], settings: &Value) -> Result<Sets> {
    let mut csv = serde_json::json!({ "file": format!("@{name}"), "target": "label" });
    csv.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    open(&serde_json::json!({ "train": { "csv": csv } }), &[(name, file)])
}

fn open_csv(file: &[u8], settings: &Value) -> Result<Sets> {
    open_table("table.csv", file, settings)
}

/// All that was said while the datasets were opened.
fn said(sets: &Sets) -> String {
    let line = |note: &Note| match note {
        Note::Info(text) => format!("{text}\n"),
        Note::Warning(text) => format!("warning: {text}\n"),
    };
    sets.notes.iter().map(line).collect()
}

#[track_caller]
fn assert_said(sets: &Sets, words: &[&str]) {
    let said = said(sets);
    assert!(words.iter().all(|word| said.contains(word)), "{said}\nlacks one of {words:?}");
}

fn everything(set: &dyn Dataset) -> Result<Batch> {
    set.fetch(&(0..set.rows()).collect::<Vec<_>>(), RngKey { seed: 0, epoch: 0 })
}

fn values(batch: &Batch, name: &str) -> Vec<f64> {
    batch.get(name).unwrap().to_f64()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let message = format!("{:#}", result.err().expect("it should be refused"));
    assert!(words.iter().all(|word| message.contains(word)), "{message}\nlacks one of {words:?}");
}

/// A few bytes to overwrite.
fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    let byte = prop_oneof![any::<u8>(), Just(0xff), Just(b'9'), Just(b'"'), Just(b'\n')];
    prop::collection::vec((any::<Index>(), byte), 1..5)
}

fn damaged(mut bytes: Vec<u8>, damage: &[(Index, u8)]) -> Vec<u8> {
    for (at, byte) in damage {
        *at.get_mut(&mut bytes) = *byte;
    }
    bytes
}

/// Whatever opens must serve batches of the shape that it promised; a refusal names the file.
fn assert_valid_or_refused(opened: Result<Sets>, file: &str) {
    let set = match opened {
        Ok(sets) => sets.train,
        refused => return assert_refused(refused, &[file]),
    };
    let batch = match everything(&*set) {
        Ok(batch) => batch,
        // Some faults show only when a row is read.
        refused => return assert_refused(refused, &[]),
    };
    for field in set.fields() {
        let array = batch.get(&field.name).unwrap();
        assert_eq!((array.dtype(), array.shape()[0]), (field.dtype, set.rows()));
        let mut sizes = field.row_shape.iter().zip(&array.shape()[1..]);
        assert!(sizes.all(|(promised, &size)| promised.is_none_or(|fixed| fixed == size)));
    }
}
