//! The names of cache entries and of the files in them.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Raise this whenever the same input would give another entry.
const VERSION: u32 = 6;
/// Hexadecimal digits of the hash in an entry's name.
const DIGITS: usize = 40;
/// The file that describes an entry's parts.
pub const MANIFEST: &str = "manifest.json";

/// The name of an entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(pub(super) String);

impl Key {
    /// The key of what is made from `contents` under `settings`.
    pub fn new(kind: &str, contents: &[&[u8]], settings: &impl Serialize) -> Result<Self> {
        let mut digest = Sha256::new_with_prefix(serde_json::to_vec(settings)?);
        for content in contents {
            digest.update((content.len() as u64).to_le_bytes());
            digest.update(content);
        }
        Ok(Self(format!("{kind}-v{VERSION}-{:.DIGITS$x}", digest.finalize())))
    }

    /// The key that a name in the cache belongs to: an entry, its temporary folder or its lock.
    /// `None` for any other name, since the folder may hold a user's own files too.
    pub(super) fn of(name: &str) -> Option<Self> {
        let (key, suffix) = name.split_once('.').unwrap_or((name, ""));
        let [_, version, hash] = key.split('-').collect::<Vec<_>>()[..] else { return None };
        let is_ours = version.strip_prefix('v')?.parse::<u32>().is_ok()
            && hash.len() == DIGITS
            && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
            && (matches!(suffix, "" | "lock") || suffix.starts_with("draft"));
        is_ours.then(|| Self(key.to_owned()))
    }
}
