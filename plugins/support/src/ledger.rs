//! A tracker's own compact copy of the records that it shows. It only grows, so its length is all
//! that a restart needs to know.

use std::collections::HashMap;

use roundpen_sdk::prelude::*;

use crate::Scan;

const PATH: &str = ".ledger";

/// One record, as the ledger keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Entry {
    pub at: At,
    pub item: Item,
}

/// What a record says, without its attachment: `path` is where the tracker has copied that.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Item {
    /// Each value with the position of its name among all names so far.
    #[serde(rename = "s")]
    Scalars(Vec<(usize, f64)>),
    Start,
    Config(Settings),
    Text(Text),
    Histogram(Histogram),
    Table(Table),
    Image {
        name: String,
        width: u32,
        height: u32,
        size: u64,
        path: Option<String>,
    },
    Artifact {
        name: String,
        size: u64,
        path: Option<String>,
    },
    Rewind,
    Finish(Status),
}

impl Item {
    pub(crate) fn path(&self) -> Option<&String> {
        match self {
            Self::Image { path, .. } | Self::Artifact { path, .. } => path.as_ref(),
            _ => None,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Ledger {
    length: u64,
    /// The names of scalars, in the order of their first appearance.
    pub names: Vec<String>,
    /// Records strictly between the two `seq`s of a pair are void.
    voids: Vec<(u64, u64)>,
    #[serde(skip)]
    positions: HashMap<String, usize>,
}

impl Ledger {
    /// Whether the file holds entries that the saved state does not cover.
    pub fn has_unsaved(&self) -> Result<bool> {
        let length = files::size(PATH)?.unwrap_or(0);
        ensure!(
            length >= self.length,
            "its file {PATH} is missing or cut short; `roundpen replay --fresh` writes all anew"
        );
        Ok(length > self.length)
    }

    pub fn drop_unsaved(&self) -> Result {
        files::truncate(PATH, self.length)
    }

    pub fn position_of(&mut self, name: &str) -> usize {
        if self.positions.len() < self.names.len() {
            self.positions = self.names.iter().cloned().zip(0..).collect();
        }
        self.positions.get(name).copied().unwrap_or_else(|| {
            self.positions.insert(name.into(), self.names.len());
            self.names.push(name.into());
            self.names.len() - 1
        })
    }

    pub fn void(&mut self, kept_seq: u64, rewind_seq: u64) {
        self.voids.retain(|(kept, _)| *kept < kept_seq);
        self.voids.push((kept_seq, rewind_seq));
    }

    pub fn is_void(&self, seq: u64) -> bool {
        self.voids.iter().any(|&(kept, rewind)| kept < seq && seq < rewind)
    }

    pub fn append(&mut self, entries: &[Entry]) -> Result {
        let mut bytes = Vec::new();
        for entry in entries {
            let start = bytes.len();
            bytes.extend([0; 4]);
            rmp_serde::encode::write(&mut bytes, entry)?;
            let length = u32::try_from(bytes.len() - start - 4)?;
            bytes[start..start + 4].copy_from_slice(&length.to_le_bytes());
        }
        self.length += bytes.len() as u64;
        files::append(PATH, bytes)
    }

    /// Visits every entry, the void ones too.
    pub fn for_each(&self, mut visit: impl FnMut(Entry) -> Result) -> Result {
        let damaged =
            || format!("its file {PATH} is damaged; `roundpen replay --fresh` writes all anew");
        let mut scan = Scan::new(PATH);
        while scan.offset() < self.length {
            let length = u32::from_le_bytes(scan.take(4)?.with_context(damaged)?.try_into()?);
            let bytes = scan.take(length as usize)?.with_context(damaged)?;
            visit(rmp_serde::from_slice(bytes).with_context(damaged)?)?;
        }
        Ok(())
    }
}
