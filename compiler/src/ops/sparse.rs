//! Tensors that are zero except in some rows. `tilewright_codelets::sparse` describes row lists and compact tensors.
//!
//! A graph is traced with whole tensors, and the `sparse` pass puts these operators in where they give the same.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::expr::{Binary, Expr, Op};
use tilewright_codelets::reduce::Reduction;
use tilewright_codelets::sparse::{self, RowInput, RowNames, RowPlan};
use tilewright_runtime::{DType, Region, Result, SetKind};

use super::Operator;
use super::index::ScatterSum;
use super::map::Map;
use super::replica::Averaged;
use super::view::View;
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::{BufferView, Lowering, read, row_major, write};

/// Roughly the cycles for which a row of a table keeps a core waiting, in spite of prefetching.
const CYCLES_PER_ROW: usize = 60;

/// A copy of a `bool` for each row, of which few are true.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct MarkedRows;

/// The list of the rows that its inputs name.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ListRows(pub Vec<RowNames>);

/// Takes a list, what names a row for each update, and the updates. It gives the compact sums.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SumRows(pub RowNames);

/// A map over the listed rows. It takes the inputs of the map and then the list, and gives compact results or
/// assigns those rows of variables.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct MapRows {
    pub expr: Expr,
    /// For each input of the map.
    pub is_compact: Vec<bool>,
}

/// Takes a list and a compact tensor, and reduces all elements of the whole tensor, which has so many rows.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ReduceRows {
    pub reduction: Reduction,
    pub rows: usize,
}

impl Graph {
    /// The type of a mark for each row of `table`, which broadcasts to it.
    pub fn row_marks_type(&self, table: Value) -> Type {
        let mut shape = self.shape(table).to_vec();
        shape.iter_mut().skip(1).for_each(|size| *size = 1);
        Type { dtype: DType::Bool, shape }
    }

    /// The present contents of a variable of row marks. Work that only concerns the marked rows can then skip the others.
    pub fn marked_rows(&mut self, marks: Value) -> Result<Value> {
        self.apply(MarkedRows, &[marks], self.ty(marks).clone())
    }

    /// If `gradient` comes from gathers along the first axis and from nothing else, the marks of the rows that they read.
    pub fn gathered_rows(&mut self, gradient: Value) -> Result<Option<Value>> {
        let mut gathers = Vec::new();
        let mut pending = vec![gradient];
        while let Some(term) = pending.pop() {
            let Some(node) = self.producer(term) else { return Ok(None) };
            let is_sum = |Map(expr): &Map| {
                expr.nodes.iter().all(|node| matches!(node.op, Op::Input(_) | Op::Binary(Binary::Add)))
            };
            if node.op::<ScatterSum>().is_some() {
                gathers.push(node.clone());
            } else if node.op().is_some_and(is_sum) || matches!(node.op(), Some(View::Averaged(_))) {
                pending.extend(&node.inputs);
            } else {
                return Ok(None);
            }
        }
        let counts = Type { dtype: DType::F32, ..self.row_marks_type(gradient) };
        let mut total = None;
        for gather in gathers {
            let indices = gather.inputs[1];
            let shape = [self.shape(indices), &counts.shape[1..]].concat();
            let ones = self.fill(Op::Constant(1f32.to_bits()), DType::F32, &shape)?;
            let own = self.add_as(&gather, gather.op.clone(), &[ones, indices], vec![counts.clone()])?[0];
            total = Some(total.map_or(Ok(own), |total| self.add_gradients(total, own))?);
        }
        let Some(total) = total else { return Ok(None) };
        // Replicas must all update the same rows.
        let total = self.averaged(total, Averaged::Gradient)?;
        self.cast(total, DType::Bool).map(Some)
    }
}

fn width(view: &BufferView) -> usize {
    view.shape[1..].iter().product()
}

impl Operator for MarkedRows {
    fn name(&self) -> String {
        "marked rows".into()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let marks = lowering.view_of(node.inputs[0]).clone();
        let copy = lowering.output_row_major(node.outputs[0]);
        lowering.copy_into(&marks, &copy, &copy.order(), "the marks are read after they are cleared");
        Ok(())
    }
}

impl Operator for ListRows {
    fn name(&self) -> String {
        "list rows".into()
    }

    fn is_fallible(&self) -> bool {
        self.0.iter().any(|names| matches!(names, RowNames::Indices(_)))
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut operands = vec![write(lowering.output_row_major(node.outputs[0]).whole())];
        operands.extend(node.inputs.iter().map(|&input| read(lowering.dense_row_major(input).whole())));
        let mut task = lowering.task(self.name(), SetKind::Compute);
        task.is_fallible = self.is_fallible();
        task.add(0, sparse::ListRows(self.0.clone()), operands);
        lowering.push(task);
        Ok(())
    }
}

