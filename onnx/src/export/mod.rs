//! Writes a program as a model. Floats travel as `f32` and integers as `i64`, which every runtime computes in, and
//! each rounding to a narrower type is a pair of casts.

mod control;
mod conv;
mod expression;
mod operators;
mod writer;

use std::collections::HashMap;

use tilewright_compiler::{Origin, Value};
use tilewright_dsl::extension::{self, Inference};
use tilewright_dsl::{Program, Session};
use tilewright_runtime::{Result, fail};

use self::operators::Translation;
use self::writer::{Wire, Writer, carrier};
use crate::tensor::Data;
use crate::{Model, proto};

/// The first with 8-bit floats.
const OPSET: i64 = 19;
const IR_VERSION: i64 = 9;

/// A program as a model, with the weights that `session` has now and the shapes that it was compiled for.
///
/// The program must not assign a variable. Element codelets are spelled as ONNX's operators.
pub fn export<In, Out>(session: &mut Session, program: &Program<In, Out>) -> Result<Model> {
    let inference = extension::inference(session, program).map_err(|error| error.about("cannot export"))?;
    let graph = translate(session, &inference)
        .map_err(|error| error.about(format_args!("cannot export `{}`", inference.name)))?;
    Ok(Model::new(proto::Model {
        ir_version: IR_VERSION,
        producer_name: "tilewright".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        opsets: vec![proto::Opset { domain: Some(String::new()), version: OPSET }],
        graph: Some(graph),
        ..Default::default()
    }))
}

fn translate(
    session: &mut Session,
    Inference { name, graph, transfers: [inputs, outputs] }: &Inference,
) -> Result<proto::Graph> {
    let (writer, mut wires) = (Writer::default(), HashMap::<Value, Wire>::new());
    let [input_wires, output_wires] =
        [inputs, outputs].map(|ports| Vec::from_iter(ports.iter().map(|(name, _)| writer.wire(name))));
    for (&(_, value), &wire) in inputs.iter().zip(&input_wires) {
        wires.insert(value, writer.cast(wire, graph.dtype(value), carrier(graph.dtype(value))?));
    }
    let results: Vec<Value> = outputs.iter().map(|(_, value)| *value).collect();
    for &leaf in graph.operations(&results).flat_map(|operation| operation.inputs).chain(&results) {
        match graph.values()[leaf.0].origin {
            _ if wires.contains_key(&leaf) => {}
            Origin::Node(_) => {}
            Origin::Input | Origin::Step => fail!(Graph, "it needs {}, which it does not upload", graph.describe(leaf)),
            _ => {
                let data = Data { ty: graph.ty(leaf).clone(), bytes: extension::contents(session, leaf)?.into() };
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
    let [inputs, outputs] = [(inputs, input_wires), (outputs, output_wires)].map(|(ports, wires)| {
        ports.iter().zip(wires).map(|((_, value), wire)| writer.declare(wire, graph.ty(*value))).collect()
    });
    writer.finish(name, inputs, outputs)
}
