//! Turns nodes into tasks, and gives each value its memory.

mod bands;
mod buffer_view;
mod describe;
mod elementwise;
mod epilogue;
mod exchange;
mod fixed_epilogue;
mod integer_epilogue;
mod joins;
mod looping;
mod nan;
mod packing;
mod placement;
mod product;
mod tables;
mod task;
mod tile_calls;

use std::cell::RefCell;
use std::ops::Range;

pub(crate) use bands::Banding;
pub use buffer_view::BufferView;
pub(crate) use buffer_view::row_major;
use describe::Subject;
pub(crate) use epilogue::ProductResults;
pub(crate) use exchange::{Access, Exchange};
pub(crate) use integer_epilogue::IntegerResults;
pub(crate) use joins::parts_of;
pub(crate) use looping::{Body, Partition};
pub(crate) use packing::Packing;
pub use placement::{Layout, Placement, Placements};
pub(crate) use placement::{PartRead, place};
pub(crate) use product::stage_flat;
use rustc_hash::{FxHashMap, FxHashSet};
pub(crate) use task::{Life, Storage, Task, Work, read, write};
pub(crate) use tile_calls::{Matrix, TileCalls};
use tilewright_codelets::expr::Expr;
use tilewright_codelets::strip::Program;
use tilewright_runtime::{BufferId, DType, Result, Step};

use crate::graph::{Graph, Move, Node, Origin, Role, SourceLocation, Value};
use crate::machine::evenly;
use crate::passes::prune::Blocks;
use crate::plan::Planned;
use crate::{Machine, Optimisation, Settings};

/// The tasks of a block.
#[derive(Default)]
pub(crate) struct Tasks {
    /// Those that read only what the block's programs never change, such as the packing of constant weights.
    pub hoisted: Vec<Task>,
    pub each_run: Vec<Work>,
}

pub(crate) struct Lowering<'a> {
    pub graph: &'a Graph,
    pub machine: Machine,
    pub skipped: &'a [Optimisation],
    /// As in [`Settings`].
    is_terse: bool,
    finds_nan: bool,
    /// Where the codelets go that a generated crate will have in place of the interpreter.
    pub printed: Option<&'a RefCell<Vec<Expr>>>,
    blocks: &'a Blocks,
    orders: Vec<Option<Vec<usize>>>,
    pub views: Vec<Option<BufferView>>,
    pub storage: Vec<Storage>,
    /// The view of a mapped variable only names its buffer.
    pub placements: Placements,
    /// The size of all variables and constants.
    stored_bytes: usize,
    /// One for each convolution so far.
    pub plans: Vec<Planned>,
    pub collectives: Vec<tilewright_runtime::Collective>,
    /// The rest is about the block that is being lowered.
    step: &'static str,
    source: SourceLocation,
    subject: Subject,
    tasks: Tasks,
    invariant: FxHashSet<BufferId>,
    copies: FxHashMap<(BufferView, Vec<usize>, DType), BufferView>,
    packed_tables: Vec<tables::PackedTable>,
    /// The leaves that have been searched for NaN.
    checked_leaves: FxHashSet<Value>,
    /// How often each tensor is read.
    reads: FxHashMap<Value, usize>,
    /// The views of variables that are used after the variable is assigned.
    stale_views: FxHashSet<Value>,
    joined_parts: FxHashMap<Value, joins::JoinedPart>,
    growing_joins: FxHashMap<Value, joins::GrowingJoin>,
    /// The buffers from this one on are the block's own.
    first_buffer: BufferId,
    /// How work is divided among the tiles, if the block is the body of a loop.
    pub partition: Option<Partition>,
    /// Where each result of a loop's or a branch's body must still be written.
    destinations: FxHashMap<Value, Vec<BufferView>>,
}

