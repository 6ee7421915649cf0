//! What a profile says about a task: the operation that it belongs to, and why data are copied.

use tilewright_runtime::{BufferId, DType, SetInfo, SetKind};

use super::{BufferView, Life, Lowering, Task};
use crate::graph::{Graph, Node, Value};

/// The operation that is being lowered. All of its tasks are reported under it.
#[derive(Default)]
pub(super) struct Subject {
    category: String,
    shapes: String,
    /// Its floating-point operations, until one of its tasks is credited with them.
    flops: f64,
}

impl Subject {
    pub fn of(node: &Node, graph: &Graph, is_terse: bool) -> Self {
        let flops = node.op.flops(node, graph);
        // The only task that a view can have is a copy, which states its own shape.
        let shapes = if is_terse || node.op.is_view() { String::new() } else { shapes(node, graph, flops > 0.0) };
        Self { category: node.op.category(), shapes, flops }
    }

    /// For nodes of which each reads the result of the one before.
    pub fn of_chain(nodes: &[&Node], graph: &Graph, is_terse: bool) -> Self {
        let mut shapes = String::new();
        let tensors = [nodes[0].inputs[0]].into_iter().chain(nodes.iter().map(|node| node.outputs[0]));
        for ty in tensors.map(|value| graph.ty(value)).filter(|_| !is_terse) {
            shapes += if shapes.is_empty() { "" } else { " → " };
            push_type(&mut shapes, ty.dtype, &ty.shape);
        }
        let flops = nodes.iter().map(|node| node.op.flops(node, graph)).sum();
        Self { category: nodes[0].op.category(), shapes, flops }
    }
}

/// As in `[32,784], [784,10] → [32,10]`: the first two inputs and the first result. If all have one shape, the inputs are
/// left out, except those of a product.
fn shapes(node: &Node, graph: &Graph, is_product: bool) -> String {
    let Some(result) = node.outputs.first().or(node.writes.first()).map(|&result| graph.ty(result)) else {
        return String::new();
    };
    let mut text = String::with_capacity(64);
    let inputs = node.inputs.iter().take(2).map(|&input| graph.ty(input));
    if is_product || inputs.clone().any(|input| input.shape != result.shape) {
        for (index, input) in inputs.enumerate() {
            text += if index == 0 { "" } else { ", " };
            push_type(&mut text, input.dtype, &input.shape);
        }
        text += " → ";
    }
    push_type(&mut text, result.dtype, &result.shape);
    text
}

/// As in `bf16[32,10]`. The usual type, `f32`, is left out.
fn push_type(text: &mut String, dtype: DType, shape: &[usize]) {
    if dtype != DType::F32 {
        *text += &dtype.to_string();
    }
    text.push('[');
    for (axis, &size) in shape.iter().enumerate() {
        *text += if axis == 0 { "" } else { "," };
        *text += itoa::Buffer::new().format(size);
    }
    text.push(']');
}

/// The usual name of an order of axes in memory, which runs from the outermost to the innermost.
fn layout_text(order: &[usize]) -> String {
    match order {
        _ if order.is_sorted() => "row-major".into(),
        [1, 0] => "column-major".into(),
        [0, spatial @ .., 1] if spatial.is_sorted() => "channels-last".into(),
        _ => format!("axis order [{}]", Vec::from_iter(order.iter().map(usize::to_string)).join(",")),
    }
}

