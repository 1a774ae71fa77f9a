//! The folder as WASI sees it: files that stay open, and operations that make no missing folder.

use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use cap_std::fs::{FileType, Metadata, OpenOptions, ReadDir};
use rustix::io::Errno;

use super::open_files::{OpenFile, renamed};
use super::{FileError, PluginDir, checked_path, file_path, is_reserved, unless_missing};
use crate::budget::ENTRY_COST;
use crate::profile::lock;

/// How to open a file.
#[derive(Clone, Copy, Default)]
pub struct Access {
    pub write: bool,
    pub create: bool,
    pub exclusive: bool,
    pub truncate: bool,
}

/// The entries of a folder, read as they are asked for.
pub struct Listing {
    entries: ReadDir,
    is_top: bool,
    /// A listing holds a descriptor of the host's, so it counts as an open file.
    _counted: Arc<OpenFile>,
}

impl Listing {
    pub fn next_entry(&mut self) -> io::Result<Option<(String, FileType)>> {
        while let Some(entry) = self.entries.next().transpose()? {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !(self.is_top && is_reserved(&name)) {
                return Ok(Some((name, entry.file_type()?)));
            }
        }
        Ok(None)
    }
}

impl PluginDir {
    pub fn metadata(&mut self, path: &str) -> Result<Metadata, FileError> {
        let path = Path::new(".").join(checked_path(path)?);
        Ok(self.dir()?.metadata(path)?)
    }

    pub fn open_file(&mut self, path: &str, access: Access) -> Result<Arc<OpenFile>, FileError> {
        let path = file_path(path)?;
        let old_length = self.length(&path)?;
        let is_new = old_length.is_none() && access.create;
        if is_new {
            self.check_room(ENTRY_COST, 0)?;
        }
        let mut options = OpenOptions::new();
        options.read(true).write(access.write || access.create || access.truncate);
        options.create(access.create).create_new(access.create && access.exclusive);
        let file = self.dir()?.open_with(&path, options.truncate(access.truncate))?.into_std();
        if is_new {
            self.used += ENTRY_COST;
        } else if access.truncate {
            self.used = self.used.saturating_sub(old_length.unwrap_or(0));
        }
        if is_new || access.truncate {
            self.unsynced.insert(path.clone());
        }
        self.open.add(file, path)
    }

    /// Writes at `offset` or, without one, at the end.
    pub fn write_at(
        &mut self,
        open: &OpenFile,
        content: &[u8],
        offset: Option<u64>,
    ) -> Result<(), FileError> {
        let length = open.file.metadata()?.len();
        let offset = offset.unwrap_or(length);
        if !content.is_empty() {
            self.count_length(open, length.max(offset.saturating_add(content.len() as u64)))?;
        }
        Ok(open.file.write_all_at(content, offset)?)
    }

    pub fn set_length(&mut self, open: &OpenFile, length: u64) -> Result<(), FileError> {
        self.count_length(open, length)?;
        Ok(open.file.set_len(length)?)
    }

    pub fn listing(&mut self, path: &str) -> Result<Listing, FileError> {
        let path = checked_path(path)?;
        let is_top = path.as_os_str().is_empty();
        let folder = self.dir()?.open_dir(Path::new(".").join(&path))?;
        let entries = folder.entries()?;
        Ok(Listing { entries, is_top, _counted: self.open.add(folder.into_std_file(), path)? })
    }

    pub fn make_folder(&mut self, path: &str) -> Result<(), FileError> {
        let path = Path::new(".").join(checked_path(path)?);
        if self.dir()?.exists(&path) {
            Err(io::Error::from(Errno::EXIST))?;
        }
        self.check_room(ENTRY_COST, 0)?;
        self.dir()?.create_dir(path)?;
        self.used += ENTRY_COST;
        Ok(())
    }

    pub fn remove_empty_folder(&mut self, path: &str) -> Result<(), FileError> {
        let path = file_path(path)?;
        self.dir()?.remove_dir(path)?;
        self.used = self.used.saturating_sub(ENTRY_COST);
        Ok(())
    }

    pub fn unlink(&mut self, path: &str) -> Result<(), FileError> {
        if self.metadata(path)?.is_dir() {
            Err(io::Error::from(Errno::ISDIR))?;
        }
        self.remove(path)
    }

