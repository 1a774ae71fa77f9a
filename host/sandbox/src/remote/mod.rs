//! Plugins that `use` names by an HTTPS URL or an OCI reference: fetched once, and then kept.

mod client;
mod downloads;
mod oci;
mod pin;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use client::Client;
use downloads::Downloads;
use roundpen_core::config::{PluginConfig, Seconds};
use roundpen_core::storage;
use url::Url;

use self::pin::{WrongHash, wrong_hash};
use crate::budget::MAX_FILE_SIZE;
use crate::outline::Outline;

const DEFAULT_TIME: Seconds = Seconds(Duration::from_secs(600));

/// The file that has the SHA-256 `pin`. Only the first call for a source and a pin asks its server.
pub fn read(config: &PluginConfig, pin: &str) -> Result<Vec<u8>> {
    let (label, pin) = (config.shown_source(), pin.to_ascii_lowercase());
    let downloads = Downloads::new();
    // A new address with an old pin is more likely a mistake than a mirror, so a cached file counts
    // only if it came from this address.
    let confirmed = || downloads.came_from(&pin, &config.source).then(|| downloads.read(&pin))?;
    if let Some(file) = confirmed() {
        return Ok(file);
    }
    // One process fetches while the others wait.
    let _lock = downloads.lock(&pin);
    if let Some(file) = confirmed() {
        return Ok(file);
    }
    let error = match fetch_and_keep(config, Some(&pin), &downloads) {
        Ok(file) => return Ok(file),
        Err(error) if error.is::<WrongHash>() => return Err(error),
        Err(error) => error,
    };
    let Some(file) = downloads.read(&pin) else { return Err(error) };
    tracing::warn!("{error:#}. In place of {label}, an earlier download with its sha256 is used");
    Ok(file)
}

/// The SHA-256 of what the source holds now, which is kept for a later [`read`].
pub fn current_sha256(config: &PluginConfig) -> Result<String> {
    Ok(storage::sha256(&fetch_and_keep(config, None, &Downloads::new())?))
}

fn fetch_and_keep(
    config: &PluginConfig,
    pin: Option<&str>,
    downloads: &Downloads,
) -> Result<Vec<u8>> {
    let label = config.shown_source();
    tracing::info!("fetching plugin {label}");
    let file = match fetch(config, pin) {
        Err(error) if !error.is::<WrongHash>() => bail!("cannot fetch {label}: {error:#}"),
        fetched => fetched?,
    };
    let sha256 = storage::sha256(&file);
    if let Some(pin) = pin.filter(|pin| *pin != sha256) {
        let mut wrong = wrong_hash(&label, &sha256, pin);
        if file.trim_ascii_start().starts_with(b"<") {
            wrong.0 += ". It looks like a web page: give the address of the file itself";
        }
        bail!(wrong);
    }
    Outline::read(&label, &file)?;
    if let Err(error) = downloads.keep(&sha256, &config.source, &file) {
        tracing::warn!("{label} will be fetched again next time: {error:#}; set ROUNDPEN_CACHE");
    }
    Ok(file)
}

fn fetch(config: &PluginConfig, pin: Option<&str>) -> Result<Vec<u8>> {
    let client = Client::new(config.limits.fetch.unwrap_or(DEFAULT_TIME));
    if let Some(reference) = config.source.strip_prefix("oci://") {
        return oci::pull(client, reference, pin);
    }
    let url = Url::parse(&config.source).context("this is no URL")?;
    client.get(url, &[], MAX_FILE_SIZE)?.into_body()
}
