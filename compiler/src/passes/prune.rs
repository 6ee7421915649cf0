//! Keeps the nodes that a download or an assignment needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tilewright_codelets::expr::{Builder, Id};
use tilewright_runtime::{Result, fail};

use crate::graph::{Contents, Graph, Node, Origin, Step, Value, Values};
use crate::ops::map::{Map, compact};

/// The live nodes of each block.
#[derive(Debug, Default)]
pub struct Blocks {
    pub nodes: Vec<Vec<Node>>,
    /// The computed values that are used outside their block.
    pub exported: FxHashSet<Value>,
    /// Every value that is used.
    pub live: FxHashSet<Value>,
}

pub fn prune(graph: &Graph) -> Result<Blocks> {
    let mut is_run = vec![false; graph.blocks];
    let mut live = FxHashSet::default();
    for (_, body) in &graph.programs {
        body.visit(&mut |step| match *step {
            Step::Block(block) => is_run[block] = true,
            Step::Download(_, value) | Step::Test(value) => drop(live.insert(value)),
            _ => {}
        });
    }
    keep(graph, &is_run, live)
}

impl Graph {
    /// Only the nodes that programs need. Given contents are taken out, and come with their values.
    pub fn portable(&self) -> Result<(Self, BTreeMap<Value, Contents>)> {
        let blocks = prune(self)?;
        let mut graph = self.rewritten(|_, node| {
            let is_run = node.block.is_some_and(|block| !blocks.nodes[block].is_empty());
            let is_live = node.outputs.iter().any(|output| blocks.live.contains(output)) || is_run && node.has_effect();
            Ok((!is_live).then(Vec::new))
        })?;
        let contents = graph.take_contents();
        Ok((graph, contents))
    }
}

/// The nodes of a loop's body that `results` need.
pub fn prune_body(graph: &Graph, results: FxHashSet<Value>) -> Result<Blocks> {
    keep(graph, &[true], results)
}

fn keep(graph: &Graph, is_run: &[bool], mut live: FxHashSet<Value>) -> Result<Blocks> {
    let mut exported = live.clone();
    live.reserve(graph.values().len());
    let mut nodes = vec![Vec::new(); graph.blocks];
    for node in graph.nodes.iter().rev() {
        let Some(block) = node.block else { continue };
        let used = node.outputs.iter().find(|output| live.contains(output));
        if let (Some(&used), false) = (used, is_run[block]) {
            fail!(Graph, "{} is used, but the step that computes it is in no program", graph.describe(used));
        }
        if !is_run[block] || used.is_none() && !node.has_effect() {
            continue;
        }
        let node = without_dead_outputs(graph, node, &live);
        node.inputs.iter().for_each(|&input| _ = live.insert(input));
        let is_foreign = |input: &&Value| graph.producer(**input).is_some_and(|producer| producer.block != node.block);
        exported.extend(node.inputs.iter().filter(is_foreign));
        nodes[block].push(node);
    }
    nodes.iter_mut().for_each(|nodes| nodes.reverse());
    if let Some(&leaked) = live.iter().filter(|value| matches!(graph.values()[value.0].origin, Origin::Step)).min() {
        let location = graph.values()[leaked.0].location;
        fail!(Graph, "a tensor from the body of the scan at {location} is used outside it: return it from the body");
    }
    Ok(Blocks { nodes, exported, live })
}

fn without_dead_outputs(graph: &Graph, node: &Node, live: &FxHashSet<Value>) -> Node {
    let Some(Map(expr)) = node.op::<Map>().filter(|_| node.outputs.iter().any(|output| !live.contains(output))) else {
        return node.clone();
    };
    let mut builder = Builder::default();
    let inputs: Vec<Id> =
        node.inputs.iter().enumerate().map(|(index, &input)| builder.input(index, graph.dtype(input))).collect();
    let results = node.outputs.iter().copied().zip(builder.inline(expr, &inputs));
    let (outputs, ids): (Values, Vec<Id>) = results.filter(|(output, _)| live.contains(output)).unzip();
    let (expr, inputs) = compact(graph, builder.finish(&ids), &node.inputs);
    Node { op: Arc::new(Map(expr)), inputs, outputs, ..node.clone() }
}
