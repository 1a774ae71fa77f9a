//! The `files` interface, on the plugin's [`Folder`].

use std::fs::File;

use super::folder::{Trouble, bytes_in_range, read_range};
use super::{Answer, Folder, Host};
use crate::Fault;
use crate::bindings::files;

impl Host {
    /// Does something with the file at `path`; `verb` says what, for the error.
    pub(super) fn with_folder<T>(
        &mut self,
        verb: &str,
        path: &str,
        action: impl FnOnce(&mut Folder) -> Result<T, Trouble>,
    ) -> Answer<T> {
        let Some(folder) = &mut self.folder else { return Ok(Err(self.not_now("files"))) };
        let result = action(folder);
        {
            let mut usage = self.profile.usage();
            usage.disk = usage.disk.max(folder.used());
        }
        Ok(match result {
            Ok(value) => Ok(value),
            Err(Trouble::Io(error)) => Err(format!("cannot {verb} \"{path}\": {error}")),
            Err(Trouble::Path(rule)) => {
                Err(self.voice.note_denial(format!("cannot {verb} \"{path}\": {rule}")))
            }
            Err(Trouble::Full(size)) => {
                let did = format!("would have {size} of files after writing \"{path}\"");
                Err(Fault::limit(&did, "disk", self.profile.budget.disk))?
            }
        })
    }

    /// Up to `length` bytes from `offset`.
    pub(super) fn read_part(
        &self,
        file: &File,
        offset: u64,
        length: u64,
    ) -> Result<Vec<u8>, String> {
        let length = bytes_in_range(file, offset, length).map_err(|error| error.to_string())?;
        self.check_transfer(length)?;
        read_range(file, offset, length).map_err(|error| error.to_string())
    }
}

impl files::Host for Host {
    fn read(&mut self, path: String, offset: u64, length: u64) -> Answer<Vec<u8>> {
        Ok(self.with_folder("read", &path, |folder| folder.open(&path))?.and_then(|file| {
            let part = self.read_part(&file, offset, length);
            part.map_err(|error| format!("cannot read \"{path}\": {error}"))
        }))
    }

    fn append(&mut self, path: String, content: Vec<u8>) -> Answer<()> {
        self.with_folder("write", &path, |folder| folder.append(&path, &content))
    }

    fn replace(&mut self, path: String, content: Vec<u8>) -> Answer<()> {
        self.with_folder("write", &path, |folder| folder.replace(&path, &content))
    }

    fn truncate(&mut self, path: String, length: u64) -> Answer<()> {
        self.with_folder("truncate", &path, |folder| folder.truncate(&path, length))
    }

    fn rename(&mut self, source: String, target: String) -> Answer<()> {
        let verb = format!("rename \"{source}\" to");
        self.with_folder(&verb, &target, |folder| folder.rename(&source, &target))
    }

    fn remove(&mut self, path: String) -> Answer<()> {
        self.with_folder("remove", &path, |folder| folder.remove(&path))
    }

    fn list_folder(&mut self, path: String) -> Answer<Vec<String>> {
        self.with_folder("list", &path, |folder| folder.list(&path))
    }

    fn size(&mut self, path: String) -> Answer<Option<u64>> {
        self.with_folder("measure", &path, |folder| folder.size(&path))
    }
}
