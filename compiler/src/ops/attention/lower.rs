//! Shares an attention among the tiles: by heads, by blocks of queries, or by chunks of keys. None changes a bit.

use std::ops::Range;

use tilewright_codelets::attention::{BLOCK, CHUNK, Settings, Share, Split};
use tilewright_codelets::built_in;
use tilewright_codelets::gemm::{Format, MicroKernel};
use tilewright_codelets::tile::TileCodelet;
use tilewright_runtime::{DType, Target};

use super::{Attention, Extras, ORDER};
use crate::Machine;
use crate::graph::{Node, Value};
use crate::lower::{BufferView, Lowering, Matrix, TileCalls};
use crate::machine::in_groups;

/// With fewer queries, or narrower heads, converting the operands to a narrow format would cost what it saves.
const MIN_NARROW_SIZE: usize = 16;
/// With so many calls for each thread, one more or less hardly matters.
const MANY_CALLS: usize = 8;

/// The operands, with whole rows.
struct Views {
    q: BufferView,
    k: BufferView,
    v: BufferView,
    /// The flags, the terms and the condition.
    masks: [Option<BufferView>; 3],
    live: Option<BufferView>,
    /// The heads of queries that share one of keys.
    group: usize,
}

/// Some queries of some consecutive heads of one sample, as one call of a codelet takes them.
#[derive(Clone)]
struct Call {
    sample: usize,
    heads: Range<usize>,
    queries: Range<usize>,
}

impl Call {
    /// Its part of a tensor that is shaped like the queries, and has those heads side by side. That of the next
    /// call is as many heads further on.
    fn rows_of(&self, view: &BufferView) -> Matrix {
        view.heads_side_by_side(self.sample, &self.heads, &self.queries)
            .stepping(view, self.heads.len() * view.strides[1])
    }
}

impl Views {
    fn keys(&self) -> usize {
        self.v.shape[2]
    }

    fn live_of(&self, call: &Call) -> Matrix {
        self.live.as_ref().map_or(self.q.no_rows(), |live| live.matrix_rows(&(call.sample..call.sample + 1), 2))
    }

    /// The views that the forward pass and the gradient have in common.
    fn inputs_of(&self, call: &Call) -> Vec<Matrix> {
        let shared = |view: &BufferView| {
            let head = view.at(call.sample).at(call.heads.start / self.group);
            head.matrix().unwrap_or(view.no_rows()).stepping(view, view.strides[1])
        };
        let mask = |view: &BufferView| {
            let first_head =
                view.heads_side_by_side(call.sample, &(call.heads.start..call.heads.start + 1), &call.queries);
            first_head.stepping(view, call.heads.len() * view.strides[1])
        };
        let mut views = vec![call.rows_of(&self.q), shared(&self.k), shared(&self.v)];
        views.extend(self.masks.iter().map(|view| view.as_ref().map_or(self.q.no_rows(), mask)));
        views.push(self.live_of(call));
        views
    }

    /// The whole call of this index, where each takes so many heads.
    fn call(&self, index: usize, heads: usize) -> Call {
        let (sample, first) = (index * heads / self.q.shape[1], index * heads % self.q.shape[1]);
        Call { sample, heads: first..first + heads, queries: 0..self.q.shape[2] }
    }

    /// Cuts a run of calls into vertices. Each is its first call, and the number of calls that it makes.
    fn vertices(&self, calls: Range<usize>, heads: usize) -> impl Iterator<Item = (Call, usize)> {
        // A vertex steps through all its operands evenly, which it cannot if two calls share their keys.
        let run = if heads == self.group { self.q.shape[1] / heads } else { 1 };
        in_groups(calls, run).map(move |(_, own)| (self.call(own.start, heads), own.len()))
    }
}

pub(super) fn lower(op: &Attention, node: &Node, lowering: &mut Lowering<'_>) {
    let mut with_whole_rows = |input: Value| match lowering.view_of(input) {
        view if view.strides[view.shape.len() - 1] == 1 || view.shape[view.shape.len() - 1] == 1 => view.clone(),
        _ => lowering.dense(input, &ORDER),
    };
    let [q, k, v] = [0, 1, 2].map(|index| with_whole_rows(node.inputs[index]));
    let Extras { mask, condition, live } = op.extras(&node.inputs);
    let [mask, condition] = [mask, condition].map(|mask| mask.map(&mut with_whole_rows));
    let seed = op.is_gradient.then(|| with_whole_rows(node.inputs[3]));
    let [flags, terms] = [DType::Bool, DType::F32].map(|dtype| mask.clone().filter(|mask| mask.dtype == dtype));
    let live = live.map(|live| lowering.dense_row_major(live));
    let views = Views { group: q.shape[1] / k.shape[1].max(1), q, k, v, masks: [flags, terms, condition], live };
    let outputs = Vec::from_iter(node.outputs.iter().map(|&output| lowering.output(output, &ORDER)));
    if views.q.shape[..2].contains(&0) || seed.is_none() && views.q.shape[2] == 0 {
        return;
    }
    let Attention { scale, is_causal, window, undefined, .. } = *op;
    let is_narrow = op.is_narrow(lowering.machine.target, &views);
    let settings = Settings { scale, is_causal, window, undefined, is_narrow };
    match seed {
        Some(seed) => lower_gradient(op, settings, &views, &seed, &outputs, lowering),
        None => Forward::new(op, settings, views, node, lowering).lower(lowering),
    }
}

