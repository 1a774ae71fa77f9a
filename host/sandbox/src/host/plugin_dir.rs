//! A plugin's own folder, with its limit on disk space.
//!
//! `cap-std` resolves every path inside the folder, so not even a link that someone else put there
//! leads out of it.

mod error;
pub mod open_files;
pub mod posix;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions};
use roundpen_core::config::Size;
use roundpen_core::folder::FolderGuard;

pub use self::error::FileError;
use self::open_files::OpenFiles;
use crate::budget::{ENTRY_COST, MAX_OPEN_FILES};
use crate::fault::{Fault, FaultKind};
use crate::profile::{Profile, lock};

const MAX_DEPTH: usize = 32;
/// Each file's sync waits for the disk, so with more files one sync of everything is quicker.
const MAX_SINGLE_SYNCS: usize = 64;
/// Where `replace` writes first.
const TEMPORARY_FILE: &str = ".roundpen-draft";

/// An instance's folder, which its streams share with it.
#[derive(Clone)]
pub struct SharedDir {
    dir: Arc<Mutex<PluginDir>>,
    profile: Arc<Profile>,
}

impl SharedDir {
    pub fn new(path: PathBuf, profile: &Arc<Profile>, guard: FolderGuard) -> Self {
        let dir = PluginDir::new(path, profile.budget.disk, guard);
        Self { dir: Arc::new(Mutex::new(dir)), profile: profile.clone() }
    }

    /// Does something with the file at `path`. Passing a limit is the outer error.
    pub fn with<T>(
        &self,
        path: &str,
        action: impl FnOnce(&mut PluginDir) -> Result<T, FileError>,
    ) -> Result<Result<T, FileError>, Fault> {
        let mut dir = lock(&self.dir);
        let result = action(&mut dir);
        let mut usage = self.profile.usage();
        usage.disk = usage.disk.max(dir.used());
        match result {
            Err(FileError::Full(size)) => {
                let did = format!("would have {size} of files after writing \"{path}\"");
                Err(Fault::limit(&did, "disk", dir.limit))
            }
            Err(FileError::TooManyOpen) => {
                let did = format!(
                    "has {MAX_OPEN_FILES} open files, which is the limit; close them after use"
                );
                Err(Fault::new(FaultKind::Limit, did))
            }
            result => Ok(result),
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        lock(&self.dir).sync()
    }
}

pub struct PluginDir {
    path: PathBuf,
    limit: Size,
    guard: FolderGuard,
    /// Opened on first use, so that a plugin without files leaves no folder.
    dir: Option<Dir>,
    used: u64,
    /// Files changed since the last [`PluginDir::sync`].
    unsynced: HashSet<PathBuf>,
    open: OpenFiles,
}

impl PluginDir {
    pub fn new(path: PathBuf, limit: Size, guard: FolderGuard) -> Self {
        let (unsynced, open) = Default::default();
        Self { path, limit, guard, dir: None, used: 0, unsynced, open }
    }

    /// What the folder holds, as the limit counts it.
    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn open(&mut self, path: &str) -> Result<File, FileError> {
        let path = file_path(path)?;
        Ok(open_plain(self.dir()?, &path)?)
    }

    pub fn append(&mut self, path: &str, content: &[u8]) -> Result<(), FileError> {
        let path = file_path(path)?;
        let is_new = self.length(&path)?.is_none();
        self.reserve(content.len() as u64 + if is_new { ENTRY_COST } else { 0 }, 0)?;
        if is_new {
            self.make_parents(&path)?;
        }
        let mut file =
            self.dir()?.open_with(&path, OpenOptions::new().append(true).create(true))?;
        self.unsynced.insert(path);
        Ok(file.write_all(content)?)
    }

    pub fn replace(&mut self, path: &str, content: &[u8]) -> Result<(), FileError> {
        let path = file_path(path)?;
        let freed = self.length(&path)?.map_or(0, |length| length + ENTRY_COST);
        self.reserve(content.len() as u64 + ENTRY_COST, freed)?;
        self.make_parents(&path)?;
        let dir = self.dir()?;
        let written = dir.create(TEMPORARY_FILE).and_then(|mut temporary| {
            temporary.write_all(content)?;
            dir.rename(TEMPORARY_FILE, dir, &path)
        });
        written.inspect_err(|_| drop(dir.remove_file(TEMPORARY_FILE)))?;
        self.unsynced.insert(path);
        Ok(())
    }

    pub fn truncate(&mut self, path: &str, length: u64) -> Result<(), FileError> {
        let path = file_path(path)?;
        if let Some(old) = self.length(&path)?.filter(|&old| old > length) {
            self.dir()?.open_with(&path, OpenOptions::new().write(true))?.set_len(length)?;
            self.used = self.used.saturating_sub(old - length);
            self.unsynced.insert(path);
        }
        Ok(())
    }

