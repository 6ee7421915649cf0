//! Operations that all replicas take part in.

use tilewright_codelets::expr::Binary;
use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::ops::replica::Collective;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Element, Number, Result};

use crate::shape::{Dim, Shape, Steps};
use crate::tensor::handle::Handle;
use crate::{Graph, Tensor};

/// How the replicas' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// Their sum, divided by the number of replicas.
    Mean,
    /// The largest. It has no gradient.
    Max,
    /// The smallest. It has no gradient.
    Min,
}

impl Reduce {
    fn apply(self, graph: &mut compiler::Graph, collective: fn(Reduction) -> Collective, x: Value) -> Result<Value> {
        let reduction = match self {
            Self::Sum | Self::Mean => Reduction::Sum,
            Self::Max => Reduction::Max,
            Self::Min => Reduction::Min,
        };
        if self != Self::Mean {
            return graph.collective(collective(reduction), x);
        }
        // The sum may not fit the type, though the mean does.
        let dtype = graph.dtype(x);
        let wide = if graph.dtype(x).is_float() { DType::F32 } else { DType::I64 };
        let terms = graph.cast(x, wide)?;
        let inputs = [graph.collective(collective(reduction), terms)?, graph.replica_count(false)?];
        graph.map_one(&inputs, dtype, |builder, x| {
            let count = builder.convert(x[1], DType::U32, wide);
            builder.binary_of(wide, Binary::Div, x[0], count)
        })
    }
}

impl Graph {
    /// As [`Replica::index`](tilewright_session::Replica::index), in the graph.
    #[track_caller]
    pub fn replica_index(&self) -> Tensor<u32, ()> {
        self.id.tensors(self.id.record("replica_index", &[], |state, _| state.graph.replica_index()))
    }

    /// As [`Replica::count`](tilewright_session::Replica::count), in the graph.
    #[track_caller]
    pub fn replica_count(&self) -> Tensor<u32, ()> {
        self.id.tensors(self.id.record("replica_count", &[], |state, _| state.graph.replica_count(false)))
    }
}

impl<T: Element, S: Shape> Tensor<T, S> {
    /// This tensor as replica `root` has it.
    #[track_caller]
    pub fn broadcast_from(self, root: usize) -> Self {
        Self::build("broadcast_from", &[self.handle], |graph, x| graph.collective(Collective::Broadcast(root), x[0]))
    }

    /// This tensor of each replica, along a new first axis. Its size `N` must be the number of replicas.
    #[track_caller]
    pub fn all_gather<N: Dim>(self) -> Tensor<T, S::After<N>> {
        Tensor::new(Handle::build("all_gather", &[self.handle], |state, x| {
            state.graph.collective(Collective::AllGather(state.sizes.required::<(N,)>()?[0]), x[0])
        }))
    }
}

impl<T: Number, S: Shape> Tensor<T, S> {
    /// Combines each element over the replicas. All get the same bits.
    #[track_caller]
    pub fn all_reduce(self, how: Reduce) -> Self {
        Self::build("all_reduce", &[self.handle], |graph, x| how.apply(graph, Collective::AllReduce, x[0]))
    }

    /// As [`all_reduce`](Self::all_reduce), but each replica gets only its own position of the first axis.
    #[track_caller]
    pub fn reduce_scatter(self, how: Reduce) -> Tensor<T, S::Step>
    where
        S: Steps,
    {
        Tensor::build("reduce_scatter", &[self.handle], |graph, x| how.apply(graph, Collective::ReduceScatter, x[0]))
    }
}
