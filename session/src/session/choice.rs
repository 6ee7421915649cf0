//! Choosing, among programs for several sizes, the one that the host's data is for.

use tilewright_compiler::Graph;
use tilewright_runtime::{Result, fail};

use super::data::{Arguments, DataList, Extent};
use crate::Program;

/// The only one of `programs` whose inputs have the data's sizes. There must be at least one program.
pub(super) fn choose<'p>(graph: &Graph, programs: &'p [Program], data: DataList<'_>) -> Result<&'p Program> {
    let fits = |program: &&Program| {
        let mut all_fit = true;
        let arguments = Arguments { values: program.inputs(), data };
        arguments.for_each(|value, data| all_fit &= data.extent().fits(graph.shape(value)));
        all_fit
    };
    let mut fitting = programs.iter().filter(fits);
    match (fitting.next(), fitting.next()) {
        (Some(only), None) => Ok(only),
        (Some(first), Some(second)) => fail!(
            Input,
            "the data fits both {} and {}: run one program of `iter()`, or add an input that tells them apart",
            input_shapes(graph, first),
            input_shapes(graph, second)
        ),
        _ => {
            let mut given = Vec::new();
            Arguments { values: programs[0].inputs(), data }.for_each(|value, data| {
                given.push(match data.extent() {
                    Extent::Flat(count) => format!("{count} elements for `{}`", graph.name(value)),
                    Extent::Shaped(shape) => format!("{shape:?} for `{}`", graph.name(value)),
                });
            });
            let known: Vec<String> = programs.iter().map(|program| input_shapes(graph, program)).collect();
            fail!(Input, "no program takes {}; there are programs for {}", given.join(" and "), known.join(", "))
        }
    }
}

fn input_shapes(graph: &Graph, program: &Program) -> String {
    let shapes: Vec<String> = program.inputs().iter().map(|&value| format!("{:?}", graph.shape(value))).collect();
    format!("({})", shapes.join(", "))
}