impl<'a> Lowering<'a> {
    /// Allocates the inputs, the variables and the constants.
    pub fn new(
        graph: &'a Graph,
        settings: &'a Settings,
        blocks: &'a Blocks,
        orders: Vec<Option<Vec<usize>>>,
        placements: Placements,
    ) -> Self {
        let Settings { machine, ref skipped, is_terse, finds_nan, .. } = *settings;
        let mut lowering =
            Self { skipped, is_terse, finds_nan, placements, ..Self::empty(graph, machine, blocks, orders) };
        for (value, info) in (0..).map(Value).zip(graph.values()) {
            let life = match info.origin {
                Origin::Variable(_) => Life::Variable,
                Origin::Input => Life::Persistent,
                Origin::Constant(_) if blocks.live.contains(&value) => Life::Persistent,
                _ => continue,
            };
            let order = if info.role == Role::Lent {
                row_major(info.ty.shape.len())
            } else {
                lowering.preferred_order(value, &[])
            };
            let buffer = lowering.output(value, &order).buffer;
            lowering.storage[buffer.0].life = life;
            if !matches!(info.origin, Origin::Input) {
                lowering.stored_bytes = lowering.stored_bytes.saturating_add(lowering.storage[buffer.0].bytes);
            }
            if let Some(placement) = lowering.placements.get(&value) {
                lowering.storage[buffer.0].bytes = placement.bytes();
            }
            if info.role == Role::Remote {
                lowering.storage[buffer.0].name = graph.name(value).into();
            }
        }
        lowering
    }

    fn empty(graph: &'a Graph, machine: Machine, blocks: &'a Blocks, orders: Vec<Option<Vec<usize>>>) -> Self {
        Self {
            graph,
            machine,
            blocks,
            views: vec![None; orders.len()],
            orders,
            storage: Vec::new(),
            placements: Placements::new(),
            stored_bytes: 0,
            plans: Vec::new(),
            collectives: Vec::new(),
            step: "",
            source: graph.location,
            subject: Subject::default(),
            skipped: &[],
            is_terse: false,
            finds_nan: false,
            printed: None,
            checked_leaves: FxHashSet::default(),
            tasks: Tasks::default(),
            invariant: FxHashSet::default(),
            copies: FxHashMap::default(),
            packed_tables: Vec::new(),
            reads: FxHashMap::default(),
            stale_views: FxHashSet::default(),
            joined_parts: FxHashMap::default(),
            growing_joins: FxHashMap::default(),
            first_buffer: BufferId(0),
            partition: None,
            destinations: FxHashMap::default(),
        }
    }

    /// The program that runs `expr` in strips. Each input is given as its type, and whether it is the same in every strip.
    pub fn program(&self, expr: &Expr, inputs: &[(DType, bool)], outputs: &[DType]) -> Program {
        match self.printed {
            Some(codelets) => Program::printed(expr, inputs, outputs, &mut codelets.borrow_mut()),
            None => Program::new(expr, inputs, outputs),
        }
    }

    /// Lowers a block whose programs never change the leaves `invariant`.
    pub fn block(&mut self, nodes: &[Node], invariant: impl Iterator<Item = Value>) -> Result<Tasks> {
        // What is hoisted from a mapped variable would be a second copy of it, in one piece.
        let invariant = invariant.filter(|&leaf| !self.is_mapped(leaf));
        self.invariant = invariant.filter_map(|leaf| Some(self.views[leaf.0].as_ref()?.buffer)).collect();
        self.first_buffer = BufferId(self.storage.len());
        self.stale_views = stale_views(self.graph, nodes);
        self.reads.clear();
        nodes.iter().flat_map(Node::reads).for_each(|input| *self.reads.entry(input).or_default() += 1);
        self.find_joined_parts(nodes);
        for path in self.paths(nodes) {
            match path[..] {
                [node] => self.lower_node(node)?,
                _ => self.lower_path(&path)?,
            }
        }
        self.gather_from_panels();
        Ok(self.finish())
    }

    /// Reports the tasks that follow as the work of `node`.
    fn begin(&mut self, node: &Node) {
        self.step = node.step;
        self.source = node.location;
        self.subject = Subject::of(node, self.graph, self.is_terse);
    }

    fn lower_node(&mut self, node: &Node) -> Result {
        self.begin(node);
        let results = &node.epilogue.as_deref().unwrap_or(node).outputs;
        let is_idle = node.writes.is_empty() && !node.op.is_fallible();
        if is_idle && results.iter().all(|&result| self.graph.ty(result).elements() == 0) {
            results.iter().for_each(|&result| drop(self.output_row_major(result)));
            return Ok(());
        }
        if self.finds_nan {
            self.check_leaves(node);
        }
        if self.placements.is_empty() || node.op.works_on_parts() {
            node.op.lower(node, self)?;
        } else {
            self.lower_in_one_piece(node)?;
        }
        results.iter().for_each(|&result| self.deliver(result));
        if node.op.is_view() {
            self.secure_view(node, self.stale_views.contains(&node.outputs[0]));
        }
        if !node.writes.is_empty() {
            self.copies.clear();
        }
        if self.finds_nan {
            self.check_results(node);
        }
        Ok(())
    }

