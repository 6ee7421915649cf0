//! Slice codelets in a graph: over rows, or placed on tiles by hand.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use tilewright_codelets::slice::SliceCodelet;
use tilewright_compiler::ops::{PlacedVertex, Span};
use tilewright_runtime::Element;

use crate::shape::Shape;
use crate::tensor::handle::{GraphId, Handle};
use crate::{Graph, Step, Tensor};

/// Consecutive elements of a tensor in row-major order, as an argument of a [`Vertex`]. A whole tensor converts to it.
#[derive(Clone, Copy, Debug)]
pub struct Elements<T>(Part, PhantomData<T>);

/// [`Elements`] without their type. An `end` of `None` is the end of the tensor.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    tensor: Handle,
    start: usize,
    end: Option<usize>,
}

impl<T: Element, S: Shape> Tensor<T, S> {
    /// Some of its elements, counted in row-major order.
    pub fn elements(self, range: impl RangeBounds<usize>) -> Elements<T> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => Some(end.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => None,
        };
        Elements(Part { tensor: self.handle, start, end }, PhantomData)
    }
}

impl<T: Element, S: Shape> From<Tensor<T, S>> for Elements<T> {
    fn from(tensor: Tensor<T, S>) -> Self {
        tensor.elements(..)
    }
}

/// One call of a slice codelet, made by `codelet::vertex(…)`.
#[derive(Clone, Debug)]
#[must_use = "a vertex runs only in a compute set"]
pub struct Vertex {
    codelet: SliceCodelet,
    parts: Vec<Part>,
}

/// Vertices that run at the same time, each on the tile that you choose.
///
/// No two may write the same element. Each reads its inputs as they were before the set: where the set also writes
/// such a variable, an exchange phase copies the inputs to their tiles first.
#[derive(Debug)]
#[must_use = "a compute set runs only as a step"]
pub struct ComputeSet<'a> {
    graph: &'a Graph,
    name: String,
    vertices: Vec<(usize, Vertex)>,
}

impl Graph {
    /// An empty compute set.
    pub fn compute_set(&self, name: &str) -> ComputeSet<'_> {
        ComputeSet { graph: self, name: name.into(), vertices: Vec::new() }
    }
}

impl ComputeSet<'_> {
    /// Places a vertex. The tile must be below [`Options::tiles`](crate::Options::tiles).
    pub fn add(&mut self, tile: usize, vertex: Vertex) {
        self.vertices.push((tile, vertex));
    }

    /// The step that runs the vertices.
    #[track_caller]
    pub fn into_step(self) -> Step {
        let handles: Vec<Handle> =
            self.vertices.iter().flat_map(|(_, vertex)| &vertex.parts).map(|part| part.tensor).collect();
        let (_open, step) = self.graph.id.open("vertices");
        self.graph.id.record(&format!("the compute set `{}`", self.name), &handles, |state, mut values| {
            let mut placed = Vec::new();
            for (tile, Vertex { codelet, parts }) in self.vertices {
                let span = |(part, &value): (&Part, _)| Span {
                    value,
                    elements: part.start..part.end.unwrap_or(state.graph.ty(value).elements()),
                };
                placed.push(PlacedVertex { tile, codelet, spans: parts.iter().zip(values).map(span).collect() });
                values = &values[parts.len()..];
            }
            state.graph.compute_set(&self.name, placed)
        });
        step
    }
}

/// Makes a vertex.
pub fn vertex(codelet: SliceCodelet, parts: Vec<Part>) -> Vertex {
    Vertex { codelet, parts }
}

/// Forgets the element type.
pub fn span<T>(elements: Elements<T>) -> Part {
    elements.0
}

/// Forgets the types.
pub fn untyped<T, S>(tensor: Tensor<T, S>) -> Handle {
    tensor.handle
}

/// Restores the types.
pub fn typed<T, S>(handle: Handle) -> Tensor<T, S> {
    Tensor::new(handle)
}

/// Calls `codelet` on each row. The results have the shape `S`, which is the first input's if `like_input`.
#[track_caller]
pub fn map_rows<S: Shape, const N: usize>(codelet: SliceCodelet, inputs: &[Handle], like_input: bool) -> [Handle; N] {
    let graph = GraphId::of(inputs);
    let outputs = graph.record(codelet.name, inputs, |state, values| {
        let shape = if like_input { state.graph.shape(values[0]).to_vec() } else { state.sizes.required::<S>()? };
        state.graph.map_rows(codelet, values, &shape)
    });
    std::array::from_fn(|index| graph.handle(outputs.as_ref().map(|outputs| outputs[index])))
}
