//! One call of a tile codelet, and how its operands become the function's arguments.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{
    Cpu, DType, Element, Error, ErrorKind, Kernel, Operands, Output, Result, Target, View, ViewMut, padded,
};

use super::{Multiplier, Packed, Point, Scratch, TileCodelet};

/// Where a view lies in its operand. Distances are in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Block {
    /// How many rows it has.
    pub rows: usize,
    /// The length of each.
    pub row_bytes: usize,
    /// From one row to the next.
    pub pitch: usize,
    /// From the view of one [repeat](TileVertex::repeats) to that of the next.
    pub step: usize,
}

impl Block {
    /// Whether it holds no byte.
    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.row_bytes == 0
    }
}

/// What a view is in a `#[size(…)]`.
#[derive(Clone, Copy, Debug)]
pub struct Extent([usize; 2]);

impl Extent {
    /// As [`View::rows`].
    pub fn rows(&self) -> usize {
        self.0[0]
    }

    /// As [`View::columns`].
    pub fn columns(&self) -> usize {
        self.0[1]
    }
}

/// The size of one scratch argument. Its arithmetic saturates, so that an absurd size is refused as too large.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ScratchSize {
    rows: usize,
    columns: usize,
    /// From one row to the next, in elements.
    stride: usize,
    bytes: usize,
}

impl ScratchSize {
    /// With rows that are padded to whole vectors.
    pub fn new(dtype: DType, rows: usize, columns: usize) -> Self {
        /// Rows that are a multiple of this apart would share a few cache sets.
        const ALIASING: usize = 128;
        let whole = columns.div_ceil(MAX_LANES).saturating_mul(MAX_LANES);
        let stride = whole.saturating_add(if whole > 0 && whole.is_multiple_of(ALIASING) { MAX_LANES } else { 0 });
        Self { rows, columns, stride, bytes: padded(rows.saturating_mul(stride).saturating_mul(dtype.bytes())) }
    }
}

/// Operands: scratch, and one for each of the codelet's views. One that is read is contiguous, and covers the view.
#[derive(Debug, Serialize, Deserialize)]
pub struct TileVertex {
    codelet: TileCodelet,
    target: Target,
    blocks: Box<[Block]>,
    scratch: Box<[ScratchSize]>,
    /// The grid point. Errors name it, unless it is empty.
    pub point: Box<[usize]>,
    /// How often the codelet is called. The written views of those calls lie side by side.
    pub repeats: usize,
    /// Whether the written views keep their contents, as those of variables do.
    pub keeps_results: bool,
}

impl TileVertex {
    /// One call with a view for each block, for new results.
    pub fn new(codelet: &TileCodelet, target: Target, blocks: &[Block]) -> Self {
        let views = codelet.views().into_iter().zip(blocks);
        let extents =
            Vec::from_iter(views.map(|(view, block)| Extent([block.rows, block.row_bytes / view.dtype.bytes()])));
        Self {
            codelet: codelet.clone(),
            target,
            blocks: blocks.into(),
            scratch: codelet.scratch(&extents).into(),
            point: Box::default(),
            repeats: 1,
            keeps_results: false,
        }
    }

    /// What it calls.
    pub fn codelet(&self) -> &TileCodelet {
        &self.codelet
    }

    /// The size of the first operand.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().map(|size| size.bytes).fold(0, usize::saturating_add)
    }

    fn run_repeats(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let memory = operands.write::<u8>(0);
        (0..self.repeats).try_for_each(|repeat| {
            self.codelet.run(&mut Call { vertex: self, cpu, operands, repeat, memory, sizes: self.scratch.iter() })
        })
    }
}

impl Kernel for TileVertex {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        if self.point.is_empty() {
            return self.run_repeats(cpu, operands);
        }
        let (name, point) = (self.codelet.name(), &self.point);
        match catch_unwind(AssertUnwindSafe(|| self.run_repeats(cpu, operands))) {
            Ok(outcome) => outcome.map_err(|error| error.about(format_args!("`{name}` at grid point {point:?}"))),
            Err(panic) => Err(Error::of_panic(
                ErrorKind::Codelet,
                format_args!("`{name}` panicked at grid point {point:?}"),
                panic,
            )),
        }
    }
}

