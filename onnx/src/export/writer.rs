//! Collects nodes and initializers under distinct names.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use tilewright_compiler::Type;
use tilewright_runtime::{DType, Element, Result, fail};

use crate::order::{needed, reads};
use crate::proto::{self, Attribute, kind};
use crate::tensor::{Data, code};

/// The type that tensors of `dtype` have inside the exported graph: `f32`, `i64` or `bool`.
pub fn carrier(dtype: DType) -> Result<DType> {
    match dtype {
        DType::F64 | DType::U64 => fail!(Graph, "tensors of {dtype} cannot be exported"),
        DType::Bool => Ok(dtype),
        _ => Ok(if dtype.is_float() { DType::F32 } else { DType::I64 }),
    }
}

/// A named tensor of the exported graph, as an index into the writer's names.
#[derive(Clone, Copy)]
pub struct Wire(usize);

#[derive(Default)]
pub struct Writer {
    names: RefCell<Vec<String>>,
    /// Each name that is taken, with the last number that was added to it.
    taken: RefCell<HashMap<String, usize>>,
    nodes: RefCell<Vec<proto::Node>>,
    initializers: RefCell<Vec<proto::Tensor>>,
}

fn attribute(name: &str, kind: i32) -> Attribute {
    Attribute { name: name.into(), kind, ..Default::default() }
}

pub fn int(name: &str, number: impl TryInto<i64>) -> Attribute {
    Attribute { int: number.try_into().ok(), ..attribute(name, kind::INT) }
}

pub fn ints(name: &str, sizes: impl IntoIterator<Item = usize>) -> Attribute {
    Attribute { ints: sizes.into_iter().map(|size| size as i64).collect(), ..attribute(name, kind::INTS) }
}

pub fn float(name: &str, number: f32) -> Attribute {
    Attribute { float: Some(number), ..attribute(name, kind::FLOAT) }
}

pub fn text(name: &str, text: &'static str) -> Attribute {
    Attribute { text: Some(text.into()), ..attribute(name, kind::TEXT) }
}

impl Writer {
    /// A new wire called `name`. If that is taken, a number is appended.
    pub fn wire(&self, name: &str) -> Wire {
        let mut taken = self.taken.borrow_mut();
        let mut names = self.names.borrow_mut();
        let mut own = name.to_string();
        while own.is_empty() || taken.contains_key(&own) {
            own = format!("{name}_{}", taken.entry(name.into()).and_modify(|count| *count += 1).or_default());
        }
        taken.insert(own.clone(), 0);
        names.push(own);
        Wire(names.len() - 1)
    }

    fn name(&self, wire: Wire) -> String {
        self.names.borrow()[wire.0].clone()
    }

    pub fn node(&self, op: &str, inputs: &[Wire], outputs: &[Wire], attributes: Vec<Attribute>) {
        let [inputs, outputs] = [inputs, outputs].map(|wires| wires.iter().map(|&wire| self.name(wire)).collect());
        self.nodes.borrow_mut().push(proto::Node { op: op.into(), inputs, outputs, attributes, ..Default::default() });
    }

    pub fn op_with(&self, op: &str, inputs: &[Wire], attributes: impl Into<Vec<Attribute>>) -> Wire {
        let output = self.wire(&op.to_lowercase());
        self.node(op, inputs, &[output], attributes.into());
        output
    }

    pub fn op(&self, op: &str, inputs: &[Wire]) -> Wire {
        self.op_with(op, inputs, [])
    }

    pub fn initializer(&self, name: &str, data: Data) -> Wire {
        let wire = self.wire(name);
        self.initializers.borrow_mut().push(data.into_proto(&self.name(wire)));
        wire
    }

    pub fn constant<T: Element>(&self, shape: &[usize], elements: &[T]) -> Wire {
        self.initializer(
            "constant",
            Data { ty: Type::new(T::DTYPE, shape), contents: bytemuck::cast_slice::<T, u8>(elements).into() },
        )
    }

    pub fn scalar<T: Element>(&self, element: T) -> Wire {
        self.constant(&[], &[element])
    }

    pub fn list(&self, numbers: &[i64]) -> Wire {
        self.constant(&[numbers.len()], numbers)
    }

