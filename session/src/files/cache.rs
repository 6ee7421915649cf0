//! Executables in a folder, by a hash of all that decides them.
//!
//! Entries appear in one step and are checked when read, so processes need no lock.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tilewright_compiler::{self as compiler, BUILD, Graph, Settings};
use tilewright_runtime::{Error, ErrorKind, Result};

use super::container;
use crate::files;

const EXTENSION: &str = ".tilewright-cache";

fn warn(error: Error) {
    eprintln!("tilewright: warning: {error}");
}

/// A folder of executables.
#[derive(Clone, Debug)]
pub(crate) struct Cache {
    folder: PathBuf,
    max_bytes: u64,
    /// Only `new` names the function, and both are `inline`. So the code that serialises executables is compiled only
    /// into programs that ask for a cache.
    fetch: fn(&Self, &Graph, &Settings, Compile<'_>) -> Result<compiler::Compiled>,
}

type Compile<'a> = &'a mut dyn FnMut() -> Result<compiler::Compiled>;

impl Cache {
    #[inline]
    pub fn new(folder: PathBuf, max_bytes: u64) -> Self {
        Self { folder, max_bytes, fetch }
    }

    /// The cached executable, or else that of `compile`, which it then keeps. Trouble with the cache is only a warning.
    pub fn fetch(&self, graph: &Graph, settings: &Settings, compile: Compile<'_>) -> Result<compiler::Compiled> {
        (self.fetch)(self, graph, settings, compile)
    }
}

#[inline]
fn fetch(cache: &Cache, graph: &Graph, settings: &Settings, compile: Compile<'_>) -> Result<compiler::Compiled> {
    let Cache { folder, max_bytes, .. } = cache;
    let (portable, contents) = graph.portable()?;
    // Rules read constants, so an executable depends on those. It never depends on the contents of a variable.
    let constants = contents.iter().filter(|(value, _)| !graph.is_variable(**value));
    let key = match serde_json::to_vec(&(BUILD, settings, portable)) {
        Ok(text) => {
            constants.fold(blake3::Hasher::new().update(&text), |key, (_, bytes)| key.update(&bytes.key())).finalize()
        }
        Err(error) => {
            warn(Error::new(ErrorKind::Graph, format!("the graph is not cached, since {error}")));
            return compile();
        }
    };
    let path = folder.join(format!("{key}{EXTENSION}"));
    if let Ok(mut file) = File::open(&path) {
        let decoded = container::read(&mut file).and_then(|sections| {
            let code = match &sections[..] {
                [stored_key, code] if key == stored_key[..] => compiler::Compiled::decode(code, graph),
                _ => None,
            };
            code.ok_or_else(|| Error::new(ErrorKind::File, "it is not this graph's executable"))
        });
        match decoded {
            Ok(code) => {
                // This marks the entry as recently used. It fails in a read-only folder, whose entries still serve.
                // Windows sets the time only of a file that is open for writing.
                let _ = File::options().write(true).open(&path).and_then(|file| file.set_modified(SystemTime::now()));
                return Ok(code);
            }
            Err(error) => {
                warn(error.about(format_args!("compiling again, in place of the cache entry {}", path.display())))
            }
        }
    }
    let code = compile()?;
    if let Some(bytes) = code.encode() {
        let sections = [key.as_slice().into(), bytes.into()];
        files::replace_file(&path, |writer| container::write(writer, &sections)).unwrap_or_else(warn);
        evict(folder, *max_bytes);
    }
    Ok(code)
}

/// Removes the least recently used entries. Other files stay.
fn evict(folder: &Path, max_bytes: u64) {
    struct Entry {
        last_used: Option<SystemTime>,
        bytes: u64,
        path: PathBuf,
    }

    let Ok(files) = folder.read_dir() else { return };
    let mut entries = Vec::new();
    for file in files.flatten() {
        if file.file_name().to_string_lossy().contains(EXTENSION)
            && let Ok(metadata) = file.metadata()
        {
            entries.push(Entry { last_used: metadata.modified().ok(), bytes: metadata.len(), path: file.path() });
        }
    }
    entries.sort_by_key(|entry| entry.last_used);
    let mut total: u64 = entries.iter().map(|entry| entry.bytes).sum();
    for entry in entries {
        if total <= max_bytes {
            break;
        }
        // Another process may have removed it first.
        let _ = fs::remove_file(entry.path);
        total -= entry.bytes;
    }
}
