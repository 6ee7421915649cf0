//! A vertex is a kernel with the regions that it may touch.
//!
//! A kernel reaches memory only through [`Operands`], so its footprint is what the verifier saw, whatever its
//! parameters are. Parameters that do not fit the operands cause a panic, which the engine turns into an error.

use std::{any::Any, cell::Cell, fmt, sync::Arc};

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use crate::{Cpu, Region, Result, View, ViewMut, remote_file::RemoteFile};

/// The most operands that one vertex can have.
pub const MAX_OPERANDS: usize = u64::BITS as usize;

/// The code of a vertex, with its parameters.
pub trait Kernel: Any + fmt::Debug + Send + Sync {
    /// Does the work. It must not allocate, except to report an error.
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result;
}

#[derive(Debug)]
struct Unlinked;

impl Kernel for Unlinked {
    fn run(&self, _: Cpu, _: &Operands<'_>) -> Result {
        crate::fail!(Internal, "a vertex was loaded without its kernel");
    }
}

fn unlinked() -> Arc<dyn Kernel> {
    Arc::new(Unlinked)
}

/// A region, and whether the vertex may change it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operand {
    /// The bytes.
    pub region: Region,
    /// Whether the vertex writes them. It may then read them too.
    pub writes: bool,
}

/// One piece of work for one tile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vertex {
    /// What it runs. Whoever knows the kernels stores it.
    #[serde(skip, default = "unlinked")]
    pub kernel: Arc<dyn Kernel>,
    /// What it touches, in the order that the kernel expects.
    pub operands: Vec<Operand>,
    /// The index of its compute set or exchange in the executable.
    pub set: usize,
}

/// Where the regions of a running tile are.
pub(crate) trait Locator {
    /// The first byte of a region. It panics if the region is in a file.
    fn address(&self, region: &Region) -> *mut u8;

    /// The file that holds a region and the region's offset in it, or `None` for a region in memory.
    fn file(&self, region: &Region) -> Option<(&RemoteFile, usize)>;
}

/// The memory of a running vertex.
///
/// A remote buffer may be in a file, so only [`copy_from`](Self::copy_from) and [`copy_to_row`](Self::copy_to_row)
/// are sure to reach one.
pub struct Operands<'a> {
    operands: &'a [Operand],
    locator: &'a dyn Locator,
    borrowed: Cell<u64>,
    iteration: usize,
}

impl<'a> Operands<'a> {
    /// # Safety
    /// For `'a`, `locator` must give valid, initialised memory for each operand's rows, or panic. Nothing else may
    /// write what is read or touch what is written, other operands included. Rows must not overlap, and there
    /// are at most [`MAX_OPERANDS`].
    pub(crate) unsafe fn new(operands: &'a [Operand], locator: &'a dyn Locator, iteration: usize) -> Self {
        Self { operands, locator, borrowed: Cell::new(0), iteration }
    }

    /// The counter of the innermost loop. It may guide the order of work, but no result.
    pub fn iteration(&self) -> usize {
        self.iteration
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.operands.len()
    }

