//! What is done to the sums of an integer product while they are in registers.
//!
//! It is a chain of stages, each of which is applied to a whole micro-tile, so choosing one costs little beside it.
#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Bytes, MAX_LANES, Simd, Stored};
use tilewright_runtime::{DType, Operands, Output};

use crate::gemm::{EpilogueInput, FIRST_OUTPUT, Panel};
use crate::strip::Program;

/// The most inputs that an epilogue can have.
pub const MAX_INPUTS: usize = 24;

/// The other operand of a stage. An index names one of [`IntegerEpilogue::inputs`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Side {
    /// A constant.
    Number(f32),
    /// One `f32` for each row, or for all.
    Rows(usize),
    /// One `f32` for each column.
    Columns(usize),
    /// One `f32` for each sum.
    Matrix(usize),
}

/// What is added to the sums as integers: an `i32` for each column, perhaps times an `i32` or a `u8` for each row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Correction {
    pub columns: usize,
    pub rows: Option<usize>,
}

/// An operation on the sums as floats, which are `x` below.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Stage {
    Add(Side),
    Mul(Side),
    /// `x × scales + biases`, with one of each for each column.
    MulAdd {
        scales: usize,
        biases: usize,
    },
    /// NaN stays NaN.
    AtLeast(f32),
    AtMost(f32),
    /// To the nearest whole number.
    Round,
    /// Into the range of a `u8`. NaN becomes 0.
    Saturate,
    /// `x + (codes - zero) × scale`, for a matrix of `u8`.
    AddCodes {
        codes: usize,
        zero: f32,
        scale: f32,
    },
}

/// Where the last stage's result goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Store {
    /// To the output as it is, which is `i32` or `f32`.
    Words,
    /// To the output as `u8`, after rounding it and adding this zero point. It saturates.
    Codes(u8),
    /// To input 0 of an expression that is interpreted in strips.
    Tail(Arc<Program>),
}

/// Its operands start at [`FIRST_OUTPUT`]: the outputs as rows, the inputs, and the tail's scratch memory.
#[derive(Debug, Serialize, Deserialize)]
pub struct IntegerEpilogue {
    /// Shared by the stages and the tail.
    pub inputs: Vec<EpilogueInput>,
    /// The types of the outputs.
    pub outputs: Vec<DType>,
    /// One that is the same in all rows, and from which the sums start.
    pub initial: Option<Correction>,
    /// The others.
    pub corrections: Vec<Correction>,
    /// Whether they then become floats.
    pub converts: bool,
    /// In order.
    pub stages: Vec<Stage>,
    /// What comes last.
    pub store: Store,
}

/// The results of a micro-tile, counted from the vertex's first.
#[derive(Clone, Copy)]
pub struct Place {
    pub first_row: usize,
    pub column: usize,
    pub width: usize,
}

/// An input with its memory. Only one of the two slices has elements.
#[derive(Clone, Copy, Default)]
struct Input<'a> {
    words: &'a [f32],
    bytes: &'a [u8],
    row_stride: usize,
}

impl Input<'_> {
    /// The integer of a row, in every lane.
    #[inline(always)]
    fn integer<S: Simd>(&self, simd: S, row: usize) -> S::Vector {
        let at = row * self.row_stride;
        if self.words.is_empty() { simd.splat_bits(self.bytes[at].into()) } else { simd.splat(self.words[at]) }
    }
}

/// An [`IntegerEpilogue`] with the operands of a running vertex.
pub struct Finisher<'a> {
    epilogue: &'a IntegerEpilogue,
    inputs: [Input<'a>; MAX_INPUTS],
    /// None if the tail writes the outputs.
    output: Option<Output<'a>>,
    /// The tail's input, with the distance between its rows, and the row and the column that it starts at.
    open: &'a mut [f32],
    pitch: usize,
    origin: [usize; 2],
    /// For [`Store::Codes`], the steps from the zero point to the least and the greatest code.
    bounds: [f32; 2],
}

