//! All that the graph, the passes and the drivers of gradients and lowering ask of an operator.

use std::{any::Any, fmt, ops::Range, sync::Arc};

use tilewright_runtime::{Result, fail};

use super::{Graph, Node, Value};
use crate::Machine;
use crate::gradient::Backward;
use crate::lower::{Banding, Lowering, PartRead, Placements, Task};
use crate::ops::Primitive;
use crate::ops::registry::StoredOperator;
use crate::passes::layout::Layouts;

pub(crate) trait Operator: StoredOperator + Any + fmt::Debug + Send + Sync {
    /// What profiles and messages call it.
    fn name(&self) -> String;

    /// The kind of operation under which a profile totals it.
    fn category(&self) -> String {
        self.name()
    }

    /// The floating-point operations of `node`, for a profile's GFLOP/s. Only products count theirs: 2 for each term.
    fn flops(&self, _node: &Node, _graph: &Graph) -> f64 {
        0.0
    }

    /// What it computes, for the rules that match graphs and for those who write them in other formats.
    fn primitive(&self) -> Option<Primitive<'_>> {
        None
    }

    /// Whether `other` surely gives the same results for the same inputs. Most operators answer with [`is_equal`].
    fn equals(&self, _other: &dyn Operator) -> bool {
        false
    }

    /// Whether its one result shares the memory of its one input.
    fn is_view(&self) -> bool {
        false
    }

    /// Whether it is lowered through a `ProductResults`, which can apply a map to its one result.
    fn takes_epilogue(&self) -> bool {
        false
    }

    /// The axis along which its one result is its inputs side by side.
    fn joins(&self) -> Option<usize> {
        None
    }

    /// What does its work for all steps of a loop at once, with the same bits. The marked inputs differ between steps.
    fn for_all_steps(&self, _node: &Node, _graph: &Graph, _differs: &[bool]) -> Option<Stacked> {
        None
    }

    /// Whether bad data or a user's code can make it fail.
    fn is_fallible(&self) -> bool {
        false
    }

    /// Whether it does more than give results and assign variables.
    fn has_effect(&self) -> bool {
        false
    }

    /// Whether its result may depend on other replicas.
    fn communicates(&self) -> bool {
        false
    }

    /// The name of the host's function that it calls.
    fn host_function(&self) -> Option<&str> {
        None
    }

    /// The graphs that it runs, such as the body of a loop.
    fn inner_graphs(&self) -> Vec<InnerGraph<'_>> {
        Vec::new()
    }

    /// Itself with other [inner graphs](Self::inner_graphs), in which the leaves and the results have kept their numbers.
    fn with_inner_graphs(&self, _graphs: Vec<Graph>) -> Option<Arc<dyn Operator>> {
        None
    }

    /// Whether it names tensors of another operator's inner graph, which must then stay as it is.
    fn reads_inner_graph(&self) -> bool {
        false
    }

    /// Which of its results change smoothly with the marked inputs.
    fn varies(&self, inputs: &[bool], results: usize) -> Vec<bool> {
        vec![inputs.contains(&true); results]
    }

    /// The gradient of each input, or `None` where it is unwanted or zero.
    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let location = backward.node.location;
        fail!(Graph, "{} at {} has no derivative", self.name(), location);
    }

    /// States the layouts that would spare it a copy.
    fn prefer(&self, _node: &Node, _layouts: &mut Layouts<'_>) {}

    /// Whether it reaches the parts of mapped variables itself. Any other operator gets those in one piece.
    fn works_on_parts(&self) -> bool {
        false
    }

    /// The blocks of mapped variables that its vertices read, so that the parts can make room for them.
    fn part_reads(&self, _node: &Node, _graph: &Graph, _placements: &Placements, _machine: &Machine) -> Vec<PartRead> {
        Vec::new()
    }

    /// Whether some rows of its result may need only a run of rows of its first input.
    fn works_in_bands(&self) -> bool {
        false
    }

    /// How it does so, if it can here. All its inputs but the first have their memory.
    fn banding(&self, _node: &Node, _lowering: &Lowering<'_>) -> Option<Banding> {
        None
    }

    /// Gives its result memory, and returns the task for these rows of it. A vertex has the number of its band in place
    /// of a tile. It is called only if there is a [banding](Self::banding).
    fn lower_in_bands(&self, _node: &Node, _lowering: &mut Lowering<'_>, _bands: &[Range<usize>]) -> Result<Task> {
        fail!(Internal, "{} does not work in bands", self.name());
    }

    /// Adds its tasks, and gives each result its memory. It is not called if all results are empty, unless the node
    /// assigns a variable or can fail.
    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result;
}

/// Whether `other` is an operator of the same type with the same parameters.
pub(crate) fn is_equal<T: Operator + PartialEq>(op: &T, other: &dyn Operator) -> bool {
    (other as &dyn Any).downcast_ref() == Some(op)
}

/// A graph inside an operator.
pub(crate) struct InnerGraph<'a> {
    pub graph: &'a Graph,
    pub results: Vec<Value>,
    /// The leaves that stand for the operator's last inputs.
    pub captured: &'a [Value],
    /// Whether a rule may count on work on invariant ones being hoisted out of it.
    pub hoists: bool,
}

/// An operator whose inputs and results have a leading axis of steps.
pub(crate) struct Stacked {
    pub op: Arc<dyn Operator>,
    /// The input that has no such axis, and serves every step.
    pub shared: Option<usize>,
}

impl Stacked {
    pub fn new(op: impl Operator, shared: Option<usize>) -> Option<Self> {
        Some(Self { op: Arc::new(op), shared })
    }
}
