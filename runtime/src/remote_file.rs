//! A remote buffer that is kept in a file.
//!
//! The file is read and written with system calls, and never mapped. Any code may write or shorten a file at any
//! time, which under a mapping would change the bytes behind a reference, or kill the process with SIGBUS.

use std::fs::{File, TryLockError};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// A file of a fixed length.
#[derive(Debug)]
pub struct RemoteFile {
    /// It is locked for as long as it is open.
    file: File,
    path: PathBuf,
    bytes: u64,
    /// Whether it had contents before it was opened.
    pub is_kept: bool,
}

impl RemoteFile {
    /// Opens a file of so many bytes. One that is missing or empty is filled with zeros.
    pub fn open(path: &Path, bytes: usize) -> io::Result<Self> {
        let bytes = bytes as u64;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another session has it open"),
            TryLockError::Error(error) => error,
        })?;
        let length = file.metadata()?.len();
        if length != 0 && length != bytes {
            return Err(wrong_length(length, bytes));
        }
        // A full disk should stop the session now, and not in the middle of a run.
        reserve(&file, bytes).inspect_err(|_| _ = file.set_len(length))?;
        Ok(Self { file, path: path.into(), bytes, is_kept: length != 0 })
    }

    /// Fills `target` with the bytes from `offset` on.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result {
        let outcome = self.file.read_exact_at(target, offset as u64);
        // A wrong length explains a failure better than "unexpected end of file" does.
        outcome.or_else(|error| self.check_length().and(Err(error))).map_err(|error| self.failure("read", error))
    }

    /// Replaces the bytes from `offset` on.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result {
        // A write would lengthen a shortened file again, and the entries that were lost would then read as zeros.
        let outcome = self.check_length().and_then(|()| self.file.write_all_at(source, offset as u64));
        outcome.map_err(|error| self.failure("write", error))
    }

    fn check_length(&self) -> io::Result<()> {
        match self.file.metadata()?.len() {
            length if length == self.bytes => Ok(()),
            length => Err(wrong_length(length, self.bytes)),
        }
    }

    fn failure(&self, verb: &str, error: io::Error) -> Error {
        Error::from(error).about(format_args!("cannot {verb} {}", self.path.display()))
    }
}

fn wrong_length(length: u64, bytes: u64) -> io::Error {
    io::Error::other(format!("it has {length} bytes, but the buffer has {bytes}"))
}

fn reserve(file: &File, bytes: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, bytes) {
        Ok(()) | Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::INVAL) => {}
        Err(error) => return Err(error.into()),
    }
    file.set_len(bytes)
}

/// Unix's reads and writes at an offset, for other systems. The lock keeps a seek and its transfer together.
#[cfg(not(unix))]
trait FileExt {
    fn at(&self, offset: u64, transfer: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()>;

    fn read_exact_at(&self, target: &mut [u8], offset: u64) -> io::Result<()> {
        self.at(offset, |mut file| io::Read::read_exact(&mut file, target))
    }

    fn write_all_at(&self, source: &[u8], offset: u64) -> io::Result<()> {
        self.at(offset, |mut file| io::Write::write_all(&mut file, source))
    }
}

#[cfg(not(unix))]
impl FileExt for File {
    fn at(&self, offset: u64, transfer: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        static CURSOR: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _guard = CURSOR.lock();
        io::Seek::seek(&mut &*self, io::SeekFrom::Start(offset))?;
        transfer(self)
    }
}