impl<'a> Finisher<'a> {
    pub fn new(epilogue: &'a IntegerEpilogue, operands: &'a Operands<'a>, open: &'a mut [f32], pitch: usize) -> Self {
        let mut inputs = [Input::default(); MAX_INPUTS];
        for (index, &EpilogueInput { dtype, row_stride, .. }) in epilogue.inputs.iter().enumerate() {
            let operand = FIRST_OUTPUT + epilogue.outputs.len() + index;
            inputs[index] = match dtype.bytes() {
                4 => Input { words: operands.read(operand), bytes: &[], row_stride },
                _ => Input { words: &[], bytes: operands.read(operand), row_stride },
            };
        }
        let output = (!matches!(epilogue.store, Store::Tail(_))).then(|| operands.output(FIRST_OUTPUT));
        let zero = if let Store::Codes(zero) = epilogue.store { f32::from(zero) } else { 0.0 };
        Self { epilogue, inputs, output, open, pitch, origin: [0; 2], bounds: [-zero, 255.0 - zero] }
    }

    /// Lets the tail's input start at this row and column.
    pub fn open(&mut self, row: usize, column: usize) {
        self.origin = [row, column];
    }

    pub fn open_sums(&self) -> &[f32] {
        self.open
    }

    /// What the sums of a panel start from.
    #[inline(always)]
    pub fn initial<S: Simd, const VECTORS: usize>(&self, simd: S, panel: &Panel) -> [S::Vector; VECTORS] {
        let Some(Correction { columns, rows }) = self.epilogue.initial else { return [simd.splat(0.0); VECTORS] };
        let mut sums = load(simd, &self.inputs[columns].words[panel.column..][..panel.width]);
        if let Some(rows) = rows {
            for sum in &mut sums {
                *sum = simd.bits_mul(*sum, self.inputs[rows].integer(simd, 0));
            }
        }
        sums
    }

