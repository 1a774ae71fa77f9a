//! What a plugin's `use` names: a bundled plugin, a file, or an address.

use std::path::Path;

use super::mistake::{Checked, require};
use super::plugin::PluginConfig;
use super::secrets::without_login;

impl PluginConfig {
    /// The component's file, unless `use` is a bundled name or an address.
    pub fn path(&self) -> Option<&Path> {
        (self.source.contains(['/', '.']) && !self.is_remote()).then(|| Path::new(&self.source))
    }

    /// Whether `use` is an address, such as an HTTPS URL or an OCI reference.
    pub fn is_remote(&self) -> bool {
        split_address(&self.source).is_some()
    }

    /// `use` as messages and records show it: an address has neither its login nor its query.
    pub fn shown_source(&self) -> String {
        if !self.is_remote() {
            return self.source.clone();
        }
        without_login(self.source.split(['?', '#']).next().unwrap_or_default())
    }

    /// The bundled name, the stem of the file, or the last part of an OCI repository's name.
    pub(super) fn default_name(&self) -> String {
        let source = self.shown_source();
        if let Some(reference) = source.strip_prefix("oci://") {
            let last = reference.rsplit('/').next().unwrap_or_default();
            let name = last.split([':', '@']).next().unwrap_or_default();
            return name.trim_end_matches(".wasm").into();
        }
        Path::new(&source).file_stem().unwrap_or_default().to_string_lossy().into()
    }

    /// Checks that an address is of a kind that can be fetched.
    pub fn check_scheme(&self) -> Checked {
        let scheme = split_address(&self.source).map(|(scheme, _)| scheme);
        let problem = format!(
            "is {}, but an address must begin with https:// or oci://; for a file, give its path",
            self.shown_source()
        );
        require(matches!(scheme, None | Some("https" | "oci")), "use", problem)
    }

    /// Checks `use` and `sha256`.
    pub fn check_source(&self) -> Checked {
        require(
            !self.source.is_empty(),
            "use",
            "is missing; give a bundled name, a .wasm file, or an https:// or oci:// address",
        )?;
        self.check_scheme()?;
        let problem = format!(
            "is needed for a plugin that is fetched; `roundpen plugin inspect {}` shows it",
            self.shown_source()
        );
        require(!self.is_remote() || self.sha256.is_some(), "sha256", problem)?;
        require(
            self.sha256.as_ref().is_none_or(|sum| {
                sum.len() == 64 && sum.bytes().all(|digit| digit.is_ascii_hexdigit())
            }),
            "sha256",
            "is not 64 hexadecimal digits; `sha256sum FILE` prints them",
        )
    }
}

/// The scheme of an address, and the rest.
fn split_address(source: &str) -> Option<(&str, &str)> {
    let is_scheme = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    source.split_once("://").filter(|(scheme, _)| is_scheme(scheme))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_source_has_a_name_and_shows_no_secret() {
        for (source, name, shown, is_file) in [
            ("csv", "csv", "csv", false),
            ("a/b://c.wasm", "c", "a/b://c.wasm", true),
            ("https://me:s@h.test/a@1/b.wasm?t=s/x#y", "b", "https://h.test/a@1/b.wasm", false),
            ("oci://h.test:5000/me/b.c:1.2", "b.c", "oci://h.test:5000/me/b.c:1.2", false),
            ("oci://h.test/b@sha256:00", "b", "oci://h.test/b@sha256:00", false),
        ] {
            let plugin = PluginConfig::new(source);
            assert_eq!((&*plugin.name, &*plugin.shown_source()), (name, shown));
            assert_eq!(plugin.path().is_some(), is_file, "{source}");
        }
    }
}
