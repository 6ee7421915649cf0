//! Activations that are rounded to bytes at run time.
//!
//! Each row is rounded on the tile that has computed it, so no barrier comes between the two.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::quantise::{self, CHUNK_BYTES, CHUNK_TERMS, FindRanges};
use tilewright_runtime::{DType, Region, Result, SetKind, fail};

use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{Lowering, read, write};
use crate::machine::split;
use crate::ops::{Operator, Primitive};
use crate::passes::layout::Layouts;

/// About the cycles that a vector takes.
const VECTOR_CYCLES: usize = 8;

/// The results of [`Graph::round_rows`].
#[derive(Clone, Copy, Debug)]
pub struct RoundedRows {
    /// `u8`.
    pub codes: Value,
    /// An `f32` for each row.
    pub scales: Value,
    /// A `u8` for each row.
    pub zeros: Value,
}

/// Gives the three of [`RoundedRows`]. The first so many axes count the rows.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RoundRows(pub usize);

/// As [`RoundRows`] for the rows of the last axis, which it rotates first.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RoundRotatedRows;

/// Gives the chunks of each row of the last axis, as bytes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RoundChunks;

impl Graph {
    /// Rounds each row of `f32` with a scale and a zero point that cover its range and zero. The first `row_axes` count
    /// the rows, so without any the whole tensor is one.
    pub fn round_rows(&mut self, x: Value, row_axes: usize) -> Result<RoundedRows> {
        let Type { dtype, shape } = self.ty(x);
        if *dtype != DType::F32 || shape.len() < row_axes || shape.contains(&0) {
            fail!(Graph, "it needs some f32 with at least {row_axes} axes, not {}", self.ty(x));
        }
        let types = RoundRows(row_axes).types(shape);
        self.add(Arc::new(RoundRows(row_axes)), &[x], types, &[]).map(|results| RoundedRows::of(&results))
    }
}

impl RoundedRows {
    pub(crate) fn of(results: &[Value]) -> Self {
        Self { codes: results[0], scales: results[1], zeros: results[2] }
    }
}

impl RoundRows {
    pub fn types(&self, shape: &[usize]) -> Vec<Type> {
        let rows = &shape[..self.0];
        vec![Type::new(DType::U8, shape), Type::new(DType::F32, rows), Type::new(DType::U8, rows)]
    }
}

impl RoundChunks {
    pub fn types(&self, shape: &[usize]) -> Vec<Type> {
        let (rows, terms) = shape.split_at(shape.len() - 1);
        vec![Type::new(DType::U8, &[rows, &[terms[0].div_ceil(CHUNK_TERMS) * CHUNK_BYTES]].concat())]
    }
}

impl Operator for RoundRows {
    fn name(&self) -> String {
        "round to bytes".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        (self.0 == 0).then_some(Primitive::RoundTensor)
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        layouts.unite([node.inputs[0], node.outputs[0]].into_iter());
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let machine = lowering.machine;
        let mut order = lowering.preferred_order(node.outputs[0], &[lowering.view_of(node.inputs[0]).clone()]);
        order.sort_by_cached_key(|&axis| axis.min(self.0));
        let x = lowering.dense(node.inputs[0], &order);
        let codes = lowering.output(node.outputs[0], &order);
        let [scales, zeros] = [1, 2].map(|index| lowering.output_row_major(node.outputs[index]));
        let shape = x.permuted(&order).shape;
        let (row_shape, element_shape) = shape.split_at(self.0);
        let count = scales.elements();
        let length = x.elements() / count;
        let cycles = x.elements() / machine.lanes() * VECTOR_CYCLES;
        let mut task = lowering.task(self.name(), SetKind::Compute);

        // With too few rows for the threads, several tiles share each, and must first agree on its range.
        let shares = if count < 2 * machine.threads && machine.threads > 1 { machine.parts(cycles) / count } else { 1 };
        if shares <= 1 {
            for (tile, rows) in machine.partition(row_shape, cycles) {
                let written = [codes.rows(&rows, length), scales.rows(&rows, 1), zeros.rows(&rows, 1)].map(write);
                let operands = [&[read(x.rows(&rows, length))], &written[..], &[read(x.rows(&(0..0), 1))]].concat();
                task.add(tile, quantise::RoundRows { length }, operands);
            }
            lowering.push(task);
            return Ok(());
        }
        let pieces = Vec::from_iter(split(element_shape, shares).filter(|piece| !piece.is_empty()));
        let ranges = lowering.temporary("ranges", DType::F32, &[count, pieces.len(), 2]);
        let mut search = lowering.task("find range".into(), SetKind::Compute);
        for part in 0..count * pieces.len() {
            let tile = machine.tile(part, count * pieces.len());
            let row = part / pieces.len();
            let piece = &pieces[part % pieces.len()];
            let elements = row * length + piece.start..row * length + piece.end;
            search.add(tile, FindRanges, vec![read(x.rows(&elements, 1)), write(ranges.rows(&(part..part + 1), 2))]);
            let told = row..row + usize::from(piece.start == 0);
            let written = [codes.rows(&elements, 1), scales.rows(&told, 1), zeros.rows(&told, 1)].map(write);
            let own_ranges = read(ranges.rows(&(row..row + 1), 2 * pieces.len()));
            let operands = [&[read(x.rows(&elements, 1))], &written[..], &[own_ranges]].concat();
            task.add(tile, quantise::RoundRows { length: piece.len() }, operands);
        }
        lowering.push(search);
        lowering.push(task);
        Ok(())
    }
}

impl Operator for RoundRotatedRows {
    fn name(&self) -> String {
        "rotate and round to bytes".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let x = lowering.dense_row_major(node.inputs[0]);
        let [codes, scales, zeros] = [0, 1, 2].map(|index| lowering.output_row_major(node.outputs[index]));
        let length = x.shape[x.shape.len() - 1];
        let scratch = write(Region::contiguous(lowering.scratch(), 0..length * size_of::<f32>()));
        let cycles = x.elements() / lowering.machine.lanes() * 2 * VECTOR_CYCLES;
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, rows) in lowering.machine.partition(&scales.shape, cycles) {
            let written = [codes.rows(&rows, length), scales.rows(&rows, 1), zeros.rows(&rows, 1)].map(write);
            let operands =
                [&[read(x.rows(&rows, length))], &written[..], &[read(x.rows(&(0..0), 1)), scratch]].concat();
            task.add(tile, quantise::RoundRows { length }, operands);
        }
        lowering.push(task);
        Ok(())
    }
}

impl Operator for RoundChunks {
    fn name(&self) -> String {
        "round to bytes".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let x = lowering.dense_row_major(node.inputs[0]);
        let chunks = lowering.output_row_major(node.outputs[0]);
        let last = x.shape.len() - 1;
        let terms = x.shape[last];
        let cycles = x.elements() / lowering.machine.lanes() * VECTOR_CYCLES;
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, rows) in lowering.machine.partition(&x.shape[..last], cycles) {
            let operands = vec![read(x.rows(&rows, terms)), write(chunks.rows(&rows, chunks.shape[last]))];
            task.add(tile, quantise::RoundChunks { terms }, operands);
        }
        lowering.push(task);
        Ok(())
    }
}