    /// As [`finish`](Self::finish), a row at a time. It is not inlined, so that all micro-kernels share its code.
    #[inline(never)]
    pub fn finish_rows<S: Bytes, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: &[[S::Vector; VECTORS]],
        place: Place,
    ) {
        simd.enable(
            #[inline(always)]
            || {
                for (first_row, &row) in (place.first_row..).zip(sums) {
                    self.finish(simd, [row], Place { first_row, ..place });
                }
            },
        );
    }

    /// Applies the epilogue to a micro-tile, of which only the last vector may be short.
    #[inline(always)]
    pub fn finish<S: Bytes, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        Place { first_row, column, width }: Place,
    ) {
        let Self { epilogue, inputs, .. } = &*self;
        // This leaves only the last vector's length to be tested below.
        assert!(width > (VECTORS - 1) * S::LANES && width <= VECTORS * S::LANES);
        // Replaces each vector `x` by `$value`. `$own` is evaluated once for each row, whose index in the inputs it sees.
        macro_rules! each {
            (|$x:ident, $vector:ident| $value:expr) => {
                each!(|_row| _own = (), |$x, $vector| $value)
            };
            (|$row:ident| $name:ident = $own:expr, |$x:ident, $vector:ident| $value:expr) => {
                for index in 0..ROWS {
                    let $row = first_row + index;
                    let $name = $own;
                    for $vector in 0..VECTORS {
                        let $x = sums[index][$vector];
                        sums[index][$vector] = $value;
                    }
                }
            };
        }
        macro_rules! part {
            ($input:expr, $field:ident, $row:expr) => {
                load::<S, _, VECTORS>(
                    simd,
                    &inputs[$input].$field[$row * inputs[$input].row_stride + column..][..width],
                )
            };
        }
        macro_rules! of_row {
            ($input:expr, $row:expr) => {
                simd.splat(inputs[$input].words[$row * inputs[$input].row_stride])
            };
        }
        macro_rules! combine {
            ($op:ident, $side:expr) => {
                match $side {
                    Side::Number(number) => each!(|x, _vector| simd.$op(x, simd.splat(number))),
                    Side::Rows(input) => each!(|row| own = of_row!(input, row), |x, _vector| simd.$op(x, own)),
                    Side::Columns(input) => {
                        let own = part!(input, words, 0);
                        each!(|x, vector| simd.$op(x, own[vector]))
                    }
                    Side::Matrix(input) => {
                        each!(|row| own = part!(input, words, row), |x, vector| simd.$op(x, own[vector]))
                    }
                }
            };
        }

        for correction in &epilogue.corrections {
            let columns = part!(correction.columns, words, 0);
            match correction.rows {
                Some(input) => {
                    each!(|row| own = inputs[input].integer(simd, row), |x, vector| simd
                        .bits_add(x, simd.bits_mul(own, columns[vector])))
                }
                None => each!(|x, vector| simd.bits_add(x, columns[vector])),
            }
        }
        if epilogue.converts {
            each!(|x, _vector| simd.int_to_float(x));
        }
        for &stage in &epilogue.stages {
            match stage {
                Stage::Add(side) => combine!(add, side),
                Stage::Mul(side) => combine!(mul, side),
                Stage::MulAdd { scales, biases } => {
                    let scales = part!(scales, words, 0);
                    let biases = part!(biases, words, 0);
                    each!(|x, vector| simd.mul_add(x, scales[vector], biases[vector]))
                }
                Stage::AtLeast(bound) => each!(|x, _vector| simd.max(simd.splat(bound), x)),
                Stage::AtMost(bound) => each!(|x, _vector| simd.min(simd.splat(bound), x)),
                Stage::Round => each!(|x, _vector| simd.round(x)),
                Stage::Saturate => each!(|x, _vector| simd.min(simd.max(x, simd.splat(0.0)), simd.splat(255.0))),
                Stage::AddCodes { codes, zero, scale } => each!(|row| own = part!(codes, bytes, row), |x, vector| {
                    simd.add(x, simd.mul(simd.sub(own[vector], simd.splat(zero)), simd.splat(scale)))
                }),
            }
        }

        if let (&Store::Codes(zero), Some(output)) = (&epilogue.store, &mut self.output) {
            let [least, most] = [simd.splat(self.bounds[0]), simd.splat(self.bounds[1])];
            let zero = simd.splat_bits(zero.into());
            each!(|x, _vector| simd.bits_add(simd.float_to_int(simd.min(simd.max(x, least), most)), zero));
            for index in 0..ROWS {
                let target = &mut output.row::<u8>(first_row + index)[column..][..width];
                let pairs = if S::LANES < MAX_LANES && width == VECTORS * S::LANES { VECTORS / 2 } else { 0 };
                for pair in 0..pairs {
                    let vectors = [sums[index][2 * pair], sums[index][2 * pair + 1]];
                    simd.store_two_u8(vectors, &mut target[2 * pair * S::LANES..]);
                }
                for vector in 2 * pairs..VECTORS {
                    simd.store_u8(sums[index][vector], &mut target[vector * S::LANES..]);
                }
            }
            return;
        }
        for index in 0..ROWS {
            let row = first_row + index;
            let target = match &mut self.output {
                Some(output) => &mut output.row::<f32>(row)[column..][..width],
                None => &mut self.open[(row - self.origin[0]) * self.pitch + column - self.origin[1]..][..width],
            };
            for vector in 0..VECTORS {
                simd.store(sums[index][vector], &mut target[vector * S::LANES..]);
            }
        }
    }
}

/// The vectors of `elements`, of which only the last may be short. Words keep their bits.
#[inline(always)]
fn load<S: Simd, T: Stored, const VECTORS: usize>(simd: S, elements: &[T]) -> [S::Vector; VECTORS] {
    let mut vectors = [simd.splat(0.0); VECTORS];
    for vector in 0..VECTORS {
        vectors[vector] = T::load(simd, &elements[vector * S::LANES..]);
    }
    vectors
}
