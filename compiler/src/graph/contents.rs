//! The process's one copy of each weight.
//!
//! [`Contents`] are found by a [`Key`]: a hash of their bytes, or of the work that computes them from other contents.
//! The store holds them weakly, so they last as long as some graph or plan does.
//!
//! Packing a weight only moves its elements. So once it is packed, the weight lets go of its own bytes and remembers
//! where they went. Whoever still needs them, to save them or to pack them for another kernel, gets them rebuilt.

use std::ops::Deref;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::{fmt, mem};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize, ser::Error as _};
use tilewright_runtime::{Blob, Result};

use super::Move;

/// A BLAKE3 hash.
pub type Key = [u8; blake3::OUT_LEN];

/// Fewer bytes than this are not worth letting go of.
const SMALL_BYTES: usize = 1024;
/// Up to this size, a debug build checks that moved bytes can be rebuilt.
const CHECKED_BYTES: usize = 64 << 10;

/// Bytes that never change. Clones share them.
///
/// Dereferencing keeps the bytes in memory for good, which suits shapes and settings. Code that may see a weight
/// calls [`bytes`](Self::bytes).
#[derive(Clone, Deserialize)]
#[serde(from = "Vec<u8>")]
pub struct Contents(Arc<Inner>);

struct Inner {
    len: usize,
    key: OnceLock<Key>,
    /// Set for small contents, and for those that have been dereferenced.
    kept: OnceLock<Arc<Blob>>,
    state: Mutex<State>,
}

enum State {
    /// As they were given. They are aligned at their first use, where running out of memory can be an error.
    Unaligned(Vec<u8>),
    Held(Arc<Blob>),
    /// `moves` took every element to `target`. The bytes themselves last only while somebody uses them.
    Moved {
        target: Contents,
        moves: Vec<Move>,
        bytes: Weak<Blob>,
    },
}

#[derive(Default)]
struct Store {
    entries: FxHashMap<Key, Weak<Inner>>,
    /// With so many entries, the dead ones are removed.
    limit: usize,
}

static STORE: LazyLock<Mutex<Store>> = LazyLock::new(Mutex::default);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Contents {
    fn with_state(len: usize, state: State) -> Self {
        let kept = match &state {
            State::Held(blob) if len < SMALL_BYTES => blob.clone().into(),
            _ => OnceLock::new(),
        };
        Self(Arc::new(Inner { len, key: OnceLock::new(), kept, state: state.into() }))
    }

    /// How many bytes there are.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The bytes, which may have to be rebuilt. They then take memory until the result is dropped.
    pub fn bytes(&self) -> Result<Arc<Blob>> {
        if let Some(blob) = self.0.kept.get() {
            return Ok(blob.clone());
        }
        let mut state = lock(&self.0.state);
        match &mut *state {
            State::Unaligned(bytes) => {
                let blob = Arc::new(Blob::copy_of(bytes)?);
                *state = State::Held(blob.clone());
                Ok(blob)
            }
            State::Held(blob) => Ok(blob.clone()),
            State::Moved { target, moves, bytes } => bytes.upgrade().map_or_else(
                || rebuilt(self.len(), target, moves).map(Arc::new).inspect(|blob| *bytes = Arc::downgrade(blob)),
                Ok,
            ),
        }
    }

    /// What the store knows them by. The first call hashes the bytes.
    pub fn key(&self) -> Key {
        *self.0.key.get_or_init(|| match &*lock(&self.0.state) {
            State::Unaligned(bytes) => blake3::hash(bytes).into(),
            State::Held(blob) => blake3::hash(blob).into(),
            State::Moved { .. } => unreachable!("contents get their key before they move"),
        })
    }

    /// The process's handle for these bytes: an earlier one for equal bytes, or else this one.
    #[must_use]
    pub fn shared(&self) -> Self {
        let key = self.key();
        let mut store = lock(&STORE);
        if let Some(earlier) = store.entries.get(&key).and_then(Weak::upgrade) {
            return Self(earlier);
        }
        if store.entries.len() >= store.limit {
            store.entries.retain(|_, entry| entry.strong_count() > 0);
            store.limit = 2 * store.entries.len() + 256;
        }
        store.entries.insert(key, Arc::downgrade(&self.0));
        self.clone()
    }

    /// The contents that are in the store under `key`.
    pub fn find(key: &Key) -> Option<Self> {
        lock(&STORE).entries.get(key)?.upgrade().map(Self)
    }

    /// Puts computed bytes into the store, under a key that stands for the whole computation.
    pub fn computed(key: Key, blob: Blob) -> Self {
        let contents = Self::from(blob);
        contents.0.key.get_or_init(|| key);
        contents.shared()
    }

    /// Lets go of the bytes, since `moves` have taken every one of them to `target`, which was computed from them.
    pub fn move_into(&self, target: &Self, moves: Vec<Move>) {
        if self.0.kept.get().is_some() {
            return;
        }
        debug_assert!(
            self.len() > CHECKED_BYTES
                || self.bytes().and_then(|own| Ok(own[..] == rebuilt(self.len(), target, &moves)?[..])).unwrap_or(true),
            "{moves:?} do not describe where the bytes went"
        );
        self.key();
        let mut state = lock(&self.0.state);
        let bytes = match &mut *state {
            State::Unaligned(_) => Weak::new(),
            State::Held(blob) => Arc::downgrade(blob),
            State::Moved { bytes, .. } => mem::take(bytes),
        };
        *state = State::Moved { target: target.clone(), moves, bytes };
    }
}

fn rebuilt(len: usize, target: &Contents, moves: &[Move]) -> Result<Blob> {
    let target = target.bytes()?;
    let mut blob = Blob::zeroed(len)?;
    moves.iter().for_each(|own| own.undo(&mut blob, &target));
    Ok(blob)
}

impl From<Blob> for Contents {
    fn from(blob: Blob) -> Self {
        Self::with_state(blob.len(), State::Held(blob.into()))
    }
}

impl From<Vec<u8>> for Contents {
    fn from(bytes: Vec<u8>) -> Self {
        Self::with_state(bytes.len(), State::Unaligned(bytes))
    }
}

impl From<&[u8]> for Contents {
    fn from(bytes: &[u8]) -> Self {
        Blob::copy_of(bytes).map_or_else(|_| bytes.to_vec().into(), Self::from)
    }
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self.0.kept.get() {
            Some(blob) => blob,
            None => {
                let blob = self.bytes().expect("there is memory for a small tensor");
                self.0.kept.get_or_init(|| blob)
            }
        }
    }
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}

impl Serialize for Contents {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.bytes().map_err(S::Error::custom)?)
    }
}
