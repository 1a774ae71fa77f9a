//! `wasi:filesystem`, in which `/` is the plugin's own folder, with the rules and limits of `files`.
//!
//! The bindings name wasmtime's own resource types. Every function that takes one is implemented
//! here, so the resource table can hold our own types under the same handles.

use std::fs::FileTimes;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cap_std::fs::{FileType, Metadata, MetadataExt};
use roundpen_core::plugin::Kind;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::clocks::wall_clock::Datetime;
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::p2::bindings::sync::filesystem::types::{
    self, Advice, DescriptorFlags, DescriptorStat, DescriptorType, DirectoryEntry,
    DirectoryEntryStream, MetadataHashValue, NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{DynInputStream, DynOutputStream, FsError, FsResult};

use super::file_streams::{FileReader, FileWriter, read_at};
use crate::host::Host;
use crate::host::plugin_dir::open_files::OpenFile;
use crate::host::plugin_dir::posix::{Access, Listing};
use crate::host::plugin_dir::{FileError, PluginDir};

type Handle = Resource<types::Descriptor>;

#[derive(Clone)]
enum Descriptor {
    /// A path alone, since a runtime asks for the top folder before `start` makes it.
    Folder(String),
    File(Arc<OpenFile>, DescriptorFlags),
}

fn retyped<T: 'static, U: 'static>(resource: &Resource<T>) -> Resource<U> {
    Resource::new_own(resource.rep())
}

impl Host {
    fn add_descriptor(&mut self, descriptor: Descriptor) -> FsResult<Handle> {
        Ok(retyped(&self.table.push(descriptor)?))
    }

    fn descriptor(&self, handle: &Handle) -> FsResult<Descriptor> {
        Ok(self.table.get::<Descriptor>(&retyped(handle))?.clone())
    }

    /// The file, if it was opened with `flags`.
    fn file(&self, handle: &Handle, flags: DescriptorFlags) -> FsResult<Arc<OpenFile>> {
        match self.descriptor(handle)? {
            Descriptor::File(open, opened_with) if opened_with.contains(flags) => Ok(open),
            Descriptor::File(..) => Err(ErrorCode::BadDescriptor.into()),
            Descriptor::Folder(_) => Err(ErrorCode::IsDirectory.into()),
        }
    }

    /// `path`, seen from a folder's descriptor, as a path in the plugin's folder.
    fn resolve(&self, handle: &Handle, path: &str) -> FsResult<String> {
        let Descriptor::Folder(base) = self.descriptor(handle)? else {
            return Err(ErrorCode::NotDirectory.into());
        };
        Ok(if path.starts_with('/') { path.to_owned() } else { normalized(&base, path) })
    }

    /// Like [`Host::with_dir`]. WASI has only error codes, so the message is kept for the call's
    /// error.
    fn with_path<T>(
        &mut self,
        verb: &str,
        path: &str,
        action: impl FnOnce(&mut PluginDir) -> Result<T, FileError>,
    ) -> FsResult<T> {
        let refusal = match &self.dir {
            None => self.why_unavailable("files"),
            Some(dir) => match dir.with(path, action).map_err(FsError::trap)? {
                Ok(value) => return Ok(value),
                Err(FileError::Path(rule)) => rule.to_owned(),
                Err(FileError::Io(error)) if error.kind() == ErrorKind::CrossesDevices => {
                    return Err(ErrorCode::CrossDevice.into());
                }
                Err(error) => return Err(std::io::Error::from(error).into()),
            },
        };
        let refusal = format!("cannot {verb} \"{path}\": {refusal}");
        // Runtimes look for files of their own accord, which is no fault of the plugin's.
        let refusal = if verb == "find" { refusal } else { self.logger.note_denial(refusal) };
        self.wasi.refusal = Some(refusal);
        Err(ErrorCode::Access.into())
    }

    fn metadata(&mut self, handle: &Handle) -> FsResult<Metadata> {
        match self.descriptor(handle)? {
            Descriptor::File(open, _) => Ok(Metadata::from_file(&open.file)?),
            Descriptor::Folder(_) => self.metadata_at(handle, ""),
        }
    }

    fn metadata_at(&mut self, handle: &Handle, path: &str) -> FsResult<Metadata> {
        let path = self.resolve(handle, path)?;
        self.with_path("find", &path, |dir| dir.metadata(&path))
    }
}

/// Joins two paths, and takes out each `..` that stays inside the plugin's folder.
fn normalized(base: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in base.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|&last| last != "..") => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

fn type_of(file_type: FileType) -> DescriptorType {
    match file_type {
        _ if file_type.is_dir() => DescriptorType::Directory,
        _ if file_type.is_file() => DescriptorType::RegularFile,
        _ => DescriptorType::Unknown,
    }
}

fn stat_of(metadata: &Metadata) -> DescriptorStat {
    let time = |seconds: i64, nanoseconds: i64| {
        Some(Datetime { seconds: seconds.try_into().ok()?, nanoseconds: nanoseconds as u32 })
    };
    DescriptorStat {
        type_: type_of(metadata.file_type()),
        link_count: metadata.nlink(),
        size: metadata.len(),
        data_access_timestamp: time(metadata.atime(), metadata.atime_nsec()),
        data_modification_timestamp: time(metadata.mtime(), metadata.mtime_nsec()),
        status_change_timestamp: time(metadata.ctime(), metadata.ctime_nsec()),
    }
}

fn hash_of(metadata: &Metadata) -> MetadataHashValue {
    MetadataHashValue { lower: metadata.ino(), upper: 0 }
}

fn time_of(timestamp: NewTimestamp) -> FsResult<Option<SystemTime>> {
    Ok(match timestamp {
        NewTimestamp::NoChange => None,
        NewTimestamp::Now => Some(SystemTime::now()),
        NewTimestamp::Timestamp(Datetime { seconds, nanoseconds }) => {
            let since = Duration::from_nanos(nanoseconds.into());
            let since = since.saturating_add(Duration::from_secs(seconds));
            Some(SystemTime::UNIX_EPOCH.checked_add(since).ok_or(ErrorCode::Overflow)?)
        }
    })
}

impl preopens::Host for Host {
    fn get_directories(&mut self) -> wasmtime::Result<Vec<(Handle, String)>> {
        if self.profile.kind == Kind::Scheduler {
            return Ok(Vec::new());
        }
        let top = self.table.push(Descriptor::Folder(String::new()))?;
        Ok(vec![(retyped(&top), "/".into())])
    }
}

impl types::Host for Host {
    fn convert_error_code(&mut self, error: FsError) -> wasmtime::Result<types::ErrorCode> {
        Ok(error.downcast()?.into())
    }

    fn filesystem_error_code(
        &mut self,
        error: Resource<wasmtime::Error>,
    ) -> wasmtime::Result<Option<types::ErrorCode>> {
        let error = self.table.get(&error)?.downcast_ref::<std::io::Error>();
        Ok(error.map(|error| ErrorCode::from(error).into()))
    }
}

impl types::HostDescriptor for Host {
    fn open_at(
        &mut self,
        handle: Handle,
        _: PathFlags,
        path: String,
        how: OpenFlags,
        flags: DescriptorFlags,
    ) -> FsResult<Handle> {
        let path = self.resolve(&handle, &path)?;
        let access = Access {
            write: flags.contains(DescriptorFlags::WRITE),
            create: how.contains(OpenFlags::CREATE),
            exclusive: how.contains(OpenFlags::EXCLUSIVE),
            truncate: how.contains(OpenFlags::TRUNCATE),
        };
        let changes = access.write || access.create || access.truncate;
        let verb = if changes { "write" } else { "find" };
        let found = self.with_path(verb, &path, |dir| match dir.metadata(&path) {
            Ok(metadata) if metadata.is_dir() => Ok(None),
            _ => dir.open_file(&path, access).map(Some),
        })?;
        match found {
            None if changes => Err(ErrorCode::IsDirectory.into()),
            None => self.add_descriptor(Descriptor::Folder(path)),
            Some(_) if how.contains(OpenFlags::DIRECTORY) => Err(ErrorCode::NotDirectory.into()),
            Some(open) => self.add_descriptor(Descriptor::File(open, flags)),
        }
    }

    fn drop(&mut self, handle: Handle) -> wasmtime::Result<()> {
        self.table.delete::<Descriptor>(retyped(&handle))?;
        Ok(())
    }

    fn read(&mut self, handle: Handle, length: u64, offset: u64) -> FsResult<(Vec<u8>, bool)> {
        let bytes = read_at(&*self.file(&handle, DescriptorFlags::READ)?, offset, length)?;
        let is_at_end = bytes.is_empty() && length > 0;
        Ok((bytes, is_at_end))
    }

    fn write(&mut self, handle: Handle, content: Vec<u8>, offset: u64) -> FsResult<u64> {
        let open = self.file(&handle, DescriptorFlags::WRITE)?;
        self.with_path("write", &open.path(), |dir| dir.write_at(&open, &content, Some(offset)))?;
        Ok(content.len() as u64)
    }

    fn read_via_stream(
        &mut self,
        handle: Handle,
        offset: u64,
    ) -> FsResult<Resource<DynInputStream>> {
        let open = self.file(&handle, DescriptorFlags::READ)?;
        Ok(self.table.push::<DynInputStream>(Box::new(FileReader { open, offset }))?)
    }

    fn write_via_stream(
        &mut self,
        handle: Handle,
        offset: u64,
    ) -> FsResult<Resource<DynOutputStream>> {
        writer(self, &handle, Some(offset))
    }

    fn append_via_stream(&mut self, handle: Handle) -> FsResult<Resource<DynOutputStream>> {
        writer(self, &handle, None)
    }

    fn set_size(&mut self, handle: Handle, size: u64) -> FsResult<()> {
        let open = self.file(&handle, DescriptorFlags::WRITE)?;
        self.with_path("write", &open.path(), |dir| dir.set_length(&open, size))
    }

    fn set_times(
        &mut self,
        handle: Handle,
        read: NewTimestamp,
        written: NewTimestamp,
    ) -> FsResult<()> {
        let Descriptor::File(open, _) = self.descriptor(&handle)? else { return Ok(()) };
        let times = time_of(read)?.into_iter().fold(FileTimes::new(), FileTimes::set_accessed);
        let times = time_of(written)?.into_iter().fold(times, FileTimes::set_modified);
        Ok(open.file.set_times(times)?)
    }

    fn set_times_at(
        &mut self,
        handle: Handle,
        follow: PathFlags,
        path: String,
        read: NewTimestamp,
        written: NewTimestamp,
    ) -> FsResult<()> {
        let found =
            self.open_at(handle, follow, path, OpenFlags::empty(), DescriptorFlags::READ)?;
        let result = self.set_times(retyped(&found), read, written);
        self.table.delete::<Descriptor>(retyped(&found))?;
        result
    }

    fn sync(&mut self, handle: Handle) -> FsResult<()> {
        self.sync_data(handle)
    }

    fn sync_data(&mut self, handle: Handle) -> FsResult<()> {
        match self.descriptor(&handle)? {
            Descriptor::File(open, _) => Ok(open.file.sync_data()?),
            Descriptor::Folder(_) => Ok(()),
        }
    }

    fn advise(&mut self, _: Handle, _: u64, _: u64, _: Advice) -> FsResult<()> {
        Ok(())
    }

    fn get_flags(&mut self, handle: Handle) -> FsResult<DescriptorFlags> {
        Ok(match self.descriptor(&handle)? {
            Descriptor::File(_, flags) => flags,
            Descriptor::Folder(_) => DescriptorFlags::READ | DescriptorFlags::MUTATE_DIRECTORY,
        })
    }

    fn get_type(&mut self, handle: Handle) -> FsResult<DescriptorType> {
        Ok(match self.descriptor(&handle)? {
            Descriptor::File(..) => DescriptorType::RegularFile,
            Descriptor::Folder(_) => DescriptorType::Directory,
        })
    }

    fn stat(&mut self, handle: Handle) -> FsResult<DescriptorStat> {
        Ok(stat_of(&self.metadata(&handle)?))
    }

    fn stat_at(&mut self, handle: Handle, _: PathFlags, path: String) -> FsResult<DescriptorStat> {
        Ok(stat_of(&self.metadata_at(&handle, &path)?))
    }

    fn metadata_hash(&mut self, handle: Handle) -> FsResult<MetadataHashValue> {
        Ok(hash_of(&self.metadata(&handle)?))
    }

    fn metadata_hash_at(
        &mut self,
        handle: Handle,
        _: PathFlags,
        path: String,
    ) -> FsResult<MetadataHashValue> {
        Ok(hash_of(&self.metadata_at(&handle, &path)?))
    }

    fn is_same_object(&mut self, left: Handle, right: Handle) -> wasmtime::Result<bool> {
        let [left, right] = [left, right].map(|one| self.metadata(&one).ok().map(|it| it.ino()));
        Ok(left.is_some() && left == right)
    }

    fn read_directory(&mut self, handle: Handle) -> FsResult<Resource<DirectoryEntryStream>> {
        let path = self.resolve(&handle, "")?;
        let listing = self.with_path("find", &path, |dir| dir.listing(&path))?;
        Ok(retyped(&self.table.push(listing)?))
    }

    fn create_directory_at(&mut self, handle: Handle, path: String) -> FsResult<()> {
        let path = self.resolve(&handle, &path)?;
        self.with_path("make", &path, |dir| dir.make_folder(&path))
    }

    fn remove_directory_at(&mut self, handle: Handle, path: String) -> FsResult<()> {
        let path = self.resolve(&handle, &path)?;
        self.with_path("remove", &path, |dir| dir.remove_empty_folder(&path))
    }

    fn unlink_file_at(&mut self, handle: Handle, path: String) -> FsResult<()> {
        let path = self.resolve(&handle, &path)?;
        self.with_path("remove", &path, |dir| dir.unlink(&path))
    }

    fn rename_at(
        &mut self,
        from: Handle,
        source: String,
        to: Handle,
        target: String,
    ) -> FsResult<()> {
        let (source, target) = (self.resolve(&from, &source)?, self.resolve(&to, &target)?);
        let verb = format!("rename \"{source}\" to");
        self.with_path(&verb, &target, |dir| dir.move_entry(&source, &target))
    }

    // Whoever reads the folder later would follow a link out of it.
    fn symlink_at(&mut self, _: Handle, _: String, path: String) -> FsResult<()> {
        self.with_path("make", &path, |_| {
            Err(FileError::Path("a plugin can make no link; copy the file"))
        })
    }

    fn link_at(
        &mut self,
        from: Handle,
        _: PathFlags,
        source: String,
        _: Handle,
        path: String,
    ) -> FsResult<()> {
        self.symlink_at(from, source, path)
    }

    fn readlink_at(&mut self, handle: Handle, path: String) -> FsResult<String> {
        self.metadata_at(&handle, &path)?;
        Err(ErrorCode::Invalid.into())
    }
}

fn writer(
    host: &mut Host,
    handle: &Handle,
    offset: Option<u64>,
) -> FsResult<Resource<DynOutputStream>> {
    let open = host.file(handle, DescriptorFlags::WRITE)?;
    let dir = host.dir.clone().ok_or(ErrorCode::BadDescriptor)?;
    Ok(host.table.push::<DynOutputStream>(Box::new(FileWriter { dir, open, offset }))?)
}

impl types::HostDirectoryEntryStream for Host {
    fn read_directory_entry(
        &mut self,
        listing: Resource<DirectoryEntryStream>,
    ) -> FsResult<Option<DirectoryEntry>> {
        let entry = self.table.get_mut::<Listing>(&retyped(&listing))?.next_entry()?;
        Ok(entry.map(|(name, file_type)| DirectoryEntry { name, type_: type_of(file_type) }))
    }

    fn drop(&mut self, listing: Resource<DirectoryEntryStream>) -> wasmtime::Result<()> {
        self.table.delete::<Listing>(retyped(&listing))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::normalized;

    #[test]
    fn only_a_path_that_leaves_the_folder_keeps_its_dots() {
        for (base, path, joined) in [
            ("", "./a//b/", "a/b"),
            ("a/b", "../c", "a/c"),
            ("a", "..", ""),
            ("a", "../../..", "../.."),
        ] {
            assert_eq!(normalized(base, path), joined);
        }
    }
}
