//! The graph's primitives, as ONNX's operators.

use std::collections::HashMap;

use tilewright_codelets::expr::{Binary, Expr};
use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::ops::{Operation, Primitive};
use tilewright_compiler::{Graph, Type, Value};
use tilewright_runtime::{DType, Result, fail};

use super::attention::Sight;
use super::control;
use super::conv::{conv, max_pool, resize};
use super::expression::{TypedWire, write_expression};
use super::quantised;
use super::writer::{Wire, Writer, carrier, float, int, ints, text};

/// The main graph or one inside it, as far as it has been written.
pub struct Translation<'a> {
    pub writer: &'a Writer,
    pub graph: &'a Graph,
    wires: HashMap<Value, Wire>,
    /// The source of each broadcast. ONNX's elementwise operators broadcast by themselves, so they read that directly.
    pub repeated: HashMap<Value, Wire>,
}

impl<'a> Translation<'a> {
    pub fn new(writer: &'a Writer, graph: &'a Graph, leaves: HashMap<Value, Wire>) -> Self {
        Self { writer, graph, wires: leaves, repeated: HashMap::new() }
    }

    pub fn results(mut self, results: &[Value]) -> Result<Vec<Wire>> {
        for operation in self.graph.operations(results) {
            let wires = self
                .write(&operation)
                .map_err(|error| error.about(format_args!("{} at {}", operation.name, operation.location)))?;
            for (&output, mut wire) in operation.outputs.iter().zip(wires) {
                if !self.graph.name(output).is_empty() && !results.contains(&output) {
                    let named = self.writer.wire(self.graph.name(output));
                    self.writer.node("Identity", &[std::mem::replace(&mut wire, named)], &[named], Vec::new());
                }
                self.wires.insert(output, wire);
            }
        }
        self.wires(results)
    }

    fn wires(&self, values: &[Value]) -> Result<Vec<Wire>> {
        let wire = |value: &Value| match self.wires.get(value) {
            Some(&wire) => Ok(wire),
            None => fail!(Graph, "it needs part of {} that only a gradient has", self.graph.describe(*value)),
        };
        values.iter().map(wire).collect()
    }

