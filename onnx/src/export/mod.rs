//! Writes a program as a model. Floats travel as `f32` and integers as `i64`, which every runtime computes in, and
//! each rounding to a narrower type is a pair of casts.

mod attention;
mod control;
mod conv;
mod expression;
mod operators;
mod quantised;
mod writer;

use std::collections::HashMap;

use tilewright_compiler::{Contents, Initial, Origin, Step, Value};
use tilewright_dsl::{Program, Session, interop};
use tilewright_runtime::{Result, fail};
use tilewright_session::{self as untyped, Port, Signature};

use self::operators::Translation;
use self::writer::{Wire, Writer, carrier};
pub(crate) use self::writer::{int, ints};
use crate::tensor::Data;
use crate::{Model, proto};

/// The first with 8-bit floats.
const OPSET: i64 = 19;
const IR_VERSION: i64 = 9;

/// A program as a model, with the weights that `session` has now and the shapes that it was compiled for.
///
/// The program must not assign a variable. Element codelets are spelled as ONNX's operators.
pub fn export<In, Out>(session: &mut Session, program: &Program<In, Out>) -> Result<Model> {
    let index = interop::program_index(session, program).map_err(|error| error.about("cannot export"))?;
    export_untyped(interop::untyped_session(session), index)
}

fn export_untyped(session: &mut untyped::Session, program: usize) -> Result<Model> {
    let name = session.compiled().graph().programs()[program].0.clone();
    check_is_inference(session.compiled(), program).map_err(|error| error.about("cannot export"))?;
    let signature = session.compiled().signature(program);
    let graph =
        translate(session, &name, &signature).map_err(|error| error.about(format_args!("cannot export `{name}`")))?;
    Ok(Model::new(proto::Model {
        ir_version: IR_VERSION,
        producer_name: "tilewright".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        opsets: vec![proto::Opset { domain: Some(String::new()), version: OPSET }],
        graph: Some(graph),
        ..Default::default()
    }))
}

/// Fails if the program changes a variable or branches.
fn check_is_inference(compiled: &untyped::Compiled, program: usize) -> Result {
    let (name, body) = &compiled.graph().programs()[program];
    if let Some(variable) = compiled.assigned_variables(program).next() {
        fail!(Graph, "`{name}` assigns {}, so it is no inference", compiled.graph().describe(variable));
    }
    let mut branches = false;
    body.visit(&mut |step| branches |= matches!(step, Step::Test(_)));
    if branches {
        fail!(Graph, "`{name}` has an `if_else` or a `while_loop` step");
    }
    Ok(())
}

/// The present elements of a variable or a constant.
fn contents(session: &mut untyped::Session, leaf: Value) -> Result<Contents> {
    match &session.compiled().graph().values()[leaf.0].origin {
        // The executable may have no buffer for a constant, but the graph still has its bytes.
        Origin::Constant(Initial::Bytes(contents)) => Ok(contents.clone()),
        _ => session.snapshot_of(leaf),
    }
}

fn translate(session: &mut untyped::Session, name: &str, signature: &Signature) -> Result<proto::Graph> {
    let graph = &session.compiled().graph().clone();
    let writer = Writer::default();
    let new_wires = |ports: &[Port]| Vec::from_iter(ports.iter().map(|port| writer.wire(&port.name)));
    let input_wires = new_wires(&signature.inputs);
    let output_wires = new_wires(&signature.outputs);
    let mut wires = HashMap::<Value, Wire>::new();
    for (&Port { value, .. }, &wire) in signature.inputs.iter().zip(&input_wires) {
        wires.insert(value, writer.cast(wire, graph.dtype(value), carrier(graph.dtype(value))?));
    }
    let results: Vec<Value> = signature.outputs.iter().map(|port| port.value).collect();
    for &leaf in graph.operations(&results).flat_map(|operation| operation.inputs).chain(&results) {
        match graph.values()[leaf.0].origin {
            _ if wires.contains_key(&leaf) => {}
            Origin::Node(_) => {}
            Origin::Input | Origin::Step => fail!(Graph, "it needs {}, which it does not upload", graph.describe(leaf)),
            _ => {
                let data = Data { ty: graph.ty(leaf).clone(), contents: contents(session, leaf)? };
                let name = Some(graph.name(leaf)).filter(|name| !name.is_empty()).unwrap_or("constant");
                wires.insert(
                    leaf,
                    writer.cast(writer.initializer(name, data), graph.dtype(leaf), carrier(graph.dtype(leaf))?),
                );
            }
        }
    }
    let computed = Translation::new(&writer, graph, wires).results(&results)?;
    for ((wire, &value), &port) in computed.into_iter().zip(&results).zip(&output_wires) {
        let dtype = graph.dtype(value);
        writer.node("Identity", &[writer.cast(wire, carrier(dtype)?, dtype)], &[port], Vec::new());
    }
    let declare = |ports: &[Port], wires: Vec<Wire>| {
        ports.iter().zip(wires).map(|(port, wire)| writer.declare(wire, graph.ty(port.value))).collect()
    };
    let inputs = declare(&signature.inputs, input_wires);
    let outputs = declare(&signature.outputs, output_wires);
    writer.finish(name, inputs, outputs)
}
