//! The attention of some queries in the heads that share one head of keys.
//!
//! ```text
//! for each pass of up to PASS_BLOCKS blocks of queries
//!     for each chunk of keys that they see
//!         pack its keys and values, unless the rows are few
//!         for each block, with the keys that it needs
//!             scores   = queries × keysᵀ                     product
//!             weights  = exp(masked scores − row maximum)    softmax.rs
//!             weighted = join(weighted, weights × values)    product, totals.rs
//!     result = weighted / row sum
//! ```
//!
//! A block holds the same queries of each head, one head after the other. Every sum takes its terms in the order of
//! their positions, and a hidden key adds an exact zero. So a query gets the same bits alone as in any block.
//!
//! A single block can also be split over its keys: each call then leaves the sums of its chunks, and [`join_chunks`]
//! joins them in the same order.

use std::ops::Range;

use half::bf16;
use serde::{Deserialize, Serialize};
use tilewright_macros::codelet;
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Float, Result, View, ViewMut};

use super::softmax::Block;
use super::totals::{Totals, scale_rows};
use super::visibility::Visibility;
use super::{BLOCK, CHUNK, Masks, PANEL, Settings};
use crate::tile::{Destination, FEW_ROWS, Left, Multiplier, Packed, Right, Scratch};

/// So many blocks share the packing of a chunk, and still fit the second-level cache with it.
const PASS_BLOCKS: usize = 6;

/// The part of an attention that one call does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// The heads that lie side by side in its queries and its result. There are at most [`BLOCK`].
    pub heads: usize,
    /// The index of its first query in the sequence.
    pub first_query: usize,
    /// How many keys there is room for.
    pub keys: usize,
    /// Whether the keys are those of a cache: panels of `[width, PANEL]`, one under the other.
    pub has_panels: bool,
    /// Its chunks, if it does not take them all.
    pub split: Option<Split>,
}

/// Every `count`-th chunk, from `index` on. That shares the work evenly however many keys are in use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Split {
    /// The first chunk.
    pub index: usize,
    /// The number of calls that share the chunks.
    pub count: usize,
}

impl Share {
    /// The queries in a block.
    pub fn block_queries(heads: usize) -> usize {
        BLOCK / heads
    }

    /// The rows of a pass. A single chunk stays packed from one pass to the next, so then one block is enough.
    fn pass_rows(&self, queries: usize) -> usize {
        let blocks = if self.keys > CHUNK { PASS_BLOCKS } else { 1 };
        BLOCK * blocks.min(queries.div_ceil(Self::block_queries(self.heads)))
    }

    fn chunk_keys(&self) -> usize {
        self.keys.min(CHUNK)
    }

    /// The rows and the columns of a chunk's packed keys.
    fn packed_size(&self, width: usize) -> [usize; 2] {
        if self.has_panels { [self.chunk_keys().div_ceil(PANEL) * width, PANEL] } else { [width, self.chunk_keys()] }
    }
}

/// The chunks that hold some of these keys.
fn chunks_of(keys: &Range<usize>) -> Range<usize> {
    if keys.is_empty() { 0..0 } else { keys.start / CHUNK..keys.end.div_ceil(CHUNK) }
}

