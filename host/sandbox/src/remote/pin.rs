//! The error for a download that is not the pinned file.

/// The server answered, but not with the pinned file.
#[derive(Debug)]
pub struct WrongHash(pub String);

impl std::fmt::Display for WrongHash {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongHash {}

pub fn wrong_hash(label: &str, found: &str, pin: &str) -> WrongHash {
    WrongHash(format!(
        "{label} has the sha256 {found}, but it is pinned to {pin}, so it is refused; check the \
         address or, if you trust this file, change the pin"
    ))
}
