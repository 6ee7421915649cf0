//! Tasks for maps, copies and reductions, which many operators need.

use std::{ops::Range, sync::Arc};

use rustc_hash::FxHashMap;
use tilewright_codelets::built_in;
use tilewright_codelets::expr::{Expr, Op};
use tilewright_codelets::map::{Map, MapInput, MapPlan};
use tilewright_codelets::reduce::{Chunks, Items, Reduction};
use tilewright_runtime::{BufferId, DType, Region, SetKind};

use super::{BufferView, Lowering, Task, read, write};
use crate::graph::Value;
use crate::machine::evenly;

/// A chunk of a sum has at least this many elements, and a sum of many results is not cut at all.
const CHUNK_ELEMENTS: usize = 16 << 10;
const ENOUGH_ITEMS: usize = 64;
/// Longer chunks would lose precision.
const MAX_CHUNK_ROWS: usize = 64 << 10;

impl Lowering<'_> {
    /// Evaluates `expr` into `outputs`, which are dense in `order`. An input may be one of them.
    ///
    /// Matrices that a loop partitions may have gaps between their rows.
    pub fn map(&mut self, expr: &Expr, inputs: &[BufferView], outputs: &[BufferView], order: &[usize]) {
        let moves_only = expr.nodes.iter().all(|node| node.op.input().is_some() || matches!(node.op, Op::Round(_)));
        let task = match inputs.first() {
            Some(source) if moves_only => self.copy_task(source, self.reason_for_identity(source, &outputs[0])),
            _ => self.task(expr.to_string(), SetKind::Compute),
        };
        self.push_map(task, expr, inputs, outputs, order);
    }

    /// Fills the empty `task` with the vertices of a map, and adds it to the block.
    fn push_map(
        &mut self,
        mut task: Task,
        expr: &Expr,
        inputs: &[BufferView],
        outputs: &[BufferView],
        order: &[usize],
    ) {
        task.is_fallible = expr.is_fallible();
        let scratch = self.scratch();
        let shape = &outputs[0].shape;
        if let Some(partition) =
            self.partition.filter(|_| self.is_partitioned(shape) && order.is_sorted() && outputs[0].elements() > 0)
        {
            let mut plans = FxHashMap::default();
            for (tile, rows, columns) in partition.pieces(shape[0], shape[1]) {
                let cut = |views: &[BufferView]| {
                    views.iter().map(|view| view.sliced(0, &rows).sliced(1, &columns)).collect::<Vec<_>>()
                };
                let inputs = cut(inputs);
                let outputs = cut(outputs);
                let plan =
                    plans.entry([rows.len(), columns.len()]).or_insert_with(|| map_plan(self, expr, &inputs, &outputs));
                add_map(&mut task, tile, plan, scratch, [&inputs, &outputs], 0..rows.len() * columns.len());
            }
        } else {
            let [inputs, outputs] =
                [inputs, outputs].map(|views| views.iter().map(|view| view.permuted(order)).collect::<Vec<_>>());
            let plan = map_plan(self, expr, &inputs, &outputs);
            let cycles = outputs[0].elements() / self.machine.lanes() * (2 + expr.cost());
            for (tile, elements) in self.machine.partition(&outputs[0].shape, cycles) {
                add_map(&mut task, tile, &plan, scratch, [&inputs, &outputs], elements);
            }
        }
        self.push(task);
    }

    /// Allocates `value` in `order`, and fills it with zeros.
    pub fn zeros(&mut self, value: Value, order: &[usize]) {
        let output = self.output(value, order);
        self.fill_with_zeros(output, order);
    }

    /// Fills a row-major result with zeros, before another task writes some of it.
    pub fn clear_first(&mut self, result: &BufferView) {
        self.allow_several_writers(result.buffer);
        self.fill_with_zeros(result.clone(), &super::row_major(result.shape.len()));
    }

    fn fill_with_zeros(&mut self, output: BufferView, order: &[usize]) {
        let zero = Expr::new(&[], |builder, _| vec![builder.constant_of(output.dtype, 0.0)]);
        self.map(&zero, &[], &[output], order);
    }

    /// Copies `source` to `target`, which is dense in `order`. The profile shows `reason`.
    pub fn copy_into(&mut self, source: &BufferView, target: &BufferView, order: &[usize], reason: impl Into<String>) {
        let mut task = self.copy_task(source, reason.into());
        // Other types pass through `f32` or `i64`, which may change the bits of a NaN.
        if (source.dtype, target.dtype) == (DType::F32, DType::F32) {
            self.note_copy(&mut task, source, target);
        }
        let identity = Expr::identity(source.dtype);
        self.push_map(task, &identity, std::slice::from_ref(source), std::slice::from_ref(target), order);
    }

    /// Copies a dense `source` to `target`, which is like it except for the gaps after each run of its innermost axis.
    pub fn copy_rows_into(&mut self, task: &mut Task, source: &BufferView, target: &BufferView, order: &[usize]) {
        let width = source.shape[order[order.len() - 1]];
        let shape = [source.elements() / width, width];
        let as_matrix = |view: &BufferView| view.permuted(order).reshaped(&shape).expect("its rows are evenly spaced");
        let (source, target) = (as_matrix(source), as_matrix(target));
        let identity = Expr::identity(source.dtype);
        let scratch = self.scratch();
        for (tile, rows) in self.machine.partition(&shape[..1], 3 * source.elements() / self.machine.lanes()) {
            let [inputs, outputs] = [&source, &target].map(|view| [view.sliced(0, &rows)]);
            let plan = map_plan(self, &identity, &inputs, &outputs);
            add_map(task, tile, &plan, scratch, [&inputs, &outputs], 0..rows.len() * width);
        }
    }

    /// Reduces the middle axis of a dense tensor. The order of the terms depends only on the sizes.
    pub fn reduce(&mut self, reduction: Reduction, input: &BufferView, sizes: [usize; 3], output: &BufferView) {
        let [outer, length, inner] = sizes;
        let wanted = (length * inner / CHUNK_ELEMENTS).min(length / 32).min(ENOUGH_ITEMS / outer).max(1);
        let count = (1usize << wanted.ilog2()).max(length.div_ceil(MAX_CHUNK_ROWS).next_power_of_two());
        if count == 1 {
            return self.reduce_chunks(reduction, input, sizes, 1, output);
        }
        let partial = self.temporary("partial results", output.dtype, &[outer, count, inner]);
        self.reduce_chunks(reduction, input, sizes, count, &partial);
        self.reduce(reduction, &partial, [outer, count, inner], output);
    }

    fn reduce_chunks(
        &mut self,
        reduction: Reduction,
        input: &BufferView,
        sizes: [usize; 3],
        count: usize,
        output: &BufferView,
    ) {
        let [outer, length, inner] = sizes;
        let lanes = self.machine.lanes();
        let vectors = if inner == 1 { outer * (length / lanes + 16) } else { outer * length * inner.div_ceil(lanes) };
        let chunks = Chunks { length, count };
        let parts = self.machine.parts(2 * vectors);
        let item_parts = parts.min(outer * count);
        let column_parts = (parts / item_parts).min(inner / (4 * lanes)).max(1);
        let is_innermost = inner == 1 && !input.dtype.is_wide();
        let mut calls = self.tile_calls(format!("{reduction:?}").to_lowercase());
        for (item_part, items) in evenly(0..outer * count, item_parts).enumerate() {
            let rows = chunks.rows(items.start).start..chunks.rows(items.end - 1).end;
            let codelet = built_in::reduce(input.dtype, reduction, Items { chunks, first: items.start }, is_innermost);
            for (column_part, vectors) in evenly(0..inner.div_ceil(lanes), column_parts).enumerate() {
                let columns = vectors.start * lanes..inner.min(vectors.end * lanes);
                let source =
                    if is_innermost { input.one_row(&rows) } else { input.matrix_block(&rows, &columns, inner) };
                let tile = self.machine.tile(item_part * column_parts + column_part, item_parts * column_parts);
                calls.add(tile, &codelet, &[source, output.matrix_block(&items, &columns, inner)]);
            }
        }
        self.push(calls.task);
    }
}