/// A call that is split fills `partials` and not `result`. Each of its chunks gets a block of rows there, with the sums
/// of the weighted values and then the two [`Totals`].
#[codelet(overwrites)]
pub(crate) fn attention<T: Float, C: Float>(
    simd: impl Simd,
    multiplier: Multiplier,
    queries: View<T>,
    keys: View<C>,
    values: View<C>,
    mask: View<u8>,
    terms: View<f32>,
    condition: View<u8>,
    live: View<i64>,
    result: ViewMut<T>,
    partials: ViewMut<f32>,
    #[size(share.packed_size(queries.columns() / share.heads)[0], share.packed_size(0)[1])] packed_keys: Packed,
    #[size(share.chunk_keys(), values.columns())] packed_values: Packed,
    #[size(share.pass_rows(queries.rows()), queries.columns() / share.heads)] wide_queries: Scratch<f32>,
    #[size(settings.if_narrow(share.pass_rows(queries.rows())), queries.columns() / share.heads)]
    narrow_queries: Scratch<bf16>,
    #[size(BLOCK, share.chunk_keys())] weights: Scratch<f32>,
    #[size(settings.if_narrow(BLOCK), share.chunk_keys())] narrow_weights: Scratch<bf16>,
    #[size(share.pass_rows(queries.rows()), values.columns())] weighted: Scratch<f32>,
    #[size(BLOCK, values.columns())] addend: Scratch<f32>,
    settings: &Settings,
    share: &Share,
) -> Result {
    let visibility = Visibility::new(settings, Masks { mask, terms, condition }, live, share.first_query, share.keys)?;
    let chunk = Chunk {
        multiplier: settings.multiplier(multiplier),
        keys: keys.into(),
        values: values.into(),
        has_panels: share.has_panels,
        has_few_rows: queries.rows() * share.heads <= FEW_ROWS,
        packed_keys,
        packed_values,
        range: 0..0,
    };
    let queries = Queries { all: queries.into(), wide: wide_queries, narrow: narrow_queries };
    let mut forward = Forward { settings, share, visibility, queries, chunk, weights, narrow_weights };
    match share.split {
        None => forward.all_chunks(simd, weighted, addend, result.into()),
        Some(split) => forward.some_chunks(simd, split, addend, partials),
    }
    Ok(())
}

/// Joins the `partials` of all calls of a split, which lie one under the other. `share` is that of the first.
#[codelet(overwrites)]
pub(crate) fn join_chunks<T: Float>(
    simd: impl Simd,
    multiplier: Multiplier,
    partials: View<f32>,
    live: View<i64>,
    result: ViewMut<T>,
    #[size(result.rows() * share.heads, partials.columns() - 2)] mut weighted: Scratch<f32>,
    settings: &Settings,
    share: &Share,
) -> Result {
    let masks = Masks { mask: View::new(&[], 0, 0), terms: View::new(&[], 0, 0), condition: View::new(&[], 0, 0) };
    let seen = Visibility::new(settings, masks, live, 0, share.keys)?.keys_of_any(&(0..result.rows()));
    let count = share.split.map_or(1, |split| split.count);
    let [rows, width] = [weighted.rows(), weighted.columns()];
    let mut totals = Totals::EMPTY;
    weighted.fill(0.0);
    for chunk in chunks_of(&seen) {
        let first = chunk % count * (partials.rows() / count) + chunk / count * rows;
        let own = partials.block(first..first + rows, ..);
        totals.join(simd, &mut weighted, &Totals::load(own.block(.., width..)), own.block(.., ..width));
    }
    finish(simd, multiplier, &totals.factors(settings.undefined), weighted, result.into());
    Ok(())
}

/// Normalises a block, and puts its heads side by side in `result`.
fn finish<S: Simd>(simd: S, multiplier: Multiplier, factors: &[f32], mut block: ViewMut<f32>, mut result: Destination) {
    let [queries, columns] = result.size();
    let width = block.columns();
    scale_rows(simd, block.block_mut(.., ..), factors);
    for head in 0..columns / width {
        let own = block.block(head * queries..(head + 1) * queries, ..);
        multiplier.copy(own, result.block(0..queries, head * width..(head + 1) * width));
    }
}

/// All queries of a call, and those of a pass in the product's type.
struct Queries<'a> {
    all: Left<'a>,
    wide: Scratch<'a, f32>,
    narrow: Scratch<'a, bf16>,
}

impl Queries<'_> {
    fn count(&self) -> usize {
        self.all.size()[0]
    }

    /// Copies some queries of each head to the rows from `first_row` on.
    fn stage(&mut self, multiplier: Multiplier, queries: &Range<usize>, first_row: usize) {
        let width = self.wide.columns();
        for head in 0..self.all.size()[1] / width {
            let rows = first_row + head * queries.len()..first_row + (head + 1) * queries.len();
            let target: Destination = match self.narrow.rows() {
                0 => self.wide.block_mut(rows, ..).into(),
                _ => self.narrow.block_mut(rows, ..).into(),
            };
            multiplier.convert(self.all.block(queries.clone(), head * width..(head + 1) * width), target);
        }
    }

    fn staged(&self, rows: Range<usize>) -> Left<'_> {
        if self.narrow.rows() == 0 { self.wide.block(rows, ..).into() } else { self.narrow.block(rows, ..).into() }
    }
}

