//! The epilogue: what is done to the sums of a product on their way to memory, while they are in registers or in L1.

mod activation;
mod expression;
mod fixed;
#[allow(unsafe_code)]
mod registers;

use std::sync::Arc;

pub use activation::Activation;
pub(super) use expression::ExpressionWriter;
pub(super) use fixed::FixedWriter;
pub(super) use registers::RegisterWriter;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, DType, Operands, Result};

use super::prefetch::{EpiloguePrefetcher, Stream};
use crate::strip::Program;

/// The index of the first output among a product's operands.
pub const FIRST_OUTPUT: usize = 3;

/// What becomes of the sums of a product. Its operands start at [`FIRST_OUTPUT`]: the outputs as rows, its inputs, and
/// for an expression its scratch memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Epilogue {
    /// `clamp(sums × scale + bias + addend)`, which is compiled into the micro-kernels. Each step is optional, and its
    /// input holds `f32`.
    Fixed {
        /// Whether the sums are multiplied by one number.
        scale: bool,
        /// Whether a number for each column is added.
        bias: bool,
        /// If a matrix is added, the distance between its rows.
        addend: Option<usize>,
        /// The least and the greatest result. NaN stays NaN.
        bounds: Option<[f32; 2]>,
        /// What takes the place of the bounds. The output is then `f32`.
        activation: Option<Activation>,
        /// The output's type.
        dtype: DType,
    },
    /// The sums are added to an `f32` output.
    Accumulate {
        /// How many of the output's rows are set to zero first.
        clear_rows: usize,
    },
    /// Any element-wise expression, which is interpreted in strips.
    Expression {
        /// The arithmetic. Its input 0 is the sums.
        program: Arc<Program>,
        /// Its other inputs.
        inputs: Arc<[EpilogueInput]>,
        /// The types of its outputs.
        outputs: Arc<[DType]>,
    },
}

impl Epilogue {
    /// Stores the sums as `dtype`, and does nothing else.
    pub fn identity(dtype: DType) -> Self {
        Self::Fixed { scale: false, bias: false, addend: None, bounds: None, activation: None, dtype }
    }
}

/// A tensor whose operand starts at the outputs' first row and column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpilogueInput {
    /// Its type.
    pub dtype: DType,
    /// In elements.
    pub row_stride: usize,
    /// In elements.
    pub column_stride: usize,
}

/// Applies an [`Epilogue`] with the operands of a running vertex, and writes the results.
pub(super) enum Writer<'a> {
    Fixed(FixedWriter<'a>),
    Expression(ExpressionWriter<'a>),
}

impl<'a> Writer<'a> {
    pub(super) fn new(cpu: Cpu, epilogue: &'a Epilogue, operands: &'a Operands<'a>) -> Result<Self> {
        Ok(match epilogue {
            &Epilogue::Fixed { scale, bias, addend, bounds, activation, dtype } => {
                let mut inputs = (FIRST_OUTPUT + 1..).map(|operand| operands.read::<f32>(operand));
                let mut next_if = |is_present: bool| if is_present { inputs.next() } else { None };
                let scale = next_if(scale).map_or(1.0, |scale| scale[0]);
                let bias = next_if(bias);
                let addend = next_if(addend.is_some()).zip(addend);
                let output = operands.output(FIRST_OUTPUT);
                Self::Fixed(FixedWriter { output, dtype, scale, bias, addend, bounds, activation, accumulates: false })
            }
            Epilogue::Accumulate { clear_rows } => {
                let mut output = operands.output(FIRST_OUTPUT);
                (0..*clear_rows).for_each(|row| output.row::<f32>(row).fill(0.0));
                Self::Fixed(FixedWriter {
                    output,
                    dtype: DType::F32,
                    scale: 1.0,
                    bias: None,
                    addend: None,
                    bounds: None,
                    activation: None,
                    accumulates: true,
                })
            }
            Epilogue::Expression { program, inputs, outputs } => {
                Self::Expression(ExpressionWriter::new(cpu, operands, program, inputs, outputs)?)
            }
        })
    }

    /// A prefetcher for the matrices that it will read or write. A fixed epilogue's output is among them only `with_output`.
    pub(super) fn prefetcher(&mut self, with_output: bool) -> EpiloguePrefetcher {
        let mut prefetcher = EpiloguePrefetcher::default();
        match self {
            Self::Fixed(FixedWriter { addend, output, dtype, .. }) => {
                if let Some((addend, pitch)) = addend {
                    prefetcher.add(Stream::new(addend.as_ptr().cast(), *pitch * size_of::<f32>(), DType::F32));
                }
                if with_output {
                    let (start, pitch) = output.grid::<u8>(0, 0);
                    prefetcher.add(Stream::new(start, pitch, *dtype));
                }
            }
            Self::Expression(expression) => expression.add_streams(&mut prefetcher),
        }
        prefetcher
    }

    /// Ends some rows, of which every column has been written.
    pub(super) fn finish(&mut self, cpu: Cpu, rows: &[usize]) {
        if let Self::Fixed(fixed) = self {
            fixed.activate(cpu, rows);
        }
    }
}
