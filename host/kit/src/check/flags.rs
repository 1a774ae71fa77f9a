//! The flags that steer a check, and the files that they name.

use std::fs::{self};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use roundpen_sandbox::ServiceTraits;
use serde_json::Value;

use super::mock::Script;

/// The flags of `plugin check` that say what is checked, and against which server.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct CheckFlags {
    /// Run this rule alone; may be repeated
    #[arg(long, value_name = "RULE")]
    pub only: Vec<String>,
    /// The mock server's routes, as JSON or TOML, in place of the plugin's example_routes
    #[arg(long, value_name = "FILE")]
    pub mock: Option<PathBuf>,
    /// What a tracker's service does: rewind=false, deduplicate=true or non_finite=false; may be
    /// repeated
    #[arg(long, value_name = "TRAIT=BOOL")]
    pub service: Vec<String>,
    /// Write each request that the mock server got to FILE, as JSON lines
    #[arg(long, value_name = "FILE")]
    pub requests: Option<PathBuf>,
    /// Also exit 1 if something could not be verified
    #[arg(long)]
    pub strict: bool,
}

impl CheckFlags {
    /// Changes what the plugin says of its service by what `--service` says.
    pub(super) fn apply_to(&self, traits: &mut ServiceTraits) -> Result<()> {
        for flag in &self.service {
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            match (name.replace('-', "_").as_str(), value.parse()) {
                ("rewind", Ok(value)) => traits.rewind = value,
                ("deduplicate", Ok(value)) => traits.deduplicate = value,
                ("non_finite", Ok(value)) => traits.non_finite = value,
                _ => bail!(
                    "--service {flag}: write rewind=false, deduplicate=true or non_finite=false"
                ),
            }
        }
        Ok(())
    }

    /// The script in the file that `--mock` names.
    pub(super) fn script(&self) -> Result<Option<Script>> {
        let read = |path: &Path| {
            let text = fs::read_to_string(path)?;
            let is_toml = path.extension().is_some_and(|extension| extension == "toml");
            let mut routes: Value =
                if is_toml { toml::from_str(&text)? } else { serde_json::from_str(&text)? };
            Script::parse(routes.get_mut("route").map(Value::take).unwrap_or(routes))
        };
        let named = |path| read(path).with_context(|| format!("--mock {}", path.display()));
        self.mock.as_deref().map(named).transpose()
    }
}
