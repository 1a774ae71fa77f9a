//! The file that `--requests` names, with each request that the mock server got.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use roundpen_sandbox::Plugin;
use serde_json::json;

use super::subject::Subject;
use crate::assets;

pub(super) struct RequestLog {
    path: PathBuf,
    file: File,
    /// Knows the secrets to leave out. One that cannot be configured sends nothing.
    plugin: Option<Plugin>,
}

impl RequestLog {
    /// Empties the file, and has the mock server keep the requests for it.
    pub fn create(path: &Path, subject: &Subject) -> Result<Self> {
        assets::write(path, "")?;
        let file = File::options().append(true).open(path)?;
        if let Some(server) = &subject.server {
            server.enable_request_log();
        }
        Ok(Self { path: path.to_owned(), file, plugin: subject.plugin().ok() })
    }

    /// Adds the requests since the last call, which `rule` has caused.
    pub fn write(&mut self, rule: &str, subject: &Subject) -> Result<()> {
        let (Some(server), Some(plugin)) = (&subject.server, &self.plugin) else { return Ok(()) };
        for exchange in server.take_log() {
            let mut line = json!({ "rule": rule });
            line.as_object_mut().into_iter().for_each(|line| line.extend(exchange.to_json()));
            writeln!(self.file, "{}", plugin.mask(line.to_string()))
                .with_context(|| format!("cannot write {}", self.path.display()))?;
        }
        Ok(())
    }
}
