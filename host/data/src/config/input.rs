//! A dataset that the command line names by its files alone.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::SourceConfig;
use super::files::Files;
use super::images::ImagesConfig;
use super::records::RecordsConfig;
use super::table::TableConfig;
use super::text::TextConfig;
use super::tokens::TokensConfig;
use crate::consistency::TARGETS;

impl SourceConfig {
    /// A dataset of the same kind in `paths`, which inherits all that it can from this one.
    pub fn with_files(&self, paths: &[PathBuf]) -> Result<Self> {
        let file = match paths {
            [only] => Files::One(only.clone()),
            _ => Files::List(paths.to_vec()),
        };
        let mut new = Self::default();
        if self.csv.is_some() || self.parquet.is_some() {
            new.csv = Some(TableConfig { file, ..TableConfig::default() });
        } else if self.text.is_some() {
            new.text = Some(TextConfig { file, ..TextConfig::default() });
        } else if self.records.is_some() {
            new.records = Some(RecordsConfig { file, ..RecordsConfig::default() });
        } else if let Some(tokens) = &self.tokens {
            new.tokens = Some(TokensConfig { file, ..tokens.clone() });
        } else if self.images.is_some() {
            let [folder] = paths else { bail!("the run reads images; name one folder of them") };
            new.images = Some(ImagesConfig { folder: folder.clone(), ..ImagesConfig::default() });
        } else if paths.iter().all(|path| names_several_tensors(path)) {
            new.file = Some(file);
        } else {
            let name = self.only_input().unwrap_or("x");
            new.tensors = Some([(name.to_owned(), file)].into());
        }
        Ok(new)
    }

    fn only_input(&self) -> Option<&str> {
        let names = self.tensors.as_ref()?.keys();
        let mut inputs = names.filter(|name| !TARGETS.contains(&name.as_str()));
        inputs.next().filter(|_| inputs.next().is_none()).map(String::as_str)
    }
}

/// `.npy` and IDX files hold one tensor without a name.
fn names_several_tensors(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.trim_end_matches(".gz");
    !(name.ends_with(".npy") || name.ends_with("ubyte") || name.ends_with(".idx"))
}