    pub fn rename(&mut self, source: &str, target: &str) -> Result<(), FileError> {
        let (source, target) = (file_path(source)?, file_path(target)?);
        self.length(&source)?.ok_or(io::Error::from(ErrorKind::NotFound))?;
        let replaced = self.length(&target)?.filter(|_| source != target);
        self.make_parents(&target)?;
        let dir = self.dir()?;
        dir.rename(&source, dir, &target)?;
        self.used = self.used.saturating_sub(replaced.map_or(0, |length| length + ENTRY_COST));
        self.open.follow_rename(&source, &target);
        self.unsynced.remove(&source);
        self.unsynced.insert(target);
        Ok(())
    }

    pub fn remove(&mut self, path: &str) -> Result<(), FileError> {
        let path = file_path(path)?;
        let dir = self.dir()?;
        let Some(metadata) = unless_missing(dir.symlink_metadata(&path))? else { return Ok(()) };
        let freed = if metadata.is_dir() {
            let held = disk_usage(&dir.open_dir(&path)?, false)?;
            dir.remove_dir_all(&path).map(|()| held)?
        } else {
            dir.remove_file(&path).map(|()| metadata.len())?
        };
        self.used = self.used.saturating_sub(freed + ENTRY_COST);
        self.unsynced.remove(&path);
        Ok(())
    }

    pub fn list(&mut self, path: &str) -> Result<Vec<String>, FileError> {
        let path = Path::new(".").join(checked_path(path)?);
        let mut names = Vec::new();
        for entry in unless_missing(self.dir()?.read_dir(&path))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if !(path == Path::new(".") && is_reserved(&name)) {
                names.push(if entry.file_type()?.is_dir() { name + "/" } else { name });
            }
        }
        names.sort();
        Ok(names)
    }

    pub fn size(&mut self, path: &str) -> Result<Option<u64>, FileError> {
        Ok(self.length(&file_path(path)?)?)
    }

    /// Makes the changed files durable, so that no saved state is ahead of them after a power cut.
    pub fn sync(&mut self) -> io::Result<()> {
        let Some(dir) = &self.dir else { return Ok(()) };
        if self.unsynced.len() > MAX_SINGLE_SYNCS {
            self.unsynced.clear();
            return Ok(rustix::fs::syncfs(File::open(&self.path)?)?);
        }
        for path in self.unsynced.drain() {
            if let Some(file) = unless_missing(dir.open(path))? {
                file.sync_data()?;
            }
        }
        Ok(())
    }

    fn dir(&mut self) -> io::Result<&Dir> {
        let dir = match self.dir.take() {
            Some(dir) => dir,
            None => {
                self.guard.check().map_err(io::Error::other)?;
                fs::create_dir_all(&self.path)?;
                let dir = Dir::open_ambient_dir(&self.path, ambient_authority())?;
                self.used = disk_usage(&dir, true)?;
                dir
            }
        };
        Ok(self.dir.insert(dir))
    }

    fn length(&mut self, path: &Path) -> io::Result<Option<u64>> {
        match unless_missing(self.dir()?.metadata(path))? {
            Some(metadata) if !metadata.is_file() => {
                Err(io::Error::other("it is not a plain file"))
            }
            metadata => Ok(metadata.map(|metadata| metadata.len())),
        }
    }

    fn make_parents(&mut self, path: &Path) -> Result<(), FileError> {
        let dir = self.dir()?;
        let parents = path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
        let missing: Vec<&Path> = parents.take_while(|parent| !dir.is_dir(parent)).collect();
        if let Some(innermost) = missing.first() {
            self.reserve(missing.len() as u64 * ENTRY_COST, 0)?;
            self.dir()?.create_dir_all(innermost)?;
        }
        Ok(())
    }

    fn reserve(&mut self, added: u64, freed: u64) -> Result<(), FileError> {
        self.check_room(added, freed)?;
        self.used = (self.used + added).saturating_sub(freed);
        Ok(())
    }

    fn check_room(&mut self, added: u64, freed: u64) -> Result<(), FileError> {
        let unlinked = self.open.unlinked_bytes();
        let after = |used: u64| (used + unlinked).saturating_add(added).saturating_sub(freed);
        if added > freed && after(self.used) > self.limit.0 {
            // Another program may have taken files away, as a dashboard does with its inbox.
            self.used = disk_usage(self.dir()?, true)?;
            if after(self.used) > self.limit.0 {
                return Err(FileError::Full(Size(after(self.used))));
            }
        }
        Ok(())
    }
}

/// Opens a file to read. A pipe would block for ever.
pub fn open_plain(dir: &Dir, path: &Path) -> io::Result<File> {
    if !dir.metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    Ok(dir.open(path)?.into_std())
}

/// The host's temporary file, and the other ranks' folders, which lie inside the main rank's.
fn is_reserved(name: &str) -> bool {
    name == TEMPORARY_FILE
        || name.strip_prefix("rank-").is_some_and(|rank| rank.parse::<u32>().is_ok())
}