    /// Whether one operand of one node is all that needs `value`.
    fn is_read_once(&self, value: Value) -> bool {
        self.reads.get(&value) == Some(&1) && !self.blocks.exported.contains(&value)
    }

    /// Copies a view whose memory could change before its last use.
    fn secure_view(&mut self, node: &Node, is_stale: bool) {
        let value = node.outputs[0];
        let view = self.view_of(node.outputs[0]).clone();
        let is_own = view.buffer >= self.first_buffer && !self.is_invariant(&view);
        let is_exported = self.blocks.exported.contains(&value);
        let storage = &mut self.storage[view.buffer.0];
        if is_exported && is_own {
            storage.life = Life::Persistent;
        } else if is_exported || is_stale && storage.life == Life::Variable {
            let order = self.preferred_order(value, std::slice::from_ref(&view));
            let copy = self.output(value, &order);
            let reason = if is_exported {
                "a view is kept for a later step or for the host"
            } else {
                "a view of a variable is read after the variable is assigned"
            };
            self.copy_into(&view, &copy, &order, reason);
        }
    }

    /// The buffer through which the host reaches `value` in row-major order, and the exchange that it needs.
    pub fn transfer(&mut self, value: Value, is_upload: bool) -> (BufferId, Vec<Work>) {
        let view = self.view_of(value).clone();
        let bytes = view.elements() * view.dtype.bytes();
        if !self.is_mapped(value) && view.is_row_major() && self.storage[view.buffer.0].bytes == bytes {
            return (view.buffer, Vec::new());
        }
        self.step = if is_upload { "upload" } else { "download" };
        self.source = self.graph.values()[value.0].location;
        let staged = self.temporary(&self.buffer_name(value), view.dtype, &view.shape);
        self.storage[staged.buffer.0].life = Life::Shared;
        if self.is_mapped(value) {
            self.move_parts(value, &view, &staged, true);
        } else {
            let (from, to) = if is_upload { (&staged, &view) } else { (&view, &staged) };
            self.copy_into(from, to, &to.order(), describe::reason_for_transfer(&view, is_upload));
        }
        (staged.buffer, self.finish().each_run)
    }

    /// Row-major memory like `value`, which the host reaches in the middle of a block.
    pub fn for_host(&mut self, value: Value) -> BufferView {
        let ty = self.graph.ty(value);
        let view = self.temporary(&self.buffer_name(value), ty.dtype, &ty.shape);
        self.storage[view.buffer.0].life = Life::Persistent;
        view
    }

    /// A buffer that holds the scalar `condition`, for a branch to test.
    pub fn test_buffer(&mut self, condition: Value) -> BufferId {
        let source = self.view_of(condition).clone();
        let test = self.for_host(condition);
        self.copy_into(&source, &test, &[], "the engine reads a branch's condition from a buffer of its own");
        test.buffer
    }

    pub fn push_host(&mut self, step: Step) {
        self.push_work(Work::Host(step));
    }

    pub fn push_work(&mut self, work: Work) {
        self.tasks.each_run.push(work);
    }

    /// The work that `lower` adds, taken out of the block.
    pub fn work_of(&mut self, lower: impl FnOnce(&mut Self)) -> Vec<Work> {
        let start = self.tasks.each_run.len();
        lower(self);
        self.tasks.each_run.split_off(start)
    }

    fn finish(&mut self) -> Tasks {
        self.copies.clear();
        self.invariant.clear();
        self.checked_leaves.clear();
        std::mem::take(&mut self.tasks)
    }

    pub fn view_of(&self, value: Value) -> &BufferView {
        self.views[value.0].as_ref().expect("a value is placed before its users are lowered")
    }

    pub fn is_used(&self, value: Value) -> bool {
        self.blocks.live.contains(&value)
    }

    /// Whether the model is so small that it stays in the last cache even as `f32`.
    pub fn fits_the_cache(&self) -> bool {
        self.stored_bytes <= 4 << 20
    }

    /// Whether work that reads only `view` and others like it can be hoisted.
    pub fn is_invariant(&self, view: &BufferView) -> bool {
        self.invariant.contains(&view.buffer)
    }

