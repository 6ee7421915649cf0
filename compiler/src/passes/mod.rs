//! The passes before lowering. Each changes a [`State`], which can be printed after any of them.

pub mod defer;
pub mod fuse;
mod in_place;
pub mod layout;
mod print;
pub mod prune;
mod recompute;
mod rewrite;
pub mod simplify;
mod sparse;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tilewright_runtime::Result;

use self::prune::Blocks;
use crate::graph::{Graph, Node, Operator, Origin, Role, Type, Value};
use crate::memory::check_sizes;
use crate::ops::replica::expand_collectives;
use crate::ops::scan::expand_scans;
use crate::use_analysis::{ProgramInfo, analyse_uses};
use crate::{Optimisation, Settings};

/// A graph on its way to being lowered.
pub(crate) struct State<'a> {
    pub graph: Cow<'a, Graph>,
    /// The nodes that run, in their order. The passes after `expand` change these, and leave the graph's own as they were.
    pub blocks: Blocks,
    /// What each program takes and gives. No pass changes that.
    pub programs: Vec<ProgramInfo>,
    /// For each value, its axes from outermost to innermost, if anything depends on them.
    pub layouts: Vec<Option<Vec<usize>>>,
}

pub(crate) struct Pass {
    pub name: &'static str,
    pub run: fn(&mut State<'_>, &Settings) -> Result,
}

pub(crate) const PASSES: [Pass; 8] = [
    Pass { name: "prune", run: prune_and_analyse },
    Pass { name: "simplify", run: apply_rules },
    Pass { name: "expand", run: expand },
    Pass { name: "defer", run: defer_assignments },
    Pass { name: "layouts", run: choose_layouts },
    Pass { name: "recompute", run: recompute_marked_parts },
    Pass { name: "fuse", run: fuse_maps },
    Pass { name: "sparse", run: write_only_changes },
];

impl<'a> State<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph: Cow::Borrowed(graph), blocks: Blocks::default(), programs: Vec::new(), layouts: Vec::new() }
    }

    /// Finds the nodes that programs need, and refuses tensors that no machine like this one could hold.
    fn prune(&mut self) -> Result {
        self.blocks = prune::prune(&self.graph)?;
        check_sizes(&self.graph, &self.blocks)
    }

    fn replace_graph(&mut self, graph: Graph) -> Result {
        self.graph = Cow::Owned(graph);
        self.prune()
    }

    /// A node with new results, for a block that a pass puts together itself. It is reported as `like` is.
    fn new_node(
        &mut self,
        like: &Node,
        op: Arc<dyn Operator>,
        inputs: &[Value],
        outputs: Vec<Type>,
        writes: &[Value],
    ) -> Result<Node> {
        let graph = self.graph.to_mut();
        graph.continue_as(like);
        graph.add(op, inputs, outputs, writes)?;
        self.layouts.resize(graph.values().len(), None);
        Ok(graph.nodes[graph.nodes.len() - 1].clone())
    }

    /// Gives a block those of `nodes` that are needed.
    fn set_block(&mut self, block: usize, mut nodes: Vec<Node>) {
        let Blocks { exported, live, .. } = &mut self.blocks;
        let mut used = exported.clone();
        nodes.reverse();
        nodes.retain(|node| {
            let results = &node.epilogue.as_deref().unwrap_or(node).outputs;
            for result in results {
                _ = if used.contains(result) { live.insert(*result) } else { live.remove(result) };
            }
            let is_needed = node.has_effect() || results.iter().any(|result| used.contains(result));
            used.extend(node.reads().filter(|_| is_needed));
            is_needed
        });
        nodes.reverse();
        self.blocks.nodes[block] = nodes;
    }

    fn note_rewrite(&mut self, name: &str) {
        *self.graph.to_mut().fired.entry(name.into()).or_default() += 1;
    }

    /// Whether a leaf is the same in every run of a block, until the host or another program changes it.
    pub fn is_invariant(&self, block: usize, leaf: Value) -> bool {
        let assigns = |program: &ProgramInfo| program.blocks.contains(&block) && program.assigns.contains(&leaf);
        match self.graph.values()[leaf.0].origin {
            Origin::Variable(_) => self.graph.values()[leaf.0].role != Role::Lent && !self.programs.iter().any(assigns),
            Origin::Constant(_) => true,
            _ => false,
        }
    }
}

fn prune_and_analyse(state: &mut State<'_>, _: &Settings) -> Result {
    state.prune()?;
    let State { graph, blocks, programs, .. } = state;
    *programs = graph.programs.iter().map(|(_, body)| analyse_uses(graph, blocks, body)).collect();
    // A program need only say that it leaves a tensor behind if some program asks for that.
    let needed: FxHashSet<Value> = programs.iter().flat_map(|program| &program.needs).copied().collect();
    programs.iter_mut().for_each(|program| program.leaves.retain(|value| needed.contains(value)));
    Ok(())
}

fn apply_rules(state: &mut State<'_>, settings: &Settings) -> Result {
    if settings.skipped.contains(&Optimisation::Rewrites) {
        return Ok(());
    }
    let simplified = simplify::simplify(&state.graph, &state.blocks, |block, leaf| state.is_invariant(block, leaf))?;
    // The pass also reorders nodes, which is of no use unless a rule has fired.
    if simplified.fired == state.graph.fired { Ok(()) } else { state.replace_graph(simplified) }
}

/// Replaces scans and collectives by what carries them out.
fn expand(state: &mut State<'_>, settings: &Settings) -> Result {
    if let Some(expanded) = expand_scans(&state.graph, &state.blocks.live, &settings.machine)? {
        state.replace_graph(expanded)?;
    }
    if let Some(expanded) = expand_collectives(&state.graph, &state.blocks.live, settings.replication)? {
        state.replace_graph(expanded)?;
    }
    Ok(())
}

fn defer_assignments(state: &mut State<'_>, _: &Settings) -> Result {
    state.blocks.nodes.iter_mut().for_each(|nodes| defer::defer_assignments(&state.graph, nodes));
    Ok(())
}

fn choose_layouts(state: &mut State<'_>, settings: &Settings) -> Result {
    state.layouts = layout::choose(&state.graph, &state.blocks, &settings.skipped);
    Ok(())
}

fn fuse_maps(state: &mut State<'_>, settings: &Settings) -> Result {
    state.blocks = fuse::fuse(&state.graph, std::mem::take(&mut state.blocks), &settings.skipped);
    Ok(())
}

fn recompute_marked_parts(state: &mut State<'_>, _: &Settings) -> Result {
    (0..state.blocks.nodes.len()).try_for_each(|block| recompute::recompute(state, block))
}

/// Lets assignments skip the rows and the slices that they leave as they are.
fn write_only_changes(state: &mut State<'_>, settings: &Settings) -> Result {
    if settings.skipped.contains(&Optimisation::Rewrites) {
        return Ok(());
    }
    for block in 0..state.blocks.nodes.len() {
        sparse::list_rows(state, block)?;
        in_place::assign_in_place(state, block)?;
    }
    Ok(())
}
