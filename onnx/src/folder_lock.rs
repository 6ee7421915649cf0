//! A lock on a model's folder, so that two saves of several steps do not mix their files.
//!
//! Where a folder cannot be opened or locked, saves go on without one. The system ends the lock of a process that dies.

use std::fs::File;
use std::path::Path;

pub struct FolderLock(File);

#[cfg(not(windows))]
impl FolderLock {
    pub fn wait(model: &Path) -> Option<Self> {
        File::open(model.with_file_name(".")).ok().filter(|folder| folder.lock().is_ok()).map(Self)
    }

    pub fn if_free(model: &Path) -> Option<Self> {
        File::open(model.with_file_name(".")).ok().filter(|folder| folder.try_lock().is_ok()).map(Self)
    }
}

/// Windows locks no folder. There the lock is a file that only one can have open, and that goes when it is closed.
#[cfg(windows)]
impl FolderLock {
    pub fn wait(model: &Path) -> Option<Self> {
        const ERROR_SHARING_VIOLATION: i32 = 32;
        // Access is denied for a moment while the file is being removed, and for ever in a folder that is read-only.
        let mut other_errors = 0;
        while other_errors < 100 {
            match Self::open(model) {
                Ok(lock) => return Some(lock),
                Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION) => other_errors = 0,
                Err(_) => other_errors += 1,
            }
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        None
    }

    pub fn if_free(model: &Path) -> Option<Self> {
        Self::open(model).ok()
    }

    fn open(model: &Path) -> std::io::Result<Self> {
        use std::os::windows::fs::OpenOptionsExt;

        const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;
        let mut options = File::options();
        options.write(true).create(true).truncate(false).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
        options.open(model.with_file_name(".tilewright-lock")).map(Self)
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Closing the folder is not enough while a process that another thread has forked shares it.
        let _ = self.0.unlock();
    }
}
