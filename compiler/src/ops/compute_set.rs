//! Vertices that the user places on tiles.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use tilewright_codelets::index::Concat;
use tilewright_codelets::slice::{SliceCodelet, SliceVertex};
use tilewright_runtime::{Operand, Result, SetKind, fail};

use super::Operator;
use crate::Machine;
use crate::graph::{Area, Graph, Node, Value};
use crate::lower::{Access, Exchange, Lowering, PartRead, Placements, read, row_major, write};
use crate::passes::layout::Layouts;

/// Consecutive elements of a tensor, in row-major order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    /// The tensor.
    pub value: Value,
    /// The elements.
    pub elements: Range<usize>,
}

/// One call of a slice codelet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlacedVertex {
    /// Where it runs.
    pub tile: usize,
    /// What it runs.
    pub codelet: SliceCodelet,
    /// One for each of the codelet's slices.
    pub spans: Vec<Span>,
}

impl PlacedVertex {
    fn spans(&self, writes: bool) -> impl Iterator<Item = &Span> {
        let spans = self.spans.iter().zip(&self.codelet.parameters);
        spans.filter(move |(_, parameter)| parameter.writes == writes).map(|(span, _)| span)
    }
}

/// Its node's inputs are the tensors of the spans that are read, in order.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ComputeSet {
    name: String,
    vertices: Vec<PlacedVertex>,
}

impl Graph {
    /// Runs `vertices` at once. Each reads its inputs as they were before any of them wrote.
    pub fn compute_set(&mut self, name: &str, vertices: Vec<PlacedVertex>) -> Result {
        for Span { value, elements } in vertices.iter().flat_map(|vertex| &vertex.spans) {
            let count = self.ty(*value).elements();
            if elements.start > elements.end || elements.end > count {
                fail!(Graph, "{elements:?} is not a range within the {count} elements of {}", self.describe(*value));
            }
        }
        let mut written: Vec<(usize, &Span)> =
            vertices.iter().flat_map(|vertex| vertex.spans(true).map(|span| (vertex.tile, span))).collect();
        written.sort_by_key(|(_, span)| (span.value, span.elements.start));
        let mut writes: Vec<Value> = written.iter().map(|(_, span)| span.value).collect();
        writes.dedup();
        written.retain(|(_, span)| !span.elements.is_empty());
        for &[(first_tile, first), (second_tile, second)] in written.array_windows() {
            if first.value == second.value && second.elements.start < first.elements.end {
                fail!(
                    Graph,
                    "the vertices on tiles {first_tile} and {second_tile} both write element {} of {}",
                    second.elements.start,
                    self.describe(first.value)
                );
            }
        }
        let inputs: Vec<Value> =
            vertices.iter().flat_map(|vertex| vertex.spans(false)).map(|span| span.value).collect();
        self.add(Arc::new(ComputeSet { name: name.into(), vertices }), &inputs, Vec::new(), &writes).map(drop)
    }
}

impl Operator for ComputeSet {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        node.writes.iter().for_each(|&target| layouts.require(target, row_major(layouts.shape(target).len())));
    }

    fn works_on_parts(&self) -> bool {
        true
    }

    fn part_reads(&self, node: &Node, graph: &Graph, _: &Placements, _: &Machine) -> Vec<PartRead> {
        let spans = self.vertices.iter().flat_map(|vertex| vertex.spans(false).map(|span| (vertex.tile, span)));
        let read = |((tile, span), &variable): ((usize, &Span), &Value)| {
            let [area] = Area::of_span(graph.shape(variable), span.elements.clone()).try_into().ok()?;
            Some(PartRead { variable, tile, area })
        };
        spans.zip(&node.inputs).filter_map(read).collect()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut exchange = lowering
            .task(format!("inputs of {}", self.name), SetKind::Exchange)
            .because("a compute set reads a variable that it also writes");
        let mut of_parts = Exchange::new(lowering, node);
        let mut compute = lowering.task(self.name(), SetKind::Compute).fallible();
        let written: Vec<_> = node.writes.iter().map(|&target| lowering.view_of(target).buffer).collect();
        let mut inputs = node.inputs.iter();
        for PlacedVertex { tile, codelet, spans } in &self.vertices {
            if *tile >= lowering.machine.tiles {
                let name = &self.name;
                let tiles = lowering.machine.tiles;
                fail!(
                    Options,
                    "`{name}` has a vertex on tile {tile}, but there are {tiles} tiles: raise `Options::tiles`"
                );
            }
            let mut operands = Vec::new();
            for (span, parameter) in spans.iter().zip(&codelet.parameters) {
                let writes = parameter.writes;
                let value = *if writes { None } else { inputs.next() }.unwrap_or(&span.value);
                if lowering.is_mapped(value) {
                    let areas = Area::of_span(lowering.graph.shape(value), span.elements.clone());
                    let view = of_parts.span(lowering, Access { variable: value, tile: *tile, writes }, &areas);
                    operands.push(Operand { region: view.rows(&(0..span.elements.len()), 1), writes });
                    continue;
                }
                let view = lowering.dense_row_major(value);
                let mut region = view.rows(&span.elements, 1);
                if !writes && written.contains(&view.buffer) {
                    let copy = lowering.temporary(parameter.name, view.dtype, &[span.elements.len()]).whole();
                    let kernel = Concat { row_bytes: vec![region.row_bytes], skipped: 0 };
                    exchange.add(*tile, kernel, vec![write(copy), read(region)]);
                    region = copy;
                }
                operands.push(Operand { region, writes });
            }
            let row_bytes = operands.iter().map(|operand| operand.region.row_bytes).collect();
            compute.add(*tile, SliceVertex { codelet: codelet.clone(), rows: 1, row_bytes, clear: false }, operands);
        }
        lowering.push(exchange);
        of_parts.around(lowering, compute);
        Ok(())
    }
}
