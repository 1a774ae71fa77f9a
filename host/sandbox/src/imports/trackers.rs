//! The tracker handle as a hook sees it. Secrets are masked on their way to the journal.

use roundpen_core::plugin::Kind;
use roundpen_core::tracking::{Histogram, Table, TrackerHandle};
use serde_json::{Map, Value};
use wasmtime::component::Resource;

use crate::bindings::trackers;
use crate::fault::Fault;
use crate::host::{Answer, Host};
use crate::secrets::Secrets;

type Handle = Resource<TrackerHandle>;

/// About what a record's line holds besides its content.
const RECORD_OVERHEAD: usize = 100;
/// About what a number takes as text.
const NUMBER: usize = 20;

impl Host {
    /// Logs a record of about `size` bytes. It counts on every rank, active or not, so that passing
    /// the limit is the same error on all.
    fn record(
        &mut self,
        handle: &Handle,
        size: usize,
        log: impl FnOnce(&TrackerHandle, &Secrets) -> anyhow::Result<()>,
    ) -> Answer<()> {
        let limit = self.profile.budget.journal;
        self.journaled += (size + RECORD_OVERHEAD) as u64;
        if self.journaled > limit.0 {
            Err(Fault::limit("logged too much to trackers", "journal", limit))?;
        }
        let result = log(self.table.get(handle)?, &self.profile.secrets);
        Ok(result.map_err(|error| format!("{error:#}")))
    }
}

impl trackers::Host for Host {
    fn all_trackers(&mut self) -> Answer<Handle> {
        Ok(match (&self.trackers, self.profile.kind) {
            (Some(all), _) => Ok(self.table.push(all.clone())?),
            (None, Kind::Tracker) => Err("a tracker cannot log to trackers".into()),
            (None, _) => Err(self.unavailable("the tracker handle")),
        })
    }
}

impl trackers::HostTrackerHandle for Host {
    fn named(&mut self, handle: Handle, name: String) -> Answer<Handle> {
        Ok(match self.table.get(&handle)?.named(&name) {
            Ok(one) => Ok(self.table.push(one)?),
            Err(error) => Err(error.to_string()),
        })
    }

    fn names(&mut self, handle: Handle) -> wasmtime::Result<Vec<String>> {
        Ok(self.table.get(&handle)?.names().map(str::to_owned).collect())
    }

    fn is_active(&mut self, handle: Handle) -> wasmtime::Result<bool> {
        Ok(self.table.get(&handle)?.is_active())
    }

    fn run_id(&mut self, handle: Handle) -> wasmtime::Result<String> {
        Ok(self.table.get(&handle)?.run().id.clone())
    }

    fn run_folder(&mut self, handle: Handle) -> wasmtime::Result<String> {
        Ok(self.table.get(&handle)?.run().folder.to_string_lossy().into_owned())
    }

    fn log_scalars(&mut self, handle: Handle, values: Vec<(String, f64)>) -> Answer<()> {
        let size = values.iter().map(|(name, _)| name.len() + NUMBER).sum();
        self.record(&handle, size, |to, secrets| {
            to.log_scalars(values.into_iter().map(|(name, v)| (secrets.mask(name), v)).collect())
        })
    }

    fn log_config(&mut self, handle: Handle, values: String) -> Answer<()> {
        self.record(&handle, values.len(), |to, secrets| {
            let values: Map<String, Value> = serde_json::from_str(&values)
                .map_err(|error| anyhow::anyhow!("config must be a JSON object: {error}"))?;
            to.log_config(secrets.mask_object(values))
        })
    }

    fn log_text(&mut self, handle: Handle, name: String, text: String) -> Answer<()> {
        self.record(&handle, name.len() + text.len(), |to, secrets| {
            to.log_text(&secrets.mask(name), &secrets.mask(text))
        })
    }

    fn log_image(
        &mut self,
        handle: Handle,
        name: String,
        width: u32,
        height: u32,
        channels: u8,
        pixels: Vec<u8>,
    ) -> Answer<()> {
        self.record(&handle, name.len() + pixels.len(), |to, secrets| {
            to.log_image(&secrets.mask(name), width, height, channels, &pixels)
        })
    }

    fn log_histogram(
        &mut self,
        handle: Handle,
        name: String,
        edges: Vec<f64>,
        counts: Vec<u64>,
        sum: f64,
        sum_of_squares: f64,
    ) -> Answer<()> {
        self.record(&handle, name.len() + (edges.len() + counts.len()) * NUMBER, |to, secrets| {
            let name = secrets.mask(name);
            to.log_histogram(Histogram { name, edges, counts, sum, sum_of_squares })
        })
    }

    fn log_table(
        &mut self,
        handle: Handle,
        name: String,
        columns: Vec<String>,
        rows: String,
    ) -> Answer<()> {
        let size = name.len() + columns.iter().map(String::len).sum::<usize>() + rows.len();
        self.record(&handle, size, |to, secrets| {
            let rows: Vec<Vec<Value>> = serde_json::from_str(&rows).map_err(|error| {
                anyhow::anyhow!(
                    "the rows of table \"{name}\" must be a JSON array of arrays: {error}"
                )
            })?;
            let mask_row =
                |row: Vec<Value>| row.into_iter().map(|c| secrets.mask_json(c)).collect();
            to.log_table(Table {
                name: secrets.mask(name),
                columns: columns.into_iter().map(|column| secrets.mask(column)).collect(),
                rows: rows.into_iter().map(mask_row).collect(),
            })
        })
    }

    fn log_artifact(&mut self, handle: Handle, name: String, content: Vec<u8>) -> Answer<()> {
        self.record(&handle, name.len() + content.len(), |to, secrets| {
            to.log_artifact(&secrets.mask(name), &mut secrets.mask_bytes(content).as_slice())
        })
    }

    fn log_artifact_file(&mut self, handle: Handle, name: String, path: String) -> Answer<()> {
        let opened = self.with_dir("read", &path, |folder| {
            let file = folder.open(&path)?;
            Ok((file.metadata()?.len(), file))
        })?;
        let (size, mut file) = match opened {
            Ok(opened) => opened,
            Err(error) => return Ok(Err(error)),
        };
        if self.profile.secrets.is_empty() {
            let size = name.len() + size as usize;
            return self.record(&handle, size, |to, _| to.log_artifact(&name, &mut file));
        }
        // Masking needs the whole file at once.
        match self.read_part(&file, 0, size) {
            Ok(content) => self.log_artifact(handle, name, content),
            Err(error) => Ok(Err(format!("cannot read \"{path}\": {error}"))),
        }
    }

    fn drop(&mut self, handle: Handle) -> wasmtime::Result<()> {
        self.table.delete(handle)?;
        Ok(())
    }
}
