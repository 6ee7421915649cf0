//! Some neighbouring heads of scaled dot-product attention, and its gradients.
//!
//! Queries are taken a block at a time, so memory is linear in the lengths. The gradient computes the weights again.
//!
//! ```text
//! for each head, and each block of its queries
//!     scores  = queries × keysᵀ                    product
//!     weights = exp(masked scores − row maximum)   softmax.rs
//!     result  = weights × values / row sum         product
//! ```

mod buffer;
mod softmax;

use std::ops::Range;

use buffer::{Buffer, Source};
use serde::{Deserialize, Serialize};
use softmax::Block;
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_simd};

use crate::gemm::{Format, MicroKernel};

/// The queries in a block: whole micro-tiles, and whole words of any format.
const BLOCK: usize = 48;

// The indices of the operands.
const SCRATCH: usize = 0;
const QUERIES: usize = 1;
const KEYS: usize = 2;
const VALUES: usize = 3;
const MASK: usize = 4;
const CONDITION: usize = 5;
const RESULT: usize = 6;
// Those of the gradient. The seed is the result's gradient.
const SEED: usize = 6;
const QUERY_GRADIENT: usize = 7;
const KEY_GRADIENT: usize = 8;
const VALUE_GRADIENT: usize = 9;

/// What a query gets whose softmax is not defined, because its scores are all -∞, or one of them is NaN or +∞.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Undefined {
    /// Weights of zero if it sees no key, and otherwise NaN. No gradient passes a weight of zero, not even NaN.
    #[default]
    ZeroIfBlind,
    /// NaN, as from a plain softmax.
    Nan,
    /// Weights of zero.
    Zero,
}

/// Operands: scratch, the queries, keys and values, the mask, the condition, and then the result; or the result's
/// gradient and the gradients of the three. A mask has a byte for each key, and an empty one allows everything.
///
/// A condition that is not empty has a byte for each key too. Where that is 0, the mask's term replaces the score.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attention {
    /// What multiplies queries by keys, and weights by values. Those are rounded to its format, and a key must fill
    /// whole words. The gradient uses it for the scores only, and does its other products in `f32`.
    pub kernel: &'static MicroKernel,
    /// The type of all but the mask.
    pub dtype: DType,
    /// How many queries there are.
    pub queries: usize,
    /// How many keys and values there are: at least 1.
    pub keys: usize,
    /// The elements of a query or key: at least 1.
    pub key_width: usize,
    /// The elements of a value: at least 1.
    pub value_width: usize,
    /// Where the rows of the inputs are.
    pub row_strides: Strides,
    /// How many heads it computes, one after another. A row of an output has them side by side.
    pub heads: usize,
    /// Where the heads of the inputs are.
    pub head_strides: Strides,
    /// The factor of the scores.
    pub scale: f32,
    /// Whether a query sees only the keys up to its own position.
    pub is_causal: bool,
    /// Whether it gives the gradients.
    pub is_gradient: bool,
    /// Whether the mask has an `f32` for each key, which is added to its score.
    pub adds_mask: bool,
    /// What a query without a softmax gets.
    pub undefined: Undefined,
}

/// From one row, or one head, to the next in each input of an [`Attention`], in elements.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Strides {
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
    pub mask: usize,
    pub condition: usize,
    pub seed: usize,
}

/// One head's share of the operands.
#[derive(Clone, Copy)]
struct Head<'a> {
    operands: &'a Operands<'a>,
    index: usize,
}

/// The matrices in scratch memory. Those that a pass does not need have no rows.
struct Workspace<'a> {
    queries: Buffer<'a>,
    transposed_keys: Buffer<'a>,
    /// A block's scores, and then its weights before they are normalised.
    weights: Buffer<'a>,
    /// A block of the result, or of the queries' gradient.
    result: Buffer<'a>,
    // Only the forward pass has these.
    values: Buffer<'a>,
    /// The weights in the kernel's format, unless that is `f32`.
    packed_weights: Buffer<'a>,
    // Only the gradient has these.
    seeds: Buffer<'a>,
    transposed_values: Buffer<'a>,
    /// The gradient of a block's weights, and then of its scores.
    slopes: Buffer<'a>,
    keys: Buffer<'a>,
    key_gradient: Buffer<'a>,
    value_gradient: Buffer<'a>,
}