impl Operator for SumRows {
    fn name(&self) -> String {
        "sum rows".into()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let inputs = [0, 1, 2].map(|index| lowering.dense_row_major(node.inputs[index]));
        let updates = &inputs[2];
        let sums = lowering.output_row_major(node.outputs[0]);
        let width = width(&sums);
        // Every part walks all the names, so more parts than threads would only repeat that.
        let machine = lowering.machine;
        let cycles = updates.elements() / width * (CYCLES_PER_ROW + width / machine.lanes());
        let parts = machine.parts(cycles).min(machine.threads).min(sums.shape[0]);
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (part, positions) in crate::machine::evenly(0..sums.shape[0], parts).enumerate() {
            let mut operands = Vec::from_iter(inputs.iter().map(|input| read(input.whole())));
            operands.push(write(sums.rows(&positions, width)));
            let kernel = sparse::SumRows { names: self.0.clone(), dtype: updates.dtype, width, positions };
            task.add(machine.tile(part, parts), kernel, operands);
        }
        lowering.push(task);
        Ok(())
    }
}

impl MapRows {
    /// Adds the task that writes `outputs`, which are row-major. An input may be one of them.
    fn push(
        &self,
        lowering: &mut Lowering<'_>,
        list: &BufferView,
        inputs: &[BufferView],
        outputs: &[BufferView],
        writes_compact: bool,
    ) {
        let columns = &row_major(outputs[0].shape.len())[1..];
        let mut described = Vec::new();
        let mut reads = Vec::new();
        for (input, &is_compact) in inputs.iter().zip(&self.is_compact) {
            let updated = outputs.iter().position(|output| output == input);
            // Another view of a target would see some elements after they were written.
            let overlaps = updated.is_none() && outputs.iter().any(|output| output.buffer == input.buffer);
            let input = match input.merged_stride(columns) {
                Some(_) if !overlaps => input.clone(),
                _ => lowering.copy(input, &row_major(input.shape.len()), input.dtype),
            };
            described.push(RowInput {
                dtype: input.dtype,
                is_compact,
                row_stride: input.strides[0],
                column_stride: input.merged_stride(columns).unwrap_or(1),
                operand: sparse::MapRows::FIRST_OUTPUT + updated.unwrap_or(outputs.len() + reads.len()),
            });
            reads.extend(updated.is_none().then(|| read(input.whole())));
        }
        let kind = |input: &RowInput| (input.dtype, input.row_stride == 0 && input.column_stride == 0);
        let dtypes = Vec::from_iter(outputs.iter().map(|output| output.dtype));
        let program = lowering.program(&self.expr, &Vec::from_iter(described.iter().map(kind)), &dtypes);
        let scratch = write(Region::contiguous(lowering.scratch(), 0..program.scratch_bytes()));
        let width = width(&outputs[0]);
        let plan = Arc::new(RowPlan { program, width, inputs: described, outputs: dtypes, writes_compact });

        let row_cycles = CYCLES_PER_ROW + width.div_ceil(lowering.machine.lanes()) * (2 + self.expr.cost());
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, rows) in lowering.machine.partition(&outputs[0].shape[..1], list.elements() * row_cycles) {
            let mut operands = vec![scratch, read(list.whole())];
            operands.extend(outputs.iter().map(|output| write(output.rows(&rows, width))));
            operands.extend(&reads);
            task.add(tile, sparse::MapRows { plan: plan.clone(), rows }, operands);
        }
        lowering.push(task);
    }
}

impl Operator for MapRows {
    fn name(&self) -> String {
        format!("{} in listed rows", self.expr)
    }

    fn category(&self) -> String {
        "listed rows".into()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut inputs = Vec::from_iter(node.inputs.iter().map(|&input| lowering.view_of(input).clone()));
        let list = inputs.pop().expect("the list is the last input");
        let mut outputs = Vec::from_iter(node.outputs.iter().map(|&output| lowering.output_row_major(output)));
        let targets = Vec::from_iter(node.writes.iter().map(|&target| lowering.view_of(target).clone()));
        for target in &targets {
            outputs.push(if target.is_row_major() {
                target.clone()
            } else {
                lowering.copy_to_change(target, &row_major(target.shape.len()))
            });
        }
        self.push(lowering, &list, &inputs, &outputs, targets.is_empty());
        for (output, target) in outputs.iter().zip(&targets).filter(|(output, target)| output != target) {
            lowering.copy_into(output, target, &target.order(), "rows are updated in a row-major copy");
        }
        Ok(())
    }
}

impl Operator for ReduceRows {
    fn name(&self) -> String {
        format!("{:?} of listed rows", self.reduction).to_lowercase()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let [list, compact] = [0, 1].map(|index| lowering.dense_row_major(node.inputs[index]));
        let result = lowering.output_row_major(node.outputs[0]);
        let Self { reduction, rows } = *self;
        let kernel = sparse::ReduceRows { reduction, dtype: compact.dtype, rows, width: width(&compact) };
        let mut task = lowering.task(self.name(), SetKind::Compute);
        task.add(0, kernel, vec![read(list.whole()), read(compact.whole()), write(result.whole())]);
        lowering.push(task);
        Ok(())
    }
}
