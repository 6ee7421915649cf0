//! An expression over the elements of tensors of one shape. With variables as its results, it is an assignment.

use crate::ops::Primitive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tilewright_codelets::expr::{self, Binary, Body, Builder, Expr, Id, IntegerOp, Op};
use tilewright_runtime::{DType, Result, fail};

use super::{Operator, Stacked};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, Values};
use crate::lower::{BufferView, Lowering, row_major};
use crate::passes::layout::Layouts;

/// Each result is rounded to its type when it is stored.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Map(pub Expr);

/// What a node that is a map computes.
pub(crate) fn expression(node: &Node) -> &Expr {
    &node.op::<Map>().expect("only maps are fused").0
}

impl Graph {
    /// Applies the expression that `body` builds, after broadcasting the inputs to one shape.
    pub fn map(
        &mut self,
        inputs: &[Value],
        dtypes: &[DType],
        body: impl FnOnce(&mut Builder, &[Id]) -> Vec<Id>,
    ) -> Result<Vec<Value>> {
        self.map_body(inputs, dtypes, Box::new(body))
    }

    fn map_body(&mut self, inputs: &[Value], dtypes: &[DType], body: Body<'_>) -> Result<Vec<Value>> {
        let shape = self.common_shape(inputs)?;
        let (expr, inputs) = self.trace(inputs, &shape, body)?;
        self.add(Arc::new(Map(expr)), &inputs, dtypes.iter().map(|&dtype| Type::new(dtype, &shape)).collect(), &[])
    }

    /// As [`Self::map`], with one result.
    pub fn map_one(
        &mut self,
        inputs: &[Value],
        dtype: DType,
        body: impl FnOnce(&mut Builder, &[Id]) -> Id,
    ) -> Result<Value> {
        self.map_one_body(inputs, dtype, Box::new(|builder, inputs| vec![body(builder, inputs)]))
    }

    fn map_one_body(&mut self, inputs: &[Value], dtype: DType, body: Body<'_>) -> Result<Value> {
        let shape = self.common_shape(inputs)?;
        let (expr, inputs) = self.trace(inputs, &shape, body)?;
        self.apply(Map(expr), &inputs, Type { dtype, shape })
    }

    /// As [`Self::map`], but the results replace the contents of the variables `targets`, which have one shape.
    pub fn update(
        &mut self,
        targets: &[Value],
        inputs: &[Value],
        body: impl FnOnce(&mut Builder, &[Id]) -> Vec<Id>,
    ) -> Result {
        let shape = self.shape(targets[0]).to_vec();
        let (expr, inputs) = self.trace(inputs, &shape, Box::new(body))?;
        self.add(Arc::new(Map(expr)), &inputs, Vec::new(), targets).map(drop)
    }

    /// Replaces the contents of a variable.
    pub fn assign(&mut self, target: Value, value: Value) -> Result {
        if self.ty(target) != self.ty(value) {
            fail!(Graph, "{} is {}, but the value is {}", self.describe(target), self.ty(target), self.ty(value));
        }
        self.update(&[target], &[value], |_, inputs| inputs.to_vec())
    }

    /// Converts to another element type.
    pub fn cast(&mut self, value: Value, dtype: DType) -> Result<Value> {
        match self.dtype(value) {
            same if same == dtype => Ok(value),
            _ if dtype.is_fp8() => fail!(Graph, "a cast to {dtype} must say what overflows become: use `to_fp8`"),
            // Storing rounds, and leaving that out lets a gradient pass unchanged.
            from if [from, dtype].iter().all(|dtype| dtype.is_float() && !dtype.is_wide()) => {
                self.map_one(&[value], dtype, |_, inputs| inputs[0])
            }
            from => self.map_one(&[value], dtype, |builder, inputs| builder.convert(inputs[0], from, dtype)),
        }
    }

    /// The sum of two parts of a gradient, in the type that both have, or else in `f32`.
    pub fn add_gradients(&mut self, a: Value, b: Value) -> Result<Value> {
        let dtype = if self.dtype(a) == self.dtype(b) { self.dtype(a) } else { DType::F32 };
        self.map_one(&[a, b], dtype, |builder, x| builder.binary(Binary::Add, x[0], x[1]))
    }

    /// Whether `value` is a view of the constant zero.
    pub(crate) fn is_zeros(&self, value: Value) -> bool {
        let map = self.producer(self.root(value)).and_then(Node::op);
        map.is_some_and(|Map(expr)| expr.nodes.iter().all(|node| node.op == Op::Constant(0)))
    }

    /// `op` of each pair of floats, as `f32`.
    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Result<Value> {
        self.map_one(&[a, b], DType::F32, |builder, x| builder.binary(op, x[0], x[1]))
    }

    /// `then` where `condition` is true, and `otherwise` elsewhere.
    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Result<Value> {
        self.map_one(&[condition, then, otherwise], self.dtype(then), |builder, x| builder.select(x[0], x[1], x[2]))
    }

