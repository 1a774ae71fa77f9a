//! Tensors that lie in several files: each whole in one of them, as `transformers` saves a large
//! model, or in shards, as `torch.distributed.checkpoint` writes safetensors.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::file::{TensorFile, TensorSource, file_order, missing, write_entries};
use crate::array::{Array, DType};
use crate::folder::FINAL_WEIGHTS;

/// The metadata in which a file says where its shards begin.
const SHARDING_INFO: &str = "DCP_SHARDING_INFO";

#[derive(Serialize, Deserialize)]
struct Offsets {
    saved_offsets: Vec<usize>,
}

/// Writes this rank's share: its shards, unless a lower rank has the same, and on the main rank
/// the tensors that are not sharded.
pub fn write_shards(source: &dyn TensorSource, is_main: bool, file: &mut dyn Write) -> Result<()> {
    let mut entries = file_order(source)?;
    entries.retain(|(name, _, shape)| match source.shard(name) {
        Some(shard) => shard.is_first_replica && (shape[0] > 0 || is_main),
        None => is_main,
    });
    let mut info = BTreeMap::new();
    for (name, _, shape) in &entries {
        let mut saved_offsets = vec![0; shape.len()];
        source.shard(name).inspect(|shard| saved_offsets[0] = shard.start);
        info.insert(name, Offsets { saved_offsets });
    }
    let metadata = (SHARDING_INFO.into(), serde_json::to_string(&info)?);
    write_entries(source, &entries, Some(metadata), file)
}

/// Open safetensors files, read as one with whole tensors.
pub struct TensorFiles {
    files: Vec<TensorFile>,
    tensors: BTreeMap<String, Joined>,
}

struct Joined {
    dtype: DType,
    shape: Vec<usize>,
    /// In order: the rows of each piece, and the position of its file.
    pieces: Vec<(Range<usize>, usize)>,
}

impl TensorFiles {
    /// Refuses shards that overlap or leave a gap.
    pub fn new(files: Vec<TensorFile>) -> Result<Self> {
        let mut found = Vec::new();
        for (position, file) in files.iter().enumerate() {
            let info = file.header.metadata().as_ref().and_then(|all| all.get(SHARDING_INFO));
            let info: BTreeMap<String, serde_json::Value> =
                info.map(|text| serde_json::from_str(text)).transpose()?.unwrap_or_default();
            for name in file.names() {
                let offsets = info.get(&name).map(Offsets::deserialize).transpose()?;
                let offsets = offsets.map(|entry| entry.saved_offsets).unwrap_or_default();
                let is_by_rows = offsets.iter().skip(1).all(|&offset| offset == 0);
                ensure!(is_by_rows, "{name} is sharded along another dimension than 0");
                found.push((name, offsets.first().copied().unwrap_or(0), position));
            }
        }
        found.sort();
        let mut tensors: BTreeMap<String, Joined> = BTreeMap::new();
        for (name, start, position) in found {
            let (dtype, shape) = files[position].describe(&name)?;
            let rows = start..start.saturating_add(shape.first().copied().unwrap_or(0));
            let Some(joined) = tensors.get_mut(&name) else {
                ensure!(start == 0, "the first shard of {name} is missing");
                tensors.insert(name, Joined { dtype, shape, pieces: vec![(rows, position)] });
                continue;
            };
            let follows = joined.shape.first() == Some(&start);
            ensure!(
                follows && joined.dtype == dtype && joined.shape.get(1..) == shape.get(1..),
                "several files have {name}, and not as shards that fit together"
            );
            joined.shape[0] = rows.end;
            joined.pieces.push((rows, position));
        }
        Ok(Self { files, tensors })
    }

    /// Opens a safetensors file, the index of several, or a folder with either under its usual name.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let names = [FINAL_WEIGHTS.into(), format!("{FINAL_WEIGHTS}.index.json")];
            let found = names.iter().map(|name| path.join(name)).find(|file| file.is_file());
            let neither = || format!("it has neither {} nor {}", names[0], names[1]);
            return Self::open(&found.with_context(neither)?);
        }
        let open = |path: &Path| {
            TensorFile::new(File::open(path)?).context("this is no whole safetensors file")
        };
        if path.extension().is_none_or(|extension| extension != "json") {
            return Self::new(vec![open(path)?]);
        }
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let Index { weight_map } = serde_json::from_slice(&fs::read(path)?)
            .context("this is no index of safetensors files")?;
        let names: BTreeSet<String> = weight_map.into_values().collect();
        let beside = |name: String| open(&path.with_file_name(&name)).context(name);
        Self::new(names.into_iter().map(beside).collect::<Result<_>>()?)
    }

    fn find(&self, name: &str) -> Result<&Joined> {
        self.tensors.get(name).with_context(|| missing(name))
    }
}

impl TensorSource for TensorFiles {
    fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        self.find(name).map(|joined| (joined.dtype, joined.shape.clone()))
    }

    fn read(&self, name: &str) -> Result<Array> {
        match self.find(name)? {
            Joined { pieces, .. } if pieces.len() == 1 => self.files[pieces[0].1].read(name),
            Joined { shape, .. } => self.read_rows(name, 0..shape[0]),
        }
    }

    fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Array> {
        let Joined { dtype, shape, pieces } = self.find(name)?;
        let shape = [&[rows.len()], shape.get(1..).unwrap_or_default()].concat();
        let mut bytes = Vec::with_capacity(shape.iter().product::<usize>() * dtype.size());
        for (held, position) in pieces {
            let (start, end) = (rows.start.max(held.start), rows.end.min(held.end));
            if start < end {
                let within = start - held.start..end - held.start;
                bytes.extend(self.files[*position].read_rows(name, within)?.bytes());
            }
        }
        Array::new(*dtype, shape, bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;
    use crate::weights::Shard;

    struct Rows(Range<usize>);

    fn whole() -> Array {
        Array::from_i64(vec![5, 2], &Vec::from_iter(0..10)).unwrap()
    }

    impl TensorSource for Rows {
        fn names(&self) -> Vec<String> {
            vec!["w".into()]
        }

        fn describe(&self, _: &str) -> Result<(DType, Vec<usize>)> {
            Ok((DType::I64, vec![self.0.len(), 2]))
        }

        fn read(&self, _: &str) -> Result<Array> {
            whole().narrow(0, self.0.clone())
        }

        fn shard(&self, _: &str) -> Option<Shard> {
            Some(Shard { start: self.0.start, whole_rows: 5, is_first_replica: true })
        }
    }

    fn join(shards: &[(usize, usize)]) -> Result<TensorFiles> {
        let write = |&(start, end): &(usize, usize)| {
            let mut file = tempfile::tempfile().unwrap();
            write_shards(&Rows(start..end), false, &mut file).unwrap();
            file.rewind().unwrap();
            TensorFile::new(file).unwrap()
        };
        TensorFiles::new(shards.iter().map(write).collect())
    }

    #[test]
    fn shards_are_read_as_one_tensor_unless_they_do_not_fit() {
        let files = join(&[(4, 5), (0, 2), (5, 5), (2, 4)]).unwrap();
        assert_eq!(files.read("w").unwrap(), whole());
        assert_eq!(files.read_rows("w", 1..3).unwrap().to_f64(), [2.0, 3.0, 4.0, 5.0]);
        for misfit in [&[(2, 5)][..], &[(0, 2), (3, 5)], &[(0, 3), (2, 5)]] {
            assert!(join(misfit).is_err(), "{misfit:?}");
        }
    }
}
