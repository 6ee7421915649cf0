//! Lowers the body of a loop, so that a tile keeps the same share of the work from one operation to the next.

use std::{mem::take, ops::Range};

use rustc_hash::FxHashMap;
use tilewright_runtime::{DType, Motion, Result};

use super::{BufferView, Life, Lowering, Task, Work, row_major};
use crate::Machine;
use crate::graph::{Graph, Node, Value};
use crate::machine::evenly;
use crate::passes::{layout, prune::Blocks};
use crate::plan::{Columns, Part};

/// A graph of one block inside the block that is being lowered.
pub struct Body<'a> {
    pub graph: &'a Graph,
    pub blocks: &'a Blocks,
    /// Where each leaf is read.
    pub leaves: Vec<(Value, BufferView)>,
    /// The leaves whose work is left to the block around it, which may hoist that further.
    pub invariant: Vec<Value>,
    /// Where each result is written.
    pub destinations: FxHashMap<Value, Vec<BufferView>>,
}

/// How the matrices of a loop's body are divided among the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partition {
    /// Each operation decides for itself.
    PerOperation,
    /// So many tiles each take some rows, and need no barrier.
    Rows(usize),
    /// So many rows and columns of tiles. Each takes the same panels of every gate, whose weights then stay in its cache.
    Grid([usize; 2], Columns),
}

impl Partition {
    /// The panels of `width` columns and each tile's share of them, if those are whole gates.
    pub fn panels(self, rows: usize, width: usize) -> Option<(Columns, Vec<Part>)> {
        let Self::Grid([row_parts, column_parts], gate) = self else { return None };
        let columns = Columns { groups: width / gate.per_group, ..gate };
        let with_panels =
            |rows: Range<usize>| evenly(0..gate.panels(), column_parts).map(move |panels| (rows.clone(), panels));
        let shares = evenly(0..rows, row_parts).flat_map(with_panels).enumerate();
        let parts = shares.filter(|(_, (rows, panels))| !rows.is_empty() && !panels.is_empty()).flat_map(
            |(tile, (rows, panels))| {
                let starts = (0..columns.groups).map(move |group| group * gate.panels());
                starts.map(move |start| Part {
                    tile,
                    rows: rows.clone(),
                    panels: start + panels.start..start + panels.end,
                })
            },
        );
        width.is_multiple_of(gate.per_group).then(|| (columns, parts.collect()))
    }

    /// Cuts a matrix into pieces, each as its tile, its rows and its columns. A piece is whole rows or part of one row, so
    /// its elements are contiguous and reading them touches no other tile's.
    pub(super) fn pieces(self, rows: usize, width: usize) -> Vec<(usize, Range<usize>, Range<usize>)> {
        if let Some((columns, parts)) = self.panels(rows, width) {
            let of_part = |Part { tile, rows, panels }| rows.map(move |row| (tile, row..row + 1, columns.of(&panels)));
            return parts.into_iter().flat_map(of_part).collect();
        }
        let shares = evenly(0..rows, self.tiles().unwrap_or(1)).enumerate();
        shares.filter(|(_, rows)| !rows.is_empty()).map(|(tile, rows)| (tile, rows, 0..width)).collect()
    }

    fn tiles(self) -> Option<usize> {
        match self {
            Self::PerOperation => None,
            Self::Rows(tiles) => Some(tiles),
            Self::Grid([rows, columns], _) => Some(rows * columns),
        }
    }
}

