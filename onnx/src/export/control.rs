//! The operations that hold graphs: `Scan`, `If` and `Loop`.

use tilewright_compiler::ops::Primitive;
use tilewright_compiler::ops::control::{Arm, Subgraph};
use tilewright_compiler::{Graph, Type, Value};
use tilewright_runtime::{DType, Result, fail};

use super::operators::Translation;
use super::writer::{Wire, Writer, carrier, int, ints};
use crate::proto::{Attribute, ValueInfo};

fn declare(w: &Writer, graph: &Graph, wire: Wire, value: Value) -> Result<ValueInfo> {
    Ok(w.declare(wire, &Type::new(carrier(graph.dtype(value))?, graph.shape(value))))
}

/// A new wire for each of `leaves`, with its declaration as an input.
fn inputs(w: &Writer, graph: &Graph, leaves: &[Value]) -> Result<(Vec<Wire>, Vec<ValueInfo>)> {
    let wires: Vec<Wire> = leaves.iter().map(|_| w.wire("step")).collect();
    let declared =
        wires.iter().zip(leaves).map(|(&wire, &leaf)| declare(w, graph, wire, leaf)).collect::<Result<_>>()?;
    Ok((wires, declared))
}

/// The attribute `name`, which holds `body` with `arguments` for its parameters.
fn nested(w: &Writer, name: &str, body: &Subgraph, arguments: &[Wire], inputs: Vec<ValueInfo>) -> Result<Attribute> {
    w.body(name, inputs, || {
        let leaves = body.parameters.iter().copied().zip(arguments.iter().copied()).collect();
        let wires = Translation::new(w, &body.graph, leaves).results(&body.results)?;
        let output = |(wire, &value): (Wire, &Value)| declare(w, &body.graph, w.op("Identity", &[wire]), value);
        wires.into_iter().zip(&body.results).map(output).collect()
    })
}

fn with_results(w: &Writer, op: &str, operands: &[Wire], count: usize, attributes: Vec<Attribute>) -> Vec<Wire> {
    let results: Vec<Wire> = (0..count).map(|_| w.wire(&op.to_lowercase())).collect();
    w.node(op, operands, &results, attributes);
    results
}

pub fn scan(w: &Writer, scan: Primitive<'_>, x: &[Wire], count: usize) -> Result<Vec<Wire>> {
    let Primitive::Scan { body, states, sequences, captured, outputs, is_reversed } = scan else {
        fail!(Internal, "it is no scan")
    };
    let leaves: Vec<Value> = states.iter().map(|[state, _]| state).chain(sequences).copied().collect();
    let (operands, outer) = x.split_at(leaves.len());
    let (steps, declared) = inputs(w, body, &leaves)?;
    let step = Subgraph {
        graph: body.clone(),
        parameters: [&leaves, captured].concat(),
        results: states.iter().map(|[_, next]| next).chain(outputs).copied().collect(),
    };
    let mut attributes =
        vec![nested(w, "body", &step, &[&steps, outer].concat(), declared)?, int("num_scan_inputs", sequences.len())];
    for (name, count) in [("scan_input_directions", sequences.len()), ("scan_output_directions", outputs.len())] {
        if is_reversed && count > 0 {
            attributes.push(ints(name, vec![1; count]));
        }
    }
    Ok(with_results(w, "Scan", operands, count, attributes))
}

pub fn branch(w: &Writer, arms: &[Arm<Subgraph>; 2], x: &[Wire], count: usize) -> Result<Vec<Wire>> {
    let attribute = |(name, arm): (&str, &Arm<Subgraph>)| match arm {
        Arm::Runs(body) => nested(w, name, body, &x[1..], Vec::new()),
        Arm::Fails(message) => fail!(Graph, "ONNX has no branch that only fails, as this does with \"{message}\""),
    };
    let attributes = ["then_branch", "else_branch"].into_iter().zip(arms).map(attribute).collect::<Result<_>>()?;
    Ok(with_results(w, "If", &x[..1], count, attributes))
}

pub fn while_loop(w: &Writer, body: &Subgraph, x: &[Wire]) -> Result<Vec<Wire>> {
    let (initial, outer) = x.split_at(body.results.len());
    let (states, declared) = inputs(w, &body.graph, &body.parameters[..initial.len()])?;
    let counter = w.declare(w.wire("step"), &Type::new(DType::I64, &[]));
    let step = nested(w, "body", body, &[&states, outer].concat(), [vec![counter], declared].concat())?;
    let last = with_results(w, "Loop", &[&[w.scalar(i64::MAX)], initial].concat(), initial.len() - 1, vec![step]);
    // A `Loop` does not give its last condition, which can only be false.
    Ok([vec![w.scalar(false)], last].concat())
}
