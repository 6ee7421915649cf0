//! Writes small models as protocol buffers, by the field numbers of ONNX's schema.

use tilewright::onnx::{Inference, Model, Network};
use tilewright::prelude::*;

use crate::harness::{Any, every_isa};

pub type Bytes = Vec<u8>;

pub const FLOAT: i64 = 1;
pub const UINT8: i64 = 2;
pub const INT8: i64 = 3;
pub const INT64: i64 = 7;
pub const BOOL: i64 = 9;
pub const DOUBLE: i64 = 11;

fn varint(number: u64) -> Bytes {
    if number < 128 { vec![number as u8] } else { [vec![number as u8 | 128], varint(number >> 7)].concat() }
}

pub fn number(tag: u64, value: i64) -> Bytes {
    [varint(tag << 3), varint(value as u64)].concat()
}

pub fn field(tag: u64, body: impl AsRef<[u8]>) -> Bytes {
    [&varint(tag << 3 | 2), &varint(body.as_ref().len() as u64), body.as_ref()].concat()
}

fn names(tag: u64, list: &str) -> Bytes {
    list.split_terminator(',').flat_map(|name| field(tag, name)).collect()
}

fn attribute(name: &str, kind: i64, value: Bytes) -> Bytes {
    field(5, [field(1, name), number(20, kind), value].concat())
}

pub fn int(name: &str, value: i64) -> Bytes {
    attribute(name, 2, number(3, value))
}

pub fn ints(name: &str, values: &[i64]) -> Bytes {
    attribute(name, 7, values.iter().flat_map(|&value| number(8, value)).collect())
}

pub fn floats_attribute(name: &str, values: &[f32]) -> Bytes {
    attribute(name, 6, field(7, Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))))
}

pub fn text(name: &str, value: &str) -> Bytes {
    attribute(name, 3, field(4, value))
}

pub fn body(name: &str, parts: &[Bytes]) -> Bytes {
    attribute(name, 5, field(6, parts.concat()))
}

/// A float that is the calling node's attribute of that name.
pub fn reference(name: &str, outer: &str) -> Bytes {
    attribute(name, 1, field(21, outer))
}

pub fn float(name: &str, value: f32) -> Bytes {
    attribute(name, 1, [&[2 << 3 | 5], &value.to_le_bytes()[..]].concat())
}

pub fn float_list(name: &str, values: &[f32]) -> Bytes {
    attribute(name, 6, field(7, Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))))
}

/// The strings are separated by commas.
pub fn texts(name: &str, list: &str) -> Bytes {
    attribute(name, 8, names(9, list))
}

/// Names are separated by commas.
pub fn node(op: &str, inputs: &str, outputs: &str, attributes: &[Bytes]) -> Bytes {
    field(1, [field(4, op), names(1, inputs), names(2, outputs), attributes.concat()].concat())
}

pub fn tensor(name: &str, kind: i64, shape: &[i64], data: Bytes) -> Bytes {
    field(5, [field(8, name), number(2, kind), shape.iter().flat_map(|&size| number(1, size)).collect(), data].concat())
}

pub fn floats(name: &str, shape: &[i64], values: &[f32]) -> Bytes {
    tensor(name, FLOAT, shape, field(9, Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))))
}

pub fn integers(name: &str, shape: &[i64], values: &[i64]) -> Bytes {
    tensor(name, INT64, shape, values.iter().flat_map(|&value| number(7, value)).collect())
}

/// Sizes are numbers or names, separated by commas.
pub fn input(name: &str, kind: i64, shape: &str) -> Bytes {
    let size = |size: &str| field(1, size.parse().map_or_else(|_| field(2, size), |size| number(1, size)));
    let ty = [number(1, kind), field(2, Vec::from_iter(shape.split_terminator(',').flat_map(size)))].concat();
    field(11, [field(1, name), field(2, field(1, ty))].concat())
}

pub fn output(name: &str) -> Bytes {
    field(12, field(1, name))
}

/// A function of one node in the default domain, to follow a model's bytes.
pub fn function(name: &str, inputs: &str, outputs: &str, mut node: Bytes) -> Bytes {
    node[0] = 7 << 3 | 2;
    field(25, [field(1, name), names(4, inputs), names(5, outputs), node].concat())
}