impl Lowering<'_> {
    /// Whether tensors of this shape are cut by [`Partition::pieces`].
    pub fn is_partitioned(&self, shape: &[usize]) -> bool {
        shape.len() == 2 && self.partition.and_then(Partition::tiles).is_some()
    }

    /// Memory for `slots` tensors in a row. Each starts at a whole word, as pairs of bf16 must.
    pub fn history(&mut self, name: &str, dtype: DType, slots: usize, shape: &[usize]) -> BufferView {
        let pitch = shape.iter().product::<usize>().next_multiple_of(if dtype == DType::Bf16 { 2 } else { 1 });
        let buffer = self.buffer(name, slots * pitch * dtype.bytes(), Life::Shared);
        let mut view = BufferView::dense(buffer, dtype, &[&[slots], shape].concat(), &row_major(shape.len() + 1));
        view.strides[0] = pitch;
        view
    }

    /// Row-major memory like `value`, which several tasks may write.
    pub fn shared_like(&mut self, value: Value) -> BufferView {
        let ty = self.graph.ty(value);
        self.history(&self.graph.describe(value), ty.dtype, 1, &ty.shape).at(0)
    }

    /// A view of one slot of `all` that follows the loop's counter. It starts at slot `first`, and each step moves it by
    /// `direction` slots, steadily or back and forth as `motion` says.
    pub fn window(
        &mut self,
        all: &BufferView,
        first: usize,
        direction: isize,
        motion: fn(isize) -> Motion,
    ) -> BufferView {
        let step = all.at(first);
        let bytes = all.dtype.bytes();
        let life = Life::Window(all.buffer, step.offset * bytes, motion(direction * (all.strides[0] * bytes) as isize));
        let name = self.storage[all.buffer.0].name.clone();
        BufferView { buffer: self.buffer(&name, step.whole().row_bytes, life), offset: 0, ..step }
    }

    /// Whether `view` follows the counter of a loop.
    pub fn moves(&self, view: &BufferView) -> bool {
        matches!(self.storage[view.buffer.0].life, Life::Window(..))
    }

    /// A view of `value` that does not move. A window follows the innermost counter only, so an inner loop needs a copy of it.
    pub fn still(&mut self, value: Value) -> BufferView {
        let view = self.view_of(value).clone();
        let reason = "an inner loop needs a step of the outer loop at a fixed address";
        if self.moves(&view) { self.copy_because(&view, &view.order(), view.dtype, reason) } else { view }
    }

    /// Makes memory that a loop or a branch has filled the memory of `value`.
    pub fn keep(&mut self, value: Value, view: BufferView) {
        if self.blocks.exported.contains(&value) {
            self.storage[view.buffer.0].life = Life::Persistent;
        }
        self.alias(value, view);
    }

    /// The work of `body`, for a loop or a branch. What can be hoisted out of it is added to this block.
    pub fn nested(&mut self, body: Body<'_>, partition: Partition) -> Result<Vec<Work>> {
        let Body { graph, blocks, leaves, invariant, destinations } = body;
        let outer = self.machine;
        let machine = partition.tiles().map_or(outer, |tiles| Machine { tiles, threads: tiles, grain: 0, ..outer });
        let mut inner = Lowering {
            storage: take(&mut self.storage),
            plans: take(&mut self.plans),
            step: self.step,
            source: self.source,
            skipped: self.skipped,
            partition: Some(partition),
            destinations,
            is_terse: self.is_terse,
            finds_nan: self.finds_nan,
            printed: self.printed,
            ..Lowering::empty(graph, machine, blocks, layout::choose(graph, blocks, self.skipped))
        };
        blocks.nodes[0].iter().rev().for_each(|node| inner.offer_destinations(node));
        for (leaf, mut view) in leaves {
            // Pairs of bf16 are read as whole words, in every step.
            if let Life::Window(_, offset, motion) = inner.storage[view.buffer.0].life
                && view.dtype == DType::Bf16
                && (offset as isize | motion.shift(1)) % 4 != 0
            {
                view =
                    inner.copy_because(&view, &view.order(), view.dtype, "a step of bf16 must start at a whole word");
            }
            inner.alias(leaf, view);
            inner.deliver(leaf);
        }
        let mut tasks = inner.block(&blocks.nodes[0], invariant.into_iter())?;
        self.storage = inner.storage;
        self.plans = inner.plans;

        let to_outer_tiles =
            |task: &mut Task| task.vertices.iter_mut().for_each(|(tile, _)| *tile = outer.tile(*tile, machine.tiles));
        for mut task in tasks.hoisted {
            to_outer_tiles(&mut task);
            self.push(task);
        }
        tasks.each_run.iter_mut().for_each(|work| visit(work, &to_outer_tiles));
        Ok(tasks.each_run)
    }

    /// Lets the producers of a joined matrix's parts write them in place.
    fn offer_destinations(&mut self, node: &Node) {
        let Some((axis, joined)) = node.op.joins().map(|axis| (axis, node.outputs[0])) else { return };
        let ty = self.graph.ty(joined);
        if !self.is_partitioned(&ty.shape) {
            return;
        }
        let mut views = self.destinations.remove(&joined).unwrap_or_default();
        if views.is_empty() {
            views.push(self.shared_like(joined));
        }
        let mut start = 0;
        for &part in &node.inputs {
            let range = start..start + self.graph.shape(part)[axis];
            self.destinations.entry(part).or_default().extend(views.iter().map(|view| view.sliced(axis, &range)));
            start = range.end;
        }
        self.alias(joined, views.swap_remove(0));
    }

    /// Takes a destination of `value` that is dense in `order`.
    pub(super) fn claim_dense(&mut self, value: Value, order: &[usize]) -> Option<BufferView> {
        let views = self.destinations.get_mut(&value)?;
        let view = views.remove(views.iter().position(|view| view.is_dense(order))?);
        Some(BufferView { offset: view.offset, ..BufferView::dense(view.buffer, view.dtype, &view.shape, order) })
    }

    /// Takes all destinations of a matrix, or else gives it memory of its own.
    pub fn claim_all(&mut self, value: Value) -> Vec<BufferView> {
        match self.destinations.remove(&value) {
            Some(views) if !views.is_empty() => {
                self.alias(value, views[0].clone());
                views
            }
            _ => vec![self.output_row_major(value)],
        }
    }

    /// Copies `value` to the destinations that its producer did not take.
    pub(super) fn deliver(&mut self, value: Value) {
        for target in self.destinations.remove(&value).unwrap_or_default() {
            let mut source = self.view_of(value).clone();
            let order = row_major(target.shape.len());
            if source.buffer == target.buffer {
                source =
                    self.copy_because(&source, &order, source.dtype, "a result overlaps the memory that it goes to");
            }
            self.copy_into(&source, &target, &order, "a loop or a branch needs a result in its own buffer");
        }
    }
}

fn visit(work: &mut Work, change: &impl Fn(&mut Task)) {
    match work {
        Work::Task(task) => change(task),
        Work::Host(_) => {}
        Work::Loop(_, body) | Work::While(_, body) => body.iter_mut().for_each(|work| visit(work, change)),
        Work::If(_, arms) => arms.iter_mut().flatten().for_each(|work| visit(work, change)),
    }
}
