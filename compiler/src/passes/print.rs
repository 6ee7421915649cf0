//! A graph as text, with a line for each node:
//!
//! ```text
//! %7: f32 [8, 16, 6, 6] order [0, 2, 3, 1] = conv(x, conv.weight)  # fwd, src/main.rs:12
//!   then %9: f32 [8, 16, 6, 6] = map{add, relu}(%7, %5)
//! ```
//!
//! An order lists the axes from outermost to innermost, and `then` is a map that has been fused into a product.

use std::fmt::{self, Formatter};

use super::State;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::Primitive;

impl fmt::Display for State<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let printer = Printer { graph: &self.graph, layouts: &self.layouts };
        let mut leaves = Vec::from_iter(self.blocks.live.iter().filter(|leaf| self.graph.producer(**leaf).is_none()));
        leaves.sort_unstable();
        for &leaf in leaves {
            let kind = match self.graph.values()[leaf.0].origin {
                Origin::Input => "input",
                Origin::Variable(_) => "variable",
                _ => "constant",
            };
            writeln!(f, "{kind} {}", printer.declaration(leaf))?;
        }
        for (block, nodes) in self.blocks.nodes.iter().enumerate().filter(|(_, nodes)| !nodes.is_empty()) {
            let programs = self.graph.programs.iter().zip(&self.programs);
            let names = programs.filter(|(_, program)| program.blocks.contains(&block)).map(|((name, _), _)| &**name);
            writeln!(f, "block {block}, in {}", names.collect::<Vec<_>>().join(" and "))?;
            nodes.iter().try_for_each(|node| printer.node(f, node, 2))?;
        }
        Ok(())
    }
}

struct Printer<'a> {
    graph: &'a Graph,
    layouts: &'a [Option<Vec<usize>>],
}

impl Printer<'_> {
    fn name(&self, value: Value) -> String {
        match self.graph.name(value) {
            "" => format!("%{}", value.0),
            name => name.escape_debug().to_string(),
        }
    }

    fn declaration(&self, value: Value) -> String {
        let order = self.layouts.get(value.0).and_then(Option::as_ref).filter(|order| !order.is_sorted());
        let order = order.map_or(String::new(), |order| format!(" order {order:?}"));
        format!("{}: {}{order}", self.name(value), self.graph.ty(value))
    }

    fn statement(&self, node: &Node) -> String {
        let results = node.outputs.iter().chain(&node.writes).map(|&result| self.declaration(result));
        let inputs = node.inputs.iter().map(|&input| self.name(input));
        let operation = match node.op.primitive() {
            Some(Primitive::Map(_)) => format!("map{{{}}}", node.op.name()),
            _ => node.op.name(),
        };
        let sign = if node.writes.is_empty() { "=" } else { "<-" };
        format!(
            "{} {sign} {operation}({})",
            results.collect::<Vec<_>>().join(", "),
            inputs.collect::<Vec<_>>().join(", ")
        )
    }

    fn node(&self, f: &mut Formatter<'_>, node: &Node, indent: usize) -> fmt::Result {
        writeln!(f, "{:indent$}{}  # {}, {}", "", self.statement(node), node.step, node.location)?;
        if let Some(epilogue) = &node.epilogue {
            writeln!(f, "{:indent$}  then {}", "", self.statement(epilogue))?;
        }
        // An inner graph numbers its own tensors, and gets its layouts and its fusion when it is lowered.
        for inner in node.op.inner_graphs() {
            let printer = Printer { graph: inner.graph, layouts: &[] };
            let results: Vec<String> = inner.results.iter().map(|&result| printer.name(result)).collect();
            writeln!(f, "{:indent$}  inner graph, which gives {}", "", results.join(", "))?;
            for index in inner.graph.ancestors(&inner.results, |_| false) {
                printer.node(f, &inner.graph.nodes[index], indent + 4)?;
            }
        }
        Ok(())
    }
}