/// Checks that `path` stays inside the folder and uses no reserved name.
fn checked_path(path: &str) -> Result<PathBuf, FileError> {
    let mut parts = Vec::new();
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => parts.push(name),
            Component::CurDir => {}
            _ => {
                let rule = "it leaves the plugin's folder; give a relative path without \"..\"";
                return Err(FileError::Path(rule));
            }
        }
    }
    if parts.len() > MAX_DEPTH {
        return Err(FileError::Path("it is nested too deeply"));
    }
    if parts.first().is_some_and(|name| is_reserved(&name.to_string_lossy())) {
        return Err(FileError::Path("the host keeps that name for itself, as it does each rank-N"));
    }
    Ok(parts.into_iter().collect())
}

fn file_path(path: &str) -> Result<PathBuf, FileError> {
    let path = checked_path(path)?;
    if path.as_os_str().is_empty() { Err(FileError::Path("it names no file")) } else { Ok(path) }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn disk_usage(dir: &Dir, is_top: bool) -> io::Result<u64> {
    let mut total = 0;
    for entry in dir.entries()? {
        let entry = entry?;
        if is_top && is_reserved(&entry.file_name().to_string_lossy()) {
            continue;
        }
        let Some(metadata) = unless_missing(entry.metadata())? else { continue };
        total += ENTRY_COST
            + if metadata.is_dir() {
                disk_usage(&entry.open_dir()?, false)?
            } else {
                metadata.len()
            };
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn folder(limit: u64) -> (tempfile::TempDir, PluginDir) {
        let root = tempfile::tempdir().unwrap();
        let folder = PluginDir::new(root.path().join("own"), Size(limit), FolderGuard::default());
        (root, folder)
    }

    #[test]
    fn no_path_and_no_link_leads_out() {
        let (root, mut folder) = folder(1 << 20);
        let outside = root.path().join("outside");
        fs::write(&outside, "kept").unwrap();
        folder.append("./a/b", b"x").unwrap();
        std::os::unix::fs::symlink(root.path(), root.path().join("own/link")).unwrap();
        let absolute = outside.to_str().unwrap();
        for path in ["../outside", "a/../../outside", absolute, "link/outside", "rank-1/a", ""] {
            assert!(folder.open(path).is_err(), "{path}");
            assert!(folder.append(path, b"x").is_err(), "{path}");
            assert!(folder.replace(path, b"x").is_err(), "{path}");
            assert!(folder.truncate(path, 0).is_err(), "{path}");
            assert!(folder.rename("a/b", path).is_err(), "{path}");
            assert!(folder.rename(path, "c").is_err(), "{path}");
            assert!(folder.remove(path).is_err(), "{path}");
        }
        assert_eq!(fs::read_to_string(outside).unwrap(), "kept");
    }

    #[test]
    fn the_running_count_equals_what_is_on_disk() {
        let (_root, mut folder) = folder(1 << 20);
        type Step = fn(&mut PluginDir) -> Result<(), FileError>;
        let steps: [Step; 10] = [
            |f| f.append("a/b/c", &[0; 100]),
            |f| f.append("a/b/c", &[0; 50]),
            |f| f.replace("d", &[0; 70]),
            |f| f.replace("d", &[0; 20]),
            |f| f.truncate("a/b/c", 10),
            |f| f.truncate("a/b/c", 1000),
            |f| f.rename("d", "d"),
            |f| f.rename("d", "a/b/c"),
            |f| f.rename("a/b/c", "e/f"),
            |f| f.remove("a"),
        ];
        for (number, step) in steps.iter().enumerate() {
            step(&mut folder).unwrap();
            assert_eq!(folder.used(), disk_usage(folder.dir().unwrap(), true).unwrap(), "{number}");
        }
        assert_eq!(folder.list("").unwrap(), ["e/"]);
        assert_eq!(folder.size("e/f").unwrap(), Some(20));
        folder.sync().unwrap();
        (0..=MAX_SINGLE_SYNCS).for_each(|name| folder.append(&name.to_string(), b"").unwrap());
        folder.sync().unwrap();
        assert!(folder.unsynced.is_empty());
    }

    #[test]
    fn the_limit_counts_empty_files_and_those_of_an_earlier_instance() {
        let (root, mut first) = folder(3 * ENTRY_COST);
        first.append("a", b"").unwrap();
        first.append("b", b"").unwrap();
        let mut second =
            PluginDir::new(root.path().join("own"), Size(3 * ENTRY_COST), FolderGuard::default());
        second.append("c", b"").unwrap();
        assert!(matches!(second.append("d", b""), Err(FileError::Full(_))));
        fs::remove_file(root.path().join("own/a")).unwrap();
        second.append("d", b"").unwrap();
    }
}