fn map_plan(lowering: &Lowering<'_>, expr: &Expr, inputs: &[BufferView], outputs: &[BufferView]) -> Arc<MapPlan> {
    let writes_rows = !outputs.iter().all(BufferView::is_row_major);
    let (shape, strides) = match writes_rows {
        true => (outputs[0].shape.clone(), inputs.iter().map(|input| input.strides.clone()).collect()),
        false => merge_axes(&outputs[0].shape, inputs),
    };
    let mut operands = 1 + outputs.len()..;
    let describe = |(input, strides): (&BufferView, Vec<usize>)| {
        let in_place = outputs.iter().position(|output| output == input);
        let operand = if in_place.is_none() { operands.next() } else { None };
        MapInput { dtype: input.dtype, strides, in_place, operand, is_dense: input.is_row_major() }
    };
    let described: Vec<MapInput> = inputs.iter().zip(strides).map(describe).collect();
    let repeats = |input: &MapInput| MapPlan::repeats(&shape, &described, input);
    let kinds: Vec<_> = described.iter().map(|input| (input.dtype, repeats(input))).collect();
    let varies_by_column = described.iter().any(|input| repeats(input) && input.strides.last() != Some(&0));
    let dtypes: Vec<_> = outputs.iter().map(|output| output.dtype).collect();
    let program = lowering.program(expr, &kinds, &dtypes);
    Arc::new(MapPlan { program, shape, inputs: described, outputs: dtypes, writes_rows, varies_by_column })
}