impl Lowering<'_> {
    /// The name of a tensor's buffer. Even a terse plan names the large ones, for the error if memory runs out.
    pub(super) fn buffer_name(&self, value: Value) -> String {
        const LARGE_BYTES: usize = 1 << 20;
        let is_unnamed = self.is_terse && self.graph.ty(value).bytes() < LARGE_BYTES;
        if is_unnamed { String::new() } else { self.graph.describe(value) }
    }

    /// An empty task of the operation that is being lowered.
    ///
    /// An exchange that has the operator's own name, as a gather's does, is that operation. One with another name is
    /// taken to pack an operand for the operator's kernel, unless [`Task::because`] gives another reason.
    pub fn task(&self, name: String, kind: SetKind) -> Task {
        let Subject { category, shapes, .. } = &self.subject;
        let mut set = SetInfo {
            category: category.clone(),
            shapes: shapes.clone(),
            step: self.step.into(),
            location: self.source.to_string(),
            kind,
            ..SetInfo::default()
        };
        if kind == SetKind::Exchange {
            if name == *category {
                set.copy_reason = Some("the operation itself moves data".into());
            } else {
                set.category = "pack".into();
            }
        }
        Task {
            set: SetInfo { name, ..set },
            vertices: Vec::new(),
            is_fallible: false,
            is_pinned: false,
            plans: 0..0,
            copies: Vec::new(),
        }
    }

    /// An empty task that copies or casts `source`.
    pub(super) fn copy_task(&self, source: &BufferView, reason: String) -> Task {
        let mut task = self.task("copy".into(), SetKind::Exchange).because(reason);
        task.set.shapes.clear();
        push_type(&mut task.set.shapes, source.dtype, &source.shape);
        task
    }

    /// Why the current operation cannot read `source` as it is, if it needs `dtype`, dense in `order`.
    pub(super) fn reason_for_layout(&self, source: &BufferView, order: &[usize], dtype: DType) -> String {
        let user = &self.subject.category;
        if dtype != source.dtype {
            return format!("{user} needs {dtype}, not {}", source.dtype);
        }
        let needed = layout_text(order);
        if source.is_broadcast() {
            format!("{user} needs {needed}, not a broadcast")
        } else if source.is_dense(order) {
            format!("{user} needs an aligned operand")
        } else if source.is_dense(&source.order()) {
            format!("{user} needs {needed}, not {}", layout_text(&source.order()))
        } else {
            format!("{user} needs {needed}, not a slice with gaps")
        }
    }

    /// Why a map with no arithmetic in it is there.
    pub(super) fn reason_for_identity(&self, source: &BufferView, target: &BufferView) -> String {
        if source.dtype != target.dtype {
            format!("the program casts {} to {}", source.dtype, target.dtype)
        } else if self.storage[target.buffer.0].life == Life::Variable {
            "the program assigns a variable".into()
        } else {
            "the graph gives a tensor memory of its own".into()
        }
    }

    /// Completes the description of a task, now that its operands are known.
    pub(super) fn complete_description(&mut self, task: &mut Task) {
        if self.is_terse {
            let SetInfo { name, location, kind, alternates, is_hoisted, .. } = std::mem::take(&mut task.set);
            task.set = SetInfo { name, location, kind, alternates, is_hoisted, ..SetInfo::default() };
            return;
        }
        if task.set.kind == SetKind::Exchange {
            let written = task
                .operands()
                .filter(|(_, own)| own.writes && self.storage[own.region.buffer.0].life != Life::Scratch);
            task.set.bytes =
                written.map(|(_, own)| own.region.rows * own.region.row_bytes).fold(0, usize::saturating_add);
        }
        let reads = task.operands().filter(|(_, operand)| !operand.writes).map(|(_, operand)| operand.region.buffer);
        let sources: Vec<BufferId> = reads.filter(|buffer| self.storage[buffer.0].life != Life::Scratch).collect();
        // A task that reads no tensor only fills one, so it is not the operation's arithmetic.
        if task.set.kind == SetKind::Compute && !sources.is_empty() {
            task.set.flops += std::mem::take(&mut self.subject.flops);
        }
        if task.set.kind == SetKind::Exchange && task.set.copy_reason.is_none() {
            let is_weights =
                |buffer: &BufferId| self.invariant.contains(buffer) || self.storage[buffer.0].life == Life::Variable;
            let operand = if sources.iter().any(is_weights) { "its weights" } else { "an operand" };
            task.set.copy_reason = Some(format!("{} needs {operand} packed", self.subject.category));
        }
    }
}

/// Why a tensor is copied on its way between the host, whose data are row-major, and its `view` on the tiles.
pub(super) fn reason_for_transfer(view: &BufferView, is_upload: bool) -> String {
    let transfer = if is_upload { "an upload" } else { "a download" };
    if view.is_dense(&view.order()) && !view.is_row_major() {
        format!("{transfer} is row-major, but the tensor is kept in {}", layout_text(&view.order()))
    } else {
        format!("{transfer} needs a whole buffer, but the tensor is a view")
    }
}