    /// `value` where `condition` is true, and zero elsewhere.
    pub fn zero_unless(&mut self, condition: Value, value: Value) -> Result<Value> {
        let dtype = self.dtype(value);
        self.map_one(&[condition, value], dtype, |builder, x| {
            let zero = builder.constant_of(dtype, 0.0);
            builder.select(x[0], x[1], zero)
        })
    }

    /// The same elements, with no gradient.
    pub fn detach(&mut self, value: Value) -> Result<Value> {
        match self.dtype(value) {
            DType::F64 => {
                let bits = self.reinterpret(value, DType::I64)?;
                self.reinterpret(bits, DType::F64)
            }
            dtype if dtype.is_float() => {
                self.map_one(&[value], dtype, |builder, inputs| builder.push(Op::Detach, inputs))
            }
            _ => Ok(value),
        }
    }

    /// A tensor whose elements are all the constant `op`.
    pub fn fill(&mut self, op: Op, dtype: DType, shape: &[usize]) -> Result<Value> {
        let scalar = self.map_one(&[], dtype, |builder, _| builder.push(op, &[]))?;
        self.broadcast(scalar, shape)
    }

    /// A tensor of zeros.
    pub fn zeros(&mut self, dtype: DType, shape: &[usize]) -> Result<Value> {
        self.fill(if dtype.is_wide() { Op::Integer(IntegerOp::Constant(0)) } else { Op::Constant(0) }, dtype, shape)
    }

    /// The shape that the values broadcast to, by NumPy's rule.
    pub fn common_shape(&self, values: &[Value]) -> Result<Vec<usize>> {
        common_shape(values.iter().map(|&value| self.shape(value)))
    }

    /// The expression, and the inputs that it reads, broadcast to `shape`.
    pub(super) fn trace(&mut self, inputs: &[Value], shape: &[usize], body: Body<'_>) -> Result<(Expr, Values)> {
        let dtypes: SmallVec<[DType; 16]> = inputs.iter().map(|&input| self.dtype(input)).collect();
        let (expr, inputs) = compact(self, Expr::of_body(&dtypes, body), inputs);
        Ok((expr, inputs.into_iter().map(|input| self.broadcast(input, shape)).collect::<Result<_>>()?))
    }
}

/// The shape that all of `shapes` broadcast to, by NumPy's rule.
pub fn common_shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Vec<usize>> {
    shapes.into_iter().try_fold(Vec::new(), |common: Vec<usize>, shape| {
        if common == shape {
            return Ok(common);
        }
        let (long, short) = if common.len() >= shape.len() { (&common[..], shape) } else { (shape, &common[..]) };
        let mut joined = long.to_vec();
        for (size, &other) in joined.iter_mut().rev().zip(short.iter().rev()) {
            if *size == 1 {
                *size = other;
            } else if other != 1 && other != *size {
                fail!(Graph, "the shapes {common:?} and {shape:?} do not broadcast: {size} meets {other}");
            }
        }
        Ok(joined)
    })
}

/// The same expression over only the distinct inputs that it reads, which are its first nodes and in their order.
pub(crate) fn compact(graph: &Graph, mut expr: Expr, inputs: &[Value]) -> (Expr, Values) {
    let read = || expr.nodes.iter().filter_map(|node| node.op.input());
    let kept: Values = read().map(|index| inputs[index]).collect();
    let are_first = expr.nodes[..kept.len()].iter().all(|node| node.op.input().is_some());
    if !are_first || !read().is_sorted() || has_repeats(&kept) {
        return rebuilt(graph, &expr, inputs);
    }
    for (position, node) in expr.nodes[..kept.len()].iter_mut().enumerate() {
        if let Op::Input(index) | Op::Integer(IntegerOp::Input(index)) = &mut node.op {
            *index = position;
        }
    }
    (expr, kept)
}

/// Whether a value is listed twice.
pub(crate) fn has_repeats(values: &[Value]) -> bool {
    (1..values.len()).any(|position| values[..position].contains(&values[position]))
}

/// As [`compact`], where numbering the inputs anew is not enough.
fn rebuilt(graph: &Graph, expr: &Expr, inputs: &[Value]) -> (Expr, Values) {
    let mut builder = Builder::default();
    let mut kept = Values::new();
    let mut input = |(index, &value): (usize, &Value)| {
        if !expr.reads(index) {
            return builder.constant(0.0);
        }
        let position = kept.iter().position(|&other| other == value).unwrap_or(kept.len());
        if position == kept.len() {
            kept.push(value);
        }
        builder.input(position, graph.dtype(value))
    };
    let ids: Vec<Id> = inputs.iter().enumerate().map(&mut input).collect();
    let outputs = builder.inline(expr, &ids);
    (builder.finish(&outputs), kept)
}

/// Whether two expressions have the same nodes. Each call of a codelet has its own copy of that, so bodies are compared.
fn compute_alike(a: &Expr, b: &Expr) -> bool {
    let are_alike = |(a, b): (&expr::Node, &expr::Node)| {
        a.arguments == b.arguments
            && match (&a.op, &b.op) {
                (Op::Call(a), Op::Call(b)) => a.0.name == b.0.name && compute_alike(&a.0.body, &b.0.body),
                (a, b) => a == b,
            }
    };
    a.outputs == b.outputs && a.nodes.len() == b.nodes.len() && a.nodes.iter().zip(&b.nodes).all(are_alike)
}