impl Attention {
    /// Lays out the scratch memory. `take` gives the words of each matrix in turn.
    fn workspace<'a>(&self, mut take: impl FnMut(usize) -> &'a mut [f32]) -> Workspace<'a> {
        let mut buffer = |is_needed: bool, rows: usize, columns: usize| {
            let pitch = columns.next_multiple_of(MAX_LANES);
            Buffer { words: take(if is_needed { rows * pitch } else { 0 }), pitch }
        };
        let Self { keys, key_width, value_width, is_gradient, .. } = *self;
        let terms = self.kernel.format.terms_per_word();
        // A spare vector keeps long rows out of one cache set.
        let all_keys = keys + MAX_LANES;
        Workspace {
            queries: buffer(true, BLOCK, key_width),
            transposed_keys: buffer(true, key_width / terms, all_keys),
            weights: buffer(true, BLOCK, all_keys),
            result: buffer(true, BLOCK, key_width.max(value_width)),
            values: buffer(!is_gradient, keys.div_ceil(terms), value_width),
            packed_weights: buffer(!is_gradient && terms > 1, BLOCK, keys.div_ceil(terms) + MAX_LANES),
            seeds: buffer(is_gradient, BLOCK, value_width),
            transposed_values: buffer(is_gradient, value_width, all_keys),
            slopes: buffer(is_gradient, BLOCK, all_keys),
            keys: buffer(is_gradient, keys, key_width),
            key_gradient: buffer(is_gradient, keys, key_width),
            value_gradient: buffer(is_gradient, keys, value_width),
        }
    }

    /// The size of the scratch operand.
    pub fn scratch_bytes(&self) -> usize {
        let mut total = 0;
        self.workspace(|words| {
            total += words;
            &mut []
        });
        total * size_of::<f32>()
    }

    /// Some rows of an input.
    fn source<'a>(&self, head: Head<'a>, operand: usize, rows: Range<usize>) -> Source<'a> {
        let (row_stride, head_stride, columns) = match operand {
            QUERIES => (self.row_strides.queries, self.head_strides.queries, self.key_width),
            KEYS => (self.row_strides.keys, self.head_strides.keys, self.key_width),
            VALUES => (self.row_strides.values, self.head_strides.values, self.value_width),
            _ => (self.row_strides.seed, self.head_strides.seed, self.value_width),
        };
        let first = head.index * head_stride + rows.start * row_stride;
        let bytes = &head.operands.read::<u8>(operand)[first * self.dtype.bytes()..];
        Source { bytes, dtype: self.dtype, rows: rows.len(), columns, row_stride }
    }

    /// Writes the first rows of `buffer` to some rows of an output.
    fn store(&self, cpu: Cpu, buffer: &Buffer<'_>, head: Head<'_>, operand: usize, rows: Range<usize>) {
        let width = if matches!(operand, RESULT | VALUE_GRADIENT) { self.value_width } else { self.key_width };
        let columns = head.index * width..(head.index + 1) * width;
        buffer.store(cpu, self.dtype, &mut head.operands.output(operand), rows, columns);
    }

    /// How many keys the first `queries` queries may see between them.
    fn keys_seen_by(&self, queries: usize) -> usize {
        if self.is_causal { self.keys.min(queries) } else { self.keys }
    }

    fn blocks<'a>(&self, head: Head<'a>) -> impl Iterator<Item = Block<'a>> {
        let mask_bytes = if self.adds_mask { size_of::<f32>() } else { 1 };
        let mask = &head.operands.read::<u8>(MASK)[head.index * self.head_strides.mask * mask_bytes..];
        let condition = &head.operands.read::<u8>(CONDITION)[head.index * self.head_strides.condition..];
        (0..self.queries).step_by(BLOCK).map(move |first| {
            let count = BLOCK.min(self.queries - first);
            Block { first, count, seen: self.keys_seen_by(first + count), mask, condition }
        })
    }

    /// Computes a block's weights, and returns the factor that normalises each row of them.
    fn weights(&self, cpu: Cpu, head: Head<'_>, space: &mut Workspace<'_>, block: Block<'_>) -> [f32; BLOCK] {
        let format = self.kernel.format;
        space.queries.load_left(cpu, format, self.source(head, QUERIES, block.queries()));
        let steps = self.key_width / format.terms_per_word();
        let scores = &mut space.weights;
        self.kernel.multiply(
            cpu,
            scores.product(space.queries.matrix(), &space.transposed_keys, block.count, steps, block.seen),
        );
        with_simd!(cpu, |simd| self.softmax(simd, scores, block))
    }

    fn forward(&self, cpu: Cpu, head: Head<'_>, space: &mut Workspace<'_>) {
        let format = self.kernel.format;
        // A value that no query sees must not share a word with one that is seen, in case it is NaN.
        space.values.load_right(cpu, format, self.source(head, VALUES, 0..self.keys_seen_by(self.queries)));
        for block in self.blocks(head) {
            let factors = self.weights(cpu, head, space, block);
            let steps = block.seen.div_ceil(format.terms_per_word());
            let weights = if format == Format::F32 {
                space.weights.matrix()
            } else {
                // The weights after the last key are zero, up to a whole vector.
                let weights = space.weights.as_source(block.count, steps * format.terms_per_word());
                space.packed_weights.load_left(cpu, format, weights);
                space.packed_weights.matrix()
            };
            self.kernel
                .multiply(cpu, space.result.product(weights, &space.values, block.count, steps, self.value_width));
            space.result.scale_rows(cpu, &factors[..block.count], self.value_width);
            self.store(cpu, &space.result, head, RESULT, block.queries());
        }
    }

    fn gradient(&self, cpu: Cpu, head: Head<'_>, space: &mut Workspace<'_>) {
        let Self { key_width, value_width, .. } = *self;
        let kernel = MicroKernel::for_f32(cpu.target());
        space.transposed_values.load_right_transposed(cpu, Format::F32, self.source(head, VALUES, 0..self.keys));
        space.keys.load_right(cpu, Format::F32, self.source(head, KEYS, 0..self.keys));
        space.key_gradient.words.fill(0.0);
        space.value_gradient.words.fill(0.0);
        for block in self.blocks(head) {
            let Block { count, seen, .. } = block;
            let factors = &self.weights(cpu, head, space, block)[..count];
            let Workspace {
                queries,
                weights,
                result,
                seeds,
                transposed_values,
                slopes,
                keys,
                key_gradient,
                value_gradient,
                ..
            } = space;
            if self.kernel.format != Format::F32 {
                queries.load_left(cpu, Format::F32, self.source(head, QUERIES, block.queries()));
            }
            // Scaling the seeds is cheaper than normalising the weights.
            seeds.load_left(cpu, Format::F32, self.source(head, SEED, block.queries()));
            seeds.scale_rows(cpu, factors, value_width);
            kernel.multiply(cpu, value_gradient.add_product(weights.transposed(), seeds, seen, count, value_width));
            kernel.multiply(cpu, slopes.product(seeds.matrix(), transposed_values, count, value_width, seen));
            let weights = &*weights;
            let gradients = &mut *slopes;
            with_simd!(cpu, |simd| self.softmax_gradient(simd, weights, factors, gradients, block));
            kernel.multiply(cpu, key_gradient.add_product(slopes.transposed(), queries, seen, count, key_width));
            kernel.multiply(cpu, result.product(slopes.matrix(), keys, count, seen, key_width));
            self.store(cpu, result, head, QUERY_GRADIENT, block.queries());
        }
        self.store(cpu, &space.key_gradient, head, KEY_GRADIENT, 0..self.keys);
        self.store(cpu, &space.value_gradient, head, VALUE_GRADIENT, 0..self.keys);
    }
}

impl Kernel for Attention {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let mut scratch = operands.write::<f32>(SCRATCH);
        let space = &mut self.workspace(|words| scratch.split_off_mut(..words).unwrap_or_default());
        for index in 0..self.heads {
            let head = Head { operands, index };
            space.transposed_keys.load_right_transposed(cpu, self.kernel.format, self.source(head, KEYS, 0..self.keys));
            if self.is_gradient {
                self.gradient(cpu, head, space);
            } else {
                self.forward(cpu, head, space);
            }
        }
        Ok(())
    }
}