impl Attention {
    /// Whether the products are in bf16. A gradient gets the same answer as its forward pass, and so the same scores.
    /// With live lengths, a query must get the same bits however many others come with it.
    fn is_narrow(&self, target: Target, views: &Views) -> bool {
        let [queries, width] = [views.q.shape[2], views.q.shape[3]];
        let has_pairs = |round| MicroKernel::fastest(target, round, width).format == Format::Bf16Pairs;
        width >= MIN_NARROW_SIZE && (self.is_live || queries >= MIN_NARROW_SIZE) && self.round.is_some_and(has_pairs)
    }

    /// About the cycles of one head for these queries.
    fn cycles(&self, views: &Views, queries: &Range<usize>, machine: &Machine) -> usize {
        let per_score = views.q.shape[3] + views.v.shape[3] + 20;
        queries.len() * self.keys_seen(queries.start + queries.len() / 2, views.keys()).max(1) * per_score
            / machine.lanes()
    }

    fn calls(&self, lowering: &mut Lowering<'_>, name: &str) -> TileCalls {
        let mut calls = lowering.tile_calls(name.into());
        calls.task.is_fallible = self.is_live;
        calls
    }
}

fn lower_gradient(
    op: &Attention,
    settings: Settings,
    views: &Views,
    seed: &BufferView,
    outputs: &[BufferView],
    lowering: &mut Lowering<'_>,
) {
    let codelet = built_in::attention_gradient(views.q.dtype, settings);
    let heads = &views.q.shape[..2];
    let cycles = heads[0] * heads[1] * op.cycles(views, &(0..views.q.shape[2]), &lowering.machine);
    let mut calls = op.calls(lowering, "attention gradient");
    for (tile, share) in lowering.machine.partition(heads, cycles) {
        for (call, repeats) in views.vertices(share, 1) {
            let mut matrices = views.inputs_of(&call);
            matrices.extend([seed, &outputs[0]].map(|view| call.rows_of(view)));
            let all_keys = Call { queries: 0..views.keys(), ..call };
            matrices.extend(outputs[1..].iter().map(|view| all_keys.rows_of(view)));
            calls.add_with(tile, &codelet, &matrices, |vertex| vertex.repeats = repeats);
        }
    }
    lowering.push(calls.task);
}

struct Forward<'a> {
    op: &'a Attention,
    settings: Settings,
    views: Views,
    result: BufferView,
    /// That of a call which takes all queries and all keys.
    share: Share,
    /// How many such calls there are.
    count: usize,
}

impl<'a> Forward<'a> {
    fn new(op: &'a Attention, settings: Settings, mut views: Views, node: &Node, lowering: &mut Lowering<'_>) -> Self {
        // Heads that share their keys and their masks are rows of one product, which reads the keys once.
        let shares_masks = views.masks.iter().flatten().all(|mask| mask.strides[1] == 0);
        let most = if shares_masks { BLOCK / 3 } else { 1 };
        let heads = (1..=most).rfind(|&heads| views.group.is_multiple_of(heads)).unwrap_or(1);
        if heads > 1 && views.q.strides[1] != views.q.shape[3] {
            views.q = lowering.dense(node.inputs[0], &ORDER);
        }
        let share =
            Share { heads, first_query: 0, keys: views.keys(), has_panels: views.k.shape.len() == 5, split: None };
        let count = views.q.shape[0] * views.q.shape[1] / heads;
        Self { op, settings, views, result: lowering.view_of(node.outputs[0]).clone(), share, count }
    }

    fn codelet(&self, share: Share) -> TileCodelet {
        built_in::attention(self.views.q.dtype, self.views.k.dtype, self.settings, share)
    }

    fn matrices(&self, call: &Call, results: [Matrix; 2]) -> Vec<Matrix> {
        self.views.inputs_of(call).into_iter().chain(results).collect()
    }