/// Adds the vertex for some row-major `elements`.
fn add_map(
    task: &mut Task,
    tile: usize,
    plan: &Arc<MapPlan>,
    scratch: BufferId,
    [inputs, outputs]: [&[BufferView]; 2],
    elements: Range<usize>,
) {
    let mut operands = Vec::with_capacity(1 + outputs.len() + inputs.len());
    operands.push(write(Region::contiguous(scratch, 0..plan.program.scratch_bytes())));
    operands.extend(outputs.iter().map(|output| match plan.writes_rows {
        true => write(output.block(&(0..output.shape[0]), &(0..output.shape[1]), output.strides[0])),
        false => write(output.rows(&elements, 1)),
    }));
    let mut origins = Vec::with_capacity(inputs.len());
    for (input, described) in inputs.iter().zip(&plan.inputs) {
        let hull = input.hull(&elements);
        origins.push(hull.start);
        operands.extend(described.in_place.is_none().then(|| read(input.rows(&hull, 1))));
    }
    task.add(tile, Map { plan: plan.clone(), elements, origins }, operands);
}

/// The fewest axes, and at least two, that address all the inputs; then the strides of each.
fn merge_axes(sizes: &[usize], inputs: &[BufferView]) -> (Vec<usize>, Vec<Vec<usize>>) {
    let axes: Vec<usize> = (0..sizes.len()).filter(|&axis| sizes[axis] != 1).collect();
    let nests =
        |&outer: &usize, &inner: &usize| inputs.iter().all(|input| input.merged_stride(&[outer, inner]).is_some());
    let mut groups: Vec<&[usize]> = axes.chunk_by(nests).collect();
    while groups.len() < 2 {
        groups.insert(0, &[]);
    }
    let shape = groups.iter().map(|group| group.iter().map(|&axis| sizes[axis]).product()).collect();
    let strides =
        |input: &BufferView| groups.iter().map(|group| group.last().map_or(0, |&axis| input.strides[axis])).collect();
    (shape, inputs.iter().map(strides).collect())
}
