//! Settings and addresses, as every live tracker has them.

use std::time::Duration;

use roundpen_sdk::prelude::*;

/// A server's address without a final `/`, once it is known to be granted. `key` is its setting.
pub fn base_url(key: &str, url: &str) -> Result<String> {
    ensure!(
        url.starts_with("http://") || url.starts_with("https://"),
        "{key} must begin with http:// or https://"
    );
    ensure!(
        !url.split('/').nth(2).is_some_and(|host| host.contains('@')),
        "{key} holds a password, which would be saved with the run; grant the variables for \
         credentials instead, which `roundpen plugin inspect` lists"
    );
    system::require_http(url)?;
    Ok(url.trim_end_matches('/').into())
}

/// An address that the server at `base` has named, which may be a path at its own origin.
pub fn absolute(base: &str, address: &str) -> String {
    let origin = base.match_indices('/').nth(2).map_or(base, |(end, _)| &base[..end]);
    format!("{}{address}", if address.starts_with('/') { origin } else { "" })
}

/// The setting `every_seconds`.
pub fn interval(every_seconds: Option<f64>, default: f64) -> Result<Duration> {
    let seconds = every_seconds.unwrap_or(default);
    ensure!((0.0..=3600.0).contains(&seconds), "every_seconds is {seconds}; give 0 to 3600");
    Ok(Duration::from_secs_f64(seconds))
}

/// The items of a variable such as `a,b`.
pub fn comma_list(list: Option<String>) -> Vec<String> {
    let list = list.unwrap_or_default();
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}
