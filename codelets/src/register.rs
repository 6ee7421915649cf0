//! The registers on which the strip interpreter and compiled codelets work.
//!
//! A strip is a few rows of one width. A register holds it in memory of its own, row after row. Or it *stands for* a
//! block of a tensor, which is then read or written where it lies, with no copy.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

use tilewright_runtime::Operands;
use tilewright_runtime::simd::{MAX_LANES, Simd};

/// The most elements in a strip.
pub const STRIP: usize = 512;

/// A strip of floats, and one spare vector. That lets the last row be stored in whole vectors, and keeps registers from
/// mapping to the same cache sets.
pub type Register = [f32; STRIP + MAX_LANES];

/// Only the registers below this number can stand for blocks.
const LENDABLE: usize = 32;

/// Rows of `f32` in a tensor. Like a `&[Cell<f32>]`, it can be copied, and several may cover the same elements.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    place: Place,
    size: [usize; 2],
    is_writable: bool,
    memory: PhantomData<&'a [Cell<f32>]>,
}

/// The first element of some rows, and the distance from one row to the next.
#[derive(Clone, Copy)]
struct Place {
    start: *mut f32,
    pitch: usize,
}

/// The elements from the first of some rows to the last. It saturates, and then fails a bounds check.
#[inline(always)]
fn extent([rows, width]: [usize; 2], pitch: usize) -> usize {
    (rows - 1).saturating_mul(pitch).saturating_add(width)
}

impl<'a> Block<'a> {
    /// At least one row, to be read from the start of `elements`. With a `pitch` of 0, all rows are the same.
    #[inline(always)]
    pub fn of_slice(elements: &'a [f32], size: [usize; 2], pitch: usize) -> Self {
        assert!(size[0] > 0 && extent(size, pitch) <= elements.len());
        let place = Place { start: elements.as_ptr().cast_mut(), pitch };
        Self { place, size, is_writable: false, memory: PhantomData }
    }

    /// All of an operand that the vertex writes. It stays borrowed until the vertex ends.
    #[inline]
    pub fn of_output(operands: &'a Operands<'_>, index: usize) -> Self {
        let mut output = ManuallyDrop::new(operands.output(index));
        let view = output.view_mut();
        let size = [view.rows(), view.columns() / size_of::<f32>()];
        let (start, pitch) = output.grid(size[0], size[1]);
        Self { place: Place { start, pitch }, size, is_writable: true, memory: PhantomData }
    }

    /// Every `row_step`-th row from `row` on, starting at `column`.
    #[inline(always)]
    pub fn part(self, [row, column]: [usize; 2], size: [usize; 2], row_step: usize) -> Self {
        let last_row = row.saturating_add(extent([size[0], 0], row_step));
        assert!(size[0] > 0 && last_row < self.size[0] && column.saturating_add(size[1]) <= self.size[1]);
        let Place { start, pitch } = self.place;
        let place = Place { start: start.wrapping_add(row * pitch + column), pitch: pitch.wrapping_mul(row_step) };
        Self { place, size, ..self }
    }

    /// Takes the first row from `column` on as rows that lie `pitch` apart.
    #[inline(always)]
    pub fn folded(self, column: usize, size: [usize; 2], pitch: usize) -> Self {
        assert!(self.size[0] > 0 && size[0] > 0 && column.saturating_add(extent(size, pitch)) <= self.size[1]);
        Self { place: Place { start: self.place.start.wrapping_add(column), pitch }, size, ..self }
    }

    /// Its first byte, and the bytes from one row to the next. They serve only for prefetching.
    pub fn address(self) -> (*const u8, usize) {
        (self.place.start.cast_const().cast(), self.place.pitch * size_of::<f32>())
    }

    /// Whether instructions can work on it in whole vectors.
    #[inline(always)]
    pub fn fills_vectors(self) -> bool {
        let [rows, width] = self.size;
        width >= MAX_LANES || self.place.pitch == width && rows * width >= MAX_LANES
    }

    /// Whether it is part of an output, so that a result may overwrite it.
    #[inline(always)]
    pub fn is_writable(self) -> bool {
        self.is_writable
    }
}

/// The registers of floats, for one strip.
pub struct Registers<'a> {
    own: &'a mut [Register],
    /// Its rows and their width, which make at most [`STRIP`] elements.
    size: [usize; 2],
    /// For each register that stands for a block, where that is. The block has this size, and fills vectors.
    lent: [Place; LENDABLE],
    /// A bit for each of those registers, and for each of them that may be written.
    is_lent: u32,
    is_writable: u32,
}

/// The bit of a register, if it is lendable.
#[inline(always)]
fn bit(register: usize) -> u32 {
    if register < LENDABLE { 1 << register } else { 0 }
}

impl<'a> Registers<'a> {
    /// Each register starts with its own memory.
    #[inline(always)]
    pub(crate) fn new(own: &'a mut [Register], size: [usize; 2]) -> Self {
        assert!(size[0].saturating_mul(size[1]) <= STRIP);
        Self { own, size, lent: [Place { start: ptr::null_mut(), pitch: 0 }; _], is_lent: 0, is_writable: 0 }
    }