    /// Moves a file or a folder.
    pub fn move_entry(&mut self, source: &str, target: &str) -> Result<(), FileError> {
        let (source, target) = (file_path(source)?, file_path(target)?);
        let dir = self.dir()?;
        // That could nest folders beyond the limit. Libraries answer this error by copying.
        if dir.is_dir(&source) && target.components().count() > source.components().count() {
            Err(io::Error::from(Errno::XDEV))?;
        }
        let replaced = unless_missing(dir.symlink_metadata(&target))?.filter(|_| source != target);
        dir.rename(&source, dir, &target)?;
        let freed = replaced
            .map(|metadata| ENTRY_COST + if metadata.is_dir() { 0 } else { metadata.len() });
        self.used = self.used.saturating_sub(freed.unwrap_or(0));
        self.unsynced = self.unsynced.iter().map(|path| renamed(path, &source, &target)).collect();
        self.open.follow_rename(&source, &target);
        Ok(())
    }

    /// Counts the length that an open file is about to have.
    fn count_length(&mut self, open: &OpenFile, length: u64) -> Result<(), FileError> {
        let metadata = open.file.metadata()?;
        if metadata.nlink() == 0 {
            return self.check_room(length, metadata.len());
        }
        self.unsynced.insert(lock(&open.path).clone());
        self.reserve(length, metadata.len())
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::super::disk_usage;
    use super::super::tests::folder;
    use super::*;

    const CREATE: Access = Access { write: true, create: true, exclusive: false, truncate: true };

    #[test]
    fn the_running_count_equals_what_is_on_disk() {
        let (_root, mut folder) = folder(1 << 20);
        folder.make_folder("a").unwrap();
        let open = folder.open_file("a/b", CREATE).unwrap();
        type Step<'a> = &'a dyn Fn(&mut PluginDir) -> Result<(), FileError>;
        let steps: [Step; 12] = [
            &|f| f.write_at(&open, &[0; 100], None),
            &|f| f.write_at(&open, &[0; 100], Some(50)),
            &|f| f.write_at(&open, &[], Some(9000)),
            &|f| f.set_length(&open, 5000),
            &|f| f.set_length(&open, 10),
            &|f| f.append("c", &[0; 30]),
            &|f| f.open_file("c", CREATE).map(drop),
            &|f| f.open_file("missing/d", CREATE).map(drop).or(Ok(())),
            &|f| f.move_entry("a", "e"),
            &|f| f.move_entry("e/b", "c"),
            &|f| f.remove_empty_folder("e"),
            &|f| f.write_at(&open, &[0; 7], None),
        ];
        for (number, step) in steps.iter().enumerate() {
            step(&mut folder).unwrap();
            assert_eq!(folder.used(), disk_usage(folder.dir().unwrap(), true).unwrap(), "{number}");
        }
        assert_eq!(folder.size("c").unwrap(), Some(17));
        assert_eq!(folder.unsynced, [PathBuf::from("c")].into());
    }

    #[test]
    fn a_removed_file_counts_until_it_is_closed() {
        let (_root, mut folder) = folder(3 * ENTRY_COST);
        let open = folder.open_file("a", CREATE).unwrap();
        folder.unlink("a").unwrap();
        folder.write_at(&open, &[0; 2 * ENTRY_COST as usize], None).unwrap();
        assert!(matches!(folder.write_at(&open, b"x", None), Err(FileError::Full(_))));
        assert!(matches!(folder.set_length(&open, u64::MAX), Err(FileError::Full(_))));
        assert!(matches!(folder.append("b", b""), Err(FileError::Full(_))));
        drop(open);
        folder.append("b", b"").unwrap();
    }

    #[test]
    fn no_path_and_no_link_leads_out() {
        let (root, mut folder) = folder(1 << 20);
        std::fs::write(root.path().join("outside"), "kept").unwrap();
        folder.append("a", b"x").unwrap();
        std::os::unix::fs::symlink(root.path(), root.path().join("own/link")).unwrap();
        for path in ["../outside", "link/outside", "link/new", "rank-1"] {
            assert!(folder.metadata(path).is_err(), "{path}");
            assert!(folder.open_file(path, CREATE).is_err(), "{path}");
            assert!(folder.listing(path).is_err(), "{path}");
            assert!(folder.make_folder(path).is_err(), "{path}");
            assert!(folder.unlink(path).is_err(), "{path}");
            assert!(folder.move_entry("a", path).is_err(), "{path}");
            assert!(folder.move_entry(path, "b").is_err(), "{path}");
        }
        assert_eq!(std::fs::read_to_string(root.path().join("outside")).unwrap(), "kept");
    }
}
