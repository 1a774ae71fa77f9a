//! The body of a request on its way out.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

/// Bytes in memory, a file that is streamed, or several of those in a row.
pub enum Content {
    Bytes(Vec<u8>),
    /// With its length when it was opened.
    File(File, u64),
    Parts(Vec<Content>),
}

impl Content {
    pub fn of_file(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self::File(file, length))
    }

    pub fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, length) => *length,
            Self::Parts(parts) => parts.iter().map(Self::length).sum(),
        }
    }

    /// Reads it from its start.
    pub fn reader(&self) -> Box<dyn Read + '_> {
        match self {
            Self::Bytes(bytes) => Box::new(bytes.as_slice()),
            Self::File(file, length) => Box::new(FileReader { file, offset: 0, length: *length }),
            Self::Parts(parts) => {
                Box::new(PartsReader { current: Box::new(io::empty()), rest: parts.iter() })
            }
        }
    }
}

struct FileReader<'a> {
    file: &'a File,
    offset: u64,
    length: u64,
}

impl Read for FileReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.length - self.offset).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..count], self.offset).map_err(|error| {
            io::Error::other(format!("the file to send has shrunk or cannot be read: {error}"))
        })?;
        self.offset += count as u64;
        Ok(count)
    }
}

struct PartsReader<'a> {
    current: Box<dyn Read + 'a>,
    rest: std::slice::Iter<'a, Content>,
}

impl Read for PartsReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let Some(next) = self.rest.next() else { return Ok(0) };
            self.current = next.reader();
        }
    }
}
