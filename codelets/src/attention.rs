//! One head of scaled dot-product attention, and its gradients.
//!
//! Queries are taken a block at a time, so memory is linear in the lengths. The gradient computes the weights again.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored, math};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Output, Result, with_float, with_simd};

use crate::gemm::{Matrix, multiply};
use crate::pack::{Pack, Piece};
use crate::reduce::Reduction;

const BLOCK: usize = 48;

/// One for each query of a block.
type Factors = [f32; BLOCK];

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
    /// The type of all but the mask.
    pub dtype: DType,
    /// How many queries there are.
    pub queries: usize,
    /// How many keys and values there are: at least 1.
    pub keys: usize,
    /// The elements of a query or key, and those of a value. Each is at least 1.
    pub widths: [usize; 2],
    /// From one row to the next in the queries, keys, values, mask, condition and result's gradient.
    pub steps: [usize; 6],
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

/// The queries that are worked on together, and what hides keys from them.
#[derive(Clone, Copy)]
struct Block<'a> {
    first: usize,
    count: usize,
    /// How many keys any of them may see.
    seen: usize,
    mask: &'a [u8],
    condition: &'a [u8],
}

/// Rows of `f32` in scratch memory.
struct Rows<'a> {
    words: &'a mut [f32],
    pitch: usize,
}

impl Rows<'_> {
    fn from(&self, row: usize) -> Matrix<'_> {
        Matrix { words: &self.words[row * self.pitch..], row_step: self.pitch, column_step: 1 }
    }

    fn transposed(&self) -> Matrix<'_> {
        Matrix { words: self.words, row_step: 1, column_step: self.pitch }
    }

    /// Becomes, or gains, the product of `a` and `b`, whose sizes are the rows, the terms and the columns.
    fn multiply(&mut self, cpu: Cpu, a: Matrix<'_>, b: &Rows<'_>, sizes: [usize; 3], adds: bool) {
        multiply(cpu, a, (b.words, b.pitch), (self.words, self.pitch), sizes, adds);
    }

    /// Multiplies the first `width` elements of the first rows, each by its factor.
    fn scale(&mut self, cpu: Cpu, factors: &[f32], width: usize) {
        with_simd!(cpu, |simd| for (row, &factor) in self.words.chunks_mut(self.pitch).zip(factors) {
            scale_row(simd, row, factor, width);
        });
    }

    /// Writes so many rows to `output`, from its row `first` on.
    fn store(&self, cpu: Cpu, dtype: DType, output: &mut Output<'_>, first: usize, rows: usize) {
        with_float!(dtype, |T| with_simd!(cpu, |simd| for row in 0..rows {
            store_row::<_, T>(simd, &self.words[row * self.pitch..], output.row(first + row));
        }));
    }
}

#[inline(always)]
fn scale_row<S: Simd>(simd: S, row: &mut [f32], factor: f32, width: usize) {
    for part in row[..width.next_multiple_of(S::LANES)].chunks_exact_mut(S::LANES) {
        simd.store(simd.mul(simd.load(part), simd.splat(factor)), part);
    }
}

#[inline(always)]
fn store_row<S: Simd, T: Stored>(simd: S, source: &[f32], target: &mut [T]) {
    for (source, target) in source.chunks_exact(S::LANES).zip(target.chunks_mut(S::LANES)) {
        T::store(simd, simd.load(source), target);
    }
}

impl Attention {
    /// The rows and the pitch of each matrix in scratch memory. A spare vector keeps long rows out of one cache set.
    fn matrices(&self) -> [[usize; 2]; 11] {
        let [key, value, all] =
            [self.widths[0], self.widths[1], self.keys + MAX_LANES].map(|size| size.next_multiple_of(MAX_LANES));
        let (keys, back) = (self.keys, usize::from(self.is_gradient));
        [
            [BLOCK, key],
            [self.widths[0], all],
            [BLOCK, all],
            [BLOCK, key.max(value)],
            [keys * (1 - back), value],
            [BLOCK * back, value],
            [self.widths[1] * back, all],
            [BLOCK * back, all],
            [keys * back, key],
            [keys * back, key],
            [keys * back, value],
        ]
    }

    /// The size of the scratch operand.
    pub fn scratch_bytes(&self) -> usize {
        self.matrices().iter().map(|[rows, pitch]| rows * pitch * size_of::<f32>()).sum()
    }

