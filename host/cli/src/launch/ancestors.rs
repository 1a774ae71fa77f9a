//! What `/proc` says of the processes above this one, where a launcher's variables do not say enough.

use std::fs;

/// A few fields of `/proc/PID/stat`.
pub(super) struct Process {
    pub id: u32,
    pub name: String,
    parent: u32,
    /// Its process group, or 0 if that began outside this container.
    pub group: u32,
    pub session: u32,
}

impl Process {
    pub fn current() -> Option<Self> {
        Self::find(std::process::id())
    }

    pub fn find(id: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let mut numbers = rest.split_whitespace().skip(1).map(str::parse);
        let mut next = || numbers.next()?.ok();
        Some(Self { id, name: name.into(), parent: next()?, group: next()?, session: next()? })
    }

    pub fn parent(&self) -> Option<Self> {
        Self::find(self.parent)
    }

    /// The argument that follows `flag` on its command line.
    pub fn argument_after(&self, flag: &str) -> Option<String> {
        let line = fs::read(format!("/proc/{}/cmdline", self.id)).ok()?;
        let line = String::from_utf8_lossy(&line);
        line.split('\0').skip_while(|&argument| argument != flag).nth(1).map(str::to_owned)
    }
}

/// This process's parent, its parent's parent, and so on.
pub(super) fn ancestors() -> impl Iterator<Item = Process> {
    std::iter::successors(Process::current(), Process::parent).skip(1)
}
