//! Gathering and scattering rows by indices that come from data.

use crate::ops::Primitive;
use std::{any::Any, sync::Arc};

use serde::{Deserialize, Serialize};
use tilewright_codelets::expr::{Binary, Comparison, IntegerOp, Op};
use tilewright_codelets::index::{self, Indices};
use tilewright_runtime::text::{self, Text};
use tilewright_runtime::{DType, Result, SetKind, fail};

use super::{Operator, Stacked};
use crate::gradient::Backward;
use crate::graph::{Graph, Initial, Node, Origin, Type, Value};
use crate::lower::{Lowering, read, row_major, write};
use crate::machine::evenly;

/// A table of positions is computed on the host while the graph is built, so its size is limited.
const MAX_POSITIONS: usize = 1 << 28;

/// What the error for an index out of range says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct IndexCheck {
    dtype: DType,
    #[serde(rename = "place")]
    location: Arc<str>,
    #[serde(deserialize_with = "text::read")]
    counted: Text,
    /// Whether -1 is the last.
    #[serde(default)]
    wraps: bool,
}

impl IndexCheck {
    pub(crate) fn indices(&self, limit: usize, first: usize) -> Indices {
        Indices {
            dtype: self.dtype,
            limit,
            first,
            location: self.location.clone(),
            counted: self.counted,
            wraps: self.wraps,
        }
    }
}

/// Picks along axis 0.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Gather(IndexCheck);

/// Adds updates to zeros along axis 0.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ScatterSum(pub IndexCheck);

/// Combines updates with rows, one after another.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Scatter(IndexCheck, Binary);

impl Graph {
    pub(super) fn index_check(&self, operation: &str, indices: Value, counted: &'static str) -> Result<IndexCheck> {
        let dtype = self.dtype(indices);
        let name = self.describe(self.root(indices));
        if !dtype.is_integer() {
            fail!(Graph, "indices must be integers, but {name} holds {dtype}");
        }
        let location = format!("{operation} at {}: {name}", self.location).into();
        Ok(IndexCheck { dtype, location, counted, wraps: false })
    }

    /// The constant vector of `position(0)` to `position(count - 1)`, as `u32`.
    pub fn table(&mut self, count: usize, position: impl Fn(usize) -> usize) -> Result<Value> {
        if count > MAX_POSITIONS || count > 0 && position(count - 1) > u32::MAX as usize {
            fail!(Graph, "it needs {count} positions, and the limit is {MAX_POSITIONS} that fit a u32");
        }
        let bytes: Vec<u8> = (0..count).flat_map(|index| (position(index) as u32).to_ne_bytes()).collect();
        self.leaf(None, Type::new(DType::U32, &[count]), Origin::Constant(Initial::Bytes(bytes.into())))
    }

    /// A matrix that is true where `column - row` is at most `diagonal`.
    pub fn lower_triangle(&mut self, [rows, columns]: [usize; 2], diagonal: i64) -> Result<Value> {
        let rows = self.table(rows, |row| row)?;
        let positions = [self.unsqueeze(rows, &[1])?, self.table(columns, |column| column)?];
        self.map_one(&positions, DType::Bool, |builder, x| {
            let distance = builder.binary_of(DType::I64, Binary::Sub, x[1], x[0]);
            let diagonal = builder.integer(diagonal);
            builder.compare(Comparison::LessEqual, distance, diagonal)
        })
    }

    /// Gathers along the last axis: `result[…, j] = x[…, columns[…, j]]`. `columns` must be `u32` and in range.
    pub fn gather_within_rows(&mut self, x: Value, columns: Value) -> Result<Value> {
        let mut shape = self.shape(x).to_vec();
        let elements = self.ty(x).elements();
        let width = shape.pop().unwrap_or(1);
        if elements > u32::MAX as usize {
            fail!(Graph, "{} has more elements than a u32 can count", self.ty(x));
        }
        let starts = self.table(shape.iter().product(), |row| row * width)?;
        let starts = self.reshape(starts, &[&shape[..], &[1]].concat())?;
        let positions = self.add_positions(starts, columns)?;
        self.reshape(x, &[elements]).and_then(|flat| self.gather(flat, 0, positions))
    }