/// The keys and the values of one chunk, as right sides. A few rows read them where they are, as far as they can.
struct Chunk<'a> {
    multiplier: Multiplier,
    keys: Left<'a>,
    values: Left<'a>,
    has_panels: bool,
    has_few_rows: bool,
    packed_keys: Packed<'a>,
    packed_values: Packed<'a>,
    /// The keys that it holds.
    range: Range<usize>,
}

impl<'a> Chunk<'a> {
    /// Makes it hold these keys, each of `width` elements.
    fn open(&mut self, keys: &Range<usize>, width: usize) {
        if std::mem::replace(&mut self.range, keys.clone()) == *keys {
            return;
        }
        if !self.has_panels {
            self.multiplier
                .pack(self.keys.block(keys.clone(), 0..width).transposed().into_right(), &mut self.packed_keys);
        } else if !self.has_few_rows {
            let panels = self.panels(keys.start / PANEL..keys.end.div_ceil(PANEL), width);
            self.multiplier.pack(panels.into_right(), &mut self.packed_keys);
        }
        if !self.has_few_rows {
            self.multiplier.pack(self.value_rows(keys.clone()).into_right(), &mut self.packed_values);
        }
    }

    fn panels(&self, panels: Range<usize>, width: usize) -> Left<'a> {
        self.keys.block(panels.start * width..panels.end * width, 0..PANEL)
    }

    fn value_rows(&self, keys: Range<usize>) -> Left<'a> {
        self.values.block(keys, 0..self.values.size()[1])
    }

    fn within(&self, keys: &Range<usize>) -> Range<usize> {
        keys.start - self.range.start..keys.end - self.range.start
    }

    /// `scores = queries × keysᵀ`, for keys that start at a panel.
    fn score(&self, queries: Left, keys: &Range<usize>, scores: &mut Scratch<f32>) {
        let [rows, width] = queries.size();
        if !self.has_panels {
            let right = self.packed_keys.block(.., self.within(keys));
            return self.multiplier.multiply(queries, right, scores.block_mut(..rows, ..keys.len()));
        }
        for first in keys.clone().step_by(PANEL) {
            let count = PANEL.min(keys.end - first);
            let target = scores.block_mut(..rows, first - keys.start..first - keys.start + count);
            if self.has_few_rows {
                // The values come next, and have as many bytes.
                let multiplier = self.multiplier.prefetching_floats(self.value_rows(first..first + count));
                let panel = self.panels(first / PANEL..first / PANEL + 1, width).block(0..width, 0..count);
                multiplier.multiply(queries, panel.into_right(), target);
            } else {
                let row = (first - self.range.start) / PANEL * width;
                self.multiplier.multiply(queries, self.packed_keys.block(row..row + width, ..count), target);
            }
        }
    }

    /// `sums = weights × values`. A few rows meanwhile prefetch the keys of the chunk that starts at `next`.
    fn weigh_values(&self, weights: Left, keys: &Range<usize>, next: Range<usize>, sums: ViewMut<f32>) {
        let mut multiplier = self.multiplier;
        let right: Right = match self.has_few_rows {
            true => self.value_rows(keys.clone()).into_right(),
            false => self.packed_values.block(self.within(keys), ..),
        };
        if self.has_few_rows && self.has_panels && !next.is_empty() {
            let width = self.keys.size()[0] / self.values.size()[0].div_ceil(PANEL);
            multiplier =
                multiplier.prefetching_floats(self.panels(next.start / PANEL..next.end.div_ceil(PANEL), width));
        }
        multiplier.multiply(weights, right, sums);
    }
}

struct Forward<'a> {
    settings: &'a Settings,
    share: &'a Share,
    visibility: Visibility<'a>,
    queries: Queries<'a>,
    chunk: Chunk<'a>,
    weights: Scratch<'a, f32>,
    narrow_weights: Scratch<'a, bf16>,
}