/// Hands out the arguments of one call. Views are numbered in the order of the codelet's parameters.
pub struct Call<'a> {
    vertex: &'a TileVertex,
    cpu: Cpu,
    operands: &'a Operands<'a>,
    repeat: usize,
    /// The scratch memory that no argument has yet, and the sizes of those that have none.
    memory: &'a mut [u8],
    sizes: std::slice::Iter<'a, ScratchSize>,
}

impl<'a> Call<'a> {
    /// The instructions to run with.
    #[inline]
    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// The argument for a [`Multiplier`].
    pub fn multiplier(&self) -> Multiplier {
        Multiplier::new(self.cpu, self.vertex.target)
    }

    /// The argument for a [`Point`].
    pub fn point<const RANK: usize>(&self) -> Point<RANK> {
        std::array::from_fn(|axis| self.vertex.point[axis])
    }

    /// The argument for a [`View`].
    #[inline]
    pub fn read<T: Element>(&self, index: usize) -> View<'a, T> {
        self.read_bytes(index).cast()
    }

    fn read_bytes(&self, index: usize) -> View<'a, u8> {
        let block @ Block { rows, row_bytes, pitch, step } = self.vertex.blocks[index];
        match block.is_empty() {
            true => View::new(&[], rows, row_bytes),
            false => View::strided(&self.operands.read(1 + index)[self.repeat * step..], [rows, row_bytes], pitch),
        }
    }

    /// Borrows the operand of a [`ViewMut`].
    #[inline]
    pub fn output(&self, index: usize) -> Output<'a> {
        self.operands.output(1 + index)
    }

    /// The argument for a [`ViewMut`].
    #[inline]
    pub fn write<'b, T: Element>(&self, index: usize, output: &'b mut Output<'_>) -> ViewMut<'b, T> {
        self.write_bytes(index, output, T::DTYPE).cast()
    }

    fn write_bytes<'b>(&self, index: usize, output: &'b mut Output<'_>, dtype: DType) -> ViewMut<'b, u8> {
        let block @ Block { rows, row_bytes, step, .. } = self.vertex.blocks[index];
        if block.is_empty() {
            return ViewMut::new(&mut [], rows, row_bytes);
        }
        let mut bytes = output.view_mut().into_columns(self.repeat * step..self.repeat * step + row_bytes);
        if !self.vertex.keeps_results && self.clears(dtype) {
            bytes.fill(0);
        }
        bytes
    }

    /// Whether new memory is cleared. Old bytes are not valid as `bool`.
    fn clears(&self, dtype: DType) -> bool {
        !self.vertex.codelet.overwrites() || dtype == DType::Bool
    }

    /// The argument for the next [`Scratch`].
    #[inline]
    pub fn scratch<T: Element>(&mut self) -> Scratch<'a, T> {
        self.scratch_bytes(T::DTYPE, self.clears(T::DTYPE)).cast()
    }

    /// The argument for the next [`Packed`]. It is empty, so its memory need not be cleared.
    pub fn packed(&mut self) -> Packed<'a> {
        Packed::new(self.scratch_bytes(DType::F32, false).cast())
    }

    fn scratch_bytes(&mut self, dtype: DType, clears: bool) -> ViewMut<'a, u8> {
        let &ScratchSize { rows, columns, stride, bytes } = self.sizes.next().expect("each argument has a size");
        let memory = self.memory.split_off_mut(..bytes).expect("the operand has room for all arguments");
        if clears {
            memory.fill(0);
        }
        let size = dtype.bytes();
        let spare = columns.next_multiple_of(MAX_LANES) - columns;
        ViewMut::padded(memory, [rows, columns * size], stride * size, spare * size)
    }
}
