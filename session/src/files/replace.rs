//! Replacing a file in one step: a temporary file is written beside it, and then renamed.
//!
//! A writer holds a lock on its temporary file until the rename. The system releases the locks of a process that dies,
//! so a temporary file that can be locked is abandoned, and any later writer may remove it. Windows' locks would
//! keep readers out of the renamed file, so there it is enough that the writer has the file open.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tempfile::{Builder, NamedTempFile};
use tilewright_runtime::{Error, Result};

/// A temporary name leaves out the target's, which may already be as long as the file system allows.
const TEMPORARY_PREFIX: &str = ".tilewright-";
const TEMPORARY_SUFFIX: &str = ".tmp";
const RANDOM_CHARACTERS: usize = 12;
/// A save looks at so many of a folder's entries on average, or filling a large folder would take quadratic time.
const ENTRIES_PER_SAVE: usize = 256;

/// Replaces the file at `path` with what `fill` writes, in one step: after a failure or a crash the old file is whole.
///
/// Missing folders are made, links are followed, and the old file's permissions are kept. A pipe or a device is written
/// directly. Temporary files that killed processes left in the same folder are removed.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// let path = folder.path().join("results/loss.txt");
/// tilewright::replace_file(&path, |writer| Ok(writeln!(writer, "0.25")?))?;
/// assert_eq!(std::fs::read_to_string(&path)?, "0.25\n");
/// # Ok::<(), tilewright::Error>(())
/// ```
pub fn replace_file(path: impl AsRef<Path>, fill: impl FnOnce(&mut dyn Write) -> Result) -> Result {
    let path = path.as_ref();
    replace(path, Box::new(fill)).map_err(|error| error.about(format_args!("cannot write {}", path.display())))
}

type Fill<'a> = Box<dyn FnOnce(&mut dyn Write) -> Result + 'a>;

fn replace(path: &Path, fill: Fill<'_>) -> Result {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // Renaming would replace a pipe or a device, and not write to it.
        return write_buffered(&File::create(path)?, fill);
    }
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = target.parent().ok_or(io::Error::from(io::ErrorKind::IsADirectory))?;
    fs::create_dir_all(folder)
        .map_err(|error| Error::from(error).about(format_args!("cannot make the folder {}", folder.display())))?;
    // This comes first, since the abandoned files may be what fills the disk.
    remove_abandoned(folder);

    let mut temporary = locked_temporary(folder)?;
    if let Some(old) = old {
        temporary.as_file().set_permissions(old.permissions())?;
    }
    write_buffered(temporary.as_file(), fill)?;
    temporary.as_file().sync_all()?;
    rename(temporary.path(), &target)?;
    temporary.disable_cleanup(true);
    // Not every system can flush a folder, and the file is whole either way.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// On Windows, a reader of the old file, such as a virus scanner, may keep it from being replaced until it has closed it.
/// `persist` would fail even for the readers that allow it.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    const PAUSE: Duration = Duration::from_millis(5);
    const RETRIES: usize = if cfg!(windows) { 400 } else { 0 };
    const ERROR_SHARING_VIOLATION: i32 = 32;
    let is_held = |error: &io::Error| {
        error.kind() == io::ErrorKind::PermissionDenied || error.raw_os_error() == Some(ERROR_SHARING_VIOLATION)
    };
    let mut outcome = fs::rename(from, to);
    let mut retries = RETRIES;
    while retries > 0 && outcome.as_ref().is_err_and(is_held) {
        retries -= 1;
        std::thread::sleep(PAUSE);
        outcome = fs::rename(from, to);
    }
    outcome
}

fn write_buffered(file: &File, fill: Fill<'_>) -> Result {
    let mut writer = BufWriter::new(file);
    fill(&mut writer)?;
    Ok(writer.flush()?)
}

fn locked_temporary(folder: &Path) -> io::Result<NamedTempFile> {
    let mut builder = Builder::new();
    builder.prefix(TEMPORARY_PREFIX).rand_bytes(RANDOM_CHARACTERS).suffix(TEMPORARY_SUFFIX);
    loop {
        // `create_new` gives the permissions of an ordinary new file, where the builder's own are private.
        let temporary = builder.make_in(folder, |path| File::create_new(path))?;
        // On a file system without locks, no other writer can lock the file either, so none removes it.
        #[cfg(not(windows))]
        let _ = temporary.as_file().lock();
        // Between its creation and the lock, another writer may have taken it for abandoned.
        if temporary.path().try_exists()? {
            return Ok(temporary);
        }
    }
}

fn is_temporary_name(name: &str) -> bool {
    let random = name.strip_prefix(TEMPORARY_PREFIX).and_then(|rest| rest.strip_suffix(TEMPORARY_SUFFIX));
    random.is_some_and(|random| random.len() == RANDOM_CHARACTERS)
}

/// A file that cannot be removed, such as another user's, is no reason for a save to fail.
fn remove_abandoned(folder: &Path) {
    /// The folder that was searched last, and how many more saves to it need not search it.
    static RESPITE: Mutex<Option<(PathBuf, usize)>> = Mutex::new(None);
    let mut respite = RESPITE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, saves @ 1..)) = respite.as_mut().filter(|(last, _)| last == folder) {
        *saves -= 1;
        return;
    }
    let Ok(entries) = folder.read_dir() else { return };
    let entries = Vec::from_iter(entries.flatten());
    *respite = Some((folder.into(), entries.len() / ENTRIES_PER_SAVE));
    for entry in entries {
        let is_temporary = entry.file_name().to_str().is_some_and(is_temporary_name);
        if is_temporary
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Some(_held) = open_if_abandoned(&entry.path())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(not(windows))]
fn open_if_abandoned(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|file| file.try_lock_shared().is_ok())
}

#[cfg(windows)]
fn open_if_abandoned(path: &Path) -> Option<File> {
    /// Sharing nothing else fails while a writer has the file open.
    const FILE_SHARE_DELETE: u32 = 4;
    std::os::windows::fs::OpenOptionsExt::share_mode(File::options().read(true), FILE_SHARE_DELETE).open(path).ok()
}