impl Operator for Map {
    fn name(&self) -> String {
        self.0.to_string()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        matches!(other.primitive(), Some(Primitive::Map(expr)) if compute_alike(&self.0, expr))
    }

    fn category(&self) -> String {
        "elementwise".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Map(&self.0))
    }

    fn is_fallible(&self) -> bool {
        self.0.is_fallible()
    }

    fn for_all_steps(&self, _: &Node, _: &Graph, _: &[bool]) -> Option<Stacked> {
        Stacked::new(Self(self.0.clone()), None)
    }

    fn varies(&self, inputs: &[bool], _: usize) -> Vec<bool> {
        let varies = self.0.varying(inputs);
        self.0.outputs.iter().map(|output| varies[output.0]).collect()
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let node = backward.node;
        let mut varying = self.0.nodes.iter().zip(self.0.varying(&backward.wanted));
        if varying.any(|(node, varies)| varies && node.op.gives_integer()) {
            fail!(Graph, "{} at {} computes in f64, which has no gradients", self.name(), node.location);
        }
        let mut known: Vec<Value> = node.inputs.iter().chain(&node.outputs).copied().collect();
        known.extend(backward.seeds.iter().flatten());
        let mut builder = Builder::default();
        let ids: Vec<Id> =
            (0..known.len()).map(|index| builder.input(index, backward.graph.dtype(known[index]))).collect();
        let (inputs, rest) = ids.split_at(node.inputs.len());
        let (outputs, seed_ids) = rest.split_at(node.outputs.len());
        let mut next_seed = seed_ids.iter().copied();
        let seeds: Vec<Option<Id>> = backward.seeds.iter().map(|seed| seed.and_then(|_| next_seed.next())).collect();
        let mut results = expr::gradient(&mut builder, &self.0, inputs, &backward.wanted, outputs, &seeds);
        // A gradient that can do without an input, as that of `tanh` can, saves more by not keeping it.
        let needs_every_input = |builder: &Builder| {
            let interpreted = builder.finish(&Vec::from_iter(results.iter().flatten().copied()));
            (0..inputs.len()).all(|index| interpreted.reads(index))
        };
        if let Some(compiled) = expr::generated_gradient(&mut builder, &self.0, inputs, &seeds)
            && needs_every_input(&builder)
        {
            results = results.iter().zip(compiled).map(|(result, compiled)| result.and(compiled)).collect();
        }

        // A gradient that is a seed, as in a sum, needs no work.
        let as_seed = |id: Id| seed_ids.contains(&id).then(|| known[id.0]);
        let mut gradients: Vec<Option<Value>> = results.iter().map(|result| result.and_then(as_seed)).collect();
        let (positions, computed): (Vec<usize>, Vec<Id>) = (0..results.len())
            .filter(|&index| gradients[index].is_none())
            .filter_map(|index| Some((index, results[index]?)))
            .unzip();
        if computed.is_empty() {
            return Ok(gradients);
        }
        let expr = builder.finish(&computed);
        for index in (0..node.inputs.len()).filter(|&index| expr.reads(index)) {
            known[index] = backward.input(index)?;
        }
        let dtypes: Vec<DType> =
            positions.iter().map(|&index| backward.graph.gradient_type(node.inputs[index])).collect();
        let values = backward.graph.map(&known, &dtypes, |builder, inputs| builder.inline(&expr, inputs))?;
        positions.into_iter().zip(values).for_each(|(index, value)| gradients[index] = Some(value));
        Ok(gradients)
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        layouts.unite(node.inputs.iter().chain(&node.outputs).chain(&node.writes).copied());
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut inputs: Vec<BufferView> = node.inputs.iter().map(|&input| lowering.view_of(input).clone()).collect();
        let mut expr = self.0.clone();
        let (order, outputs): (_, Vec<BufferView>) = match node.writes.first() {
            Some(&target) => (
                lowering.view_of(target).order(),
                node.writes.iter().map(|&target| lowering.view_of(target).clone()).collect(),
            ),
            None if lowering.is_partitioned(lowering.graph.shape(node.outputs[0])) => {
                let views: Vec<Vec<BufferView>> =
                    node.outputs.iter().map(|&output| lowering.claim_all(output)).collect();
                expr.outputs = expr.outputs.iter().zip(&views).flat_map(|(&id, views)| vec![id; views.len()]).collect();
                (row_major(2), views.concat())
            }
            None => {
                let order = lowering.preferred_order(node.outputs[0], &inputs);
                let outputs = node.outputs.iter().map(|&output| lowering.output(output, &order)).collect();
                (order, outputs)
            }
        };
        // Another view of a target would see some elements after they were written.
        for input in &mut inputs {
            if outputs.iter().any(|output| output.buffer == input.buffer && output != input) {
                *input = lowering.copy_because(
                    input,
                    &order,
                    input.dtype,
                    "an assignment reads another view of the variable that it writes",
                );
            }
        }
        lowering.map(&expr, &inputs, &outputs, &order);
        Ok(())
    }
}
