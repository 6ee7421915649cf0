//! Operations across replicas. They stay single nodes until the graph is compiled for some number of replicas, and
//! `expand` then makes of each some exchanges of bytes, with the sums between them on the tiles.

mod buckets;
mod exchange;
mod expand;

pub(crate) use expand::expand_collectives;
use serde::{Deserialize, Serialize};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result, fail};

use super::Operator;
use super::view::View;
use crate::gradient::Backward;
use crate::graph::{Graph, Initial, Node, Origin, Type, Value};
use crate::lower::Lowering;

/// How many replicas there are, and whether their gradients are averaged automatically.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replication {
    /// At least 1.
    pub count: usize,
    /// How gradients are averaged, if they are.
    pub averaging: Option<Averaging>,
}

impl Replication {
    /// One replica.
    pub const ALONE: Self = Self { count: 1, averaging: None };
}

/// How gradients are sent between replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Averaging {
    /// A bucket is sent once it holds this many bytes.
    pub bucket_bytes: usize,
    /// What they are rounded to on the way.
    pub dtype: DType,
}

/// What a data-parallel program averages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Averaged {
    /// The gradient of a variable, which can wait for others.
    Gradient,
    /// A statistic of the batch, which is needed at once.
    Statistic,
}

/// An operation that all replicas take part in.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Collective {
    /// Each gets the sum, the largest or the smallest of each element.
    AllReduce(Reduction),
    /// Each gets the tensor of this one.
    Broadcast(usize),
    /// Each gets the tensors of so many replicas, along a new first axis.
    AllGather(usize),
    /// Each gets its own position of the first axis, reduced over the replicas.
    ReduceScatter(Reduction),
}

/// The number of replicas, or of those that averages are taken over.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Count {
    of_averages: bool,
}

impl Graph {
    /// The gradient of a variable, which a data-parallel program averages over its replicas.
    pub(crate) fn averaged_gradient(&mut self, gradient: Value) -> Result<Value> {
        self.averaged(gradient, Averaged::Gradient)
    }

    /// The index of the replica, as `u32`.
    pub fn replica_index(&mut self) -> Result<Value> {
        self.leaf(None, Type::new(DType::U32, &[]), Origin::Constant(Initial::Replica))
    }

    /// The number of replicas, as `u32`. That `of_averages` is 1 unless the program is data-parallel.
    pub fn replica_count(&mut self, of_averages: bool) -> Result<Value> {
        self.apply(Count { of_averages }, &[], Type::new(DType::U32, &[]))
    }

    /// Whether the number of replicas matters to the graph, even if it is not data-parallel.
    pub fn needs_replica_count(&self) -> bool {
        let needs_count = |node: &Node| {
            node.op::<Collective>().is_some() || node.op::<Count>().is_some_and(|count| !count.of_averages)
        };
        self.nodes.iter().any(needs_count)
    }

    /// `value`, or in a data-parallel program its mean over the replicas.
    pub fn averaged(&mut self, value: Value, what: Averaged) -> Result<Value> {
        self.apply(View::Averaged(what), &[value], self.ty(value).clone())
    }

    /// Applies a collective.
    pub fn collective(&mut self, collective: Collective, value: Value) -> Result<Value> {
        if !self.scans.is_empty() {
            fail!(Graph, "a collective cannot be in the body of a scan");
        }
        let Type { dtype, mut shape } = self.ty(value).clone();
        match collective {
            Collective::AllGather(count) => shape.insert(0, count),
            Collective::ReduceScatter(_) => _ = self.check_axis(value, 0).map(|_| shape.remove(0))?,
            _ => {}
        }
        self.apply(collective, &[value], Type { dtype, shape })
    }
}

impl Operator for Collective {
    fn communicates(&self) -> bool {
        true
    }

    fn name(&self) -> String {
        let name = match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Broadcast(_) => "broadcast_from",
            Self::AllGather(_) => "all_gather",
            Self::ReduceScatter(_) => "reduce_scatter",
        };
        name.into()
    }

    /// The gradient is that of the sum of all replicas' losses.
    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let seed = backward.seed();
        let graph = &mut *backward.graph;
        let gradient = match *self {
            Self::AllReduce(Reduction::Sum) => graph.collective(*self, seed)?,
            Self::AllGather(_) => graph.collective(Self::ReduceScatter(Reduction::Sum), seed)?,
            Self::ReduceScatter(Reduction::Sum) => {
                graph.collective(Self::AllGather(graph.shape(backward.node.inputs[0])[0]), seed)?
            }
            Self::Broadcast(root) => {
                let inputs = [graph.collective(Self::AllReduce(Reduction::Sum), seed)?, graph.replica_index()?];
                graph.map_one(&inputs, graph.dtype(seed), |builder, x| {
                    let root = builder.integer(root as i64);
                    let zero = builder.constant(0.0);
                    let is_root = builder.compare(tilewright_codelets::expr::Comparison::Equal, x[1], root);
                    builder.select(is_root, x[0], zero)
                })?
            }
            _ => fail!(Graph, "the extreme of {} at {} has no derivative", self.name(), backward.node.location),
        };
        Ok(vec![Some(gradient)])
    }

    fn lower(&self, _: &Node, _: &mut Lowering<'_>) -> Result {
        fail!(Internal, "a collective was not expanded");
    }
}

impl Operator for Count {
    fn communicates(&self) -> bool {
        true
    }

    fn name(&self) -> String {
        "replica_count".into()
    }

    fn lower(&self, _: &Node, _: &mut Lowering<'_>) -> Result {
        fail!(Graph, "the number of replicas cannot be used here");
    }
}
