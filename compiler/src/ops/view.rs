//! Operators that only change how memory is addressed.

use super::replica::Averaged;
use crate::ops::Primitive;
use std::ops::Range;
use tilewright_runtime::DType;

use serde::{Deserialize, Serialize};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{Result, fail};

use super::{Operator, Stacked, replaced};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Origin, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering, row_major};
use crate::passes::layout::Layouts;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum View {
    Reshape,
    /// Axis `i` of the result is axis `order[i]` of the input.
    Permute(Vec<usize>),
    Slice {
        axis: usize,
        start: usize,
    },
    Broadcast,
    Reinterpret,
    /// It changes nothing, unless the program is data-parallel. Then it is the mean over the replicas.
    Averaged(Averaged),
}

impl Graph {
    fn view(&mut self, view: View, value: Value, shape: &[usize]) -> Result<Value> {
        if self.shape(value) == shape && !matches!(view, View::Permute(_)) {
            return Ok(value);
        }
        self.apply(view, &[value], Type::new(self.dtype(value), shape))
    }

    /// `value` as it is now, even if it is later assigned, uploaded or computed again by another step.
    pub fn snapshot(&mut self, value: Value) -> Result<Value> {
        let block = self.current_block();
        let may_change = match self.values()[value.0].origin {
            Origin::Variable(_) => true,
            // Outside any step there is no "now": such an operation runs again wherever it is used.
            Origin::Input => block.is_some(),
            Origin::Node(producer) => block.is_some() && self.nodes[producer].block != block,
            Origin::Constant(_) | Origin::Step => false,
        };
        if may_change { self.apply(View::Reshape, &[value], self.ty(value).clone()) } else { Ok(value) }
    }

    /// The input of which `value` is an unchanged view, or else `value`.
    pub fn underlying_input(&self, value: Value) -> Value {
        let is_copy = |node: &&Node| node.op() == Some(&View::Reshape) && self.ty(node.inputs[0]) == self.ty(value);
        let mut source = value;
        while let Some(node) = self.producer(source).filter(is_copy) {
            source = node.inputs[0];
        }
        if matches!(self.values()[source.0].origin, Origin::Input) { source } else { value }
    }

    /// A view of `value` that has a name.
    pub fn named(&mut self, value: Value, name: &str) -> Result<Value> {
        let view = self.apply(View::Reshape, &[value], self.ty(value).clone())?;
        self.set_name(view, name);
        Ok(view)
    }

    /// The same elements in row-major order, with another shape.
    pub fn reshape(&mut self, value: Value, shape: &[usize]) -> Result<Value> {
        let from = self.ty(value);
        let elements = shape.iter().fold(1usize, |all, &size| all.saturating_mul(size));
        if from.elements() != elements {
            fail!(Graph, "{:?} has {} elements, but {shape:?} has {elements}", from.shape, from.elements());
        }
        self.view(View::Reshape, value, shape)
    }

    /// Axis `i` of the result is axis `order[i]` of `value`.
    pub fn permute(&mut self, value: Value, order: &[usize]) -> Result<Value> {
        let from = self.shape(value);
        if order.len() != from.len() || (0..from.len()).any(|axis| !order.contains(&axis)) {
            fail!(Graph, "{order:?} does not name each axis of {from:?} once");
        }
        if order.is_sorted() {
            return Ok(value);
        }
        let shape: Vec<usize> = order.iter().map(|&axis| from[axis]).collect();
        self.view(View::Permute(order.to_vec()), value, &shape)
    }

    /// Swaps the last two axes.
    pub fn transpose(&mut self, value: Value) -> Result<Value> {
        let rank = self.shape(value).len();
        if rank < 2 {
            fail!(Graph, "the shape {:?} does not have two axes to swap", self.shape(value));
        }
        self.permute(value, &last_two_swapped(rank))
    }

    /// Moves one axis to another position.
    pub fn move_axis(&mut self, value: Value, from: usize, to: usize) -> Result<Value> {
        self.check_axis(value, from.max(to))?;
        let mut order = super::without(&row_major(self.shape(value).len()), from);
        order.insert(to, from);
        self.permute(value, &order)
    }

    /// Part of one axis.
    pub fn slice(&mut self, value: Value, axis: usize, range: Range<usize>) -> Result<Value> {
        let size = self.check_axis(value, axis)?;
        let from = self.shape(value);
        if range.start > range.end || range.end > size {
            fail!(Graph, "{range:?} is not a range within axis {axis} of {from:?}, which has {size} elements");
        }
        self.view(View::Slice { axis, start: range.start }, value, &replaced(from, axis, range.len()))
    }

    /// Repeats along new leading axes, and along axes of size 1.
    pub fn broadcast(&mut self, value: Value, shape: &[usize]) -> Result<Value> {
        let from = self.shape(value);
        let fits = from.iter().rev().zip(shape.iter().rev()).all(|(&from, &to)| from == to || from == 1);
        if from.len() > shape.len() || !fits {
            fail!(Graph, "{from:?} does not broadcast to {shape:?}: each trailing dimension must be equal or 1");
        }
        self.view(View::Broadcast, value, shape)
    }