pub fn file(opset: i64, parts: &[Bytes]) -> Bytes {
    [number(1, if opset < 9 { 3 } else { 8 }), field(7, parts.concat()), field(8, number(2, opset))].concat()
}

pub fn model(opset: i64, parts: &[Bytes]) -> Model {
    Model::from_bytes(file(opset, parts)).unwrap()
}

pub fn write<T: Element>(session: &mut Session, name: &str, data: &[T]) {
    session.write(session.compiled().tensor::<T, AnyShape>(name).unwrap(), data).unwrap();
}

/// Runs `main`, and gives its last output.
pub fn finish<T: Element>(session: &mut Session) -> Result<Vec<T>> {
    let compiled = session.compiled().clone();
    session.run(&compiled.program::<(), ()>("main")?, ())?;
    let name = compiled.programs()[0].outputs().last().unwrap().name().to_string();
    Ok(session.read(compiled.tensor::<T, AnyShape>(&name)?)?.to_vec())
}

/// The last output, which must be the same on every instruction set.
#[track_caller]
pub fn run<T: Element>(inference: Inference, inputs: &[(&str, &[T])]) -> Vec<T> {
    let mut results = every_isa().map(|options| {
        let mut session = inference.build(&options).unwrap().start().unwrap();
        inputs.iter().for_each(|(name, data)| write(&mut session, name, data));
        finish::<T>(&mut session).unwrap()
    });
    let first = results.next().unwrap();
    results.for_each(|other| assert_eq!(other, first));
    first
}

#[track_caller]
pub fn refusal(inference: Inference) -> String {
    inference.build(&Options::new()).expect_err("it cannot be imported").to_string()
}

pub fn bools(name: &str, shape: &[i64], values: &[bool]) -> Bytes {
    tensor(name, BOOL, shape, values.iter().flat_map(|&value| number(5, value.into())).collect())
}

pub fn scalar(name: &str, value: f32) -> Bytes {
    floats(name, &[], &[value])
}

/// Nodes without attributes, each written as `outputs = Op inputs`.
pub fn nodes(lines: &[&str]) -> Bytes {
    let parse = |line: &&str| {
        let [outputs, "=", op, inputs] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("`{line}` is no node") };
        node(op, inputs, outputs, &[])
    };
    lines.iter().flat_map(parse).collect()
}

/// An input of floats: its name, its shape and its elements.
pub type Given<'a> = (&'a str, &'a [usize], &'a [f32]);

/// The tensor `y`, and then the gradient of `sum(y * seed)` for each of the first `count` inputs. The seed is 1,
/// 1 + `slope`, 1 + 2 `slope`…
#[track_caller]
pub fn differentiate(
    network: Network,
    inputs: &[Given<'_>],
    count: usize,
    slope: f32,
    options: &Options,
) -> Vec<Vec<f32>> {
    let graph = Graph::new();
    let net = graph.add("net", network);
    let leaves: Vec<Any<f32>> =
        inputs.iter().map(|(name, shape, data)| graph.variable_with_shape(name, shape, data.to_vec())).collect();
    let (results, step) = graph.fwd(|| {
        let mut call = inputs.iter().zip(&leaves).fold(net.call(), |call, ((name, ..), leaf)| call.with(name, *leaf));
        let y: Any<f32> = call.get("y");
        let seed = Vec::from_iter((0..y.shape().iter().product()).map(|index: usize| 1.0 + slope * index as f32));
        let gradients = y.backward_with(graph.constant_with_shape(&y.shape(), seed), leaves[..count].to_vec());
        Vec::from_iter([y].into_iter().chain(leaves[..count].iter().map(|&leaf| gradients.of(leaf))))
    });
    let program =
        graph.program("both", sequence![step, Step::sequence(results.iter().map(|&result| download(result)))]);
    let mut session = graph.compile_with(options).unwrap();
    session.run(&program, ()).unwrap();
    results.iter().map(|&result| session.read(result).unwrap().to_vec()).collect()
}