    /// The order that the layout pass chose for `value`, or else that of its first full input.
    pub fn preferred_order(&self, value: Value, inputs: &[BufferView]) -> Vec<usize> {
        let inherited = || inputs.iter().find(|input| !input.is_broadcast()).map(BufferView::order);
        self.orders[value.0].clone().or_else(inherited).unwrap_or_else(|| row_major(self.graph.shape(value).len()))
    }

    fn buffer(&mut self, name: &str, bytes: usize, life: Life) -> BufferId {
        self.storage.push(Storage { name: name.into(), bytes, life });
        BufferId(self.storage.len() - 1)
    }

    /// A buffer for one task, which is as big as its vertices make it.
    pub fn scratch(&mut self) -> BufferId {
        self.buffer("scratch", 0, Life::Scratch)
    }

    /// Row-major memory for an operator's intermediate results.
    pub fn temporary(&mut self, name: &str, dtype: DType, shape: &[usize]) -> BufferView {
        let buffer = self.buffer(name, shape.iter().product::<usize>() * dtype.bytes(), Life::Temporary);
        BufferView::dense(buffer, dtype, shape, &row_major(shape.len()))
    }

    /// Gives `value` new memory, dense in `order`.
    pub fn output(&mut self, value: Value, order: &[usize]) -> BufferView {
        if let Some(view) = self.claim_dense(value, order) {
            return self.views[value.0].insert(view).clone();
        }
        let ty = self.graph.ty(value);
        let life = if self.blocks.exported.contains(&value) { Life::Persistent } else { Life::Temporary };
        let buffer = self.buffer(&self.buffer_name(value), ty.bytes(), life);
        self.views[value.0].insert(BufferView::dense(buffer, ty.dtype, &ty.shape, order)).clone()
    }

    /// Lets several tasks write `buffer`.
    fn allow_several_writers(&mut self, buffer: BufferId) {
        let life = &mut self.storage[buffer.0].life;
        if *life == Life::Temporary {
            *life = Life::Shared;
        }
    }

    pub fn output_row_major(&mut self, value: Value) -> BufferView {
        self.output(value, &row_major(self.graph.shape(value).len()))
    }

    pub fn alias(&mut self, value: Value, view: BufferView) {
        self.views[value.0] = Some(view);
    }

    /// `value`, dense in `order`. It is copied if it is not so already.
    pub fn dense(&mut self, value: Value, order: &[usize]) -> BufferView {
        let view = self.view_of(value).clone();
        match view.is_dense(order) {
            true => {
                BufferView { offset: view.offset, ..BufferView::dense(view.buffer, view.dtype, &view.shape, order) }
            }
            false => self.copy(&view, order, view.dtype),
        }
    }

    pub fn dense_row_major(&mut self, value: Value) -> BufferView {
        self.dense(value, &row_major(self.graph.shape(value).len()))
    }

    /// A copy as `dtype`, dense in `order`, which later callers share.
    pub fn copy(&mut self, source: &BufferView, order: &[usize], dtype: DType) -> BufferView {
        self.copy_because(source, order, dtype, self.reason_for_layout(source, order, dtype))
    }

    /// As [`Self::copy`], where the profile should give another reason than the operation's need for a layout or a type.
    pub fn copy_because(
        &mut self,
        source: &BufferView,
        order: &[usize],
        dtype: DType,
        reason: impl Into<String>,
    ) -> BufferView {
        let key = (source.clone(), order.to_vec(), dtype);
        if let Some(copy) = self.copies.get(&key) {
            return copy.clone();
        }
        // In a chain of copies, the name would otherwise grow with each.
        let name = format!("a copy of {}", self.storage[source.buffer.0].name.trim_start_matches("a copy of "));
        let copy = BufferView::dense(self.temporary(&name, dtype, &source.shape).buffer, dtype, &source.shape, order);
        self.copy_into(source, &copy, order, reason);
        self.copies.insert(key, copy.clone());
        copy
    }

    /// A copy, dense in `order`, that the caller may change.
    pub fn copy_to_change(&mut self, source: &BufferView, order: &[usize]) -> BufferView {
        let name = self.storage[source.buffer.0].name.clone();
        let buffer = self.buffer(&name, source.elements() * source.dtype.bytes(), Life::Shared);
        let copy = BufferView::dense(buffer, source.dtype, &source.shape, order);
        self.copy_into(source, &copy, order, self.reason_for_layout(source, order, source.dtype));
        copy
    }