    fn lower(&self, lowering: &mut Lowering<'_>) {
        let machine = lowering.machine;
        let queries = 0..self.views.q.shape[2];
        let cycles = self.count * self.share.heads * self.op.cycles(&self.views, &queries, &machine);
        let threads = machine.threads.min(machine.parts(cycles));
        let is_even = self.count.is_multiple_of(threads) || self.count >= MANY_CALLS * threads;
        let chunks = self.views.keys().div_ceil(CHUNK);
        if !is_even && queries.len() > Share::block_queries(self.share.heads) {
            self.by_queries(machine.parts(cycles).min(2 * threads), lowering);
        } else if !is_even && chunks > 1 {
            let splits = (2..=threads).find(|splits| (self.count * splits).is_multiple_of(threads)).unwrap_or(threads);
            self.by_keys(splits.min(chunks), lowering);
        } else {
            self.by_heads(cycles, lowering);
        }
    }

    fn by_heads(&self, cycles: usize, lowering: &mut Lowering<'_>) {
        let codelet = self.codelet(self.share);
        let batch = self.views.q.shape[0];
        let mut calls = self.op.calls(lowering, "attention");
        for (tile, share) in lowering.machine.partition(&[batch, self.count / batch], cycles) {
            for (call, repeats) in self.views.vertices(share, self.share.heads) {
                let matrices = self.matrices(&call, [call.rows_of(&self.result), self.result.no_rows()]);
                calls.add_with(tile, &codelet, &matrices, |vertex| vertex.repeats = repeats);
            }
        }
        lowering.push(calls.task);
    }

    /// Cuts the blocks of all calls into so many runs of equal work.
    fn by_queries(&self, parts: usize, lowering: &mut Lowering<'_>) {
        let machine = lowering.machine;
        let count = self.views.q.shape[2];
        let size = Share::block_queries(self.share.heads);
        let blocks = Vec::from_iter((0..count).step_by(size).map(|first| first..count.min(first + size)));
        let cycles = |block: &Range<usize>| self.op.cycles(&self.views, block, &machine) as f64 + 1.0;
        let part_cycles = self.count as f64 * blocks.iter().map(cycles).sum::<f64>() / parts as f64;
        let mut calls = self.op.calls(lowering, "attention");
        let mut done = 0.0;
        for index in 0..self.count {
            let mut part_of = |block: &Range<usize>| {
                done += cycles(block);
                (((done - cycles(block) / 2.0) / part_cycles) as usize).min(parts - 1)
            };
            let placed = Vec::from_iter(blocks.iter().map(|block| (part_of(block), block)));
            for run in placed.chunk_by(|a, b| a.0 == b.0) {
                let queries = run[0].1.start..run[run.len() - 1].1.end;
                let codelet = self.codelet(Share { first_query: queries.start, ..self.share });
                let call = Call { queries, ..self.views.call(index, self.share.heads) };
                let matrices = self.matrices(&call, [call.rows_of(&self.result), self.result.no_rows()]);
                calls.add(machine.tile(run[0].0, parts), &codelet, &matrices);
            }
        }
        lowering.push(calls.task);
    }

    /// Gives the chunks of each call to so many tiles, and then joins their sums.
    fn by_keys(&self, splits: usize, lowering: &mut Lowering<'_>) {
        let machine = lowering.machine;
        let rows = self.views.keys().div_ceil(CHUNK).div_ceil(splits) * self.share.heads * self.views.q.shape[2];
        let width = self.views.v.shape[3] + 2;
        let partials = lowering.temporary("sums of chunks", DType::F32, &[self.count, splits, rows, width]);
        let partials_of = |parts: Range<usize>| partials.matrix_rows(&(parts.start * rows..parts.end * rows), width);
        let share = |index: usize| Share { split: Some(Split { index, count: splits }), ..self.share };
        let codelets = Vec::from_iter((0..splits).map(|index| self.codelet(share(index))));
        let mut calls = self.op.calls(lowering, "attention");
        for part in 0..self.count * splits {
            let call = self.views.call(part / splits, self.share.heads);
            let matrices = self.matrices(&call, [self.result.no_rows(), partials_of(part..part + 1)]);
            calls.add(machine.tile(part, self.count * splits), &codelets[part % splits], &matrices);
        }
        lowering.push(calls.task);

        let join = built_in::join_chunks(self.result.dtype, self.settings, share(0));
        let mut calls = self.op.calls(lowering, "join chunks");
        for (tile, own) in machine.partition(&[self.count], self.result.elements()) {
            for index in own {
                let call = self.views.call(index, self.share.heads);
                let own = partials_of(index * splits..(index + 1) * splits);
                calls.add(tile, &join, &[own, self.views.live_of(&call), call.rows_of(&self.result)]);
            }
        }
        lowering.push(calls.task);
    }
}