    /// The same bits as another type of that size.
    pub fn reinterpret(&mut self, value: Value, dtype: DType) -> Result<Value> {
        if dtype.bytes() != self.dtype(value).bytes() || dtype == DType::Bool {
            fail!(Graph, "the bits of {} cannot be read as {dtype}", self.dtype(value));
        }
        self.apply(View::Reinterpret, &[value], Type::new(dtype, self.shape(value)))
    }

    /// Gives `value` axes of size 1 at these rising positions of the result.
    pub fn unsqueeze(&mut self, value: Value, axes: &[usize]) -> Result<Value> {
        let mut shape = self.shape(value).to_vec();
        axes.iter().for_each(|&axis| shape.insert(axis, 1));
        self.reshape(value, &shape)
    }
}

pub(super) fn last_two_swapped(rank: usize) -> Vec<usize> {
    let mut order = row_major(rank);
    order.swap(rank - 2, rank - 1);
    order
}

impl Operator for View {
    fn name(&self) -> String {
        let name = match self {
            Self::Reshape => "reshape",
            Self::Permute(_) => "permute",
            Self::Slice { .. } => "slice",
            Self::Broadcast => "broadcast",
            Self::Reinterpret => "reinterpret",
            Self::Averaged(_) => "average",
        };
        name.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(match *self {
            Self::Reshape | Self::Averaged(_) => Primitive::Reshape,
            Self::Permute(ref order) => Primitive::Permute(order),
            Self::Slice { axis, start } => Primitive::Slice { axis, start },
            Self::Broadcast => Primitive::Broadcast,
            Self::Reinterpret => return None,
        })
    }

    fn communicates(&self) -> bool {
        matches!(self, Self::Averaged(_))
    }

    fn is_view(&self) -> bool {
        true
    }

    fn for_all_steps(&self, _: &Node, _: &Graph, _: &[bool]) -> Option<Stacked> {
        let view = match *self {
            Self::Reshape => Self::Reshape,
            Self::Permute(ref order) => {
                Self::Permute([0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect())
            }
            Self::Slice { axis, start } => Self::Slice { axis: axis + 1, start },
            Self::Broadcast => Self::Broadcast,
            Self::Reinterpret => Self::Reinterpret,
            Self::Averaged(_) => return None,
        };
        Stacked::new(view, None)
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let seed = backward.seed();
        let graph = &mut *backward.graph;
        let from = graph.shape(backward.node.inputs[0]).to_vec();
        let to = graph.shape(seed).to_vec();
        let gradient = match *self {
            Self::Reshape => graph.reshape(seed, &from)?,
            Self::Averaged(_) => graph.averaged(seed, Averaged::Statistic)?,
            Self::Reinterpret => {
                fail!(Graph, "reading bits as another type, at {}, has no derivative", backward.node.location)
            }
            Self::Permute(ref order) => {
                let mut inverse = row_major(order.len());
                inverse.sort_by_cached_key(|&axis| order[axis]);
                graph.permute(seed, &inverse)?
            }
            Self::Slice { axis, start } => graph.pad(seed, axis, [start, from[axis] - start - to[axis]])?,
            Self::Broadcast => {
                let added = to.len() - from.len();
                let axes: Vec<usize> =
                    (0..to.len()).filter(|&axis| axis < added || from[axis - added] != to[axis]).collect();
                let sum = graph.reduce(Reduction::Sum, seed, &axes)?;
                graph.reshape(sum, &from)?
            }
        };
        Ok(vec![Some(gradient)])
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        if matches!(self, Self::Reshape | Self::Averaged(_))
            && layouts.shape(node.inputs[0]) == layouts.shape(node.outputs[0])
        {
            layouts.unite([node.inputs[0], node.outputs[0]].into_iter());
        }
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let input = lowering.view_of(node.inputs[0]);
        let shape = lowering.graph.shape(node.outputs[0]);
        let view = match *self {
            Self::Reshape => input.reshaped(shape).unwrap_or_else(|| {
                let dense = lowering.dense_row_major(node.inputs[0]);
                BufferView {
                    offset: dense.offset,
                    ..BufferView::dense(dense.buffer, dense.dtype, shape, &row_major(shape.len()))
                }
            }),
            Self::Averaged(_) => input.clone(),
            Self::Permute(ref order) => input.permuted(order),
            Self::Reinterpret => BufferView { dtype: lowering.graph.dtype(node.outputs[0]), ..input.clone() },
            Self::Slice { axis, start } => input.sliced(axis, &(start..start + shape[axis])),
            Self::Broadcast => input.broadcast(shape),
        };
        lowering.alias(node.outputs[0], view);
        Ok(())
    }
}