    /// The elements of the strip.
    #[inline(always)]
    pub(crate) fn length(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// The memory of all registers, whatever they stand for.
    pub(crate) fn own(&mut self) -> &mut [Register] {
        self.own
    }

    /// Lets a register stand for `block` if it can, and returns whether it does. Otherwise it has its own memory again.
    #[inline(always)]
    pub(crate) fn lend(&mut self, register: usize, block: Option<Block<'a>>) -> bool {
        self.is_lent &= !bit(register);
        self.is_writable &= !bit(register);
        let Some(block) = block.filter(|block| register < LENDABLE && block.fills_vectors()) else { return false };
        assert!(block.size == self.size);
        self.lent[register] = block.place;
        self.is_lent |= bit(register);
        self.is_writable |= if block.is_writable { bit(register) } else { 0 };
        true
    }

    #[inline(always)]
    fn place(&self, own: *mut Register, register: usize) -> Place {
        assert!(register < self.own.len());
        match self.is_lent & bit(register) {
            0 => Place { start: own.wrapping_add(register).cast(), pitch: self.size[1] },
            _ => self.lent[register % LENDABLE],
        }
    }

    /// Copies `block` to a register's own memory.
    pub(crate) fn load(&mut self, register: usize, block: Block<'_>) {
        assert!(block.size == self.size);
        self.lend(register, None);
        let own = self.own.as_mut_ptr();
        // SAFETY: the block and the register both hold a strip.
        unsafe { self.copy(block.place, self.place(own, register)) };
    }

    /// Copies what a register holds or stands for to `block`, or else to its own memory.
    #[inline(always)]
    pub(crate) fn store(&mut self, register: usize, block: Option<Block<'_>>) {
        let own = self.own.as_mut_ptr();
        let source = self.place(own, register);
        let target = match block {
            Some(block) => {
                assert!(block.size == self.size && block.is_writable);
                block.place
            }
            None => Place { start: own.wrapping_add(register).cast(), pitch: self.size[1] },
        };
        if source.start != target.start {
            // SAFETY: both hold a strip, and the target may be written.
            unsafe { self.copy(source, target) };
        }
    }

    /// # Safety
    /// A strip must be readable at `source` and writable at `target`.
    unsafe fn copy(&self, source: Place, target: Place) {
        let [rows, width] = self.walk(source.pitch == self.size[1] && target.pitch == self.size[1]);
        for row in 0..rows {
            // SAFETY: the caller's promise.
            unsafe { ptr::copy(source.start.add(row * source.pitch), target.start.add(row * target.pitch), width) };
        }
    }

    /// The rows that a loop takes, and their width. Rows without gaps are one.
    #[inline(always)]
    fn walk(&self, is_flat: bool) -> [usize; 2] {
        if is_flat { [1, self.length()] } else { self.size }
    }

    /// Sets each vector of the `outputs` to `function` of those of the `inputs`.
    ///
    /// The last vector of a row overlaps the one before, unless the width is a multiple of the lanes. Only then may an
    /// output stand for the memory of an input.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
    pub(crate) fn map<S: Simd, const I: usize, const O: usize>(
        &mut self,
        simd: S,
        inputs: &[usize],
        outputs: &[usize],
        function: impl Fn([S::Vector; I]) -> [S::Vector; O],
    ) {
        const { assert!(S::LANES <= MAX_LANES) };
        let own = self.own.as_mut_ptr();
        let mut sources = [Place { start: ptr::null_mut(), pitch: 0 }; I];
        let mut targets = [Place { start: ptr::null_mut(), pitch: 0 }; O];
        let mut is_flat = true;
        for index in 0..I {
            sources[index] = self.place(own, inputs[index]);
            is_flat &= sources[index].pitch == self.size[1];
        }
        for index in 0..O {
            assert!(self.is_lent & !self.is_writable & bit(outputs[index]) == 0);
            targets[index] = self.place(own, outputs[index]);
            is_flat &= targets[index].pitch == self.size[1];
        }
        let [rows, width] = self.walk(is_flat);
        let last = width.saturating_sub(S::LANES);
        for _ in 0..rows {
            let mut at = 0;
            loop {
                let mut vectors = [simd.splat(0.0); I];
                for index in 0..I {
                    // SAFETY: a row that is shorter than a vector is a whole strip in a register's own memory, since blocks
                    // fill vectors. That memory has a vector to spare. Any other vector ends within its row.
                    vectors[index] =
                        simd.load(unsafe { &*ptr::slice_from_raw_parts(sources[index].start.add(at), S::LANES) });
                }
                let results = function(vectors);
                for index in 0..O {
                    // SAFETY: as above. The memory may be written, and no other reference to it is in use.
                    let target = unsafe { &mut *ptr::slice_from_raw_parts_mut(targets[index].start.add(at), S::LANES) };
                    simd.store(results[index], target);
                }
                if at == last {
                    break;
                }
                at = last.min(at + S::LANES);
            }
            for index in 0..I {
                sources[index].start = sources[index].start.wrapping_add(sources[index].pitch);
            }
            for index in 0..O {
                targets[index].start = targets[index].start.wrapping_add(targets[index].pitch);
            }
        }
    }
}