    /// The elements of a contiguous operand that the vertex only reads.
    #[inline]
    pub fn read<T: Pod>(&self, index: usize) -> &'a [T] {
        let Operand { region, writes } = &self.operands[index];
        assert!(!writes && region.is_contiguous(), "operand {index} is an output, or has gaps");
        // SAFETY: the region is contiguous. By the contract of `new`, it is valid and nobody writes it.
        cast(unsafe { std::slice::from_raw_parts(self.locator.address(region), region.hull().len()) })
    }

    /// The rows of an operand that the vertex only reads.
    #[inline]
    pub fn view(&self, index: usize) -> View<'a, u8> {
        let Operand { region, writes } = &self.operands[index];
        assert!(!writes, "operand {index} is an output");
        // SAFETY: by the contract of `new`, the rows are valid and nobody writes them.
        unsafe { View::of_rows(self.locator.address(region), region.rows, region.row_bytes, region.pitch) }
    }

    /// Borrows an operand that the vertex writes, until the result is dropped.
    #[inline]
    pub fn output(&self, index: usize) -> Output<'_> {
        let Operand { region, writes } = &self.operands[index];
        let bit = 1 << index;
        assert!(*writes && self.borrowed.get() & bit == 0, "operand {index} is an input, or already borrowed");
        self.borrowed.set(self.borrowed.get() | bit);
        Output { start: self.locator.address(region), region: *region, borrowed: &self.borrowed, bit }
    }

    /// The elements of a contiguous operand that the vertex writes. It can be taken once.
    #[inline]
    #[allow(clippy::mut_from_ref)] // The borrow flag stays set, as in `RefMut::leak`.
    pub fn write<T: Pod>(&self, index: usize) -> &mut [T] {
        let output = std::mem::ManuallyDrop::new(self.output(index));
        assert!(output.region.is_contiguous(), "operand {index} has gaps");
        // SAFETY: the region is valid and ours by the contract of `new`, and its flag is never cleared.
        cast_mut(unsafe { std::slice::from_raw_parts_mut(output.start, output.region.hull().len()) })
    }

    /// Fills `target` with the bytes from `start` on of an operand that the vertex only reads.
    pub fn copy_from(&self, index: usize, start: usize, target: &mut [u8]) -> Result {
        let Operand { region, writes } = &self.operands[index];
        let Some((file, offset)) = self.locator.file(region) else {
            target.copy_from_slice(&self.read(index)[start..][..target.len()]);
            return Ok(());
        };
        assert!(!writes && region.is_contiguous() && start.saturating_add(target.len()) <= region.hull().len());
        file.read(offset + start, target)
    }

    /// Replaces one row of an operand that the vertex writes.
    pub fn copy_to_row(&self, index: usize, row: usize, source: &[u8]) -> Result {
        let Operand { region, writes } = &self.operands[index];
        let Some((file, offset)) = self.locator.file(region) else {
            self.output(index).row(row).copy_from_slice(source);
            return Ok(());
        };
        assert!(*writes && row < region.rows && source.len() == region.row_bytes);
        file.write(offset + row * region.pitch, source)
    }
}

/// An exclusive borrow of the rows of an operand.
pub struct Output<'a> {
    start: *mut u8,
    region: Region,
    borrowed: &'a Cell<u64>,
    bit: u64,
}

impl Output<'_> {
    /// Asks for the cache line of a byte of a row. Neither need exist.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, byte: usize) {
        crate::simd::prefetch(self.start.wrapping_add(row.wrapping_mul(self.region.pitch)).wrapping_add(byte));
    }

    /// The first element, and the distance in elements between rows. It checks that so many rows and elements of each
    /// exist, and those may be used through the pointer for as long as this value is borrowed.
    #[inline(always)]
    pub fn grid<T: Pod>(&mut self, rows: usize, columns: usize) -> (*mut T, usize) {
        let Region { rows: all_rows, row_bytes, pitch, .. } = self.region;
        assert!(rows <= all_rows && columns <= row_bytes / size_of::<T>());
        assert!(self.start.cast::<T>().is_aligned() && pitch.is_multiple_of(size_of::<T>()));
        (self.start.cast(), pitch / size_of::<T>())
    }

    /// All its rows.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, u8> {
        let Region { rows, row_bytes, pitch, .. } = self.region;
        // SAFETY: the rows do not overlap, and this value borrows them exclusively.
        unsafe { ViewMut::of_rows(self.start, rows, row_bytes, pitch) }
    }

    /// The elements of one row. A contiguous region has one row.
    #[inline(always)]
    pub fn row<T: Pod>(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.region.rows);
        let start = self.start.wrapping_add(row * self.region.pitch);
        // SAFETY: the row lies in the region, which this value borrows exclusively.
        cast_mut(unsafe { std::slice::from_raw_parts_mut(start, self.region.row_bytes) })
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        self.borrowed.set(self.borrowed.get() & !self.bit);
    }
}

// An empty region may start anywhere, so it is spared the alignment check.
#[inline(always)]
fn cast<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

#[inline(always)]
fn cast_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}