    /// Widens `rows` of an operand, with `width` elements each, into `target`.
    fn load(
        &self,
        cpu: Cpu,
        source: (&[u8], usize),
        rows: std::ops::Range<usize>,
        width: usize,
        target: &mut Rows<'_>,
        transposes: bool,
    ) {
        let ((bytes, step), dtype) = (source, self.dtype);
        let (sizes, steps) =
            if transposes { ([width, rows.len()], [1, step]) } else { ([rows.len(), width], [step, 1]) };
        let (row_step, column_step, pieces) = (steps[0], steps[1], Vec::new());
        let pack = Pack {
            dtype,
            round: dtype,
            pair: None,
            row_step,
            column_step,
            width: target.pitch,
            panel_pitch: 0,
            pieces,
        };
        pack.copy(
            cpu,
            &[Piece { source: rows.start * step, target: 0, rows: sizes[0], columns: sizes[1] }],
            bytes,
            target.words,
        );
    }

    /// Turns a block's scores into weights, and gives the factor that normalises each query's.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, scores: &mut Rows<'_>, block: Block<'_>) -> Factors {
        let Block { first, count, seen, mask, condition } = block;
        let (lowest, zero, scale) = (simd.splat(f32::NEG_INFINITY), simd.splat(0.0), simd.splat(self.scale));
        let visible = |query: usize| if self.is_causal { seen.min(query + 1) } else { seen };
        let (mut factors, lanes) =
            ([0.0; BLOCK], simd.load(&std::array::from_fn::<_, MAX_LANES, _>(|lane| lane as f32)));
        // One pass over all rows at a time lets a row start while the last one's lanes are still being combined.
        for ((query, row), top) in (first..first + count).zip(scores.words.chunks_mut(scores.pitch)).zip(&mut factors) {
            let (last, start, mut largest) =
                ((visible(query) - 1) / S::LANES * S::LANES, query * self.steps[3], simd.splat(f32::MIN));
            let (whole, rest) = row.split_at_mut(last);
            macro_rules! pass {
                (|$score:ident, $key:ident| $masked:expr) => {{
                    for (vector, part) in whole.chunks_exact_mut(S::LANES).enumerate() {
                        let ($score, $key) = (simd.mul(simd.load(part), scale), vector * S::LANES);
                        let score = $masked;
                        largest = simd.max(score, largest);
                        simd.store(score, part);
                    }
                    let ($score, $key) = (simd.mul(simd.load(rest), scale), last);
                    $masked
                }};
            }
            let score = if !condition.is_empty() {
                let terms = &bytemuck::cast_slice::<_, f32>(mask)[start..];
                let shown = &condition[query * self.steps[4]..];
                pass!(|score, key| {
                    let term = simd.load(&terms[key..]);
                    simd.select(simd.equal(u8::load(simd, &shown[key..]), zero), term, simd.add(score, term))
                })
            } else if self.adds_mask {
                let terms = &bytemuck::cast_slice::<_, f32>(mask)[start..];
                pass!(|score, key| simd.add(score, simd.load(&terms[key..])))
            } else if mask.is_empty() {
                pass!(|score, _key| score)
            } else {
                pass!(|score, key| simd.select(simd.equal(u8::load(simd, &mask[start + key..]), zero), lowest, score))
            };
            let score = simd.select(simd.less(lanes, simd.splat((visible(query) - last) as f32)), score, lowest);
            simd.store(score, rest);
            *top = simd.first(Reduction::Max.across(simd, simd.max(score, largest)));
        }
        for ((query, row), factor) in
            (first..first + count).zip(scores.words.chunks_mut(scores.pitch)).zip(&mut factors)
        {
            let (row, hidden) =
                row[..seen.next_multiple_of(S::LANES)].split_at_mut(visible(query).next_multiple_of(S::LANES));
            let (largest, mut sum) = (simd.splat(*factor), zero);
            for part in row.chunks_exact_mut(S::LANES) {
                let power = math::decay(simd, simd.sub(simd.load(part), largest));
                sum = simd.add(sum, power);
                simd.store(power, part);
            }
            if !hidden.is_empty() {
                hidden.fill(0.0);
            }
            *factor = simd.first(simd.sum_lanes(sum));
            if self.undefined == Undefined::Zero && factor.is_nan() {
                row.fill(0.0);
                *factor = 0.0;
            }
        }
        let blind = if self.undefined == Undefined::Nan { f32::NAN } else { 0.0 };
        factors.map(|sum| if sum == 0.0 { blind } else { sum.recip() })
    }

    /// Turns the weights' gradients, which have been multiplied by the factors, into those of the unscaled scores.
    #[inline(always)]
    fn unweigh<S: Simd>(
        &self,
        simd: S,
        (weights, factors): (&Rows<'_>, &[f32]),
        gradients: &mut Rows<'_>,
        Block { first, seen, condition, .. }: Block<'_>,
    ) {
        // Whatever lies under such a weight does not count. NaN equals no weight.
        let ignored = simd.splat(if self.undefined == Undefined::ZeroIfBlind { 0.0 } else { f32::NAN });
        let (length, zero, mut shifts) = (seen.next_multiple_of(S::LANES), simd.splat(0.0), [0.0; BLOCK]);
        let rows = || weights.words.chunks(weights.pitch).map(|row| row[..length].chunks_exact(S::LANES));
        for (((weights, row), shift), factor) in
            rows().zip(gradients.words.chunks_mut(weights.pitch)).zip(&mut shifts).zip(factors)
        {
            if self.undefined != Undefined::ZeroIfBlind {
                // Neither the lanes past the last key nor weights that were replaced by zeros pass anything back.
                row[if *factor == 0.0 { 0 } else { seen }..length].fill(0.0);
            }
            let mut along = zero;
            for (weight, part) in weights.zip(row.chunks_exact_mut(S::LANES)) {
                let weight = simd.load(weight);
                let term = simd.select(simd.equal(weight, ignored), zero, simd.mul(weight, simd.load(part)));
                along = simd.add(along, term);
                simd.store(term, part);
            }
            *shift = -simd.first(simd.sum_lanes(along)) * factor;
        }
        for ((weights, row), &shift) in
            rows().zip(gradients.words.chunks_mut(weights.pitch)).zip(&shifts[..factors.len()])
        {
            for (weight, part) in weights.zip(row.chunks_exact_mut(S::LANES)) {
                let slope = simd.mul_add(simd.load(weight), simd.splat(shift), simd.load(part));
                simd.store(simd.mul(slope, simd.splat(self.scale)), part);
            }
        }
        if condition.is_empty() {
            return;
        }
        for (query, row) in (first..first + factors.len()).zip(gradients.words.chunks_mut(weights.pitch)) {
            let shown = &condition[query * self.steps[4]..][..seen];
            for (part, shown) in row.chunks_exact_mut(S::LANES).zip(shown.chunks(S::LANES)) {
                simd.store(simd.select(simd.equal(u8::load(simd, shown), zero), zero, simd.load(part)), part);
            }
        }
    }
}