    fn write(&mut self, Operation { primitive, inputs, outputs, .. }: &Operation<'_>) -> Result<Vec<Wire>> {
        let w = self.writer;
        let graph = self.graph;
        let x = self.wires(inputs)?;
        let Some(primitive) = primitive.filter(|_| !outputs.is_empty()) else {
            fail!(Graph, "ONNX has no operator for it");
        };
        let Type { dtype, shape } = graph.ty(outputs[0]);
        let own = carrier(*dtype)?;
        let rank = inputs.first().map_or(0, |&input| graph.shape(input).len());
        let first_as = |dtype: DType| carrier(graph.dtype(inputs[0])).map(|from| w.cast(x[0], from, dtype));
        let rounded = |round: DType| {
            [0, 1].map(
                |side| if graph.dtype(inputs[side]).is_fp8() { x[side] } else { w.round(x[side], DType::F32, round) },
            )
        };
        let stored = |wire: Wire| w.round(wire, DType::F32, *dtype);
        let with_last_axis = |wire: Wire| w.op("Unsqueeze", &[wire, w.list(&[-1])]);
        Ok(vec![match primitive {
            Primitive::Map(expr) => return self.map(expr, inputs, outputs),
            Primitive::Scan { .. } => return control::scan(w, primitive, &x, outputs.len()),
            Primitive::Branch(arms) => return control::branch(w, arms, &x, outputs.len()),
            Primitive::While(body) => return control::while_loop(w, body, &x),
            Primitive::Reshape if graph.shape(inputs[0]) == shape => x[0],
            Primitive::Reshape => w.reshape(x[0], shape),
            Primitive::Permute(order) => w.op_with("Transpose", &x, [ints("perm", order.iter().copied())]),
            Primitive::Slice { axis, start } => w.slice(x[0], axis, [start as i64, (start + shape[axis]) as i64, 1]),
            Primitive::Broadcast => {
                self.repeated.insert(outputs[0], self.repeated.get(&inputs[0]).copied().unwrap_or(x[0]));
                w.op("Expand", &[x[0], w.sizes(shape)])
            }
            Primitive::Concat { axis } => w.op_with("Concat", &x, [int("axis", axis)]),
            Primitive::Gather => w.op("Gather", &x),
            Primitive::IntegerProduct(conv) => quantised::product(w, &x, graph.dtype(inputs[1]), conv)?,
            Primitive::RoundTensor => return Ok(quantised::round_tensor(w, x[0])),
            Primitive::Widen(format) => quantised::widen(w, &x, format, graph, [inputs[0], outputs[0]]),
            Primitive::ScatterSum => {
                let zeros = w.op("Expand", &[w.cast(w.scalar(0f32), DType::F32, own), w.sizes(shape)]);
                w.op_with("ScatterND", &[zeros, with_last_axis(x[1]), x[0]], [text("reduction", "add")])
            }
            Primitive::Scatter(op) => {
                let reduction = match op {
                    Binary::Add => "add",
                    Binary::Mul => "mul",
                    Binary::Max | Binary::Maximum => "max",
                    Binary::Min | Binary::Minimum => "min",
                    Binary::Sub | Binary::Div | Binary::Pow => {
                        fail!(Graph, "ONNX has no scatter that combines by {op:?}")
                    }
                };
                w.op_with("ScatterND", &[x[0], with_last_axis(x[2]), x[1]], [text("reduction", reduction)])
            }
            Primitive::Reduce(_, []) => first_as(own)?,
            Primitive::Reduce(reduction, axes) => {
                let op = match reduction {
                    Reduction::Sum => "ReduceSum",
                    Reduction::Max => "ReduceMax",
                    Reduction::Min => "ReduceMin",
                };
                w.op_with(op, &[first_as(own)?, w.sizes(axes)], [int("keepdims", 0)])
            }
            Primitive::ChannelSums => {
                let later = w.sizes(&Vec::from_iter(1..rank - 1));
                let aligned = |centre: Wire| if rank > 2 { w.op("Unsqueeze", &[centre, later]) } else { centre };
                let [a, b] = [0, 1].map(|side| w.op("Sub", &[x[side], aligned(x[2 + side])]));
                let axes = w.sizes(&Vec::from_iter((0..rank).filter(|&axis| axis != 1)));
                let sum = |terms: Wire| w.op_with("ReduceSum", &[terms, axes], [int("keepdims", 0)]);
                return Ok(vec![sum(a), sum(w.op("Mul", &[a, b]))]);
            }
            Primitive::ArgExtreme { axis, smallest } => {
                let numbers = if graph.dtype(inputs[0]) == DType::Bool { first_as(DType::F32)? } else { x[0] };
                w.op_with(
                    if smallest { "ArgMin" } else { "ArgMax" },
                    &[numbers],
                    [int("axis", axis), int("keepdims", 0)],
                )
            }
            Primitive::Rank { smallest } => {
                let results = [w.wire("values"), w.wire("indices")];
                w.node("TopK", &[x[0], w.sizes(&shape[rank - 1..])], &results, vec![int("largest", !smallest)]);
                results[1]
            }
            Primitive::CumulativeSum { axis, is_reversed } => {
                w.op_with("CumSum", &[x[0], w.scalar(axis as i64)], [int("reverse", is_reversed)])
            }
            Primitive::Resize(interpolation) => stored(resize(w, x[0], graph.shape(inputs[0]), shape, interpolation)),
            Primitive::Matmul { round } if round.is_wide() => w.op("MatMul", &x),
            Primitive::Matmul { round } => stored(w.op("MatMul", &rounded(round))),
            Primitive::Conv { shape, pass, round } => stored(conv(w, rounded(round), shape, pass)?),
            Primitive::MaxPool(axes) => w.cast(max_pool(w, first_as(DType::F32)?, axes)?, DType::F32, own),
            Primitive::RoiAlign(sampling) => {
                let coordinates = if sampling.is_half_pixel { "half_pixel" } else { "output_half_pixel" };
                let attributes = [
                    text("coordinate_transformation_mode", coordinates),
                    text("mode", if sampling.takes_maximum { "max" } else { "avg" }),
                    int("output_height", sampling.bins[0]),
                    int("output_width", sampling.bins[1]),
                    int("sampling_ratio", sampling.samples),
                    float("spatial_scale", sampling.scale),
                ];
                w.op_with("RoiAlign", &x, attributes)
            }
            Primitive::Norm { centres: true, epsilon } => {
                stored(w.op_with("LayerNormalization", &x, [float("epsilon", epsilon)]))
            }
            Primitive::Norm { epsilon, .. } => {
                let mean = w.op("ReduceMean", &[w.op("Mul", &[x[0], x[0]]), w.list(&[-1])]);
                let root = w.op("Sqrt", &[w.op("Add", &[mean, w.scalar(epsilon)])]);
                stored(w.op("Mul", &[w.op("Div", &[x[0], root]), x[1]]))
            }
            Primitive::Softmax { axis, logarithm } => {
                stored(w.op_with(if logarithm { "LogSoftmax" } else { "Softmax" }, &x, [int("axis", axis)]))
            }
            Primitive::CrossEntropy => {
                let picked = w.op_with(
                    "GatherElements",
                    &[w.op("LogSoftmax", &x[..1]), with_last_axis(x[1])],
                    [int("axis", -1)],
                );
                w.reshape(w.op("Neg", &[picked]), shape)
            }
            Primitive::Attention { scale, is_causal, undefined, window, is_live, .. } => {
                stored(self.attention(inputs, &x, Sight { is_causal, window, is_live }, scale, undefined))
            }
            Primitive::Rotary { is_reversed } => stored(self.rotary(inputs, &x, is_reversed)),
            Primitive::SliceAt { axis } => {
                let positions = w.op("Add", &[w.reshape(w.column(shape[axis]), &[shape[axis]]), x[1]]);
                w.op_with("Gather", &[x[0], positions], [int("axis", axis)])
            }
            Primitive::WithSliceAt { axis } if graph.shape(inputs[2])[axis] == 0 => x[0],
            Primitive::WithSliceAt { axis } => {
                let (size, length) = (shape[axis], graph.shape(inputs[2])[axis]);
                let steps = w.op("Sub", &[w.reshape(w.column(size), &[size]), x[1]]);
                let within = w.op("Clip", &[steps, w.scalar(0i64), w.scalar(length as i64 - 1)]);
                // Each position picks from the tensor, or from the part that has been put behind it.
                let moved = w.op("Add", &[within, w.scalar(size as i64)]);
                let picks = w.op("Where", &[w.op("Equal", &[steps, within]), moved, w.op("Add", &[steps, x[1]])]);
                w.op_with(
                    "Gather",
                    &[w.op_with("Concat", &[x[0], x[2]], [int("axis", axis)]), picks],
                    [int("axis", axis)],
                )
            }
            Primitive::LiveSteps => w.op("Less", &[w.column(shape[0]), x[0]]),
        }])
    }

    fn map(&self, expr: &Expr, inputs: &[Value], outputs: &[Value]) -> Result<Vec<Wire>> {
        let operand = |(input, whole): (&Value, Wire)| {
            let part = self.repeated.get(input).copied();
            Ok(TypedWire {
                wire: part.unwrap_or(whole),
                carrier: carrier(self.graph.dtype(*input))?,
                is_whole: part.is_none(),
            })
        };
        let operands: Vec<TypedWire> = inputs.iter().zip(self.wires(inputs)?).map(operand).collect::<Result<_>>()?;
        let w = self.writer;
        let dtypes = Vec::from_iter(outputs.iter().map(|&output| self.graph.dtype(output)));
        let shape = self.graph.shape(outputs[0]);
        let whole = |result: TypedWire| {
            if result.is_whole || shape.is_empty() {
                result.wire
            } else {
                w.op("Expand", &[result.wire, w.sizes(shape)])
            }
        };
        Ok(write_expression(w, expr, &operands, &dtypes)?.into_iter().map(whole).collect())
    }
}
