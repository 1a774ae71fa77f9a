//! Reads the entries of a PT2 archive: an uncompressed zip file with one top folder.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use zip::read::ZipFile;
use zip::{CompressionMethod, ZipArchive};

use crate::schema::{ExportedProgram, MAJOR_VERSION, Versioned};

/// The newest version of what `roundpen.export` adds to the format.
const FORMAT: u64 = 1;
const EXPORT_AGAIN: &str = "write it with roundpen.export(model, batch, path)";

/// What `roundpen.export` noted about the model at `path`, such as its special tokens. `None` for
/// any other file, since loading it says what is wrong.
pub fn export_notes<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    Archive::open(file).ok()?.json("extra/roundpen.json").ok()
}

pub struct Archive {
    zip: ZipArchive<BufReader<File>>,
    /// Each entry's position, by its name within the top folder.
    entries: HashMap<String, usize>,
    length: u64,
    /// The bytes that may still be allocated, so that a damaged header cannot exhaust the memory.
    memory_budget: u64,
}

impl Archive {
    pub fn open(file: File) -> Result<Self> {
        let length = file.metadata()?.len();
        let mut zip = ZipArchive::new(BufReader::new(file)).map_err(|error| {
            anyhow!("it is cut short, or is no torch.export archive ({error}); {EXPORT_AGAIN}")
        })?;
        let mut entries = HashMap::new();
        for index in 0..zip.len() {
            let entry = zip.by_index_raw(index).context("its list of entries is damaged")?;
            if let Some((_, name)) = entry.name().split_once('/') {
                entries.insert(name.to_owned(), index);
            }
        }
        // A tensor is copied once more if it is a view, and an expanded one may outgrow its bytes.
        let memory_budget = length.saturating_mul(2).saturating_add(256 << 20);
        let mut archive = Self { zip, entries, length, memory_budget };
        archive.check_format()?;
        Ok(archive)
    }

    fn check_format(&mut self) -> Result<()> {
        #[derive(Deserialize)]
        struct Manifest {
            format: u64,
        }

        ensure!(!self.has("constants.pkl"), "it is a TorchScript file; {EXPORT_AGAIN}");
        ensure!(
            !self.has("data.pkl"),
            "it is a torch.save file, which is pickled and holds no graph; {EXPORT_AGAIN}"
        );
        ensure!(
            self.has("archive_format") && self.bytes("archive_format")? == b"pt2",
            "it is no torch.export archive of PyTorch 2.11 or later; {EXPORT_AGAIN}"
        );
        if self.has("byteorder") && self.bytes("byteorder")? != b"little" {
            bail!("it was written on a big-endian machine; {EXPORT_AGAIN}");
        }
        if self.has("extra/roundpen.json") {
            let Manifest { format } = self.json("extra/roundpen.json")?;
            ensure!(
                format <= FORMAT,
                "it has format {format}, and this roundpen reads up to {FORMAT}; upgrade roundpen"
            );
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The names of the graphs, sorted.
    pub fn graph_names(&self) -> Vec<String> {
        let name =
            |entry: &String| Some(entry.strip_prefix("models/")?.strip_suffix(".json")?.into());
        let mut names: Vec<String> = self.entries.keys().filter_map(name).collect();
        names.sort();
        names
    }

    pub fn graph(&mut self, name: &str) -> Result<ExportedProgram> {
        let entry = format!("models/{name}.json");
        let bytes = self.bytes(&entry)?;
        let program: Result<ExportedProgram, _> = serde_json::from_slice(&bytes);
        let major = match &program {
            Ok(program) => program.schema_version.major,
            Err(_) => serde_json::from_slice(&bytes)
                .map_or(MAJOR_VERSION, |other: Versioned| other.schema_version.major),
        };
        ensure!(
            major == MAJOR_VERSION,
            "its graph has schema version {major}, and this roundpen reads {MAJOR_VERSION}; \
             export it with PyTorch 2.11 to 2.16"
        );
        program.with_context(|| format!("{entry} is malformed"))
    }

    pub fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        serde_json::from_slice(&self.bytes(name)?).with_context(|| format!("{name} is malformed"))
    }

    /// The length of an entry in bytes.
    pub fn size(&mut self, name: &str) -> Result<u64> {
        Ok(self.entry(name)?.size())
    }

    /// Fills `bytes` with a whole entry, and checks its checksum.
    pub fn read(&mut self, name: &str, bytes: &mut [u8]) -> Result<()> {
        let mut entry = self.entry(name)?;
        // The checksum is compared on reading the end.
        let rest = entry.read_exact(bytes).and_then(|()| entry.read(&mut [0]));
        let rest = rest.with_context(|| format!("{name} is damaged"))?;
        ensure!(rest == 0, "{name} is longer than its elements");
        Ok(())
    }

    /// Accounts for memory that is about to be allocated.
    pub fn reserve(&mut self, bytes: u64) -> Result<()> {
        self.memory_budget = self.memory_budget.checked_sub(bytes).with_context(|| {
            format!("it claims {bytes} bytes, far more than a file of {} can hold", self.length)
        })?;
        Ok(())
    }

    fn bytes(&mut self, name: &str) -> Result<Vec<u8>> {
        let size = self.size(name)?;
        self.reserve(size)?;
        let mut bytes = vec![0; usize::try_from(size)?];
        self.read(name, &mut bytes)?;
        Ok(bytes)
    }

    fn entry(&mut self, name: &str) -> Result<ZipFile<'_>> {
        let &index = self.entries.get(name).with_context(|| format!("it lacks {name}"))?;
        // Unlike `by_index`, this does not panic on a header that claims encryption.
        let entry = self.zip.by_index_decrypt(index, b"");
        let entry = entry.with_context(|| format!("{name} is damaged"))?;
        let entry = entry.map_err(|_| anyhow!("{name} is encrypted"))?;
        ensure!(
            entry.compression() == CompressionMethod::Stored,
            "{name} is compressed; use the file as PyTorch wrote it"
        );
        let (size, length) = (entry.size(), self.length);
        ensure!(size <= length, "{name} claims {size} bytes in a file of {length}");
        Ok(entry)
    }
}