    pub fn sizes(&self, sizes: &[usize]) -> Wire {
        self.list(&Vec::from_iter(sizes.iter().map(|&size| size as i64)))
    }

    /// 0, 1, 2… as a column.
    pub fn column(&self, count: usize) -> Wire {
        self.constant(&[count, 1], &Vec::from_iter(0..count as i64))
    }

    pub fn reshape(&self, x: Wire, shape: &[usize]) -> Wire {
        self.op_with("Reshape", &[x, self.sizes(shape)], [int("allowzero", shape.contains(&0))])
    }

    pub fn slice(&self, x: Wire, axis: usize, [start, end, step]: [i64; 3]) -> Wire {
        self.op("Slice", &[x, self.list(&[start]), self.list(&[end]), self.sizes(&[axis]), self.list(&[step])])
    }

    /// Adds zeros to an axis of floats.
    pub fn pad(&self, x: Wire, axis: usize, counts: [usize; 2]) -> Wire {
        self.pad_as(x, axis, counts, "constant")
    }

    /// As [`Self::pad`], in any of ONNX's modes.
    pub fn pad_as(&self, x: Wire, axis: usize, counts: [usize; 2], mode: &'static str) -> Wire {
        if counts == [0; 2] {
            return x;
        }
        self.op_with("Pad", &[x, self.sizes(&counts), self.scalar(0f32), self.sizes(&[axis])], [text("mode", mode)])
    }

    pub fn cast(&self, x: Wire, from: DType, to: DType) -> Wire {
        let overflow = to.is_fp8().then(|| int("saturate", 0));
        if from == to {
            x
        } else {
            self.op_with("Cast", &[x], Vec::from_iter([int("to", code(to))].into_iter().chain(overflow)))
        }
    }

    /// Rounds or wraps `x`, whose type is `carrier`, to the values of `dtype`, by a cast there and back.
    pub fn round(&self, x: Wire, carrier: DType, dtype: DType) -> Wire {
        self.cast(self.cast(x, carrier, dtype), dtype, carrier)
    }

    pub fn declare(&self, wire: Wire, ty: &Type) -> proto::ValueInfo {
        let dims =
            ty.shape.iter().map(|&size| proto::Dimension { size: Some(size as i64), ..Default::default() }).collect();
        let tensor = Some(proto::TensorType { data_type: code(ty.dtype), shape: Some(proto::Shape { dims }) });
        proto::ValueInfo {
            name: self.name(wire),
            ty: Some(proto::Type { tensor, ..Default::default() }),
            ..Default::default()
        }
    }

    /// A subgraph as an attribute. `write` adds its nodes and returns its outputs.
    pub fn body(
        &self,
        name: &str,
        inputs: Vec<proto::ValueInfo>,
        write: impl FnOnce() -> Result<Vec<proto::ValueInfo>>,
    ) -> Result<Attribute> {
        let outer = self.nodes.take();
        let outputs = write()?;
        let graph = live(self.nodes.replace(outer), name, inputs, outputs)?;
        Ok(Attribute { graph: Some(graph.into()), ..attribute(name, kind::GRAPH) })
    }

    pub fn finish(
        self,
        name: &str,
        inputs: Vec<proto::ValueInfo>,
        outputs: Vec<proto::ValueInfo>,
    ) -> Result<proto::Graph> {
        let graph = live(self.nodes.take(), name, inputs, outputs)?;
        let mut initializers = self.initializers.take();
        let read: HashSet<&str> = graph.nodes.iter().flat_map(reads).collect();
        initializers.retain(|tensor| read.contains(&*tensor.name));
        Ok(proto::Graph { initializers, ..graph })
    }
}

/// The graph of those `nodes` that `outputs` depend on.
fn live(
    nodes: Vec<proto::Node>,
    name: &str,
    inputs: Vec<proto::ValueInfo>,
    outputs: Vec<proto::ValueInfo>,
) -> Result<proto::Graph> {
    let nodes = needed(&nodes, &Vec::from_iter(outputs.iter().map(|output| &*output.name)), |_| false)?
        .into_iter()
        .cloned()
        .collect();
    Ok(proto::Graph { nodes, name: name.into(), inputs, outputs, ..Default::default() })
}