impl Forward<'_> {
    /// The keys of a chunk, as far as any query of the call sees them.
    fn keys_in(&self, chunk: usize) -> Range<usize> {
        chunk * CHUNK..self.visibility.keys_of(self.queries.count() - 1).end.min((chunk + 1) * CHUNK)
    }

    /// Sets `sums` to the weighted values of one chunk, for the block that is staged from `first_row` on. It gives
    /// nothing and leaves them as they are if the block sees none of the chunk.
    fn weigh_chunk<S: Simd>(
        &mut self,
        simd: S,
        queries: &Range<usize>,
        first_row: usize,
        chunk: usize,
        sums: ViewMut<f32>,
    ) -> Option<Totals> {
        let all = self.keys_in(chunk);
        let keys = Some(self.visibility.needed(queries, all.clone())).filter(|keys| !keys.is_empty())?;
        let block = Block { queries: queries.clone(), heads: self.share.heads, keys };
        let (rows, count) = (block.rows(), block.keys.len());
        self.chunk.open(&all, self.queries.wide.columns());
        self.chunk.score(self.queries.staged(first_row..first_row + rows), &block.keys, &mut self.weights);
        let totals = self.settings.softmax(simd, &self.visibility, &mut self.weights, &block);
        let mut weights: Left = self.weights.block(..rows, ..count).into();
        if self.settings.is_narrow {
            self.chunk.multiplier.convert(weights, self.narrow_weights.block_mut(..rows, ..count).into());
            weights = self.narrow_weights.block(..rows, ..count).into();
        }
        let next = chunk + self.share.split.map_or(1, |split| split.count);
        self.chunk.weigh_values(weights, &block.keys, self.keys_in(next), sums);
        Some(totals)
    }

    // This and the next stay functions of their own, so that they are not compiled again for each element type.
    #[inline(never)]
    fn all_chunks<S: Simd>(
        &mut self,
        simd: S,
        mut weighted: Scratch<f32>,
        mut addend: Scratch<f32>,
        mut result: Destination,
    ) {
        let (heads, count) = (self.share.heads, self.queries.count());
        let block_queries = Share::block_queries(heads);
        let pass_queries = weighted.rows() / BLOCK * block_queries;
        for first in (0..count).step_by(pass_queries) {
            let pass = first..count.min(first + pass_queries);
            let blocks = pass.clone().step_by(block_queries).map(|first| first..count.min(first + block_queries));
            let blocks = blocks
                .enumerate()
                .map(|(index, queries)| (index, index * BLOCK..index * BLOCK + heads * queries.len(), queries));
            blocks
                .clone()
                .for_each(|(_, rows, queries)| self.queries.stage(self.chunk.multiplier, &queries, rows.start));

            let mut totals: [Option<Totals>; PASS_BLOCKS] = [None; PASS_BLOCKS];
            for chunk in chunks_of(&self.visibility.keys_of_any(&pass)) {
                for (index, rows, queries) in blocks.clone() {
                    let mut own = weighted.block_mut(rows.clone(), ..);
                    let Some(so_far) = &mut totals[index] else {
                        totals[index] = self.weigh_chunk(simd, &queries, rows.start, chunk, own);
                        continue;
                    };
                    if let Some(next) =
                        self.weigh_chunk(simd, &queries, rows.start, chunk, addend.block_mut(..rows.len(), ..))
                    {
                        so_far.join(simd, &mut own, &next, addend.block(..rows.len(), ..));
                    }
                }
            }

            for (index, rows, queries) in blocks {
                let mut own = weighted.block_mut(rows, ..);
                if totals[index].is_none() {
                    own.fill(0.0);
                }
                let factors = totals[index].unwrap_or(Totals::EMPTY).factors(self.settings.undefined);
                finish(simd, self.chunk.multiplier, &factors, own, result.block(queries, 0..result.size()[1]));
            }
        }
    }

    #[inline(never)]
    fn some_chunks<S: Simd>(&mut self, simd: S, split: Split, mut sums: Scratch<f32>, mut partials: ViewMut<f32>) {
        let queries = 0..self.queries.count();
        let rows = queries.len() * self.share.heads;
        let width = sums.columns();
        self.queries.stage(self.chunk.multiplier, &queries, 0);
        for chunk in
            chunks_of(&self.visibility.keys_of_any(&queries)).filter(|chunk| chunk % split.count == split.index)
        {
            let totals = self.weigh_chunk(simd, &queries, 0, chunk, sums.block_mut(..rows, ..));
            if totals.is_none() {
                sums.fill(0.0);
            }
            let own = chunk / split.count * rows..(chunk / split.count + 1) * rows;
            self.chunk.multiplier.copy(sums.block(..rows, ..), partials.block_mut(own.clone(), ..width));
            totals.unwrap_or(Totals::EMPTY).store(partials.block_mut(own, width..));
        }
    }
}
