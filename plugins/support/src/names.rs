//! Names that a service or a file system can take.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use roundpen_sdk::prelude::*;

/// Maps names to ones that the service allows. Two different names never get the same one.
#[derive(Default, Serialize, Deserialize)]
pub struct Names {
    given: BTreeMap<String, String>,
    taken: BTreeSet<String>,
}

impl Names {
    /// A mapping that never returns one of `reserved`.
    pub fn without(reserved: &[&str]) -> Self {
        Self { taken: reserved.iter().map(|name| (*name).into()).collect(), ..Self::default() }
    }

    /// The name to use for `name`: the result of `clean`, with `_2`, `_3` and so on if that is
    /// taken. Later calls return the same one.
    pub fn get(&mut self, name: &str, clean: impl FnOnce(&str) -> String) -> &str {
        if !self.given.contains_key(name) {
            let cleaned = clean(name);
            let (mut unique, mut number) = (cleaned.clone(), 1);
            while !self.taken.insert(unique.clone()) {
                number += 1;
                unique = format!("{cleaned}_{number}");
            }
            self.given.insert(name.into(), unique);
        }
        &self.given[name]
    }

    /// Whether [`Names::get`] has been called for `name`.
    pub fn knows(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }
}

/// Numbers names from 0, in the order of their first appearance.
#[derive(Default, Serialize, Deserialize)]
pub struct NameIndex {
    names: Vec<String>,
    #[serde(skip)]
    indices: HashMap<String, usize>,
}

impl NameIndex {
    /// The number of `name`, which is added if it is new.
    pub fn index_of(&mut self, name: &str) -> usize {
        if self.indices.len() < self.names.len() {
            self.indices = self.names.iter().cloned().zip(0..).collect();
        }
        self.indices.get(name).copied().unwrap_or_else(|| {
            self.indices.insert(name.into(), self.names.len());
            self.names.push(name.into());
            self.names.len() - 1
        })
    }

    /// All names so far.
    pub fn names(&self) -> &[String] {
        &self.names
    }
}

/// The suffix for the name and id of a rank's run at a service. It is empty on the main rank.
pub fn rank_suffix(run: &Run) -> String {
    if run.rank == 0 { String::new() } else { format!("-rank-{}", run.rank) }
}

/// `name` as a relative path. A plain name stays as it is; any other is made plain, and ends in a
/// hash that keeps it apart from the rest.
pub fn safe_path(name: &str) -> String {
    const MAX_BYTES: usize = 160;
    let plain = |c: char| c.is_alphanumeric() || "-_. @+=,()".contains(c);
    let plain_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && part.chars().all(plain);
    if name.len() <= MAX_BYTES && name.split('/').count() <= 8 && name.split('/').all(plain_part) {
        return name.into();
    }
    let kept = &name[..name.floor_char_boundary(MAX_BYTES)];
    let flat: String = kept.chars().map(|c| if plain(c) && c != '.' { c } else { '_' }).collect();
    // FNV-1a, which, unlike the standard library's hash, will never change.
    let hash = name.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{flat}-{:012x}", hash >> 16 ^ hash & 0xffff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_names_never_become_one() {
        let mut names = Names::without(&["step"]);
        let mut get = |name| names.get(name, |name| name.replace('@', "_")).to_owned();
        let given = ["a@1", "a_1", "a@1", "step", "a_1_2"].map(&mut get);
        assert_eq!(given, ["a_1", "a_1_2", "a_1", "step_2", "a_1_2_2"]);
    }

    #[test]
    fn paths_stay_inside_the_folder_and_apart() {
        assert_eq!(safe_path("val/größe@1.png"), "val/größe@1.png");
        let long = "é".repeat(2000);
        let odd = ["../a", "/a", "a//b", ".draft", "a:b", "a*b", "a/", &long, &format!("{long}x")];
        let paths: BTreeSet<String> = odd.into_iter().map(safe_path).collect();
        assert_eq!(paths.len(), odd.len());
        assert!(paths.iter().all(|path| !path.contains(['/', '.']) && path.len() < 200));
    }
}
