//! `[data]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Checked, require, within};

/// `[data]`: the sets, and how they are cut into batches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataConfig {
    /// Rows of a batch, over all ranks.
    pub batch_size: usize,
    /// Whether each epoch takes the training rows in a new order.
    pub shuffle: bool,
    /// Whether a short last training batch is left out.
    pub drop_last: bool,
    /// The training set.
    pub train: Option<SourceConfig>,
    /// The validation sets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub val: Vec<SourceConfig>,
    /// The test set.
    pub test: Option<SourceConfig>,
}

impl Default for DataConfig {
    fn default() -> Self {
        Self { batch_size: 64, shuffle: true, drop_last: false, train: None, val: vec![], test: None }
    }
}

impl DataConfig {
    /// Each file or folder that it names, with its key.
    pub(super) fn files(&mut self) -> Vec<(String, &mut PathBuf)> {
        let val = self.val.iter_mut().enumerate().map(|(i, set)| (format!("val.{i}"), set));
        let train = self.train.iter_mut().map(|set| ("train".to_owned(), set));
        let test = self.test.iter_mut().map(|set| ("test".to_owned(), set));
        let mut files = Vec::new();
        for (table, set) in train.chain(val).chain(test) {
            files.extend(set.files().into_iter().map(|(key, path)| (format!("{table}.{key}"), path)));
        }
        files
    }

    pub(super) fn check(&self) -> Checked {
        require(self.batch_size > 0, "batch_size", "is 0; give 1 or more")?;
        require(self.train.is_some(), "train", "is missing; add [data.train] with a file")?;
        self.train.iter().try_for_each(|set| within("train", set.check()))?;
        self.test.iter().try_for_each(|set| within("test", set.check()))?;
        for (i, set) in self.val.iter().enumerate() {
            within(&format!("val.{i}"), set.check())?;
            let taken = set.name.is_some() && self.val[..i].iter().any(|s| s.name == set.name);
            require(!taken, &format!("val.{i}.name"), "is taken; give each set its own name")?;
        }
        Ok(())
    }
}

/// Where one set's rows come from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceConfig {
    /// Validation sets: the `SET` of `val/SET/loss`.
    pub name: Option<String>,
    /// One file of named tensors.
    pub file: Option<PathBuf>,
    /// One file for each tensor.
    pub tensors: Option<BTreeMap<String, PathBuf>>,
}

impl SourceConfig {
    fn files(&mut self) -> Vec<(String, &mut PathBuf)> {
        let tensors = self.tensors.iter_mut().flatten();
        let tensors = tensors.map(|(name, path)| (format!("tensors.{name}"), path));
        self.file.iter_mut().map(|path| ("file".into(), path)).chain(tensors).collect()
    }

    fn check(&self) -> Checked {
        require(self.file.is_some() != self.tensors.is_some(), "", "needs one of file and tensors")
    }
}
