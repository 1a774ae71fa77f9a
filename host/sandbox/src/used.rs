//! `OUT/plugins.json`: the version and the hash of each plugin that a run has used.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use roundpen_core::{folder, storage};
use serde::{Deserialize, Serialize};

use crate::plugin::Plugin;

const FILE: &str = "plugins.json";

/// One build of a plugin, as a run used it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsedPlugin {
    /// Its name in the run.
    pub name: String,
    /// `tracker`, `hook` or `scheduler`.
    pub kind: String,
    /// Its bundled name, path or address.
    #[serde(rename = "use")]
    pub source: String,
    /// Its own version, if its file has one.
    pub version: Option<String>,
    /// The SHA-256 of its file.
    pub sha256: String,
    /// When the run began to use this build, in seconds since 1970.
    pub since: u64,
}

impl UsedPlugin {
    fn of(plugin: &Plugin) -> Self {
        let component = plugin.component();
        Self {
            name: plugin.name().into(),
            kind: component.kind().to_string(),
            source: component.label().into(),
            version: component.version().map(String::from),
            sha256: component.sha256().into(),
            since: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        }
    }

    fn build(&self) -> String {
        let version = self.version.as_deref().unwrap_or("no version");
        format!("{version}, sha256 {:.12}", self.sha256)
    }
}

/// What the run in `out` has used, oldest first. A name comes again where its file changed.
pub fn used_plugins(out: &Path) -> Result<Vec<UsedPlugin>> {
    let path = out.join(FILE);
    let read = || match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(Vec::new()),
        text => Ok(serde_json::from_slice(&text?)?),
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Adds those of `plugins` that are new to the run in `out`, or whose files have changed.
pub fn record_plugins<'a>(out: &Path, plugins: impl IntoIterator<Item = &'a Plugin>) -> Result<()> {
    // A replay may add a tracker while the run itself starts.
    let _lock = File::open(out).inspect(|folder| drop(folder.lock()));
    let mut used = match used_plugins(out) {
        Err(error) if error.is::<serde_json::Error>() => {
            let copy = folder::earlier_path(out, FILE)?;
            fs::rename(out.join(FILE), &copy)?;
            tracing::warn!("{error:#}; it is moved to {}", copy.display());
            Vec::new()
        }
        used => used?,
    };
    let known = used.len();
    for new in plugins.into_iter().map(UsedPlugin::of) {
        match used.iter().rfind(|old| old.name == new.name) {
            Some(old) if old.sha256 == new.sha256 => continue,
            Some(old) => {
                let (kind, name, old, new) = (&new.kind, &new.name, old.build(), new.build());
                tracing::info!(
                    "{kind} \"{name}\" has changed since this run last used it: from {old} to {new}"
                );
            }
            None => {}
        }
        used.push(new);
    }
    if used.len() == known {
        return Ok(());
    }
    storage::replace(&out.join(FILE), (serde_json::to_string_pretty(&used)? + "\n").as_bytes())
}