    /// The sum of two tensors of positions, as `u32`.
    pub(super) fn add_positions(&mut self, a: Value, b: Value) -> Result<Value> {
        self.map_one(&[a, b], DType::U32, |builder, x| builder.binary_of(DType::U32, Binary::Add, x[0], x[1]))
    }

    /// Replaces `axis` of `table` by the axes of `indices`.
    pub fn gather(&mut self, table: Value, axis: usize, indices: Value) -> Result<Value> {
        self.gather_wrapping(table, axis, indices, false)
    }

    /// As [`Self::gather`]. If it `wraps`, -1 is the last index.
    pub fn gather_wrapping(&mut self, table: Value, axis: usize, indices: Value, wraps: bool) -> Result<Value> {
        let check = IndexCheck { wraps, ..self.index_check("gather", indices, "rows")? };
        let table = self.move_axis(table, axis, 0)?;
        let rows = self.gather_rows(check, table, indices)?;
        let count = self.shape(indices).len();
        let mut order = row_major(self.shape(rows).len());
        order[..count + axis].rotate_left(count);
        self.permute(rows, &order)
    }

    fn gather_rows(&mut self, check: IndexCheck, table: Value, indices: Value) -> Result<Value> {
        let shape = [self.shape(indices), &self.shape(table)[1..]].concat();
        self.apply(Gather(check), &[table, indices], Type::new(self.dtype(table), &shape))
    }

    /// `base`, with `updates` added where a gather along `axis` would have taken them from.
    pub fn scatter_add(&mut self, base: Value, axis: usize, indices: Value, updates: Value) -> Result<Value> {
        let (rows, check) = (self.check_axis(base, axis)?, self.index_check("scatter_add", indices, "rows")?);
        let Type { dtype, shape } = self.ty(base).clone();
        let picked = self.shape(indices);
        let expected = Type::new(dtype, &[&shape[..axis], picked, &shape[axis + 1..]].concat());
        if dtype == DType::F64 || dtype.is_fp8() {
            fail!(Graph, "it cannot add {dtype}: cast to f32 first");
        }
        if *self.ty(updates) != expected || dtype == DType::Bool {
            let given = self.ty(updates);
            fail!(Graph, "indices {picked:?} along axis {axis} of {shape:?} need numbers of {expected}, not {given}");
        }
        let mut order = row_major(expected.shape.len());
        order[..picked.len() + axis].rotate_left(axis);
        let updates = self.permute(updates, &order)?;
        let sums = self.scatter_rows(check, updates, indices, rows)?;
        let sums = self.move_axis(sums, 0, axis)?;
        let add = if dtype.is_integer() {
            Op::Integer(IntegerOp::Binary(Binary::Add, dtype))
        } else {
            Op::Binary(Binary::Add)
        };
        self.map_one(&[base, sums], dtype, |builder, terms| builder.push(add, terms))
    }

    /// The matrix `base`, after `op` has combined each row of `updates` with its row of that, in 64 bits.
    pub fn scatter(&mut self, op: Binary, base: Value, indices: Value, updates: Value) -> Result<Value> {
        let check = self.index_check("scatter", indices, "rows")?;
        let dtype = self.dtype(base);
        let shapes = [base, indices, updates].map(|value| self.shape(value));
        if !matches!(shapes, [&[_, width], &[count], own] if own == [count, width]) || self.dtype(updates) != dtype {
            fail!(Graph, "it needs rows, indices and a row of that type for each, but the shapes are {shapes:?}");
        }
        let wide = if dtype.is_integer() { super::reduce::accumulator(dtype) } else { DType::F64 };
        let inputs = [self.cast(base, wide)?, self.cast(updates, wide)?, indices];
        let combined = self.apply(Scatter(check, op), &inputs, self.ty(inputs[0]).clone())?;
        self.cast(combined, dtype)
    }

