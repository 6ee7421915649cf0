//! The graph and the executable as JSON and as DOT, for people and their tools.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use serde_json::json;
use tilewright_runtime::{Executable, Phase, Step};

use crate::graph::{Graph, Node, Origin, Value};
use crate::passes::prune::prune;

/// The nodes that programs need, in order.
fn live_nodes(graph: &Graph) -> Vec<Node> {
    prune(graph).map(|blocks| blocks.nodes.concat()).unwrap_or_default()
}

/// The tensors that programs use, and all variables.
pub fn tensors(graph: &Graph) -> Vec<Value> {
    let live = prune(graph).map(|blocks| blocks.live).unwrap_or_default();
    (0..graph.values().len()).map(Value).filter(|value| live.contains(value) || graph.is_variable(*value)).collect()
}

/// Tensors, operations and programs.
pub fn graph_json(graph: &Graph) -> String {
    let tensor = |value: Value| {
        let info = &graph.values()[value.0];
        let kind = match info.origin {
            Origin::Input => "input",
            Origin::Variable(_) => "variable",
            Origin::Constant(_) => "constant",
            _ => "computed",
        };
        json!({"id": value, "name": info.name, "kind": kind, "type": info.ty.dtype.to_string(), "shape": info.ty.shape})
    };
    let operation = |node: Node| {
        json!({
            "name": node.op.name(), "inputs": node.inputs, "outputs": node.outputs, "assigns": node.writes,
            "block": node.block, "step": node.step, "source": node.location.to_string(),
        })
    };
    json!({
        "tensors": tensors(graph).into_iter().map(tensor).collect::<Vec<_>>(),
        "operations": live_nodes(graph).into_iter().map(operation).collect::<Vec<_>>(),
        "programs": graph.programs.iter().map(|(name, body)| json!({"name": name, "body": body})).collect::<Vec<_>>(),
    })
    .to_string()
}

/// Buffers, sets, phases with the operands of every vertex, and programs.
pub fn executable_json(executable: &Executable) -> String {
    serde_json::to_string(executable).expect("an executable has only lists, numbers and text")
}

/// A DOT string whose lines are these, as plain text.
fn label(lines: &[&str]) -> String {
    let escaped = |line: &&str| {
        line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace(char::is_control, " ")
    };
    format!("\"{}\"", lines.iter().map(escaped).collect::<Vec<_>>().join("\\n"))
}

/// Leaves and operations, with an edge for each use of a tensor and a dashed one for each assignment.
pub fn graph_dot(graph: &Graph) -> String {
    let mut lines = Vec::new();
    let nodes = live_nodes(graph);
    let mut sources = FxHashMap::default();
    for value in tensors(graph).into_iter().filter(|&value| graph.producer(value).is_none()) {
        lines.push(format!(
            "t{} [shape=ellipse, label={}]",
            value.0,
            label(&[graph.name(value), &graph.ty(value).to_string()])
        ));
        sources.insert(value, format!("t{}", value.0));
    }
    for (index, node) in nodes.iter().enumerate() {
        lines.push(format!(
            "n{index} [label={}]",
            label(&[&node.op.name(), &format!("{}, {}", node.step, node.location)])
        ));
        sources.extend(node.outputs.iter().map(|&output| (output, format!("n{index}"))));
        let edge = |input: &Value| {
            Some(format!(
                "{} -> n{index} [label={}]",
                sources.get(input)?,
                label(&[graph.name(*input), &graph.ty(*input).to_string()])
            ))
        };
        lines.extend(node.inputs.iter().filter_map(edge));
        lines.extend(node.writes.iter().map(|target| format!("n{index} -> t{} [style=dashed]", target.0)));
    }
    digraph(lines)
}

fn digraph(lines: Vec<String>) -> String {
    format!(
        "digraph {{\n  node [shape=box]\n{}}}\n",
        lines.iter().map(|line| format!("  {line}\n")).collect::<String>()
    )
}

/// The flow of each program through its phases.
pub fn executable_dot(executable: &Executable) -> String {
    let mut chart = Chart { executable, lines: Vec::new() };
    for program in &executable.programs {
        let start = chart.node(&[], "ellipse", &[&program.name]);
        chart.step(&program.body, vec![start]);
    }
    digraph(chart.lines)
}

struct Chart<'a> {
    executable: &'a Executable,
    lines: Vec<String>,
}

impl Chart<'_> {
    fn node(&mut self, before: &[usize], shape: &str, text: &[&str]) -> usize {
        let id = self.lines.len();
        self.lines.push(format!("s{id} [shape={shape}, label={}]", label(text)));
        self.join(before, id);
        id
    }

    fn join(&mut self, before: &[usize], next: usize) {
        self.lines.extend(before.iter().map(|from| format!("s{from} -> s{next}")));
    }

    fn phase(&mut self, before: &[usize], index: usize) -> usize {
        let executable = self.executable;
        let Phase { tiles, iterations, runs_freely, .. } = &self.executable.phases[index];
        let mut sets = BTreeSet::new();
        sets.extend(tiles.iter().flat_map(|work| &work.vertices).map(|vertex| vertex.set));
        let names = sets.into_iter().map(|set| &*executable.sets[set].name);
        let times = if *runs_freely { format!(", {iterations} times") } else { String::new() };
        let title = format!("phase {index} on {} tiles{times}", tiles.len());
        self.node(before, "box", &[&*title].into_iter().chain(names).collect::<Vec<_>>())
    }

    /// Adds `step` after some nodes, and gives those that end it.
    fn step(&mut self, step: &Step, before: Vec<usize>) -> Vec<usize> {
        let executable = self.executable;
        let plain = |chart: &mut Self, verb: &str, name: &str| vec![chart.node(&before, "cds", &[verb, name])];
        match step {
            Step::Sequence(steps) => steps.iter().fold(before, |before, step| self.step(step, before)),
            Step::Phases(phases) => phases.clone().fold(before, |before, phase| vec![self.phase(&before, phase)]),
            Step::Upload(_, buffer) => plain(self, "upload", &executable.buffers[buffer.0].name),
            Step::Download(_, buffer) => plain(self, "download", &executable.buffers[buffer.0].name),
            Step::Start(index) => plain(self, "start collective", &index.to_string()),
            Step::Finish(index) => plain(self, "finish collective", &index.to_string()),
            Step::Call(function) => plain(self, "host function", &function.to_string()),
            Step::Labelled(index, body) => {
                let start = plain(self, "label", &executable.labels[*index]);
                self.step(body, start)
            }
            Step::If(_, branches) => {
                let test = self.node(&before, "diamond", &["if"]);
                branches.iter().flat_map(|branch| self.step(branch, vec![test])).collect()
            }
            Step::Repeat(count, body) | Step::Loop(count, body) => {
                self.cycle(&before, &format!("repeat {count}"), std::slice::from_ref(body))
            }
            Step::While(_, steps) => self.cycle(&before, "while", &**steps),
        }
    }

    fn cycle(&mut self, before: &[usize], title: &str, body: &[Step]) -> Vec<usize> {
        let start = self.node(before, "diamond", &[title]);
        let end = body.iter().fold(vec![start], |before, step| self.step(step, before));
        self.join(&end, start);
        vec![start]
    }
}
