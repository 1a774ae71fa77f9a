//! The `files` interface.

use crate::bindings::files;
use crate::host::{Answer, Host};

impl files::Host for Host {
    fn read(&mut self, path: String, offset: u64, length: u64) -> Answer<Vec<u8>> {
        Ok(self.with_dir("read", &path, |folder| folder.open(&path))?.and_then(|file| {
            let part = self.read_part(&file, offset, length);
            part.map_err(|error| format!("cannot read \"{path}\": {error}"))
        }))
    }

    fn append(&mut self, path: String, content: Vec<u8>) -> Answer<()> {
        self.with_dir("write", &path, |folder| folder.append(&path, &content))
    }

    fn replace(&mut self, path: String, content: Vec<u8>) -> Answer<()> {
        self.with_dir("write", &path, |folder| folder.replace(&path, &content))
    }

    fn truncate(&mut self, path: String, length: u64) -> Answer<()> {
        self.with_dir("truncate", &path, |folder| folder.truncate(&path, length))
    }

    fn rename(&mut self, source: String, target: String) -> Answer<()> {
        let verb = format!("rename \"{source}\" to");
        self.with_dir(&verb, &target, |folder| folder.rename(&source, &target))
    }

    fn remove(&mut self, path: String) -> Answer<()> {
        self.with_dir("remove", &path, |folder| folder.remove(&path))
    }

    fn list_folder(&mut self, path: String) -> Answer<Vec<String>> {
        self.with_dir("list", &path, |folder| folder.list(&path))
    }

    fn size(&mut self, path: String) -> Answer<Option<u64>> {
        self.with_dir("measure", &path, |folder| folder.size(&path))
    }
}