impl Kernel for Attention {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let mut scratch = operands.write::<f32>(0);
        let take = |[rows, pitch]: [usize; 2]| Rows {
            words: scratch.split_off_mut(..rows * pitch).unwrap_or_default(),
            pitch,
        };
        let [queries, keys_across, weights, result, values, seeds, values_across, slopes, keys, key_sums, value_sums] =
            &mut self.matrices().map(take);
        let source = |index: usize| (operands.read::<u8>(1 + index), self.steps[index]);
        let ([key_width, value_width], all) = (self.widths, 0..self.keys);
        self.load(cpu, source(1), all.clone(), key_width, keys_across, true);
        if self.is_gradient {
            self.load(cpu, source(2), all.clone(), value_width, values_across, true);
            self.load(cpu, source(1), all, key_width, keys, false);
            key_sums.words.fill(0.0);
            value_sums.words.fill(0.0);
        } else {
            self.load(cpu, source(2), all, value_width, values, false);
        }
        for first in (0..self.queries).step_by(BLOCK) {
            let count = BLOCK.min(self.queries - first);
            let seen = if self.is_causal { self.keys.min(first + count) } else { self.keys };
            self.load(cpu, source(0), first..first + count, key_width, queries, false);
            weights.multiply(cpu, queries.from(0), keys_across, [count, key_width, seen], false);
            let block = Block { first, count, seen, mask: operands.read(4), condition: operands.read(5) };
            let scores = &mut *weights;
            let factors = &with_simd!(cpu, |simd| self.weigh(simd, scores, block))[..count];
            if !self.is_gradient {
                result.multiply(cpu, weights.from(0), values, [count, seen, value_width], false);
                result.scale(cpu, factors, value_width);
                result.store(cpu, self.dtype, &mut operands.output(6), first, count);
                continue;
            }
            self.load(cpu, source(5), first..first + count, value_width, seeds, false);
            seeds.scale(cpu, factors, value_width);
            value_sums.multiply(cpu, weights.transposed(), seeds, [seen, count, value_width], true);
            slopes.multiply(cpu, seeds.from(0), values_across, [count, value_width, seen], false);
            let (weights, gradients) = (&*weights, &mut *slopes);
            with_simd!(cpu, |simd| self.unweigh(simd, (weights, factors), gradients, block));
            key_sums.multiply(cpu, slopes.transposed(), queries, [seen, count, key_width], true);
            result.multiply(cpu, slopes.from(0), keys, [count, seen, key_width], false);
            result.store(cpu, self.dtype, &mut operands.output(7), first, count);
        }
        if self.is_gradient {
            key_sums.store(cpu, self.dtype, &mut operands.output(8), 0, self.keys);
            value_sums.store(cpu, self.dtype, &mut operands.output(9), 0, self.keys);
        }
        Ok(())
    }
}