    /// `value`, dense in `order`, for its only user to change. It is copied if its memory serves anything else.
    pub fn take_to_change(&mut self, value: Value, order: &[usize]) -> BufferView {
        let view = self.view_of(value).clone();
        if self.storage[view.buffer.0].life != Life::Temporary || self.is_invariant(&view) || !view.is_dense(order) {
            return self.copy_to_change(&view, order);
        }
        self.storage[view.buffer.0].life = Life::Shared;
        self.dense(value, order)
    }

    /// Notes that `task` copies the bits of `source` to `target`. If those are weights, only one of the two need stay.
    pub fn note_copy(&self, task: &mut Task, source: &BufferView, target: &BufferView) {
        if self.is_invariant(source) && source.elements() > 0 {
            task.copies.push((source.buffer, Move::between(source, target)));
        }
    }

    /// Shares so many panels among the tiles, to pack `words` in all from `source`.
    ///
    /// For weights, nothing else decides the shares. So every plan has the same task, and finds the same packed copy.
    pub fn packing_shares(&self, source: &BufferView, panels: usize, words: usize) -> Vec<(usize, Range<usize>)> {
        const WORDS_PER_SHARE: usize = 128 << 10;
        const MAX_SHARES: usize = 16;
        if !self.is_invariant(source) {
            return self.machine.partition(&[panels], words / 2);
        }
        let count = words.div_ceil(WORDS_PER_SHARE).min(MAX_SHARES).min(panels);
        evenly(0..panels, count).enumerate().map(|(part, share)| (self.machine.tile(part, count), share)).collect()
    }

    /// Marks `task` as the work of the latest plan, and notes that plan's memory.
    pub fn attribute(&mut self, task: &mut Task, scratch: Vec<BufferId>, shared: Option<BufferId>) {
        task.plans = self.plans.len().saturating_sub(1)..self.plans.len();
        if let Some(planned) = self.plans.last_mut() {
            planned.scratch = scratch;
            planned.shared = shared;
        }
    }

    /// Adds a task that runs every time, even if it could be hoisted.
    pub fn push_unhoisted(&mut self, mut task: Task) {
        self.complete_description(&mut task);
        self.push_work(Work::Task(task));
    }

    /// Adds a task to the block. One that cannot fail and reads only invariant memory is hoisted out of the runs.
    pub fn push(&mut self, mut task: Task) {
        if task.vertices.is_empty() {
            return;
        }
        self.complete_description(&mut task);
        let operands = task.operands().map(|(_, operand)| (operand.region.buffer, operand.writes));
        let buffers: FxHashSet<_> =
            operands.filter(|(buffer, _)| self.storage[buffer.0].life != Life::Scratch).collect();
        let allows = |&(buffer, writes): &(BufferId, bool)| match writes {
            true => self.storage[buffer.0].life == Life::Temporary,
            false => self.invariant.contains(&buffer),
        };
        if task.is_fallible || self.skipped.contains(&Optimisation::Hoisting) || !buffers.iter().all(allows) {
            return self.tasks.each_run.push(Work::Task(task));
        }
        let written = buffers.iter().filter(|(_, writes)| *writes).map(|(buffer, _)| *buffer);
        self.invariant.extend(written.clone());
        // In a body, the enclosing block decides how far the task is hoisted and how long its results live.
        if self.partition.is_none() {
            written.for_each(|buffer| self.storage[buffer.0].life = Life::Persistent);
            task.set.step = "prepare".into();
            task.set.is_hoisted = true;
        }
        self.tasks.hoisted.push(task);
    }
}

/// The views of variables that are used after the variable is assigned.
fn stale_views(graph: &Graph, nodes: &[Node]) -> FxHashSet<Value> {
    let mut last_uses = FxHashMap::default();
    let mut next_writes = FxHashMap::default();
    let mut stale = FxHashSet::default();
    for (position, node) in nodes.iter().enumerate().rev() {
        node.reads().for_each(|input| _ = last_uses.entry(input).or_insert(position));
        next_writes.extend(node.writes.iter().map(|&target| (target, position)));
        if node.op.is_view()
            && let Some((write, last_use)) =
                next_writes.get(&graph.root(node.outputs[0])).zip(last_uses.get(&node.outputs[0]))
            && write < last_use
        {
            stale.insert(node.outputs[0]);
        }
    }
    stale
}
