//! Which runs the arguments name, and what the page calls each.

use std::fs;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use roundpen_core::tracking::{self, Identity};
use roundpen_report_page::DOCTYPE;

/// A run on the page.
pub struct Run {
    /// As it was given.
    pub folder: PathBuf,
    pub id: String,
    /// Its name or, where another run has the same, the end of its folder's path.
    pub label: String,
}

/// The runs in `folders`, each once and in that order.
pub fn select(folders: &[PathBuf]) -> Result<Vec<Run>> {
    let (mut runs, mut real_paths) = (Vec::new(), Vec::new());
    // `runs/*` also matches a page that was written there before.
    for folder in folders.iter().filter(|folder| !is_page(folder)) {
        let real = folder.canonicalize();
        let real =
            real.with_context(|| format!("cannot read the run folder {}", folder.display()))?;
        if !real_paths.contains(&real) {
            let Identity { id, name, .. } = identify(folder)?;
            runs.push(Run { folder: folder.clone(), id, label: name });
            real_paths.push(real);
        }
    }
    ensure!(!runs.is_empty(), "no run's folder is given; a page to write goes after --output");
    let names: Vec<String> = runs.iter().map(|run| run.label.clone()).collect();
    for (run, path) in runs.iter_mut().zip(&real_paths) {
        if run.label.is_empty() || names.iter().filter(|name| **name == run.label).count() > 1 {
            run.label = distinct_end(path, &real_paths).display().to_string();
        }
    }
    Ok(runs)
}

fn identify(folder: &Path) -> Result<Identity> {
    let shown = folder.display();
    ensure!(folder.is_dir(), "{shown} is a file; give a run's folder, its `out`");
    if let Some(identity) = tracking::identity(&tracking::journal_path(folder, 0))? {
        return Ok(identity);
    }
    let mut inner = fs::read_dir(folder).into_iter().flatten().flatten();
    if inner.any(|entry| tracking::journal_path(&entry.path(), 0).exists()) {
        bail!("{shown} is no run, but holds some; give them as {}", folder.join("*").display());
    }
    bail!("{shown} has no journal.jsonl; give a run's folder, its `out`")
}

/// The shortest end of `path` that no other of `all` ends with.
fn distinct_end(path: &Path, all: &[PathBuf]) -> PathBuf {
    let parts: Vec<_> = path.components().collect();
    let mut ends = (0..parts.len()).rev().map(|start| parts[start..].iter().collect::<PathBuf>());
    let is_distinct =
        |end: &PathBuf| all.iter().all(|other| other == path || !other.ends_with(end));
    ends.find(is_distinct).unwrap_or_else(|| path.into())
}

pub fn is_page(path: &Path) -> bool {
    let mut start = [0; DOCTYPE.len()];
    let mut begins_as_one = || {
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == DOCTYPE.as_bytes()
    };
    path.is_file() && (path.extension().is_some_and(|end| end == "html") || begins_as_one())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_told_from_the_others_by_its_shortest_end() {
        let all = ["/r/a/out", "/r/b/out", "/r/c", "/out"].map(PathBuf::from);
        let ends = all.each_ref().map(|path| distinct_end(path, &all));
        assert_eq!(ends, ["a/out", "b/out", "c", "/out"].map(PathBuf::from));
    }
}
