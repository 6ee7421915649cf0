//! Aligned bytes with one owner, which the engine can bind to a buffer.

use std::ops::{Deref, DerefMut};
use std::{fmt, slice, sync::Arc};

use bytemuck::{Pod, Zeroable};

use crate::memory::Memory;
use crate::{ALIGNMENT, Result, fail};

/// Whether so many bytes are mapped. The system then gets them back at once, which a heap does not promise. WebAssembly
/// has only the heap.
fn is_mapped(bytes: usize) -> bool {
    bytes >= 64 << 10 && !cfg!(target_family = "wasm")
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; ALIGNMENT]);

// SAFETY: it is plain bytes, and as large as its alignment, so it has no padding.
unsafe impl Zeroable for CacheLine {}
// SAFETY: as above.
unsafe impl Pod for CacheLine {}

/// Bytes that start at a multiple of [`ALIGNMENT`].
#[derive(Default)]
pub struct Blob {
    backing: Backing,
    len: usize,
}

enum Backing {
    Heap(Vec<CacheLine>),
    /// From this offset of a mapping on. No other blob covers any of the same bytes.
    Mapped(Arc<Memory>, usize),
}

impl Default for Backing {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl Blob {
    /// So many zeros, which are expected to be written densely.
    pub fn zeroed(len: usize) -> Result<Self> {
        let blob = Self::sparse(len)?;
        if let Backing::Mapped(memory, _) = &blob.backing {
            memory.prefer_huge_pages();
        }
        Ok(blob)
    }

    /// So many zeros in small pages, of which only those that are written take memory.
    pub fn sparse(len: usize) -> Result<Self> {
        if is_mapped(len) {
            return Ok(Self { backing: Backing::Mapped(Memory::zeroed(len)?.into(), 0), len });
        }
        match bytemuck::allocation::try_zeroed_vec(len.div_ceil(ALIGNMENT)) {
            Ok(lines) => Ok(Self { backing: Backing::Heap(lines), len }),
            Err(()) => fail!(OutOfMemory, "the program needs another {len} bytes, which the system refused"),
        }
    }

    /// A copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut blob = Self::zeroed(bytes.len())?;
        blob.copy_from_slice(bytes);
        Ok(blob)
    }

    /// Zeros of each of these lengths. They lie side by side, so that they share huge pages.
    pub fn side_by_side(lengths: &[usize]) -> Result<Vec<Self>> {
        let total = lengths.iter().map(|&len| padded(len)).fold(0, usize::saturating_add);
        if !is_mapped(total) {
            return lengths.iter().map(|&len| Self::zeroed(len)).collect();
        }
        let memory = Arc::new(Memory::zeroed(total)?);
        memory.prefer_huge_pages();
        let mut end = 0;
        let part = |&len: &usize| {
            let start = end;
            end += padded(len);
            Self { backing: Backing::Mapped(memory.clone(), start), len }
        };
        Ok(lengths.iter().map(part).collect())
    }

    /// Replaces the bytes from `start` on. Zeros are not written over zeros, so untouched pages do not become resident.
    pub fn write_sparsely(&mut self, start: usize, source: &[u8]) {
        static ZEROS: [u8; 4096] = [0; 4096];
        let is_zero = |bytes: &[u8]| *bytes == ZEROS[..bytes.len()];
        let target = &mut self[start..][..source.len()];
        for (source, target) in source.chunks(ZEROS.len()).zip(target.chunks_mut(ZEROS.len())) {
            if !(is_zero(source) && is_zero(target)) {
                target.copy_from_slice(source);
            }
        }
    }
}

/// The room that a buffer takes beside others. The gap keeps big tensors of one size out of each other's cache sets.
pub fn padded(bytes: usize) -> usize {
    let gap = if bytes >= 4096 { 5 * ALIGNMENT } else { 0 };
    bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT).saturating_add(gap)
}

impl Deref for Blob {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.backing {
            // An empty vector's pointer is aligned for its elements too.
            Backing::Heap(lines) => &bytemuck::cast_slice(lines)[..self.len],
            // SAFETY: the range lies in the mapping, and only this blob reaches it.
            Backing::Mapped(memory, start) => unsafe { slice::from_raw_parts(memory.at(*start), self.len) },
        }
    }
}

impl DerefMut for Blob {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.backing {
            Backing::Heap(lines) => &mut bytemuck::cast_slice_mut(lines)[..self.len],
            // SAFETY: the range lies in the mapping, and only this blob reaches it.
            Backing::Mapped(memory, start) => unsafe { slice::from_raw_parts_mut(memory.at(*start), self.len) },
        }
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if let Backing::Mapped(memory, start) = &self.backing
            && Arc::strong_count(memory) > 1
        {
            // SAFETY: only this blob reaches the range, and it is never read again.
            unsafe { memory.release(*start..start + self.len) };
        }
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_aligned_and_outlive_each_other() {
        let lengths = [0, 1, 300_000, 63, 200_001, 70_000];
        let mut blobs = Blob::side_by_side(&lengths).unwrap();
        for (index, blob) in blobs.iter_mut().enumerate() {
            assert_eq!((blob.len(), blob.as_ptr().addr() % ALIGNMENT), (lengths[index], 0));
            assert!(blob.iter().all(|&byte| byte == 0));
            blob.fill(index as u8 + 1);
        }
        blobs[2] = Blob::default();
        blobs[4] = Blob::default();
        for (index, blob) in blobs.iter().enumerate() {
            assert!(blob.iter().all(|&byte| byte == index as u8 + 1));
        }
    }
}