    fn scatter_rows(&mut self, check: IndexCheck, updates: Value, indices: Value, rows: usize) -> Result<Value> {
        let shape = [&[rows], &self.shape(updates)[self.shape(indices).len()..]].concat();
        let dtype = if self.dtype(updates).is_integer() { DType::I64 } else { DType::F32 };
        self.apply(ScatterSum(check), &[updates, indices], Type { dtype, shape })
    }
}

impl Operator for Gather {
    fn name(&self) -> String {
        "gather".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        (other as &dyn Any).downcast_ref().is_some_and(|Self(check)| check.wraps == self.0.wraps)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Gather)
    }

    fn for_all_steps(&self, _: &Node, _: &Graph, differs: &[bool]) -> Option<Stacked> {
        Stacked::new(Self(self.0.clone()), Some(0)).filter(|_| !differs[0])
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let indices = backward.input(1)?;
        let rows = backward.graph.shape(backward.node.inputs[0])[0];
        Ok(vec![Some(backward.graph.scatter_rows(self.0.clone(), backward.seed(), indices, rows)?), None])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let [table, indices] = [0, 1].map(|index| lowering.dense_row_major(node.inputs[index]));
        let output = lowering.output_row_major(node.outputs[0]);
        let width: usize = table.shape[1..].iter().product();
        let mut task = lowering.task(self.name(), SetKind::Exchange).fallible();
        for (tile, rows) in lowering.machine.partition(&indices.shape, indices.elements() * (20 + width / 4)) {
            let indices_of_tile = self.0.indices(table.shape[0], rows.start);
            let kernel =
                index::Gather { indices: indices_of_tile, row_bytes: width * table.dtype.bytes(), panels: None };
            task.add(
                tile,
                kernel,
                vec![read(table.whole()), read(indices.rows(&rows, 1)), write(output.rows(&rows, width))],
            );
        }
        lowering.push(task);
        Ok(())
    }
}

impl Operator for ScatterSum {
    fn name(&self) -> String {
        "scatter_add".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::ScatterSum)
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let indices = backward.input(1)?;
        Ok(vec![Some(backward.graph.gather_rows(self.0.clone(), backward.seed(), indices)?), None])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let [updates, indices] = [0, 1].map(|index| lowering.dense_row_major(node.inputs[index]));
        let output = lowering.output_row_major(node.outputs[0]);
        let limit = output.shape[0];
        let width = output.shape[1..].iter().product::<usize>();
        // Every part walks all the indices, so more parts than threads would only repeat that.
        let machine = lowering.machine;
        let parts = machine.parts((updates.elements() + output.elements()) / 4).min(machine.threads).min(limit).max(1);
        let mut task = lowering.task(self.name(), SetKind::Compute).fallible();
        for (part, rows) in evenly(0..limit, parts).enumerate() {
            let operands = vec![read(updates.whole()), read(indices.whole()), write(output.rows(&rows, width))];
            let kernel = index::ScatterSum { indices: self.0.indices(limit, 0), dtype: updates.dtype, width, rows };
            task.add(machine.tile(part, parts), kernel, operands);
        }
        lowering.push(task);
        Ok(())
    }
}

impl Operator for Scatter {
    fn name(&self) -> String {
        "scatter".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Scatter(self.1))
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut operands: Vec<_> =
            node.inputs.iter().map(|&input| read(lowering.dense_row_major(input).whole())).collect();
        let output = lowering.output_row_major(node.outputs[0]);
        operands.push(write(output.whole()));
        let indices = self.0.indices(output.shape[0], 0);
        let mut task = lowering.task(self.name(), SetKind::Compute).fallible();
        task.add(0, index::Scatter { indices, dtype: output.dtype, width: output.shape[1], op: self.1 }, operands);
        lowering.push(task);
        Ok(())
    }
}
