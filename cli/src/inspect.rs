//! `tilewright inspect`.

use crate::source::Source;
use std::collections::BTreeMap;
use tilewright::Compiled;
use tilewright::onnx::Model;

use clap::{Args, ValueEnum};
use tilewright::{Options, TensorInfo};

use crate::failure::Outcome;
use crate::inputs::Inputs;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum View {
    Summary,
    Tensors,
    /// The graph as text, after the last pass
    Graph,
    /// The rules of the simplify pass that have fired
    Rewrites,
    Phases,
    GraphJson,
    GraphDot,
    ExecutableJson,
    ExecutableDot,
}

#[derive(Args, Debug)]
#[command(after_help = "Example: tilewright inspect model.tw --show graph-dot | dot -Tsvg > model.svg")]
pub struct Flags {
    #[command(flatten)]
    source: Source,
    /// What to print
    #[arg(long, value_enum, default_value_t = View::Summary)]
    show: View,
    /// Print the graph after this pass: prune, simplify, expand, defer, layouts or fuse
    #[arg(long, value_name = "PASS", conflicts_with = "show")]
    after: Option<String>,
}

pub fn run(flags: &Flags) -> Outcome {
    let view = if flags.after.is_some() { View::Graph } else { flags.show };
    if flags.source.is_onnx() && matches!(view, View::Summary | View::Tensors) {
        return describe(&flags.source.model()?, view);
    }
    let compiled = flags.source.compile(&Options::new(), &mut Inputs::default())?;
    match view {
        View::Summary => {}
        View::Tensors => compiled.tensors().iter().for_each(|tensor| say!("{tensor}")),
        View::Graph => say!("{}", compiled.graph_after(flags.after.as_deref().unwrap_or("fuse"))?.trim_end()),
        View::Rewrites => compiled.rewrites().for_each(|(rule, count)| say!("{count:6} {rule}")),
        View::Phases => say!("{compiled}"),
        View::GraphJson => say!("{}", compiled.graph_json()),
        View::GraphDot => say!("{}", compiled.graph_dot()),
        View::ExecutableJson => say!("{}", compiled.executable_json()),
        View::ExecutableDot => say!("{}", compiled.executable_dot()),
    }
    if !matches!(view, View::Summary) {
        return Ok(());
    }
    let source = if compiled.passes().is_empty() { "saved" } else { "compiled again" };
    say!(
        "{source} for {} on {} tiles, with {} bytes of tensors",
        compiled.isa(),
        compiled.tiles(),
        compiled.memory().tensor_bytes()
    );
    list_programs(&compiled);
    let (weights, others): (Vec<_>, Vec<_>) =
        compiled.tensors().into_iter().filter(TensorInfo::is_variable).partition(TensorInfo::is_weight);
    let elements: usize = weights.iter().map(|weight| weight.shape().iter().product::<usize>()).sum();
    say!("{} weights with {elements} elements, and {} other variables", weights.len(), others.len());
    weights.iter().for_each(|tensor| say!("  {tensor}"));
    Ok(())
}

pub fn list_programs(compiled: &Compiled) {
    for (input, _) in compiled.constant_inputs() {
        say!("constant {input}");
    }
    for program in compiled.programs() {
        say!("program {}", program.name().escape_debug());
        program.inputs().iter().for_each(|tensor| say!("  input  {tensor}"));
        program.outputs().iter().for_each(|tensor| say!("  output {tensor}"));
    }
}

/// It compiles nothing, so it needs no dimension, and works on a model that cannot be run.
fn describe(model: &Model, view: View) -> Outcome {
    if matches!(view, View::Tensors) {
        model.weights().for_each(|name| say!("{}: weight", name.escape_debug()));
        model.tensors().for_each(|own| say!("{}: {}", own.name().escape_debug(), own.operator().escape_debug()));
        return Ok(());
    }
    say!("ONNX model of opset {}", model.opset().map_or("none".into(), |opset| opset.to_string()));
    model.inputs().iter().for_each(|port| say!("  input  {port}"));
    model.outputs().iter().for_each(|port| say!("  output {port}"));
    let mut counts = BTreeMap::<String, usize>::new();
    model.tensors().for_each(|own| *counts.entry(own.operator().into()).or_default() += 1);
    let listed = |counts: BTreeMap<String, usize>| {
        Vec::from_iter(counts.iter().map(|(op, count)| format!("{} {count}", op.escape_debug()))).join(", ")
    };
    say!("{} weights, and tensors from {}", model.weights().count(), listed(counts));
    match model.unsupported()? {
        none if none.is_empty() => say!("every operator is supported"),
        some => say!("not supported: {}", listed(some)),
    }
    Ok(())
}
